//! The record's past, by which a client that has seen more proves it an old copy (R8).
//!
//! That fails every session, so a client's bare word counts only just after a start. At other
//! times it takes a receipt, which only a server with this record or a later one can have sealed.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::Roster;
use crate::model::limits::{LEASE_MAX, PAST_EPOCHS_MAX};
use crate::model::{Backup, Epoch, SessionId, Time};
use crate::record::{PastEpoch, Record};
use crate::wire::Receipt;

pub struct History {
    pub line: Vec<PastEpoch>,
    pub receipt_key: u128,
    /// The count in the last write that was started.
    pub writes: u64,
    /// For the last write that is known to have landed.
    pub receipt: Receipt,
    /// The highest epoch of a client that has seen what the record lacks.
    disproved_in: Option<Epoch>,
}

impl History {
    /// Call it before the counters move on to a new epoch.
    pub fn close_epoch(record: &mut Record) {
        let Record { epoch, writes, next_session, .. } = *record;
        if record.restored {
            // Clients from before it have been reckoned with, and must not set it off again.
            record.line.clear();
        } else if epoch > 0 {
            record.line.push(PastEpoch { epoch, writes, next_session });
            record.line.drain(..record.line.len().saturating_sub(PAST_EPOCHS_MAX));
        }
    }

    pub fn new(record: &Record) -> Self {
        let Record { epoch, writes, receipt_key, .. } = *record;
        let receipt = seal(receipt_key, epoch, writes);
        Self { line: record.line.clone(), receipt_key, writes, receipt, disproved_in: None }
    }

    pub fn confirm_write(&mut self, epoch: Epoch) {
        self.receipt = seal(self.receipt_key, epoch, self.writes);
    }
}

fn seal(key: u128, epoch: Epoch, writes: u64) -> Receipt {
    let mac = Hmac::<Sha256>::new_from_slice(&key.to_le_bytes()).expect("any length will do");
    let mac = mac.chain_update(epoch.to_le_bytes()).chain_update(writes.to_le_bytes());
    let seal = *mac.finalize().into_bytes().first_chunk().expect("it has 32 bytes");
    Receipt { writes, seal: u64::from_le_bytes(seal) }
}

impl Roster {
    /// Takes note if a client has seen an epoch, a write or a session that the record has not had.
    pub(super) fn hear_witness(&mut self, session: SessionId, epoch: Epoch, receipt: Receipt) {
        let History { line, receipt_key, writes, .. } = &self.history;
        let is_sealed = receipt == seal(*receipt_key, epoch, receipt.writes);
        let is_believed = is_sealed || self.takes_bare_word();
        let has_seen_more = match line.binary_search_by_key(&epoch, |it| it.epoch) {
            _ if epoch == self.epoch => is_sealed && receipt.writes > *writes,
            _ if epoch > self.epoch => is_sealed,
            Ok(index) => {
                // The next epoch's ids start where it does, since both follow the clock (G6).
                let next_epoch = line.get(index + 1).map_or(self.epoch, |it| it.epoch);
                let has_unknown_id =
                    (line[index].next_session..next_epoch).contains(&session.get());
                is_sealed && receipt.writes > line[index].writes || is_believed && has_unknown_id
            }
            // The line does not reach back so far.
            Err(0) => false,
            Err(_) => is_believed,
        };
        if has_seen_more {
            tracing::warn!(%session, epoch, "a client has seen more than the record has");
            self.history.disproved_in = self.history.disproved_in.max(Some(epoch));
        }
    }

    /// Takes note if a session from the record has a backup that the record has not had.
    pub(super) fn hear_backup(&mut self, id: SessionId, stated: Backup) {
        let is_from_the_record =
            self.history.line.last().is_some_and(|it| id.get() < it.next_session);
        if stated != self.sessions[id].entry.backup && is_from_the_record && self.takes_bare_word()
        {
            tracing::warn!(session = %id, ?stated, "a client has a backup that the record lacks");
            self.history.disproved_in.get_or_insert(self.epoch);
        }
    }

    fn takes_bare_word(&self) -> bool {
        self.clock.now() < Time(0) + LEASE_MAX
    }

    /// Once a client has proved the record old, the term must end, and this is its last write. A
    /// server that has merely been deposed looks the same from here, but cannot write.
    pub fn disproved_record(&self) -> Option<Record> {
        // The next epoch goes above the witness's, which would otherwise prove this again.
        let epoch = self.epoch.max(self.history.disproved_in?);
        let mut record = Record { epoch, ..self.record() };
        record.declare_restored();
        Some(record)
    }
}

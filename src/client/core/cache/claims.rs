//! A backup's claims and inherited holds, each shared by the batches and guards that name it.

use std::collections::BTreeMap;

use super::Cache;
use crate::client::core::Ticket;
use crate::client::{Error, Event, Release, Request};
use crate::model::{Grant, LockId, Mode, Refusal, SessionId, Time, Token};
use crate::table::Table;

/// What a restarted server grants, not knowing the failed session's mode. EX would be too late
/// wherever that session held PW beside a CR holder (R3).
const BLIND_MODE: Mode = Mode::ProtectedWrite;

#[derive(Clone, Copy, Debug)]
pub struct InheritedHold {
    pub mode: Mode,
    pub token: Token,
    pub unverified: bool,
}

pub type Outcome = Result<InheritedHold, Refusal>;

#[derive(Clone, Copy, Default)]
struct Claim {
    /// Batches and guards. Without any, it is waiting for its cancel to be answered.
    users: u32,
    refusal: Option<Refusal>,
    unverified: bool,
    settled: bool,
}

pub struct Claims {
    seed: u64,
    by_session: BTreeMap<SessionId, Table<Claim>>,
}

impl Claims {
    pub fn new(seed: u64) -> Self {
        Self { seed, by_session: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty()
    }

    /// Says whether there was one.
    pub fn move_one(&mut self, successors: &mut [Cache]) -> bool {
        let Some((&from, table)) = self.by_session.first_key_value() else { return false };
        let lock = table.id_at(table.len() - 1);
        *successors[lock.shard(successors.len())].claims.get(from, lock) = self.remove(from, lock);
        true
    }

    /// It is new if it has no users and the lane has no request for it.
    fn get(&mut self, from: SessionId, lock: LockId) -> &mut Claim {
        let table = self.by_session.entry(from).or_insert_with(|| Table::new(self.seed));
        let position = table.find(lock).unwrap_or_else(|| table.insert(lock, Claim::default()));
        &mut table[position]
    }

    fn remove(&mut self, from: SessionId, lock: LockId) -> Claim {
        let table = self.by_session.get_mut(&from).expect("the caller saw it");
        let position = table.find(lock).expect("the caller saw it");
        let claim = table[position];
        table.remove(position);
        if table.is_empty() {
            self.by_session.remove(&from);
        }
        claim
    }
}

impl Cache {
    /// Counts a user in, who must [leave](Self::leave_claim) again.
    pub(in crate::client::core) fn use_claim(&mut self, from: SessionId, lock: LockId) {
        let claim = self.claims.get(from, lock);
        claim.users += 1;
        if claim.users == 1 {
            self.send_claim(from, lock);
        }
    }

    /// If an earlier one is still being cancelled, this one follows its refusal.
    fn send_claim(&mut self, from: SessionId, lock: LockId) {
        let sent = self.lane.request(lock, Some(from), Request::new(BLIND_MODE), || Time::NEVER);
        if let Err(Error::Refused(reason)) = sent {
            self.refuse_claim(from, lock, reason);
        }
    }

    fn refuse_claim(&mut self, from: SessionId, lock: LockId, reason: Refusal) {
        self.claims.get(from, lock).refusal = Some(reason);
        self.news.push_back(Event::Refused {
            lock,
            inherited_from: Some(from),
            reason,
            context: 0,
        });
    }

    pub(in crate::client::core) fn claim_outcome(
        &mut self,
        from: SessionId,
        lock: LockId,
    ) -> Option<Outcome> {
        let Claim { refusal, unverified, .. } = *self.claims.get(from, lock);
        let hold = self.lane.entry(lock, Some(from)).hold;
        let hold = hold.map(|it| InheritedHold { mode: it.mode, token: it.token, unverified });
        hold.map(Ok).or(refusal.map(Err))
    }

    pub(super) fn handle_claim_event(&mut self, event: Event) {
        match event {
            Event::Granted {
                grant: Grant { lock, inherited_from: Some(from), unverified, .. },
                ..
            } => {
                self.claims.get(from, lock).unverified = unverified;
                self.news.push_back(event);
            }
            Event::Refused { lock, inherited_from: Some(from), reason, .. } => {
                if self.claims.get(from, lock).users == 0 {
                    self.forget_claim(from, lock);
                } else if reason == Refusal::Cancelled && self.lane.standing.check_open().is_ok() {
                    self.send_claim(from, lock);
                } else {
                    self.refuse_claim(from, lock, reason);
                }
            }
            Event::Recall { lock, inherited_from, .. } => {
                let hold = self.lane.entry(lock, inherited_from).hold;
                if hold.is_some_and(|hold| hold.recalled.iter().count() == 1) {
                    self.news.push_back(event);
                }
            }
            _ => {}
        }
    }

    pub fn is_claim_recalled(&self, from: SessionId, lock: LockId) -> bool {
        let hold = self.lane.entry(lock, Some(from)).hold;
        self.lane.standing.check_open().is_err() || hold.is_none_or(|it| !it.recalled.is_empty())
    }

    /// Leaves, and vouches for the hold. The ticket is answered when the shard confirms its
    /// release, or at once if it has other users.
    pub fn settle_claim(&mut self, from: SessionId, lock: LockId) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
        let claim = self.claims.get(from, lock);
        claim.settled = true;
        let ticket = if claim.users > 1 { Ticket::answered(Ok(())) } else { Ticket::new() };
        self.leave_claim_with(from, lock, Some(ticket.clone()));
        Ok(ticket)
    }

    pub fn leave_claim(&mut self, from: SessionId, lock: LockId) {
        if !self.lane.standing.has_halted() {
            self.leave_claim_with(from, lock, None);
        }
    }

    fn leave_claim_with(&mut self, from: SessionId, lock: LockId, ticket: Option<Ticket>) {
        let claim = self.claims.get(from, lock);
        claim.users -= 1;
        let Claim { users: 0, settled, .. } = *claim else { return };
        // It stays until the refusal comes, so that a new claim cannot cross the old.
        if !self.lane.cancel(lock, Some(from)) {
            let how = Release { settled, ..Release::new().inherited_from(from) };
            // It fails only where the claim was refused.
            let _ = self.lane.lower(lock, None, how, ticket);
            self.forget_claim(from, lock);
        }
    }

    fn forget_claim(&mut self, from: SessionId, lock: LockId) {
        self.claims.remove(from, lock);
        self.call_if_drained();
    }
}

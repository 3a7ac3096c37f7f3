//! Knowledge of a failure is lost only if a server stopped before it could record the marks (R4),
//! and passed no table on (R6, R7).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use heirlock::SessionId;
use heirlock::internals::model::{Epoch, Time};
use heirlock::internals::record::Record;

use super::{Checked, Invariant};

#[derive(Default)]
pub struct Knowledge {
    /// The last epoch in which each session joined, or was there when the grace was over.
    present: BTreeMap<SessionId, Epoch>,
    /// The record's epoch and writes, and the calm, when `present` was brought up to date.
    occasion: (Epoch, u64, bool),
    /// Failures that their server has seen whole, each with since when it has been free to write.
    calm_since: BTreeMap<SessionId, Time>,
    /// Those whose marks the record has, by its own word or because there has been time.
    known: BTreeSet<SessionId>,
    /// Losses that stand: an acknowledgement that was never confirmed may go with its server.
    reported: BTreeSet<SessionId>,
}

impl Knowledge {
    pub fn note_acknowledged(&mut self, session: SessionId) {
        self.reported.remove(&session);
    }

    /// A calm server needs no more than `patience` to record a failure's marks.
    pub fn check(
        &mut self,
        record: &Record,
        last_cold_epoch: Epoch,
        is_calm: bool,
        patience: Duration,
        now: Time,
    ) -> Checked {
        let occasion = (record.epoch, record.writes, is_calm);
        if std::mem::replace(&mut self.occasion, occasion) != occasion {
            for it in &record.sessions {
                let epoch = self.present.entry(it.session).or_insert(record.epoch);
                *epoch = if is_calm { record.epoch } else { *epoch };
            }
        }
        if !is_calm {
            self.calm_since.clear();
        }
        for failure in &record.recoveries {
            let session = failure.session;
            let is_seen_whole = self.present.get(&session).is_some_and(|&it| it >= last_cold_epoch);
            if failure.lost && (is_seen_whole || self.known.contains(&session)) {
                return Invariant::Knowledge
                    .broken(format!("that of {session} is lost needlessly"));
            }
            let has_had_time = is_seen_whole
                && is_calm
                && now - *self.calm_since.entry(session).or_insert(now) > patience;
            if failure.lost {
                self.reported.insert(session);
            } else if (has_had_time || failure.complete) && !self.reported.contains(&session) {
                self.known.insert(session);
            }
        }
        Ok(())
    }
}

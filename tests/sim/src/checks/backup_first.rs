//! No ordinary request is granted ahead of the backup while a recovery is open.

use std::collections::BTreeMap;

use heirlock::internals::model::Time;
use heirlock::internals::record::Record;
use heirlock::{Grant, Mode, SessionId};

use super::{Beliefs, Checked, Invariant};

#[derive(Default)]
pub struct BackupFirst {
    /// What each session believed last.
    beliefs: BTreeMap<SessionId, Beliefs>,
    /// What crashed heirs held: a lock, the first failure, the mode, and the earliest that the
    /// fresh period can end (B7).
    reprieved: Vec<(usize, SessionId, Mode, Time)>,
}

impl BackupFirst {
    pub fn note_beliefs(&mut self, session: SessionId, beliefs: &Beliefs) {
        self.beliefs.entry(session).or_default().clone_from(beliefs);
    }

    pub fn note_heir_crashed(&mut self, beliefs: &Beliefs, period_end: Time) {
        let inherited = beliefs.inherited.iter();
        self.reprieved.extend(inherited.map(|&(lock, from, mode)| (lock, from, mode, period_end)));
    }

    /// A verdict, an operator or a restart may end a reprieve.
    pub fn end_reprieves(&mut self, of: Option<SessionId>) {
        self.reprieved.retain(|&(_, from, ..)| of.is_some_and(|of| of != from));
    }

    /// Checks a grant as it leaves its shard. One that fits beside the orphan may have been made
    /// before that shard heard of the failure.
    pub fn check(&self, to: SessionId, grant: &Grant, record: &Record, now: Time) -> Checked {
        let lock = grant.lock.get() as usize;
        let open = record.recoveries.iter().filter(|recovery| recovery.open);
        let orphans = open
            .filter_map(|it| Some((it.session, self.beliefs.get(&it.session)?.ordinary[lock]?)));
        let reprieved =
            self.reprieved.iter().filter(|it| it.0 == lock && now < it.3).map(|it| (it.1, it.2));
        let blocks = |&(_, mode): &(SessionId, Mode)| mode.is_dirty() && !mode.fits(grant.mode);
        match orphans.chain(reprieved).find(blocks).filter(|_| grant.inherited_from.is_none()) {
            Some((failed, _)) => Invariant::BackupFirst.broken(format!(
                "lock {lock} went to session {to} in {} ahead of the backup of {failed}",
                grant.mode
            )),
            None => Ok(()),
        }
    }
}

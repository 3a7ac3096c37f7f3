//! No acknowledged write is lost, or replaced by older data, without a word.

use std::collections::BTreeMap;

use heirlock::SessionId;

use super::{Checked, Invariant};
use crate::scenario::PLACES_MAX;

/// Stands for a stripe's data. Writes are numbered as they start, under a lock, so later data has
/// a higher number.
pub type Version = u64;

/// Where nodes write ranges, each byte counts as a lock.
#[derive(Default)]
pub struct Acknowledged {
    /// By lock: each session's last acknowledged write.
    writes: [BTreeMap<SessionId, Version>; PLACES_MAX],
    /// By lock: writes up to this one may be missing, since an operator cleared the marks.
    cleared: [Version; PLACES_MAX],
    /// Sessions whose writes were reported as possibly lost, with no flag on grants any more.
    reported: Vec<SessionId>,
    /// So were those of every session below this, a restore that an operator has acknowledged.
    restore: Option<SessionId>,
}

impl Acknowledged {
    pub fn note(&mut self, lock: usize, session: SessionId, version: Version) {
        self.writes[lock].insert(session, version);
    }

    pub fn excuse_session(&mut self, session: SessionId) {
        if !self.reported.contains(&session) {
            self.reported.push(session);
        }
    }

    pub fn excuse_sessions_before(&mut self, restore: SessionId) {
        self.restore = self.restore.max(Some(restore));
    }

    pub fn excuse_lock(&mut self, lock: usize, up_to: Version) {
        self.cleared[lock] = up_to;
    }

    /// The oldest data that a read which starts now may return.
    pub fn floor(&self, lock: usize) -> Version {
        let owed = self.writes[lock].iter().filter(|(session, _)| !self.reported.contains(session));
        let owed = owed.filter(|&(&session, _)| Some(session) > self.restore);
        owed.map(|(_, &version)| version).filter(|&it| it > self.cleared[lock]).max().unwrap_or(0)
    }

    pub fn check(lock: usize, found: Version, floor: Version) -> Checked {
        if found >= floor {
            return Ok(());
        }
        Invariant::Data
            .broken(format!("lock {lock} reads v{found} after v{floor} was acknowledged"))
    }
}

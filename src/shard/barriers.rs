//! What holds back every ordinary request on a shard.

use std::collections::BTreeSet;

use super::members::Slot;

#[derive(Default)]
pub struct Barriers {
    /// Recorded sessions that have yet to restate. The grace lasts while there is one (R2).
    awaited: BTreeSet<Slot>,
    /// The grace also lasts while sessions from before a restore may trust their locks (R8).
    owes_wait: bool,
    /// Open recoveries that are blind, or have the whole shard as their scope (B2, R3).
    recoveries: BTreeSet<Slot>,
}

impl Barriers {
    #[inline]
    pub fn hold_back_all(&self) -> bool {
        self.is_grace() || !self.recoveries.is_empty()
    }

    #[inline]
    pub fn is_grace(&self) -> bool {
        !self.awaited.is_empty() || self.owes_wait
    }

    pub fn set_restore_wait(&mut self, is_owed: bool) {
        self.owes_wait = is_owed;
    }

    pub fn wait_for(&mut self, recorded: Slot) {
        self.awaited.insert(recorded);
    }

    /// Says whether that ends the grace.
    pub fn stop_waiting_for(&mut self, recorded: Slot) -> bool {
        self.awaited.remove(&recorded) && !self.is_grace()
    }

    /// Says whether it was down.
    pub fn raise(&mut self, failed: Slot) -> bool {
        self.recoveries.insert(failed)
    }

    /// Says whether it was up.
    pub fn lift(&mut self, failed: Slot) -> bool {
        self.recoveries.remove(&failed)
    }

    pub fn any_recovery(&self) -> Option<Slot> {
        self.recoveries.first().copied()
    }
}

//! What holds for a lock after every visit. A failed check prints the lock and panics, which
//! aborts the server.

use super::members::Slot;
use super::visit::Visit;
use crate::model::ModeSet;

impl Visit<'_> {
    pub fn check(&self) {
        let mut held = ModeSet::EMPTY;
        for hold in self.lock.holds.iter().chain(self.lock.inherited()) {
            self.require(held.fits(hold.mode), "the holds are compatible (G1)");
            self.require(self.shard.tokens.is_spent(hold.token), "the next token is higher (G6)");
            held.insert(hold.mode);
        }
        if cfg!(debug_assertions) {
            let holders = self.lock.holds.iter().map(|it| it.owner.slot);
            self.require(are_distinct(holders), "a session has one ordinary hold");
            let waiters = self.lock.waiters.iter().map(|it| it.owner.slot);
            self.require(are_distinct(waiters), "a session has one request (G3)");
            let failures = self.lock.failed_holds.iter().map(|it| it.from);
            self.require(are_distinct(failures), "a failure leaves one mark (B1)");
        }
    }

    #[track_caller]
    fn require(&self, holds: bool, invariant: &str) {
        assert!(holds, "not so: {invariant}\n{:?}", self.lock);
    }
}

/// Looks only at the newest few, so that a long queue does not take the square of its length.
fn are_distinct(slots: impl DoubleEndedIterator<Item = Slot> + Clone) -> bool {
    slots.clone().rev().take(8).all(|slot| slots.clone().filter(|&it| it == slot).count() == 1)
}

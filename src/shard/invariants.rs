//! What holds for a lock after every visit. A failed check prints the lock and panics, which
//! aborts the server.
//!
//! None of the checks of a release build looks at every hold or request. Instead each hold is
//! checked as it is added, and the queue turns away a session's second request.

use super::lock::Hold;
use super::visit::Visit;

impl Visit<'_> {
    pub fn check_new_hold(&self, hold: Hold) {
        self.require(self.hold_of(hold.owner.slot).is_none(), "a session has one ordinary hold");
        self.require(
            self.lock().holds.modes(None).fits(hold.mode),
            "the holds are compatible (G1)",
        );
        self.require(self.shard.tokens.is_spent(hold.token), "the next token is higher (G6)");
    }

    #[inline]
    pub fn check(&self) {
        if !self.lock().failed_holds.is_empty() {
            self.check_failed_holds();
        }
        if cfg!(debug_assertions) && self.lock().waiters.len() <= 8 {
            let counted = self.lock().waiters.len();
            self.require(self.waiters().count() == counted, "the queue is linked whole");
        }
    }

    fn check_failed_holds(&self) {
        let mut held = self.lock().holds.modes(None);
        for heir in self.lock().inherited() {
            self.require(held.fits(heir.mode), "the holds are compatible (G1)");
            self.require(self.shard.tokens.is_spent(heir.token), "the next token is higher (G6)");
            held.insert(heir.mode);
        }
        if let [earlier @ .., newest] = &self.lock().failed_holds[..] {
            let is_distinct = earlier.iter().all(|it| it.from != newest.from);
            self.require(is_distinct, "a failure leaves one mark (B1)");
        }
    }

    #[inline]
    #[track_caller]
    fn require(&self, is_so: bool, invariant: &str) {
        if !is_so {
            self.fail(invariant);
        }
    }

    #[cold]
    #[track_caller]
    fn fail(&self, invariant: &str) -> ! {
        let holds = Vec::from_iter(self.lock().holds.iter(&self.shard.locks.pools.holds));
        let waiters = Vec::from_iter(self.waiters().take(self.lock().waiters.len()));
        panic!("not so: {invariant}\n{:?}\n{holds:?}\n{waiters:?}", self.lock());
    }
}

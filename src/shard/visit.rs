//! The one way in which a lock changes: catch up with the news, act, serve the queue.

use super::Shard;
use super::lock::Lock;
use super::members::{Change, Owner};
use crate::model::LockId;
use crate::transport::Outbox;
use crate::wire::{Message, ShardReply};

/// A lock in its full form, with what the rules need around it. The rules are its methods, in
/// `grant.rs`, `inherit.rs`, `quota.rs` and `restate.rs`.
pub struct Visit<'a> {
    pub shard: &'a mut Shard,
    pub lock: &'a mut Lock,
    out: &'a mut Outbox,
}

impl Shard {
    #[inline(never)]
    pub(super) fn visit<R>(
        &mut self,
        id: LockId,
        out: &mut Outbox,
        act: impl FnOnce(&mut Visit<'_>) -> R,
    ) -> R {
        let mut taken = self.locks.take(id);
        self.members.count_lock(&taken.lock, Change::Remove);
        let mut visit = Visit { shard: self, lock: &mut taken.lock, out };
        // All news starts a sweep, so without one every lock is up to date.
        if visit.shard.sweep.is_running() {
            visit.catch_up();
            visit.serve();
        }
        let result = act(&mut visit);
        visit.serve();
        visit.check();
        self.members.count_lock(&taken.lock, Change::Add);
        self.locks.put_back(taken);
        result
    }
}

impl Visit<'_> {
    /// Applies what has happened to the lock's members since it was last visited.
    fn catch_up(&mut self) {
        let members = &self.shard.members;
        self.lock.waiters.retain(|waiter| members.may_wait(waiter.owner));
        self.lock.claims.retain(|claim| members.may_wait(claim.owner));
        for index in (0..self.lock.holds.len()).rev() {
            if self.shard.members.is_void(self.lock.holds[index].owner) {
                let hold = self.lock.drop_hold(index);
                self.orphan(hold);
            }
        }
        self.catch_up_failed_holds();
    }

    /// Answers whatever can be answered now. Claims pass the whole queue (B3).
    fn serve(&mut self) {
        self.drop_spent_failed_holds();
        self.answer_claims();
        if !self.lock.waiters.is_empty() && !self.is_held_back() {
            self.grant_waiters();
            self.recall_blockers();
        }
        if !self.lock.is_in_use() {
            self.lock.value = None;
        }
    }

    /// Whether ordinary requests must queue here and cause neither grant nor recall (B2, R2).
    pub fn is_held_back(&self) -> bool {
        self.shard.barriers.hold_back_all()
            || self.lock.failed_holds.iter().any(|it| self.shard.members.protects(it))
    }

    /// Sends a reply about an entry, unless its owner has yet to restate it. What is still due
    /// then is sent again (S4).
    pub fn send(&mut self, owner: Owner, reply: ShardReply) {
        let members = &self.shard.members;
        if let Some(peer) = members[owner.slot].peer.filter(|_| !members.is_stale(owner)) {
            reply.encode(self.out.to(peer));
        }
    }
}

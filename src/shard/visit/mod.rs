//! How a lock changes, unless it is plain: catch up with the news, act, serve the queue.

mod changes;

use super::Shard;
use super::blocks::Block;
use super::lock::{Hold, Lock, Recalls, Waiter};
use super::locks::{Entry, Move};
use super::members::{Owner, Slot};
use crate::model::{LockId, Mode, SessionId};
use crate::transport::Outbox;
use crate::wire::{Message, ShardReply};

/// A lock in its full form, with what the rules need around it. The rules are its methods, in
/// `grant.rs`, `recall.rs`, `inherit.rs`, `marks.rs`, `quota.rs` and `restate.rs`. They can change
/// the lock only through those in `changes.rs`.
pub struct Visit<'a> {
    pub shard: &'a mut Shard,
    lock: &'a mut Lock,
    block: Block,
    out: &'a mut Outbox,
    /// Roughly how many holds and requests it has dealt with.
    pub steps: usize,
    /// The lock stands for a piece of one with ranges, whose own visit does the counting.
    pub is_piece: bool,
}

impl Shard {
    #[inline(never)]
    pub(super) fn visit<R>(
        &mut self,
        id: LockId,
        out: &mut Outbox,
        act: impl FnOnce(&mut Visit<'_>) -> R,
    ) -> R {
        self.open(id, out, |visit| {
            // All news starts a sweep, so without one every lock is up to date.
            if visit.shard.sweep.is_running() {
                visit.catch_up();
                visit.serve();
            }
            let result = act(visit);
            visit.serve();
            result
        })
    }

    /// Changes a lock and applies no rule, for a shard that has yet to serve anyone.
    pub(super) fn edit<R>(&mut self, id: LockId, act: impl FnOnce(&mut Visit<'_>) -> R) -> R {
        self.open(id, &mut Outbox::default(), act)
    }

    #[inline(always)]
    fn open<R>(
        &mut self,
        id: LockId,
        out: &mut Outbox,
        act: impl FnOnce(&mut Visit<'_>) -> R,
    ) -> R {
        let mut lock = Lock::new(id);
        let place = self.locks.take(&mut lock);
        let block = Block::of(place.position);
        let mut visit =
            Visit { shard: self, lock: &mut lock, block, out, steps: 0, is_piece: false };
        let result = act(&mut visit);
        visit.check();
        self.upgraders.clear();
        if let Some(moved) = self.locks.put_back(lock, place) {
            self.follow(moved);
        }
        result
    }

    /// Keeps a lock that has moved to another block within reach of the news.
    #[inline]
    pub(super) fn follow(&mut self, Move { from, position }: Move) {
        let to = Block::of(position);
        if self.sweep.is_running() {
            self.sweep.follow(from, to);
        }
        match self.locks.table[position] {
            Entry::Sole(hold, None) => self.members[hold.owner.slot].blocks.insert(to),
            Entry::Ranges(index) => self.locks.ranges[index].note_members(to, &mut self.members),
            _ => self.note_members(position),
        }
    }

    fn note_members(&mut self, position: usize) {
        let to = Block::of(position);
        self.locks.read(position, |lock| {
            let members = &mut self.members;
            lock.owners(&self.locks.pools).for_each(|it| members[it.slot].blocks.insert(to));
            lock.failed_holds.iter().for_each(|it| members[it.from].blocks.insert(to));
            lock.claims.iter().for_each(|it| members.note_named(it.from, to));
        });
    }
}

impl<'a> Visit<'a> {
    /// Only its failed holds and its value block may be changed.
    pub fn of_piece(
        shard: &'a mut Shard,
        lock: &'a mut Lock,
        block: Block,
        out: &'a mut Outbox,
    ) -> Self {
        Self { shard, lock, block, out, steps: 0, is_piece: true }
    }

    #[inline]
    pub fn lock(&self) -> &Lock {
        self.lock
    }

    /// A member's ordinary hold.
    #[inline]
    pub fn hold_of(&self, slot: Slot) -> Option<Hold> {
        self.lock.holds.get(&self.shard.locks.pools.holds, slot)
    }

    #[inline]
    pub fn waiter_of(&self, slot: Slot) -> Option<Waiter> {
        self.lock.waiters.get(&self.shard.locks.pools.waiters, slot)
    }

    /// The queue, from this member's request on.
    #[inline]
    pub fn waiters_from(&self, first: Option<Slot>) -> impl Iterator<Item = Waiter> {
        self.lock.waiters.iter_from(&self.shard.locks.pools.waiters, first)
    }

    #[inline]
    pub fn waiters(&self) -> impl Iterator<Item = Waiter> {
        self.waiters_from(self.lock.waiters.first())
    }

    /// Applies what has happened to the lock's members since it was last visited.
    fn catch_up(&mut self) {
        let (members, pools) = (&self.shard.members, &self.shard.locks.pools);
        let (outdated, steps) = members.outdated_on(self.lock, pools);
        self.steps += steps;
        for slot in outdated {
            if self.waiter_of(slot).is_some_and(|it| !self.shard.members.may_wait(it.owner)) {
                self.remove_waiter(slot);
            }
            if let Some(hold) = self.hold_of(slot).filter(|it| self.shard.members.is_void(it.owner))
            {
                self.drop_hold(hold);
                self.orphan(hold);
            }
        }
        for index in (0..self.lock.claims.len()).rev() {
            if !self.shard.members.may_wait(self.lock.claims[index].owner) {
                self.remove_claim(index);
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
        }
        self.recall_blockers();
        if !self.lock.failed_holds.is_empty() {
            self.merge_marks();
            self.record_marks();
        }
        if self.lock.value.is_some() && !self.lock.is_in_use() {
            self.set_value(None);
        }
    }

    /// Drops an ordinary hold that was not released properly.
    pub fn drop_hold(&mut self, hold: Hold) {
        self.remove_hold(hold);
        self.distrust_value(hold.mode);
    }

    /// A holder in this mode has gone without a word. A writer may have changed what the value
    /// block describes (G7).
    pub fn distrust_value(&mut self, held: Mode) {
        if held.is_dirty() {
            self.set_value(None);
        }
    }

    /// Whether ordinary requests must queue here and cause neither grant nor recall (B2, R2).
    pub fn is_held_back(&self) -> bool {
        self.shard.barriers.hold_back_all()
            || self.lock.failed_holds.iter().any(|it| self.shard.members.protects(it))
    }

    #[inline]
    pub fn send_recalls(&mut self, hold: Hold, from: Option<SessionId>, new: Recalls) -> u64 {
        self.shard.members[hold.owner.slot].send_recalls((self.lock.id, from), hold, new, self.out)
    }

    /// Sends a reply about an entry, unless its owner has yet to restate it. What is still due
    /// then is sent again (S4).
    #[inline(always)]
    pub fn send(&mut self, owner: Owner, reply: ShardReply) {
        if let Some(peer) = self.shard.members.peer_of(owner) {
            reply.encode(self.out.to(peer));
        }
    }
}

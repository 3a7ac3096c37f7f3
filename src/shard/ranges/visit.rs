//! How a lock with ranges changes: catch up with the news where it matters, act, serve the queue.

use super::piece::FullPiece;
use super::{Piece, RangeLock, RangeWaiter};
use crate::model::limits::{EXCESS_CUTS_MAX, LOCKS_PER_SESSION_MAX, RANGES_OVERSHOOT_MAX};
use crate::model::{ByteRange, LockId, Refusal, SessionId};
use crate::shard::blocks::Block;
use crate::shard::lock::{Hold, Holds, Lock};
use crate::shard::locks::Entry;
use crate::shard::members::{Change, Members, Owner, Slot};
use crate::shard::visit::Visit;
use crate::shard::{Shard, ShardConfig};
use crate::table::RangeMap;
use crate::transport::Outbox;
use crate::wire::change::Holding;
use crate::wire::{Fault, Features, Message, Ranged, ShardReply, ShardRequest};

/// Pieces that the sweep deals with at a time.
const SWEPT_PIECES: usize = if cfg!(debug_assertions) { 2 } else { 256 };

pub struct RangeVisit<'a> {
    pub shard: &'a mut Shard,
    /// Only `changes.rs` changes it.
    pub(super) lock: &'a mut RangeLock,
    pub(super) block: Block,
    pub(super) out: &'a mut Outbox,
    /// The bytes that have changed while anything waited.
    pub(super) touched: RangeMap<()>,
    /// The last change of a hold, which may go on over the next bytes. A standby is told once.
    pub(super) untold: Option<(ByteRange, Slot, Option<Holding>)>,
    /// Roughly how many holds and requests it has dealt with.
    pub steps: usize,
}

impl Shard {
    /// For a request about a range, or about the whole of a lock that has ranges.
    #[inline(never)]
    pub(in crate::shard) fn handle_range_request(
        &mut self,
        lock: LockId,
        owner: Owner,
        Ranged { range, extent, message }: Ranged<ShardRequest>,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        self.visit_ranges(lock, range, out, |visit| {
            visit.check_overshoot(owner, range)?;
            match message {
                ShardRequest::Acquire(_, ask) if extent.contains(range) => {
                    visit.acquire(owner, ask, range, extent)?;
                }
                _ if extent != range => return Err(Fault::Malformed),
                ShardRequest::Lower(lowering) => visit.lower(owner.slot, range, lowering),
                ShardRequest::Cancel(_, None) => visit.cancel(owner, range),
                ShardRequest::Cancel(_, Some(from)) => visit.cancel_claim(owner, from, range),
                ShardRequest::Claim { from, mode, tell_queued, .. } => {
                    visit.claim(owner, from, mode, tell_queued, range)?;
                }
                ShardRequest::Restate(said) => visit.restate(owner, range, said)?,
                _ => return Err(Fault::Malformed),
            }
            Ok(())
        })
    }

    /// `range` is brought up to date first.
    pub(in crate::shard) fn visit_ranges<R>(
        &mut self,
        id: LockId,
        range: ByteRange,
        out: &mut Outbox,
        act: impl FnOnce(&mut RangeVisit<'_>) -> R,
    ) -> R {
        self.open_ranges(id, out, |visit| {
            if visit.shard.sweep.is_running() {
                visit.drop_void_requests();
                visit.catch_up(range);
                visit.touch(range);
            }
            visit.serve();
            let result = act(visit);
            visit.serve();
            result
        })
    }

    /// Brings a slice of a lock up to date, from `start` on. Returns where to go on, and its steps.
    pub(in crate::shard) fn sweep_ranges(
        &mut self,
        id: LockId,
        start: u64,
        out: &mut Outbox,
    ) -> (Option<u64>, usize) {
        let Some((_, index)) = self.locks.find_ranges(id) else { return (None, 0) };
        let rest = ByteRange::WHOLE.starting_at(start);
        let next = self.locks.ranges[index].pieces.within(rest).nth(SWEPT_PIECES);
        let next = next.map(|(piece, _)| piece.start);
        let slice = ByteRange::new(start, next.unwrap_or(u64::MAX));
        (next, self.visit_ranges(id, slice, out, |visit| visit.steps))
    }

    /// Looks at what is in each request's way, ahead of the sweep. Returns its steps.
    pub(in crate::shard) fn hurry_ranges(&mut self, id: LockId, out: &mut Outbox) -> usize {
        self.open_ranges(id, out, |visit| {
            visit.drop_void_requests();
            for index in 0..visit.lock.waiters.len() {
                let RangeWaiter { range, blocked_at, .. } = visit.lock.waiters[index];
                let obstacle = visit.lock.pieces.first_stretch(range.starting_at(blocked_at));
                let (obstacle, _) = obstacle.expect("it is one of the request's bytes");
                visit.catch_up(obstacle);
                visit.touch(obstacle);
            }
            visit.serve();
            visit.steps
        })
    }

    /// Changes a lock and serves nobody, as [`edit`](Self::edit) does.
    pub(in crate::shard) fn edit_ranges<R>(
        &mut self,
        id: LockId,
        act: impl FnOnce(&mut RangeVisit<'_>) -> R,
    ) -> R {
        self.open_ranges(id, &mut Outbox::default(), act)
    }

    fn open_ranges<R>(
        &mut self,
        id: LockId,
        out: &mut Outbox,
        act: impl FnOnce(&mut RangeVisit<'_>) -> R,
    ) -> R {
        let (position, index, mut lock, whole) = match self.locks.find_ranges(id) {
            Some((position, index)) => (position, index, self.locks.ranges.take(index), None),
            None => {
                let (index, mut whole) = (self.locks.ranges.reserve(), Lock::new(id));
                let position = self.locks.replace(&mut whole, Entry::Ranges(index));
                (position, index, Box::new(RangeLock::new(id)), Some(whole))
            }
        };
        let was_contended = whole.as_ref().map_or(lock.is_contended(), Lock::is_contended);
        let (block, touched) = (Block::of(position), RangeMap::default());
        let mut visit = RangeVisit {
            shard: self,
            lock: &mut lock,
            block,
            out,
            touched,
            untold: None,
            steps: 0,
        };
        whole.into_iter().for_each(|whole| visit.take_over(whole));
        let result = act(&mut visit);
        self.locks.note_contention(position, was_contended, lock.is_contended());
        if lock.is_empty() {
            self.locks.ranges.free(index);
            self.locks.remove(position).into_iter().for_each(|moved| self.follow(moved));
        } else {
            self.locks.ranges.put(index, lock);
        }
        result
    }
}

impl RangeLock {
    /// Has each of its members note that it lies in this block now.
    pub fn note_members(&self, block: Block, members: &mut Members) {
        for (_, piece) in self.pieces.iter() {
            piece.all_holds().for_each(|(it, _)| members[it.owner.slot].blocks.insert(block));
            piece.failed_holds().iter().for_each(|it| members[it.from].blocks.insert(block));
        }
        self.waiters.iter().for_each(|it| members[it.waiter.owner.slot].blocks.insert(block));
        for (_, claim) in &self.claims {
            members[claim.owner.slot].blocks.insert(block);
            members.note_named(claim.from, block);
        }
    }
}

impl RangeVisit<'_> {
    pub fn lock(&self) -> &RangeLock {
        self.lock
    }

    /// Lets the rules for a whole lock change a piece's failed holds, and the value block. They see
    /// which modes are held there, but not by whom.
    pub fn as_lock<R>(
        &mut self,
        piece: &mut FullPiece,
        act: impl FnOnce(&mut Visit<'_>) -> R,
    ) -> R {
        let mut lock = Lock {
            holds: Holds::standing_for(&piece.holds),
            failed_holds: std::mem::take(&mut piece.failed_holds),
            value: self.lock.value,
            ..Lock::new(self.lock.id)
        };
        let mut visit = Visit::of_piece(self.shard, &mut lock, self.block, self.out);
        let result = act(&mut visit);
        visit.check();
        (piece.failed_holds, self.lock.value) = (lock.failed_holds, lock.value);
        result
    }

    /// Lets `change` have each stretch of `range` that `is_meant`, and then does what follows for
    /// its failed holds.
    pub fn edit(
        &mut self,
        range: ByteRange,
        is_meant: impl Fn(&Members, Option<&Piece>) -> bool,
        mut change: impl FnMut(&mut Self, ByteRange, &mut FullPiece),
    ) {
        self.edit_as_is(range, is_meant, |this, stretch, piece| {
            change(this, stretch, piece);
            if !piece.failed_holds.is_empty() {
                this.as_lock(piece, |lock| {
                    lock.drop_spent_failed_holds();
                    lock.merge_marks();
                    lock.record_marks();
                });
            }
        });
    }

    /// Applies what has happened to the members that have something in `range`.
    pub(super) fn catch_up(&mut self, range: ByteRange) {
        let may_be_outdated = |members: &Members, piece: Option<&Piece>| {
            let is_void = |piece: &Piece| piece.holds().iter().any(|it| members.is_void(it.owner));
            piece.is_some_and(|piece| !piece.failed_holds().is_empty() || is_void(piece))
        };
        self.edit(range, may_be_outdated, |this, _, piece| {
            let is_void = |hold: &mut Hold| this.shard.members.is_void(hold.owner);
            let void = Vec::from_iter(piece.holds.extract_if(.., is_void));
            this.as_lock(piece, |lock| {
                for hold in void {
                    lock.distrust_value(hold.mode);
                    lock.orphan(hold);
                }
                lock.catch_up_failed_holds();
            });
        });
    }

    fn drop_void_requests(&mut self) {
        self.steps += self.lock.waiters.len();
        for index in (0..self.lock.waiters.len()).rev() {
            if !self.shard.members.may_wait(self.lock.waiters[index].waiter.owner) {
                self.remove_waiter(index);
            }
        }
        for index in (0..self.lock.claims.len()).rev() {
            if !self.shard.members.may_wait(self.lock.claims[index].1.owner) {
                self.remove_claim(index);
            }
        }
    }

    /// Answers whatever can be answered now. Claims pass the whole queue (B3).
    fn serve(&mut self) {
        if !self.touched.is_empty() {
            self.answer_claims();
            self.grant_waiters();
            self.recall_blockers();
            self.touched = RangeMap::default();
        }
        if !self.lock.is_in_use() {
            self.set_value(None);
        }
    }

    /// Releases and restatements are never refused, and can cut pieces. So far beyond the limits, a
    /// session that keeps cutting loses its connection. Those that only share the lock do not.
    fn check_overshoot(&mut self, owner: Owner, range: ByteRange) -> Result<(), Fault> {
        let cuts = |at| self.lock.pieces.run_at(at).is_some_and(|(run, _)| run.start != at);
        if !cuts(range.start) && !cuts(range.end) {
            return Ok(());
        }
        let Shard { config: ShardConfig { quota, .. }, locks, members, .. } = self.shard;
        let member = &mut members[owner.slot];
        let is_far_beyond = self.lock.size() >= RANGES_OVERSHOOT_MAX * quota.ranges_per_lock
            || (locks.bytes() + self.lock.bytes()) / 2 >= quota.bytes
            || member.counts.entries >= 2 * LOCKS_PER_SESSION_MAX;
        member.excess_cuts = member.excess_cuts.saturating_add(is_far_beyond.into());
        match is_far_beyond && member.excess_cuts > EXCESS_CUTS_MAX {
            true => Err(Fault::Limit),
            false => Ok(()),
        }
    }

    pub(super) fn is_new(&self) -> bool {
        self.lock.is_empty()
    }

    /// The lock is in the table for as long as the visit lasts.
    pub(super) fn fits_the_table(&self) -> bool {
        !self.is_new() || self.shard.locks.len() <= self.shard.config.quota.locks
    }

    /// As [`Visit::send`]. A client that knows no ranges has asked for the whole lock, and hears of that.
    pub(super) fn send(&mut self, owner: Owner, reply: Ranged<ShardReply>) {
        let Some(peer) = self.shard.members.peer_of(owner) else { return };
        match reply.message {
            _ if self.takes_ranges(owner) => reply.encode(self.out.to(peer)),
            ShardReply::Extent(..) => {}
            ShardReply::Awaited(..) if !reply.range.is_whole() => {}
            message => message.encode(self.out.to(peer)),
        }
    }

    pub(super) fn takes_ranges(&self, owner: Owner) -> bool {
        self.shard.members[owner.slot].features.contains(Features::RANGES)
    }

    pub(super) fn refuse(
        &mut self,
        owner: Owner,
        from: Option<SessionId>,
        range: ByteRange,
        refusal: Refusal,
    ) {
        self.shard.activity.note_refusal(refusal);
        self.send(owner, Ranged::new(range, ShardReply::Refused(self.lock.id, from, refusal)));
    }

    pub(super) fn added(&self) -> Change {
        Change::Add(self.block)
    }
}

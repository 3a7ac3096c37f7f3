//! Every change that a visit can make to a lock with ranges. Each keeps the members' counts right,
//! and tells the standby and the record.
//!
//! The counts are of pieces. Everything else is by bytes, so splitting and joining pieces is no news.

use super::piece::FullPiece;
use super::{Piece, RangeVisit, RangeWaiter};
use crate::model::{ByteRange, ModeSet, Value};
use crate::record::Mark;
use crate::roster::mail::MarkChange;
use crate::shard::lock::{Claim, FailedHold, Hold, Lock};
use crate::shard::members::{Change, Members, Slot};
use crate::wire::change::{Change as Told, Holding, Remains};

impl RangeVisit<'_> {
    /// Lets `change` have each stretch of `range` that `is_meant`, and applies no rule.
    pub fn edit_as_is(
        &mut self,
        mut range: ByteRange,
        is_meant: impl Fn(&Members, Option<&Piece>) -> bool,
        mut change: impl FnMut(&mut Self, ByteRange, &mut FullPiece),
    ) {
        loop {
            let mut stretches = self.lock.pieces.stretches(range).inspect(|_| self.steps += 1);
            let next = stretches.find(|&(_, piece)| is_meant(&self.shard.members, piece));
            let Some((stretch, old)) = next else { break };
            let old = old.map(Piece::unpack).unwrap_or_default();
            drop(stretches);
            let mut new = old.clone();
            change(self, stretch, &mut new);
            if new != old {
                self.replace(stretch, &old, new);
            }
            range.start = stretch.end;
        }
        self.stream_untold_hold();
    }

    fn stream_untold_hold(&mut self) {
        let (id, Some((range, slot, holding))) = (self.lock.id, self.untold.take()) else { return };
        let told = holding.map_or(Told::NoHold(id, slot.into()), |it| Told::Hold(id, it));
        self.shard.stream_range_change(range, told);
    }

    fn replace(&mut self, range: ByteRange, old: &FullPiece, new: FullPiece) {
        self.steps += 8 + new.holds.len();
        for gone in old.holds.iter().filter(|it| new.hold_of(it.owner.slot).is_none()) {
            self.note_hold(range, gone.owner.slot, Some(*gone), None);
        }
        for &hold in &new.holds {
            self.note_hold(range, hold.owner.slot, old.hold_of(hold.owner.slot), Some(hold));
        }
        for gone in old.failed_holds.iter().filter(|it| new.failed_hold_of(it.from).is_none()) {
            self.note_failed_hold(range, gone.from, Some(*gone), None);
        }
        for &failed in &new.failed_holds {
            self.note_failed_hold(
                range,
                failed.from,
                old.failed_hold_of(failed.from),
                Some(failed),
            );
        }
        self.put(range, Piece::pack(new));
        self.touch(range);
    }

    fn put(&mut self, range: ByteRange, piece: Option<Piece>) {
        piece.iter().for_each(|piece| self.check(range, piece));
        let (added, members, tally) = (self.added(), &mut self.shard.members, &mut self.lock.tally);
        self.lock.pieces.set_counting(range, piece, |_, piece, comes| {
            piece.count(if comes { added } else { Change::Remove }, members, tally);
        });
    }

    fn check(&self, range: ByteRange, piece: &Piece) {
        let (id, mut held) = (self.lock.id, ModeSet::EMPTY);
        for (Hold { mode, token, .. }, _) in piece.all_holds() {
            assert!(held.fits(mode), "not so: the holds fit (G1)\n{id} {range} {piece:?}");
            let is_spent = self.shard.tokens.is_spent(token);
            assert!(is_spent, "not so: the next token is higher (G6)\n{id} {range} {piece:?}");
            held.insert(mode);
        }
    }

    fn note_hold(&mut self, range: ByteRange, slot: Slot, old: Option<Hold>, new: Option<Hold>) {
        let (id, holding) = (self.lock.id, new.map(Holding::from));
        match &mut self.untold {
            _ if old.map(Holding::from) == holding => {}
            Some((last, its, held)) if (last.end, *its, *held) == (range.start, slot, holding) => {
                last.end = range.end;
            }
            _ => {
                self.stream_untold_hold();
                self.untold = Some((range, slot, holding));
            }
        }
        self.shard.members.count_debt_on((id, None), Some(range), old, new);
    }

    fn note_failed_hold(
        &mut self,
        range: ByteRange,
        from: Slot,
        old: Option<FailedHold>,
        new: Option<FailedHold>,
    ) {
        let id = self.lock.id;
        if old.map(Remains::from) != new.map(Remains::from) {
            let gone = Told::NoRemnant(id, from.into());
            self.shard
                .stream_range_change(range, new.map_or(gone, |it| Told::Remnant(id, it.into())));
        }
        let (members, debt) = (&mut self.shard.members, (id, Some(from)));
        match [old, new].map(|it| it?.heir) {
            [Some(old), Some(new)] if old.owner.slot != new.owner.slot => {
                members.count_debt_on(debt, Some(range), Some(old), None);
                members.count_debt_on(debt, Some(range), None, Some(new));
            }
            [old, new] => members.count_debt_on(debt, Some(range), old, new),
        }
        let [old, new] = [old, new].map(|it| it?.recorded);
        if old != new {
            members[from].recovery.reported = None;
            let mark = Mark { from: members[from].session, lock: id, range };
            self.shard.reports.note_mark(MarkChange { mark, old, new });
        }
    }

    /// Has the queue looked at again for these bytes.
    pub(super) fn touch(&mut self, range: ByteRange) {
        if self.lock.is_contended() {
            self.touched.set(range, Some(()));
        }
    }

    pub fn add_waiter(&mut self, index: usize, waiter: RangeWaiter) {
        self.shard.members.count_waiting(waiter.waiter.owner, self.added());
        self.lock.waiters.insert(index, waiter);
        self.touch(waiter.range);
        let (lock, is_last) = (&*self.lock, index + 1 == self.lock.waiters.len());
        self.shard.stream_with(|output| match is_last {
            true => waiter.describe(lock.id, output),
            false => lock.describe_queue(output),
        });
    }

    pub(super) fn remove_waiter(&mut self, index: usize) -> RangeWaiter {
        self.touch(self.lock.waiters[index].range);
        let removed = self.lock.waiters.remove(index).expect("it was just read");
        let owner = removed.waiter.owner;
        self.shard.members.count_waiting(owner, Change::Remove);
        self.shard
            .stream_range_change(removed.range, Told::NoWaiter(self.lock.id, owner.slot.into()));
        if self.lock.waiters.len() < self.lock.waiters.capacity() / 4 {
            self.lock.waiters.shrink_to(2 * self.lock.waiters.len());
        }
        removed
    }

    pub(super) fn note_obstacle(&mut self, index: usize, blocked_at: u64) {
        self.lock.waiters[index].blocked_at = blocked_at;
    }

    pub(super) fn add_claim(&mut self, range: ByteRange, claim: Claim) {
        self.shard.members.count_waiting(claim.owner, self.added());
        self.shard.members.note_named(claim.from, self.block);
        self.shard.members.claiming += 1;
        self.lock.claims.push((range, claim));
    }

    pub(super) fn remove_claim(&mut self, index: usize) -> Claim {
        let (_, claim) = self.lock.claims.remove(index);
        self.shard.members.count_waiting(claim.owner, Change::Remove);
        self.shard.members.claiming -= 1;
        claim
    }

    pub fn set_value(&mut self, value: Option<Value>) {
        if std::mem::replace(&mut self.lock.value, value) != value {
            self.shard.stream_change(Told::Value(self.lock.id, value.as_ref()));
        }
    }

    /// Makes one piece of a whole lock. Nothing changes for any byte, so only a standby hears of it.
    pub(super) fn take_over(&mut self, mut whole: Lock) {
        let (id, range) = (whole.id, ByteRange::WHOLE);
        let (mut holds, waiters) = self.shard.locks.empty_out(&mut whole);
        let members = &mut self.shard.members;
        members.sharing -= holds.len().saturating_sub(1);
        members.marked -= usize::from(whole.is_marked());
        holds.iter().for_each(|hold| members.count_hold(hold, Change::Remove));
        whole.failed_holds.iter().for_each(|it| members.count_failed_hold(it, Change::Remove));
        holds.sort_unstable_by_key(|hold| hold.owner.slot);
        if let Some(piece) = Piece::pack(FullPiece { holds, failed_holds: whole.failed_holds }) {
            for (hold, from) in piece.all_holds().filter(|it| !it.0.recalls.awaited().is_empty()) {
                self.shard.members[hold.owner.slot].debts.split((id, from));
            }
            let holds = piece.holds().iter().map(|it| Told::NoHold(id, it.owner.slot.into()));
            let remnants =
                piece.failed_holds().iter().map(|it| Told::NoRemnant(id, it.from.into()));
            holds.chain(remnants).for_each(|gone| self.shard.stream_change(gone));
            self.shard.stream_with(|output| piece.describe(id, range, output));
            self.put(range, Some(piece));
            // A crowd may not have heard yet that a request has left (G4).
            self.touched.set(range, Some(()));
        }
        if !waiters.is_empty() {
            self.shard.stream_change(Told::NoWaiters(id));
        }
        for waiter in waiters {
            self.shard.members.count_waiting(waiter.owner, Change::Remove);
            self.add_waiter(self.lock.waiters.len(), RangeWaiter::new(waiter, range, range));
        }
        self.lock.claims.extend(whole.claims.into_iter().map(|claim| (range, claim)));
        self.lock.value = whole.value;
    }
}

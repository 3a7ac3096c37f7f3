//! Squaring what a client says of its ranges on a new connection with what the shard has (X7).
//!
//! A client restates all of a lock's holds before any of its requests there.

use super::piece::FullPiece;
use super::{Piece, RangeVisit, RangeWaiter};
use crate::model::{ByteRange, Refusal};
use crate::shard::lock::{Hold, Waiter};
use crate::shard::members::{Members, Owner};
use crate::wire::{Ask, Fault, Ranged, Restatement, ShardReply};

impl RangeVisit<'_> {
    /// Takes a request that is new, or is said again. One that already waits keeps its place.
    pub(super) fn acquire(
        &mut self,
        owner: Owner,
        ask: Ask,
        range: ByteRange,
        desired: ByteRange,
    ) -> Result<(), Fault> {
        self.drop_unstated(owner, ask, range);
        let (held, now) = (self.held_by(owner.slot, range), self.shard.clock.now());
        let waiter =
            Waiter { is_upgrade: held.is_above_null(), ..Waiter::new(owner, ask, None, now) };
        let (mut request, mut place) = (RangeWaiter::new(waiter, range, desired), None);
        let is_earlier =
            |it: &RangeWaiter| it.waiter.owner.slot == owner.slot && it.range.overlaps(range);
        while let Some(index) = self.lock.waiters.iter().position(is_earlier) {
            if self.lock.waiters[index].waiter.owner == owner {
                return Err(Fault::OutOfOrder);
            }
            let earlier = self.remove_waiter(index);
            if (earlier.range, earlier.waiter.mode) == (range, ask.mode) && !ask.nowait {
                (request.waiter.since, place) = (earlier.waiter.since, Some(index));
            }
        }
        if held.is_across(ask.mode) {
            // An earlier grant may have grown over these bytes, unknown to the client.
            self.refuse(owner, None, range, Refusal::Deadlock);
        } else if let Some(place) = place {
            self.add_waiter(place, request);
            if ask.tell_queued {
                self.send(owner, Ranged::new(range, ShardReply::Queued(self.lock.id, None)));
            }
        } else {
            self.request(request, ask, &held);
        }
        Ok(())
    }

    /// What was not restated has been given up, unless it is this request's lost grant.
    fn drop_unstated(&mut self, owner: Owner, ask: Ask, range: ByteRange) {
        if self.shard.members[owner.slot].counts.stale == 0 {
            return;
        }
        let seen = self.shard.members[owner.slot].seen;
        let is_meant = |_: &Members, piece: Option<&Piece>| {
            let unstated =
                piece.and_then(|it| it.hold_of(owner.slot)).filter(|it| it.owner != owner);
            unstated.is_some_and(|Hold { mode, token, .. }| mode != ask.mode || token <= seen)
        };
        self.edit(range, is_meant, |this, _, piece| {
            let hold = piece.hold_of(owner.slot).expect("it was just read");
            piece.set_hold(owner.slot, None);
            this.as_lock(piece, |lock| lock.distrust_value(hold.mode));
        });
    }

    pub(super) fn restate(
        &mut self,
        owner: Owner,
        range: ByteRange,
        said: Restatement,
    ) -> Result<(), Fault> {
        let member = &self.shard.members[owner.slot];
        if member.restated {
            return Err(Fault::OutOfOrder);
        }
        // A client that knows no ranges takes whatever bytes it has inherited for the whole lock.
        let overstates = member.known && !self.takes_ranges(owner) && said.inherited_from.is_some();
        let holder = (owner.slot, self.slot_of(said.inherited_from));
        let is_meant = |_: &Members, piece: Option<&Piece>| {
            let has =
                |it: &Piece| it.all_holds().any(|(hold, from)| (hold.owner.slot, from) == holder);
            !overstates || piece.is_some_and(has)
        };
        let mut outcome = None;
        self.edit(range, is_meant, |this, _, piece| {
            if outcome.is_none_or(|it: Result<_, _>| it.is_ok()) {
                outcome = Some(this.restate_piece(piece, owner, said));
            }
        });
        outcome.unwrap_or(Err(Fault::BadRestatement))?;
        self.repeat_recalls(range, owner, said.inherited_from);
        said.ask.map_or(Ok(()), |ask| self.acquire(owner, ask, range, range))
    }

    fn restate_piece(
        &mut self,
        piece: &mut FullPiece,
        owner: Owner,
        said: Restatement,
    ) -> Result<(), Fault> {
        let token = said.token;
        if let Some(from) = said.inherited_from {
            return self.as_lock(piece, |lock| {
                let index = lock.square_inherited(owner, from, said)?;
                let renew = |heir| Hold { owner, token, ..heir };
                lock.edit_failed_hold(index, |failed| failed.heir = failed.heir.map(renew));
                Ok(())
            });
        }
        let held = piece.hold_of(owner.slot);
        let hold = self.as_lock(piece, |lock| match held {
            Some(hold) => lock.square(hold, said),
            None => lock.believe(owner, said),
        })?;
        piece.set_hold(owner.slot, Some(Hold { owner, token, ..hold }));
        Ok(())
    }
}

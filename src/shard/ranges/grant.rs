//! Ordinary requests on ranges: order, conversion, growth and release (X2 to X4).

use super::piece::FullPiece;
use super::{Piece, RangeVisit, RangeWaiter};
use crate::model::limits::{GROWTH_RANGES_MAX, RANGE_WAITERS_MAX};
use crate::model::{ByteRange, Extent, Grant, Mode, Refusal, SessionId, Token};
use crate::shard::lock::{Hold, Recalls, Waiter};
use crate::shard::members::{Members, Owner, Slot};
use crate::wire::{Ask, Lowering, Ranged, ShardReply};

impl RangeWaiter {
    pub fn new(waiter: Waiter, range: ByteRange, desired: ByteRange) -> Self {
        Self { waiter, range, desired, blocked_at: range.start }
    }

    /// Whether a later request for these bytes must wait for it. NL is in nobody's way.
    pub fn is_ahead_on(&self, range: ByteRange) -> bool {
        self.range.overlaps(range) && self.waiter.mode != Mode::Null
    }
}

/// What a session already holds of the bytes that it asks for.
pub struct Held {
    /// Neighbours in one mode are joined.
    runs: Vec<(ByteRange, Mode)>,
    has_every_byte: bool,
    /// If all have the same.
    token: Option<Token>,
    /// Pieces there that it has no part in.
    others: usize,
}

impl Held {
    /// Between PR and CW the holder would believe in a mode that it no longer has (G3).
    pub fn is_across(&self, mode: Mode) -> bool {
        self.runs.iter().any(|&(_, held)| !held.covers(mode) && !mode.covers(held))
    }

    fn covers(&self, mode: Mode) -> bool {
        self.has_every_byte && self.runs.iter().all(|&(_, held)| held.covers(mode))
    }

    fn blocks(&self, other: &RangeWaiter) -> bool {
        let first = self.runs.partition_point(|(run, _)| run.end <= other.range.start);
        let mut runs = self.runs[first..].iter().take_while(|(run, _)| run.overlaps(other.range));
        runs.any(|&(_, held)| !held.fits(other.waiter.mode))
    }

    pub fn is_above_null(&self) -> bool {
        self.runs.iter().any(|&(_, held)| held != Mode::Null)
    }
}

impl RangeVisit<'_> {
    pub fn held_by(&self, slot: Slot, range: ByteRange) -> Held {
        let (mut runs, mut bytes, mut tokens) = (Vec::<(ByteRange, Mode)>::new(), 0, None);
        let mut others = 0;
        for (run, piece) in self.lock.pieces.within(range) {
            let Some(Hold { mode, token, .. }) = piece.hold_of(slot) else {
                others += 1;
                continue;
            };
            match runs.last_mut() {
                Some((last, held)) if (last.end, *held) == (run.start, mode) => last.end = run.end,
                _ => runs.push((run, mode)),
            }
            bytes += run.len();
            tokens = Some(tokens.unwrap_or(Some(token)).filter(|&it| it == token));
        }
        Held { runs, has_every_byte: bytes == range.len(), token: tokens.flatten(), others }
    }

    /// Grants, queues or refuses a request from a session with none waiting on these bytes.
    pub(super) fn request(&mut self, request: RangeWaiter, ask: Ask, held: &Held) {
        let RangeWaiter { waiter: Waiter { owner, mode, .. }, range, .. } = request;
        if held.covers(mode) && held.token.is_some() {
            return self.repeat_grant(request);
        }
        if held.covers(mode) && !self.shard.tokens.is_exhausted() {
            return self.grant(RangeWaiter { desired: range, ..request });
        }
        let waiters = &self.lock.waiters;
        let place = waiters.iter().position(|it| held.blocks(it)).unwrap_or(waiters.len());
        let is_next = mode == Mode::Null || !waiters.range(..place).any(|it| it.is_ahead_on(range));
        // As on a whole lock, a full shard can still be repaired.
        let is_repair = || self.lock.pieces.within(range).any(|(_, piece)| piece.is_marked());

        let is_free = is_next && self.may_grant() && self.obstacle_to(&request).is_none();

        if !self.has_room_for(owner.slot, held, is_free) && !is_repair() {
            self.refuse(owner, None, range, Refusal::Limit);
        } else if is_free {
            match self.shard.has_memory() || held.has_every_byte && range.is_whole() || is_repair()
            {
                true => self.grant(request),
                false => self.refuse_for_memory(request),
            }
        } else if ask.nowait {
            self.turn_away(request, Refusal::WouldBlock);
        } else if self.would_deadlock(place, &request) {
            self.refuse(owner, None, range, Refusal::Deadlock);
        } else if !self.shard.has_room_to_wait(owner.slot) || waiters.len() >= RANGE_WAITERS_MAX {
            self.refuse(owner, None, range, Refusal::Limit);
        } else if !self.shard.has_memory_to_wait() {
            self.refuse_for_memory(request);
        } else {
            self.add_waiter(place, request);
            self.shard.activity.note_queued(self.lock.id, self.shard.clock.now());
            if ask.tell_queued {
                self.send(owner, Ranged::new(range, ShardReply::Queued(self.lock.id, None)));
            }
        }
    }

    /// One that must wait may do so on a full lock, since its recalls are what empties that.
    fn has_room_for(&self, slot: Slot, held: &Held, is_free: bool) -> bool {
        let quota = &self.shard.config.quota;
        // An upgrade of all that a session has there adds nothing.
        let adds_nothing =
            held.has_every_byte && held.runs.iter().all(|it| self.is_whole_run(it.0));
        // It would join each piece, and fill the gap beside it.
        let size = self.lock.size() + 2 * held.others;
        adds_nothing
            || self.fits_the_table()
                && (size < quota.ranges_per_lock || !is_free)
                && self.shard.members[slot].counts.entries < quota.locks_per_session
    }

    /// Whether it neither starts nor ends within a piece.
    fn is_whole_run(&self, range: ByteRange) -> bool {
        let is_edge = |at| self.lock.pieces.run_at(at).is_none_or(|(run, _)| run.start == at);
        is_edge(range.start) && is_edge(range.end)
    }

    fn may_grant(&self) -> bool {
        !self.shard.barriers.hold_back_all() && !self.shard.tokens.is_exhausted()
    }

    /// A byte that is held back or has a blocker, unless the session's own hold covers it.
    fn obstacle_to(&self, request: &RangeWaiter) -> Option<u64> {
        let RangeWaiter { waiter: Waiter { owner, mode, .. }, range, blocked_at, .. } = *request;
        let is_in_the_way = |piece: &Piece| {
            !piece.hold_of(owner.slot).is_some_and(|own| own.mode.covers(mode))
                && (piece.is_held_back(&self.shard.members)
                    || piece.blockers(mode, owner.slot).next().is_some())
        };
        let halves = [range.starting_at(blocked_at), ByteRange::new(range.start, blocked_at)];
        let mut pieces = halves.into_iter().flat_map(|half| self.lock.pieces.within(half));
        pieces.find(|(_, piece)| is_in_the_way(piece)).map(|(run, _)| run.start)
    }

    /// Its blockers are recalled all the same, so a retry can get bytes that were only cached (G5).
    fn turn_away(&mut self, RangeWaiter { waiter, range, .. }: RangeWaiter, refusal: Refusal) {
        self.refuse(waiter.owner, None, range, refusal);
        self.hint(range, waiter.mode, waiter.owner.slot);
    }

    fn refuse_for_memory(&mut self, request: RangeWaiter) {
        self.shard.activity.note_shortage(self.shard.clock.now());
        self.turn_away(request, Refusal::Limit);
    }

    /// Whether a session that would stand behind the request blocks it on a byte that both want (G3).
    fn would_deadlock(&self, place: usize, request: &RangeWaiter) -> bool {
        self.lock.waiters.range(place..).filter(|it| it.waiter.is_upgrade).any(|other| {
            let both = self.lock.pieces.within(other.range.intersection(request.range));
            let mut holds = both.filter_map(|(_, piece)| piece.hold_of(other.waiter.owner.slot));
            holds.any(|hold| !hold.mode.fits(request.waiter.mode))
        })
    }

    pub(super) fn cancel(&mut self, owner: Owner, range: ByteRange) {
        let is_meant = |it: &RangeWaiter| (it.waiter.owner.slot, it.range) == (owner.slot, range);
        // With no such request here, its answer is already on the way.
        if let Some(index) = self.lock.waiters.iter().position(is_meant) {
            self.remove_waiter(index);
            self.refuse(owner, None, range, Refusal::Cancelled);
        }
    }

    /// Releases or downgrades those bytes of `range` that `slot` holds with the token named (G8).
    pub(super) fn lower(&mut self, slot: Slot, range: ByteRange, lowering: Lowering<'_>) {
        let Lowering { token, keep, settled, value, .. } = lowering;
        let is_named = move |hold: Hold| {
            (hold.owner.slot, hold.token) == (slot, token)
                && keep.is_none_or(|keep| hold.mode.covers(keep))
        };
        let is_meant = |_: &Members, piece: Option<&Piece>| {
            piece.is_some_and(|piece| piece.all_holds().any(|(hold, _)| is_named(hold)))
        };
        if let Some(&value) = value {
            self.write_value(slot, range, token, value);
        }
        self.edit(range, is_meant, |this, _, piece| {
            let inherited = piece.failed_holds.iter().position(|it| it.heir.is_some_and(is_named));
            if let Some(index) = inherited {
                this.as_lock(piece, |lock| lock.lower_inherited(index, keep, settled));
            } else if let Some(hold) = piece.hold_of(slot) {
                piece.set_hold(slot, keep.map(|keep| hold.lowered_to(keep)));
                if settled && hold.mode.is_dirty() {
                    this.as_lock(piece, |lock| lock.clear_marks());
                }
            }
        });
        if matches!(keep, Some(Mode::ProtectedRead | Mode::ConcurrentWrite)) {
            self.refuse_those_across(slot, range);
        }
    }

    /// Only a writer of every byte sets it. If a grant has outdated the frame, the block may describe
    /// data that has changed since (G7).
    fn write_value(&mut self, slot: Slot, range: ByteRange, named: Token, value: [u8; 32]) {
        let writes = |piece: &Piece| {
            let mut own = piece.all_holds().filter(|(hold, _)| hold.owner.slot == slot);
            own.find(|(hold, _)| hold.mode.is_dirty()).map(|(hold, _)| hold.token)
        };
        let pieces = &self.lock.pieces;
        let tokens = || pieces.within(range).filter_map(|(_, piece)| writes(piece));
        if tokens().any(|token| token == named) {
            if pieces.stretches(ByteRange::WHOLE).all(|(_, it)| it.and_then(writes).is_some()) {
                self.set_value(Some(value));
            }
        } else if tokens().any(|token| token > named) {
            self.set_value(None);
        }
    }

    /// A downgrade can put a session's own request across its hold, where it could never be granted.
    fn refuse_those_across(&mut self, slot: Slot, lowered: ByteRange) {
        for index in (0..self.lock.waiters.len()).rev() {
            let RangeWaiter { waiter: Waiter { owner, mode, .. }, range, .. } =
                self.lock.waiters[index];
            let is_affected = owner.slot == slot && range.overlaps(lowered);
            if is_affected && self.held_by(slot, range).is_across(mode) {
                self.remove_waiter(index);
                self.refuse(owner, None, range, Refusal::Deadlock);
            }
        }
    }

    /// Grants each request that nothing is in the way of any longer, in order (X2).
    pub(super) fn grant_waiters(&mut self) {
        let mut index = 0;
        while index < self.lock.waiters.len() && self.may_grant() {
            if self.may_go(index) {
                let request = self.remove_waiter(index);
                self.shard.activity.note_wait(self.shard.clock.now() - request.waiter.since);
                self.grant(request);
            } else {
                index += 1;
            }
        }
    }

    /// One that is yet to be restated waits for that, since its grant would cover restated holds.
    fn may_go(&mut self, index: usize) -> bool {
        let request @ RangeWaiter { waiter, range, .. } = self.lock.waiters[index];
        let is_behind = || self.lock.waiters.range(..index).rev().any(|it| it.is_ahead_on(range));
        if !self.touched.overlaps(range)
            || self.shard.members.is_stale(waiter.owner)
            || waiter.mode != Mode::Null && is_behind()
        {
            return false;
        }
        let mut obstacle = self.obstacle_to(&request);
        if obstacle.is_none() && self.shard.sweep.is_running() {
            self.catch_up(range);
            obstacle = self.obstacle_to(&request);
        }
        obstacle.inspect(|&at| self.note_obstacle(index, at)).is_none()
    }

    /// One token for all of its bytes. Those that the session holds in a stronger mode keep that.
    fn grant(&mut self, request: RangeWaiter) {
        let Waiter { owner, mode, .. } = request.waiter;
        let extent = self.grow(&request);
        let fresh = Hold::new(owner, mode, self.shard.tokens.take(), self.shard.clock.tenths());
        let give = |this: &mut Self, _, piece: &mut FullPiece| {
            let old = piece.hold_of(owner.slot);
            let covering = old.map(|old| old.mode).filter(|held| held.covers(mode));
            if covering.is_none() && mode != Mode::Null && !piece.failed_holds.is_empty() {
                this.as_lock(piece, |lock| lock.lapse_orphans());
            }
            // A recall binds the hold across upgrades (G4).
            let recalls = old.map_or(Recalls::NONE, |old| old.recalls);
            piece.set_hold(
                owner.slot,
                Some(Hold { mode: covering.unwrap_or(mode), recalls, ..fresh }),
            );
        };
        self.edit(extent, |_, _| true, give);
        self.send_hold(request, extent);
    }

    /// The hold may be from an earlier connection, on which its grant was lost.
    fn repeat_grant(&mut self, request @ RangeWaiter { waiter, range, .. }: RangeWaiter) {
        let owner = waiter.owner;
        let renew = |_: &mut Self, _, piece: &mut FullPiece| {
            piece.set_hold(owner.slot, piece.hold_of(owner.slot).map(|it| Hold { owner, ..it }));
        };
        self.edit(range, |_, _| true, renew);
        self.send_hold(request, range);
    }

    /// The required bytes, and the desired ones on either side up to the first that is not free (X3).
    fn grow(&self, request: &RangeWaiter) -> ByteRange {
        let RangeWaiter { waiter: Waiter { owner, mode, .. }, range, mut desired, .. } = *request;
        if desired == range {
            return range;
        }
        let waiters = self.lock.waiters.iter().map(|it| it.range);
        for wanted in waiters.chain(self.lock.claims.iter().map(|it| it.0)) {
            if wanted.start < range.start {
                desired.start = desired.start.max(wanted.end.min(range.start));
            }
            if wanted.end > range.end {
                desired.end = desired.end.min(wanted.start.max(range.end));
            }
        }
        let members = &self.shard.members;
        let gives_way = |hold: &Hold| match hold.owner.slot == owner.slot {
            // A writer's new token would outdate what it is flushing.
            true => {
                hold.owner == owner
                    && !hold.mode.is_dirty()
                    && hold.mode != mode
                    && mode.covers(hold.mode)
            }
            // A void one may be about to turn into an orphan.
            false => hold.mode.fits(mode) && !members.is_void(hold.owner),
        };
        let stops = |(count, (run, piece)): (usize, (ByteRange, &Piece))| {
            let is_free = piece.failed_holds().is_empty() && piece.holds().iter().all(gives_way);
            (!is_free || count == GROWTH_RANGES_MAX).then_some(run)
        };
        let below = self.lock.pieces.within_backwards(ByteRange::new(desired.start, range.start));
        let above = self.lock.pieces.within(desired.starting_at(range.end));
        ByteRange::new(
            below.enumerate().find_map(stops).map_or(desired.start, |run| run.end),
            above.enumerate().find_map(stops).map_or(desired.end, |run| run.start),
        )
    }

    fn send_hold(&mut self, RangeWaiter { waiter, range, .. }: RangeWaiter, extent: ByteRange) {
        let (mut extents, mut token) = (Extents::default(), None);
        for (range, piece) in self.lock.pieces.within(extent) {
            let hold = piece.hold_of(waiter.owner.slot).expect("it was just granted");
            extents.push(Extent { range, mode: Some(hold.mode), unrecovered: piece.is_marked() });
            token = Some(hold.token);
        }
        let grant = Grant {
            value: self.lock.value.filter(|_| waiter.want_value),
            ..self.shard.plain_grant(self.lock.id, waiter.mode, token.expect("a range has bytes"))
        };
        self.send_grant(waiter.owner, range, grant, extents);
    }

    /// Fills in what the extents say, and sends them first if there are several.
    pub(super) fn send_grant(
        &mut self,
        owner: Owner,
        asked: ByteRange,
        mut grant: Grant,
        Extents(extents): Extents,
    ) {
        let held = || extents.iter().filter_map(|it| Some((it.range, it.mode?)));
        let is_weakest = |&mode: &Mode| held().all(|(_, held)| held.covers(mode));
        grant.range = held().map(|it| it.0).reduce(ByteRange::hull).expect("some are granted");
        grant.mode = Mode::ALL.into_iter().rfind(is_weakest).expect("every mode covers NL");
        grant.unrecovered = extents.iter().any(|it| it.unrecovered);
        for &Extent { range, mode, unrecovered } in extents.iter().filter(|_| extents.len() > 1) {
            self.send(owner, Ranged::new(range, ShardReply::Extent(grant.lock, mode, unrecovered)));
        }
        let message = ShardReply::Granted(grant);
        self.send(owner, Ranged { range: asked, extent: grant.range, message });
        // The holder may think that it has answered them, with a release that this grant outdates.
        self.repeat_recalls(grant.range, owner, grant.inherited_from);
    }

    pub(super) fn slot_of(&self, from: Option<SessionId>) -> Option<Slot> {
        self.shard.members.find(from?)
    }
}

/// In order, with neighbours that are alike joined.
#[derive(Default)]
pub struct Extents(Vec<Extent>);

impl Extents {
    pub fn push(&mut self, next: Extent) {
        match self.0.last_mut() {
            Some(last)
                if last.range.end == next.range.start
                    && *last == (Extent { range: last.range, ..next }) =>
            {
                last.range.end = next.range.end;
            }
            _ => self.0.push(next),
        }
    }
}

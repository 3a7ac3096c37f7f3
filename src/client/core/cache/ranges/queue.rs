//! The users who wait for ranges: admitting them, and asking the server on their behalf.

use super::{Stretch, Usage};
use crate::client::core::Phase;
use crate::client::core::cache::entry::{Departure, NextStep, Waiter, Want, excludes_writers};
use crate::client::core::cache::{Admission, Cache, Slot};
use crate::client::core::lane::Hold;
use crate::client::{Error, Request};
use crate::model::{ByteRange, Extent, Grant, Mode, Refusal, Time, Token};
use crate::table::RangeMap;

/// What can be done for a user who has nobody ahead on any of these bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prospect {
    Admit(Token),
    AskServer,
    Wait,
}

impl Cache {
    pub(in crate::client::core::cache) fn handle_range_granted(
        &mut self,
        slot: Slot,
        grant: &Grant,
        extents: &[Extent],
    ) {
        let (entry, uniform) = (&mut self.entries[slot], [grant.extent()]);
        if !entry.notes.value_unsent {
            entry.notes.value = grant.value;
        }
        let is_served =
            |it: &&mut Waiter| grant.range.contains(it.range) && grant.mode.covers(it.want.mode);
        entry.queue.iter_mut().filter(is_served).for_each(|waiter| waiter.want.owed = true);
        let ranges = entry.ranges_mut();
        let extents = if extents.is_empty() { &uniform[..] } else { extents };
        let mut may_be_early = false;
        for extent in extents {
            ranges.edit(extent.range, |Usage { users, notes, .. }| {
                (notes.unrecovered, notes.suspect) = (extent.unrecovered, grant.suspect);
                let was_repeated = std::mem::take(&mut notes.asked_again);
                may_be_early |= was_repeated && extent.unrecovered && users.is_empty();
            });
        }
        // The backup may still be at work, and only a fresh request waits for it (B2). All such bytes
        // go, or those that stayed would be the repeated part of the next grant.
        let is_weak = |it: &&Extent| it.unrecovered && !it.mode.is_some_and(excludes_writers);
        for extent in extents.iter().filter(|_| may_be_early).filter(is_weak) {
            ranges.edit(extent.range, |Usage { users, notes, .. }| {
                notes.departure =
                    users.is_empty().then_some(Departure::Released).or(notes.departure);
            });
        }
        ranges.appetite.note_grant(grant.range);
        ranges.look_again(grant.range);
        self.evict_ranges(slot);
        self.advance(slot);
    }

    pub(in crate::client::core::cache) fn handle_range_refused(
        &mut self,
        slot: Slot,
        reason: Refusal,
        context: u64,
    ) {
        let entry = &mut self.entries[slot];
        if let Some(position) = entry.queue.iter().position(|it| it.context == context) {
            let Waiter { range, want, .. } = entry.queue[position];
            entry.ranges_mut().look_again(range);
            match (want.held, reason) {
                (_, Refusal::Cancelled) => {}
                // What stands in the way is only cached, and makes way.
                (None, Refusal::Deadlock) => {
                    self.lane.presume_range_recall(entry.lock, range, Mode::Exclusive, true);
                }
                _ => self.refuse(slot, position, Error::Refused(reason)),
            }
            if reason == Refusal::Limit {
                self.evict_some_ranges(slot);
            }
        }
        self.advance(slot);
    }

    pub(in crate::client::core::cache) fn admit_to_range_at_once(
        &mut self,
        slot: Slot,
        range: ByteRange,
        want: Want,
    ) -> Option<Admission> {
        let Prospect::Admit(token) = self.prospect(slot, range, want) else { return None };
        self.is_trusted.then(|| self.admit_to_range(slot, range, want.mode, token))
    }

    fn admit_to_range(
        &mut self,
        slot: Slot,
        range: ByteRange,
        mode: Mode,
        token: Token,
    ) -> Admission {
        let (terms, mut needs_repair) = (self.caches.terms, false);
        self.entries[slot].ranges_mut().edit(range, |Usage { users, notes, .. }| {
            users.add(mode, 1);
            notes.note_use(mode, token, terms);
            notes.is_reused = true;
            needs_repair |= notes.needs_repair();
        });
        Admission { token, needs_repair }
    }

    /// A guard has one token, so bytes from several grants are asked for again, which joins them.
    fn prospect(&self, slot: Slot, mut range: ByteRange, want: Want) -> Prospect {
        let (entry, mut prospect) = (&self.entries[slot], None);
        while let Some(stretch) = entry.ranges().first_stretch(&self.lane, entry.lock, range) {
            let step = stretch.view(&entry.queue).next_step(stretch.hold.as_ref(), want);
            let here = match (step, stretch.hold) {
                (NextStep::Wait, _) => return Prospect::Wait,
                (NextStep::Admit, Some(hold)) => Prospect::Admit(hold.token),
                _ => Prospect::AskServer,
            };
            prospect =
                Some(if prospect.is_none_or(|it| it == here) { here } else { Prospect::AskServer });
            range.start = stretch.range.end;
        }
        prospect.expect("a range has bytes")
    }

    /// Goes through the queue. A user waits only behind earlier ones that overlap (X2).
    pub(super) fn serve_range_waiters(&mut self, slot: Slot) {
        if self.phase > Phase::Draining {
            return;
        }
        // The bytes of those who stay, and whether one of them is not owed its turn.
        let (mut ahead, mut position) = (RangeMap::<bool>::default(), 0);
        let mut askers = Vec::new();
        while let Some(waiter) = self.entries[slot].queue.get(position) {
            let Waiter { range, nowait, context, .. } = *waiter;
            let is_first = !ahead.overlaps(range);
            if waiter.want.owed {
                let is_blocked = ahead.within(range).any(|(_, &is_unowed)| is_unowed);
                self.review_debt(slot, position, is_blocked);
            }
            let want = self.entries[slot].queue[position].want;
            let prospect =
                if is_first { self.prospect_of_first(slot, range, want) } else { Prospect::Wait };
            match prospect {
                Prospect::Admit(token) if self.is_trusted => {
                    let admission = self.admit_to_range(slot, range, want.mode, token);
                    self.dequeue(slot, position).ticket.answer(Ok(admission), &mut self.lane.woken);
                    continue;
                }
                // It may wait for the server's answer, and for nothing else (G5).
                _ if nowait && (!self.is_trusted || prospect == Prospect::Wait) => {
                    self.refuse(slot, position, Error::Refused(Refusal::WouldBlock));
                    continue;
                }
                Prospect::AskServer => {
                    if let Err(error) = self.ask_for_range(slot, position) {
                        self.refuse(slot, position, error);
                        continue;
                    }
                }
                Prospect::Admit(_) | Prospect::Wait => {}
            }
            askers.extend(is_first.then_some(context));
            ahead.update(range, |_, old| Some(old == Some(&true) || !want.owed));
            position += 1;
        }
        self.cancel_requests_but(slot, askers);
    }

    /// A user is served despite a recall (G4) only while that takes no further grant. Otherwise two
    /// sessions could each keep what the other waits for.
    fn review_debt(&mut self, slot: Slot, position: usize, is_blocked: bool) {
        let entry = &mut self.entries[slot];
        let Waiter { range, want, .. } = entry.queue[position];
        let mut holds = self.lane.holds(entry.lock, None, range).peekable();
        let token = holds.peek().map(|(_, hold)| hold.token);
        let usable =
            holds.filter(|(_, hold)| Some(hold.token) == token && hold.mode.covers(want.mode));
        if is_blocked || usable.map(|(run, _)| run.len()).sum::<u64>() < range.len() {
            entry.queue[position].want.owed = false;
            entry.ranges_mut().look_again(range);
        }
    }

    /// A user calls an eviction off, unless its hook is running.
    fn prospect_of_first(&mut self, slot: Slot, range: ByteRange, want: Want) -> Prospect {
        let ranges = self.entries[slot].ranges_mut();
        let is_evicted =
            |it: &Usage| it.notes.departure == Some(Departure::Evicted) && !it.chore.is_running();
        if ranges.usage.within(range).any(|(_, usage)| is_evicted(usage)) {
            ranges.edit(range, |it| {
                it.notes.departure = it.notes.departure.filter(|_| !is_evicted(it))
            });
            ranges.look_again(range);
        }
        let prospect = self.prospect(slot, range, want);
        if prospect == Prospect::Wait {
            self.look_for_outdated_writes(slot, range);
        }
        prospect
    }

    /// A grant that the lane has given back leaves its token on the bytes, and is not reported here.
    /// What was written under the old one must be flushed before anyone is admitted (G6).
    fn look_for_outdated_writes(&mut self, slot: Slot, range: ByteRange) {
        let (lock, ranges) = (self.entries[slot].lock, self.entries[slot].ranges_mut());
        let is_outdated = |(run, Usage { users, notes, .. }): (_, &Usage)| {
            let written_under = notes.written_under.filter(|_| !users.have_writer());
            let mut holds = self.lane.holds(lock, None, run);
            written_under.is_some_and(|token| holds.any(|(_, hold)| hold.token != token))
        };
        if !ranges.has_chore_on(range) && ranges.usage.within(range).any(is_outdated) {
            ranges.look_again(range);
        }
    }

    /// Unless it has been asked for, or an earlier request on these bytes is still being withdrawn.
    fn ask_for_range(&mut self, slot: Slot, position: usize) -> Result<(), Error> {
        let entry = &mut self.entries[slot];
        let Waiter { range, is_exact, want: Want { mode, .. }, nowait, context, .. } =
            entry.queue[position];
        let (lock, known) = (entry.lock, self.lane.ranges(entry.lock, None));
        if known.is_some_and(|it| it.requests.overlaps(range)) {
            return Ok(());
        }
        let (ranges, mut rest, mut is_across) = (entry.ranges_mut(), range, false);
        while let Some(Stretch { range, hold, .. }) = ranges.first_stretch(&self.lane, lock, rest) {
            // The lane would take this step too, but with no hook before it.
            if let Some(stone) = hold.and_then(|hold| hold.stepping_stone(mode)) {
                ranges.edit(range, |usage| usage.notes.lower_ceiling(stone));
                ranges.look_again(range);
                is_across = true;
            } else {
                let only_asks = |it: Hold| it.mode.covers(mode) && !excludes_writers(it.mode);
                ranges.edit(range, |usage| usage.notes.asked_again = hold.is_some_and(only_asks));
            }
            rest.start = range.end;
        }
        if is_across {
            return Ok(());
        }
        let mut request = Request::new(mode).range(range).with_value().context(context);
        if !is_exact && self.caches.terms.capacity > 0 {
            request = request.desired(ranges.appetite.desired(range, known.map(|it| &it.holds)));
        }
        self.lane.request_range(
            lock,
            None,
            if nowait { request.nowait() } else { request },
            Time::NEVER,
        )
    }

    /// A request stays for as long as its user is first on all of its bytes.
    fn cancel_requests_but(&mut self, slot: Slot, mut askers: Vec<u64>) {
        let lock = self.entries[slot].lock;
        let Some(known) = self.lane.ranges(lock, None) else { return };
        askers.sort_unstable();
        let requests =
            known.requests.iter().filter(|it| askers.binary_search(&it.1.pending.context).is_err());
        let unwanted = requests
            .map(|(range, _)| range)
            .filter(|&it| !self.lane.is_withdrawing_range(lock, it));
        for range in Vec::from_iter(unwanted) {
            self.lane.cancel_within(lock, None, range);
            self.entries[slot].ranges_mut().look_again(range);
        }
    }
}

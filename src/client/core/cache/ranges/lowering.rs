//! Bringing ranges down: for recalls, for lack of room and at a close, each after its hooks.

use super::{Ranges, Stretch, Usage, cut_at_waiters};
use crate::client::Release;
use crate::client::core::cache::chores::{Chore, ChoreKind, ChoreStage};
use crate::client::core::cache::entry::{Departure, Entry, Notes, StepDown};
use crate::client::core::cache::{Cache, Slot};
use crate::client::core::lane::{Hold, joined};
use crate::client::core::{Phase, Ticket};
use crate::model::{ByteRange, Mode, Refusal};

/// Runs that each grant looks at in a cache that is full. More than it adds, so that they run out.
const EVICTION_STEPS: usize = 4;

impl Ranges {
    pub fn finish_chore(&mut self, has_succeeded: bool) {
        let range = self.chore.expect("it was started");
        self.edit(range, |Usage { notes, chore, .. }| match std::mem::take(chore) {
            ChoreStage::Running(ChoreKind::Flush) if has_succeeded => notes.written_under = None,
            ChoreStage::Running(ChoreKind::Invalidate) if has_succeeded => notes.is_read = false,
            _ => {}
        });
        self.look_again(range);
    }

    fn take_changed(&mut self) -> Option<ByteRange> {
        let (range, ()) = self.changed.iter().next()?;
        self.changed.remove_if(range, |()| true).and(Some(range))
    }

    pub(super) fn has_chore_on(&self, range: ByteRange) -> bool {
        self.chores.iter().any(|due| due.overlaps(range))
            || self.chore.is_some_and(|last| {
                self.usage.within(last.intersection(range)).any(|it| it.1.chore.is_running())
            })
    }
}

impl Cache {
    /// Gives up a little more than is `wanted`, where that spares the rival further recalls.
    #[inline]
    pub(in crate::client::core::cache) fn note_range_recall(
        &mut self,
        slot: Slot,
        mut range: ByteRange,
        wanted: Option<Mode>,
    ) {
        let Entry { lock, ranges: Some(ranges), .. } = &mut self.entries[slot] else { return };
        if let Some(wanted) = wanted {
            let ceded = ranges.appetite.cede(range, &ranges.usage);
            // Guards on the other bytes are not to think that they are in the way.
            let may_go = |it: &Usage| it.users.is_empty() && !ranges.appetite.is_in_a_crowd();
            let extra = ceded.without(range).flat_map(|side| ranges.usage.stretches(side));
            for (free, _) in extra.filter(|(_, usage)| usage.is_none_or(may_go)) {
                self.lane.presume_range_recall(*lock, free, wanted, false);
            }
            range = ceded;
        }
        ranges.look_again(range);
    }

    pub(in crate::client::core::cache) fn clean_ranges(
        &mut self,
        slot: Slot,
    ) -> Result<(), Refusal> {
        let entry = &mut self.entries[slot];
        let holds = self.lane.holds(entry.lock, None, ByteRange::WHOLE);
        let dirty = Vec::from_iter(holds.filter(|it| it.1.mode.is_dirty()).map(|it| it.0));
        let ranges = entry.ranges_mut();
        let mut in_use = dirty.iter().flat_map(|&run| ranges.usage.within(run));
        if in_use.any(|(_, usage)| !usage.users.fit(Mode::ProtectedRead, None)) {
            return Err(Refusal::WouldBlock);
        }
        drop(in_use);
        for run in dirty {
            ranges.edit(run, |usage| usage.notes.lower_ceiling(Mode::ProtectedRead));
            ranges.look_again(run);
        }
        Ok(())
    }

    /// A cache keeps as many ranges as it would locks. The lock that gains one makes room.
    pub(super) fn evict_ranges(&mut self, slot: Slot) {
        if self.lane.range_count() * self.shards > self.caches.terms.capacity {
            self.evict_some_ranges(slot);
        }
    }

    pub(super) fn evict_some_ranges(&mut self, slot: Slot) {
        let Entry { lock, ranges: Some(ranges), queue, .. } = &mut self.entries[slot] else {
            return;
        };
        let Some(known) = self.lane.ranges(*lock, None) else { return };
        let halves = [ByteRange::WHOLE.starting_at(ranges.hand), ByteRange::new(0, ranges.hand)];
        let runs = halves.into_iter().flat_map(|half| known.holds.within(half));
        for (run, _) in runs.take(EVICTION_STEPS) {
            ranges.hand = run.end;
            let is_in_use = ranges.usage.within(run).any(|(_, usage)| !usage.users.is_empty());
            if !is_in_use && !queue.iter().any(|waiter| waiter.range.overlaps(run)) {
                ranges
                    .edit(run, |usage| _ = usage.notes.departure.get_or_insert(Departure::Evicted));
                ranges.look_again(run);
            }
        }
    }

    /// Takes the next step for the bytes that have changed. Says whether that may serve a waiter.
    pub(super) fn lower_ranges(&mut self, slot: Slot) -> bool {
        let mut has_lowered = false;
        while let Some(changed) = self.entries[slot].ranges_mut().take_changed() {
            if self.phase <= Phase::Draining {
                let mut rest = changed;
                let steps = Vec::from_iter(
                    std::iter::from_fn(|| {
                        let (range, step) = self.prepare_step(slot, rest)?;
                        rest.start = range.end;
                        Some(step.map(|step| (range, step)))
                    })
                    .flatten(),
                );
                // In one frame, so that the rival's grant can grow over all of it.
                for (range, step) in joined(steps.into_iter()) {
                    self.step_range_down(slot, range, step);
                    has_lowered = true;
                }
            }
            self.tell_range_watchers(slot, changed);
        }
        has_lowered && !self.entries[slot].queue.is_empty()
    }

    /// Does what must come before the first stretch of `range` steps down, and says whether it can now.
    fn prepare_step(
        &mut self,
        slot: Slot,
        range: ByteRange,
    ) -> Option<(ByteRange, Option<StepDown>)> {
        let Entry { lock, ranges: Some(ranges), queue, .. } = &mut self.entries[slot] else {
            return None;
        };
        let mut stretch = ranges.first_stretch(&self.lane, *lock, range)?;
        let is_awaited = cut_at_waiters(&mut stretch.range, queue);
        let (range, before) = (stretch.range, stretch.usage.notes.clone());
        let Usage { users, notes, chore } = &mut stretch.usage;
        ranges.chores.iter_mut().filter(|it| !it.is_empty()).for_each(|due| due.set(range, None));
        match stretch.hold {
            None => *notes = Notes::default(),
            Some(_) if !users.is_empty() || is_awaited => {}
            Some(_) if !notes.is_cacheable() || self.phase > Phase::Open => {
                notes.departure = Some(Departure::Released);
            }
            Some(_) if self.caches.terms.capacity == 0 => {
                notes.departure.get_or_insert(Departure::Evicted);
            }
            Some(_) => {}
        }
        if let Some(hold) = stretch.hold.filter(|_| std::mem::take(&mut notes.settle_unsent)) {
            let settled = Release::new().settled().range(range);
            self.lane.lower_range(*lock, Some(hold.mode), settled, None).expect("it is held");
        }
        if *notes != before {
            ranges.edit(range, |usage| usage.notes.clone_from(notes));
        }
        let Some(hold) = stretch.hold.filter(|_| !chore.is_running()) else {
            return Some((range, None));
        };
        let step = stretch.view(queue).step_down_due(&hold);
        if stretch.view(queue).chore_due(&hold, step).is_some() {
            let is_urgent = is_awaited || !hold.recalled.is_empty();
            ranges.chores[usize::from(!is_urgent)].set(range, Some(()));
            return Some((range, None));
        }
        Some((range, step))
    }

    fn step_range_down(&mut self, slot: Slot, range: ByteRange, StepDown { keep }: StepDown) {
        let Entry { lock, ranges: Some(ranges), notes, .. } = &mut self.entries[slot] else {
            return;
        };
        let value = notes.value.filter(|_| std::mem::take(&mut notes.value_unsent));
        // A confirmed one is sent again on a new connection, ahead of the confirmer's own frame.
        let is_confirmed = ranges.confirmers.iter().any(|(its, _)| its.overlaps(range));
        let ticket = is_confirmed.then(|| Ticket::answered(Ok(())));
        let how = Release { value, ..Release::new().range(range) };
        self.lane.lower_range(*lock, keep, how, ticket).expect("it is held");
        ranges.edit(range, |Usage { notes, .. }| match keep {
            Some(_) => notes.ceiling = None,
            None => *notes = Notes::default(),
        });
        // It may have further to go, for a recall that its ceiling has hidden.
        if keep.is_some() {
            ranges.look_again(range);
        }
    }

    fn tell_range_watchers(&mut self, slot: Slot, changed: ByteRange) {
        let Entry { lock, ranges: Some(ranges), watchers, .. } = &mut self.entries[slot] else {
            return;
        };
        let is_due = |range: ByteRange, mode: Mode| {
            self.phase > Phase::Open
                || self.lane.holds(*lock, None, range).any(|(_, hold)| !hold.recalled.fits(mode))
                || ranges.usage.within(range).all(|(_, usage)| usage.users.is_empty())
        };
        let due =
            watchers.extract_if(.., |it| it.range.overlaps(changed) && is_due(it.range, it.mode));
        for watcher in Vec::from_iter(due) {
            watcher.ticket.answer(Ok(()), &mut self.lane.woken);
        }
    }

    /// Has the lock queue for a hook if any of its bytes need one, and confirms what needs none.
    pub(super) fn schedule_range_chore(&mut self, slot: Slot) {
        if self.phase > Phase::Draining {
            return;
        }
        let Entry { lock, ranges: Some(ranges), .. } = &mut self.entries[slot] else { return };
        for (range, ticket) in std::mem::take(&mut ranges.confirmers) {
            match ranges.has_chore_on(range) {
                true => ranges.confirmers.push((range, ticket)),
                false => self.lane.confirm_ranges(*lock, ticket),
            }
        }
        match ranges.chores.each_ref().map(|due| !due.is_empty()) {
            [false, false] => self.unschedule_chore(slot),
            [is_awaited, _] => self.schedule_chore(slot, is_awaited),
        }
    }

    /// For as many bytes in a row as need the same. It goes on from the last, so that a hook which
    /// keeps failing on some bytes does not keep the others waiting for ever.
    pub(in crate::client::core::cache) fn start_range_chore(
        &mut self,
        slot: Slot,
    ) -> Option<(ChoreKind, Chore)> {
        let Entry { lock, ranges: Some(ranges), queue, .. } = &mut self.entries[slot] else {
            return None;
        };
        let due = ranges.chores.iter().find(|due| !due.is_empty())?;
        let beyond_last = ByteRange::WHOLE.starting_at(ranges.chore.map_or(0, ByteRange::end));
        let (due, ()) = due.within(beyond_last).chain(due.iter()).next()?;
        let chore_of = |range| {
            let mut stretch = ranges.first_stretch(&self.lane, *lock, range)?;
            cut_at_waiters(&mut stretch.range, queue);
            let (Stretch { range, hold, .. }, view) = (&stretch, stretch.view(queue));
            let step = view.step_down_due(hold.as_ref()?);
            Some((*range, view.chore_due(hold.as_ref()?, step)?, (*hold)?, step))
        };
        let Some((mut range, kind, hold, step)) = chore_of(due) else {
            ranges.look_again(due);
            return None;
        };
        let terms = |kind, hold: Hold, step| (kind, hold.token, hold.mode, step);
        while let Some((next, its_kind, its_hold, its_step)) = chore_of(due.starting_at(range.end))
            && terms(its_kind, its_hold, its_step) == terms(kind, hold, step)
        {
            range.end = next.end;
        }
        ranges.chores.iter_mut().for_each(|due| due.set(range, None));
        ranges.edit(range, |usage| usage.chore = ChoreStage::Running(kind));
        ranges.chore = Some(range);
        Some((kind, Chore::new(kind, *lock, range, hold, step)))
    }
}

//! A lock whose local users have ranges. Each byte has its own users and notes, and moves on by the
//! same [questions](View) as a whole lock. The queue, the value block and the one running hook stay
//! the lock's.

mod appetite;
mod lowering;
mod queue;

use std::collections::VecDeque;
use std::task::Waker;

use super::chores::ChoreStage;
use super::entry::{Entry, Notes, Users, View, Waiter};
use super::{Cache, Slot};
use crate::client::Error;
use crate::client::core::lane::{Hold, joined};
use crate::client::core::{Lane, Phase, Ticket};
use crate::model::{ByteRange, LockId};
use crate::table::RangeMap;
use appetite::Appetite;

/// What this side has on some bytes. Those that nobody has used have the default.
#[derive(Clone, Default, PartialEq)]
struct Usage {
    users: Users,
    notes: Notes,
    /// It is either running or none.
    chore: ChoreStage,
}

#[derive(Default)]
pub struct Ranges {
    usage: RangeMap<Usage>,
    /// The bytes of all guards, added up.
    bytes_in_use: u128,
    /// Bytes to which something has happened, so that their hold may have to come down.
    changed: RangeMap<()>,
    /// Bytes that wait for a hook: those that somebody waits for, and the rest.
    chores: [RangeMap<()>; 2],
    /// The bytes of the hook that is running, or of the last.
    chore: Option<ByteRange>,
    /// They wait for the shard to confirm the next step down of these bytes.
    confirmers: Vec<(ByteRange, Ticket)>,
    appetite: Appetite,
    /// Where the next eviction starts.
    hand: u64,
    is_closing: bool,
}

/// Bytes that are alike in all that decides their next step.
struct Stretch {
    range: ByteRange,
    hold: Option<Hold>,
    usage: Usage,
}

impl Stretch {
    fn view<'a>(&'a self, queue: &'a VecDeque<Waiter>) -> View<'a> {
        let Usage { users, notes, chore } = &self.usage;
        View { range: self.range, users, notes, chore: *chore, queue }
    }
}

/// Cuts `range` short where a waiter's range starts or ends, and says whether any overlaps the rest.
fn cut_at_waiters(range: &mut ByteRange, queue: &VecDeque<Waiter>) -> bool {
    let edges = queue.iter().flat_map(|waiter| [waiter.range.start, waiter.range.end]);
    range.end = edges.filter(|&edge| edge > range.start).fold(range.end, u64::min);
    queue.iter().any(|waiter| waiter.range.overlaps(*range))
}

impl Ranges {
    pub fn look_again(&mut self, range: ByteRange) {
        self.changed.set(range, Some(()));
    }

    /// As [`Cache::change_use`].
    pub fn change_use(
        &mut self,
        mut range: ByteRange,
        queue: &VecDeque<Waiter>,
        change: &mut dyn FnMut(&mut Users, &mut Notes, bool),
    ) {
        self.look_again(range);
        while !range.is_empty() {
            let mut part = range;
            let is_awaited = cut_at_waiters(&mut part, queue);
            self.edit(part, |usage| change(&mut usage.users, &mut usage.notes, is_awaited));
            range.start = part.end;
        }
    }

    fn edit(&mut self, range: ByteRange, mut change: impl FnMut(&mut Usage)) {
        self.usage.update(range, |run, old| {
            let mut usage = old.cloned().unwrap_or_default();
            let bytes = |usage: &Usage| u128::from(run.len()) * u128::from(usage.users.count());
            self.bytes_in_use -= bytes(&usage);
            change(&mut usage);
            self.bytes_in_use += bytes(&usage);
            (usage != Usage::default()).then_some(usage)
        });
    }

    pub fn noted(&self, range: ByteRange, test: fn(&Notes) -> bool) -> Vec<ByteRange> {
        let runs = self.usage.within(range).filter(|(_, usage)| test(&usage.notes));
        joined(runs.map(|(run, _)| (run, ()))).map(|(run, ())| run).collect()
    }

    pub fn add_confirmer(&mut self, range: ByteRange) -> Ticket {
        self.confirmers.retain(|(_, ticket)| ticket.is_awaited());
        let ticket = Ticket::new();
        self.confirmers.push((range, ticket.clone()));
        ticket
    }

    /// Those that wait for the hook that has just failed, or all at the session's end.
    pub fn fail_confirmers(&mut self, error: &Error, woken: &mut Vec<Waker>) {
        let failed = self.chore.filter(|_| matches!(error, Error::FlushFailed { .. }));
        let is_meant =
            |(range, _): &mut (ByteRange, Ticket)| failed.is_none_or(|it| it.overlaps(*range));
        for (_, ticket) in self.confirmers.extract_if(.., is_meant) {
            ticket.answer(Err(error.clone()), woken);
        }
    }

    /// The bytes with which `range` starts.
    fn first_stretch(&self, lane: &Lane, lock: LockId, range: ByteRange) -> Option<Stretch> {
        let (range, usage) = self.usage.first_stretch(range)?;
        let held = lane.ranges(lock, None).and_then(|entry| entry.holds.first_stretch(range));
        let (range, hold) = held.unwrap_or((range, None));
        Some(Stretch { range, hold: hold.copied(), usage: usage.cloned().unwrap_or_default() })
    }
}

impl Entry {
    fn ranges(&self) -> &Ranges {
        self.ranges.as_deref().expect("it has been split")
    }

    fn ranges_mut(&mut self) -> &mut Ranges {
        self.ranges.as_deref_mut().expect("it has been split")
    }
}

impl Cache {
    /// Has a lock kept by ranges from now on. What it has so far goes for all of its bytes.
    pub(super) fn split(&mut self, slot: Slot) -> Result<(), Error> {
        let entry = &mut self.entries[slot];
        if entry.ranges.is_some() {
            return Ok(());
        }
        self.lane.check_ranges_are_taken()?;
        self.lane.split(entry.lock, None);
        let (mut ranges, all) = (Box::<Ranges>::default(), ByteRange::WHOLE);
        let Notes { value, value_unsent, chore_failures, .. } = entry.notes;
        let stay = Notes { value, value_unsent, chore_failures, ..Notes::default() };
        let notes = std::mem::replace(&mut entry.notes, stay);
        let notes = Notes { value: None, value_unsent: false, chore_failures: 0, ..notes };
        let chore = Some(entry.chore).filter(|it| it.is_running()).unwrap_or_default();
        let whole = Usage { users: std::mem::take(&mut entry.users), notes, chore };
        ranges.edit(all, |usage| usage.clone_from(&whole));
        ranges.chore = chore.is_running().then_some(all);
        ranges.confirmers.extend(entry.confirmers.drain(..).map(|ticket| (all, ticket)));
        ranges.look_again(all);
        entry.ranges = Some(ranges);
        Ok(())
    }

    /// For a lock that has just had an answer, which may have told its bytes apart.
    #[inline]
    pub(super) fn has_ranges(&mut self, slot: Slot) -> bool {
        if self.lane.range_count() > 0 && self.lane.ranges(self.entries[slot].lock, None).is_some()
        {
            self.split(slot).expect("the shard has named a range");
        }
        self.entries[slot].ranges.is_some()
    }

    /// As [`advance`](Self::advance).
    pub(super) fn advance_ranges(&mut self, slot: Slot) {
        let (entry, is_closing) = (&mut self.entries[slot], self.phase > Phase::Open);
        if let Some(departure) = entry.notes.departure.take() {
            let ranges = entry.ranges_mut();
            ranges.edit(ByteRange::WHOLE, |usage| {
                usage.notes.departure = usage.users.is_empty().then_some(departure);
            });
            ranges.look_again(ByteRange::WHOLE);
        }
        if is_closing && !std::mem::replace(&mut entry.ranges_mut().is_closing, true) {
            entry.ranges_mut().look_again(ByteRange::WHOLE);
        }
        loop {
            self.serve_range_waiters(slot);
            if !self.lower_ranges(slot) {
                break;
            }
        }
        self.schedule_range_chore(slot);
        let entry = &self.entries[slot];
        let is_idle = entry.ranges().bytes_in_use == 0
            && entry.queue.is_empty()
            && entry.chore == ChoreStage::None;
        match self.lane.ranges(entry.lock, None) {
            None if is_idle => self.remove_entry(slot),
            Some(held) if is_idle && held.requests.is_empty() && !is_closing => {
                self.list_idle(slot)
            }
            _ => self.unlist_idle(slot),
        }
    }
}

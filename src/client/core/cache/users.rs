//! What local users ask for: to come, to wait, to change and to go.

use super::entry::{Departure, Entry, NextStep, Notes, Users, Waiter, Want, Watcher};
use super::{Cache, Slot, Timer};
use crate::client::Error;
use crate::client::core::Ticket;
use crate::client::core::lane::Hold;
use crate::model::limits::{CLIENT_WAITING_MAX, RANGE_WAITERS_MAX};
use crate::model::{ByteRange, LockId, Mode, Refusal, Time, Token, Value};

#[derive(Clone, Copy, Debug)]
pub struct LocalRequest {
    pub lock: LockId,
    pub range: ByteRange,
    /// No more than the range is to be asked of the server.
    pub is_exact: bool,
    pub mode: Mode,
    /// For an upgrade, the guard's present mode.
    pub held: Option<Mode>,
    pub nowait: bool,
    pub deadline: Time,
}

impl LocalRequest {
    /// For a new guard on the whole lock, however long that takes.
    #[inline(always)]
    pub fn new(lock: LockId, mode: Mode) -> Self {
        let (range, deadline) = (ByteRange::WHOLE, Time::NEVER);
        Self { lock, range, is_exact: false, mode, held: None, nowait: false, deadline }
    }

    #[inline(always)]
    pub fn share(&self) -> Share {
        Share { lock: self.lock, range: self.range, mode: self.mode }
    }
}

/// What one guard has.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub lock: LockId,
    pub range: ByteRange,
    pub mode: Mode,
}

/// A user's share of a hold, which must [leave](Cache::leave) again. An upgrading guard has two,
/// until it [finishes](Cache::finish_upgrade).
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub token: Token,
    pub needs_repair: bool,
}

pub enum Entered {
    Now(Admission),
    Queued(Place),
}

/// A request that has queued. Take its answer, or [withdraw](Cache::withdraw) it.
pub type Place = Ticket<Admission>;

/// Where a method takes a guard's id, zero stands for one that has never watched.
impl Cache {
    pub fn enter(&mut self, request: &LocalRequest) -> Result<Entered, Error> {
        self.lane.standing.check_open()?;
        request.range.check()?;
        let slot = self.open(request.lock).unwrap_or_else(|| self.entries.add(request.lock));
        if !request.range.is_whole() {
            self.split(slot).inspect_err(|_| self.advance(slot))?;
        }
        let entered = self.admit_or_enqueue(slot, request).map_err(Error::Refused);
        self.advance(slot);
        entered
    }

    fn admit_or_enqueue(&mut self, slot: Slot, request: &LocalRequest) -> Result<Entered, Refusal> {
        let LocalRequest { range, is_exact, mode, held, nowait, deadline, .. } = *request;
        let (hold, want) = (self.hold(slot), Want { mode, held, owed: false });
        let entry = &self.entries[slot];
        let position = match held {
            None => entry.queue.len(),
            Some(held) => entry.place_for_upgrade(range, held, mode).ok_or(Refusal::Deadlock)?,
        };
        let is_first = !entry.queue.range(..position).any(|ahead| ahead.range.overlaps(range));
        if entry.ranges.is_some() {
            if is_first && let Some(admission) = self.admit_to_range_at_once(slot, range, want) {
                return Ok(Entered::Now(admission));
            }
            if self.entries[slot].queue.len() >= RANGE_WAITERS_MAX {
                return Err(Refusal::Limit);
            }
        } else if let Some(hold) = hold.filter(|_| is_first && self.is_trusted)
            && entry.view().next_step(Some(&hold), want) == NextStep::Admit
        {
            return Ok(Entered::Now(self.admit(slot, &hold, want)));
        }
        if nowait && !is_first {
            return Err(Refusal::WouldBlock);
        }
        if self.waiters * self.shards >= CLIENT_WAITING_MAX {
            return Err(Refusal::Limit);
        }
        let ticket = Ticket::new();
        (self.waiters, self.last_context) = (self.waiters + 1, self.last_context + 1);
        let (entry, context) = (&mut self.entries[slot], self.last_context);
        let waiter =
            Waiter { ticket: ticket.clone(), context, want, range, is_exact, nowait, deadline };
        entry.queue.insert(position, waiter);
        if entry
            .queue
            .get(position + 1)
            .is_some_and(|next| next.nowait && next.range.overlaps(range))
        {
            self.refuse(slot, position + 1, Error::Refused(Refusal::WouldBlock));
        }
        if deadline != Time::NEVER {
            self.timers.insert((deadline, slot, Timer::Timeout(self.last_context)));
        }
        Ok(Entered::Queued(ticket))
    }

    /// Takes back a request whose answer has not been taken, whatever has become of it (G5).
    pub fn withdraw(&mut self, request: &LocalRequest, place: &Place) {
        match place.take_answer() {
            Some(Ok(_)) => self.leave(request.share()),
            Some(Err(_)) => {}
            None => {
                let slot = self.open_in_use(request.lock);
                self.refuse_waiter(slot, |it| it.ticket.id() == place.id(), Refusal::Cancelled);
            }
        }
    }

    /// With the cache off, the hold comes down to what the other guards need.
    pub fn leave(&mut self, Share { lock, range, mode }: Share) {
        let is_off = self.caches.terms.capacity == 0;
        let slot = self.change_use(lock, range, |users, notes, is_awaited| {
            users.remove(mode);
            let is_needed = || users.modes().iter().any(|it| it.covers(mode));
            if is_off && !users.is_empty() && !is_awaited && !is_needed() {
                notes.lower_ceiling(Mode::Null);
            }
        });
        self.advance(slot);
    }

    /// For a guard that is counted in both modes.
    pub fn finish_upgrade(&mut self, held: Share, guard: u64, mode: Mode) {
        let slot = self.change_use(held.lock, held.range, |users, _, _| users.remove(held.mode));
        self.finish_change_of_mode(slot, guard, mode);
    }

    /// With the cache off, the server hears at once.
    pub fn downgrade(&mut self, held: Share, guard: u64, mode: Mode) {
        let tells_server = self.caches.terms.capacity == 0 && mode != held.mode;
        let slot = self.change_use(held.lock, held.range, |users, notes, _| {
            users.add(mode, 1);
            users.remove(held.mode);
            if tells_server {
                notes.lower_ceiling(mode);
            }
        });
        self.finish_change_of_mode(slot, guard, mode);
    }

    fn finish_change_of_mode(&mut self, slot: Slot, guard: u64, mode: Mode) {
        let watchers = self.entries[slot].watchers.iter_mut();
        watchers.filter(|it| it.guard == guard).for_each(|it| it.mode = mode);
        self.advance(slot);
    }

    /// Lets the guards on a lock be cut in two.
    pub fn split_lock(&mut self, lock: LockId) -> Result<(), Error> {
        let slot = self.open_in_use(lock);
        let outcome = self.split(slot);
        self.advance(slot);
        outcome
    }

    /// Brings a hold down to a mode, as far as its guards allow. The ticket is answered once the
    /// hooks have run and the shard has confirmed.
    pub fn lower_hold(&mut self, Share { lock, range, mode }: Share) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
        self.lane.check_room_to_downgrade()?;
        let slot = self.change_use(lock, range, |_, notes, _| notes.lower_ceiling(mode));
        Ok(self.confirm_next_step(slot, range))
    }

    fn confirm_next_step(&mut self, slot: Slot, range: ByteRange) -> Ticket {
        let ticket = match &mut self.entries[slot] {
            Entry { ranges: Some(ranges), .. } => ranges.add_confirmer(range),
            Entry { confirmers, .. } => Ticket::listed_in(confirmers),
        };
        self.advance(slot);
        ticket
    }

    /// Flushes a hold in PW or EX and lowers it to PR, which must cover its guards.
    pub fn clean(&mut self, lock: LockId) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
        if let Some(slot) = self.entries.find(lock).filter(|&it| self.entries[it].ranges.is_some())
        {
            self.lane.check_room_to_downgrade()?;
            self.clean_ranges(slot).map_err(Error::Refused)?;
            return Ok(self.confirm_next_step(slot, ByteRange::WHOLE));
        }
        let hold = self.lane.entry(lock, None).hold;
        if !hold.is_some_and(|hold| hold.mode.is_dirty()) {
            // The shard may not have heard yet. No hold has token zero, so that changes nothing (G8).
            self.lane.check_room_to_downgrade()?;
            let (ticket, token) = (Ticket::new(), hold.map_or(Token::new(0), |it| it.token));
            self.lane.confirm(lock, token, hold.map(|it| it.mode), ticket.clone());
            return Ok(ticket);
        }
        let slot = self.open_in_use(lock);
        if !self.entries[slot].users.fit(Mode::ProtectedRead, None) {
            self.advance(slot);
            return Err(Error::Refused(Refusal::WouldBlock));
        }
        self.lower_hold(Share { lock, range: ByteRange::WHOLE, mode: Mode::ProtectedRead })
    }

    pub fn release(&mut self, Share { lock, range, mode }: Share) -> Ticket {
        let mut departs = false;
        let slot = self.change_use(lock, range, |users, notes, is_awaited| {
            users.remove(mode);
            notes.unwanted = true;
            if users.is_empty() && !is_awaited {
                (notes.departure, departs) = (Some(Departure::Released), true);
            }
        });
        if departs {
            return self.confirm_next_step(slot, range);
        }
        self.advance(slot);
        Ticket::answered(self.lane.standing.check_alive())
    }

    pub fn settle(&mut self, Share { lock, range, .. }: Share) -> Result<(), Error> {
        self.lane.standing.check_alive()?;
        let slot = self.change_use(lock, range, |_, notes, _| {
            notes.settle_unsent |= notes.needs_repair();
            (notes.unrecovered, notes.suspect) = (false, false);
        });
        self.advance(slot);
        Ok(())
    }

    pub fn set_value(&mut self, lock: LockId, value: Value) -> Result<(), Error> {
        self.lane.standing.check_alive()?;
        let notes = &mut self.in_use(lock).notes;
        (notes.value, notes.value_unsent) = (Some(value), true);
        Ok(())
    }

    pub fn value(&mut self, lock: LockId) -> Option<Value> {
        self.in_use(lock).notes.value
    }

    /// Which of a guard's bytes have notes that pass `test`.
    fn noted(&mut self, share: Share, test: fn(&Notes) -> bool) -> Vec<ByteRange> {
        match self.in_use(share.lock) {
            Entry { ranges: Some(ranges), .. } => ranges.noted(share.range, test),
            Entry { notes, .. } => Vec::from_iter(test(notes).then_some(share.range)),
        }
    }

    pub fn unrecovered(&mut self, share: Share) -> Vec<ByteRange> {
        self.noted(share, |notes| notes.unrecovered)
    }

    pub fn is_suspect(&mut self, share: Share) -> bool {
        !self.noted(share, |notes| notes.suspect).is_empty()
    }

    pub fn is_recalled(&self, Share { lock, range, mode }: Share) -> bool {
        let mut holds = self.lane.holds(lock, None, range);
        self.lane.standing.check_open().is_err() || holds.any(|(_, it)| !it.recalled.fits(mode))
    }

    /// A ticket that is answered when a guard is recalled, in whatever mode it then has.
    pub fn watch(&mut self, Share { lock, range, mode }: Share, guard: u64) -> Ticket {
        let slot = self.change_use(lock, range, |_, _, _| {});
        let watchers = &mut self.entries[slot].watchers;
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| watcher.ticket.is_awaited());
        }
        let ticket = Ticket::new();
        watchers.push(Watcher { guard, range, mode, ticket: ticket.clone() });
        self.advance(slot);
        ticket
    }

    fn in_use(&mut self, lock: LockId) -> &mut Entry {
        let slot = self.entries.find(lock).expect("a lock that is in use has an entry");
        &mut self.entries[slot]
    }

    fn open_in_use(&mut self, lock: LockId) -> Slot {
        self.open(lock).expect("a lock that is in use has an entry")
    }

    /// Lets `change` have the users and notes of some bytes, and tells it whether a user waits for
    /// them. The caller [advances](Self::advance) afterwards.
    #[inline]
    fn change_use(
        &mut self,
        lock: LockId,
        range: ByteRange,
        mut change: impl FnMut(&mut Users, &mut Notes, bool),
    ) -> Slot {
        let slot = self.open_in_use(lock);
        match &mut self.entries[slot] {
            Entry { ranges: Some(ranges), queue, .. } => {
                ranges.change_use(range, queue, &mut change)
            }
            Entry { users, notes, queue, .. } => change(users, notes, !queue.is_empty()),
        }
        slot
    }

    pub(super) fn admit(&mut self, slot: Slot, hold: &Hold, want: Want) -> Admission {
        let Entry { users, notes, .. } = &mut self.entries[slot];
        users.add(want.mode, 1);
        notes.note_use(want.mode, hold.token, self.caches.terms);
        notes.is_reused |= !want.owed;
        Admission { token: hold.token, needs_repair: notes.needs_repair() }
    }

    pub(super) fn refuse(&mut self, slot: Slot, position: usize, error: Error) {
        self.dequeue(slot, position).ticket.answer(Err(error), &mut self.lane.woken);
    }

    pub(super) fn refuse_waiter(
        &mut self,
        slot: Slot,
        is_it: impl Fn(&Waiter) -> bool,
        reason: Refusal,
    ) {
        let position = self.entries[slot].queue.iter().position(is_it);
        self.refuse(slot, position.expect("an unanswered request waits"), Error::Refused(reason));
        self.advance(slot);
    }

    pub(super) fn dequeue(&mut self, slot: Slot, position: usize) -> Waiter {
        let waiter = self.entries[slot].queue.remove(position).expect("the caller saw it");
        self.waiters -= 1;
        self.entries[slot].ranges.iter_mut().for_each(|ranges| ranges.look_again(waiter.range));
        if waiter.deadline != Time::NEVER {
            self.timers.remove(&(waiter.deadline, slot, Timer::Timeout(waiter.context)));
        }
        waiter
    }
}

//! What local users ask for: to come, to wait, to change and to go.

use super::entry::{Departure, Entry, NextStep, Waiter, Want, Watcher, caches_reads};
use super::{Cache, Slot, Timer};
use crate::client::Error;
use crate::client::core::Ticket;
use crate::client::core::lane::Hold;
use crate::model::limits::CLIENT_WAITING_MAX;
use crate::model::{LockId, Mode, Refusal, Time, Token, Value};

#[derive(Clone, Copy, Debug)]
pub struct LocalRequest {
    pub lock: LockId,
    pub mode: Mode,
    /// For an upgrade, the guard's present mode.
    pub held: Option<Mode>,
    pub nowait: bool,
    pub deadline: Time,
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
        let slot = self.open(request.lock).unwrap_or_else(|| self.entries.add(request.lock));
        let entered = self.admit_or_enqueue(slot, request).map_err(Error::Refused);
        self.advance(slot);
        entered
    }

    fn admit_or_enqueue(&mut self, slot: Slot, request: &LocalRequest) -> Result<Entered, Refusal> {
        let LocalRequest { mode, held, nowait, deadline, .. } = *request;
        let (hold, want) = (self.hold(slot), Want { mode, held, owed: false });
        let entry = &mut self.entries[slot];
        let position = match held {
            None => entry.queue.len(),
            Some(held) => entry.place_for_upgrade(held, mode).ok_or(Refusal::Deadlock)?,
        };
        if let Some(hold) = hold.filter(|_| position == 0 && self.is_trusted)
            && entry.next_step(Some(&hold), want) == NextStep::Admit
        {
            return Ok(Entered::Now(self.admit(slot, &hold, want)));
        }
        if nowait && position > 0 {
            return Err(Refusal::WouldBlock);
        }
        if self.waiters * self.shards >= CLIENT_WAITING_MAX {
            return Err(Refusal::Limit);
        }
        let ticket = Ticket::new();
        (self.waiters, self.last_context) = (self.waiters + 1, self.last_context + 1);
        let waiter =
            Waiter { ticket: ticket.clone(), context: self.last_context, want, nowait, deadline };
        entry.queue.insert(position, waiter);
        if entry.queue.get(position + 1).is_some_and(|overtaken| overtaken.nowait) {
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
            Some(Ok(_)) => self.leave(request.lock, request.mode),
            Some(Err(_)) => {}
            None => {
                let slot = self.open_in_use(request.lock);
                self.refuse_waiter(slot, |it| it.ticket.id() == place.id(), Refusal::Cancelled);
            }
        }
    }

    /// With the cache off, the hold comes down to what the other guards need.
    pub fn leave(&mut self, lock: LockId, mode: Mode) {
        let is_off = self.caches.terms.capacity == 0;
        self.change(lock, |Entry { users, queue, notes, .. }| {
            users.remove(mode);
            let is_needed = || users.modes().iter().any(|it| it.covers(mode));
            if is_off && !users.is_empty() && queue.is_empty() && !is_needed() {
                notes.lower_ceiling(Mode::Null);
            }
        });
    }

    pub fn finish_upgrade(&mut self, lock: LockId, guard: u64, held: Mode, mode: Mode) {
        self.change(lock, |entry| entry.change_guard(guard, held, mode));
    }

    /// With the cache off, the server hears at once.
    pub fn downgrade(&mut self, lock: LockId, guard: u64, held: Mode, mode: Mode) {
        let tells_server = self.caches.terms.capacity == 0 && mode != held;
        self.change(lock, |entry| {
            entry.users.add(mode, 1);
            entry.change_guard(guard, held, mode);
            if tells_server {
                entry.notes.lower_ceiling(mode);
            }
        });
    }

    /// Brings a hold down to `mode`, as far as its guards allow. The ticket is answered once the
    /// hooks have run and the shard has confirmed.
    pub fn lower_hold(&mut self, lock: LockId, mode: Mode) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
        self.lane.check_room_to_downgrade()?;
        Ok(self.change(lock, |entry| {
            entry.notes.lower_ceiling(mode);
            Ticket::listed_in(&mut entry.confirmers)
        }))
    }

    /// Flushes a hold in PW or EX and lowers it to PR, which must cover its guards.
    pub fn clean(&mut self, lock: LockId) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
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
        self.lower_hold(lock, Mode::ProtectedRead)
    }

    pub fn release(&mut self, lock: LockId, mode: Mode) -> Ticket {
        self.change(lock, |entry| {
            entry.users.remove(mode);
            entry.notes.unwanted = true;
            if !entry.is_idle() {
                return None;
            }
            entry.notes.departure = Some(Departure::Released);
            Some(Ticket::listed_in(&mut entry.confirmers))
        })
        .unwrap_or_else(|| Ticket::answered(self.lane.standing.check_alive()))
    }

    pub fn settle(&mut self, lock: LockId) -> Result<(), Error> {
        self.lane.standing.check_alive()?;
        self.change(lock, |Entry { notes, .. }| {
            notes.settle_unsent |= notes.needs_repair();
            (notes.unrecovered, notes.suspect) = (false, false);
        });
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

    pub fn is_unrecovered(&mut self, lock: LockId) -> bool {
        self.in_use(lock).notes.unrecovered
    }

    pub fn is_suspect(&mut self, lock: LockId) -> bool {
        self.in_use(lock).notes.suspect
    }

    pub fn is_recalled(&self, lock: LockId, mode: Mode) -> bool {
        let hold = self.lane.entry(lock, None).hold;
        self.lane.standing.check_open().is_err() || hold.is_none_or(|it| !it.recalled.fits(mode))
    }

    /// A ticket that is answered when a guard is recalled, in whatever mode it then has.
    pub fn watch(&mut self, lock: LockId, guard: u64, mode: Mode) -> Ticket {
        self.change(lock, |Entry { watchers, .. }| {
            if watchers.len() == watchers.capacity() {
                watchers.retain(|watcher| watcher.ticket.is_awaited());
            }
            let ticket = Ticket::new();
            watchers.push(Watcher { guard, mode, ticket: ticket.clone() });
            ticket
        })
    }

    fn in_use(&mut self, lock: LockId) -> &mut Entry {
        let slot = self.entries.find(lock).expect("a lock that is in use has an entry");
        &mut self.entries[slot]
    }

    fn open_in_use(&mut self, lock: LockId) -> Slot {
        self.open(lock).expect("a lock that is in use has an entry")
    }

    #[inline]
    fn change<R>(&mut self, lock: LockId, change: impl FnOnce(&mut Entry) -> R) -> R {
        let slot = self.open_in_use(lock);
        let result = change(&mut self.entries[slot]);
        self.advance(slot);
        result
    }

    pub(super) fn admit(&mut self, slot: Slot, hold: &Hold, want: Want) -> Admission {
        let (Entry { users, notes, .. }, terms) = (&mut self.entries[slot], self.caches.terms);
        users.add(want.mode, 1);
        if want.mode.is_dirty() && terms.has_flush_hook {
            notes.written_under.get_or_insert(hold.token);
        }
        notes.is_read |= caches_reads(want.mode) && terms.has_invalidate_hook;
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
        if waiter.deadline != Time::NEVER {
            self.timers.remove(&(waiter.deadline, slot, Timer::Timeout(waiter.context)));
        }
        waiter
    }
}

impl Entry {
    /// For a guard that is counted in both modes.
    fn change_guard(&mut self, guard: u64, held: Mode, mode: Mode) {
        self.users.remove(held);
        self.watchers.iter_mut().filter(|it| it.guard == guard).for_each(|it| it.mode = mode);
    }
}

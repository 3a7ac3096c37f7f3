//! What local users ask for: to come, to wait, to change and to go.

use std::task::{Poll, Waker, ready};
use std::time::Duration;

use super::entry::{Departure, Hold, Waiter};
use super::{Phase, Slot, State, Ticket, Timer};
use crate::client::Error;
use crate::model::limits::CLIENT_WAITING_MAX;
use crate::model::{CoarseTime, LockId, Mode, Refusal, Time, Token, Value};

#[derive(Clone, Copy, Debug)]
pub struct LocalRequest {
    pub lock: LockId,
    pub mode: Mode,
    /// For an upgrade, the guard's present mode.
    pub held: Option<Mode>,
    pub nowait: bool,
    pub timeout: Option<Duration>,
}

/// A request that has queued. It must be collected or withdrawn.
#[derive(Clone, Copy)]
pub struct QueuePlace {
    slot: Slot,
    ticket: Ticket,
    mode: Mode,
    held: Option<Mode>,
}

/// A user's share of a hold. It must leave again.
#[derive(Clone, Copy)]
pub struct Admission {
    pub slot: Slot,
    pub token: Token,
    pub needs_repair: bool,
}

impl State {
    /// The fast path: one look-up, and nothing for any other thread to do.
    #[inline]
    pub fn admit_from_cache(
        &mut self,
        lock: LockId,
        mode: Mode,
        tick: CoarseTime,
    ) -> Option<Admission> {
        if !self.lease.outlasts(tick) || !matches!(self.phase, Phase::Open) {
            return None;
        }
        let slot = self.entries.find(lock)?;
        let entry = &mut self.entries[slot];
        if !entry.is_quiet() || !entry.users.fit(mode, None) {
            return None;
        }
        let hold = entry.hold.as_mut().filter(|hold| hold.mode.covers(mode))?;
        hold.dirty |= mode.is_dirty();
        entry.users.add(mode);
        self.idle.remove(slot);
        Some(Admission { slot, token: hold.token, needs_repair: false })
    }

    /// Its counterpart. It does nothing unless that is all there is to leaving.
    #[inline]
    pub fn leave_in_cache(&mut self, slot: Slot, mode: Mode) -> Option<()> {
        let entry = &mut self.entries[slot];
        (entry.is_quiet() && self.idle.has_room()).then(|| {
            entry.users.remove(mode);
            if entry.users.is_empty() {
                self.idle.insert(slot);
            }
        })
    }

    pub fn enqueue(
        &mut self,
        request: &LocalRequest,
        now: impl FnOnce() -> Time,
    ) -> Result<QueuePlace, Error> {
        self.check_open()?;
        if self.tickets.len() >= CLIENT_WAITING_MAX {
            return Err(Error::Refused(Refusal::Limit));
        }
        let LocalRequest { lock, mode, held, nowait, timeout } = *request;
        let slot = self.entries.find(lock).or_else(|| self.entries.add(lock));
        let slot = slot.ok_or(Error::Refused(Refusal::Limit))?;
        self.idle.reserve(slot);
        let entry = &mut self.entries[slot];
        let position = match held {
            None => entry.queue.len(),
            Some(held) => {
                entry.place_for_upgrade(held, mode).ok_or(Error::Refused(Refusal::Deadlock))?
            }
        };
        if nowait && position > 0 {
            return Err(Error::Refused(Refusal::WouldBlock));
        }
        let ticket = self.tickets.issue();
        let deadline = timeout.map_or(Time::NEVER, |timeout| now() + timeout);
        entry.queue.insert(position, Waiter { ticket, mode, held, nowait, deadline, owed: false });
        if entry.queue.get(position + 1).is_some_and(|overtaken| overtaken.nowait) {
            self.refuse(slot, position + 1, Error::Refused(Refusal::WouldBlock));
        }
        if deadline != Time::NEVER {
            self.timers.insert((deadline, Timer::Timeout(slot, ticket)));
        }
        self.advance(slot);
        Ok(QueuePlace { slot, ticket, mode, held })
    }

    /// An upgrade counts in both modes until here, so that withdrawing it is like any leaving.
    pub fn collect(
        &mut self,
        place: QueuePlace,
        waker: &Waker,
        stale: &mut Option<Waker>,
    ) -> Poll<Result<Admission, Error>> {
        let QueuePlace { slot, ticket, held, .. } = place;
        ready!(self.tickets.poll(ticket, waker, stale))?;
        self.check_alive()?;
        if let Some(held) = held {
            self.leave(slot, held);
        }
        let hold = self.hold(slot);
        Poll::Ready(Ok(Admission { slot, token: hold.token, needs_repair: hold.needs_repair() }))
    }

    /// Takes a request back, whatever has become of it (G5).
    pub fn withdraw(&mut self, place: QueuePlace, stale: &mut Option<Waker>) {
        let QueuePlace { slot, ticket, mode, .. } = place;
        match self.tickets.discard(ticket, stale) {
            None => self.refuse_ticket(slot, ticket, Refusal::Cancelled),
            Some(Ok(())) => self.leave(slot, mode),
            Some(Err(_)) => {}
        }
    }

    pub fn leave(&mut self, slot: Slot, mode: Mode) {
        self.entries[slot].users.remove(mode);
        self.advance(slot);
    }

    pub fn release(&mut self, slot: Slot, mode: Mode) -> Ticket {
        if let Err(error) = self.check_alive() {
            return self.tickets.issue_answered(Err(error));
        }
        let ticket = self.tickets.issue();
        self.entries[slot].users.remove(mode);
        if self.entries[slot].is_idle() {
            self.hold_mut(slot).departure = Some(Departure::Released(Some(ticket)));
        } else {
            self.hold_mut(slot).unwanted = true;
            self.tickets.answer(ticket, Ok(()));
        }
        self.advance(slot);
        ticket
    }

    pub fn downgrade(&mut self, slot: Slot, held: Mode, mode: Mode) {
        self.entries[slot].users.add(mode);
        self.leave(slot, held);
    }

    pub fn settle(&mut self, slot: Slot) -> Result<(), Error> {
        self.check_alive()?;
        let hold = self.hold_mut(slot);
        hold.settle_unsent |= hold.needs_repair();
        (hold.unrecovered, hold.suspect) = (false, false);
        self.advance(slot);
        Ok(())
    }

    pub fn set_value(&mut self, slot: Slot, value: Value) -> Result<(), Error> {
        self.check_alive()?;
        let hold = self.hold_mut(slot);
        (hold.value, hold.value_unsent) = (Some(value), true);
        Ok(())
    }

    pub fn is_recalled(&self, slot: Slot, mode: Mode) -> bool {
        self.check_open().is_err() || !self.hold(slot).wanted.fits(mode)
    }

    /// A ticket that is answered when a guard in `mode` is recalled.
    pub fn watch(&mut self, slot: Slot, mode: Mode) -> Ticket {
        if self.is_recalled(slot, mode) {
            return self.tickets.issue_answered(Ok(()));
        }
        let watchers = &mut self.entries[slot].watchers;
        if watchers.len() == watchers.capacity() {
            watchers.retain(|&(_, ticket)| self.tickets.is_awaited(ticket));
        }
        let ticket = self.tickets.issue();
        watchers.push((mode, ticket));
        ticket
    }

    pub fn hold(&self, slot: Slot) -> &Hold {
        self.entries[slot].hold.as_ref().expect("a lock that is in use is held")
    }

    pub(super) fn hold_mut(&mut self, slot: Slot) -> &mut Hold {
        self.entries[slot].hold.as_mut().expect("a lock that is in use is held")
    }

    pub(super) fn admit_first(&mut self, slot: Slot) {
        let Waiter { ticket, mode, .. } = self.dequeue(slot, 0);
        self.entries[slot].users.add(mode);
        self.hold_mut(slot).dirty |= mode.is_dirty();
        self.tickets.answer(ticket, Ok(()));
    }

    pub(super) fn refuse(&mut self, slot: Slot, position: usize, error: Error) {
        let waiter = self.dequeue(slot, position);
        self.tickets.answer(waiter.ticket, Err(error));
    }

    pub(super) fn refuse_ticket(&mut self, slot: Slot, ticket: Ticket, reason: Refusal) {
        let position = self.entries[slot].queue.iter().position(|it| it.ticket == ticket);
        self.refuse(slot, position.expect("an unanswered request waits"), Error::Refused(reason));
        self.advance(slot);
    }

    fn dequeue(&mut self, slot: Slot, position: usize) -> Waiter {
        let waiter = self.entries[slot].queue.remove(position).expect("the caller saw it");
        if waiter.deadline != Time::NEVER {
            self.timers.remove(&(waiter.deadline, Timer::Timeout(slot, waiter.ticket)));
        }
        waiter
    }
}

//! Which lock is flushed next, and what follows from the outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::entry::Departure;
use super::{Slot, State, Timer};
use crate::client::Error;
use crate::model::limits::{
    FLUSH_BACKOFF_MAX, FLUSH_BACKOFF_MIN, FLUSH_FAILURES_REPORTED, FLUSHES_IN_FLIGHT_MAX,
};
use crate::model::{LockId, Mode, Time, Token};

/// What a [flush hook](crate::ClientBuilder::on_flush) is to write to storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flush {
    /// The lock.
    pub lock: LockId,
    /// The fencing token to write with.
    pub token: Token,
    /// The mode that is held until the flush succeeds: PW or EX.
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FlushStage {
    None,
    Queued(Rank),
    Running,
    /// It has failed, and is retried at this time.
    BackingOff(Time),
}

/// Locks that someone waits for go first, so that a recall is not stuck behind evictions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    unawaited: bool,
    serial: u64,
}

pub struct Flushes {
    pub has_hook: bool,
    /// At most one per lock.
    queue: BTreeMap<Rank, Slot>,
    serial: u64,
    running: usize,
    flusher: Option<Waker>,
}

impl Flushes {
    pub fn new(has_hook: bool) -> Self {
        Self { has_hook, queue: BTreeMap::new(), serial: 0, running: 0, flusher: None }
    }
}

impl State {
    /// The next flush to start, or `None` once there will be no more.
    pub fn poll_flush(&mut self, now: Time, waker: &Waker) -> Poll<Option<(Slot, Flush)>> {
        if self.has_halted() {
            return Poll::Ready(None);
        }
        self.check_lease(now);
        if !self.lease.in_jeopardy()
            && self.flushes.running < FLUSHES_IN_FLIGHT_MAX
            && let Some((_, slot)) = self.flushes.queue.pop_first()
        {
            self.flushes.running += 1;
            self.entries[slot].flush = FlushStage::Running;
            let (lock, hold) = (self.entries[slot].lock, self.hold(slot));
            return Poll::Ready(Some((slot, Flush { lock, token: hold.token, mode: hold.mode })));
        }
        self.flushes.flusher = Some(waker.clone());
        Poll::Pending
    }

    pub fn handle_flushed(&mut self, slot: Slot, outcome: Result<(), Arc<str>>, now: Time) {
        self.flushes.running -= 1;
        if !self.flushes.queue.is_empty() {
            self.wake_flusher();
        }
        match outcome {
            Ok(()) => {
                self.entries[slot].flush = FlushStage::None;
                let hold = self.hold_mut(slot);
                (hold.dirty, hold.flush_failures) = (false, 0);
            }
            Err(cause) => self.back_off_flush(slot, cause, now),
        }
        self.advance(slot);
    }

    fn back_off_flush(&mut self, slot: Slot, cause: Arc<str>, now: Time) {
        let lock = self.entries[slot].lock;
        let hold = self.hold_mut(slot);
        let pause = FLUSH_BACKOFF_MIN.saturating_mul(2_u32.saturating_pow(hold.flush_failures));
        hold.flush_failures = hold.flush_failures.saturating_add(1);
        if hold.flush_failures >= FLUSH_FAILURES_REPORTED {
            let releaser = match hold.departure {
                Some(Departure::Released(ticket)) => ticket,
                _ => None,
            };
            for ticket in self.closers.drain(..).chain(releaser) {
                self.tickets.answer(ticket, Err(Error::FlushFailed { lock, cause: cause.clone() }));
            }
        }
        let retry_at = now + pause.min(FLUSH_BACKOFF_MAX);
        self.entries[slot].flush = FlushStage::BackingOff(retry_at);
        self.timers.insert((retry_at, Timer::RetryFlush(slot)));
    }

    pub(super) fn retry_flush(&mut self, slot: Slot) {
        self.entries[slot].flush = FlushStage::None;
        self.advance(slot);
    }

    pub(super) fn schedule_flush(&mut self, slot: Slot) {
        let unawaited = self.hold(slot).wanted.is_empty() && self.entries[slot].queue.is_empty();
        match self.entries[slot].flush {
            FlushStage::None => {}
            FlushStage::Queued(rank) if rank.unawaited && !unawaited => self.unschedule_flush(slot),
            _ => return,
        }
        self.flushes.serial += 1;
        let rank = Rank { unawaited, serial: self.flushes.serial };
        self.flushes.queue.insert(rank, slot);
        self.entries[slot].flush = FlushStage::Queued(rank);
        self.wake_flusher();
    }

    /// Calls a flush off, unless it is running.
    pub(super) fn unschedule_flush(&mut self, slot: Slot) {
        match self.entries[slot].flush {
            FlushStage::None | FlushStage::Running => return,
            FlushStage::Queued(rank) => _ = self.flushes.queue.remove(&rank),
            FlushStage::BackingOff(at) => _ = self.timers.remove(&(at, Timer::RetryFlush(slot))),
        }
        self.entries[slot].flush = FlushStage::None;
    }

    pub(super) fn wake_flusher(&mut self) {
        self.tickets.woken.extend(self.flushes.flusher.take());
    }
}

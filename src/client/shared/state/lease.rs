//! The connection's lease, as the callers see it. They read the clock themselves, since after a
//! pause they may run before the driver does (S3).

use super::State;
use crate::model::{CoarseTime, Time};

#[derive(Default)]
pub struct Lease {
    end: Time,
    jeopardy: bool,
    /// The end is well beyond this reading, so until the next the precise clock need not be read.
    outlasts: Option<CoarseTime>,
}

impl Lease {
    pub fn until(end: Time) -> Self {
        Self { end, ..Self::default() }
    }

    pub fn set_end(&mut self, end: Time) {
        self.end = end;
    }

    pub fn in_jeopardy(&self) -> bool {
        self.jeopardy
    }

    #[inline]
    pub fn outlasts(&self, tick: CoarseTime) -> bool {
        self.outlasts == Some(tick)
    }
}

impl State {
    #[inline]
    pub fn valid_until(&self) -> Time {
        self.lease.end
    }

    /// Call it before [`enqueue`](Self::enqueue). It reads the precise clock only if it must.
    pub fn check_lease_in(&mut self, tick: CoarseTime, now: impl FnOnce() -> Time) {
        if !self.lease.outlasts(tick) {
            let now = now();
            self.check_lease(now);
            let is_ample = !self.lease.jeopardy && now + CoarseTime::LENGTH_MAX < self.lease.end;
            self.lease.outlasts = is_ample.then_some(tick);
        }
    }

    pub(super) fn check_lease(&mut self, now: Time) {
        if now >= self.lease.end {
            self.set_jeopardy(true);
        }
    }

    pub(super) fn set_jeopardy(&mut self, jeopardy: bool) {
        if std::mem::replace(&mut self.lease.jeopardy, jeopardy) != jeopardy {
            self.lease.outlasts = None;
            for slot in self.entries.slots_where(|entry| !entry.queue.is_empty()) {
                self.advance(slot);
            }
            self.wake_flusher();
        }
    }
}

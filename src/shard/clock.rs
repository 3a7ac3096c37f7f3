//! The time by which holds, waits and connections are dated. It counts stalls, so nobody is
//! evicted by it.

use crate::model::Time;

/// Tenths of a second since the shard started, which is all that a hold has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenths(u32);

impl Tenths {
    pub fn milliseconds_since(self, earlier: Self) -> u64 {
        u64::from(self.0.wrapping_sub(earlier.0)) * 100
    }
}

pub struct Clock {
    started: Time,
    now: Time,
    tenths: Tenths,
}

impl Clock {
    pub fn new(now: Time) -> Self {
        Self { started: now, now, tenths: Tenths(0) }
    }

    #[inline]
    pub fn set(&mut self, now: Time) {
        self.now = now;
        self.tenths = Tenths((now.0.saturating_sub(self.started.0) / 100_000_000) as u32);
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    #[inline]
    pub fn tenths(&self) -> Tenths {
        self.tenths
    }
}

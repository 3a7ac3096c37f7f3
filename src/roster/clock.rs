//! The time for which the server has been running, which is what leases count (S2).

use std::time::Duration;

use crate::model::Time;

const TICK: Duration = Duration::from_millis(10);
/// A longer gap between two looks at the clock was a stall, in which no heartbeat could be read.
pub const STEP_MAX: Duration = Duration::from_millis(20);

/// It never runs faster than the real clock, so a stall can only make a lease last longer.
pub struct Clock {
    real: Time,
    running: Time,
    next_tick: Time,
}

impl Clock {
    pub fn new(now: Time) -> Self {
        Self { real: now, running: Time(0), next_tick: now }
    }

    pub fn now(&self) -> Time {
        self.running
    }

    /// On the real clock.
    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// Says whether a tick is due.
    pub fn advance(&mut self, now: Time) -> bool {
        self.running = self.running + (now - self.real).min(STEP_MAX);
        self.real = now;
        let due = now >= self.next_tick;
        if due {
            self.next_tick = now + TICK;
        }
        due
    }
}

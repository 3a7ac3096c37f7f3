//! Time without the server's own stalls, which are held against nobody (S2).

use std::time::Duration;

use crate::model::Time;

const TICK: Duration = Duration::from_millis(10);
/// Whatever takes longer than this has stalled: a turn, a write, or a shard's answer.
const STALL: Duration = Duration::from_millis(20);

/// Two clocks that never run faster than the real one, so a stall only makes a wait longer.
pub struct Clock {
    real: Time,
    running: Time,
    serving: Time,
    next_tick: Time,
}

impl Clock {
    pub fn new(now: Time) -> Self {
        Self { real: now, running: Time(0), serving: Time(0), next_tick: now }
    }

    /// For how long heartbeats have been read. Leases count this.
    pub fn now(&self) -> Time {
        self.running
    }

    /// For how long the disk and the shards have kept up as well, so that a node could join,
    /// restate, claim and release. Recovery periods and the patience for those count this.
    pub fn serving(&self) -> Time {
        self.serving
    }

    /// On the real clock.
    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// Says whether a tick is due. `awaiting_since` is when, by [`now`](Self::now), the disk or
    /// the shards were asked for something that they have not yet done.
    pub fn advance(&mut self, now: Time, awaiting_since: Time) -> bool {
        let step = (now - self.real).min(STALL);
        self.real = now;
        self.running = self.running + step;
        if self.running - awaiting_since <= STALL {
            self.serving = self.serving + step;
        }
        let due = now >= self.next_tick;
        if due {
            self.next_tick = now + TICK;
        }
        due
    }
}

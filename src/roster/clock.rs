//! Time without the server's own stalls, which are held against nobody (S2).

use std::time::Duration;

use crate::model::Time;

const TICK: Duration = Duration::from_millis(10);
/// Whatever takes longer than this has stalled: a turn, a write, or a shard's answer.
const STALL: Duration = Duration::from_millis(20);

/// Clocks that never run faster than the real one, so a stall only makes a wait longer.
pub struct Clock {
    real: Time,
    running: Time,
    serving: Time,
    /// Since the last tick, for how long the shards have kept up.
    answering: Duration,
    next_tick: Time,
}

impl Clock {
    pub fn new(now: Time) -> Self {
        let answering = Duration::ZERO;
        Self { real: now, running: Time(0), serving: Time(0), answering, next_tick: now }
    }

    pub fn real(&self) -> Time {
        self.real
    }

    /// For how long heartbeats have been read. Leases count this.
    pub fn now(&self) -> Time {
        self.running
    }

    /// For how long the disk and the shards have kept up as well, so that a node could join,
    /// restate, claim and release. The patience for those counts this.
    pub fn serving(&self) -> Time {
        self.serving
    }

    /// On the real clock.
    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// If a tick is due, says for how long the shards have kept up since the last. The other times
    /// are when, by [`now`](Self::now), they and the disk were asked for what they have yet to do.
    pub fn advance(&mut self, now: Time, shards_asked: Time, disk_asked: Time) -> Option<Duration> {
        let step = (now - self.real).min(STALL);
        self.real = now;
        self.running = self.running + step;
        if self.running - shards_asked <= STALL {
            self.answering += step;
            if self.running - disk_asked <= STALL {
                self.serving = self.serving + step;
            }
        }
        (now >= self.next_tick).then(|| {
            self.next_tick = now + TICK;
            std::mem::take(&mut self.answering)
        })
    }
}

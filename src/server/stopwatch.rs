//! Finds a shard's longest turn, for the debug log.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Counts the thread's CPU time, so neither sleeping nor being preempted makes a turn long.
pub struct Stopwatch {
    shard: usize,
    last: Duration,
    longest: Duration,
}

impl Stopwatch {
    /// Each lap costs a system call, so there is none otherwise.
    pub fn if_debugging(shard: usize) -> Option<Self> {
        let stopwatch = Self { shard, last: cpu_time(), longest: Duration::ZERO };
        tracing::enabled!(tracing::Level::DEBUG).then_some(stopwatch)
    }

    pub fn lap(&mut self) {
        let now = cpu_time();
        let turn = now - std::mem::replace(&mut self.last, now);
        if turn > self.longest {
            self.longest = turn;
            tracing::debug!(
                shard = self.shard,
                cpu_us = turn.as_micros() as u64,
                "the longest turn so far"
            );
            self.last = cpu_time();
        }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative")
}

//! Keeps the thread awake for a moment after a write. A mirrored one wakes three processes in turn,
//! and waking an idle core costs more than the write does.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub struct Spin {
    time: Duration,
    until: Cell<Instant>,
    wanted: Notify,
}

impl Spin {
    pub fn new(time: Duration) -> Self {
        Self { time, until: Instant::now().into(), wanted: Notify::new() }
    }

    pub fn extend(&self) {
        if !self.time.is_zero() {
            self.until.set(Instant::now() + self.time);
            self.wanted.notify_one();
        }
    }

    pub async fn run(&self) {
        loop {
            self.wanted.notified().await;
            while Instant::now() < self.until.get() {
                // The runtime submits only when it has nothing to run, so a task must not just yield.
                let _ = tokio_uring::no_op().await;
                std::thread::yield_now();
            }
        }
    }
}

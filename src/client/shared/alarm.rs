//! How other threads have the driver up in time, with a system call only if it would oversleep.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use crate::client::sync::Doorbell;
use crate::client::sync::atomic::{AtomicBool, AtomicU64};
use crate::model::Time;

/// It swaps where a store would do, since loom puts a store in no order with another thread's swap.
#[repr(align(128))]
pub struct Alarm {
    /// The earliest time asked for since the driver began its turn.
    due: AtomicU64,
    is_asleep: AtomicBool,
    pub bell: Doorbell,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            due: AtomicU64::new(0),
            is_asleep: AtomicBool::new(false),
            bell: Doorbell::new()?,
        })
    }

    /// Call it after the change that the driver is to see. It rings once for each sleep, so all the
    /// requests that are made until the driver is up share one wake-up and one write.
    #[inline]
    pub fn call(&self, Time(due): Time) {
        if due < self.due.load(SeqCst)
            && due < self.due.fetch_min(due, SeqCst)
            && self.is_asleep.swap(false, SeqCst)
        {
            self.bell.ring();
        }
    }

    /// For the driver, before it looks at anything.
    pub fn start_turn(&self) {
        self.is_asleep.swap(false, SeqCst);
        self.due.swap(Time::NEVER.0, SeqCst);
    }

    /// Until when the driver may wait for the bell, given the deadline that it has found itself.
    pub fn fall_asleep(&self, Time(deadline): Time) -> Time {
        self.is_asleep.swap(true, SeqCst);
        Time(self.due.fetch_min(deadline, SeqCst).min(deadline))
    }
}

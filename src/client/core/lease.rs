//! The client's count of its lease (S1, S3).

use std::time::Duration;

use crate::client::Event;
use crate::model::Time;
use crate::model::limits::DRIFT_MARGIN_DIVISOR;

pub struct Lease {
    length: Duration,
    valid_until: Time,
    jeopardy: bool,
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        Self { length, valid_until: Time(0), jeopardy: false }
    }

    pub fn length(&self) -> Duration {
        self.length
    }

    pub fn valid_until(&self) -> Time {
        self.valid_until
    }

    #[inline]
    pub fn in_jeopardy(&self) -> bool {
        self.jeopardy
    }

    /// The lease counts from when the heartbeat was sent, so it ends here before it does at the
    /// server, which counts from when it arrived.
    pub fn renew(&mut self, sent_at: Time) {
        self.valid_until = self.valid_until.max(self.end_from(sent_at));
    }

    pub fn end_from(&self, sent_at: Time) -> Time {
        sent_at + (self.length - self.length / DRIFT_MARGIN_DIVISOR)
    }

    pub fn forfeit(&mut self) {
        self.valid_until = Time(0);
    }

    /// Enters or leaves jeopardy, and gives the event that says so.
    pub fn check(&mut self, now: Time) -> Option<Event> {
        let was = std::mem::replace(&mut self.jeopardy, now >= self.valid_until);
        (was != self.jeopardy).then_some(if was { Event::Resumed } else { Event::Jeopardy })
    }
}

//! One worker's clock and counts, which it hands in an interval at a time.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

const INTERVAL_NANOSECONDS: u64 = 1_000_000_000;
const LATENCY_NANOSECONDS_MAX: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

/// In nanoseconds.
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(LATENCY_NANOSECONDS_MAX, SIGNIFICANT_DIGITS);
        Self(histogram.expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn microseconds(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }
}

/// What else went on during an interval.
#[derive(Clone, Copy, Default)]
pub enum Phase {
    #[default]
    Unknown,
    /// No failover.
    Calm,
    /// A whole one, in nanoseconds: see `Failovers`.
    Recovery { notice: u64, first_grant: u64, last_grant: u64 },
}

#[derive(Default)]
pub struct Interval {
    /// Since the start of the run.
    pub start: Duration,
    pub end: Duration,
    pub phase: Phase,
    pub latencies: Latencies,
    /// Locks that were granted and whose release was confirmed.
    pub pairs: u64,
    /// Pairs of an open loop that were due at its end and had not been started.
    pub unsent: u64,
    pub errors: u64,
    pub first_error: Option<String>,
}

/// Times are nanoseconds since the start of the run.
pub struct Meter<'a> {
    pub interval: Interval,
    started: Instant,
    now: u64,
    ends_at: u64,
    cut_at: u64,
    /// Whether an earlier interval had a pair or an error.
    had_outcome: bool,
    /// A latency, and how many in a row have had it. A batch's are all alike.
    streak: (u64, u64),
    stop: &'a AtomicBool,
    intervals: Sender<Interval>,
}

impl<'a> Meter<'a> {
    pub fn new(
        started: Instant,
        duration: Duration,
        stop: &'a AtomicBool,
        intervals: Sender<Interval>,
    ) -> Self {
        Self {
            interval: Interval::default(),
            started,
            now: 0,
            ends_at: duration.as_nanos().try_into().unwrap_or(u64::MAX),
            cut_at: INTERVAL_NANOSECONDS,
            had_outcome: false,
            streak: (0, 0),
            stop,
            intervals,
        }
    }

    #[inline]
    pub fn read_clock(&mut self) -> u64 {
        self.now = self.started.elapsed().as_nanos() as u64;
        self.now
    }

    /// Whether there is time left, as of the last reading, or nothing to report yet. It ends an
    /// interval when one is due.
    #[inline]
    pub fn goes_on(&mut self) -> bool {
        if self.now >= self.cut_at {
            self.cut(Phase::Unknown);
        }
        (self.now < self.ends_at || !self.has_outcome()) && !self.stop.load(Ordering::Relaxed)
    }

    /// Notes an answer, as of the last reading.
    #[inline]
    pub fn answered(&mut self, asked_at: u64) {
        let latency = self.now - asked_at;
        if latency != self.streak.0 {
            self.end_streak(latency);
        }
        self.streak.1 += 1;
    }

    #[cold]
    pub fn error(&mut self, cause: fmt::Arguments<'_>) {
        self.interval.errors += 1;
        self.interval.first_error.get_or_insert_with(|| cause.to_string());
    }

    pub fn cut(&mut self, phase: Phase) {
        self.end_streak(0);
        self.had_outcome = self.has_outcome();
        let end = Duration::from_nanos(self.now);
        let next = Interval { start: end, ..Interval::default() };
        let last = std::mem::replace(&mut self.interval, next);
        // Nobody listens only if the run has failed.
        let _ = self.intervals.send(Interval { end, phase, ..last });
        self.cut_at = self.now + INTERVAL_NANOSECONDS;
    }

    pub fn finish(mut self) {
        self.cut(Phase::Unknown);
    }

    fn has_outcome(&self) -> bool {
        self.had_outcome || self.interval.pairs + self.interval.errors > 0
    }

    #[inline]
    fn end_streak(&mut self, next: u64) {
        if let (latency, count @ 1..) = std::mem::replace(&mut self.streak, (next, 0)) {
            self.interval.latencies.0.saturating_record_n(latency, count);
        }
    }
}

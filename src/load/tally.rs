//! What a run counts.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;

const LATENCY_NANOSECONDS_MAX: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

pub struct Tally {
    /// Locks that were granted and whose release was confirmed.
    pub pairs: u64,
    pub elapsed: Duration,
    latency_nanoseconds: Histogram<u64>,
    errors: u64,
    first_error: Option<String>,
}

impl Tally {
    pub(super) fn new() -> Self {
        let latency_nanoseconds =
            Histogram::new_with_max(LATENCY_NANOSECONDS_MAX, SIGNIFICANT_DIGITS)
                .expect("the bounds are valid");
        Self {
            pairs: 0,
            elapsed: Duration::ZERO,
            latency_nanoseconds,
            errors: 0,
            first_error: None,
        }
    }

    #[inline]
    pub(super) fn record_latency(&mut self, nanoseconds: u64) {
        self.latency_nanoseconds.saturating_record(nanoseconds);
    }

    #[cold]
    pub(super) fn record_error(&mut self, cause: fmt::Arguments<'_>) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| cause.to_string());
    }

    pub fn pairs_per_second(&self) -> u64 {
        (self.pairs as f64 / self.elapsed.as_secs_f64()).round() as u64
    }

    /// The time from a request to its answer, acquires and releases alike.
    pub fn latency_microseconds(&self, quantile: f64) -> f64 {
        self.latency_nanoseconds.value_at_quantile(quantile) as f64 / 1e3
    }

    pub fn errors(&self) -> u64 {
        self.errors
    }

    pub fn first_error(&self) -> Option<&str> {
        self.first_error.as_deref()
    }
}

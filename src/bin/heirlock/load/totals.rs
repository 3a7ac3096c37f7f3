//! A whole run's figures.

use std::time::Duration;

use super::meter::{Interval, Latencies, Phase};

/// The sum of the intervals so far.
#[derive(Default)]
pub struct Totals {
    pub elapsed: Duration,
    pub pairs: u64,
    pub unsent: u64,
    /// From a request to its answer, acquires and releases alike; in an open loop, acquires only.
    pub latencies: Latencies,
    pub errors: u64,
    pub first_error: Option<String>,
    pub failovers: Failovers,
}

#[derive(Default)]
pub struct Failovers {
    /// From a node's abandoning its session to its backup's notice, which includes the disk.
    pub notice: Latencies,
    /// From that notice.
    pub first_grant: Latencies,
    pub last_grant: Latencies,
    /// Of the unrelated pairs.
    pub calm: Latencies,
    pub recovering: Latencies,
}

impl Totals {
    pub(super) fn add(&mut self, interval: &Interval) {
        self.elapsed = self.elapsed.max(interval.end);
        self.pairs += interval.pairs;
        self.unsent += interval.unsent;
        self.latencies.0 += &interval.latencies.0;
        self.errors += interval.errors;
        self.first_error = self.first_error.take().or(interval.first_error.clone());
        let all = &mut self.failovers;
        match interval.phase {
            Phase::Unknown => {}
            Phase::Calm => all.calm.0 += &interval.latencies.0,
            Phase::Recovery { notice, first_grant, last_grant } => {
                all.recovering.0 += &interval.latencies.0;
                all.notice.0.saturating_record(notice);
                all.first_grant.0.saturating_record(first_grant);
                all.last_grant.0.saturating_record(last_grant);
            }
        }
    }

    pub fn pairs_per_second(&self) -> u64 {
        (self.pairs as f64 / self.elapsed.as_secs_f64()).round() as u64
    }
}

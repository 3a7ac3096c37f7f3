//! How much of its recall timeout a session has used (S2).

use std::cmp::Ordering;
use std::time::Duration;

use super::mail::Owed;
use crate::model::Time;

impl Owed {
    /// Adds another shard's.
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.answered += other.answered;
        self.oldest = match (self.oldest, other.oldest) {
            (Some(ours), Some(theirs)) => Some(match ours.0.cmp(&theirs.0) {
                Ordering::Equal => (ours.0, ours.1.wrapping_add(theirs.1)),
                _ => ours.min(theirs),
            }),
            (ours, theirs) => ours.or(theirs),
        };
    }
}

#[derive(Default)]
pub struct Arrears {
    /// As of the last survey.
    oldest: Option<(Time, u64)>,
    answered: u64,
    last_answer: Option<Time>,
    /// The last answer that has restarted the timeout.
    last_progress: Option<Time>,
    /// Since the oldest recalls last changed: the answers to later ones, and the most owed at once.
    passed_over: u64,
    backlog: u64,
}

impl Arrears {
    /// None of the time until now counts.
    pub fn excuse(&mut self, now: Time) {
        (self.last_answer, self.last_progress) = (Some(now), Some(now));
    }

    pub fn update(&mut self, Owed { count, answered, oldest }: Owed, now: Time) -> Duration {
        let answers = answered - std::mem::replace(&mut self.answered, answered);
        if answers > 0 {
            self.last_answer = Some(now);
        }
        if std::mem::replace(&mut self.oldest, oldest) != oldest {
            (self.passed_over, self.backlog, self.last_progress) = (0, count, self.last_answer);
        } else {
            self.backlog = self.backlog.max(count);
            // A backlog may be worked off in any order, but new recalls cannot go first for ever.
            if self.passed_over + 1 < self.backlog && answers > 0 {
                self.last_progress = Some(now);
            }
            self.passed_over += answers;
        }
        let since = oldest.map(|(since, _)| self.last_progress.map_or(since, |it| it.max(since)));
        since.map_or(Duration::ZERO, |since| now - since)
    }
}

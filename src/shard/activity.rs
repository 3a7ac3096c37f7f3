//! What a shard counts for the metrics and for `heirlock top`. No rule reads it.

use std::time::Duration;

use super::Shard;
use crate::model::{LockId, Refusal, Time};
use crate::wire::operator::ShardRow;

/// The upper ends of the buckets of [`ShardRow::waits`]. The last bucket has none.
pub const WAIT_BUCKETS: [Duration; 7] = [
    Duration::from_micros(100),
    Duration::from_millis(1),
    Duration::from_millis(10),
    Duration::from_millis(100),
    Duration::from_secs(1),
    Duration::from_secs(10),
    Duration::from_secs(100),
];
const HOT_SLOTS: usize = 256;

#[derive(Default)]
pub struct Activity {
    pub requests: u64,
    pub recalls: u64,
    pub claims: u64,
    pub busy: Duration,
    queued: u64,
    refusals: u64,
    limit_refusals: u64,
    waits: [u64; WAIT_BUCKETS.len() + 1],
    waited: Duration,
    quiet_until: Time,
    /// Each slot keeps the lock that most of its recent waits were for, by majority vote.
    hot: Box<[Heat]>,
}

#[derive(Clone, Copy)]
struct Heat {
    lock: LockId,
    votes: u32,
    /// When `votes` was right. It halves each second.
    second: u32,
}

impl Heat {
    fn at(self, now: Time) -> Self {
        let second = (now.0 / 1_000_000_000) as u32;
        let votes = self.votes.checked_shr(second.wrapping_sub(self.second)).unwrap_or(0);
        Self { votes, second, ..self }
    }
}

impl Activity {
    pub fn new() -> Self {
        let cold = Heat { lock: LockId::new(0), votes: 0, second: 0 };
        Self { hot: Box::new([cold; HOT_SLOTS]), ..Self::default() }
    }

    pub fn note_queued(&mut self, lock: LockId, now: Time) {
        self.queued += 1;
        // The locks of one shard agree in the top bits of the hash.
        let slot = &mut self.hot[lock.shard(1 << 24) % HOT_SLOTS];
        let heat = slot.at(now);
        *slot = match heat.votes {
            votes if votes == 0 || heat.lock == lock => Heat { lock, votes: votes + 1, ..heat },
            votes => Heat { votes: votes - 1, ..heat },
        };
    }

    pub fn note_wait(&mut self, wait: Duration) {
        self.waits[WAIT_BUCKETS.partition_point(|&end| end < wait)] += 1;
        self.waited = self.waited.saturating_add(wait);
    }

    /// Says so in the log, at most once a minute.
    pub fn note_shortage(&mut self, now: Time) {
        if now >= self.quiet_until {
            self.quiet_until = now + Duration::from_secs(60);
            tracing::warn!("a shard is short of memory, and refuses locks; see --max-memory");
        }
    }

    pub fn note_refusal(&mut self, refusal: Refusal) {
        self.refusals += 1;
        self.limit_refusals += u64::from(refusal == Refusal::Limit);
    }

    /// The locks that requests have lately had to wait for, with about how many did.
    pub fn hot_locks(&self, now: Time) -> impl Iterator<Item = (LockId, u32)> {
        self.hot.iter().map(move |it| (it.lock, it.at(now).votes)).filter(|&(_, votes)| votes > 0)
    }
}

impl Shard {
    #[inline]
    pub fn note_busy(&mut self, time: Duration) {
        self.activity.busy += time;
    }

    /// Its counts, since its epoch began.
    pub fn row(&self) -> ShardRow {
        let (activity, load) = (&self.activity, self.load());
        ShardRow {
            shard: self.config.index,
            locks: load.locks,
            locks_max: self.config.quota.locks,
            bytes: self.locks.bytes_promised(),
            bytes_max: Some(self.config.quota.bytes),
            waiters: load.waiters,
            marks: load.marks,
            requests: activity.requests,
            grants: self.tokens.taken(),
            claims: activity.claims,
            queued: activity.queued,
            recalls: activity.recalls,
            refusals: activity.refusals,
            limit_refusals: activity.limit_refusals,
            busy_us: activity.busy.as_micros() as u64,
            waited_us: activity.waited.as_micros() as u64,
            waits: activity.waits.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_lock_stands_out_among_many_and_cools_off() {
        let (mut activity, hot) = (Activity::new(), LockId::new(0));
        for number in 1..=10_000 {
            activity.note_queued(LockId::new(number), Time(0));
            activity.note_queued(
                if number % 10 == 0 { hot } else { LockId::pair(1, number as u64) },
                Time(0),
            );
        }
        let (hottest, votes) = activity.hot_locks(Time(0)).max_by_key(|&(_, votes)| votes).unwrap();
        assert!(hottest == hot && (800..=1000).contains(&votes), "{hottest} has {votes}");
        assert_eq!(activity.hot_locks(Time(0) + Duration::from_secs(10)).count(), 0);
    }
}

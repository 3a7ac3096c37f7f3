//! Finds the request that has waited longest, for the metrics, at no cost to requests.

use std::time::Duration;

use super::Shard;
use super::lock::Lock;
use super::ranges::RangeLock;
use crate::model::{LockId, Time};

/// Locks that one search looks at. The next goes on from there.
const LOCKS_PER_SEARCH: usize = 1 << 16;
/// An upgrade goes ahead of earlier requests, so the first in a queue need not be its oldest.
const WAITERS_PER_LOCK: usize = 4;

#[derive(Default)]
pub struct Search {
    cursor: usize,
    /// It is looked at each time, so once found it is not lost among the rest.
    pub oldest: Option<LockId>,
}

/// A lock on which requests wait.
pub struct Queue {
    pub lock: LockId,
    pub length: usize,
    /// When its oldest request came.
    pub since: Time,
}

impl Queue {
    fn new(lock: LockId, length: usize, arrivals: impl Iterator<Item = Time>) -> Option<Self> {
        Some(Self { lock, length, since: arrivals.take(WAITERS_PER_LOCK).min()? })
    }

    fn of_ranges(lock: &RangeLock) -> Option<Self> {
        Self::new(lock.id, lock.waiters.len(), lock.waiters.iter().map(|it| it.waiter.since))
    }
}

impl Shard {
    pub fn oldest_wait(&mut self) -> Duration {
        let Search { cursor, oldest } = self.search;
        let slice = self.queues(cursor).take(LOCKS_PER_SEARCH).flatten();
        let found = slice
            .chain(oldest.and_then(|id| self.queue_of(id)))
            .min_by_key(|it| (it.since, it.lock));
        let cursor = (cursor + LOCKS_PER_SEARCH) % self.locks.in_full_form().len().max(1);
        self.search = Search { cursor, oldest: found.as_ref().map(|it| it.lock) };
        self.clock.now() - found.map_or(Time::NEVER, |it| it.since)
    }

    /// One item for each lock that may have a queue: those with ranges, then the others from `cursor` on.
    pub(super) fn queues(&self, cursor: usize) -> impl Iterator<Item = Option<Queue>> {
        let all = self.locks.in_full_form();
        let (before, from_cursor) = all.split_at(cursor.min(all.len()));
        let whole = from_cursor.iter().chain(before).map(|lock| self.queue_of_whole(lock));
        self.locks.ranges.contended().map(Queue::of_ranges).chain(whole)
    }

    pub(super) fn queue_of(&self, id: LockId) -> Option<Queue> {
        match self.locks.find_ranges(id) {
            Some((_, index)) => Queue::of_ranges(&self.locks.ranges[index]),
            None => self.queue_of_whole(self.locks.find_full(id)?),
        }
    }

    fn queue_of_whole(&self, lock: &Lock) -> Option<Queue> {
        let waiters = lock.waiters.iter_from(&self.locks.pools.waiters, lock.waiters.first());
        Queue::new(lock.id, lock.waiters.len(), waiters.map(|it| it.since))
    }
}

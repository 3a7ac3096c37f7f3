//! Finds the request that has waited longest, for the metrics, at no cost to requests.

use std::time::Duration;

use super::Shard;
use super::lock::Lock;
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

impl Shard {
    pub fn oldest_wait(&mut self) -> Duration {
        let Search { cursor, oldest } = self.search;
        let arrival = |lock: &Lock| {
            let waiters = lock.waiters.iter_from(&self.locks.pools.waiters, lock.waiters.first());
            Some((waiters.take(WAITERS_PER_LOCK).map(|it| it.since).min()?, lock.id))
        };
        let all = self.locks.in_full_form();
        let (before, from_cursor) = all.split_at(cursor.min(all.len()));
        let slice = from_cursor.iter().chain(before).take(LOCKS_PER_SEARCH);
        let found =
            slice.chain(oldest.and_then(|id| self.locks.find_full(id))).filter_map(arrival).min();
        let cursor = (before.len() + LOCKS_PER_SEARCH) % all.len().max(1);
        self.search = Search { cursor, oldest: found.map(|it| it.1) };
        self.clock.now() - found.map_or(Time::NEVER, |it| it.0)
    }
}

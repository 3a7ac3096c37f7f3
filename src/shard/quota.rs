//! How much a shard takes on.

use super::Shard;
use super::members::Slot;
use super::visit::Visit;
use crate::model::limits::{
    LOCKS_DEFAULT, LOCKS_PER_SESSION_MAX, SESSIONS_MAX, WAITING_DEFAULT, WAITING_PER_SESSION_MAX,
};

/// The counts beyond which a new request is refused. What a session restates after a restart it
/// already holds, so that is never refused.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub locks: usize,
    /// Holds and requests of one session.
    pub locks_per_session: usize,
    pub waiting: usize,
    pub waiting_per_session: usize,
    /// The memory of locks, holds and requests.
    pub bytes: usize,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            locks: LOCKS_DEFAULT,
            locks_per_session: LOCKS_PER_SESSION_MAX,
            waiting: WAITING_DEFAULT,
            waiting_per_session: WAITING_PER_SESSION_MAX,
            bytes: usize::MAX,
        }
    }
}

impl Quota {
    /// One shard's equal part.
    pub fn divided_by(self, shards: usize) -> Self {
        Self {
            locks: self.locks.div_ceil(shards),
            locks_per_session: self.locks_per_session.div_ceil(shards),
            waiting: self.waiting.div_ceil(shards),
            waiting_per_session: self.waiting_per_session.div_ceil(shards),
            bytes: self.bytes / shards,
        }
    }
}

impl Shard {
    #[inline]
    pub(super) fn has_room_for_a_lock(&self) -> bool {
        self.locks.len() < self.config.quota.locks
    }

    #[inline]
    pub(super) fn has_room_for_a_hold(&self, slot: Slot) -> bool {
        self.members[slot].counts.entries < self.config.quota.locks_per_session
    }
}

/// The lock that is being visited is counted out meanwhile, so its own share is added here.
impl Visit<'_> {
    pub fn has_room_for(&self, slot: Slot) -> bool {
        // Without a bound on these, every session could share every lock.
        let sharing = self.shard.members.sharing + self.lock.holds.len();
        let sharing_max = self.shard.config.quota.locks + SESSIONS_MAX;
        self.shard.has_room_for_a_hold(slot)
            && self.fits_the_table()
            && (self.lock.holds.is_empty() || sharing <= sharing_max)
    }

    pub fn fits_the_table(&self) -> bool {
        !self.is_new() || self.shard.has_room_for_a_lock()
    }

    /// Blind claims may overfill the table, but no honest backup has this many.
    pub fn is_far_beyond_the_table(&self) -> bool {
        self.is_new() && self.shard.locks.len() >= 2 * self.shard.config.quota.locks + SESSIONS_MAX
    }

    fn is_new(&self) -> bool {
        self.lock.holds.is_empty() && self.lock.is_plain()
    }

    pub fn has_room_to_wait(&self, slot: Slot) -> bool {
        let (members, quota) = (&self.shard.members, &self.shard.config.quota);
        members.waiting + self.lock.waiters.len() + self.lock.claims.len() < quota.waiting
            && members[slot].counts.waiting < quota.waiting_per_session
    }
}

//! How much a shard takes on.

use super::Shard;
use super::members::{Owner, Slot};
use super::visit::Visit;
use crate::model::SpaceSettings;
use crate::model::limits::{RANGES_PER_LOCK_MAX, SESSIONS_MAX, WAITING_DIVISOR};

/// About what a request or claim takes that is the only one to wait on its lock.
const WAITER_BYTES: usize = 300;

/// The counts beyond which a new request is refused. What a session restates after a restart it
/// already holds, so that is never refused.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub locks: usize,
    /// Holds and requests of one session.
    pub locks_per_session: usize,
    /// Holds and marks on the ranges of one lock.
    pub ranges_per_lock: usize,
    pub waiting: usize,
    pub waiting_per_session: usize,
    /// The memory of locks, holds and requests.
    pub bytes: usize,
}

impl Default for Quota {
    fn default() -> Self {
        Self { bytes: usize::MAX, ..Self::of(SpaceSettings::default()) }
    }
}

impl Quota {
    pub fn of(settings: SpaceSettings) -> Self {
        Self {
            locks: settings.max_locks,
            locks_per_session: settings.max_locks_per_session,
            ranges_per_lock: RANGES_PER_LOCK_MAX,
            waiting: settings.max_waiting,
            waiting_per_session: settings.max_waiting_per_session,
            bytes: settings.max_memory,
        }
    }

    /// One shard's equal part.
    pub fn divided_by(self, shards: usize) -> Self {
        Self {
            locks: self.locks.div_ceil(shards),
            locks_per_session: self.locks_per_session.div_ceil(shards),
            ranges_per_lock: self.ranges_per_lock,
            waiting: self.waiting.div_ceil(shards),
            waiting_per_session: self.waiting_per_session.div_ceil(shards),
            bytes: self.bytes / shards,
        }
    }
}

impl Shard {
    #[inline]
    pub(super) fn has_memory(&self) -> bool {
        self.locks.bytes_promised() < self.config.quota.bytes
    }

    /// Without a bound on these, every session could share every lock.
    #[inline]
    fn sharing_max(&self) -> usize {
        self.config.quota.locks + SESSIONS_MAX
    }

    /// In the grace, the memory is for the holds that are yet to be restated.
    pub(super) fn has_memory_to_wait(&self) -> bool {
        let Shard { members, config, barriers, .. } = self;
        let waiting_bytes = members.waiting * WAITER_BYTES;
        self.has_memory()
            && (!barriers.is_grace() || waiting_bytes < config.quota.bytes / WAITING_DIVISOR)
    }

    /// A claim takes several times the memory of its lock while it waits, and none once granted.
    pub(super) fn has_memory_for_a_waiting_claim(&self) -> bool {
        let Shard { members, locks, config, barriers, .. } = self;
        let claim_bytes = members.claiming * WAITER_BYTES;
        claim_bytes < config.quota.bytes / WAITING_DIVISOR
            || !barriers.is_grace() && locks.bytes_promised() + claim_bytes < config.quota.bytes
    }

    /// Blind claims may overfill the table, but no honest backup has this many.
    pub(super) fn is_far_beyond_the_table(&self) -> bool {
        self.locks.len() >= 2 * self.config.quota.locks + SESSIONS_MAX
    }

    pub(super) fn has_room_to_wait(&self, slot: Slot) -> bool {
        let (members, quota) = (&self.members, &self.config.quota);
        members.waiting < quota.waiting && members[slot].counts.waiting < quota.waiting_per_session
    }

    /// Whether `count` more holds are surely within every limit. If not, each visit decides.
    #[inline]
    pub(super) fn has_room_for_plain(&self, owner: Owner, count: usize) -> bool {
        let (quota, members) = (&self.config.quota, &self.members);
        self.has_memory()
            && self.locks.len() + count <= quota.locks
            && members.sharing + count <= self.sharing_max()
            && members[owner.slot].counts.entries + count <= quota.locks_per_session
    }
}

impl Visit<'_> {
    pub fn has_room_for(&self, slot: Slot) -> bool {
        let Shard { members, config, .. } = &*self.shard;
        members[slot].counts.entries < config.quota.locks_per_session
            && self.fits_the_table()
            && (self.lock().holds.is_empty() || members.sharing < self.shard.sharing_max())
    }

    /// The first hold on a marked lock takes none, so a full shard can still be repaired.
    pub fn has_memory_for_a_hold(&self) -> bool {
        self.shard.has_memory() || !self.is_new() && !self.lock().is_in_use()
    }

    pub fn fits_the_table(&self) -> bool {
        !self.is_new() || self.shard.locks.len() < self.shard.config.quota.locks
    }

    pub fn is_new(&self) -> bool {
        let lock = self.lock();
        lock.holds.is_empty() && !lock.is_contended() && lock.failed_holds.is_empty()
    }

    /// A lock's first value takes memory, and a downgrade cannot be refused (G7).
    pub fn has_room_for_a_value(&self) -> bool {
        self.lock().value.is_some() || self.lock().is_contended() || self.shard.has_memory()
    }
}

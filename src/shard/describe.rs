//! Puts what a shard has into changes, for a standby or for the next start (R6, R7).
//!
//! Recalls and waiting claims are left out: the queues and the restatements bring them back.

use super::Shard;
use super::lock::{FailedHold, Hold, Lock, Waiter};
use super::locks::Entry;
use super::members::Slot;
use crate::model::LockId;
use crate::replica::saved::Piece;
use crate::wire::Message;
use crate::wire::change::{Caveats, Change, Holding, Remains, Waiting};

/// Entries in one piece of a saved table.
const PIECE_ENTRIES: usize = 8192;

/// What a walk down the table has yet to describe.
#[derive(Clone, Copy)]
pub struct Undescribed {
    /// The entries below this position.
    end: usize,
    /// A lock with ranges, from this byte on.
    within: Option<(LockId, u64)>,
}

impl Undescribed {
    pub const ALL: Self = Self { end: usize::MAX, within: None };
}

impl Shard {
    /// Whether it has a table to pass on. Until then it knows too little of the epoch before.
    pub(super) fn is_certain(&self) -> bool {
        !self.barriers.is_grace() && self.members.in_doubt == 0
    }

    /// All that it has, in pieces; or nothing, if that is not all there is.
    pub fn save(&self, mut keep: impl FnMut(Piece)) {
        if !self.is_certain() {
            return;
        }
        let (mut frames, mut rest) = (Vec::new(), Some(Undescribed::ALL));
        self.describe_members(&mut frames);
        while let Some(undescribed) = rest {
            rest = self.describe_locks(undescribed, PIECE_ENTRIES, &mut frames);
            let frames = std::mem::take(&mut frames);
            keep(Piece { shard: self.config.index, frames, is_last: rest.is_none() });
        }
    }

    pub(super) fn describe_members(&self, output: &mut Vec<u8>) {
        self.members.iter().for_each(|(slot, _)| self.member_change(slot).encode(output));
    }

    /// Call it when a member is new, or one of its caveats may have changed.
    pub(super) fn stream_member(&mut self, slot: Slot) {
        self.stream_change(self.member_change(slot));
    }

    fn member_change(&self, slot: Slot) -> Change<'static> {
        let (member, mut caveats) = (&self.members[slot], Caveats::empty());
        caveats.set(Caveats::BLIND, !member.known);
        // The heir's end may be in the record before the news of it is here.
        caveats.set(Caveats::REPRIEVE, member.recovery.reprieve || member.has_frozen_heir);
        caveats.set(Caveats::LOST, member.recovery.lost);
        Change::Member(slot.into(), member.session, caveats)
    }

    /// Goes down the table, which meets every lock that stays meanwhile. It stops after `count`
    /// entries, or about as many changes, and returns what is left.
    pub(super) fn describe_locks(
        &self,
        Undescribed { end, within }: Undescribed,
        count: usize,
        output: &mut Vec<u8>,
    ) -> Option<Undescribed> {
        let mut position = end.min(self.locks.table.len());
        let (last, enough) = (position.saturating_sub(count), output.len() + 64 * count);
        let describe_ranges = |(id, start), output: &mut Vec<u8>| {
            let (_, index) = self.locks.find_ranges(id)?;
            Some((id, self.locks.ranges[index].describe(start, enough, output)?))
        };
        let mut within = within.and_then(|rest| describe_ranges(rest, output));
        while position > last && output.len() < enough {
            position -= 1;
            match self.locks.table[position] {
                Entry::Vacant(_) => {}
                Entry::Sole(hold, None) => {
                    Change::Hold(self.locks.table.id_at(position), hold.into()).encode(output);
                }
                Entry::Ranges(_) => {
                    within = describe_ranges((self.locks.table.id_at(position), 0), output);
                }
                _ => self.locks.read(position, |lock| self.describe_lock(lock, output)),
            }
        }
        (position > 0 || within.is_some()).then_some(Undescribed { end: position, within })
    }

    fn describe_lock(&self, lock: &Lock, output: &mut Vec<u8>) {
        let (id, pools) = (lock.id, &self.locks.pools);
        let holds = lock.holds.iter(&pools.holds).map(|hold| Change::Hold(id, hold.into()));
        let remnants = lock.failed_holds.iter().map(|&failed| Change::Remnant(id, failed.into()));
        let afresh = (!lock.waiters.is_empty()).then_some(Change::NoWaiters(id));
        let waiters = lock.waiters.iter_from(&pools.waiters, lock.waiters.first());
        let waiters = waiters.map(|waiter| Change::Waiter(id, waiter.into(), None));
        let value = lock.value.as_ref().map(|value| Change::Value(id, Some(value)));
        let changes = holds.chain(remnants).chain(afresh).chain(waiters).chain(value);
        changes.for_each(|change| change.encode(output));
    }
}

impl From<Hold> for Holding {
    #[inline]
    fn from(Hold { token, owner, mode, .. }: Hold) -> Self {
        Self { token, member: owner.slot.into(), mode }
    }
}

impl From<Waiter> for Waiting {
    fn from(Waiter { owner, mode, want_value, .. }: Waiter) -> Self {
        Self { member: owner.slot.into(), mode, want_value }
    }
}

impl From<FailedHold> for Remains {
    fn from(FailedHold { from, marked, orphan, heir, reprieved, .. }: FailedHold) -> Self {
        let orphan = orphan.map(|orphan| (orphan.mode, orphan.claimed));
        Self { from: from.into(), marked, orphan, heir: heir.map(Holding::from), reprieved }
    }
}

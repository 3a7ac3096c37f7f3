//! Who waits for whom, so that cycles can be found across the shards (X8). No rule reads it.

use std::collections::BTreeMap;

use super::Shard;
use super::lock::{Hold, Lock, Waiter};
use super::members::Slot;
use super::ranges::{RangeLock, RangeWaiter};
use crate::model::limits::{
    BLOCKERS_REPORTED_MAX, CYCLE_AGE_MIN, WAITS_PER_LOCK_MAX, WAITS_REPORTED_MAX,
};
use crate::model::{ByteRange, LockId, Mode};
use crate::wire::operator::{Text, WaitRow};

/// Locks and holds that one answer looks at.
const STEPS_MAX: usize = 1 << 18;
/// Pieces that are looked at for one request, from the first that is in its way.
const PIECES_PER_REQUEST: usize = 4096;

pub struct Waits {
    pub rows: Vec<WaitRow>,
    /// A limit has left some out.
    pub is_partial: bool,
}

struct Survey<'a> {
    shard: &'a Shard,
    waits: Waits,
    steps: usize,
    /// How many rows there may be once the present lock has had its share.
    rows_max: usize,
}

impl Shard {
    /// A request waits for those whose holds block it. If there are none, it waits for the requests
    /// ahead of it. On a lock that is held back it waits for no session.
    pub fn waits(&self) -> Waits {
        let waits = Waits { rows: Vec::new(), is_partial: false };
        let mut survey = Survey { shard: self, waits, steps: 0, rows_max: 0 };
        if self.members.waiting > 0 && !self.barriers.hold_back_all() {
            self.locks.ranges.contended().for_each(|lock| _ = survey.add_ranges(lock));
            let contended = self.locks.in_full_form().iter().filter(|it| it.is_contended());
            contended.for_each(|lock| _ = survey.add_whole(lock));
        }
        survey.waits
    }
}

impl Survey<'_> {
    fn add_whole(&mut self, lock: &Lock) -> Option<()> {
        let Shard { locks, members, .. } = self.shard;
        self.start_lock()?;
        if lock.failed_holds.iter().any(|failed| members.protects(failed)) {
            return Some(());
        }
        let mut ahead = None;
        for waiter in lock.waiters.iter_from(&locks.pools.waiters, lock.waiters.first()) {
            let holds = lock.inherited().copied().chain(lock.holds.iter(&locks.pools.holds));
            let ahead = ahead.replace(waiter.owner.slot);
            self.add(lock.id, ByteRange::WHOLE, waiter, holds, ahead.into_iter())?;
        }
        Some(())
    }

    fn add_ranges(&mut self, lock: &RangeLock) -> Option<()> {
        let members = &self.shard.members;
        self.start_lock()?;
        for (index, &RangeWaiter { waiter, range, blocked_at, .. }) in
            lock.waiters.iter().enumerate()
        {
            let halves = [range.starting_at(blocked_at), ByteRange::new(range.start, blocked_at)];
            let pieces = halves.into_iter().flat_map(|half| lock.pieces.within(half));
            let pieces = pieces.take(PIECES_PER_REQUEST).filter(|it| !it.1.is_held_back(members));
            let holds = pieces.flat_map(|(_, piece)| piece.all_holds()).map(|(hold, _)| hold);
            let ahead = lock.waiters.range(..index).rev().filter(|it| it.is_ahead_on(range));
            self.add(lock.id, range, waiter, holds, ahead.map(|it| it.waiter.owner.slot))?;
        }
        Some(())
    }

    /// Fails once the lock has had its share of the answer.
    fn add(
        &mut self,
        lock: LockId,
        range: ByteRange,
        Waiter { owner, mode, since, .. }: Waiter,
        holds: impl Iterator<Item = Hold>,
        ahead: impl Iterator<Item = Slot>,
    ) -> Option<()> {
        let Shard { members, clock, names, .. } = self.shard;
        self.take_step()?;
        let waited = clock.now() - since;
        if waited < CYCLE_AGE_MIN {
            return Some(());
        }
        let mut blockers = BTreeMap::<Slot, Option<Mode>>::new();
        for hold in holds {
            self.take_step()?;
            if !hold.mode.fits(mode) && hold.owner.slot != owner.slot {
                blockers.insert(hold.owner.slot, Some(hold.mode));
            }
        }
        if blockers.is_empty() {
            blockers.extend(ahead.take(BLOCKERS_REPORTED_MAX + 1).map(|slot| (slot, None)));
        }
        let room = BLOCKERS_REPORTED_MAX.min(self.rows_max - self.waits.rows.len());
        self.waits.is_partial |= blockers.len() > room;
        let rows = blockers.into_iter().take(room).map(|(blocker, held)| WaitRow {
            node: members[owner.slot].node,
            session: Text(members[owner.slot].session),
            lock: Text(lock),
            name: names.get(lock).map(Into::into),
            mode: Text(mode),
            range: Text::unless_whole(range),
            waited_ms: waited.as_millis() as u64,
            blocker_node: members[blocker].node,
            blocker_session: Text(members[blocker].session),
            blocker_holds: held.map(Text),
        });
        self.waits.rows.extend(rows);
        Some(())
    }

    fn start_lock(&mut self) -> Option<()> {
        self.rows_max = WAITS_REPORTED_MAX.min(self.waits.rows.len() + WAITS_PER_LOCK_MAX);
        self.take_step()
    }

    fn take_step(&mut self) -> Option<()> {
        self.steps += 1;
        let has_room = self.steps < STEPS_MAX && self.waits.rows.len() < self.rows_max;
        self.waits.is_partial |= !has_room;
        has_room.then_some(())
    }
}

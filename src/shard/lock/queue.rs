//! A lock's waiting requests (G2): in order, found by member, and counted by mode.

use super::pool::{Moved, Pool};
use super::slot_map::{Keyed, SlotMap};
use super::{Hold, Waiter};
use crate::model::{Mode, ModeSet};
use crate::shard::members::Slot;
use crate::table::Hash;

/// A request in its place.
#[derive(Clone, Copy)]
pub struct Queued {
    waiter: Waiter,
    ahead: Option<Slot>,
    behind: Option<Slot>,
}

impl Keyed for Queued {
    #[inline]
    fn slot(&self) -> Slot {
        self.waiter.owner.slot
    }
}

/// The requests for one mode.
#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    count: u16,
    /// Their slots' numbers, combined by exclusive or. That is the slot, if there is only one.
    slots: u16,
}

#[derive(Debug, Default)]
pub struct Queue {
    map: Option<SlotMap>,
    first: Option<Slot>,
    last: Option<Slot>,
    wanted: ModeSet,
    demands: [Demand; Mode::ALL.len()],
    upgrades: u16,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> usize {
        self.map.map_or(0, SlotMap::len)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// The modes that somebody waits for.
    #[inline]
    pub fn wanted(&self) -> ModeSet {
        self.wanted
    }

    /// Who waits for `mode`, if it is only one.
    #[inline]
    pub fn sole_asker(&self, mode: Mode) -> Option<Slot> {
        let Demand { count, slots } = self.demands[mode as usize];
        Slot::numbered(slots).filter(|_| count == 1)
    }

    /// The modes for which requests wait on account of a hold. Nobody blocks themselves.
    #[inline]
    pub fn blocked_by(&self, hold: &Hold) -> ModeSet {
        let blocked = self.wanted.blocked_by(hold.mode).iter();
        blocked.filter(|&mode| self.sole_asker(mode) != Some(hold.owner.slot)).collect()
    }

    /// How many of the requests are marked as upgrades.
    pub fn upgrades(&self) -> usize {
        self.upgrades.into()
    }

    #[inline]
    pub fn first(&self) -> Option<Slot> {
        self.first
    }

    #[inline]
    pub fn get(&self, pool: &Pool<Queued>, slot: Slot) -> Option<Waiter> {
        Some(self.map?.get(pool, slot)?.waiter)
    }

    /// In order, from this member's request on.
    #[inline]
    pub fn iter_from(
        &self,
        pool: &Pool<Queued>,
        mut next: Option<Slot>,
    ) -> impl Iterator<Item = Waiter> {
        std::iter::from_fn(move || {
            let queued = self.map?.get(pool, next?)?;
            next = queued.behind;
            Some(queued.waiter)
        })
    }

    /// Adds a request in front of that of `behind`, or at the back.
    pub fn insert(
        &mut self,
        pool: &mut Pool<Queued>,
        waiter: Waiter,
        behind: Option<Slot>,
        lock: impl FnOnce() -> Hash,
    ) {
        let slot = waiter.owner.slot;
        let ahead = self.link_ahead_of(pool, behind).replace(slot);
        *self.link_behind(pool, ahead) = Some(slot);
        let map = self.map.get_or_insert_with(|| SlotMap::new(pool, lock()));
        let is_new = map.insert(pool, Queued { waiter, ahead, behind });
        assert!(is_new, "not so: a session has one request (G3)");
        let demand = &mut self.demands[waiter.mode as usize];
        *demand = Demand { count: demand.count + 1, slots: demand.slots ^ slot.number() };
        self.wanted.insert(waiter.mode);
        self.upgrades += u16::from(waiter.is_upgrade);
    }

    /// Takes out a member's request, and says whose was behind it.
    pub fn remove(
        &mut self,
        pool: &mut Pool<Queued>,
        slot: Slot,
    ) -> Option<(Waiter, Option<Slot>)> {
        let Queued { waiter, ahead, behind } =
            self.map.as_mut()?.remove_if(pool, slot, |_| true)?;
        *self.link_ahead_of(pool, behind) = ahead;
        *self.link_behind(pool, ahead) = behind;
        if let Some(map) = self.map.take_if(|map| map.len() == 0) {
            map.free(pool);
        }
        let demand = &mut self.demands[waiter.mode as usize];
        *demand = Demand { count: demand.count - 1, slots: demand.slots ^ slot.number() };
        if demand.count == 0 {
            self.wanted.remove(waiter.mode);
        }
        self.upgrades -= u16::from(waiter.is_upgrade);
        Some((waiter, behind))
    }

    pub fn follow(&mut self, moved: &Moved) -> bool {
        self.map.as_mut().is_some_and(|map| map.follow(moved))
    }

    /// The link to what stands ahead of a request, or of the queue's end.
    #[inline]
    fn link_ahead_of<'a>(
        &'a mut self,
        pool: &'a mut Pool<Queued>,
        slot: Option<Slot>,
    ) -> &'a mut Option<Slot> {
        let map = self.map;
        slot.map_or(&mut self.last, |slot| &mut linked(map, pool, slot).ahead)
    }

    /// The link to what stands behind a request, or behind the queue's start.
    #[inline]
    fn link_behind<'a>(
        &'a mut self,
        pool: &'a mut Pool<Queued>,
        slot: Option<Slot>,
    ) -> &'a mut Option<Slot> {
        let map = self.map;
        slot.map_or(&mut self.first, |slot| &mut linked(map, pool, slot).behind)
    }
}

#[inline]
fn linked(map: Option<SlotMap>, pool: &mut Pool<Queued>, slot: Slot) -> &mut Queued {
    map.and_then(|map| map.get_mut(pool, slot)).expect("a link leads to a request")
}

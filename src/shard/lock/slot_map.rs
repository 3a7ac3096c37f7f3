//! Finds a member's hold or request among a lock's, however many there are: an open-addressed hash
//! table in one run of a pool.

use super::pool::{Moved, ORDER_MAX, Pool, Run};
use crate::shard::members::Slot;
use crate::table::Hash;

/// Up to this many cells may all be used, since looking at each of them costs little.
const FULL_CELLS_MAX: usize = 8;

pub trait Keyed: Copy {
    fn slot(&self) -> Slot;
}

#[derive(Clone, Copy, Debug)]
pub struct SlotMap {
    run: Run,
    len: u16,
}

impl SlotMap {
    pub fn new<T: Keyed>(pool: &mut Pool<T>, lock: Hash) -> Self {
        Self { run: pool.allocate(1, lock), len: 0 }
    }

    pub fn free<T: Keyed>(self, pool: &mut Pool<T>) {
        pool.free(self.run);
    }

    /// Says whether it is this map's run that has moved.
    pub fn follow(&mut self, moved: &Moved) -> bool {
        let is_ours = self.run == moved.from;
        if is_ours {
            self.run = moved.to;
        }
        is_ours
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len.into()
    }

    #[inline]
    pub fn prefetch<T: Keyed>(self, pool: &Pool<T>, slot: Slot) {
        let home = self.home(slot);
        pool.prefetch(self.run, home);
        pool.prefetch(self.run, (home + 2) & (self.run.cells() - 1));
    }

    #[inline]
    pub fn get<T: Keyed>(self, pool: &Pool<T>, slot: Slot) -> Option<&T> {
        let cells = pool.cells(self.run);
        cells[self.cell_for(cells, slot)?].as_ref()
    }

    #[inline]
    pub fn get_mut<T: Keyed>(self, pool: &mut Pool<T>, slot: Slot) -> Option<&mut T> {
        let cells = pool.cells_mut(self.run);
        cells[self.cell_for(cells, slot)?].as_mut()
    }

    pub fn iter<T: Keyed>(self, pool: &Pool<T>) -> impl Iterator<Item = &T> {
        pool.cells(self.run).iter().flatten()
    }

    pub fn iter_mut<T: Keyed>(self, pool: &mut Pool<T>) -> impl Iterator<Item = &mut T> {
        pool.cells_mut(self.run).iter_mut().flatten()
    }

    /// Adds an item, unless its member has one here, and says whether it did.
    #[inline(always)]
    #[must_use]
    pub fn insert<T: Keyed>(&mut self, pool: &mut Pool<T>, item: T) -> bool {
        let room = match self.run.cells() {
            cells if cells <= FULL_CELLS_MAX => cells,
            cells => cells / 4 * 3,
        };
        if self.len() == room && self.run.order < ORDER_MAX {
            self.resize(pool, self.run.order + 1);
        }
        self.place(pool, item)
    }

    /// Takes out a member's item, if it is the one meant.
    #[inline]
    pub fn remove_if<T: Keyed>(
        &mut self,
        pool: &mut Pool<T>,
        slot: Slot,
        is_meant: impl FnOnce(&T) -> bool,
    ) -> Option<T> {
        let cells = pool.cells_mut(self.run);
        let mut gap = self.cell_for(cells, slot)?;
        let item = cells[gap].take_if(|item| is_meant(item))?;
        // Close the gap, so that a search may stop at the first empty cell.
        let mask = cells.len() - 1;
        let mut next = (gap + 1) & mask;
        while let Some(later) = &cells[next] {
            if next.wrapping_sub(self.home(later.slot())) & mask >= next.wrapping_sub(gap) & mask {
                cells[gap] = cells[next].take();
                gap = next;
            }
            next = (next + 1) & mask;
        }
        self.len -= 1;
        if self.len() <= self.run.cells() / 4 && self.run.order > 2 {
            self.resize(pool, self.run.order - 1);
        }
        Some(item)
    }

    /// Slots are mostly consecutive numbers, which the golden ratio spreads evenly.
    #[inline]
    fn home(self, slot: Slot) -> usize {
        (usize::from(slot.number().wrapping_mul(40_503)) << self.run.order) >> u16::BITS
    }

    /// The cell that has the member's item, or else the empty one where it belongs.
    #[inline]
    fn cell_for<T: Keyed>(self, cells: &[Option<T>], slot: Slot) -> Option<usize> {
        let home = self.home(slot);
        let mut path = (home..home + cells.len()).map(|cell| cell & (cells.len() - 1));
        path.find(|&cell| cells[cell].as_ref().is_none_or(|item| item.slot() == slot))
    }

    #[inline(always)]
    fn place<T: Keyed>(&mut self, pool: &mut Pool<T>, item: T) -> bool {
        let cells = pool.cells_mut(self.run);
        let cell = &mut cells[self.cell_for(cells, item.slot()).expect("there is room")];
        let is_new = cell.is_none();
        if is_new {
            *cell = Some(item);
            self.len += 1;
        }
        is_new
    }

    #[inline(never)]
    fn resize<T: Keyed>(&mut self, pool: &mut Pool<T>, order: u8) {
        let old = self.run;
        *self = Self { run: pool.allocate(order, pool.lock_of(old)), len: 0 };
        for cell in 0..old.cells() {
            if let Some(item) = pool.cells(old)[cell] {
                self.place(pool, item);
            }
        }
        pool.free(old);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::table::Table;

    impl Keyed for (Slot, u32) {
        fn slot(&self) -> Slot {
            self.0
        }
    }

    #[test]
    fn maps_that_share_a_pool_agree_with_ordinary_ones_and_give_their_memory_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pool, lock) = (Pool::default(), Table::<()>::new(0).hash(0.into()));
        let mut maps = [(); 8].map(|()| (SlotMap::new(&mut pool, lock), BTreeMap::new()));
        for (slots, inserts_in_ten) in [(3, 5), (9, 9), (700, 9), (700, 5), (700, 0)] {
            for step in 0..60_000 {
                let (map, model) = &mut maps[random.usize(..8)];
                let slot = Slot::numbered(random.u16(1..=slots)).unwrap();
                assert_eq!(
                    map.get(&pool, slot).map(|it: &(_, u32)| it.1),
                    model.get(&slot).copied()
                );
                if random.u8(..10) < inserts_in_ten {
                    let is_new = *model.entry(slot).or_insert(step) == step
                        && map.get(&pool, slot).is_none();
                    assert_eq!(map.insert(&mut pool, (slot, step)), is_new);
                } else {
                    let removed = map.remove_if(&mut pool, slot, |_| true);
                    assert_eq!(removed.map(|it| it.1), model.remove(&slot));
                }
                assert_eq!(map.len(), model.len());
                while let Some(moved) = pool.fill_hole() {
                    assert!(maps.iter_mut().any(|(map, _)| map.follow(&moved)));
                }
            }
        }
        assert!(pool.bytes() < 1000, "{} bytes are kept", pool.bytes());
    }
}

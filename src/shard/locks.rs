//! How locks are kept: in the table's entry while they are simple, beside it otherwise.

use super::blocks::{Block, Blocks, Census};
use super::lock::{FailedHold, Hold, Holders, Holds, Lock, Pools, Sharers, Waiter};
use super::members::Slot;
use super::ranges::RangeLocks;
use super::remnants::{RemnantId, Remnants};
use crate::model::LockId;
use crate::table::{MappedVec, Table};
use crate::wire::{Batch, Frame};

/// More than this is seldom in the processor's cache.
const CACHED_BYTES: usize = 256 << 10;
/// Locks that come and go within this number move no others.
const VACANT_MAX: usize = if cfg!(debug_assertions) { 2 } else { 4096 };

#[derive(Clone, Copy)]
pub enum Entry {
    /// One hold, and perhaps what one failure has left, of which it may be the heir's.
    Sole(Hold, Option<RemnantId>),
    /// Holds in one mode and nothing else.
    Shared(Sharers),
    /// What one failure has left, and nothing else.
    Failed(RemnantId),
    /// Anything else, by its index among the locks in their full form.
    Full(u32),
    /// A lock with ranges, by its index among those.
    Ranges(u32),
    /// No lock, by its index among the vacant positions.
    Vacant(u32),
}

const _: () = assert!(Table::<Entry>::ENTRY_BYTES == 48);

struct TooComplex;

impl Entry {
    /// The entry that says all of a lock, if there is one.
    #[inline]
    fn pack(lock: &Lock, remnants: &mut Remnants) -> Result<Option<Self>, TooComplex> {
        if lock.is_contended() || lock.value.is_some() || !lock.announced.to_some.is_empty() {
            return Err(TooComplex);
        }
        let mut id_of = |failed| remnants.id_of(failed).ok_or(TooComplex);
        Ok(Some(match (lock.holds.in_one_mode().ok_or(TooComplex)?, &lock.failed_holds[..]) {
            (Holders::Nobody, []) => return Ok(None),
            (Holders::One(hold), []) => Self::Sole(hold, None),
            (Holders::Many(sharers), []) => Self::Shared(sharers),
            (Holders::Nobody, [failed @ FailedHold { heir: None, .. }]) => {
                Self::Failed(id_of(failed)?)
            }
            (Holders::Nobody, [failed @ FailedHold { heir: Some(hold), .. }]) => {
                Self::Sole(*hold, Some(id_of(failed)?))
            }
            (Holders::One(hold), [failed @ FailedHold { heir: None, .. }]) => {
                Self::Sole(hold, Some(id_of(failed)?))
            }
            _ => return Err(TooComplex),
        }))
    }

    #[inline]
    fn unpack(self, lock: &mut Lock, remnants: &Remnants) {
        match self {
            Self::Sole(hold, remnant) => {
                let remnant = remnant.map(|id| remnants[id]);
                if !remnant.is_some_and(|it| it.has_heir) {
                    lock.holds = Holds::of(hold.mode, Holders::One(hold));
                }
                remnant.inspect(|it| lock.failed_holds = vec![it.failed_hold(Some(hold))]);
            }
            Self::Shared(sharers) => lock.holds = Holds::of(sharers.mode, Holders::Many(sharers)),
            Self::Failed(id) => lock.failed_holds = vec![remnants[id].failed_hold(None)],
            Self::Full(_) | Self::Ranges(_) | Self::Vacant(_) => {
                unreachable!("that is never packed")
            }
        }
    }
}

pub struct Locks {
    pub table: Table<Entry>,
    pub pools: Pools,
    pub remnants: Remnants,
    pub ranges: RangeLocks,
    full: MappedVec<Lock>,
    /// Positions for the next new locks.
    vacant: Vec<u32>,
    /// The locks on which something waits.
    contended: Census,
}

/// Where a lock that has been taken out goes back to.
#[derive(Clone, Copy)]
pub struct Place {
    pub position: usize,
    is_new: bool,
    index: Option<usize>,
    was_contended: bool,
}

/// The table's last entry has filled a gap at `position`, in another block.
#[must_use]
pub struct Move {
    pub from: Block,
    pub position: usize,
}

impl Locks {
    pub fn new(seed: u64) -> Self {
        let (pools, remnants, ranges, full, contended) = Default::default();
        Self {
            table: Table::new(seed),
            pools,
            remnants,
            ranges,
            full,
            vacant: Vec::with_capacity(VACANT_MAX),
            contended,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len() - self.vacant.len()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len() * Table::<Entry>::ENTRY_BYTES
            + self.bytes_beside_the_table()
            + self.ranges.bytes()
    }

    /// That, and what shared locks would add if their holders downgraded to different modes.
    #[inline]
    pub fn bytes_promised(&self) -> usize {
        let holds = &self.pools.holds;
        self.bytes() + holds.runs() * size_of::<Lock>() + holds.bytes() / 2
    }

    #[inline]
    fn bytes_beside_the_table(&self) -> usize {
        size_of_val(&self.full[..]) + self.pools.holds.bytes() + self.pools.waiters.bytes()
    }

    pub fn contended_blocks(&self) -> &Blocks {
        self.contended.blocks()
    }

    pub fn is_contended(&self, position: usize) -> bool {
        match self.table[position] {
            Entry::Full(index) => self.full[index as usize].is_contended(),
            Entry::Ranges(index) => self.ranges[index].is_contended(),
            _ => false,
        }
    }

    /// The position of a lock with ranges, and its index among those.
    #[inline]
    pub fn find_ranges(&self, id: LockId) -> Option<(usize, u32)> {
        let position = (!self.ranges.is_empty()).then(|| self.table.find(id))??;
        let Entry::Ranges(index) = self.table[position] else { return None };
        Some((position, index))
    }

    /// Each whole lock that has a waiter is among these.
    pub fn in_full_form(&self) -> &[Lock] {
        &self.full
    }

    pub fn find_full(&self, id: LockId) -> Option<&Lock> {
        let Entry::Full(index) = self.table[self.table.find(id)?] else { return None };
        Some(&self.full[index as usize])
    }

    /// Starts loading what a member's requests will read, so that their cache misses overlap.
    #[inline]
    pub fn prefetch(&self, slot: Slot, frames: &[Frame]) {
        if self.bytes() <= CACHED_BYTES || frames.len() < 2 {
            return;
        }
        // First each frame's bucket, then the first entry there.
        let places = &mut [0; Batch::FRAMES_MAX][..frames.len()];
        for (place, frame) in places.iter_mut().zip(frames) {
            *place = self.table.prefetch_bucket(frame.lock());
        }
        places.iter_mut().for_each(|place| *place = self.table.prefetch_entry(*place));
        if self.bytes_beside_the_table() <= CACHED_BYTES {
            return;
        }
        for (&first, frame) in places.iter().zip(frames) {
            match self.table.find_from(first, frame.lock()).map(|position| &self.table[position]) {
                Some(Entry::Shared(sharers)) => sharers.prefetch(&self.pools.holds, slot),
                Some(&Entry::Full(index)) => self.full.prefetch(index as usize),
                _ => {}
            }
        }
    }

    /// Lets `read` see the lock at `position` in its full form.
    pub fn read<R>(&self, position: usize, read: impl FnOnce(&Lock) -> R) -> R {
        match self.table[position] {
            Entry::Full(index) => read(&self.full[index as usize]),
            entry => {
                let mut lock = Lock::new(self.table.id_at(position));
                entry.unpack(&mut lock, &self.remnants);
                read(&lock)
            }
        }
    }

    /// Fills an empty lock with all that there is of it. It must be put back before any other
    /// change.
    pub fn take(&mut self, lock: &mut Lock) -> Place {
        let (position, mut index) = (self.table.find(lock.id), None);
        match position.map(|position| self.table[position]) {
            Some(Entry::Full(at)) => {
                std::mem::swap(lock, &mut self.full[*index.insert(at as usize)])
            }
            Some(entry) => entry.unpack(lock, &self.remnants),
            None => {}
        }
        let free = self.vacant.last().map_or(self.table.len(), |&it| it as usize);
        Place {
            position: position.unwrap_or(free),
            is_new: position.is_none(),
            index,
            was_contended: lock.is_contended(),
        }
    }

    pub fn put_back(&mut self, lock: Lock, place: Place) -> Option<Move> {
        let (Place { position, is_new, index, was_contended }, id) = (place, lock.id);
        self.note_contention(position, was_contended, lock.is_contended());
        let entry = match (Entry::pack(&lock, &mut self.remnants), index) {
            (Ok(entry), index) => {
                index.into_iter().for_each(|index| self.remove_full(index));
                entry
            }
            (Err(TooComplex), Some(index)) => {
                self.full[index] = lock;
                Some(Entry::Full(index as u32))
            }
            (Err(TooComplex), None) => {
                self.full.push(lock);
                Some(Entry::Full(self.full.len() as u32 - 1))
            }
        };
        let mut moved = None;
        match (!is_new, entry) {
            (true, Some(entry)) => self.table[position] = entry,
            (true, None) => moved = self.remove(position),
            (false, Some(entry)) => _ = self.insert(id, entry),
            (false, None) => {}
        }
        self.fill_holes();
        moved
    }

    #[inline]
    pub fn note_contention(&mut self, position: usize, before: bool, after: bool) {
        match (before, after) {
            (false, true) => self.contended.add(Block::of(position)),
            (true, false) => self.contended.remove(Block::of(position)),
            _ => {}
        }
    }

    /// Takes a lock out for good, and gives its id this entry. It must be [emptied](Self::empty_out).
    pub fn replace(&mut self, lock: &mut Lock, entry: Entry) -> usize {
        let Place { position, is_new, index, .. } = self.take(lock);
        if is_new {
            return self.insert(lock.id, entry);
        }
        index.into_iter().for_each(|index| self.remove_full(index));
        self.table[position] = entry;
        position
    }

    /// Takes its ordinary holds and its queue out of the pools.
    pub fn empty_out(&mut self, lock: &mut Lock) -> (Vec<Hold>, Vec<Waiter>) {
        let holds = Vec::from_iter(lock.holds.iter(&self.pools.holds));
        holds.iter().for_each(|&hold| lock.holds.remove(&mut self.pools.holds, hold));
        let pool = &mut self.pools.waiters;
        let next = || Some(lock.waiters.remove(pool, lock.waiters.first()?)?.0);
        let waiters = std::iter::from_fn(next).collect();
        self.fill_holes();
        (holds, waiters)
    }

    /// Returns its position.
    #[inline(always)]
    pub fn insert(&mut self, id: LockId, entry: Entry) -> usize {
        let Some(position) = self.vacant.pop() else { return self.table.insert(id, entry) };
        self.table.reuse(position as usize, id, entry);
        position as usize
    }

    #[inline(always)]
    pub fn remove(&mut self, position: usize) -> Option<Move> {
        if self.vacant.len() == VACANT_MAX {
            return self.shrink(position);
        }
        self.table.vacate(position);
        self.table[position] = Entry::Vacant(self.vacant.len() as u32);
        self.vacant.push(position as u32);
        None
    }

    /// Removes an entry and makes the table shorter.
    #[inline(never)]
    fn shrink(&mut self, position: usize) -> Option<Move> {
        let last = self.table.len() - 1;
        if let Entry::Vacant(index) = self.table[last] {
            self.table.vacate(position);
            self.table[position] = Entry::Vacant(index);
            self.vacant[index as usize] = position as u32;
            self.table.pop();
            return None;
        }
        self.table.remove(position);
        let (from, to) = (Block::of(last), Block::of(position));
        if from == to {
            return None;
        }
        if self.is_contended(position) {
            self.contended.remove(from);
            self.contended.add(to);
        }
        Some(Move { from, position })
    }

    fn remove_full(&mut self, index: usize) {
        let last = self.full.pop().expect("it has that index");
        if index < self.full.len() {
            let position = self.table.find(last.id).expect("a full lock has an entry");
            self.table[position] = Entry::Full(index as u32);
            self.full[index] = last;
        }
    }

    /// Ends a change that may have freed runs of the pools.
    #[inline]
    pub fn fill_holes(&mut self) {
        if self.pools.holds.has_holes() || self.pools.waiters.has_holes() {
            self.move_runs();
        }
    }

    fn move_runs(&mut self) {
        while let Some(moved) = self.pools.holds.fill_hole() {
            let is_followed = self.table.search(moved.lock, |entry| match entry {
                Entry::Shared(sharers) => sharers.follow(&moved),
                Entry::Full(index) => self.full[*index as usize].holds.follow(&moved),
                _ => false,
            });
            assert!(is_followed, "each run of holds is some lock's");
        }
        while let Some(moved) = self.pools.waiters.fill_hole() {
            let is_followed = self.table.search(moved.lock, |entry| match entry {
                Entry::Full(index) => self.full[*index as usize].waiters.follow(&moved),
                _ => false,
            });
            assert!(is_followed, "each run of waiters is some lock's");
        }
    }
}

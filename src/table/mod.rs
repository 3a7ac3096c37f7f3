//! A map from lock ids that never pauses to grow, for shards and clients alike.
//!
//! A stock hash map rehashes everything at once, which at ten million locks outlasts a lease.
//! This one uses linear hashing: each insert or removal splits or merges a few buckets at most.
//! Entries lie in one dense array, so memory follows their number however they came and went.

mod mapped;
mod ranges;

use std::ops::{Index, IndexMut};

use crate::model::LockId;
pub use mapped::MappedVec;
pub use ranges::RangeMap;

const NONE: u32 = u32::MAX;
const BUCKETS_MIN: usize = 1024;
/// Most buckets are empty, so that looking up a new id seldom touches an entry.
const BUCKETS_PER_ENTRY_MIN: usize = 2;
const BUCKETS_PER_ENTRY_MAX: usize = 3;
/// A small table can afford more, which spares it the mispredicted branches of collisions.
const BUCKETS_PER_ENTRY_SPARSE: usize = 16;
const BUCKETS_SPARSE_MAX: usize = 1 << 14;
/// Load that comes and goes within this many buckets causes no splitting and merging.
const BUCKETS_SLACK: usize = 1 << 15;
/// Splits and merges go through the buckets in order, so they prefetch this many ahead.
const LOOKAHEAD: usize = 16;

#[derive(Clone, Copy)]
struct Entry<V> {
    id: LockId,
    /// The next entry in the same bucket.
    next: u32,
    value: V,
}

/// As much of an id as it takes to find its bucket.
#[derive(Clone, Copy, Debug)]
pub struct Hash(u32);

/// The map. An entry is reached through its position, which holds until the next removal.
///
/// A removal moves the last entry into the gap. So a walk from the last position down to zero
/// may be spread over any number of changes, and meets every entry that is there throughout.
pub struct Table<V: Copy> {
    entries: MappedVec<Entry<V>>,
    buckets: MappedVec<u32>,
    /// One less than the power of two at or above the number of buckets.
    mask: usize,
    seed: [u64; 2],
}

impl<V: Copy> Table<V> {
    /// The bytes that one entry takes, with its buckets.
    #[cfg(feature = "server")]
    pub const ENTRY_BYTES: usize = size_of::<Entry<V>>() + BUCKETS_PER_ENTRY_MIN * size_of::<u32>();

    /// An empty table. A secret `seed` keeps peers from choosing ids that collide.
    pub fn new(seed: u64) -> Self {
        let mut buckets = MappedVec::default();
        (0..BUCKETS_MIN).for_each(|_| buckets.push(NONE));
        let seed = [0x243f_6a88_85a3_08d3, 0x1319_8a2e_0370_7344].map(|pi| fold(seed ^ pi, pi));
        Self { entries: MappedVec::default(), buckets, mask: BUCKETS_MIN - 1, seed }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn find(&self, id: LockId) -> Option<usize> {
        self.find_from(self.buckets[self.bucket_of(id)] as usize, id)
    }

    /// Looks through a bucket, from this entry of it on.
    #[inline(always)]
    pub fn find_from(&self, mut position: usize, id: LockId) -> Option<usize> {
        // `NONE` is out of range, which ends the chain.
        while let Some(entry) = self.entries.get(position) {
            if entry.id == id {
                return Some(position);
            }
            position = entry.next as usize;
        }
        None
    }

    /// Offers `is_sought` the values of the ids that may have this hash, until it says yes.
    #[cfg(feature = "server")]
    pub fn search(&mut self, hash: Hash, mut is_sought: impl FnMut(&mut V) -> bool) -> bool {
        let mut position = self.buckets[self.bucket_for(hash)];
        while let Some(entry) = self.entries.get_mut(position as usize) {
            if is_sought(&mut entry.value) {
                return true;
            }
            position = entry.next;
        }
        false
    }

    #[inline]
    pub fn id_at(&self, position: usize) -> LockId {
        self.entries[position].id
    }

    /// Adds an id that is not in the table, and returns its position.
    #[inline(always)]
    pub fn insert(&mut self, id: LockId, value: V) -> usize {
        let position = self.len();
        assert!(position < NONE as usize, "callers limit the number of locks");
        let entry = self.link(position, id, value);
        self.entries.push(entry);
        let sparse = BUCKETS_SPARSE_MAX.min(self.len() * BUCKETS_PER_ENTRY_SPARSE);
        while self.buckets.len() < sparse.max(self.len() * BUCKETS_PER_ENTRY_MIN) {
            self.split();
        }
        position
    }

    /// Forgets an entry's id but keeps its place, which spares moving another there. Nothing may be
    /// removed while the last entry is vacant.
    #[inline(always)]
    pub fn vacate(&mut self, position: usize) {
        *self.link_to(position) = self.entries[position].next;
    }

    /// Adds an id that is not in the table, at a position that was vacated.
    #[cfg(feature = "server")]
    #[inline(always)]
    pub fn reuse(&mut self, position: usize, id: LockId, value: V) {
        self.entries[position] = self.link(position, id, value);
    }

    #[inline(always)]
    fn link(&mut self, position: usize, id: LockId, value: V) -> Entry<V> {
        let bucket = self.bucket_of(id);
        Entry { id, next: std::mem::replace(&mut self.buckets[bucket], position as u32), value }
    }

    #[inline(always)]
    pub fn remove(&mut self, position: usize) {
        self.vacate(position);
        let last = self.len() - 1;
        if position != last {
            *self.link_to(last) = position as u32;
            self.entries[position] = self.entries[last];
        }
        self.pop();
    }

    /// Drops the last entry, which must be vacant.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.entries.pop();
        if self.is_large() {
            // A later removal will move that entry, and rewrite its bucket.
            self.buckets.prefetch(self.bucket_of(self.id_at(self.len() - LOOKAHEAD)));
        }
        while self.buckets.len() > self.len() * BUCKETS_PER_ENTRY_MAX + BUCKETS_SLACK {
            self.merge();
        }
    }

    /// Starts loading the bucket that [`find`](Self::find) will read. With that done for a whole
    /// batch, and then [`prefetch_entry`](Self::prefetch_entry), its cache misses overlap.
    #[inline]
    pub fn prefetch_bucket(&self, id: LockId) -> usize {
        let bucket = self.bucket_of(id);
        self.buckets.prefetch(bucket);
        bucket
    }

    /// Starts loading a bucket's first entry, and returns where that is.
    #[inline]
    pub fn prefetch_entry(&self, bucket: usize) -> usize {
        let head = self.buckets[bucket];
        self.entries.prefetch(std::hint::select_unpredictable(head == NONE, 0, head as usize));
        head as usize
    }

    /// Whether it has outgrown the processor's cache.
    #[inline]
    fn is_large(&self) -> bool {
        self.buckets.len() > 2 * BUCKETS_SLACK
    }

    #[inline]
    pub fn hash(&self, id: LockId) -> Hash {
        let (high, low) = id.halves();
        Hash(fold(fold(low ^ self.seed[0], high ^ self.seed[1]), 0x9e37_79b9_7f4a_7c15) as u32)
    }

    #[inline]
    fn bucket_of(&self, id: LockId) -> usize {
        self.bucket_for(self.hash(id))
    }

    #[inline]
    fn bucket_for(&self, hash: Hash) -> usize {
        let bucket = hash.0 as usize & self.mask;
        // A bucket that does not exist yet is still part of the one it will split from.
        std::hint::select_unpredictable(
            bucket < self.buckets.len(),
            bucket,
            bucket & self.mask >> 1,
        )
    }

    /// The bucket head or `next` field that points at `position`.
    #[inline(always)]
    fn link_to(&mut self, position: usize) -> &mut u32 {
        let bucket = self.bucket_of(self.id_at(position));
        let mut current = self.buckets[bucket] as usize;
        if current == position {
            return &mut self.buckets[bucket];
        }
        while self.entries[current].next as usize != position {
            current = self.entries[current].next as usize;
        }
        &mut self.entries[current].next
    }

    #[inline(never)]
    fn split(&mut self) {
        let new = self.buckets.len();
        if new > self.mask {
            self.mask = self.mask << 1 | 1;
        }
        self.buckets.push(NONE);
        let old = new & self.mask >> 1;
        self.prefetch_entry(old + LOOKAHEAD);
        let chain = std::mem::replace(&mut self.buckets[old], NONE);
        self.refile(chain);
    }

    #[inline(never)]
    fn merge(&mut self) {
        let chain = self.buckets.pop().expect("the slack keeps some buckets");
        self.prefetch_entry(self.buckets.len() - LOOKAHEAD);
        self.mask = self.buckets.len().next_power_of_two() - 1;
        self.refile(chain);
    }

    /// Files each entry of a detached chain under the bucket where it now belongs.
    fn refile(&mut self, mut position: u32) {
        while let Some(&Entry { id, next, .. }) = self.entries.get(position as usize) {
            let bucket = self.bucket_of(id);
            self.entries[position as usize].next =
                std::mem::replace(&mut self.buckets[bucket], position);
            position = next;
        }
    }
}

impl<V: Copy> Index<usize> for Table<V> {
    type Output = V;

    #[inline]
    fn index(&self, position: usize) -> &V {
        &self.entries[position].value
    }
}

impl<V: Copy> IndexMut<usize> for Table<V> {
    #[inline]
    fn index_mut(&mut self, position: usize) -> &mut V {
        &mut self.entries[position].value
    }
}

#[inline]
fn fold(left: u64, right: u64) -> u64 {
    let product = u128::from(left) * u128::from(right);
    (product >> 64) as u64 ^ product as u64
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map_while_growing_and_shrinking() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = Table::new(7);
        let mut model = HashMap::new();
        for inserts_in_ten in [9, 1, 8, 0] {
            for step in 0..300_000_u64 {
                let id = LockId::from(random.u64(..250_000) << 20);
                let position = table.find(id);
                assert_eq!(position.map(|position| table[position]), model.get(&id).copied());
                match (position, random.u8(..10) < inserts_in_ten) {
                    (None, true) => {
                        table.insert(id, step);
                        model.insert(id, step);
                    }
                    (Some(position), false) => {
                        table.remove(position);
                        model.remove(&id);
                    }
                    _ => {}
                }
            }
            assert_eq!(table.len(), model.len());
        }
        while !table.is_empty() {
            assert_eq!(model.remove(&table.id_at(0)), Some(table[0]));
            table.remove(0);
        }
        assert!(table.buckets.len() <= BUCKETS_SLACK);
    }

    #[test]
    fn a_downward_walk_meets_every_entry_that_stays() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut table = Table::new(7);
        let mut unmet: HashSet<_> = (0..5000).map(LockId::from).collect();
        (0..5000).for_each(|number| _ = table.insert(LockId::from(number), ()));
        let mut cursor = table.len();
        while cursor > 0 {
            cursor -= 1;
            unmet.remove(&table.id_at(cursor));
            for _ in 0..random.u8(..3) {
                let victim = random.usize(..table.len());
                unmet.remove(&table.id_at(victim));
                table.remove(victim);
            }
            table.insert(LockId::pair(1, cursor as u64), ());
            cursor = cursor.min(table.len());
        }
        assert!(unmet.is_empty());
    }
}

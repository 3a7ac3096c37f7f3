//! A replica's ordinary holds. Most locks have one, which costs no more than it does in a shard.

use std::collections::BTreeMap;

use zerocopy::FromBytes;

use crate::model::LockId;
use crate::table::Table;
use crate::wire::change::{Holding, MemberNumber};
use crate::wire::{Batch, Frame};

/// A smaller table is in the processor's cache.
const PREFETCH_FROM: usize = 4096;

pub struct Holds {
    /// Any one of each lock's.
    first: Table<Holding>,
    further: BTreeMap<(LockId, MemberNumber), Holding>,
}

impl Holds {
    pub fn new(seed: u64) -> Self {
        Self { first: Table::new(seed), further: BTreeMap::new() }
    }

    #[inline]
    pub fn set(&mut self, lock: LockId, holding: Holding) {
        match self.first.find(lock) {
            Some(at) if { self.first[at].member } == { holding.member } => self.first[at] = holding,
            Some(_) => _ = self.further.insert((lock, holding.member), holding),
            None => {
                self.further.remove(&(lock, holding.member));
                self.first.insert(lock, holding);
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, lock: LockId, member: MemberNumber) {
        match self.first.find(lock) {
            Some(at) if { self.first[at].member } == member => self.first.remove(at),
            _ => _ = self.further.remove(&(lock, member)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (LockId, Holding)> {
        let first = (0..self.first.len()).map(|at| (self.first.id_at(at), self.first[at]));
        first.chain(self.further.iter().map(|(&(lock, _), &holding)| (lock, holding)))
    }

    pub fn bytes(&self) -> usize {
        self.first.len() * Table::<Holding>::ENTRY_BYTES + self.further.len() * 64
    }

    /// Starts loading what the next changes will read, and says for how many. A body among them
    /// only spoils the guess.
    #[inline]
    pub fn prefetch(&self, frames: &[u8]) -> usize {
        if self.first.len() >= PREFETCH_FROM {
            let (frames, _) =
                <[Frame]>::ref_from_prefix(frames).expect("any bytes are some frames");
            let buckets: [_; Batch::FRAMES_MAX] = std::array::from_fn(|index| {
                frames.get(index).map(|frame| self.first.prefetch_bucket(frame.lock()))
            });
            buckets.into_iter().flatten().for_each(|it| _ = self.first.prefetch_entry(it));
        }
        Batch::FRAMES_MAX
    }
}

//! A primary's writes that storage lacks, and the order in which they go there.

use std::collections::{BTreeMap, BTreeSet};

use super::{Writes, weight};
use crate::model::{LockId, Token};

/// Writes are numbered from 1 as they come.
pub type Serial = u64;

#[derive(Debug)]
struct Batch<W> {
    first: Serial,
    writes: W,
}

#[derive(Debug)]
struct Entry<W> {
    token: Token,
    /// One at a time, or an earlier write could land on a later one.
    storing: Option<Batch<W>>,
    waiting: Option<Batch<W>>,
}

#[derive(Debug)]
pub struct Unflushed<W> {
    entries: BTreeMap<LockId, Entry<W>>,
    /// The locks that have a batch waiting and none being stored, by its first write.
    ready: BTreeMap<Serial, LockId>,
    /// The first write of every batch.
    firsts: BTreeSet<Serial>,
    pub last: Serial,
    pub bytes: usize,
    pub stores_under_way: usize,
}

impl<W: Writes> Unflushed<W> {
    pub fn new() -> Self {
        let (entries, ready, firsts) = Default::default();
        Self { entries, ready, firsts, last: 0, bytes: 0, stores_under_way: 0 }
    }

    pub fn add(&mut self, lock: LockId, token: Token, writes: W) -> Serial {
        self.last += 1;
        let entry =
            self.entries.entry(lock).or_insert(Entry { token, storing: None, waiting: None });
        entry.token = token;
        if let Some(batch) = &mut entry.waiting {
            self.bytes -= weight(&batch.writes);
            batch.writes.absorb(writes);
            self.bytes += weight(&batch.writes);
            return self.last;
        }
        self.bytes += weight(&writes);
        entry.waiting = Some(Batch { first: self.last, writes });
        self.firsts.insert(self.last);
        if entry.storing.is_none() {
            self.ready.insert(self.last, lock);
        }
        self.last
    }

    /// The oldest write that storage lacks, or the next to come.
    pub fn oldest(&self) -> Serial {
        self.firsts.first().copied().unwrap_or(self.last + 1)
    }

    /// Whether storage has all of a lock's writes up to this one.
    pub fn is_stored(&self, lock: LockId, serial: Serial) -> bool {
        let oldest =
            self.entries.get(&lock).and_then(|it| it.storing.as_ref().or(it.waiting.as_ref()));
        oldest.is_none_or(|batch| batch.first > serial)
    }

    pub fn next_ready(&self) -> Option<(Serial, LockId)> {
        self.ready.first_key_value().map(|(&serial, &lock)| (serial, lock))
    }

    /// What to store, unless there is nothing or a store is under way.
    pub fn start_storing(&mut self, lock: LockId) -> Option<(Token, W)> {
        let entry = self.entries.get_mut(&lock).filter(|it| it.storing.is_none())?;
        let batch = entry.storing.insert(entry.waiting.take()?);
        self.ready.remove(&batch.first);
        self.stores_under_way += 1;
        Some((entry.token, batch.writes.clone()))
    }

    pub fn finish_storing(&mut self, lock: LockId) {
        let entry = self.entries.get_mut(&lock).expect("a store of this lock was asked for");
        let batch = entry.storing.take().expect("a store of this lock was asked for");
        self.firsts.remove(&batch.first);
        self.bytes -= weight(&batch.writes);
        self.stores_under_way -= 1;
        match &entry.waiting {
            Some(next) => _ = self.ready.insert(next.first, lock),
            None => _ = self.entries.remove(&lock),
        }
    }

    pub fn get(&self, lock: LockId) -> Option<(Token, W)> {
        let entry = self.entries.get(&lock)?;
        let mut batches = entry.storing.iter().chain(&entry.waiting).map(|it| it.writes.clone());
        let mut writes = batches.next()?;
        batches.for_each(|later| writes.absorb(later));
        Some((entry.token, writes))
    }

    pub fn locks(&self) -> impl Iterator<Item = LockId> {
        self.entries.keys().copied()
    }
}

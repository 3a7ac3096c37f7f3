//! The side of the node that writes.
//!
//! All rests on one rule: while a named backup may have a copy of a lock, that copy has every write
//! to it that has been called safe. So the backup never flushes old data over new.

use std::collections::{BTreeMap, VecDeque};

use super::stream::{Stage, Stream};
use super::unflushed::{Serial, Unflushed};
use super::{Call, Order, Receipt, Writes, weight};
use crate::model::{LockId, NodeId, SessionId, Token};

/// Stores that it starts of its own accord and has under way at a time.
const STORES_MAX: usize = 256;

/// What a [`Primary`] needs its host to do. Start them in order; they may finish in any.
#[derive(Debug)]
pub enum Task<W, T> {
    /// Send this to the backup. Report its [answer](Primary::answered), or else
    /// [break the stream](Primary::break_stream).
    Call(Call<W>),
    /// Write this durably with its token, for as long as it takes, and report that it is
    /// [stored](Primary::stored). If storage refuses the token the session is over.
    Store(LockId, Token, W),
    /// Call [`name_backup`](crate::Client::name_backup) with these, and then
    /// [`backup_set`](Primary::backup_set).
    Name(NodeId, u64),
    /// [Set](crate::Client::set_backup) the backup to `WriteThrough`, and report that likewise.
    Unname,
    /// The write, flush or sync that was given this tag is over.
    Finished(T),
}

#[derive(Debug)]
enum Awaited<T> {
    Keep(LockId, Serial, T),
    /// Of a copy that ends with this write.
    Drop(LockId, Serial),
}

/// One session's unflushed writes, and their mirror.
///
/// The session must have joined with [`Backup::WriteThrough`](crate::Backup::WriteThrough), and must
/// leave changes of backup to this. `T` is any tag by which the host knows its own requests.
#[derive(Debug)]
pub struct Primary<W, T> {
    unflushed: Unflushed<W>,
    bytes_max: usize,
    stream: Stream<Awaited<T>>,
    /// The locks of which a named backup may have a copy, with the last write in it.
    copied: BTreeMap<LockId, Serial>,
    last_mirrored: Serial,
    /// These wait for storage to have the lock's writes up to one, and for its copy to go.
    flushers: BTreeMap<LockId, VecDeque<(Serial, T)>>,
    /// These wait for storage to have all writes up to one.
    syncers: VecDeque<(Serial, T)>,
    /// Writes up to this one are to be stored.
    due: Serial,
    tasks: VecDeque<Task<W, T>>,
}

impl<W: Writes, T> Primary<W, T> {
    /// It writes through until a stream is [opened](Self::open). Then it keeps up to `bytes_max`
    /// unflushed, or what the backup has room for. From half of that on it flushes the oldest.
    pub fn new(session: SessionId, bytes_max: usize) -> Self {
        let (copied, flushers, syncers, tasks) = Default::default();
        let (unflushed, stream) = (Unflushed::new(), Stream::new(session));
        Self {
            unflushed,
            bytes_max,
            stream,
            copied,
            last_mirrored: 0,
            flushers,
            syncers,
            due: 0,
            tasks,
        }
    }

    /// The next thing to do. After each other call, take them all.
    pub fn poll(&mut self) -> Option<Task<W, T>> {
        if self.tasks.is_empty() {
            self.store_oldest();
        }
        self.tasks.pop_front()
    }

    /// Takes a write that was made under a PW or EX hold with this token. It is finished once this
    /// node's death cannot lose it: acknowledge it only then, and keep the lock meanwhile.
    pub fn write(&mut self, lock: LockId, token: Token, writes: W, tag: T) {
        let has_room = self.unflushed.bytes + weight(&writes) <= self.room();
        // Whoever waits for the copy to go must not see it grow.
        if self.stream.stage != Stage::On || !has_room || self.flushers.contains_key(&lock) {
            return self.write_through(lock, token, writes, tag);
        }
        let serial = self.unflushed.add(lock, token, writes.clone());
        self.copied.insert(lock, serial);
        self.last_mirrored = serial;
        self.call(Order::Keep(lock, writes), Some(Awaited::Keep(lock, serial, tag)));
    }

    /// The same, but finished only once storage has it. Repair an unrecovered lock so, and then settle it.
    pub fn write_through(&mut self, lock: LockId, token: Token, writes: W, tag: T) {
        let serial = self.unflushed.add(lock, token, writes);
        self.await_flush(lock, serial, tag);
    }

    /// For the flush hook. It is finished when the lock may go: storage has its writes, and no
    /// named backup has a copy.
    pub fn flush(&mut self, lock: LockId, tag: T) {
        self.await_flush(lock, self.unflushed.last, tag);
    }

    /// Finished when storage has every write so far.
    pub fn sync(&mut self, tag: T) {
        self.start_storing();
        self.syncers.push_back((self.unflushed.last, tag));
        self.advance();
    }

    /// Starts to store every write so far. Call it now and then. Only [`sync`](Self::sync) says
    /// when storage has them.
    pub fn start_storing(&mut self) {
        self.due = self.unflushed.last;
    }

    /// What a read of storage would lack. Take it before that read begins.
    pub fn unflushed(&self, lock: LockId) -> Option<W> {
        self.unflushed.get(lock).map(|it| it.1)
    }

    /// Whether a [flush](Self::flush) of the lock would have nothing to do.
    pub fn is_clean(&self, lock: LockId) -> bool {
        self.unflushed.is_stored(lock, Serial::MAX) && !self.copied.contains_key(&lock)
    }

    /// What counts towards its limit.
    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed.bytes
    }

    /// All that storage lacks, for when the session is lost. Offer it to storage under these
    /// tokens: mostly the backup has been there first, but a server that has forgotten the session
    /// tells no backup.
    pub fn leftovers(&self) -> impl Iterator<Item = (LockId, Token, W)> {
        let locks = self.unflushed.locks();
        locks.filter_map(|lock| self.unflushed.get(lock).map(|(token, it)| (lock, token, it)))
    }

    /// The node that it mirrors to now.
    pub fn backup(&self) -> Option<NodeId> {
        (self.stream.stage == Stage::On).then_some(self.stream.backup)
    }

    /// Whether it has no stream, and the lock server knows that it writes through.
    pub fn is_off(&self) -> bool {
        self.stream.stage == Stage::Off
    }

    /// Starts a stream to a backup, if it [is off](Self::is_off), and returns the number that its
    /// calls will have as their naming.
    pub fn open(&mut self, backup: NodeId) -> Option<u64> {
        let call = self.is_off().then(|| self.stream.open(backup))?;
        self.tasks.push_back(Task::Call(call));
        Some(self.stream.naming)
    }

    /// Ends that stream, because a call has failed or timed out, or to move to another backup. It
    /// flushes everything and un-names the backup, and is then off.
    pub fn break_stream(&mut self, naming: u64) {
        if naming != self.stream.naming {
            return;
        }
        for awaited in self.stream.break_off() {
            if let Awaited::Keep(lock, serial, tag) = awaited {
                self.await_flush(lock, serial, tag);
            }
        }
        self.advance();
    }

    /// Takes the backup's answer. One from a stream that has ended is ignored.
    pub fn answered(&mut self, receipt: Receipt) {
        if receipt.naming != self.stream.naming {
            return;
        }
        self.stream.room = receipt.room;
        if self.stream.stage == Stage::Opening {
            self.stream.stage = Stage::Naming { has_broken: false };
            self.tasks.push_back(Task::Name(self.stream.backup, self.stream.naming));
        }
        while let Some(awaited) = self.stream.next_answered(receipt) {
            match awaited {
                Awaited::Keep(.., tag) => self.tasks.push_back(Task::Finished(tag)),
                Awaited::Drop(lock, last) if self.copied.get(&lock) == Some(&last) => {
                    self.copied.remove(&lock);
                    self.advance_lock(lock);
                }
                // It has been written again since.
                Awaited::Drop(..) => {}
            }
        }
    }

    /// Reports a [`Task::Store`].
    ///
    /// # Panics
    /// If none is under way for this lock.
    pub fn stored(&mut self, lock: LockId) {
        self.unflushed.finish_storing(lock);
        if let (Stage::On, Some(&last)) = (self.stream.stage, self.copied.get(&lock)) {
            match self.unflushed.get(lock).filter(|_| !self.unflushed.is_stored(lock, last)) {
                Some((_, rest)) => self.call(Order::Replace(lock, rest), None),
                None => self.call(Order::Drop(lock), Some(Awaited::Drop(lock, last))),
            }
        }
        self.advance_lock(lock);
        self.advance();
    }

    /// Reports a [`Task::Name`] or a [`Task::Unname`].
    ///
    /// # Panics
    /// If neither is under way.
    pub fn backup_set(&mut self) {
        self.stream.stage = match self.stream.stage {
            Stage::Naming { has_broken: false } => Stage::On,
            Stage::Naming { has_broken: true } => Stage::Broken,
            Stage::Unnaming => Stage::Off,
            stage => panic!("no change of backup was asked for in the stage {stage:?}"),
        };
        // A backup that was not named, or is no longer, can claim nothing.
        std::mem::take(&mut self.copied).into_keys().for_each(|lock| self.advance_lock(lock));
        self.advance();
    }

    fn room(&self) -> usize {
        self.bytes_max.min(self.stream.room)
    }

    fn call(&mut self, order: Order<W>, awaited: Option<Awaited<T>>) {
        self.tasks.push_back(Task::Call(self.stream.call(order, awaited)));
    }

    fn await_flush(&mut self, lock: LockId, serial: Serial, tag: T) {
        self.flushers.entry(lock).or_default().push_back((serial, tag));
        self.advance_lock(lock);
    }

    fn advance_lock(&mut self, lock: LockId) {
        let Some(flushers) = self.flushers.get_mut(&lock) else { return };
        while let Some(&(serial, _)) = flushers.front()
            && self.unflushed.is_stored(lock, serial)
            && !self.copied.contains_key(&lock)
        {
            self.tasks.extend(flushers.pop_front().map(|it| Task::Finished(it.1)));
        }
        if flushers.is_empty() {
            self.flushers.remove(&lock);
        } else {
            self.store(lock);
        }
    }

    fn advance(&mut self) {
        let oldest = self.unflushed.oldest();
        while self.syncers.front().is_some_and(|it| it.0 < oldest) {
            self.tasks.extend(self.syncers.pop_front().map(|it| Task::Finished(it.1)));
        }
        if self.stream.stage == Stage::Broken {
            // Until storage has what was mirrored, the backup's copies are its only safety.
            let mirrored = self.last_mirrored;
            self.due = self.due.max(mirrored);
            if mirrored < oldest {
                self.stream.stage = Stage::Unnaming;
                self.tasks.push_back(Task::Unname);
            }
        }
    }

    fn store_oldest(&mut self) {
        let is_pressed = self.stream.stage == Stage::On && self.unflushed.bytes > self.room() / 2;
        if let Some((first, lock)) = self.unflushed.next_ready()
            && self.unflushed.stores_under_way < STORES_MAX
            && (first <= self.due || is_pressed)
        {
            self.store(lock);
        }
    }

    fn store(&mut self, lock: LockId) {
        if let Some((token, writes)) = self.unflushed.start_storing(lock) {
            self.tasks.push_back(Task::Store(lock, token, writes));
        }
    }
}

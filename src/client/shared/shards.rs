//! Each shard's cache and socket, under a mutex of their own.

use std::sync::{Arc, OnceLock};
use std::task::Waker;

use super::lead::Lead;
use crate::client::Error;
use crate::client::core::{Cache, Lanes, Link, Part, Standing, reshard};
use crate::client::net::Socket;
use crate::client::sync::atomic::{AtomicUsize, Ordering};
use crate::client::sync::{Mutex, MutexGuard};
use crate::model::limits::SHARDS_MAX;
use crate::model::{CoarseTime, LockId, Time};

#[repr(align(128))]
pub struct Shard {
    pub cache: Cache,
    /// As of the driver's last turn. An RDMA stream is the driver's alone.
    pub socket: Option<Arc<Socket>>,
    /// Whether a caller that does not wait may send what it has asked for. One that comes alone
    /// does, to save the driver's wake-up. The others leave it, so that theirs go in one write.
    pub may_send: bool,
    pub lead: Lead,
}

impl Shard {
    /// With the socket that is for it, if there is one.
    #[inline]
    pub fn link(&mut self) -> (&mut Link, Option<&Arc<Socket>>) {
        let link = &mut self.cache.lane_mut().link;
        let number = link.attempt().filter(|_| link.is_up()).map(|it| it.number);
        (link, self.socket.as_ref().filter(|it| Some(it.attempt.number) == number))
    }

    pub fn send(&mut self) {
        if let (link, Some(socket)) = self.link() {
            socket.send(link);
        }
    }
}

/// A shard that has been made stays, so finding one takes no lock.
pub struct Shards {
    standing: Arc<Standing>,
    all: Box<[OnceLock<Box<Mutex<Shard>>>]>,
    /// It changes only while all that are in use are locked.
    count: AtomicUsize,
}

impl Shards {
    pub fn new(first: Cache, standing: Arc<Standing>) -> Self {
        let all = (0..SHARDS_MAX).map(|_| OnceLock::new()).collect();
        let shards = Self { standing, all, count: AtomicUsize::new(1) };
        shards.add(0, first);
        shards
    }

    fn add(&self, index: usize, cache: Cache) {
        let shard = Shard { cache, socket: None, may_send: true, lead: Lead::default() };
        assert!(self.all[index].set(Box::new(Mutex::new(shard))).is_ok(), "it is new");
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(Ordering::Acquire)
    }

    #[inline]
    pub fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        let mutex = self.all[index].get().expect("it has been counted");
        let mut shard = mutex.lock().unwrap_or_else(|poisoned| {
            // A cache that broke an invariant may believe in locks that it does not hold.
            self.standing.end(Error::Lost);
            poisoned.into_inner()
        });
        shard.cache.observe(self.standing.lasts(CoarseTime::now(), Time::now));
        shard
    }

    /// The one that owns a lock, and its index.
    #[inline]
    pub fn lock_for(&self, lock: LockId) -> (usize, MutexGuard<'_, Shard>) {
        loop {
            let count = self.count();
            let (index, shard) = (lock.shard(count), self.lock(lock.shard(count)));
            if count == self.count() {
                return (index, shard);
            }
        }
    }

    /// For the driver alone.
    pub fn reshard(&self, count: usize, between: impl FnMut(), woken: &mut Vec<Waker>) {
        let made = self.all.iter().take_while(|it| it.get().is_some()).count();
        let mut shards = Vec::from_iter((0..made).map(|index| self.lock(index)));
        let in_use = shards[..self.count()].iter_mut().map(|shard| &mut shard.cache);
        let mut successors = reshard(in_use, count, between).into_iter();
        for shard in &mut shards {
            shard.cache = successors.next().unwrap_or_else(|| shard.cache.sibling(count));
            shard.replace_socket(None, woken);
        }
        (made..).zip(successors).for_each(|(index, cache)| self.add(index, cache));
        self.count.store(count, Ordering::Release);
    }
}

/// The caches as the core reaches them, from a thread that then wakes `woken`.
pub struct Visit<'a> {
    pub shards: &'a Shards,
    pub woken: &'a mut Vec<Waker>,
}

impl Lanes for Visit<'_> {
    type Part = Cache;

    fn count(&self) -> usize {
        self.shards.count()
    }

    fn with<R>(&mut self, shard: usize, act: impl FnOnce(&mut Cache) -> R) -> R {
        let shard = &mut *self.shards.lock(shard);
        let result = act(&mut shard.cache);
        shard.take_woken(self.woken);
        result
    }
}

impl Shard {
    pub fn take_woken(&mut self, woken: &mut Vec<Waker>) {
        let its = &mut self.cache.lane_mut().woken;
        if !its.is_empty() {
            self.may_send = its.len() == 1;
            woken.append(its);
        }
    }

    pub fn replace_socket(&mut self, socket: Option<Arc<Socket>>, woken: &mut Vec<Waker>) {
        self.socket = socket;
        woken.extend(self.lead.waker());
    }
}

//! What a session's threads share, and the ways in.

use std::io;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use super::alarm::Alarm;
use super::counted::Ref;
use super::shards::{Shard, Shards};
use crate::client::Error;
use crate::client::core::{self, Cache, CacheTerms, Caches, Common, Part, Seat};
use crate::client::net::random;
use crate::client::sync::{Mutex, MutexGuard};
use crate::forks::Process;
use crate::model::{CoarseTime, LockId, Mode, Time, Token};

/// How long a session whose joining was called off has to close.
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Session {
    process: Process,
    pub caches: Arc<Caches>,
    pub shards: Shards,
    /// How long a blocked caller polls before it sleeps.
    pub spin: Duration,
    pub alarm: Alarm,
    common: Mutex<Common>,
}

impl Session {
    pub fn new(
        session: core::Session,
        terms: CacheTerms,
        spin: Duration,
        chore_waker: Waker,
    ) -> io::Result<Self> {
        let standing = session.standing().clone();
        let caches = Arc::new(Caches::new(terms, standing.clone(), chore_waker));
        let shards =
            Shards::new(Cache::new(session.first_lane(random()?), caches.clone()), standing);
        let common = Mutex::new(Common::new(session));
        Ok(Self { process: Process::this()?, caches, shards, spin, alarm: Alarm::new()?, common })
    }

    /// A child has the parent's sockets and a copy of its mutexes, but none of its threads.
    #[inline]
    pub fn check_process(&self) -> Result<(), Error> {
        if self.process.is_this() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        // The clock is read last, so that a pause between the two errs towards invalid.
        let valid_until = self.caches.standing.valid_until();
        self.process.is_this() && Time::now() < valid_until
    }

    /// Acts on the cache that has a lock.
    #[inline]
    pub fn with_cache<R>(
        &self,
        lock: LockId,
        act: impl FnOnce(&mut Cache) -> R,
    ) -> Result<R, Error> {
        self.with_shard(lock, |shard| act(&mut shard.cache))
    }

    #[inline]
    pub fn with_shard<R>(
        &self,
        lock: LockId,
        act: impl FnOnce(&mut Shard) -> R,
    ) -> Result<R, Error> {
        self.check_process()?;
        Ok(self.change(self.shards.lock_for(lock).1, act))
    }

    /// Changes a shard. Then, with its mutex free again, wakes whoever the change concerns.
    #[inline]
    pub fn change<R>(
        &self,
        mut shard: MutexGuard<'_, Shard>,
        act: impl FnOnce(&mut Shard) -> R,
    ) -> R {
        let result = act(&mut shard);
        self.finish_change(shard);
        result
    }

    fn finish_change(&self, mut shard: MutexGuard<'_, Shard>) {
        let has_output = |shard: &Shard| shard.cache.lane().link.backlog() > 0;
        if has_output(&shard) && std::mem::take(&mut shard.may_send) {
            shard.send();
        }
        let due = if has_output(&shard) { Time(0) } else { shard.cache.deadline() };
        let woken = &mut shard.cache.lane_mut().woken;
        // One alone is the usual case, and then the list keeps its room.
        let last = woken.pop();
        let others = (!woken.is_empty()).then(|| std::mem::take(woken));
        drop(shard);
        self.alarm.call(due);
        if let Some(last) = last {
            others.into_iter().flatten().for_each(|waker| self.wake(waker));
            self.wake(last);
        }
    }

    /// A waker that panics ends the session, as on the driver's thread. It is another task's, so it
    /// must neither unwind into this thread's work nor keep the rest from being woken.
    fn wake(&self, waker: Waker) {
        if catch_unwind(|| waker.wake()).is_err() {
            self.caches.standing.end(Error::Lost);
            self.alarm.call(Time(0));
        }
    }

    /// Acts on what is common, and has the driver take a turn.
    pub fn with_common<R>(&self, act: impl FnOnce(&mut Common) -> R) -> Result<R, Error> {
        self.check_process()?;
        let mut common = self.lock_common();
        let (result, woken) = (act(&mut common), std::mem::take(common.woken()));
        drop(common);
        self.alarm.call(Time(0));
        woken.into_iter().for_each(|waker| self.wake(waker));
        Ok(result)
    }

    pub fn lock_common(&self) -> MutexGuard<'_, Common> {
        self.common.lock().unwrap_or_else(|poisoned| {
            self.caches.standing.end(Error::Lost);
            poisoned.into_inner()
        })
    }
}

/// The application's interest in a session, shared by its clients, guards and futures. The
/// library's own threads have none, so they stop when it goes.
pub struct Interest {
    /// The session's own, one step nearer for a cached lock.
    pub caches: Arc<Caches>,
    process: Process,
    session: Arc<Session>,
    /// The application has been given a client, and so may have written under the session.
    pub is_in_use: OnceLock<()>,
}

/// What guards and futures have of it.
pub type Handle = Ref<Interest>;

impl Interest {
    pub fn new(session: Arc<Session>) -> Self {
        let (caches, process) = (session.caches.clone(), session.process);
        Self { caches, process, session, is_in_use: OnceLock::new() }
    }

    #[inline(always)]
    pub fn enter_cell(&self, lock: LockId, mode: Mode) -> Option<(Seat, Token)> {
        let tick = CoarseTime::now();
        if self.process.is_this() { self.caches.enter(lock, mode, tick, Time::now) } else { None }
    }
}

// A panic within poisons a mutex, and that ends the session.
impl RefUnwindSafe for Session {}
impl RefUnwindSafe for Interest {}

impl Deref for Interest {
    type Target = Session;

    #[inline(always)]
    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        // In a child it does nothing, and the driver's share of the session is never dropped.
        let _ = self.with_common(|common| match self.is_in_use.get() {
            Some(()) => self.caches.standing.end(Error::Lost),
            None => common.close_by(Time::now() + FAREWELL),
        });
    }
}

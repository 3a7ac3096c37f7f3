//! One local user's share of a hold.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use super::session::{Handle, Session};
use super::{Pending, Upgrade};
use crate::client::Error;
use crate::client::core::{Cache, Seat, Share, Ticket};
use crate::model::{ByteRange, LockId, Mode, Token, Value};

/// A lock, held until this is dropped. The session then keeps it cached until it is recalled or
/// evicted.
///
/// A guard may move between threads and outlive its [`Client`](super::Client); it keeps the
/// session alive.
#[must_use = "dropping a guard unlocks"]
pub struct Guard {
    /// Gone only during `release`.
    handle: Option<Handle>,
    /// If it came through a cell, where it may still be.
    seat: Option<Seat>,
    /// Zero until it first waits for its recall.
    pub(super) id: AtomicU64,
    pub(super) lock: LockId,
    pub(super) range: ByteRange,
    pub(super) mode: Mode,
    pub(super) token: Token,
}

impl Guard {
    #[inline(always)]
    pub(super) fn new(
        handle: Handle,
        seat: Option<Seat>,
        Share { lock, range, mode }: Share,
        token: Token,
    ) -> Self {
        Self { handle: Some(handle), seat, id: AtomicU64::new(0), lock, range, mode, token }
    }

    /// The lock.
    pub fn lock_id(&self) -> LockId {
        self.lock
    }

    /// This guard's bytes. The session may hold more.
    pub fn range(&self) -> ByteRange {
        self.range
    }

    /// Cuts the guard in two, so that each part can be dropped, downgraded or upgraded alone. It
    /// keeps the bytes below `at`, and the new one has the rest. Both parts must have some, or it
    /// fails with [`Error::NotWithin`].
    pub fn split_off(&mut self, at: u64) -> Result<Self, Error> {
        if at <= self.range.start || at >= self.range.end {
            return Err(Error::NotWithin { range: self.range, at });
        }
        let (kept, rest) = (ByteRange::new(self.range.start, at), self.range.starting_at(at));
        self.with(|cache| cache.split_lock(self.lock))??;
        (self.range, self.seat) = (kept, None);
        Ok(Self::new(
            self.session().clone(),
            None,
            Share { range: rest, ..self.share() },
            self.token,
        ))
    }

    /// This guard's mode. The session's hold may be stronger.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The fencing token, to send with each read and write.
    ///
    /// Guards served from one cached hold have the same token. So data cached under an earlier PR,
    /// PW or EX guard is still current if such a guard has the same token now.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the lock can be trusted at this instant: not in jeopardy, and not after the
    /// session's end. It reads the clock, so it is right even just after the process was paused.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.session().is_valid()
    }

    /// Whether this guard should go: another session has asked for a mode that it blocks, or
    /// this session is closing or has ended. Waiters within this session do not count.
    pub fn is_recalled(&self) -> bool {
        self.with(|cache| cache.is_recalled(self.share())).unwrap_or(true)
    }

    /// Finishes once [`is_recalled`](Self::is_recalled) is true, in whatever mode the guard then
    /// has, or the lock has no guard left.
    pub fn recalled(&self) -> Pending<()> {
        let ticket = self.with(|cache| {
            if self.id.load(Ordering::Relaxed) == 0 {
                self.id.store(self.session().caches.new_guard_id(), Ordering::Relaxed);
            }
            cache.watch(self.share(), self.id.load(Ordering::Relaxed))
        });
        Pending::of(self.session().clone(), None, ticket, drop)
    }

    /// Whether the lock is marked: a writer failed, and storage may lack its data.
    pub fn is_unrecovered(&self) -> bool {
        !self.unrecovered_ranges().is_empty()
    }

    /// Which of this guard's bytes are so marked, in order.
    pub fn unrecovered_ranges(&self) -> Vec<ByteRange> {
        self.with(|cache| cache.unrecovered(self.share())).unwrap_or_default()
    }

    /// Whether the server has lost track of which locks are marked, so that this may be one.
    pub fn is_suspect(&self) -> bool {
        self.with(|cache| cache.is_suspect(self.share())).unwrap_or(true)
    }

    /// Vouches that the data under this guard is whole again, which clears its marks for everyone.
    /// It takes a PW or EX guard. The server is told at once, without a flush, so make the repair
    /// durable first.
    ///
    /// Suspicion ends only for this hold; later grants are suspect until an operator acknowledges.
    pub fn settle(&self) -> Result<(), Error> {
        self.check_writer()?;
        self.with(|cache| cache.settle(self.share()))?
    }

    /// The value block as of the server's grant, or as set here since. `None` if it is invalid.
    pub fn value(&self) -> Option<Value> {
        self.with(|cache| cache.value(self.lock)).ok()?
    }

    /// Sets the value block, which takes a PW or EX guard on the whole lock. Local users see it at
    /// once, and the server when the hold is next released or downgraded.
    pub fn set_value(&self, value: Value) -> Result<(), Error> {
        self.check_writer()?;
        if !self.range.is_whole() {
            return Err(Error::NotWhole(self.range));
        }
        self.with(|cache| cache.set_value(self.lock, value))?
    }

    /// Moves to a stronger mode without letting go, ahead of local requests for new guards. The
    /// token may rise. What was cached under a PR or PW guard stays current, and a PW guard's
    /// writes stay unflushed. A mode that the guard already covers changes nothing.
    ///
    /// If two holders each wait for the other, one is refused with `Deadlock` and must drop its
    /// guard. After [`Error::Unrecovered`] the guard *is* upgraded; after any other error it is
    /// unchanged.
    pub fn upgrade(&mut self, mode: Mode) -> Upgrade<'_> {
        Upgrade::new(self, mode)
    }

    /// Moves to a weaker mode, at once. The session's hold follows, after a flush, as soon as
    /// another session wants what this makes room for; with the cache off, without waiting for that.
    /// Only [`downgrade_confirmed`](Self::downgrade_confirmed) waits for the hooks and the server.
    pub fn downgrade(&mut self, mode: Mode) -> Result<(), Error> {
        if !self.mode.covers(mode) {
            return Err(Error::NotADowngrade { held: self.mode, wanted: mode });
        }
        let id = *self.id.get_mut();
        self.session().with_shard(self.lock, |shard| {
            shard.cache.downgrade(self.share(), id, mode);
            // It gives no future to wait on, so the frame is to leave before it returns.
            shard.send();
        })?;
        self.mode = mode;
        Ok(())
    }

    /// [Downgrades](Self::downgrade), and has the session's hold follow now, as far as the other
    /// guards on it allow. Finishes when the hooks have run and the server has confirmed, so that
    /// another session's `nowait` then finds the room. Dropping the future does not stop it.
    ///
    /// It reports [`Error::FlushFailed`] as [`release`](Self::release) does.
    pub fn downgrade_confirmed(&mut self, mode: Mode) -> Pending<Result<(), Error>> {
        let lower = |this: &Self| this.with(|cache| cache.lower_hold(this.share()))?;
        let ticket: Result<Ticket, _> = self.downgrade(mode).and_then(|()| lower(self));
        Pending::of(self.session().clone(), Some(self.lock), ticket, std::convert::identity)
    }

    /// Unlocks, and gives the lock back to the server rather than caching it. Finishes when it has
    /// been flushed and the server has confirmed; dropping the future does not stop that.
    ///
    /// If others here use or await the lock, it finishes at once and the last of them gives the
    /// lock back. After five failed flushes in a row it reports [`Error::FlushFailed`], while the
    /// retries go on.
    pub fn release(mut self) -> Pending<Result<(), Error>> {
        let handle = self.handle.take().expect("a guard is released once");
        let ticket = handle.with_cache(self.lock, |cache| cache.release(self.share()));
        Pending::of(handle, Some(self.lock), ticket, std::convert::identity)
    }

    #[inline]
    pub(super) fn session(&self) -> &Handle {
        self.handle.as_ref().expect("`release` consumes the guard")
    }

    #[inline(always)]
    pub(super) fn share(&self) -> Share {
        Share { lock: self.lock, range: self.range, mode: self.mode }
    }

    fn with<R>(&self, act: impl FnOnce(&mut Cache) -> R) -> Result<R, Error> {
        self.session().with_cache(self.lock, act)
    }

    fn check_writer(&self) -> Result<(), Error> {
        if self.mode.is_dirty() { Ok(()) } else { Err(Error::NotAWriter(self.mode)) }
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(handle) = &self.handle
            && !self.seat.is_some_and(|seat| handle.caches.leave(seat))
        {
            leave_cache(handle, self.share());
        }
    }
}

#[inline(never)]
fn leave_cache(session: &Session, share: Share) {
    // In a forked child there is nothing to leave.
    let _ = session.with_cache(share.lock, |cache| cache.leave(share));
}

impl fmt::Debug for Guard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Guard");
        fields.field("lock", &self.lock).field("mode", &self.mode).field("token", &self.token);
        fields.field("range", &self.range).finish_non_exhaustive()
    }
}

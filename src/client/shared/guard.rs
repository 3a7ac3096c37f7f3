//! One local user's share of a hold.

use std::fmt;
use std::sync::Arc;

use super::pending::Answer;
use super::session::Handle;
use super::state::Slot;
use super::{Pending, Upgrade};
use crate::client::Error;
use crate::model::{LockId, Mode, Token, Value};

/// A lock, held until this is dropped. The session then keeps it cached until it is recalled or
/// evicted.
///
/// A guard may move between threads and outlive its [`Client`](super::Client); it keeps the
/// session alive.
#[must_use = "dropping a guard unlocks"]
pub struct Guard {
    /// Gone only during `release`.
    pub(super) handle: Option<Arc<Handle>>,
    pub(super) slot: Slot,
    pub(super) lock: LockId,
    pub(super) mode: Mode,
    pub(super) token: Token,
}

impl Guard {
    /// The lock.
    pub fn lock_id(&self) -> LockId {
        self.lock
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

    /// Whether this guard should go: another session waits for a mode that it blocks, or this
    /// session is closing or has ended. Waiters within this session do not count.
    pub fn is_recalled(&self) -> bool {
        self.session().with(|state| state.is_recalled(self.slot, self.mode))
    }

    /// Finishes once [`is_recalled`](Self::is_recalled) is true, or the lock has no guard left.
    pub fn recalled(&self) -> Pending<()> {
        Answer::to(self.session().clone(), |state| state.watch(self.slot, self.mode))
            .pending_either_way()
    }

    /// Whether the lock is marked: a writer failed, and storage may lack its data.
    pub fn is_unrecovered(&self) -> bool {
        self.session().with(|state| state.hold(self.slot).unrecovered)
    }

    /// Whether the server has lost track of which locks are marked, so that this may be one.
    pub fn is_suspect(&self) -> bool {
        self.session().with(|state| state.hold(self.slot).suspect)
    }

    /// Vouches that the data under this lock is whole again, which clears its mark for everyone.
    /// It takes a PW or EX guard. The server is told at once, without a flush, so make the repair
    /// durable first.
    ///
    /// Suspicion ends only for this hold; later grants are suspect until an operator acknowledges.
    pub fn settle(&self) -> Result<(), Error> {
        self.check_writer()?;
        self.session().with(|state| state.settle(self.slot))
    }

    /// The value block as of the server's grant, or as set here since. `None` if it is invalid.
    pub fn value(&self) -> Option<Value> {
        self.session().with(|state| state.hold(self.slot).value)
    }

    /// Sets the value block, which takes a PW or EX guard. Local users see it at once, and the
    /// server when the hold is next released or downgraded.
    pub fn set_value(&self, value: Value) -> Result<(), Error> {
        self.check_writer()?;
        self.session().with(|state| state.set_value(self.slot, value))
    }

    /// Moves to a stronger mode without letting go, ahead of local requests for new guards. The
    /// token may rise. A mode that the guard already covers changes nothing.
    ///
    /// If two holders each wait for the other, one is refused with `Deadlock` and must drop its
    /// guard. After [`Error::Unrecovered`] the guard *is* upgraded; after any other error it is
    /// unchanged.
    pub fn upgrade(&mut self, mode: Mode) -> Upgrade<'_> {
        Upgrade::new(self, mode)
    }

    /// Moves to a weaker mode, at once. The session's hold follows, after a flush, as soon as
    /// another session wants what this makes room for.
    pub fn downgrade(&mut self, mode: Mode) -> Result<(), Error> {
        if !self.mode.covers(mode) {
            return Err(Error::NotADowngrade { held: self.mode, wanted: mode });
        }
        self.session().with(|state| state.downgrade(self.slot, self.mode, mode));
        self.mode = mode;
        Ok(())
    }

    /// Unlocks, and gives the lock back to the server rather than caching it. Finishes when it has
    /// been flushed and the server has confirmed; dropping the future does not stop that.
    ///
    /// If others here use or await the lock, it finishes at once and the last of them gives the
    /// lock back. After five failed flushes in a row it reports [`Error::FlushFailed`], while the
    /// retries go on.
    pub fn release(mut self) -> Pending<Result<(), Error>> {
        let handle = self.handle.take().expect("a guard is released once");
        Answer::to(handle, |state| state.release(self.slot, self.mode)).pending()
    }

    #[inline]
    pub(super) fn session(&self) -> &Arc<Handle> {
        self.handle.as_ref().expect("`release` consumes the guard")
    }

    fn check_writer(&self) -> Result<(), Error> {
        if self.mode.is_dirty() { Ok(()) } else { Err(Error::NotAWriter(self.mode)) }
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = &self.handle
            && handle.quietly(|state| state.leave_in_cache(self.slot, self.mode)).is_none()
        {
            handle.with(|state| state.leave(self.slot, self.mode));
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Guard");
        fields.field("lock", &self.lock).field("mode", &self.mode).field("token", &self.token);
        fields.finish_non_exhaustive()
    }
}

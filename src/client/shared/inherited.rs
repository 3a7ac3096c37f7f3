//! A backup's claims, and the guards that they give.

use std::fmt;

use super::Pending;
use super::pending::Answer;
use super::session::Handle;
use crate::client::Error;
use crate::client::core::{BatchId, ClaimKey, InheritedHold, Part};
use crate::model::{ByteRange, LockId, Mode, Refusal, SessionId, Token};

/// One lock's outcome in [`Client::claim_all`](super::Client::claim_all).
pub type Claimed = (LockId, Result<Inherited, Refusal>);

/// A failed session's hold, taken over by its backup. Flush that session's data under it, write
/// nothing new, then [`release_settled`](Self::release_settled).
///
/// Dropping it releases the lock *unsettled*: it stays marked, and later grants are unrecovered.
/// The flush hook is not called for it. Claims of the same hold share it, and it is released with
/// the last of their guards, as settled if any of them said so.
#[must_use = "dropping it releases the lock and leaves it marked"]
pub struct Inherited {
    /// Gone only during `release_settled`.
    handle: Option<Handle>,
    key: ClaimKey,
    hold: InheritedHold,
}

impl Inherited {
    /// The lock.
    pub fn lock_id(&self) -> LockId {
        self.key.lock
    }

    /// The bytes that were inherited, in order: what the failed session had of those claimed.
    /// Flush only these. It is empty once the session has ended.
    pub fn ranges(&self) -> Vec<ByteRange> {
        self.session()
            .with_cache(self.key.lock, |it| it.inherited_ranges(self.key))
            .unwrap_or_default()
    }

    /// The bytes of a [claimed range](super::Client::claim_ranges) that had been handed on already.
    /// Write nothing there, and report the loss. It is empty for a claim of the whole lock, which
    /// is refused instead.
    pub fn too_late(&self) -> Vec<ByteRange> {
        self.session()
            .with_cache(self.key.lock, |it| it.lapsed_ranges(self.key))
            .unwrap_or_default()
    }

    /// The failed session.
    pub fn inherited_from(&self) -> SessionId {
        self.key.from
    }

    /// The failed session's mode, or PW if the claim is [unverified](Self::is_unverified).
    pub fn mode(&self) -> Mode {
        self.hold.mode
    }

    /// The fencing token, which is higher than the failed session's.
    pub fn token(&self) -> Token {
        self.hold.token
    }

    /// Whether a restarted server took the claim on trust, not knowing what the session held.
    pub fn is_unverified(&self) -> bool {
        self.hold.unverified
    }

    /// As [`Guard::is_valid`](super::Guard::is_valid).
    pub fn is_valid(&self) -> bool {
        self.session().is_valid()
    }

    /// Whether someone waits for this lock, or this session is closing or has ended. Flush such
    /// locks first.
    pub fn is_recalled(&self) -> bool {
        self.session()
            .with_cache(self.key.lock, |it| it.is_claim_recalled(self.key))
            .unwrap_or(true)
    }

    /// Vouches that storage has all of the failed session's data for this lock, and releases it.
    /// Finishes when the server has confirmed, or at once if another guard shares the hold.
    /// Dropping the future does not stop it.
    pub fn release_settled(mut self) -> Pending<Result<(), Error>> {
        let handle = self.handle.take().expect("a guard is settled once");
        let ticket = handle.with_cache(self.key.lock, |cache| cache.settle_claim(self.key));
        Pending::of(handle, Some(self.key.lock), ticket.flatten(), std::convert::identity)
    }

    fn session(&self) -> &Handle {
        self.handle.as_ref().expect("`settle` consumes the guard")
    }
}

impl Drop for Inherited {
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            let _ = handle.with_cache(self.key.lock, |cache| cache.leave_claim(self.key));
        }
    }
}

impl fmt::Debug for Inherited {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Inherited");
        fields
            .field("lock", &self.key.lock)
            .field("from", &self.key.from)
            .field("token", &self.token());
        fields.finish_non_exhaustive()
    }
}

/// Claims that are under way. Dropping them gives back whatever they have won.
pub struct ClaimBatch {
    id: Option<BatchId>,
    answer: Answer,
}

impl ClaimBatch {
    pub fn start(handle: Handle, from: SessionId, locks: Vec<(LockId, ByteRange)>) -> Self {
        let taken =
            locks.iter().find(|(_, range)| !range.is_whole()).map_or(Ok(()), |&(lock, _)| {
                handle.with_cache(lock, |cache| cache.lane().check_ranges_are_taken())?
            });
        let started =
            taken.and_then(|()| handle.with_common(|common| common.claim(from, locks))?);
        let id = started.as_ref().ok().map(|&(id, _)| id);
        Self { id, answer: Answer::new(handle, started.map(|(_, ticket)| ticket)) }
    }

    pub async fn finish(mut self) -> Result<Vec<Claimed>, Error> {
        (&mut self.answer).await?;
        let (handle, id) = (&self.answer.handle, self.id.expect("it has been answered"));
        let answers = handle.with_common(|common| common.collect_claims(id))??;
        let guard = |key, hold| Inherited { handle: Some(handle.clone()), key, hold };
        Ok(answers.map(|(key, answer)| (key.lock, answer.map(|it| guard(key, it)))).collect())
    }
}

impl Drop for ClaimBatch {
    fn drop(&mut self) {
        self.id.map(|id| self.answer.handle.with_common(|common| common.withdraw_claims(id)));
    }
}

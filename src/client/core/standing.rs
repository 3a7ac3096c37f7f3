//! How far a session has come and how long its lease lasts, for any thread to read (S1, S3, S6).

use std::sync::OnceLock;

use zerocopy::TryFromBytes;

use crate::client::Error;
use crate::client::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use crate::model::{CoarseTime, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
pub enum Phase {
    Joining,
    Open,
    /// Closing: holds or requests remain.
    Draining,
    /// Closing: the shards have not all confirmed that they have everything.
    Confirming,
    /// `Close` has been sent.
    Closing,
    Abandoning,
    Ended,
}

/// It has its cache line to itself, since every cached lock reads it.
#[derive(Default)]
#[repr(align(128))]
pub struct Standing {
    phase: AtomicU8,
    lease_end: AtomicU64,
    /// The lease ends well beyond this tick, so until the next the precise clock need not be read.
    ample_in: AtomicU64,
    /// [`Error::Closed`] is the clean end.
    end: OnceLock<Error>,
}

impl Standing {
    #[inline]
    pub fn phase(&self) -> Phase {
        Phase::try_read_from_bytes(&[self.phase.load(Ordering::Acquire)]).expect("it was one")
    }

    #[inline]
    pub fn is(&self, phase: Phase) -> bool {
        self.phase.load(Ordering::Acquire) == phase as u8
    }

    /// An end is final, whichever thread has declared it.
    pub(super) fn set_phase(&self, phase: Phase) {
        let unless_ended = |old| (old != Phase::Ended as u8).then_some(phase as u8);
        let _ = self.phase.fetch_update(Ordering::AcqRel, Ordering::Acquire, unless_ended);
    }

    /// Only the first end counts. The session's next turn does the rest.
    pub fn end(&self, error: Error) {
        self.end.get_or_init(|| error);
        self.phase.swap(Phase::Ended as u8, Ordering::AcqRel);
    }

    /// Whether nothing more will be granted, flushed or released.
    #[inline]
    pub fn has_halted(&self) -> bool {
        self.phase() >= Phase::Abandoning
    }

    /// Until when the session's holds may be trusted.
    #[inline]
    pub fn valid_until(&self) -> Time {
        Time(if self.has_halted() { 0 } else { self.lease_end.load(Ordering::Acquire) })
    }

    pub(super) fn extend_lease(&self, end: Time) {
        self.lease_end.fetch_max(end.0, Ordering::AcqRel);
    }

    /// Whether the lease lasts. Callers judge that themselves, since after a pause they may run
    /// before the session's next turn. It reads the precise clock only if it must.
    #[inline(always)]
    pub fn lasts(&self, tick: CoarseTime, now: impl FnOnce() -> Time) -> bool {
        self.ample_in.load(Ordering::Relaxed) == tick.0.get() || self.lasts_precisely(tick, now())
    }

    #[cold]
    fn lasts_precisely(&self, tick: CoarseTime, now: Time) -> bool {
        let end = self.valid_until();
        if now + CoarseTime::LENGTH_MAX < end {
            self.ample_in.store(tick.0.get(), Ordering::Relaxed);
        }
        now < end
    }

    /// For new requests and claims.
    #[inline]
    pub fn check_open(&self) -> Result<(), Error> {
        if self.phase() <= Phase::Open { Ok(()) } else { Err(self.error()) }
    }

    /// For work that may go on while the guards drain.
    #[inline]
    pub fn check_alive(&self) -> Result<(), Error> {
        if self.phase() <= Phase::Draining { Ok(()) } else { Err(self.error()) }
    }

    /// Why a session that is no longer open takes no more.
    #[cold]
    pub fn error(&self) -> Error {
        // The phase is read first, or an end between the two reads would pass for a clean one.
        match (self.phase(), self.end.get()) {
            (_, Some(error)) => error.clone(),
            (Phase::Abandoning, None) => Error::Lost,
            (_, None) => Error::Closed,
        }
    }
}

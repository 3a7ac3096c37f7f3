//! What the caches of one session share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::task::Waker;

use super::Admission;
use super::cells::{Cells, Seat};
use crate::client::Error;
use crate::client::core::{Phase, Standing};
use crate::model::{CoarseTime, LockId, Mode, Time, Token};

#[derive(Clone, Copy, Debug)]
pub struct CacheTerms {
    /// Idle locks, in all.
    pub capacity: usize,
    pub has_flush_hook: bool,
    pub has_invalidate_hook: bool,
}

pub struct Caches {
    pub terms: CacheTerms,
    pub standing: Arc<Standing>,
    pub(super) cells: Cells,
    /// Woken when there may be a chore to start, or no more ever.
    pub(super) chore_waker: Waker,
    pub(super) counts: Counts,
}

/// They change often, so they lie apart from what every cached lock reads.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Counts {
    pub idle_locks: AtomicUsize,
    pub running_chores: AtomicUsize,
    guard_ids: AtomicU64,
}

impl Caches {
    pub fn new(terms: CacheTerms, standing: Arc<Standing>, chore_waker: Waker) -> Self {
        let cells = Cells::new(terms.capacity);
        Self { terms, standing, cells, chore_waker, counts: Counts::default() }
    }

    /// Takes a cached lock, if nothing else need happen. It writes to that lock's word alone.
    #[inline(always)]
    pub fn enter(
        &self,
        lock: LockId,
        mode: Mode,
        tick: CoarseTime,
        now: impl FnOnce() -> Time,
    ) -> Option<(Seat, Token)> {
        let may_enter = self.standing.is(Phase::Open) && self.standing.lasts(tick, now);
        if may_enter { self.cells.enter(lock, mode) } else { None }
    }

    /// Its counterpart. If it fails, the lock's cache has the guard, which must leave there.
    #[inline(always)]
    pub fn leave(&self, seat: Seat) -> bool {
        self.cells.leave(seat)
    }

    /// What a queued request's answer is worth when it is taken, which may be after the session's end.
    #[inline]
    pub fn collect(&self, answer: Result<Admission, Error>) -> Result<Admission, Error> {
        answer.and_then(|admission| self.standing.check_alive().map(|()| admission))
    }

    /// Names a guard that waits for its recall. None is zero.
    pub fn new_guard_id(&self) -> u64 {
        self.counts.guard_ids.fetch_add(1, Ordering::Relaxed) + 1
    }
}

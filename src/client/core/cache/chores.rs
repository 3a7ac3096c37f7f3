//! What the hooks do before a hold comes down: which lock is next, and what follows from the outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::entry::StepDown;
use super::{Cache, Slot, Timer};
use crate::client::Error;
use crate::client::core::Lanes;
use crate::client::core::lane::Hold;
use crate::model::limits::{
    FLUSH_BACKOFF_MAX, FLUSH_BACKOFF_MIN, FLUSH_FAILURES_REPORTED, FLUSHES_IN_FLIGHT_MAX,
};
use crate::model::{ByteRange, LockId, Mode, Time, Token};

/// What a [flush hook](crate::ClientBuilder::on_flush) is to write to storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flush {
    /// The lock.
    pub lock: LockId,
    /// The bytes to write. Guards may stand on others meanwhile, so leave those alone.
    pub range: ByteRange,
    /// The fencing token to write with.
    pub token: Token,
    /// The mode that is held until the flush succeeds: PW or EX.
    pub mode: Mode,
    /// The mode that is to remain, or `None` for a release. A later recall may lower it further,
    /// with no second flush.
    pub keep: Option<Mode>,
}

/// What an [invalidation hook](crate::ClientBuilder::on_invalidate) is to drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invalidation {
    /// The lock.
    pub lock: LockId,
    /// The bytes to drop.
    pub range: ByteRange,
    /// The mode that is held until the hook succeeds: PR, PW or EX.
    pub mode: Mode,
    /// The mode that is to remain, under which nothing may be cached, or `None` for a release.
    pub keep: Option<Mode>,
}

/// A call of a hook. Its outcome goes to [`Cache::finish_chore`].
#[derive(Clone, Copy, Debug)]
pub enum Chore {
    Flush(Flush),
    Invalidate(Invalidation),
}

impl Chore {
    pub(super) fn new(
        kind: ChoreKind,
        lock: LockId,
        range: ByteRange,
        hold: Hold,
        step: Option<StepDown>,
    ) -> Self {
        let Hold { token, mode, .. } = hold;
        let keep = step.map_or(Some(mode), |step| step.keep);
        match kind {
            ChoreKind::Flush => Self::Flush(Flush { lock, range, token, mode, keep }),
            ChoreKind::Invalidate => Self::Invalidate(Invalidation { lock, range, mode, keep }),
        }
    }

    pub fn lock(&self) -> LockId {
        let (Self::Flush(Flush { lock, .. }) | Self::Invalidate(Invalidation { lock, .. })) = *self;
        lock
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChoreKind {
    Flush,
    Invalidate,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ChoreStage {
    #[default]
    None,
    Queued(Rank),
    Running(ChoreKind),
    /// It has failed, and is retried at this time.
    BackingOff(Time),
}

impl ChoreStage {
    #[inline]
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running(_))
    }
}

/// Locks that someone waits for go first, so that a recall is not stuck behind evictions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    unawaited: bool,
    serial: u64,
}

#[derive(Default)]
pub struct Chores {
    /// At most one per lock.
    queue: BTreeMap<Rank, Slot>,
    serial: u64,
    pub failure: Option<Error>,
}

/// Starts the most urgent chore. The caches take turns, and `last` is the one that had the last.
/// Each must [observe](Cache::observe) the lease as it is reached.
pub fn next_chore(caches: &mut impl Lanes<Part = Cache>, last: &mut usize) -> Option<Chore> {
    let (first, count) = (*last + 1, caches.count());
    [true, false].into_iter().find_map(|awaited_only| {
        (first..first + count).map(|turn| turn % count).find_map(|shard| {
            caches.with(shard, |cache| cache.start_chore(awaited_only)).inspect(|_| *last = shard)
        })
    })
}

impl Cache {
    fn start_chore(&mut self, awaited_only: bool) -> Option<Chore> {
        let running = &self.caches.counts.running_chores;
        let has_room = running.load(Ordering::Acquire) < FLUSHES_IN_FLIGHT_MAX;
        let may_start = has_room && self.is_trusted && !self.lane.standing.has_halted();
        loop {
            let next = self.chores.queue.first_entry().filter(|_| may_start);
            let slot = next.filter(|it| !awaited_only || !it.key().unawaited)?.remove();
            let next = match self.entries[slot].ranges {
                Some(_) => self.start_range_chore(slot),
                None => self.whole_chore(slot),
            };
            let Some((kind, chore)) = next else {
                self.retry_chore(slot);
                continue;
            };
            self.entries[slot].chore = ChoreStage::Running(kind);
            self.caches.counts.running_chores.fetch_add(1, Ordering::AcqRel);
            return Some(chore);
        }
    }

    fn whole_chore(&mut self, slot: Slot) -> Option<(ChoreKind, Chore)> {
        let hold = self.hold(slot).expect("a chore is for a hold");
        let entry = &self.entries[slot];
        let step = entry.view().step_down_due(&hold);
        let kind = entry.view().chore_due(&hold, step)?;
        Some((kind, Chore::new(kind, entry.lock, ByteRange::WHOLE, hold, step)))
    }

    pub fn finish_chore(&mut self, lock: LockId, outcome: Result<(), Arc<str>>, now: Time) {
        let running = self.caches.counts.running_chores.fetch_sub(1, Ordering::AcqRel);
        if running == FLUSHES_IN_FLIGHT_MAX {
            self.wake_for_chores();
        }
        let slot = self.entries.find(lock).expect("a chore keeps its entry");
        let entry = &mut self.entries[slot];
        let stage = std::mem::replace(&mut entry.chore, ChoreStage::None);
        let failures = std::mem::take(&mut entry.notes.chore_failures);
        entry.ranges.iter_mut().for_each(|ranges| ranges.finish_chore(outcome.is_ok()));
        match (outcome, stage) {
            (Err(cause), _) => self.back_off(slot, failures, cause, now),
            (Ok(()), ChoreStage::Running(ChoreKind::Flush)) => entry.notes.written_under = None,
            (Ok(()), _) => entry.notes.is_read = false,
        }
        self.advance(slot);
    }

    fn back_off(&mut self, slot: Slot, earlier_failures: u32, cause: Arc<str>, now: Time) {
        let pause = FLUSH_BACKOFF_MIN.saturating_mul(2_u32.saturating_pow(earlier_failures));
        let (entry, retry_at) = (&mut self.entries[slot], now + pause.min(FLUSH_BACKOFF_MAX));
        entry.chore = ChoreStage::BackingOff(retry_at);
        entry.notes.chore_failures = earlier_failures.saturating_add(1);
        self.timers.insert((retry_at, slot, Timer::RetryChore));
        if entry.notes.chore_failures >= FLUSH_FAILURES_REPORTED {
            let error = Error::FlushFailed { lock: entry.lock, cause };
            self.fail_confirmers(slot, &error);
            (self.chores.failure, self.lane.calls) = (Some(error), true);
        }
    }

    pub(super) fn retry_chore(&mut self, slot: Slot) {
        self.entries[slot].chore = ChoreStage::None;
        self.advance(slot);
    }

    pub(super) fn schedule_chore(&mut self, slot: Slot, is_awaited: bool) {
        let unawaited = !is_awaited;
        match self.entries[slot].chore {
            ChoreStage::None => {}
            ChoreStage::Queued(rank) if rank.unawaited && !unawaited => self.unschedule_chore(slot),
            _ => return,
        }
        self.chores.serial += 1;
        let rank = Rank { unawaited, serial: self.chores.serial };
        self.chores.queue.insert(rank, slot);
        self.entries[slot].chore = ChoreStage::Queued(rank);
        if self.chores.queue.len() == 1 {
            self.wake_for_chores();
        }
    }

    /// Calls a chore off, unless it is running.
    #[inline]
    pub(super) fn unschedule_chore(&mut self, slot: Slot) {
        match self.entries[slot].chore {
            ChoreStage::None | ChoreStage::Running(_) => return,
            ChoreStage::Queued(rank) => _ = self.chores.queue.remove(&rank),
            ChoreStage::BackingOff(at) => _ = self.timers.remove(&(at, slot, Timer::RetryChore)),
        }
        self.entries[slot].chore = ChoreStage::None;
    }

    pub(super) fn wake_for_chores(&mut self) {
        self.lane.woken.push(self.caches.chore_waker.clone());
    }
}

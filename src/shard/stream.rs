//! The stream of a shard's changes to its standby (R7).
//!
//! Once the standby has caught up, nothing leaves the shard, for a session or for the roster, until
//! the standby has the changes that came before. So whatever anyone has been told, and whatever
//! the record says, follows from the standby's table. The exception is a plain release, which gives
//! nobody anything: it is confirmed at once, and goes with the next batch.

use std::collections::VecDeque;
use std::time::Duration;

use super::Shard;
use super::describe::Undescribed;
use super::members::Slot;
use crate::model::limits::{STREAM_BYTES_MAX, STREAM_BYTES_PAUSE, STREAM_RELEASE_DELAY};
use crate::model::{ByteRange, Life, LockId, Time};
use crate::roster::mail::Report;
use crate::transport::{Outbox, PeerId};
use crate::wire::change::Change;
use crate::wire::standby::Changes;
use crate::wire::{Fault, Frame, Message, Ranged};

/// Entries described in one turn, at most. A small table takes a few turns too, so that changes
/// come between its slices in every test.
const SLICE_ENTRIES_MAX: usize = 1024;
const SLICES_MIN: usize = 4;
/// Connecting to every shard takes longer than answering one.
const CONNECTING_PATIENCES: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Awaited,
    Up(PeerId),
    Lost,
}

pub struct Stream {
    life: Life,
    patience: Duration,
    link: Link,
    /// None from when all locks have been described.
    undescribed: Option<Undescribed>,
    /// For the next batch.
    changes: Vec<u8>,
    /// How many of those bytes are plain releases, and when they go though nothing else does.
    release_bytes: usize,
    releases_due: Time,
    /// Bytes, since the welcome.
    sent: u64,
    applied: u64,
    /// When the standby counts as silent.
    overdue_at: Time,
    /// Each with the `applied` that it waits for.
    reports: VecDeque<(u64, Report)>,
}

impl Stream {
    pub fn new(life: Life, patience: Duration, now: Time) -> Self {
        Self {
            life,
            patience,
            link: Link::Awaited,
            undescribed: Some(Undescribed::ALL),
            changes: Vec::new(),
            release_bytes: 0,
            releases_due: Time::NEVER,
            sent: 0,
            applied: 0,
            overdue_at: now + CONNECTING_PATIENCES * patience,
            reports: VecDeque::new(),
        }
    }

    pub fn is_withholding(&self) -> bool {
        self.undescribed.is_none()
    }

    /// Whether work that can wait should.
    pub fn is_congested(&self) -> bool {
        self.sent - self.applied > STREAM_BYTES_PAUSE
    }

    pub fn deadline(&self) -> Time {
        self.overdue_at.min(self.releases_due)
    }

    pub fn poll_report(&mut self) -> Option<Report> {
        self.reports.front().filter(|(needed, _)| *needed <= self.applied)?;
        self.reports.pop_front().map(|(_, report)| report)
    }

    pub fn handle_applied(&mut self, applied: u64, now: Time) -> Result<(), Fault> {
        if !(self.applied + 1..=self.sent).contains(&applied) {
            return Err(Fault::OutOfOrder);
        }
        self.applied = applied;
        self.overdue_at = if applied < self.sent { now + self.patience } else { Time::NEVER };
        Ok(())
    }

    /// What is withheld stays so, until the roster has removed the standby from the record.
    pub fn lose(&mut self) {
        if std::mem::replace(&mut self.link, Link::Lost) != Link::Lost {
            self.overdue_at = Time::NEVER;
            self.reports.push_front((0, Report::StandbyLost(self.life)));
        }
    }

    fn peer(&self) -> Option<PeerId> {
        if let Link::Up(peer) = self.link { Some(peer) } else { None }
    }

    /// Whether the next batch can wait, if nothing else is to go.
    fn may_wait(&mut self, now: Time) -> bool {
        if self.release_bytes > 0 {
            self.releases_due = self.releases_due.min(now + STREAM_RELEASE_DELAY);
        }
        self.changes.len() == self.release_bytes && now < self.releases_due
    }

    fn clear(&mut self) {
        self.changes.clear();
        self.changes.shrink_to(STREAM_BYTES_PAUSE as usize);
        (self.release_bytes, self.releases_due) = (0, Time::NEVER);
    }

    fn send(&mut self, now: Time, out: &mut Outbox) {
        if self.peer().is_some() || self.is_withholding() {
            self.sent += (Frame::BYTES + self.changes.len()) as u64;
        }
        if let Some(peer) = self.peer() {
            Changes { frames: &self.changes, is_whole: self.is_withholding() }.encode(out.to(peer));
            self.overdue_at = self.overdue_at.min(now + self.patience);
        }
        self.clear();
    }
}

impl Shard {
    #[inline(always)]
    pub(super) fn stream_change(&mut self, change: Change) {
        if let Some(stream) = &mut self.stream {
            change.encode(&mut stream.changes);
        }
    }

    #[inline(always)]
    pub(super) fn stream_plain_release(&mut self, lock: LockId, slot: Slot) {
        if let Some(stream) = &mut self.stream {
            Change::NoHold(lock, slot.into()).encode(&mut stream.changes);
            stream.release_bytes += Frame::BYTES;
        }
    }

    #[inline(always)]
    pub(super) fn stream_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(stream) = &mut self.stream {
            write(&mut stream.changes);
        }
    }

    #[inline(always)]
    pub(super) fn stream_range_change(&mut self, range: ByteRange, change: Change) {
        self.stream_with(|changes| Ranged::new(range, change).encode_in_full(changes));
    }

    #[inline(always)]
    pub(super) fn stream_plain_range_release(
        &mut self,
        lock: LockId,
        range: ByteRange,
        slot: Slot,
    ) {
        if let Some(Stream { changes, release_bytes, .. }) = self.stream.as_deref_mut() {
            let before = changes.len();
            Ranged::new(range, Change::NoHold(lock, slot.into())).encode_in_full(changes);
            *release_bytes += changes.len() - before;
        }
    }

    /// Takes the connection of the standby that the roster has chosen, once.
    pub(super) fn link_standby(&mut self, life: Life, peer: PeerId) -> Result<(), Fault> {
        let is_awaited = |it: &mut Box<Stream>| it.life == life && it.link == Link::Awaited;
        let mut stream = self.stream.take_if(is_awaited).ok_or(Fault::OutOfOrder)?;
        (stream.link, stream.overdue_at) = (Link::Up(peer), Time::NEVER);
        stream.clear();
        self.describe_members(&mut stream.changes);
        self.stream = Some(stream);
        Ok(())
    }

    /// The record names the standby no more.
    pub(super) fn grant_alone(&mut self, out: &mut Outbox) {
        self.unlink_standby(out);
        let stream = self.stream.take().expect("the roster ends only what it has begun");
        self.reports.put_back(stream.reports.into_iter().map(|(_, report)| report));
        out.stop_withholding();
    }

    fn unlink_standby(&mut self, out: &mut Outbox) {
        let Some(stream) = &mut self.stream else { return };
        let peer = stream.peer();
        stream.lose();
        peer.inspect(|&peer| self.hang_up(peer, out));
    }

    /// Ends a turn, and says whether the next has more to describe.
    #[inline(never)]
    pub(super) fn send_changes(&mut self, out: &mut Outbox) -> bool {
        let (now, mut stream) = (self.clock.now(), self.stream.take().expect("the caller checked"));
        let was_withholding = stream.is_withholding();
        let has_more = self.catch_up_standby(&mut stream, out);
        let reports = Vec::from_iter(self.reports.take());
        let is_due = !stream.may_wait(now) || !reports.is_empty() && !stream.changes.is_empty();
        if is_due || stream.is_withholding() != was_withholding {
            stream.send(now, out);
        }
        let needed = if stream.is_withholding() { stream.sent } else { 0 };
        stream.reports.extend(reports.into_iter().map(|report| (needed, report)));
        out.release(needed, stream.applied);
        let is_unread = stream.peer().is_some_and(|peer| out.is_behind(peer));
        let is_given_up = now >= stream.overdue_at && !is_unread
            || stream.sent - stream.applied > STREAM_BYTES_MAX;
        self.stream = Some(stream);
        if is_given_up {
            self.unlink_standby(out);
        }
        has_more
    }

    fn catch_up_standby(&mut self, stream: &mut Stream, out: &mut Outbox) -> bool {
        let is_ready = stream.peer().is_some() && !stream.is_congested() && self.is_certain();
        let Some(rest) = stream.undescribed.filter(|_| is_ready) else { return false };
        let count = SLICE_ENTRIES_MAX.min(1 + self.locks.table.len() / SLICES_MIN);
        stream.undescribed = self.describe_locks(rest, count, &mut stream.changes);
        if stream.is_withholding() {
            self.members.iter().filter_map(|(_, it)| it.peer).for_each(|peer| out.withhold(peer));
            self.reports.push(Report::StandbyCaughtUp(stream.life));
        }
        !stream.is_withholding()
    }
}

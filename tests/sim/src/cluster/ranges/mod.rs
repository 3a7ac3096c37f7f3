//! Model nodes that write overlapping, unaligned ranges through write-back caches.
//!
//! Each of a lock's first bytes has a version for its data, and its own fence. A node either asks
//! for ranges itself, as with `Connection`, or has users and hooks, as with `Client`. Some know only
//! whole locks. A copy reaches the backup at once, and a write may also reach the store again much later.

mod backup;
mod direct;
mod disks;
mod users;

use std::collections::BTreeSet;

use fastrand::Rng;
use heirlock::internals::client::core::{ClaimKey, Phase as SessionPhase};
use heirlock::{ByteRange, LockId, Mode, Token};

use super::stripe::{lock_id, number};
use super::{Cluster, Message, NodeIndex, Phase};
use crate::checks::{Checked, Version};
use crate::scenario::{BYTES, NodeSpec, PLACES_MAX, pick};
use backup::Recoveries;
pub use disks::{ByteWrite, Disks};
use users::Users;

/// What one life has.
pub struct Writer {
    knows_ranges: bool,
    /// By place: what it has acknowledged and not flushed, and under which token.
    dirty: [Option<(Version, Token)>; PLACES_MAX],
    /// By place: the last grant said `unrecovered` or `suspect`.
    flagged: [bool; PLACES_MAX],
    /// Without a cache: its unanswered requests, and the recalls that it has yet to heed.
    requests: usize,
    recalls: Vec<(LockId, ByteRange, Mode)>,
    users: Users,
    recoveries: Recoveries,
    inherited: Vec<ClaimKey>,
    /// Locks that it is to read once more.
    pub audits: BTreeSet<usize>,
}

impl Writer {
    pub fn new(spec: &NodeSpec, random: &mut Rng) -> Self {
        Self {
            knows_ranges: random.u8(..6) > 0,
            dirty: Default::default(),
            flagged: Default::default(),
            requests: 0,
            recalls: Vec::new(),
            users: Users::new(spec.cache.map_or(0, |cache| cache.users)),
            recoveries: Recoveries::default(),
            inherited: Vec::new(),
            audits: BTreeSet::new(),
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty.iter().any(Option::is_some)
    }

    pub fn has_requests(&self) -> bool {
        self.requests > 0
            || self.users.are_busy()
            || self.is_recovering()
            || !self.audits.is_empty()
    }

    fn is_recovering(&self) -> bool {
        self.recoveries.are_under_way() || !self.inherited.is_empty()
    }
}

/// The bytes of `range` that have data, each as its index among those of all locks.
fn places(lock: LockId, range: ByteRange) -> std::ops::Range<usize> {
    let [start, end] = [range.start(), range.end()].map(|it| it.min(BYTES as u64) as usize);
    number(lock) * BYTES + start..number(lock) * BYTES + end
}

impl Cluster {
    /// Runs a node whose client has had a turn.
    pub(super) fn run_writer(&mut self, index: NodeIndex) -> Checked {
        let (client, has_cache) = (self.life(index).client, self.has_cache(index));
        if has_cache {
            self.take_notices(index);
        } else {
            self.take_events(index)?;
        }
        let standing = self.world.session(client).standing().clone();
        if standing.is(SessionPhase::Ended) {
            return self.end_life(index, standing.error());
        }
        if standing.is(SessionPhase::Open) && self.life(index).session.is_none() {
            let (_, session) = self.world.session(client).identity().expect("it has joined");
            self.life(index).session = Some(session);
            self.disks.start_mirror(session, self.nodes[index].spec.protection);
        }
        let is_running = self.life(index).session.is_some() && !standing.has_halted();
        // A message that comes before the session does is put off, not lost.
        while let Some(message) = is_running.then(|| self.life(index).inbox.pop_front()).flatten() {
            match message {
                Message::Act => self.act_on_ranges(index)?,
                Message::Recover(failed) => self.claim_copies(index, failed),
                _ => self.finish_hook(index)?,
            }
        }
        if has_cache && is_running {
            self.poll_users(index)?;
            self.start_hooks(index)?;
        }
        self.world.flush(client);
        self.observe_ranges(index)?;
        let is_heir = !self.writer(index).inherited.is_empty();
        self.ambush_heir(index, is_heir);
        Ok(())
    }

    fn act_on_ranges(&mut self, index: NodeIndex) -> Checked {
        let pause = self.world.delay(self.scenario.think_time);
        self.remind(index, pause, Message::Act);
        self.flush_inherited(index)?;
        let is_busy = self.phase == Phase::Busy && !self.life(index).leaving;
        match self.has_cache(index) {
            true => self.act_as_range_user(index, is_busy)?,
            false => self.act_directly(index, is_busy)?,
        }
        let life = self.life(index);
        if life.leaving && !life.ended && !self.writer(index).is_recovering() {
            self.life(index).ended = true;
            self.close_writer(index)?;
        }
        Ok(())
    }

    fn close_writer(&mut self, index: NodeIndex) -> Checked {
        let client = self.life(index).client;
        if self.has_cache(index) {
            self.world.shared(client).with_common(|common| common.close()).discard();
            return Ok(());
        }
        for lock in (0..self.scenario.locks).map(lock_id) {
            self.flush_held(index, lock, ByteRange::WHOLE)?;
        }
        self.machine(index).close().expect("it was open");
        Ok(())
    }

    fn draw_range(&mut self, index: NodeIndex) -> (LockId, ByteRange) {
        let knows_ranges = self.writer(index).knows_ranges;
        let random = &mut self.world.random;
        let (lock, start) =
            (lock_id(random.usize(..self.scenario.locks)), random.u64(..BYTES as u64));
        let range = match random.u8(..12) {
            _ if !knows_ranges => ByteRange::WHOLE,
            0 => ByteRange::WHOLE,
            1 => (start..).into(),
            _ => (start..start + random.u64(1..=4)).into(),
        };
        (lock, range)
    }

    fn draw_mode(&mut self) -> Mode {
        let usual = [Mode::Exclusive, Mode::Exclusive, Mode::ProtectedRead, Mode::ProtectedWrite];
        let modes = if self.world.random.u8(..4) == 0 { &Mode::ALL[..] } else { &usual };
        pick(&mut self.world.random, modes)
    }

    fn writer(&mut self, index: NodeIndex) -> &mut Writer {
        self.life(index).writer.as_mut().expect("it writes ranges")
    }

    fn say(&mut self, index: NodeIndex, what: std::fmt::Arguments<'_>) {
        let client = self.life(index).client;
        self.world.note(format_args!("{client} {what}"));
    }
}

//! A server's locks outside its shards: on a standby, or between a stop and the next start
//! (R6, R7). A replica only keeps what it is told. The rules apply when a shard loads it.

mod holds;
mod ranges;
pub mod saved;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use crate::model::{ClusterId, Epoch, LockId, SessionId, Value};
use crate::wire::change::{Caveats, Change, Holding, MemberNumber, Remains, Waiting};
use crate::wire::standby::Changes;
use crate::wire::{Fault, Message, Ranged, split_frame};
use holds::Holds;
use ranges::Ranges;

/// One shard's locks.
pub struct Replica {
    /// By number.
    members: Vec<Option<(SessionId, Caveats)>>,
    holds: Holds,
    pub remnants: BTreeMap<(LockId, MemberNumber), Remains>,
    pub queues: BTreeMap<LockId, VecDeque<Waiting>>,
    pub values: BTreeMap<LockId, Value>,
    pub ranges: Ranges,
    is_whole: bool,
}

impl Replica {
    /// `seed` keys its table.
    pub fn new(seed: u64) -> Self {
        let (members, remnants, queues, values, ranges) = Default::default();
        Self { members, holds: Holds::new(seed), remnants, queues, values, ranges, is_whole: false }
    }

    /// After an error it is of no use.
    pub fn apply(&mut self, Changes { mut frames, is_whole }: Changes) -> Result<(), Fault> {
        self.is_whole = false;
        while !frames.is_empty() {
            let mut run = self.holds.prefetch(frames);
            while run > 0 {
                let (frame, body) = split_frame(&mut frames).ok_or(Fault::Malformed)?;
                match frame.is_ranged() {
                    true => self.ranges.change(Ranged::decode(frame, body)?)?,
                    false => self.change(Change::decode(frame, body)?),
                }
                run = if frames.is_empty() { 0 } else { run - 1 };
            }
        }
        self.is_whole = is_whole;
        Ok(())
    }

    #[inline(always)]
    fn change(&mut self, change: Change) {
        match change {
            Change::Member(number, session, caveats) => {
                let index = usize::from(number.get());
                self.members.resize(self.members.len().max(index + 1), None);
                self.members[index] = Some((session, caveats));
            }
            Change::Hold(lock, holding) => self.holds.set(lock, holding),
            Change::NoHold(lock, member) => self.holds.remove(lock, member),
            Change::Waiter(lock, waiting, behind) => {
                let queue = self.queues.entry(lock).or_default();
                let place = behind.and_then(|behind| place_of(behind, queue));
                queue.insert(place.unwrap_or(queue.len()), waiting);
            }
            Change::NoWaiter(lock, member) => {
                let Some(queue) = self.queues.get_mut(&lock) else { return };
                place_of(member, queue).and_then(|place| queue.remove(place));
                if queue.is_empty() {
                    self.queues.remove(&lock);
                }
            }
            Change::NoWaiters(lock) => _ = self.queues.remove(&lock),
            Change::Remnant(lock, remains) => {
                _ = self.remnants.insert((lock, remains.from), remains)
            }
            Change::NoRemnant(lock, from) => _ = self.remnants.remove(&(lock, from)),
            Change::Value(lock, Some(&value)) => _ = self.values.insert(lock, value),
            Change::Value(lock, None) => _ = self.values.remove(&lock),
        }
    }

    /// Whether it has caught up with its shard.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// By number, from zero.
    pub fn sessions(&self) -> impl Iterator<Item = Option<SessionId>> {
        self.members.iter().map(|member| member.map(|(session, _)| session))
    }

    pub fn holds(&self) -> impl Iterator<Item = (LockId, Holding)> {
        self.holds.iter()
    }

    /// Roughly.
    pub fn bytes(&self) -> usize {
        let entries = self.remnants.len() + self.queues.len() + self.values.len();
        self.holds.bytes() + self.ranges.bytes() + 100 * entries
    }
}

/// The largest table that a server with so much memory for locks takes over with. A table and the
/// shards that load it are both in memory for a moment.
/// A named space has the same limit on every server, and must be able to move however full it is.
pub fn table_bytes_max(space: crate::model::SpaceName, memory: usize) -> usize {
    if space.is_default() { memory / 2 } else { memory.saturating_mul(4) }
}

fn place_of(member: MemberNumber, queue: &VecDeque<Waiting>) -> Option<usize> {
    queue.iter().position(|waiting| waiting.member == member)
}

/// Which record a table goes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    /// The record has had at least so many.
    pub writes: u64,
}

/// All of a server's locks, with every grant that it has sent in its epoch, and will ever send.
pub struct PassedTable {
    pub stamp: Stamp,
    /// Each is whole.
    pub shards: Vec<Replica>,
}

impl PassedTable {
    /// What any shard says of a session goes for all, since the successor's shards may differ.
    pub fn caveats(&self) -> BTreeMap<SessionId, Caveats> {
        let mut all = BTreeMap::new();
        for &(session, caveats) in self.shards.iter().flat_map(|it| &it.members).flatten() {
            *all.entry(session).or_default() |= caveats;
        }
        all
    }

    pub fn bytes(&self) -> usize {
        self.shards.iter().map(Replica::bytes).sum()
    }
}

impl fmt::Debug for PassedTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stamp.fmt(formatter)
    }
}

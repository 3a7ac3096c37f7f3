//! Everything that a shard knows about one lock.

mod holds;
mod pool;
mod queue;
mod recalls;
mod slot_map;

use super::clock::Tenths;
use super::members::{Owner, Slot};
use crate::model::{LockId, Mode, ModeSet, SessionId, Time, Token, Value};
use crate::record::MarkKind;
use crate::wire::Ask;
pub use holds::{Holders, Holds, Sharers};
use pool::Pool;
pub use queue::Queue;
use queue::Queued;
pub use recalls::Recalls;

/// Packed, so that a lock with one holder fits a 40-byte table entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct Hold {
    pub token: Token,
    pub since: Tenths,
    pub owner: Owner,
    pub mode: Mode,
    pub recalls: Recalls,
}

const _: () = assert!(size_of::<Option<Hold>>() == 18);

impl Hold {
    #[inline]
    pub fn new(owner: Owner, mode: Mode, token: Token, since: Tenths) -> Self {
        Self { token, since, owner, mode, recalls: Recalls::NONE }
    }

    pub fn lowered_to(self, mode: Mode) -> Self {
        Self { mode, recalls: self.recalls.blocked_by(mode), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    pub owner: Owner,
    pub mode: Mode,
    pub want_value: bool,
    /// Its owner held the lock above NL when it asked, so it may be in another's way.
    pub is_upgrade: bool,
    pub since: Time,
}

impl Waiter {
    pub fn new(owner: Owner, ask: Ask, held: Option<Hold>, since: Time) -> Self {
        let is_upgrade = held.is_some_and(|hold| hold.mode != Mode::Null);
        Self { owner, mode: ask.mode, want_value: ask.want_value, is_upgrade, since }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub owner: Owner,
    pub from: SessionId,
    pub mode: Mode,
    pub since: Time,
}

/// A failed session's hold, for as long as its backup may take it over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Orphan {
    pub mode: Mode,
    /// It has had an heir, so `done` does not speak for it (B4).
    pub claimed: bool,
}

/// What one failure has left on a lock. It outlasts both mark and orphan while the recovery is
/// open, because ordinary requests still queue then (B2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedHold {
    pub from: Slot,
    pub marked: bool,
    /// Stays while there is an heir, to go back to if the heir does not settle (B7).
    pub orphan: Option<Orphan>,
    pub heir: Option<Hold>,
    /// Its heir has failed, so the recovery's reprieve covers it (B7).
    pub reprieved: bool,
    /// As what the mark has been reported for the record (R4).
    pub recorded: Option<MarkKind>,
    /// It is a provisional mark from the record, and may have been settled since.
    pub in_doubt: bool,
}

impl FailedHold {
    pub fn mark(from: Slot) -> Self {
        let (orphan, heir, reprieved, recorded, in_doubt) = Default::default();
        Self { from, marked: true, orphan, heir, reprieved, recorded, in_doubt }
    }
}

/// Where the holds and requests of all locks lie.
#[derive(Default)]
pub struct Pools {
    pub holds: Pool<Hold>,
    pub waiters: Pool<Queued>,
}

/// What the holds know of the queue, so that they are gone through only when that changes (G4).
#[derive(Clone, Copy, Debug, Default)]
pub struct Announced {
    /// No hold has any other mode as awaited.
    pub to_some: ModeSet,
    /// Each hold that blocks one of these has it as awaited, unless only its own session waits.
    pub to_all: ModeSet,
}

#[derive(Debug)]
pub struct Lock {
    pub id: LockId,
    /// The ordinary holds, at most one per session.
    pub holds: Holds,
    /// The queue (G2), with at most one request per session.
    pub waiters: Queue,
    pub announced: Announced,
    pub claims: Vec<Claim>,
    pub failed_holds: Vec<FailedHold>,
    pub value: Option<Value>,
}

impl Lock {
    #[inline]
    pub fn new(id: LockId) -> Self {
        let (holds, waiters, announced, claims, failed_holds) = Default::default();
        Self { id, holds, waiters, announced, claims, failed_holds, value: None }
    }

    /// The conflict test: whether `mode` fits beside all holds but the ordinary one of `asker`.
    /// An inherited hold counts as another session's, also against the heir's own requests (B3).
    #[inline]
    pub fn admits(&self, mode: Mode, asker: Option<Slot>) -> bool {
        self.holds.modes(asker).fits(mode) && self.inherited().all(|heir| heir.mode.fits(mode))
    }

    /// Those of every hold, request and claim.
    pub fn owners(&self, pools: &Pools) -> impl Iterator<Item = Owner> {
        let holds = self.holds.iter(&pools.holds).chain(self.inherited().copied());
        let waiters = self.waiters.iter_from(&pools.waiters, self.waiters.first());
        let claimants = self.claims.iter().map(|claim| claim.owner);
        holds.map(|hold| hold.owner).chain(waiters.map(|waiter| waiter.owner)).chain(claimants)
    }

    pub fn claim_of(&self, slot: Slot, from: SessionId) -> Option<usize> {
        self.claims.iter().position(|claim| claim.owner.slot == slot && claim.from == from)
    }

    pub fn failed_hold_of(&self, from: Slot) -> Option<usize> {
        self.failed_holds.iter().position(|failed| failed.from == from)
    }

    pub fn inherited(&self) -> impl Iterator<Item = &Hold> {
        self.failed_holds.iter().filter_map(|failed| failed.heir.as_ref())
    }

    pub fn is_marked(&self) -> bool {
        self.failed_holds.iter().any(|failed| failed.marked)
    }

    /// Whether it has a holder or a waiter, and with that a value block (G7).
    pub fn is_in_use(&self) -> bool {
        !self.holds.is_empty() || !self.waiters.is_empty() || self.inherited().next().is_some()
    }

    /// Whether a request or a claim waits on it.
    #[inline]
    pub fn is_contended(&self) -> bool {
        !self.waiters.is_empty() || !self.claims.is_empty()
    }
}

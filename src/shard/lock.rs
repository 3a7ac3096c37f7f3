//! Everything that a shard knows about one lock.

use std::collections::VecDeque;

use super::clock::Tenths;
use super::members::{Owner, Slot};
use crate::model::{LockId, Mode, ModeSet, SessionId, Time, Token, Value};

/// Packed, so that a lock with one holder fits a 40-byte table entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct Hold {
    pub token: Token,
    pub since: Tenths,
    pub owner: Owner,
    pub mode: Mode,
    /// The modes that it has been recalled for and still blocks (G4).
    pub recalled: ModeSet,
}

impl Hold {
    #[inline]
    pub fn new(owner: Owner, mode: Mode, token: Token, since: Tenths) -> Self {
        Self { token, since, owner, mode, recalled: ModeSet::EMPTY }
    }

    pub fn lower_to(&mut self, mode: Mode) {
        self.mode = mode;
        self.recalled = self.recalled.blocked_by(mode);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    pub owner: Owner,
    pub mode: Mode,
    pub want_value: bool,
    /// False spares the search for its owner's hold.
    pub may_upgrade: bool,
    pub since: Time,
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub owner: Owner,
    pub from: SessionId,
    pub mode: Mode,
    pub since: Time,
}

/// A failed session's hold, for as long as its backup may take it over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl FailedHold {
    pub fn mark(from: Slot) -> Self {
        Self { from, marked: true, orphan: None, heir: None, reprieved: false }
    }

    /// As a claim leaves it.
    pub fn inherited(from: Slot, heir: Hold) -> Self {
        Self {
            orphan: Some(Orphan { mode: heir.mode, claimed: true }),
            heir: Some(heir),
            ..Self::mark(from)
        }
    }
}

#[derive(Debug)]
pub struct Lock {
    pub id: LockId,
    /// The ordinary holds, at most one per session.
    pub holds: Vec<Hold>,
    /// The queue (G2), with at most one request per session.
    pub waiters: VecDeque<Waiter>,
    pub claims: Vec<Claim>,
    pub failed_holds: Vec<FailedHold>,
    pub value: Option<Value>,
}

impl Lock {
    pub fn new(id: LockId) -> Self {
        let (holds, claims, failed_holds) = Default::default();
        Self { id, holds, waiters: VecDeque::new(), claims, failed_holds, value: None }
    }

    pub fn hold_of(&self, slot: Slot) -> Option<usize> {
        self.holds.iter().position(|hold| hold.owner.slot == slot)
    }

    pub fn waiter_of(&self, slot: Slot) -> Option<usize> {
        self.waiters.iter().position(|waiter| waiter.owner.slot == slot)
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

    /// The modes of all holds but the ordinary one of `except`. An inherited hold counts as
    /// another session's, also against the heir's own requests (B3).
    pub fn modes_held(&self, except: Option<Slot>) -> ModeSet {
        let others = self.holds.iter().filter(|hold| Some(hold.owner.slot) != except);
        others.chain(self.inherited()).map(|hold| hold.mode).collect()
    }

    pub fn is_marked(&self) -> bool {
        self.failed_holds.iter().any(|failed| failed.marked)
    }

    /// Whether it has a holder or a waiter, and with that a value block (G7).
    pub fn is_in_use(&self) -> bool {
        !self.holds.is_empty() || !self.waiters.is_empty() || self.inherited().next().is_some()
    }

    /// Whether there is nothing to it but its ordinary holds.
    pub fn is_plain(&self) -> bool {
        self.waiters.is_empty()
            && self.claims.is_empty()
            && self.failed_holds.is_empty()
            && self.value.is_none()
    }

    /// Drops an ordinary hold that was not released properly. A writer may have changed what the
    /// value block describes (G7).
    pub fn drop_hold(&mut self, index: usize) -> Hold {
        let hold = self.holds.swap_remove(index);
        self.value.take_if(|_| hold.mode.is_dirty());
        hold
    }
}

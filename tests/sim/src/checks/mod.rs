//! One small checker per invariant. They see what clients believe, what leaves the shards, the
//! durable record and the store, and nothing inside the server.

mod backup_first;
mod data;
mod exclusion;
mod knowledge;
mod members;
mod orders;
mod periods;
mod values;

use std::fmt;

pub use backup_first::BackupFirst;
pub use data::{Acknowledged, Version};
pub use exclusion::{Beliefs, Tokens};
pub use knowledge::Knowledge;
pub use members::Watched;
pub use orders::Orders;
pub use periods::Periods;
pub use values::Values;

/// What must always be so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// No two clients believe in conflicting valid holds.
    Exclusion,
    /// A lock's tokens only rise.
    Tokens,
    /// No ordinary request is granted ahead of the backup while a recovery is open.
    BackupFirst,
    /// No recovery period runs out while no server hears from anyone.
    Periods,
    /// No acknowledged write is lost without a word, and none at all in a gentle run.
    Data,
    /// A client that has seen more than the record proves it old, no other does, and no claim or
    /// open recovery outlives a restore.
    Restore,
    /// Knowledge is lost only if a server stopped before it could record the marks.
    Knowledge,
    /// A server that has been passed a table has no grace.
    Succession,
    /// An operator's order that has been confirmed outlasts the server.
    Orders,
    /// A guard finds the value and the flags that a fresh grant would have.
    Freshness,
    /// No hold comes down before the hooks have dealt with what was cached under it, and none
    /// runs beside a guard that could undo its work.
    Hooks,
    /// Once faults stop every request is answered, and once everyone closes nothing is left.
    Liveness,
    /// Neither side panics or finds fault with the other's frames.
    Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

pub type Checked = Result<(), Violation>;

impl Invariant {
    pub(crate) fn broken(self, detail: String) -> Checked {
        Err(Violation { invariant: self, detail })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.invariant, self.detail)
    }
}

//! A session's side of the protocol, with no I/O, no clock and no randomness of its own.
//!
//! |  | on the wire | for a [`Client`](crate::Client)'s local users |
//! |---|---|---|
//! | the session | [`Session`]: lease, servers, backup, verdicts | [`Common`]: notices, batches of claims |
//! | each shard's locks | [`Lane`]: its link, holds and requests | [`Cache`]: guards, queues, hooks |
//!
//! The right column copies nothing from the left, and asks it instead. The top row reaches the
//! bottom through [`Lanes`], and is never called back: a lane that needs the session says so with its
//! deadline. So a driver may put each lane under a mutex of its own. All of them read the
//! [`Standing`], which takes none. [`Machine`] puts the parts together for one thread.

mod cache;
mod common;
mod lane;
mod link;
mod machine;
#[cfg(heirlock_loom)]
mod models;
mod session;
mod standing;
mod ticket;

pub use cache::{
    Admission, Cache, CacheTerms, Caches, Chore, ClaimKey, Entered, Flush, InheritedHold,
    Invalidation, LocalRequest, Place, Seat, Share, next_chore,
};
pub use common::{BatchId, Common, Notice};
pub use lane::Lane;
pub use link::{Attempt, Line, Link};
pub use machine::Machine;
pub use session::{LookedUp, Resumption, Session, Url, keeping_order};
pub use standing::{Phase, Standing};
pub use ticket::Ticket;

use std::collections::VecDeque;

use super::Event;
use crate::model::{LockId, Time};

/// All that a session has on one shard: a [`Lane`], or a [`Cache`] around one.
pub trait Part: Sized {
    fn lane(&self) -> &Lane;

    fn lane_mut(&mut self) -> &mut Lane;

    /// Runs its timers, and does a slice of whatever takes long.
    fn work(&mut self, now: Time, events: &mut VecDeque<Event>);

    /// When the session must next have a turn on its account, its link's timers aside.
    fn deadline(&self) -> Time;

    /// Whether a session that is closing has nothing left here.
    fn is_drained(&self) -> bool;

    /// An empty one of the same session, for one of so many shards.
    fn sibling(&self, shards: usize) -> Self;

    /// Moves a slice of what it has to those that now own it, and says whether more is left.
    fn move_to(&mut self, successors: &mut [Self]) -> bool;
}

/// A session's parts, by shard.
pub trait Lanes {
    type Part: Part;

    fn count(&self) -> usize;

    fn with<R>(&mut self, shard: usize, act: impl FnOnce(&mut Self::Part) -> R) -> R;

    fn with_lock<R>(&mut self, lock: LockId, act: impl FnOnce(&mut Self::Part) -> R) -> R {
        self.with(lock.shard(self.count()), act)
    }

    fn all(&mut self, mut test: impl FnMut(&mut Self::Part) -> bool) -> bool {
        (0..self.count()).all(|shard| self.with(shard, &mut test))
    }

    fn each(&mut self, mut act: impl FnMut(&mut Self::Part)) {
        (0..self.count()).for_each(|shard| self.with(shard, &mut act));
    }
}

/// Deals the locks out for a server with another number of shards. With millions of locks that
/// outlasts a lease, so `between` is called after each slice, to keep the heartbeat going.
pub fn reshard<'a, P: Part + 'a>(
    parts: impl IntoIterator<Item = &'a mut P>,
    shards: usize,
    mut between: impl FnMut(),
) -> Vec<P> {
    let mut successors = Vec::new();
    for part in parts {
        successors.resize_with(shards, || part.sibling(shards));
        while part.move_to(&mut successors) {
            between();
        }
    }
    successors
}

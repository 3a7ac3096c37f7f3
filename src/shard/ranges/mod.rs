//! A lock whose bytes are not all alike (X1). It has this form from the first frame that names a
//! range until nothing is left of it.
//!
//! Bytes that are alike make a *piece*, which has their holds and what failures have left there.
//! A request spans pieces, so the queue is the lock's. The rules about failures are not written a
//! second time: a piece is shown to them [as a lock](RangeVisit::as_lock).
//!
//! ```text
//! plain      a range that meets nothing: straight to the map
//! visit ───► catch up ─► the rule ─► serve what has been touched
//!   │                    ├ grant    request, cancel, release
//!   │                    ├ inherit  claims
//!   │                    ├ restate  after a reconnect
//!   │                    └ recall   what holders hear of the queue
//!   └ changes            the one way in which pieces and the queue change
//! ```

mod changes;
mod describe;
mod grant;
mod inherit;
mod piece;
mod plain;
mod recall;
mod restate;
mod store;
mod visit;

use std::collections::VecDeque;

use super::lock::{Claim, Waiter};
use crate::model::{ByteRange, LockId, Value};
use crate::table::RangeMap;
pub use piece::Piece;
use piece::Tally;
pub use store::RangeLocks;
pub use visit::RangeVisit;

#[derive(Clone, Copy, Debug)]
pub struct RangeWaiter {
    pub waiter: Waiter,
    pub range: ByteRange,
    pub desired: ByteRange,
    /// The byte that was last in its way, and so is looked at first.
    pub blocked_at: u64,
}

#[derive(Debug)]
pub struct RangeLock {
    pub id: LockId,
    pub pieces: RangeMap<Piece>,
    /// One session's do not overlap.
    pub waiters: VecDeque<RangeWaiter>,
    /// Nor do its claims on one failure.
    pub claims: Vec<(ByteRange, Claim)>,
    pub value: Option<Value>,
    tally: Tally,
}

impl RangeLock {
    pub fn new(id: LockId) -> Self {
        let (pieces, waiters, claims, tally) = Default::default();
        Self { id, pieces, waiters, claims, value: None, tally }
    }

    #[inline]
    pub fn is_contended(&self) -> bool {
        !self.waiters.is_empty() || !self.claims.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && !self.is_contended()
    }

    /// Whether it has a holder or a waiter, and with that a value block (G7).
    pub fn is_in_use(&self) -> bool {
        self.tally.holds > 0 || !self.waiters.is_empty()
    }

    /// Once for each piece that they span.
    pub fn holds(&self) -> usize {
        self.tally.holds
    }

    pub fn marked_pieces(&self) -> usize {
        self.tally.marked
    }

    /// What counts towards its limit.
    #[inline]
    fn size(&self) -> usize {
        self.tally.holds + self.tally.failed_holds
    }

    #[inline]
    fn bytes(&self) -> usize {
        let waiting = self.waiters.len() + self.claims.len();
        size_of::<Self>()
            + self.pieces.bytes()
            + self.tally.bytes
            + waiting * size_of::<RangeWaiter>()
    }
}

//! Puts a lock with ranges into changes, as `shard/describe.rs` does a whole one.

use super::{Piece, RangeLock, RangeWaiter};
use crate::model::{ByteRange, LockId};
use crate::wire::change::Change;
use crate::wire::{Message, Ranged};

impl RangeLock {
    /// Describes its pieces from `start` on, until `output` has `enough` bytes. Returns where to go
    /// on, if anything is left.
    pub fn describe(&self, start: u64, enough: usize, output: &mut Vec<u8>) -> Option<u64> {
        for (range, piece) in self.pieces.within(ByteRange::WHOLE.starting_at(start)) {
            if output.len() >= enough && range.start > start {
                return Some(range.start);
            }
            piece.describe(self.id, range, output);
        }
        if !self.waiters.is_empty() {
            self.describe_queue(output);
        }
        self.value.iter().for_each(|value| Change::Value(self.id, Some(value)).encode(output));
        None
    }

    pub(super) fn describe_queue(&self, output: &mut Vec<u8>) {
        Ranged::new(ByteRange::WHOLE, Change::NoWaiters(self.id)).encode_in_full(output);
        self.waiters.iter().for_each(|waiter| waiter.describe(self.id, output));
    }
}

impl Piece {
    pub(super) fn describe(&self, id: LockId, range: ByteRange, output: &mut Vec<u8>) {
        let holds = self.holds().iter().map(|&hold| Change::Hold(id, hold.into()));
        let remnants = self.failed_holds().iter().map(|&it| Change::Remnant(id, it.into()));
        holds.chain(remnants).for_each(|change| Ranged::new(range, change).encode_in_full(output));
    }
}

impl RangeWaiter {
    pub(super) fn describe(&self, id: LockId, output: &mut Vec<u8>) {
        let message = Change::Waiter(id, self.waiter.into(), None);
        Ranged { range: self.range, extent: self.desired, message }.encode_in_full(output);
    }
}

//! The duties of a node that caches writes, with no I/O, no clock and no thread.
//!
//! | part | lasts for | decides |
//! |---|---|---|
//! | [`Primary`] | one session | when a write is safe, what to flush, when a lock may go, and when to name a backup |
//! | [`Copies`] | the process | which copies to take, and what to claim, vouch for, flush and settle |
//! | [`Offer`] | | which live node to ask to be the backup |
//!
//! Each takes news through its methods, and then has tasks to poll for. The host carries those out
//! with its own transport, storage and [`Client`](crate::Client), and reports back. It also takes the
//! locks, and serves nothing under a grant that is [flagged](crate::LockError).
//!
//! `docs/examples/mirrored.rs` is a small cache on these, and `docs/integration.md` explains them.

mod call;
mod choice;
mod copies;
mod primary;
mod stream;
#[cfg(test)]
mod tests;
mod unflushed;

pub use call::{Call, Declined, Order, Receipt};
pub use choice::{Candidate, Offer};
pub use copies::{Copies, Duty};
pub use primary::{Primary, Task};

/// What the host has written under one lock, such as a whole block or a list of extents. Storing it
/// twice must do no harm. It is cloned for each write, so share any large buffer.
pub trait Writes: Clone {
    /// Lays later writes over these.
    fn absorb(&mut self, later: Self);

    /// The memory that it takes, which counts towards the limits.
    fn bytes(&self) -> usize;
}

/// Each write replaces all that the lock covers.
impl Writes for Vec<u8> {
    fn absorb(&mut self, later: Self) {
        *self = later;
    }

    fn bytes(&self) -> usize {
        self.len()
    }
}

/// What a lock's entry counts for beside its writes, so that tiny writes are bounded too.
const ENTRY_BYTES: usize = 256;

fn weight(writes: &impl Writes) -> usize {
    ENTRY_BYTES + writes.bytes()
}

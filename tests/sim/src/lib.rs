//! Heirlock's real shard, roster, client and codec on virtual time.
//!
//! [`world`] runs them over a modelled network and disk. [`simulate`] fills a world with model
//! cache nodes, breaks it at random, and checks the invariants. One seed decides everything.

mod checks;
mod cluster;
mod faults;
mod run;
mod scenario;
mod tally;
pub mod world;

pub use checks::{Invariant, Violation};
pub use run::{Outcome, simulate};
pub use scenario::Scenario;
pub use tally::{Path, Tally};

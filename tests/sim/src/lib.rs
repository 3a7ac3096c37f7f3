//! Heirlock's real shard, roster, client and codec on virtual time.
//!
//! [`world`] runs them over a modelled network and disk. [`simulate`] fills a world with model
//! cache nodes, breaks it at random, and checks the invariants. One seed decides everything.
//! A [`script`] tells one story in a world, and a [`rig`] is a server for raw bytes.
#![allow(missing_docs)]

/// Defines an enum, and its `ALL`: each variant with its value.
macro_rules! table {
    ($(#[$doc:meta])* $name:ident: $type:ty, $($(#[$note:meta])* $variant:ident: $value:expr,)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$note])* $variant,)*
        }

        impl $name {
            pub const ALL: &[(Self, $type)] = &[$((Self::$variant, $value),)*];
        }
    };
}

mod checks;
mod cluster;
mod faults;
pub mod rig;
mod run;
mod scenario;
pub mod script;
mod tally;
pub mod world;

pub use checks::{Invariant, Violation};
pub use run::{Outcome, simulate};
pub use scenario::Scenario;
pub use tally::{Path, Tally};

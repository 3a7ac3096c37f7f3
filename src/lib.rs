//! A lock server for storage clusters, where a failed node's backup goes first, and its client.
//!
//! - [`Client`] is one session for any number of threads and tasks, with a cache. Start there.
//! - [`Connection`] is one session, driven by your own event loop.
//! - [`mirror`] is the duties of a node that caches writes, for any transport and storage.
//! - The `server` module, behind the feature of that name, starts a server in your process.
//!
//! With `default-features = false`, only the client is built.
// The client alone leaves the server's half of the shared modules unused.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

// What users never see needs a comment only where it has something to say.
mod auth;
mod client;
#[allow(missing_docs)]
mod doorbell;
#[allow(missing_docs)]
mod forks;
pub mod mirror;
mod model;
#[allow(missing_docs)]
mod rdma;
#[allow(missing_docs)]
mod signals;
#[allow(missing_docs)]
mod table;
#[allow(missing_docs)]
mod wire;

#[cfg(feature = "server")]
#[allow(missing_docs)]
mod dispatch;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod record;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod replica;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod roster;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod shard;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod transport;

pub use auth::{Encryption, KeyError, Keys};
pub use client::{
    Acquire, AcquireAll, Claimed, Client, ClientBuilder, Config, Connection, Error, Event, Flush,
    FlushCompletion, Guard, Held, Inherited, Invalidation, LockAllError, LockError, Notice,
    Pending, Release, Request, Upgrade, Wanted,
};
pub use model::{
    Backup, ByteRange, Extent, Grant, LockId, LockState, Member, Mode, NodeId, ParseModeError,
    ParseRangeError, Party, Refusal, SessionId, Token, Value,
};

/// For this repository's own command, C library, tests and benchmarks. It may change in any release.
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose!(doorbell, forks, signals);
    pub use crate::wire::agent;
    #[cfg(feature = "server")]
    expose!(auth, client, dispatch, model, rdma, record, replica, roster, shard);
    #[cfg(feature = "server")]
    expose!(table, transport, wire);
    #[cfg(feature = "server")]
    pub mod metrics {
        pub use crate::server::metrics::{Page, Response, serve};
    }
}

/// The README's program compiles, and is the text of the example.
///
/// ```
/// let example = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples/quickstart.rs"));
/// assert!(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/README.md")).contains(example));
/// ```
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/client.md")]
struct ClientPage;

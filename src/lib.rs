//! A lock server for storage clusters, where a failed node's backup goes first, and its client.
//!
//! - [`Client`] is one session for any number of threads and tasks, with a cache. Start there.
//! - [`Connection`] is one session, driven by your own event loop.
//! - The `server` module, behind the feature of that name, starts a server in your process.
//!
//! With `default-features = false`, only the client is built.
// The client alone leaves the server's half of the shared modules unused.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

mod auth;
mod client;
mod model;
mod rdma;
mod table;
mod wire;

#[cfg(feature = "server")]
mod endpoint;
#[cfg(feature = "server")]
mod lobby;
#[cfg(feature = "server")]
mod mail;
#[cfg(feature = "server")]
mod record;
#[cfg(feature = "server")]
mod roster;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
mod shard;
#[cfg(feature = "server")]
mod transport;

pub use auth::{KeyError, Keys};
pub use client::{
    Acquire, Claimed, Client, ClientBuilder, Config, Connection, Error, Event, Flush,
    FlushCompletion, Guard, Held, Inherited, LockError, Notice, Pending, Release, Request, Upgrade,
};
pub use model::{
    Backup, Grant, LockId, Mode, NodeId, ParseModeError, Refusal, SessionId, Token, Value,
};

/// For this repository's own command, tests and benchmarks. It may change in any release.
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose!(
        auth, client, endpoint, lobby, mail, model, rdma, record, roster, shard, table, transport,
        wire
    );
}

/// The README's program compiles, and is the text of the example.
///
/// ```
/// let example = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart.rs"));
/// assert!(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/README.md")).contains(example));
/// ```
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

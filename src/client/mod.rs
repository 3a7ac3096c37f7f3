//! The client, in three layers: a state machine that does no I/O, the poll-driven [`Connection`]
//! that gives it sockets, and the shared handle on top.

mod config;
mod connection;
#[allow(missing_docs)]
pub mod core;
mod error;
mod event;
mod request;
mod shared;

pub use config::Config;
pub use connection::Connection;
#[cfg(feature = "server")]
pub use connection::{resolve::resolve_servers, unix::connect_unix};
pub use error::Error;
pub use event::Event;
pub use request::{Held, Release, Request};
pub use shared::{
    Acquire, Claimed, Client, ClientBuilder, Flush, FlushCompletion, Guard, Inherited, LockError,
    Notice, Pending, Upgrade,
};

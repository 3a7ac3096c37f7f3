//! The client, in three layers: a state machine that does no I/O, the poll-driven [`Connection`]
//! that gives it sockets, and the shared handle on top.

mod config;
mod connection;
mod error;
mod event;
pub mod machine;
mod request;
mod servers;
mod shared;
mod sockets;

pub use config::Config;
pub use connection::Connection;
pub use error::Error;
pub use event::Event;
pub use request::{Held, Release, Request};
#[cfg(feature = "server")]
pub use servers::resolve_servers;
pub use shared::{
    Acquire, Claimed, Client, ClientBuilder, Flush, FlushCompletion, Guard, Inherited, LockError,
    Notice, Pending, Upgrade,
};

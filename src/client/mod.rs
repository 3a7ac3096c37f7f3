//! The client: a core that does no I/O, the network that carries its bytes, and two drivers that
//! join them. [`Connection`] does so for a host's event loop, and [`Client`] for any threads.

mod config;
mod connection;
#[allow(missing_docs)]
pub mod core;
mod error;
mod event;
mod net;
mod request;
mod shared;
mod sync;

pub use self::core::{Flush, Invalidation, Notice};
pub use config::Config;
pub use connection::Connection;
pub use error::Error;
pub use event::Event;
#[cfg(feature = "server")]
pub use net::{resolve::ServerList, unix::connect_unix};
pub use request::{Held, Release, Request};
pub use shared::{
    Acquire, AcquireAll, Claimed, Client, ClientBuilder, FlushCompletion, Guard, Inherited,
    LockAllError, LockError, Pending, Upgrade, Wanted,
};

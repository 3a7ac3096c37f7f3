//! The cloneable [`Client`]: one session shared by many threads, with a cache of locks.
//!
//! ```text
//! application threads ─┐                    ┌─ driver thread ── Connection
//!   (handles, futures) ├──► Mutex<State> ◄──┘    (commands out, events in)
//! flusher thread ──────┘
//! ```
//!
//! `State` decides everything and does no I/O. The driver alone owns the connection, so no
//! system call, waker or hook runs under the mutex.

mod acquire;
mod builder;
mod client;
mod driver;
mod flusher;
mod guard;
mod inherited;
mod pending;
mod session;
mod state;

pub use acquire::{Acquire, LockError, Upgrade};
pub use builder::ClientBuilder;
pub use client::Client;
pub use flusher::FlushCompletion;
pub use guard::Guard;
pub use inherited::{Claimed, Inherited};
pub use pending::Pending;
pub use state::{Flush, Notice};

//! The cloneable [`Client`]: the core's parts under mutexes, for any number of threads.
//!
//! ```text
//! callers ──► a lock's cell                  one word, while the lock is only cached
//!         ──► a shard's cache and socket ◄─┬── the hooks' thread
//!         ──► what is common ◄─────────────┴── the driver's thread: timers, heartbeats, any socket
//! ```
//!
//! The mutex on what is common comes before those on the shards. No waker or hook runs under any.

mod acquire;
mod alarm;
mod builder;
mod client;
mod counted;
mod driver;
mod guard;
mod hooks;
mod inherited;
mod lead;
#[cfg(heirlock_loom)]
mod models;
mod pending;
mod session;
mod several;
mod shards;

pub use acquire::{Acquire, LockError, Upgrade};
pub use builder::ClientBuilder;
pub use client::Client;
pub use guard::Guard;
pub use hooks::FlushCompletion;
pub use inherited::{Claimed, Inherited};
pub use pending::Pending;
pub use several::{AcquireAll, LockAllError, Wanted};

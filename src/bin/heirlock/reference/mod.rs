//! The reference system: a block store that fences, and mirrored write-back cache nodes that
//! export it over NBD. It locks through the public client API alone.
//! `docs/integration.md` walks through it.

mod monitor;
mod nbd;
mod net;
pub mod node;
mod patch;
pub mod peer;
mod rpc;
pub mod store;
mod waits;

use anyhow::Context;

/// What one lock covers, and the most that moves between node, backup and store at a time.
pub const STRIPE_BYTES: usize = 64 << 10;

/// A stripe's place in the volume.
pub type Stripe = u64;

/// Runs `main` on this thread, with its I/O on io_uring.
pub fn run<T>(main: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio_uring::Runtime::new(tokio_uring::builder().entries(512)).context(
        "cannot set up io_uring; check kernel.io_uring_disabled, seccomp and `ulimit -l`",
    )?;
    let outcome = runtime.block_on(main);
    // Dropping it would wait for reads on sockets that nobody will write to.
    std::mem::forget(runtime);
    outcome
}

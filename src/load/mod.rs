//! The load generator. It uses the public client only, so it measures what a user would get.

mod ballast;
mod closed_loop;
mod sessions;
mod tally;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use heirlock::LockId;

use ballast::Ballast;
use sessions::Sessions;
pub use tally::Tally;

/// What to measure.
pub struct Plan<'a> {
    pub servers: &'a str,
    pub connections: usize,
    /// Requests in flight on each connection.
    pub depth: usize,
    pub duration: Duration,
    /// Other locks, which are held throughout.
    pub held: u64,
    pub lease: Duration,
}

/// Measures until the plan's time is up or `interrupted` is set, and leaves nothing on the server.
pub fn run(plan: &Plan<'_>, interrupted: &AtomicBool) -> Result<Tally> {
    let is_interrupted = || interrupted.load(Ordering::Relaxed);
    let mut ballast = Ballast::take(plan.servers, plan.held, is_interrupted)?;
    let mut sessions = Sessions::join(plan.servers, plan.connections, plan.lease)?;

    let mut random = fastrand::Rng::new();
    let fresh_id = || LockId::pair(random.u64(..), random.u64(..));
    let tally = closed_loop::run(&mut sessions, plan.depth, fresh_id, |elapsed| {
        ballast.renew(elapsed)?;
        Ok(elapsed < plan.duration && !is_interrupted())
    })?;

    sessions.close()?;
    ballast.release()?;
    ensure!(tally.pairs > 0 || !is_interrupted(), "interrupted before anything was measured");
    Ok(tally)
}

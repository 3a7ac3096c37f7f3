//! The generator for TPC-C's transactions, which drives every [`Terminal`] in the same way.

mod frames;
#[path = "../../../../src/bin/heirlock/load/tpcc/pattern.rs"]
pub mod pattern;
mod postgres;
#[path = "../../../../src/bin/heirlock/load/tpcc/transaction.rs"]
mod transaction;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
pub use frames::Heirlock;
use pattern::CLIENTS;
pub use postgres::Postgres;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use socket2::SockAddr;

use crate::pipe::{PATIENCE, Pipe};

/// Transactions that end sooner are not counted.
pub const WARM_UP: Duration = Duration::from_millis(200);

/// A client with a connection of its own, and one transaction at a time.
pub trait Terminal: Sized {
    fn open(address: &SockAddr) -> Result<Self>;

    fn pipe(&mut self) -> &mut Pipe;

    /// Draws a transaction. It goes out with the pipe's next write.
    fn begin(&mut self, random: &mut Rng) -> Result<()>;

    /// Checks and answers what the pipe has read, and says whether the transaction has ended.
    fn take_replies(&mut self) -> Result<bool>;

    /// Keeps a lease. `now` is in nanoseconds.
    fn renew(&mut self, _now: u64) -> Result<()> {
        Ok(())
    }
}

/// Transactions a second. It never sleeps. One call finds all the connections that have input, so a
/// round trip costs one read and one write.
pub fn run<T: Terminal>(address: &SockAddr, time: Duration) -> Result<f64> {
    let mut terminals = (0..CLIENTS).map(|_| T::open(address)).collect::<Result<Vec<_>>>()?;
    let (poller, mut random) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Rng::new());
    for (index, terminal) in (0..).zip(&mut terminals) {
        let data = epoll::EventData::new_u64(index);
        epoll::add(&poller, terminal.pipe(), data, epoll::EventFlags::IN)?;
        terminal.begin(&mut random)?;
        send(terminal.pipe())?;
    }
    let (mut ready, mut in_flight, mut ended) = (Vec::with_capacity(CLIENTS), CLIENTS, 0_u64);
    let (started, counted) = (Instant::now(), WARM_UP..WARM_UP + time);
    while in_flight > 0 {
        epoll::wait(&poller, spare_capacity(&mut ready), Some(&Timespec::default()))?;
        for event in ready.drain(..) {
            let terminal = &mut terminals[event.data.u64() as usize];
            terminal.pipe().read()?;
            let now = started.elapsed();
            if terminal.take_replies()? {
                ended += u64::from(counted.contains(&now));
                if now < counted.end { terminal.begin(&mut random)? } else { in_flight -= 1 }
            }
            send(terminal.pipe())?;
            terminal.renew(now.as_nanos() as u64)?;
        }
        ensure!(started.elapsed() < counted.end + PATIENCE, "it does not answer");
    }
    Ok(ended as f64 / time.as_secs_f64())
}

/// One transaction never fills a socket, so nothing waits for room.
fn send(pipe: &mut Pipe) -> Result<()> {
    pipe.write()?;
    ensure!(pipe.output.is_empty(), "it does not read");
    Ok(())
}

//! Clients that read and write one small volume through every node, and tell the ledger.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{panic, process};

use anyhow::{Context, bail};
use fastrand::Rng;
use heirlock_harness::nbd::{Answer, Nbd};
use heirlock_harness::{patience, wait_until};

use super::cluster::NODES;
use super::ledger::{Ledger, SECTOR_BYTES, Sectors};

const STRIPE_SECTORS: usize = (64 << 10) / SECTOR_BYTES;
const STRIPES: usize = 48;
const SECTORS: usize = STRIPES * STRIPE_SECTORS;
pub const VOLUME_BYTES: usize = SECTORS * SECTOR_BYTES;

const CLIENTS_PER_NODE: usize = 3;
/// The longest pause between a client's requests. It leaves a small machine time for heartbeats.
const PAUSE_MAX: Duration = Duration::from_millis(10);
/// The node has been told to stop.
const ESHUTDOWN: u32 = 108;
const EIO: u32 = 5;

pub struct Workload {
    addresses: [SocketAddr; NODES],
    ledger: Mutex<Ledger>,
    stopping: AtomicBool,
    writes: [AtomicU64; NODES],
    reads: AtomicU64,
    /// Requests that have got `EIO`.
    errors: AtomicU64,
}

impl Workload {
    pub fn new(addresses: [SocketAddr; NODES]) -> Arc<Self> {
        let (stopping, writes, reads, errors) = Default::default();
        let ledger = Mutex::new(Ledger::new(SECTORS));
        Arc::new(Self { addresses, ledger, stopping, writes, reads, errors })
    }

    pub fn start_clients(self: &Arc<Self>, rng: &mut Rng) -> Vec<JoinHandle<()>> {
        let start = |client| {
            let (workload, node, rng) = (self.clone(), client % NODES, rng.fork());
            let work = move || {
                let outcome = workload.run_client(node, rng);
                outcome.unwrap_or_else(|error| panic!("through node {}: {error:#}", node + 1));
            };
            // A client's failure ends the whole run at once.
            thread::spawn(|| panic::catch_unwind(work).unwrap_or_else(|_| process::exit(1)))
        };
        (0..NODES * CLIENTS_PER_NODE).map(start).collect()
    }

    pub fn stop_clients(&self, clients: &[JoinHandle<()>]) {
        self.stopping.store(true, Relaxed);
        wait_until("the clients to finish", || clients.iter().all(|it| it.is_finished()));
    }

    /// Acknowledged writes, by node.
    pub fn writes(&self) -> [u64; NODES] {
        self.writes.each_ref().map(|count| count.load(Relaxed))
    }

    pub fn reads(&self) -> u64 {
        self.reads.load(Relaxed)
    }

    /// Waits until every node has acknowledged `count` more writes.
    pub fn await_writes(&self, count: u64) {
        let goals = self.writes().map(|done| done + count);
        wait_until("writes through every node", || {
            self.writes().iter().zip(&goals).all(|(done, goal)| done >= goal)
        });
    }

    pub fn take_errors(&self) -> u64 {
        self.errors.swap(0, Relaxed)
    }

    /// Checks every stripe through one node.
    pub fn sweep(&self, node: usize) {
        self.for_each_stripe(node, |nbd, sectors| self.read(nbd, sectors));
    }

    /// Writes every stripe whole, which repairs it.
    pub fn overwrite(&self, node: usize) {
        self.for_each_stripe(node, |nbd, sectors| self.write(node, nbd, sectors));
    }

    fn for_each_stripe(
        &self,
        node: usize,
        act: impl Fn(&mut Nbd, Sectors) -> anyhow::Result<Option<()>>,
    ) {
        let mut nbd = Nbd::connect(self.addresses[node]).unwrap();
        for start in (0..SECTORS).step_by(STRIPE_SECTORS) {
            let done = act(&mut nbd, start..start + STRIPE_SECTORS)
                .and_then(|it| it.context("it has left"));
            done.unwrap_or_else(|error| panic!("through node {}: {error:#}", node + 1));
        }
    }

    pub fn check_image(&self, image: &[u8]) -> anyhow::Result<()> {
        let ledger = self.ledger();
        ledger.check(ledger.begin_read(0..SECTORS), image)
    }

    fn run_client(&self, node: usize, mut rng: Rng) -> anyhow::Result<()> {
        while !self.stopping.load(Relaxed) {
            if let Ok(mut nbd) = Nbd::connect(self.addresses[node]) {
                while !self.stopping.load(Relaxed) && self.step(node, &mut nbd, &mut rng)?.is_some()
                {
                    thread::sleep(PAUSE_MAX.mul_f32(rng.f32()));
                }
            }
            thread::sleep(PAUSE_MAX);
        }
        Ok(())
    }

    /// One request. Here and below, `None` says that the node has gone.
    fn step(&self, node: usize, nbd: &mut Nbd, rng: &mut Rng) -> anyhow::Result<Option<()>> {
        if rng.u8(..200) == 0 {
            return judge(nbd.flush()).context("flushing");
        }
        let sectors = draw_sectors(rng);
        if rng.u8(..4) == 0 { self.read(nbd, sectors) } else { self.write(node, nbd, sectors) }
    }

    fn read(&self, nbd: &mut Nbd, sectors: Sectors) -> anyhow::Result<Option<()>> {
        let read = self.ledger().begin_read(sectors.clone());
        let outcome = nbd.read(offset(&sectors), sectors.len() * SECTOR_BYTES);
        if self.is_error(&outcome) {
            return Ok(Some(()));
        }
        let outcome = judge(outcome);
        let Some(data) = outcome.with_context(|| format!("reading sectors {sectors:?}"))? else {
            return Ok(None);
        };
        self.reads.fetch_add(1, Relaxed);
        self.ledger().check(read, &data).map(Some)
    }

    fn write(&self, node: usize, nbd: &mut Nbd, sectors: Sectors) -> anyhow::Result<Option<()>> {
        let write = self.ledger().begin_write(sectors.clone());
        let outcome = nbd.write(offset(&sectors), &write.data());
        if self.is_error(&outcome) {
            self.ledger().end(write);
            return Ok(Some(()));
        }
        let answered = judge(outcome).with_context(|| format!("writing sectors {sectors:?}"))?;
        if answered.is_some() {
            self.ledger().acknowledge(write);
            self.writes[node].fetch_add(1, Relaxed);
        } else {
            self.ledger().end(write);
        }
        Ok(answered)
    }

    /// Whether there was cause for it is judged once the fault is over.
    fn is_error<T>(&self, outcome: &io::Result<Answer<T>>) -> bool {
        let is_error = matches!(outcome, Ok(Err(EIO)));
        self.errors.fetch_add(is_error.into(), Relaxed);
        is_error
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("no client panics")
    }
}

/// Mostly a few sectors, so that a lost write is seldom overwritten before a read meets it.
fn draw_sectors(rng: &mut Rng) -> Sectors {
    let (start, count) = match rng.u8(..20) {
        0 => (rng.usize(..STRIPES) * STRIPE_SECTORS, STRIPE_SECTORS),
        1 => (rng.usize(..SECTORS), rng.usize(1..3 * STRIPE_SECTORS)),
        _ => (rng.usize(..SECTORS), rng.usize(1..=8)),
    };
    start..SECTORS.min(start + count)
}

fn offset(sectors: &Sectors) -> u64 {
    (sectors.start * SECTOR_BYTES) as u64
}

fn judge<T>(outcome: io::Result<Answer<T>>) -> anyhow::Result<Option<T>> {
    match outcome {
        Ok(Ok(done)) => Ok(Some(done)),
        Ok(Err(ESHUTDOWN)) => Ok(None),
        Ok(Err(number)) => bail!(io::Error::from_raw_os_error(number as i32)),
        Err(error) => match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Ok(None)
            }
            ErrorKind::WouldBlock => bail!("no answer in {:?}", patience()),
            _ => bail!(error),
        },
    }
}

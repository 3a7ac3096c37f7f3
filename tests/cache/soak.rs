//! Writers on three nodes share stripes while nodes and the lock server are killed and stopped.
//! `SOAK_SEED` and `SOAK_FAULTS` vary it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;
use crate::harness::eventually;
use crate::nbd::Nbd;

const LEASE: Duration = Duration::from_secs(1);
const STRIPES: usize = 12;
const SECTOR: usize = 4096;
const SECTORS: usize = STRIPES * STRIPE / SECTOR;
const WRITES_BETWEEN_FAULTS: u64 = 20;

/// The checker. Each sector has one writer, which numbers its writes, so a read must find a whole
/// version between the last acknowledged before it and the last begun after it.
struct Ledger {
    begun: Vec<AtomicU64>,
    acknowledged: Vec<AtomicU64>,
    /// By node.
    writes: [AtomicU64; 4],
    stop: AtomicBool,
}

fn contents(sector: usize, version: u64) -> Vec<u8> {
    let word = if version == 0 { 0 } else { version << 16 | sector as u64 };
    word.to_le_bytes().repeat(SECTOR / 8)
}

impl Ledger {
    fn check(&self, sector: usize, floor: u64, found: &[u8]) {
        let version = u64::from_le_bytes(found[..8].try_into().unwrap()) >> 16;
        assert!(found == contents(sector, version), "sector {sector} is torn or misplaced");
        assert!(
            version >= floor,
            "sector {sector} has v{version}, after v{floor} was acknowledged"
        );
        assert!(version <= self.begun[sector].load(SeqCst), "nobody wrote v{version} to {sector}");
    }

    /// Returns when it is told to stop, or with the error that ended its connection.
    fn work(&self, node: usize, address: &str, random: &mut Rng) -> io::Result<()> {
        let mut nbd = Nbd::connect(address)?;
        while !self.stop.load(SeqCst) {
            // Mostly its own third of the stripes, so that it has dirty data when it dies.
            let stripe = if random.u8(..4) == 0 {
                random.usize(..STRIPES)
            } else {
                random.usize(..STRIPES / 3) * 3 + node - 1
            };
            let sector = stripe * STRIPE / SECTOR + random.usize(..STRIPE / SECTOR);
            let offset = (sector * SECTOR) as u64;
            if sector % 3 == node - 1 {
                let version = self.begun[sector].fetch_add(1, SeqCst) + 1;
                nbd.write(offset, &contents(sector, version))?.expect("a write failed");
                self.acknowledged[sector].store(version, SeqCst);
                self.writes[node].fetch_add(1, SeqCst);
            } else {
                let floor = self.acknowledged[sector].load(SeqCst);
                self.check(sector, floor, &nbd.read(offset, SECTOR)?.expect("a read failed"));
            }
        }
        Ok(())
    }
}

/// Also when the test panics, or its writers would keep it from ending.
struct StopOnDrop<'a>(&'a Ledger);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop.store(true, SeqCst);
    }
}

fn start(cluster: &mut Cluster, node: usize) {
    cluster.start_node(node, Some(node % 3 + 1), LEASE, "--flush-interval 1h");
}

fn cause_fault(cluster: &mut Cluster, random: &mut Rng) -> String {
    let (node, pause) = (random.usize(1..=3), LEASE.mul_f64(2.0 * random.f64()));
    let (signal, verb) =
        if random.u8(..3) == 0 { (Signal::STOP, "stop") } else { (Signal::KILL, "kill") };
    let (hits_node, hits_server) =
        [(true, false), (true, false), (false, true), (true, true)][random.usize(..4)];
    if hits_server {
        cluster.server.process.signal(signal);
    }
    if hits_node {
        cluster.node(node).signal(signal);
    }
    thread::sleep(if signal == Signal::STOP { pause } else { pause / 4 });
    match (hits_server, signal) {
        (false, _) => {}
        (true, Signal::STOP) => cluster.server.process.signal(Signal::CONT),
        (true, _) => cluster
            .server
            .restart(&format!("--recovery-period unlimited --shards {}", random.u8(1..=3))),
    }
    match (hits_node, signal) {
        (false, _) => {}
        (true, Signal::STOP) => cluster.node(node).signal(Signal::CONT),
        (true, _) => start(cluster, node),
    }
    let victims =
        [hits_node.then(|| format!("node {node}")), hits_server.then(|| "the server".into())];
    format!("{verb} {}", victims.into_iter().flatten().collect::<Vec<_>>().join(" and "))
}

/// One fault at a time: the next comes when every node writes and mirrors, and nothing is marked.
fn await_health(cluster: &Cluster, ledger: &Ledger) {
    for _ in 0..2 {
        let goals =
            [A, B, C].map(|node| (node, ledger.writes[node].load(SeqCst) + WRITES_BETWEEN_FAULTS));
        let is_reached = |&(node, goal): &(usize, u64)| ledger.writes[node].load(SeqCst) >= goal;
        eventually(|| goals.iter().all(is_reached).then_some(()).ok_or("a writer is stuck".into()));
        cluster.await_backups(&[Some(B), Some(C), Some(A)]);
    }
    cluster.server.await_rows("recovery list", json!([]));
}

#[test]
fn every_acknowledged_write_is_found() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (seed, faults) = (setting("SOAK_SEED", 1), setting("SOAK_FAULTS", 10));
    let zeros = || (0..SECTORS).map(|_| AtomicU64::new(0)).collect();
    let ledger = Ledger {
        begun: zeros(),
        acknowledged: zeros(),
        writes: Default::default(),
        stop: false.into(),
    };
    let mut random = Rng::with_seed(seed);
    let mut cluster = Cluster::bare(STRIPES * STRIPE);
    cluster.start_store();
    [A, B, C].into_iter().for_each(|node| start(&mut cluster, node));

    thread::scope(|scope| {
        let _stop = StopOnDrop(&ledger);
        for node in [A, B, C] {
            let (ledger, address, mut random) = (&ledger, cluster.address(node), random.fork());
            scope.spawn(move || {
                while let Err(error) = ledger.work(node, &address, &mut random) {
                    assert_ne!(
                        error.kind(),
                        io::ErrorKind::WouldBlock,
                        "node {node} does not answer"
                    );
                    thread::sleep(Duration::from_millis(10));
                    if ledger.stop.load(SeqCst) {
                        return;
                    }
                }
            });
        }
        await_health(&cluster, &ledger);
        for number in 1..=faults {
            println!(
                "seed {seed}, fault {number} of {faults}: {}",
                cause_fault(&mut cluster, &mut random)
            );
            await_health(&cluster, &ledger);
        }
    });

    [A, B, C].into_iter().for_each(|node| _ = cluster.node(node).end_with(Signal::TERM).succeeds());
    for (sector, found) in cluster.stored().chunks(SECTOR).enumerate() {
        ledger.check(sector, ledger.acknowledged[sector].load(SeqCst), found);
    }
    let writes: u64 = ledger.writes.iter().map(|it| it.load(SeqCst)).sum();
    println!("{writes} acknowledged writes and {faults} faults: none lost");
}

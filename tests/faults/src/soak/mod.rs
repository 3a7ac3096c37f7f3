//! The soak: cache nodes and their lock server fail, and no acknowledged write may be lost. It
//! knows the product only by its command line and by NBD.

mod cluster;
mod fault;
mod ledger;
mod workload;

use std::fs;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use heirlock_harness::Binary;

use crate::daemon::Daemon;
use crate::scenario::{self, Scenario};
use cluster::{Cluster, NODES, VOLUME};
use fault::Fault;
use workload::{VOLUME_BYTES, Workload};

/// Through each node. It is more than can have been in flight, and leaves stripes dirty.
const WRITES_PER_PHASE: u64 = 20;

#[derive(clap::Args)]
pub struct Options {
    /// The nodes' lease. Outages last up to three; a busy machine needs a longer one
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = lease)]
    lease: Duration,
}

struct Soak {
    cluster: Cluster,
    workload: Arc<Workload>,
    clients: Vec<JoinHandle<()>>,
    rng: Rng,
}

pub fn run(binary: &Binary, mut rng: Rng, faults: usize, Options { lease }: Options) {
    let cluster = Cluster::start(binary, VOLUME_BYTES, lease);
    let workload = Workload::new(cluster.nbd_addresses);
    let clients = workload.start_clients(&mut rng);
    let mut soak = Soak { cluster, workload, clients, rng: rng.fork() };
    soak.await_health();
    scenario::run(soak, (0..faults).map(|_| Fault::draw(&mut rng, lease)).collect());
}

impl Soak {
    fn await_health(&mut self) {
        // Until every node has written again, the server may still show the health of before.
        self.workload.await_writes(WRITES_PER_PHASE);
        self.cluster.await_health();
    }
}

impl Scenario for Soak {
    type Fault = Fault;

    fn inflict(&mut self, fault: &Fault) {
        fault.inflict(&mut self.cluster);
        self.await_health();
        self.workload.sweep(self.rng.usize(..NODES));
        // The sweep has had every stripe flushed.
        self.await_health();
    }

    fn finish(&mut self) {
        self.workload.stop_clients(&self.clients);
        (0..NODES).for_each(|node| self.workload.sweep(node));
        self.cluster.nodes.iter_mut().for_each(Daemon::terminate);
        self.workload.check_image(&fs::read(VOLUME).unwrap()).expect("in the store's file");
    }

    fn progress(&self) -> String {
        let writes: u64 = self.workload.writes().iter().sum();
        format!("{writes} writes, {} reads", self.workload.reads())
    }
}

fn lease(text: &str) -> anyhow::Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    // The longest fault must end well within the clients' patience.
    ensure!((50..=5000).contains(&lease.as_millis()), "it must be from 50ms to 5s");
    Ok(lease)
}

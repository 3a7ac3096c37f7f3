//! The soak: cache nodes, their store and their lock server fail, and no read may be wrong. It knows
//! the product only by its command line, its logs and NBD.

mod cluster;
mod fault;
mod ledger;
mod logs;
mod workload;

use std::fs;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use heirlock_harness::Binary;
use serde_json::json;

use crate::scenario::{self, Scenario};
use cluster::{Cluster, NODES, Target, VOLUME};
use fault::Fault;
use logs::{Logs, Paths};
use workload::{VOLUME_BYTES, Workload};

/// Through each node. It is more than can have been in flight, and leaves stripes dirty.
const WRITES_PER_PHASE: u64 = 20;

#[derive(clap::Args)]
pub struct Options {
    /// The nodes' lease. Outages last up to ten; a busy machine needs a longer one
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = lease)]
    lease: Duration,
}

struct Soak {
    cluster: Cluster,
    workload: Arc<Workload>,
    clients: Vec<JoinHandle<()>>,
    rng: Rng,
    lease: Duration,
    paths: Paths,
    /// Faults that have cost both copies of some write.
    losses: usize,
}

pub fn run(binary: &Binary, mut rng: Rng, faults: usize, Options { lease }: Options) {
    let cluster = Cluster::start(binary, VOLUME_BYTES, lease);
    let workload = Workload::new(cluster.nbd_addresses());
    let clients = workload.start_clients(&mut rng);
    let mut soak = Soak {
        cluster,
        workload,
        clients,
        rng: rng.fork(),
        lease,
        paths: Paths::default(),
        losses: 0,
    };
    soak.await_health();
    scenario::run(soak, (0..faults).map(|_| Fault::draw(&mut rng, lease)).collect());
}

impl Soak {
    fn await_health(&mut self) {
        // Until every node has written again, the server may still show the health of before.
        self.workload.await_writes(WRITES_PER_PHASE);
        self.cluster
            .await_mirroring(json!({"open_recoveries": 0, "marks": 0, "knowledge_lost": 0}));
    }
}

impl Scenario for Soak {
    type Fault = Fault;

    fn inflict(&mut self, fault: &Fault) {
        let (logs, node) = (Logs::from_now(), self.rng.usize(..NODES));
        let killed = fault.inflict(&mut self.cluster, self.lease);
        self.workload.await_writes(WRITES_PER_PHASE);
        self.cluster.await_mirroring(json!({"open_recoveries": 0}));
        self.workload.sweep(node);
        if self.workload.take_errors() > 0 {
            // Only a backup can vouch for a failed session, and its copies go with its process.
            assert!(
                logs.has_failure_backed_by(&killed),
                "I/O has failed, though the backup had its copies"
            );
            self.losses += 1;
            self.workload.overwrite(node);
            self.cluster.rows("recovery acknowledge --all");
            self.await_health();
            self.workload.await_writes(WRITES_PER_PHASE);
            self.workload.take_errors();
        }
        // The sweep has had every stripe flushed.
        self.await_health();
        self.paths.count(&logs);
    }

    fn finish(&mut self) {
        self.workload.stop_clients(&self.clients);
        (0..NODES).for_each(|node| self.workload.sweep(node));
        assert_eq!(self.workload.take_errors(), 0, "I/O has failed after the last fault");
        (0..NODES).for_each(|node| self.cluster.daemon(Target::Node(node)).terminate());
        self.workload.check_image(&fs::read(VOLUME).unwrap()).expect("in the store's file");
        self.paths.print();
    }

    fn progress(&self) -> String {
        let writes: u64 = self.workload.writes().iter().sum();
        format!("{writes} writes, {} reads, {} double losses", self.workload.reads(), self.losses)
    }
}

fn lease(text: &str) -> anyhow::Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    // The longest fault must end well within the clients' patience.
    ensure!((50..=3000).contains(&lease.as_millis()), "it must be from 50ms to 3s");
    Ok(lease)
}

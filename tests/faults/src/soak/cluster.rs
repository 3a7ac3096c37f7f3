//! A lock server, a store, and three cache nodes that find their backups, each on a host of its own.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use heirlock_harness::{Binary, Process, fits, under, wait_until};
use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::network::{Host, Network};
use crate::scenario::SERVER_FLAGS;

pub const VOLUME: &str = "volume";
pub const NODES: usize = 3;
/// Unlike a flag, it can be replaced for a restart.
pub const SHARDS_VARIABLE: &str = "HEIRLOCK_SHARDS";

/// One node flushes only when recalled, one also by the clock, and one also for lack of room.
const NODE_FLAGS: [&str; NODES] =
    ["--flush-interval 1h", "--flush-interval 300ms", "--flush-interval 1h --cache-size 256KiB"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Server,
    Store,
    Node(usize),
}

impl Target {
    pub const ALL: [Self; 2 + NODES] =
        [Self::Server, Self::Store, Self::Node(0), Self::Node(1), Self::Node(2)];

    fn index(self) -> usize {
        Self::ALL.iter().position(|&it| it == self).expect("there is such a node")
    }

    pub fn name(self) -> String {
        match self {
            Self::Server => "server".into(),
            Self::Store => "store".into(),
            Self::Node(index) => format!("node-{}", index + 1),
        }
    }
}

pub struct Cluster {
    daemons: Vec<Daemon>,
    hosts: Vec<Host>,
    /// For a second process with a node's number.
    spare: Host,
    network: Network,
    binary: Binary,
    lease: Duration,
}

impl Cluster {
    pub fn start(binary: &Binary, volume_bytes: usize, lease: Duration) -> Self {
        let mut network = Network::new();
        let hosts = Vec::from_iter(Target::ALL.map(|it| network.add_host(it.name())));
        let (spare, binary) = (network.add_host("spare".into()), binary.clone());
        let mut cluster = Self { daemons: Vec::new(), hosts, spare, network, binary, lease };
        for target in Target::ALL {
            let host = cluster.host(target);
            let daemon = match target {
                Target::Server => {
                    let serve = format!("serve --listen {}:7420 --state-dir state", host.address);
                    let mut command =
                        cluster.command(&format!("{serve} --insecure {SERVER_FLAGS}"));
                    host.start(command.env(SHARDS_VARIABLE, "2"), 1)
                }
                Target::Store => {
                    let store = format!("store --listen {}:7430 --insecure", host.address);
                    host.start(
                        &cluster.command(&format!("{store} --file {VOLUME} --size {volume_bytes}")),
                        1,
                    )
                }
                Target::Node(index) => cluster.start_node(index, host),
            };
            cluster.daemons.push(daemon);
        }
        cluster
    }

    fn start_node(&self, index: usize, host: &Host) -> Daemon {
        let words = format!(
            "cache-node --node {} --insecure --store {}:7430 --nbd-listen {own}:10809 \
             --mirror-listen {own}:7440 --backup auto --lease {}ms {}",
            index + 1,
            self.host(Target::Store).address,
            self.lease.as_millis(),
            NODE_FLAGS[index],
            own = host.address,
        );
        host.start(&self.command(&words), 2)
    }

    pub fn start_replacement(&self, index: usize) -> Daemon {
        self.start_node(index, &self.spare)
    }

    pub fn nbd_addresses(&self) -> [SocketAddr; NODES] {
        std::array::from_fn(|index| (self.host(Target::Node(index)).address, 10809).into())
    }

    pub fn daemon(&mut self, target: Target) -> &mut Daemon {
        &mut self.daemons[target.index()]
    }

    fn host(&self, target: Target) -> &Host {
        &self.hosts[target.index()]
    }

    pub fn cut(&mut self, one: Target, other: Target) {
        let [one, other] = [one, other].map(|it| self.host(it).clone());
        self.network.cut(&one, &[other]);
    }

    pub fn heal(&mut self) {
        self.network.heal();
    }

    /// The index of each node's backup.
    pub fn backups(&self) -> [Option<usize>; NODES] {
        let rows = self.rows("nodes");
        let row =
            |index: usize| rows.as_array()?.iter().find(|it| it["node"] == index + 1).cloned();
        std::array::from_fn(|index| Some(row(index)?["backup"].as_u64()? as usize - 1))
    }

    /// Waits until every node mirrors and the status is like this.
    pub fn await_mirroring(&mut self, status: Value) {
        let mirrors = |node: &&Value| node["state"] == "live" && !node["backup"].is_null();
        wait_until(&format!("every node to mirror, with {status}"), || {
            self.daemons.iter_mut().for_each(Daemon::assert_running);
            self.rows("nodes").as_array().unwrap().iter().filter(mirrors).count() == NODES
                && fits(&self.rows("status"), &json!([status]))
        });
    }

    /// An empty array if the command fails.
    pub fn rows(&self, query: &str) -> Value {
        Process::run(&mut under(&["timeout", "5"], &self.command(&format!("{query} --json"))))
            .rows()
    }

    fn command(&self, words: &str) -> Command {
        self.binary.command(&format!("--server {}:7420 {words}", self.host(Target::Server).address))
    }
}

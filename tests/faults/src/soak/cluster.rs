//! A lock server, a store, and three cache nodes that back each other up in a ring.

use std::array;
use std::net::SocketAddr;
use std::time::Duration;

use heirlock_harness::{Binary, Process, fits, free_addresses, own_host, wait_until};
use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::scenario::SERVER_FLAGS;

pub const VOLUME: &str = "volume";
pub const NODES: usize = 3;
/// Unlike a flag, it can be replaced for a restart.
pub const SHARDS_VARIABLE: &str = "HEIRLOCK_SHARDS";

/// One node flushes only when recalled, one also by the clock, and one also for lack of room.
const NODE_FLAGS: [&str; NODES] =
    ["--flush-interval 1h", "--flush-interval 300ms", "--flush-interval 1h --cache-size 1MiB"];

pub struct Cluster {
    pub nodes: Vec<Daemon>,
    pub server: Daemon,
    store: Daemon,
    pub nbd_addresses: [SocketAddr; NODES],
    binary: Binary,
    server_address: SocketAddr,
}

impl Cluster {
    pub fn start(binary: &Binary, volume_bytes: usize, lease: Duration) -> Self {
        let [server, store, rest @ ..] = free_addresses::<{ 2 + 2 * NODES }>(own_host());
        let (nbd_addresses, mirrors) = (array::from_fn(|node| rest[node]), &rest[NODES..]);
        let start = |name: &str, listeners, words: String| {
            let mut command = binary.command(&format!("--server {server} {words}"));
            command.env(SHARDS_VARIABLE, "2");
            Daemon::start(name, command, listeners)
        };
        let start_node = |index: usize| {
            let (node, next) = (index + 1, (index + 1) % NODES);
            let words = format!(
                "cache-node --node {node} --store {store} --nbd-listen {} --mirror-listen {} \
                 --backup {}@{} --lease {}ms {}",
                nbd_addresses[index],
                mirrors[index],
                next + 1,
                mirrors[next],
                lease.as_millis(),
                NODE_FLAGS[index],
            );
            start(&format!("node-{node}"), 2, words)
        };
        let serve = format!("serve --listen {server} --state-dir state {SERVER_FLAGS}");
        let keep = format!("store --listen {store} --file {VOLUME} --size {volume_bytes}");
        Self {
            server: start("server", 1, serve),
            store: start("store", 1, keep),
            nodes: (0..NODES).map(start_node).collect(),
            nbd_addresses,
            binary: binary.clone(),
            server_address: server,
        }
    }

    /// Waits until the cluster can take another fault: every node mirrors, and no heir is at work.
    pub fn await_health(&mut self) {
        let mirrors = |node: &&Value| node["state"] == "live" && !node["backup"].is_null();
        let calm = json!([{"open_recoveries": 0, "marks": 0, "knowledge_lost": 0}]);
        wait_until("every node to mirror, with no recovery or mark left", || {
            let others = [&mut self.server, &mut self.store];
            self.nodes.iter_mut().chain(others).for_each(Daemon::assert_running);
            self.rows("nodes").as_array().unwrap().iter().filter(mirrors).count() == NODES
                && fits(&self.rows("status"), &calm)
        });
    }

    /// An empty array if the command fails.
    fn rows(&self, query: &str) -> Value {
        let words = format!("{query} --json --server {}", self.server_address);
        Process::run(&mut self.binary.command(&words)).rows()
    }
}

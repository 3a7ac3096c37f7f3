//! A lock server, a store and nodes 1 to 3, on addresses that stay the same across restarts.

use std::path::PathBuf;
use std::time::Duration;

use heirlock_harness::{LONG_LEASE, Outcome, Process, Server, command, eventually, heirlock, nbd};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

pub const STRIPE: usize = 64 << 10;
/// For a node that flushes only when it is recalled, though `qemu-io` asks it to after each write.
pub const KEEPS_WRITES: &str = "--flush-interval 1h --flush-to mirror";
pub const A: usize = 1;
pub const B: usize = 2;
pub const C: usize = 3;

pub struct Cluster {
    nodes: [Option<Process>; 4],
    pub store: Option<Process>,
    pub server: Server,
    pub directory: TempDir,
    /// Where nodes that start from now on look for the store, if not at its own address.
    pub store_relay: Option<String>,
    /// For the store.
    pub store_flags: String,
    size: usize,
}

impl Cluster {
    /// With only the lock server running.
    pub fn bare(size: usize) -> Self {
        Self::around(Server::start("--recovery-period unlimited"), size)
    }

    pub fn around(server: Server, size: usize) -> Self {
        Self {
            nodes: Default::default(),
            store: None,
            server,
            directory: TempDir::new().unwrap(),
            store_relay: None,
            store_flags: String::new(),
            size,
        }
    }

    pub fn with_store(size: usize) -> Self {
        let mut cluster = Self::bare(size);
        cluster.start_store();
        cluster
    }

    /// A mirrors to B, and flushes nothing in the background. C has no backup.
    pub fn trio(size: usize, lease_of_a: Duration) -> Self {
        let mut cluster = Self::with_store(size);
        cluster.start_node(A, Some(B), lease_of_a, KEEPS_WRITES);
        [B, C].into_iter().for_each(|node| cluster.start_node(node, None, LONG_LEASE, ""));
        cluster.await_backups(&[Some(B), None, None]);
        cluster
    }

    pub fn start_store(&mut self) {
        let (address, size, flags) = (self.address(0), self.size, &self.store_flags);
        let mut command = heirlock(&format!("store --listen {address} --size {size} {flags}"));
        let mut store = Process::spawn(command.arg("--file").arg(self.volume()));
        assert_eq!(store.listening_on(), format!("tcp://{address}"));
        self.store = Some(store);
    }

    pub fn start_node(&mut self, node: usize, backup: Option<usize>, lease: Duration, flags: &str) {
        let backup =
            backup.map(|it| format!("--backup {it}@{}", self.address(10 + it))).unwrap_or_default();
        let store = self.store_relay.clone().unwrap_or(self.address(0));
        let (nbd, mirror) = (self.address(node), self.address(10 + node));
        let mut process = Process::spawn(&mut self.server.command(&format!(
            "cache-node --node {node} --store {store} --nbd-listen {nbd} --mirror-listen {mirror} \
             --lease {}ms {backup} {flags}",
            lease.as_millis()
        )));
        assert_eq!(process.listening_on(), format!("nbd://{nbd}"));
        assert_eq!(process.listening_on(), format!("tcp://{mirror}"));
        self.nodes[node] = Some(process);
    }

    pub fn node(&mut self, node: usize) -> &mut Process {
        self.nodes[node].as_mut().unwrap()
    }

    /// Kills a node and fails its session, without the wait for its lease.
    pub fn fence(&mut self, node: usize) {
        self.node(node).end_with(Signal::KILL);
        self.server.run(&format!("evict {node} --fenced")).succeeds();
    }

    /// Waits until exactly the first nodes are live, with these backups.
    #[track_caller]
    pub fn await_backups(&self, backups: &[Option<usize>]) {
        let rows: Vec<_> =
            backups.iter().map(|it| json!({"state": "live", "backup": it})).collect();
        self.server.await_rows("nodes", rows.into());
        // A primary hears after the server, and writes through until then.
        for (node, _) in self.nodes[A..].iter().zip(backups).filter(|(_, it)| it.is_some()) {
            eventually(|| {
                let log = node.as_ref().unwrap().read_stderr();
                let last_change = log.rfind("writing through").max(log.rfind("joined"));
                (log.rfind("mirroring") > last_change).then_some(()).ok_or(log)
            });
        }
    }

    #[track_caller]
    pub fn await_log(&mut self, node: usize, text: &str) {
        self.node(node).await_log(text, 1);
    }

    /// The lock server's loopback address is this test's alone, and these ports are never handed
    /// out as ephemeral ones.
    pub fn address(&self, number: usize) -> String {
        format!("{}:{}", self.server.listeners.tcp.ip(), 17_430 + number)
    }

    pub fn url(&self, node: usize) -> String {
        format!("nbd://{}", self.address(node))
    }

    pub fn volume(&self) -> PathBuf {
        self.directory.path().join("volume")
    }

    pub fn stored(&self) -> Vec<u8> {
        std::fs::read(self.volume()).unwrap()
    }

    /// Runs a program in the cluster's directory. Its words are those of `line`.
    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        let (program, words) = line.split_once(' ').unwrap();
        Process::run(command(program, words).current_dir(&self.directory))
    }

    #[track_caller]
    pub fn qemu_io(&self, node: usize, commands: &str) -> Outcome {
        nbd::qemu_io(&self.address(node), commands)
    }
}

/// The trio, for a test that does not wait for a lease.
pub fn trio() -> Cluster {
    Cluster::trio(32 * STRIPE, LONG_LEASE)
}

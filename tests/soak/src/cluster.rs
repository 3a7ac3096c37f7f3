//! A lock server, a store, and three cache nodes that back each other up in a ring.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{array, env, io};

use heirlock_soak::daemon::Daemon;
use heirlock_soak::wait::Waiter;
use serde_json::Value;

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
    pub volume: PathBuf,
    program: Program,
}

struct Program {
    path: PathBuf,
    server: SocketAddr,
}

impl Cluster {
    pub fn start(
        program: &Path,
        directory: &Path,
        volume_bytes: usize,
        lease: Duration,
    ) -> anyhow::Result<Self> {
        let [server, store, rest @ ..] = free_addresses::<{ 2 + 2 * NODES }>()?;
        let (nbd_addresses, mirrors) = (array::from_fn(|node| rest[node]), &rest[NODES..]);
        let program = Program { path: program.canonicalize()?, server };
        let start = |name: &str, listeners, words: String| {
            let mut command = program.command(&words);
            command.current_dir(directory).env(SHARDS_VARIABLE, "2");
            Daemon::start(command, listeners, directory.join(format!("{name}.log")))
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
        // With no limit to the period, a slow machine cannot make a backup late.
        let serve = format!(
            "serve --listen {server} --state-dir state --spin 0s --recovery-period unlimited"
        );
        let keep = format!("store --listen {store} --file volume --size {volume_bytes}");
        Ok(Self {
            server: start("server", 1, serve)?,
            store: start("store", 1, keep)?,
            nodes: (0..NODES).map(start_node).collect::<Result<_, _>>()?,
            nbd_addresses,
            volume: directory.join("volume"),
            program,
        })
    }

    /// Waits until the cluster can take another fault: every node mirrors, and no heir is at work.
    pub fn await_health(&mut self, waiter: &Waiter) -> anyhow::Result<()> {
        waiter.until("every node to mirror, with no recovery or mark left", || {
            for daemon in self.nodes.iter_mut().chain([&mut self.server, &mut self.store]) {
                daemon.running()?;
            }
            let mirrors = |node: &&Value| node["state"] == "live" && !node["backup"].is_null();
            let is_calm = |status: &Value| {
                ["open_recoveries", "marks", "knowledge_lost"].iter().all(|&it| status[it] == 0)
            };
            Ok(self.program.rows("nodes")?.iter().filter(mirrors).count() == NODES
                && self.program.rows("status")?.iter().any(is_calm))
        })
    }
}

impl Program {
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.path);
        // Only the level of the logs is the developer's to choose.
        let settings = env::vars_os().filter(|(name, _)| {
            name.to_string_lossy().starts_with("HEIRLOCK_") && name != "HEIRLOCK_LOG_LEVEL"
        });
        for (name, _) in settings {
            command.env_remove(name);
        }
        command.arg(format!("--server={}", self.server)).args(words.split_whitespace());
        command
    }

    /// None if the command fails.
    fn rows(&self, words: &str) -> anyhow::Result<Vec<Value>> {
        let output = self.command(words).arg("--json").output()?;
        let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

/// On a loopback address of this run's own, so that nobody takes a port during a restart.
fn free_addresses<const N: usize>() -> io::Result<[SocketAddr; N]> {
    let host = Ipv4Addr::from(127 << 24 | (1 + std::process::id() % 0x3ffe) << 10 | 1);
    let listeners = (0..N).map(|_| TcpListener::bind((host, 0))).collect::<io::Result<Vec<_>>>()?;
    Ok(array::from_fn(|index| listeners[index].local_addr().expect("it is bound")))
}

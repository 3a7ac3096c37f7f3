//! The demo's processes and files, which go when it does.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heirlock::NodeId;
use heirlock::internals::wire::operator::{Query, Status};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use super::timeline::Timeline;
use crate::commands::operator::Operator;
use crate::commands::options::Shared;

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// On a signal it kills the children, which makes whatever the demo is waiting for fail.
#[derive(Default)]
pub struct Interrupt {
    raised: AtomicBool,
    children: Mutex<Vec<(&'static str, Child)>>,
}

impl Interrupt {
    pub fn watch() -> Result<Arc<Self>> {
        let (mut signals, interrupt) =
            (Signals::new([SIGINT, SIGTERM, SIGHUP])?, Arc::new(Self::default()));
        let shared = interrupt.clone();
        std::thread::spawn(move || {
            signals.forever().next();
            shared.raised.store(true, Ordering::SeqCst);
            shared.kill_children();
        });
        Ok(interrupt)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.raised.load(Ordering::SeqCst), "interrupted");
        Ok(())
    }

    /// In reverse order of starting, so that none lives to complain of another's death.
    fn kill_children(&self) {
        for (_, mut child) in self.children().drain(..).rev() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    fn children(&self) -> MutexGuard<'_, Vec<(&'static str, Child)>> {
        self.children.lock().expect("nothing panics while it has them")
    }
}

pub struct Cluster<'a> {
    timeline: &'a Timeline,
    interrupt: &'a Interrupt,
    directory: TempDir,
    server: String,
    store: String,
}

pub struct Node {
    pub nbd: String,
    pub mirror: String,
}

impl<'a> Cluster<'a> {
    pub fn new(timeline: &'a Timeline, interrupt: &'a Interrupt) -> Result<Self> {
        let directory = TempDir::with_prefix("heirlock-demo-")
            .context("cannot make a directory; check TMPDIR")?;
        Ok(Self { timeline, interrupt, directory, server: String::new(), store: String::new() })
    }

    pub fn volume(&self) -> PathBuf {
        self.directory.path().join("volume")
    }

    pub fn start_server(&mut self, period: &str) -> Result<()> {
        let flags =
            format!("serve --listen 127.0.0.1:0 --state-dir state --recovery-period {period}");
        [self.server] = self.start("server", &flags)?;
        Ok(())
    }

    pub fn start_store(&mut self) -> Result<()> {
        [self.store] = self.start("store", "store --listen 127.0.0.1:0 --file volume")?;
        Ok(())
    }

    pub fn start_node(
        &self,
        name: &'static str,
        node: NodeId,
        lease: Duration,
        more: &str,
    ) -> Result<Node> {
        let flags = format!(
            "cache-node --node {node} --server {} --store {} --lease {}ms --flush-interval 1h \
             --nbd-listen 127.0.0.1:0 --mirror-listen 127.0.0.1:0 {more}",
            self.server,
            self.store,
            lease.as_millis()
        );
        let [nbd, mirror] = self.start(name, &flags)?;
        self.await_condition("a node to join", || Ok(self.timeline.has(name, "node")))?;
        Ok(Node { nbd, mirror })
    }

    pub fn kill(&self, name: &str) -> Result<()> {
        let mut children = self.interrupt.children();
        Ok(children
            .iter_mut()
            .filter(|(it, _)| *it == name)
            .try_for_each(|(_, child)| child.kill())?)
    }

    pub fn has_waiter(&self) -> Result<bool> {
        let shared = Shared {
            space: Default::default(),
            key_file: None,
            server: self.server.clone(),
            json: false,
            cluster: None,
            encryption: Default::default(),
        };
        let rows: Vec<Status> = Operator::connect(&shared)?.rows(Query::Status)?;
        Ok(rows.iter().any(|status| status.waiters > 0))
    }

    pub fn await_condition(&self, what: &str, is_met: impl Fn() -> Result<bool>) -> Result<()> {
        let give_up_at = Instant::now() + TIMEOUT;
        while !is_met()? {
            self.interrupt.check()?;
            ensure!(Instant::now() < give_up_at, "gave up waiting for {what}");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Starts this program with other arguments, and returns the addresses that it announces.
    fn start<const N: usize>(&self, name: &'static str, flags: &str) -> Result<[String; N]> {
        let mut command = Command::new(std::env::current_exe()?);
        // A cache node's debug lines tell of recalls and flushes; the server's are about its speed.
        let level = if name == "server" { "info" } else { "debug" };
        command.args(flags.split_whitespace()).args(["--log-format", "json", "--log-level", level]);
        command.env_clear().current_dir(&self.directory);
        // In a group of its own, Ctrl-C reaches only the demo, which then kills it.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let (out, log) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
        self.interrupt.children().push((name, child));
        let timeline = self.timeline.clone();
        let logger = std::thread::spawn(move || {
            BufReader::new(log)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| timeline.add_log(name, &line));
        });
        let lines = BufReader::new(out).lines().map_while(Result::ok).take(N);
        let addresses: Vec<_> =
            lines.filter_map(|line| Some(line.split_once("://")?.1.to_owned())).collect();
        addresses.try_into().map_err(|_| {
            // Its log says why.
            let _ = logger.join();
            anyhow::anyhow!("{name} did not start")
        })
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        self.interrupt.kill_children();
    }
}

//! The two lock servers, and what they say of themselves.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use heirlock_soak::daemon::Daemon;
use heirlock_soak::wait::Waiter;
use serde_json::Value;

use crate::network::{Host, Network};

pub const ETCD_LEASE: Duration = Duration::from_secs(2);
pub const ACTIVE_KEY: &str = "/heirlock/active";

pub struct Servers {
    pub program: PathBuf,
    pub hosts: Vec<Host>,
    pub daemons: Vec<Daemon>,
}

/// One server's spell as the active one.
#[derive(Clone, Copy)]
pub struct Term {
    pub server: usize,
    pub epoch: u64,
}

impl Servers {
    pub fn start(program: &Path, network: &mut Network, etcd: &str) -> anyhow::Result<Self> {
        let hosts = network.add_hosts("server", 2)?;
        let start = |host: &Host| {
            // With no limit to the period, a slow machine cannot make a backup late.
            let words = format!(
                "serve --listen {}:7420 --insecure --etcd {etcd} --etcd-prefix /heirlock \
                 --etcd-lease {}s --shards 2 --spin 0s --recovery-period unlimited",
                host.address,
                ETCD_LEASE.as_secs(),
            );
            host.start(program, &words, 1)
        };
        let daemons = hosts.iter().map(start).collect::<Result<_, _>>()?;
        Ok(Self { program: program.into(), hosts, daemons })
    }

    pub fn urls(&self) -> String {
        self.hosts.iter().map(url).collect::<Vec<_>>().join(",")
    }

    /// Waits until one server is active and the other stands by.
    pub fn await_pair(&mut self, waiter: &Waiter) -> anyhow::Result<Term> {
        waiter.find("one active server and one standby", || {
            self.daemons.iter_mut().try_for_each(|daemon| daemon.running().map(drop))?;
            let status = self.status(&self.urls())?;
            let stands_by = |server: usize| self.entry(&status, server)["role"] == "standby";
            Ok((0..2).find_map(|it| self.term(&status, it).filter(|_| stands_by(1 - it))))
        })
    }

    /// Waits until the other server is active.
    pub fn await_successor(&self, of: Term, waiter: &Waiter) -> anyhow::Result<Term> {
        waiter.find("the standby to take over", || self.term_of(1 - of.server))
    }

    /// Waits until either server is active in a later epoch.
    pub fn await_new_term(&self, after: Term, waiter: &Waiter) -> anyhow::Result<()> {
        waiter.until("a new epoch", || {
            let terms = [self.term_of(0)?, self.term_of(1)?];
            Ok(terms.iter().flatten().any(|term| term.epoch > after.epoch))
        })
    }

    /// Waits until a server has failed these nodes' sessions, or the other has succeeded it.
    pub fn await_failure(&self, term: Term, nodes: &[u32], waiter: &Waiter) -> anyhow::Result<()> {
        waiter.until("the sessions that are cut off to fail", || {
            let rows = self.rows(&url(&self.hosts[term.server]), "nodes")?;
            let is_listed = |&node: &u32| rows.iter().any(|row| row["node"] == node);
            let are_gone = !rows.is_empty() && !nodes.iter().any(is_listed);
            Ok(are_gone || self.term_of(1 - term.server)?.is_some_and(|it| it.epoch > term.epoch))
        })
    }

    /// Asks only this server, since the other may be stopped.
    fn term_of(&self, server: usize) -> anyhow::Result<Option<Term>> {
        Ok(self.term(&self.status(&url(&self.hosts[server]))?, server))
    }

    fn term(&self, status: &Value, server: usize) -> Option<Term> {
        let entry = self.entry(status, server);
        let epoch = entry["epoch"].as_str()?.parse().ok()?;
        (entry["role"] == "active").then_some(Term { server, epoch })
    }

    fn entry<'a>(&self, status: &'a Value, server: usize) -> &'a Value {
        let mut entries = status["servers"].as_array().into_iter().flatten();
        entries.find(|entry| entry["url"] == url(&self.hosts[server])).unwrap_or(&Value::Null)
    }

    fn status(&self, urls: &str) -> anyhow::Result<Value> {
        Ok(self.rows(urls, "status")?.pop().unwrap_or_default())
    }

    /// None if the command fails.
    fn rows(&self, urls: &str, query: &str) -> anyhow::Result<Vec<Value>> {
        let output =
            Command::new(&self.program).args([query, "--json", "--server", urls]).output()?;
        let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

fn url(host: &Host) -> String {
    format!("tcp://{}:7420", host.address)
}

//! The lock servers, and what a pair of them says of itself.

use std::time::Duration;

use heirlock_harness::{Binary, Process, wait_for, wait_until};
use serde_json::Value;

use crate::daemon::Daemon;
use crate::network::{Host, Network};
use crate::scenario::SERVER_FLAGS;

pub const ETCD_LEASE: Duration = Duration::from_secs(2);
pub const PREFIX: &str = "/heirlock";
pub const ACTIVE_KEY: &str = "/heirlock/active";
/// The period is long enough for any fault, and lets a blind recovery end so that it can be judged.
const REPLICATING_FLAGS: &str = "--spin 0s --recovery-period 30s --replicate";

pub struct Servers {
    pub binary: Binary,
    pub hosts: Vec<Host>,
    pub daemons: Vec<Daemon>,
    pub replicate: bool,
}

/// One server's spell as the active one.
#[derive(Clone, Copy)]
pub struct Term {
    pub server: usize,
    pub epoch: u64,
}

impl Servers {
    pub fn start(binary: &Binary, network: &mut Network, etcd: &str, replicate: bool) -> Self {
        Self::start_on(network.add_hosts("server", 2), binary, etcd, replicate)
    }

    pub fn start_on(hosts: Vec<Host>, binary: &Binary, etcd: &str, replicate: bool) -> Self {
        let flags = if replicate { REPLICATING_FLAGS } else { SERVER_FLAGS };
        let start = |host: &Host| {
            let words = format!(
                "serve --listen {}:7420 --insecure --etcd {etcd} --etcd-prefix {PREFIX} \
                 --etcd-lease {}s --shards 2 {flags}",
                host.address,
                ETCD_LEASE.as_secs(),
            );
            host.start(&binary.command(&words), 1)
        };
        let daemons = hosts.iter().map(start).collect();
        Self { binary: binary.clone(), hosts, daemons, replicate }
    }

    pub fn urls(&self) -> String {
        self.hosts.iter().map(url).collect::<Vec<_>>().join(",")
    }

    /// Waits until one server is active and the other stands by, in step if it is meant to be.
    pub fn await_pair(&mut self) -> Term {
        wait_for("one active server and one standby", || {
            self.daemons.iter_mut().for_each(Daemon::assert_running);
            let status = self.status(&self.urls());
            let stands_by = |server: usize| self.entry(&status, server)["role"] == "standby";
            let term = (0..2).find_map(|it| self.term(&status, it).filter(|_| stands_by(1 - it)));
            term.filter(|_| has_standby_in_step(&status) == self.replicate)
        })
    }

    /// Waits until the other server is active.
    pub fn await_successor(&self, of: Term) -> Term {
        wait_for("the standby to take over", || self.term_of(1 - of.server))
    }

    /// Waits until the active server has given its standby up, or has been succeeded by it.
    pub fn await_removal(&self, term: Term) {
        wait_until("the standby's removal", || {
            !has_standby_in_step(&self.status(&url(&self.hosts[term.server])))
        })
    }

    /// Waits until either server is active in a later epoch.
    pub fn await_new_term(&self, after: Term) {
        wait_until("a new epoch", || {
            let terms = [self.term_of(0), self.term_of(1)];
            terms.iter().flatten().any(|term| term.epoch > after.epoch)
        })
    }

    /// Waits until a server has failed these nodes' sessions, or the other has succeeded it.
    pub fn await_failure(&self, term: Term, nodes: &[u32]) {
        wait_until("the sessions that are cut off to fail", || {
            let rows = self.rows(&url(&self.hosts[term.server]), "nodes");
            let rows = rows.as_array().expect("they are an array");
            let is_listed = |&node: &u32| rows.iter().any(|row| row["node"] == node);
            let are_gone = !rows.is_empty() && !nodes.iter().any(is_listed);
            are_gone || self.term_of(1 - term.server).is_some_and(|it| it.epoch > term.epoch)
        })
    }

    /// Asks only this server, since the other may be stopped.
    fn term_of(&self, server: usize) -> Option<Term> {
        self.term(&self.status(&url(&self.hosts[server])), server)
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

    pub fn status(&self, urls: &str) -> Value {
        self.rows(urls, "status")[0].clone()
    }

    /// An empty array if the command fails.
    pub fn rows(&self, urls: &str, query: &str) -> Value {
        Process::run(&mut self.binary.command(&format!("{query} --json --server {urls}"))).rows()
    }
}

fn has_standby_in_step(status: &Value) -> bool {
    status["standbys"].as_array().into_iter().flatten().any(|it| it["state"] == "in-step")
}

pub fn url(host: &Host) -> String {
    format!("tcp://{}:7420", host.address)
}

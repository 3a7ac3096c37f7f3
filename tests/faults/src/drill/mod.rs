//! The drill: real servers fail over on a real etcd, with every process on a host of its own.

mod cache;
mod casualty;
pub mod check;
pub mod client;
pub mod etcd;
mod fault;
pub mod history;
pub mod load;
pub mod servers;

use std::fs::File;

use fastrand::Rng;
use heirlock_harness::Binary;

use crate::network::Network;
use crate::scenario::{self, Scenario};
use casualty::Casualty;
use etcd::{DEFAULT, Etcd};
use fault::Fault;
use history::{Episode, Event, now};
use load::Load;
use servers::{Servers, Term};

/// One mistake of a server's tends to cause thousands.
pub const VIOLATIONS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Keep the standby in step, strike it too, and fail a node at each fault. Also fails on a
    /// blind recovery or lost knowledge while the standby was in step
    #[arg(long)]
    replicate: bool,
}

/// Everything that a fault can strike.
struct Cluster {
    load: Load,
    servers: Servers,
    etcd: Etcd,
    network: Network,
}

struct Drill {
    cluster: Cluster,
    term: Term,
    episodes: Vec<Episode>,
}

pub fn run(binary: &Binary, mut rng: Rng, faults: usize, Options { replicate }: Options) {
    let mut cluster = Cluster::start(binary, &mut rng, replicate);
    let term = cluster.await_health();
    // The first election is no takeover.
    cluster.takeovers();
    let drill = Drill { term, cluster, episodes: Vec::new() };
    scenario::run(drill, Fault::schedule(rng, faults, replicate));
}

impl Cluster {
    fn start(binary: &Binary, rng: &mut Rng, replicate: bool) -> Self {
        let mut network = Network::new();
        let mut etcd = Etcd::start(&mut network);
        etcd.await_leader();
        let servers = Servers::start(binary, &mut network, &etcd.urls, replicate);
        let load = Load::start(&mut network, &servers.urls(), DEFAULT, client::CLIENTS, rng);
        Self { load, servers, etcd, network }
    }

    /// Waits until it can take another fault.
    fn await_health(&mut self) -> Term {
        self.etcd.await_leader();
        // First, so that the grants cannot be a deposed server's last.
        self.servers.await_pair();
        self.load.await_grants(&[]);
        self.servers.await_pair()
    }

    fn takeovers(&mut self) -> Vec<bool> {
        let elections = if self.servers.replicate { self.etcd.elections() } else { Vec::new() };
        elections.iter().map(|it| it.is_in_step).collect()
    }
}

impl Scenario for Drill {
    type Fault = Fault;

    fn inflict(&mut self, fault: &Fault) {
        self.episodes.push(Episode {
            name: format!("fault {}: {fault}", self.episodes.len() + 1),
            struck: now(),
            cut_off: fault.cut_off.clone(),
            no_quorum: fault.breaks_quorum(),
            ..Episode::default()
        });
        let (cluster, episode) =
            (&mut self.cluster, self.episodes.last_mut().expect("just pushed"));
        let casualty = fault.casualty.map(|fate| Casualty::start(&cluster.servers, fate));
        fault.inflict(cluster, self.term);
        episode.cured = Some(now());
        if let Some(casualty) = casualty {
            casualty.recover(&cluster.servers, episode);
        }
        self.term = cluster.await_health();
        episode.takeovers = cluster.takeovers();
    }

    fn check_records(&mut self) {
        let file = File::create("faults.history").unwrap();
        self.episodes.iter().for_each(|episode| history::append(&file, episode).unwrap());
        let histories = self.cluster.load.finish();
        let violations = check::check(&histories, &self.episodes, client::CONTENDED);
        violations.iter().take(VIOLATIONS_SHOWN).for_each(|violation| eprintln!("{violation}"));
        assert!(violations.is_empty(), "the checker found {} violations", violations.len());
    }

    fn progress(&self) -> String {
        let load = &self.cluster.load;
        let (all, cold) = check::count_takeovers(&self.episodes);
        let takeovers = self
            .cluster
            .servers
            .replicate
            .then(|| format!(", {} of {all} takeovers in step", all - cold));
        format!(
            "server-{} active, {} grants, {} in jeopardy, {} lost{}",
            self.term.server,
            load.count(|event| matches!(event, Event::Granted { .. })),
            load.count(|event| matches!(event, Event::Jeopardy)),
            load.count(|event| matches!(event, Event::Lost { .. })),
            takeovers.unwrap_or_default(),
        )
    }
}

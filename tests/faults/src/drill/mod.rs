//! The drill: real servers fail over on a real etcd, with every process on a host of its own.

mod cache;
mod check;
pub mod client;
mod etcd;
mod fault;
mod history;
mod load;
mod network;
mod servers;

use std::fs::File;

use fastrand::Rng;
use heirlock_harness::Binary;

use crate::scenario::{self, Scenario};
use etcd::Etcd;
use fault::Fault;
use history::{Episode, Event, now};
use load::Load;
use network::Network;
use servers::{Servers, Term};

/// One mistake of a server's tends to cause thousands.
const VIOLATIONS_SHOWN: usize = 10;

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

pub fn run(binary: &Binary, mut rng: Rng, faults: usize) {
    let mut cluster = Cluster::start(binary, &mut rng);
    let drill = Drill { term: cluster.await_health(), cluster, episodes: Vec::new() };
    scenario::run(drill, Fault::schedule(rng, faults));
}

impl Cluster {
    fn start(binary: &Binary, rng: &mut Rng) -> Self {
        let mut network = Network::new();
        let mut etcd = Etcd::start(&mut network);
        etcd.await_leader();
        let servers = Servers::start(binary, &mut network, &etcd.urls);
        let load = Load::start(&mut network, &servers.urls(), rng);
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
}

impl Scenario for Drill {
    type Fault = Fault;

    fn inflict(&mut self, fault: &Fault) {
        self.episodes.push(Episode {
            name: format!("fault {}: {fault}", self.episodes.len() + 1),
            struck: now(),
            cured: None,
            cut_off: fault.cut_off.clone(),
            no_quorum: fault.breaks_quorum(),
        });
        fault.inflict(&mut self.cluster, self.term);
        self.episodes.last_mut().expect("just pushed").cured = Some(now());
        self.term = self.cluster.await_health();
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
        format!(
            "server-{} active, {} grants, {} in jeopardy, {} lost",
            self.term.server,
            load.count(|event| matches!(event, Event::Granted { .. })),
            load.count(|event| matches!(event, Event::Jeopardy)),
            load.count(|event| matches!(event, Event::Lost { .. })),
        )
    }
}

//! Several spaces on three servers. Each space has the drill's load and the drill's checker, and
//! all use the same node numbers and locks.

mod cluster;
mod fault;

use std::fs::File;

use fastrand::Rng;
use heirlock_harness::Binary;

use crate::drill::history::{self, Episode, Event, now};
use crate::drill::{VIOLATIONS_SHOWN, check, client};
use crate::scenario::{self, Scenario};
use cluster::{Cluster, Homes, SPACES};
use fault::Fault;

#[derive(clap::Args)]
pub struct Options {
    /// Keep a standby in step for each space. Also fails if takeovers are often cold
    #[arg(long)]
    replicate: bool,
}

struct Spaces {
    cluster: Cluster,
    homes: Homes,
    /// By space.
    episodes: [Vec<Episode>; SPACES.len()],
    /// All, and those with a standby in step.
    takeovers: (usize, usize),
}

pub fn run(binary: &Binary, mut rng: Rng, faults: usize, Options { replicate }: Options) {
    let mut cluster = Cluster::start(binary, &mut rng, replicate);
    let homes = cluster.await_health();
    // The first elections are no takeovers.
    cluster.etcd.elections();
    let spaces = Spaces { cluster, homes, episodes: Default::default(), takeovers: (0, 0) };
    scenario::run(spaces, Fault::schedule(rng, faults));
}

impl Scenario for Spaces {
    type Fault = Fault;

    fn inflict(&mut self, fault: &Fault) {
        let name = format!("fault {}: {fault}", self.episodes[0].len() + 1);
        let episode = Episode { name, struck: now(), ..Episode::default() };
        self.episodes.iter_mut().for_each(|it| it.push(episode.clone()));
        let concerned = fault.inflict(&mut self.cluster, self.homes);
        let cured = Some(now());
        self.homes = self.cluster.await_health();
        let elections = self.cluster.etcd.elections();
        for (space, episodes) in SPACES.into_iter().zip(&mut self.episodes) {
            let own = elections.iter().filter(|it| it.space == space);
            let takeovers = Vec::from_iter(own.map(|it| it.is_in_step));
            assert!(
                takeovers.is_empty() || concerned.contains(&space),
                "`{space}` has had an election, though the fault concerned only {concerned:?}"
            );
            assert!(
                !fault.is_planned() || !takeovers.contains(&false),
                "`{space}` has moved without its table, and so has had a grace"
            );
            let episode = episodes.last_mut().expect("just pushed");
            episode.cured = cured;
            if self.cluster.servers.replicate {
                episode.takeovers = takeovers;
            }
        }
        self.takeovers.0 += elections.len();
        self.takeovers.1 += elections.iter().filter(|it| it.is_in_step).count();
    }

    fn check_records(&mut self) {
        let file = File::create("faults.history").unwrap();
        self.episodes[0].iter().for_each(|episode| history::append(&file, episode).unwrap());
        let mut count = 0;
        for (index, load) in self.cluster.loads.iter_mut().enumerate() {
            let found = check::check(&load.finish(), &self.episodes[index], client::CONTENDED);
            found.iter().take(VIOLATIONS_SHOWN).for_each(|it| eprintln!("{}: {it}", SPACES[index]));
            count += found.len();
        }
        assert!(count == 0, "the checker found {count} violations");
    }

    fn progress(&self) -> String {
        let is_grant = |event: &Event| matches!(event, Event::Granted { .. });
        let grants: usize = self.cluster.loads.iter().map(|it| it.count(is_grant)).sum();
        let (all, in_step) = self.takeovers;
        format!(
            "on servers {:?}, {grants} grants, {in_step} of {all} takeovers in step",
            self.homes
        )
    }
}

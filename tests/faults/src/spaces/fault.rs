//! The faults. Each lasts until the cluster has shown its answer, and is then undone.

use std::{fmt, thread};

use fastrand::Rng;
use rustix::process::Signal;

use super::cluster::{Cluster, Homes, SERVERS, SPACES};
use crate::drill::servers::ETCD_LEASE;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Move,
    Balance,
    Drain,
    Terminate,
    Kill,
    Stop,
    CutFromEtcd,
    /// Its server's lease lives on.
    DeleteKey,
    KillEtcdLeader,
}

/// With their weights. A run starts with one of each.
const KINDS: [(Kind, usize); 9] = [
    (Kind::Move, 10),
    (Kind::Drain, 4),
    (Kind::Balance, 3),
    (Kind::Kill, 4),
    (Kind::DeleteKey, 2),
    (Kind::Terminate, 3),
    (Kind::Stop, 1),
    (Kind::CutFromEtcd, 1),
    (Kind::KillEtcdLeader, 1),
];

pub struct Fault {
    kind: Kind,
    /// It strikes this space, or the server that has it.
    space: usize,
    /// How far on from that server another is, which takes the orders or the space.
    step: usize,
}

impl Fault {
    pub fn schedule(mut rng: Rng, count: usize) -> Vec<Self> {
        let all = KINDS.map(|(kind, weight)| vec![kind; weight]).concat();
        let draw = |number| Self {
            kind: KINDS.get(number).map_or_else(|| all[rng.usize(..all.len())], |it: &(_, _)| it.0),
            space: rng.usize(..SPACES.len()),
            step: rng.usize(1..SERVERS),
        };
        (0..count).map(draw).collect()
    }

    /// Then every table must be handed over.
    pub fn is_planned(&self) -> bool {
        matches!(self.kind, Kind::Move | Kind::Balance | Kind::Drain | Kind::Terminate)
    }

    /// Returns the only spaces that may have an election.
    pub fn inflict(&self, cluster: &mut Cluster, homes: Homes) -> Vec<&'static str> {
        let (space, victim) = (SPACES[self.space], homes[self.space]);
        let (other, url) = ((victim + self.step) % SERVERS, cluster.url(victim));
        let its_own = SPACES.into_iter().zip(homes).filter(|it| it.1 == victim).map(|it| it.0);
        let its_own = Vec::from_iter(its_own);
        let await_successors = |cluster: &mut Cluster| {
            cluster.await_homes(other, |row| row["server"] != url);
            cluster.await_grants();
        };
        match self.kind {
            Kind::Move => {
                let rows =
                    cluster.order(victim, &format!("space move {space} {}", cluster.url(other)));
                assert_eq!(rows[0]["server"], cluster.url(other));
                return vec![space];
            }
            Kind::Balance => {
                cluster.order(other, "space balance");
                let after = cluster.await_homes(other, |_| true);
                let count = |server| after[1..].iter().filter(|&&it| it == server).count();
                let counts = Vec::from_iter((0..SERVERS).map(count));
                assert!(
                    counts.iter().all(|it| counts.iter().all(|to| it.abs_diff(*to) <= 1)),
                    "{after:?}"
                );
                let moved = (1..SPACES.len()).filter(|&it| homes[it] != after[it]);
                return moved.map(|it| SPACES[it]).collect();
            }
            Kind::Drain => {
                cluster.order(other, &format!("drain {url}"));
                assert!(
                    !cluster.await_homes(other, |_| true).contains(&victim),
                    "it is not drained"
                );
                cluster.order(victim, &format!("drain {url} --cancel"));
            }
            Kind::Terminate | Kind::Kill => {
                if self.kind == Kind::Kill {
                    cluster.servers.daemons[victim].kill();
                } else {
                    its_own.iter().for_each(|space| cluster.await_follower(space));
                    cluster.servers.daemons[victim].terminate();
                }
                await_successors(cluster);
                cluster.servers.daemons[victim].restart();
            }
            // These outlast its lease, or that could end in the next fault.
            Kind::Stop => {
                cluster.servers.daemons[victim].signal(Signal::STOP);
                await_successors(cluster);
                cluster.await_delisting(victim);
                cluster.servers.daemons[victim].signal(Signal::CONT);
            }
            Kind::CutFromEtcd => {
                cluster.network.cut(&cluster.servers.hosts[victim], &cluster.etcd.hosts);
                await_successors(cluster);
                cluster.await_delisting(victim);
                cluster.network.heal();
            }
            Kind::DeleteKey => {
                cluster.etcd.delete_active_key(space);
                return vec![space];
            }
            Kind::KillEtcdLeader => {
                let leader = cluster.etcd.await_leader();
                cluster.etcd.members[leader].kill();
                // Any sooner, and a server could be living on its last renewal.
                thread::sleep(ETCD_LEASE);
                cluster.await_grants();
                cluster.etcd.members[leader].restart();
                cluster.etcd.await_leader();
                return SPACES.into();
            }
        }
        its_own
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let space = SPACES[self.space];
        match self.kind {
            Kind::Move => write!(f, "move {space}"),
            Kind::Balance => write!(f, "balance the spaces"),
            Kind::Drain => write!(f, "drain the server of {space}"),
            Kind::Terminate => write!(f, "terminate the server of {space}"),
            Kind::Kill => write!(f, "kill the server of {space}"),
            Kind::Stop => write!(f, "stop the server of {space}"),
            Kind::CutFromEtcd => write!(f, "cut the server of {space} off from etcd"),
            Kind::DeleteKey => write!(f, "delete the active key of {space}"),
            Kind::KillEtcdLeader => write!(f, "kill etcd's leader"),
        }
    }
}

//! The faults. Each lasts until the cluster has shown its answer, and is then undone.

use std::{fmt, thread};

use fastrand::Rng;
use rustix::process::Signal;

use super::casualty::Fate;
use super::client::{CLIENTS, LEASE, node_of};
use super::etcd::MEMBERS;
use super::servers::{ACTIVE_KEY, ETCD_LEASE, Term};
use super::{Cluster, cache};

#[derive(Clone, Copy)]
enum Kind {
    Kill,
    Stop,
    Terminate,
    CutFromEtcd,
    CutFromClients,
    KillMember {
        leader: bool,
    },
    StallEtcd {
        members: usize,
    },
    Revoke,
    /// The server cannot hear of it, so it serves on beside its successor.
    RevokeUnheard,
    KillWithCacheNode,
    /// Its machine goes silent to everyone, and runs on.
    Unplug,
    KillStandby,
    StopStandby,
    TerminateStandby,
    CutLink,
}

/// What a run starts with.
const FIRST: [Kind; 8] = [
    Kind::Kill,
    Kind::Stop,
    Kind::Terminate,
    Kind::CutFromEtcd,
    Kind::CutFromClients,
    Kind::KillMember { leader: true },
    Kind::StallEtcd { members: MEMBERS },
    Kind::RevokeUnheard,
];
const VARIANTS: [Kind; 3] =
    [Kind::KillMember { leader: false }, Kind::StallEtcd { members: MEMBERS - 1 }, Kind::Revoke];
/// What one with `--replicate` starts with. It has the others too, but less often.
const FIRST_REPLICATED: [Kind; 8] = [
    Kind::Kill,
    Kind::Stop,
    Kind::Terminate,
    Kind::Unplug,
    Kind::KillStandby,
    Kind::StopStandby,
    Kind::TerminateStandby,
    Kind::CutLink,
];

pub struct Fault {
    kind: Kind,
    /// The clients that it keeps from the active server.
    pub cut_off: Vec<usize>,
    pub casualty: Option<Fate>,
    /// etcd's members, in the order in which they are picked.
    members: [usize; MEMBERS],
}

impl Fault {
    /// This many drawn faults, and last the cache node's.
    pub fn schedule(mut rng: Rng, count: usize, replicate: bool) -> Vec<Self> {
        let (mut first, all) = match replicate {
            false => (FIRST, [&FIRST[..], &VARIANTS].concat()),
            true => {
                (FIRST_REPLICATED, [&FIRST_REPLICATED.repeat(2)[..], &FIRST, &VARIANTS].concat())
            }
        };
        rng.shuffle(&mut first);
        let draw = |number| {
            let kind = match first.get(number) {
                _ if number == count => Kind::KillWithCacheNode,
                Some(&kind) => kind,
                None => all[rng.usize(..all.len())],
            };
            let splits = matches!(kind, Kind::CutFromClients | Kind::RevokeUnheard);
            let mut cut_off = Vec::from_iter(0..CLIENTS);
            rng.shuffle(&mut cut_off);
            cut_off.truncate(if splits { CLIENTS / 2 } else { 0 });
            let mut members = std::array::from_fn(|member| member);
            rng.shuffle(&mut members);
            let casualty =
                replicate.then(|| if rng.bool() { Fate::DiesWith } else { Fate::FailsBefore });
            Self { kind, cut_off, casualty, members }
        };
        (0..=count).map(draw).collect()
    }

    pub fn breaks_quorum(&self) -> bool {
        matches!(self.kind, Kind::StallEtcd { .. })
    }

    pub fn inflict(&self, cluster: &mut Cluster, term: Term) {
        let Cluster { load, servers, etcd, network } = cluster;
        let (active, standby) = (term.server, 1 - term.server);
        let hosts: Vec<_> = self.cut_off.iter().map(|&it| load.hosts[it].clone()).collect();
        let nodes: Vec<_> = self.cut_off.iter().copied().map(node_of).collect();
        match self.kind {
            Kind::Kill | Kind::Terminate => {
                match self.kind {
                    Kind::Kill => servers.daemons[active].kill(),
                    _ => servers.daemons[active].terminate(),
                }
                servers.await_successor(term);
                load.await_grants(&[]);
                servers.daemons[active].restart()
            }
            Kind::Stop => {
                servers.daemons[active].signal(Signal::STOP);
                // In this order, since a standby would send `status` on to the silent server.
                load.await_grants(&[]);
                servers.await_successor(term);
                servers.daemons[active].signal(Signal::CONT)
            }
            Kind::CutFromEtcd => {
                network.cut(&servers.hosts[active], &etcd.hosts);
                servers.await_successor(term);
                load.await_grants(&[]);
                network.heal()
            }
            Kind::CutFromClients => {
                network.cut(&servers.hosts[active], &hosts);
                servers.await_failure(term, &nodes);
                load.await_grants(&self.cut_off);
                network.heal()
            }
            Kind::KillMember { leader } => {
                let leading = etcd.await_leader();
                let victim = self.members.iter().find(|&&it| (it == leading) == leader);
                let victim = &mut etcd.members[*victim.expect("there are three")];
                victim.kill();
                // Any sooner, and the server could be living on its last renewal.
                thread::sleep(ETCD_LEASE);
                load.await_grants(&[]);
                victim.restart()
            }
            Kind::StallEtcd { members } => {
                let victims = &self.members[..members];
                victims.iter().for_each(|&it| etcd.members[it].signal(Signal::STOP));
                load.await_jeopardy();
                // Longer than any server would wait for a session, if it counted this time.
                thread::sleep(LEASE + ETCD_LEASE);
                victims.iter().for_each(|&it| etcd.members[it].signal(Signal::CONT))
            }
            Kind::Revoke => {
                etcd.revoke(etcd.lease_of(ACTIVE_KEY));
                servers.await_new_term(term)
            }
            Kind::RevokeUnheard => {
                let lease = etcd.lease_of(ACTIVE_KEY);
                // These trust the deposed server to the last, and the successor must outwait them.
                network.cut(&servers.hosts[standby], &hosts);
                network.cut(&servers.hosts[active], &etcd.hosts);
                etcd.revoke(lease);
                servers.await_failure(servers.await_successor(term), &nodes);
                load.await_grants(&self.cut_off);
                network.heal()
            }
            Kind::KillWithCacheNode => cache::kill_with_server(servers, network),
            Kind::Unplug => network.unplugging(&servers.hosts[active], || {
                load.await_grants(&[]);
                servers.await_successor(term);
            }),
            Kind::KillStandby | Kind::TerminateStandby => {
                match self.kind {
                    Kind::KillStandby => servers.daemons[standby].kill(),
                    _ => servers.daemons[standby].terminate(),
                }
                servers.await_removal(term);
                load.await_grants(&[]);
                servers.daemons[standby].restart()
            }
            Kind::StopStandby => {
                servers.daemons[standby].signal(Signal::STOP);
                servers.await_removal(term);
                load.await_grants(&[]);
                servers.daemons[standby].signal(Signal::CONT)
            }
            Kind::CutLink => {
                network.cut(&servers.hosts[active], &servers.hosts[standby..=standby]);
                servers.await_removal(term);
                load.await_grants(&[]);
                network.heal()
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clients = &self.cut_off;
        match self.kind {
            Kind::Kill => write!(f, "kill the active server"),
            Kind::Stop => write!(f, "stop the active server"),
            Kind::Terminate => write!(f, "terminate the active server"),
            Kind::CutFromEtcd => write!(f, "cut the active server off from etcd"),
            Kind::CutFromClients => write!(f, "cut the active server off from clients {clients:?}"),
            Kind::KillMember { leader: true } => write!(f, "kill etcd's leader"),
            Kind::KillMember { leader: false } => write!(f, "kill an etcd follower"),
            Kind::StallEtcd { members } => write!(f, "stall {members} members of etcd"),
            Kind::Revoke => write!(f, "revoke the etcd lease"),
            Kind::RevokeUnheard => {
                write!(f, "revoke the etcd lease behind a partition, with clients {clients:?}")
            }
            Kind::KillWithCacheNode => {
                write!(f, "kill a cache node and the active server together")
            }
            Kind::Unplug => write!(f, "unplug the active server"),
            Kind::KillStandby => write!(f, "kill the standby"),
            Kind::StopStandby => write!(f, "stop the standby"),
            Kind::TerminateStandby => write!(f, "terminate the standby"),
            Kind::CutLink => write!(f, "cut the link between the servers"),
        }?;
        match self.casualty {
            None => Ok(()),
            Some(Fate::FailsBefore) => write!(f, ", with a recovery open"),
            Some(Fate::DiesWith) => write!(f, ", as a node dies"),
        }
    }
}

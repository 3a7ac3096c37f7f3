//! The faults. Each lasts until the cluster has shown its answer, and is then undone.

use std::fmt;

use fastrand::Rng;
use heirlock_soak::wait::Waiter;
use rustix::process::Signal;

use crate::client::{CLIENTS, LEASE, node_of};
use crate::cluster::Cluster;
use crate::etcd::MEMBERS;
use crate::servers::{ACTIVE_KEY, ETCD_LEASE, Term};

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
}

/// What every run starts with.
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

pub struct Fault {
    kind: Kind,
    /// The clients that it keeps from the active server.
    pub cut_off: Vec<usize>,
    /// etcd's members, in the order in which they are picked.
    members: [usize; MEMBERS],
}

impl Fault {
    /// A run's faults, without end.
    pub fn draw(mut rng: Rng) -> impl Iterator<Item = Self> {
        let (mut first, all) = (FIRST, [&FIRST[..], &VARIANTS].concat());
        rng.shuffle(&mut first);
        (0..).map(move |number| {
            let kind = first.get(number).copied().unwrap_or_else(|| all[rng.usize(..all.len())]);
            let splits = matches!(kind, Kind::CutFromClients | Kind::RevokeUnheard);
            let mut cut_off = Vec::from_iter(0..CLIENTS);
            rng.shuffle(&mut cut_off);
            cut_off.truncate(if splits { CLIENTS / 2 } else { 0 });
            let mut members = std::array::from_fn(|member| member);
            rng.shuffle(&mut members);
            Self { kind, cut_off, members }
        })
    }

    pub fn breaks_quorum(&self) -> bool {
        matches!(self.kind, Kind::StallEtcd { .. })
    }

    pub fn inflict(
        &self,
        cluster: &mut Cluster,
        term: Term,
        waiter: &Waiter,
    ) -> anyhow::Result<()> {
        let Cluster { load, servers, etcd, network } = cluster;
        let (active, standby) = (term.server, 1 - term.server);
        let hosts: Vec<_> = self.cut_off.iter().map(|&it| load.hosts[it].clone()).collect();
        let nodes: Vec<_> = self.cut_off.iter().copied().map(node_of).collect();
        match self.kind {
            Kind::Kill | Kind::Terminate => {
                match self.kind {
                    Kind::Kill => servers.daemons[active].kill()?,
                    _ => servers.daemons[active].terminate(waiter)?,
                }
                servers.await_successor(term, waiter)?;
                load.await_grants(&[], waiter)?;
                servers.daemons[active].restart()
            }
            Kind::Stop => {
                servers.daemons[active].signal(Signal::STOP)?;
                servers.await_successor(term, waiter)?;
                load.await_grants(&[], waiter)?;
                servers.daemons[active].signal(Signal::CONT)
            }
            Kind::CutFromEtcd => {
                network.cut(&servers.hosts[active], &etcd.hosts)?;
                servers.await_successor(term, waiter)?;
                load.await_grants(&[], waiter)?;
                network.heal()
            }
            Kind::CutFromClients => {
                network.cut(&servers.hosts[active], &hosts)?;
                servers.await_failure(term, &nodes, waiter)?;
                load.await_grants(&self.cut_off, waiter)?;
                network.heal()
            }
            Kind::KillMember { leader } => {
                let leading = etcd.await_leader(waiter)?;
                let victim = self.members.iter().find(|&&it| (it == leading) == leader);
                let victim = &mut etcd.members[*victim.expect("there are three")];
                victim.kill()?;
                // Any sooner, and the server could be living on its last renewal.
                waiter.sleep(ETCD_LEASE)?;
                load.await_grants(&[], waiter)?;
                victim.restart()
            }
            Kind::StallEtcd { members } => {
                let victims = &self.members[..members];
                victims.iter().try_for_each(|&it| etcd.members[it].signal(Signal::STOP))?;
                load.await_jeopardy(waiter)?;
                // Longer than any server would wait for a session, if it counted this time.
                waiter.sleep(LEASE + ETCD_LEASE)?;
                victims.iter().try_for_each(|&it| etcd.members[it].signal(Signal::CONT))
            }
            Kind::Revoke => {
                etcd.revoke(etcd.lease_of(ACTIVE_KEY, waiter)?, waiter)?;
                servers.await_new_term(term, waiter)
            }
            Kind::RevokeUnheard => {
                let lease = etcd.lease_of(ACTIVE_KEY, waiter)?;
                // These trust the deposed server to the last, and the successor must outwait them.
                network.cut(&servers.hosts[standby], &hosts)?;
                network.cut(&servers.hosts[active], &etcd.hosts)?;
                etcd.revoke(lease, waiter)?;
                servers.await_failure(servers.await_successor(term, waiter)?, &nodes, waiter)?;
                load.await_grants(&self.cut_off, waiter)?;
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
        }
    }
}

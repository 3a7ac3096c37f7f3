//! Everything that a fault can strike.

use std::path::Path;

use fastrand::Rng;
use heirlock_soak::wait::Waiter;

use crate::etcd::Etcd;
use crate::load::Load;
use crate::network::Network;
use crate::servers::{Servers, Term};

pub struct Cluster {
    pub load: Load,
    pub servers: Servers,
    pub etcd: Etcd,
    pub network: Network,
}

impl Cluster {
    pub fn start(program: &Path, rng: &mut Rng, waiter: &Waiter) -> anyhow::Result<Self> {
        let mut network = Network::new()?;
        let mut etcd = Etcd::start(&mut network)?;
        etcd.await_leader(waiter)?;
        let servers = Servers::start(program, &mut network, &etcd.urls())?;
        let load = Load::start(&mut network, &servers.urls(), rng)?;
        Ok(Self { load, servers, etcd, network })
    }

    /// Waits until it can take another fault.
    pub fn await_health(&mut self, waiter: &Waiter) -> anyhow::Result<Term> {
        self.etcd.await_leader(waiter)?;
        // First, so that the grants cannot be a deposed server's last.
        self.servers.await_pair(waiter)?;
        self.load.await_grants(&[], waiter)?;
        self.servers.await_pair(waiter)
    }
}

//! Three servers on etcd, their spaces, and the clients of each.

use fastrand::Rng;
use heirlock_harness::{Binary, Process, eventually, wait_until};
use serde_json::Value;

use crate::daemon::Daemon;
use crate::drill::etcd::{DEFAULT, Etcd};
use crate::drill::load::Load;
use crate::drill::servers::{Servers, url};
use crate::network::Network;

pub const SERVERS: usize = 3;
pub const SPACES: [&str; 5] = [DEFAULT, "amber", "blue", "coral", "dun"];
const CLIENTS_PER_SPACE: usize = 3;

/// By space: its active server.
pub type Homes = [usize; SPACES.len()];

pub struct Cluster {
    /// By space.
    pub loads: Vec<Load>,
    pub servers: Servers,
    pub etcd: Etcd,
    pub network: Network,
}

impl Cluster {
    pub fn start(binary: &Binary, rng: &mut Rng, replicate: bool) -> Self {
        let mut network = Network::new();
        let mut etcd = Etcd::start(&mut network);
        etcd.await_leader();
        let hosts = network.add_hosts("server", SERVERS);
        let servers = Servers::start_on(hosts, binary, &etcd.urls, replicate);
        let mut cluster = Self { loads: Vec::new(), servers, etcd, network };
        cluster.await_listing();
        for (index, space) in SPACES.into_iter().enumerate() {
            if space != DEFAULT {
                cluster.order(index % SERVERS, &format!("space create {space}"));
            }
            let urls = cluster.servers.urls();
            let load = Load::start(&mut cluster.network, &urls, space, CLIENTS_PER_SPACE, rng);
            cluster.loads.push(load);
        }
        cluster
    }

    pub fn url(&self, server: usize) -> String {
        url(&self.servers.hosts[server])
    }

    /// It must succeed. Returns its rows.
    pub fn order(&self, through: usize, words: &str) -> Value {
        let words = format!("{words} --json --server {}", self.url(through));
        Process::run(&mut self.servers.binary.command(&words)).succeeds().rows()
    }

    /// Waits until it can take another fault.
    pub fn await_health(&mut self) -> Homes {
        self.await_listing();
        let replicate = self.servers.replicate;
        let is_settled = |row: &Value| row["moving_to"].is_null() && row["in_step"] == replicate;
        // First, so that the grants cannot be a deposed server's last.
        self.await_homes(0, is_settled);
        self.await_grants();
        self.await_homes(0, is_settled)
    }

    pub fn await_grants(&mut self) {
        Load::await_grants_in_all(&mut self.loads);
    }

    /// Waits until a server says that each space has a server, and a row like this.
    pub fn await_homes(&mut self, through: usize, is_fit: impl Fn(&Value) -> bool) -> Homes {
        eventually(|| {
            let rows = self.servers.rows(&self.url(through), "space list");
            let home = |space: &str| {
                let row = rows.as_array()?.iter().find(|it| it["space"] == space && is_fit(it))?;
                (0..SERVERS).find(|&it| row["server"] == self.url(it))
            };
            let homes = SPACES.into_iter().map(home).collect::<Option<Vec<_>>>();
            homes.and_then(|it| it.try_into().ok()).ok_or(format!("the spaces are at {rows}"))
        })
    }

    /// Without one, a server that stops has nobody to hand the space to.
    pub fn await_follower(&self, space: &str) {
        wait_until("a standby to link", || {
            let status =
                self.servers.rows(&self.servers.urls(), &format!("status --space {space}"));
            !status[0]["standbys"][0].is_null()
        });
    }

    pub fn await_delisting(&self, server: usize) {
        wait_until("a server's lease to end", || {
            !self.etcd.listed_servers().contains(&self.url(server))
        });
    }

    fn await_listing(&mut self) {
        wait_until("every server to be in the directory", || {
            self.servers.daemons.iter_mut().for_each(Daemon::assert_running);
            self.etcd.listed_servers().len() == SERVERS
        });
    }
}

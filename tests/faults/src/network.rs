//! Hosts, each a network namespace, on a bridge in the sandbox's own; and partitions between them.

use std::net::Ipv4Addr;
use std::process::Command;

use heirlock_harness::under;

use crate::daemon::Daemon;
use crate::sandbox::ip;

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub address: Ipv4Addr,
}

impl Host {
    pub fn start(&self, command: &Command, listeners: usize) -> Daemon {
        Daemon::start(&self.name, under(&["ip", "netns", "exec", &self.name], command), listeners)
    }

    fn nft(&self, words: &str) {
        ip(&format!("netns exec {} nft {words}", self.name));
    }
}

/// The runner itself sits on the bridge, and no partition keeps it from any host.
pub struct Network {
    hosts: u8,
    partitioned: Vec<Host>,
}

impl Network {
    pub fn new() -> Self {
        // Left alone, a bridge changes its address as ports are added, and neighbours lose it.
        ip("link add name hub address 02:00:00:00:00:01 up type bridge");
        ip("address add 10.0.0.254/24 dev hub");
        Self { hosts: 0, partitioned: Vec::new() }
    }

    pub fn add_host(&mut self, name: String) -> Host {
        self.hosts += 1;
        let address = Ipv4Addr::new(10, 0, 0, self.hosts);
        ip(&format!("netns add {name}"));
        ip(&format!("link add name {name} master hub up type veth peer name eth0 netns {name}"));
        ip(&format!("-n {name} address add {address}/24 dev eth0"));
        ip(&format!("-n {name} link set eth0 up"));
        ip(&format!("-n {name} link set lo up"));
        Host { name, address }
    }

    /// Named `KIND-0` and so on.
    pub fn add_hosts(&mut self, kind: &str, count: usize) -> Vec<Host> {
        (0..count).map(|index| self.add_host(format!("{kind}-{index}"))).collect()
    }

    /// Packets are dropped as they arrive, so that their sender gets no error.
    pub fn cut(&mut self, host: &Host, others: &[Host]) {
        for other in others {
            self.deafen(host, other);
            self.deafen(other, host);
        }
    }

    /// Runs `meanwhile` with the host cut off from everyone at one instant, and the runner too.
    pub fn unplugging(&self, host: &Host, meanwhile: impl FnOnce()) {
        ip(&format!("link set {} nomaster", host.name));
        meanwhile();
        ip(&format!("link set {} master hub", host.name));
    }

    pub fn heal(&mut self) {
        self.partitioned.drain(..).for_each(|it| it.nft("flush ruleset"))
    }

    fn deafen(&mut self, host: &Host, sender: &Host) {
        self.partitioned.push(host.clone());
        let rules = format!(
            "add table ip cut; add chain ip cut in {{ type filter hook input priority 0; }}; \
             add rule ip cut in ip saddr {} drop",
            sender.address
        );
        host.nft(&rules);
    }
}

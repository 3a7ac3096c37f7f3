//! A running etcd, and servers that use it.

use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Outcome, Process, Server, command, eventually, free_addresses, own_host};

const TIMINGS: &str = "--heartbeat-interval 20 --election-timeout 200";

/// Where one member of a cluster listens.
pub struct Member {
    pub client_url: String,
    pub peer_url: String,
}

impl Member {
    pub fn on_free_ports(scheme: &str, host: IpAddr) -> Self {
        let [clients, peers] = free_addresses(host);
        Self { client_url: format!("{scheme}://{clients}"), peer_url: format!("http://{peers}") }
    }
}

/// The command of one of `members`. It keeps its data in its working directory.
pub fn member(members: &[Member], index: usize, flags: &str) -> Command {
    let Member { client_url, peer_url } = &members[index];
    let cluster =
        members.iter().enumerate().map(|(it, member)| format!("m{it}={}", member.peer_url));
    let words = format!(
        "--name m{index} --initial-cluster {} \
         --listen-client-urls {client_url} --advertise-client-urls {client_url} \
         --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} {flags}",
        Vec::from_iter(cluster).join(",")
    );
    command("etcd", &words)
}

pub fn etcdctl(urls: &str, words: &str) -> Command {
    command("etcdctl", &format!("--endpoints {urls} {words}"))
}

/// A cluster of one member, on loopback.
pub struct Etcd {
    pub process: Process,
    pub url: String,
    member: [Member; 1],
    data: TempDir,
}

impl Etcd {
    pub fn start() -> Self {
        Self::start_with("http", own_host(), "", "")
    }

    /// `control_flags` are what `etcdctl` needs to get in.
    pub fn start_with(scheme: &str, host: IpAddr, flags: &str, control_flags: &str) -> Self {
        let (members, data) = ([Member::on_free_ports(scheme, host)], TempDir::new().unwrap());
        let flags = format!("{TIMINGS} {flags}");
        let process = Process::spawn(member(&members, 0, &flags).current_dir(&data));
        let etcd = Self { process, url: members[0].client_url.clone(), member: members, data };
        etcd.await_health(control_flags);
        etcd
    }

    /// Starts again from what `snapshot save` wrote, without the flags of `start_with`.
    pub fn restore(&mut self, snapshot: &Path) {
        self.process.end_with(Signal::KILL);
        self.data = TempDir::new().unwrap();
        let peer = &self.member[0].peer_url;
        let words = format!(
            "snapshot restore --name m0 --initial-cluster m0={peer} --initial-advertise-peer-urls {peer}"
        );
        Process::run(command("etcdctl", &words).arg(snapshot).current_dir(&self.data)).succeeds();
        self.process = Process::spawn(member(&self.member, 0, TIMINGS).current_dir(&self.data));
        self.await_health("");
    }

    fn await_health(&self, control_flags: &str) {
        eventually(|| match self.control(&format!("{control_flags} endpoint health")) {
            outcome if outcome.status.success() => Ok(()),
            outcome => Err(outcome.stderr),
        });
    }

    pub fn control(&self, words: &str) -> Outcome {
        Process::run(&mut etcdctl(&self.url, words))
    }

    /// For a server, with a lease that outlasts any test, so that a takeover shows a hand-over.
    pub fn flags(&self) -> String {
        format!("--etcd {} --etcd-lease 10m", self.url)
    }

    pub fn server(&self, flags: &str) -> Server {
        Server::start(&format!("{} {flags}", self.flags()))
    }

    pub fn server_with_lease(&self, lease: &str, flags: &str) -> Server {
        Server::start(&format!("--etcd {} --etcd-lease {lease} {flags}", self.url))
    }
}

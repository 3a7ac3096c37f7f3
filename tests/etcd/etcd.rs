//! A running etcd, and servers that use it.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::environment::Listeners;
use crate::harness::{Outcome, Process, Server, eventually};

pub struct Etcd {
    pub process: Process,
    pub url: String,
    _data: TempDir,
}

impl Etcd {
    pub fn start() -> Self {
        Self::start_with("http", Listeners::fresh().tcp, "", "")
    }

    /// `host` is to be one that no other test uses. `control_flags` are what `etcdctl` needs.
    pub fn start_with(scheme: &str, host: SocketAddr, flags: &str, control_flags: &str) -> Self {
        let [clients, peers] =
            [(); 2].map(|()| TcpListener::bind(host).unwrap()).map(|it| it.local_addr().unwrap());
        let (url, peers, data) =
            (format!("{scheme}://{clients}"), format!("http://{peers}"), TempDir::new().unwrap());
        let words = format!(
            "--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peers} \
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers} \
             --heartbeat-interval 20 --election-timeout 200 {flags}"
        );
        let process =
            Process::spawn(Command::new("etcd").current_dir(&data).args(words.split_whitespace()));
        let etcd = Self { process, url, _data: data };
        eventually(|| match etcd.control(&format!("{control_flags} endpoint health")) {
            outcome if outcome.status.success() => Ok(()),
            outcome => Err(outcome.stderr),
        });
        etcd
    }

    pub fn control(&self, words: &str) -> Outcome {
        Process::run(
            Command::new("etcdctl").args(["--endpoints", &self.url]).args(words.split_whitespace()),
        )
    }

    /// With an etcd lease that outlasts any test, so that a takeover shows a hand-over.
    pub fn server(&self, flags: &str) -> Server {
        self.server_with_lease("10m", flags)
    }

    pub fn server_with_lease(&self, lease: &str, flags: &str) -> Server {
        Server::start(&format!("--etcd {} --etcd-lease {lease} {flags}", self.url))
    }
}

/// Waits until `status` gives these roles, for the server and any that it points at.
#[track_caller]
pub fn await_roles(server: &Server, roles: &[&str]) -> Value {
    let wanted: Value = roles.iter().map(|role| json!({"role": role})).collect();
    eventually(|| {
        let outcome = server.run("status --json");
        let status = outcome.rows()[0].clone();
        crate::harness::fits(&status["servers"], &wanted)
            .then_some(status)
            .ok_or(format!("{outcome:?}"))
    })
}

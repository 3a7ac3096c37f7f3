//! A three-member etcd, and what the drill asks of it through `etcdctl`.

use std::process::{Command, Output};

use anyhow::Context;
use heirlock_soak::daemon::Daemon;
use heirlock_soak::wait::Waiter;
use serde_json::Value;

use crate::network::{Host, Network};
use crate::sandbox::SCRATCH;

pub const MEMBERS: usize = 3;

pub struct Etcd {
    pub hosts: Vec<Host>,
    pub members: Vec<Daemon>,
}

impl Etcd {
    pub fn start(network: &mut Network) -> anyhow::Result<Self> {
        let hosts = network.add_hosts("etcd", MEMBERS)?;
        let peer_url = |host: &Host| format!("http://{}:2380", host.address);
        let peers: Vec<_> =
            hosts.iter().map(|it| format!("{}={}", it.name, peer_url(it))).collect();
        let start = |host: &Host| {
            let (name, url, peer_url) = (&host.name, url(host), peer_url(host));
            // The data is in memory, or a busy disk would add elections of its own.
            let words = format!(
                "--name {name} --data-dir {SCRATCH}/{name} --initial-cluster {} \
                 --listen-client-urls {url} --advertise-client-urls {url} \
                 --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} \
                 --heartbeat-interval 50 --election-timeout 500 --logger zap",
                peers.join(","),
            );
            host.start("etcd", &words, 0)
        };
        Ok(Self { members: hosts.iter().map(start).collect::<Result<_, _>>()?, hosts })
    }

    pub fn urls(&self) -> String {
        self.hosts.iter().map(url).collect::<Vec<_>>().join(",")
    }

    /// Waits until every member answers and names the same leader, and says which that is.
    pub fn await_leader(&mut self, waiter: &Waiter) -> anyhow::Result<usize> {
        waiter.find("etcd's members to agree on a leader", || {
            self.members.iter_mut().try_for_each(|member| member.running().map(drop))?;
            let answer = self.query("endpoint status")?;
            let status = |member: usize| &answer[member]["Status"];
            Ok((0..MEMBERS).find(|&candidate| {
                let id = &status(candidate)["header"]["member_id"];
                !id.is_null() && (0..MEMBERS).all(|member| status(member)["leader"] == *id)
            }))
        })
    }

    pub fn lease_of(&self, key: &str, waiter: &Waiter) -> anyhow::Result<i64> {
        waiter.find(&format!("{key} to have a lease"), || {
            Ok(self.query(&format!("get {key}"))?["kvs"][0]["lease"].as_i64())
        })
    }

    pub fn revoke(&self, lease: i64, waiter: &Waiter) -> anyhow::Result<()> {
        waiter.until("etcd to revoke a lease", || {
            let output = self.etcdctl(&format!("lease revoke {lease:x}"))?;
            // On a slow machine it may run out first.
            let is_gone = String::from_utf8_lossy(&output.stderr).contains("lease not found");
            Ok(output.status.success() || is_gone)
        })
    }

    /// Null if there is no answer.
    fn query(&self, words: &str) -> anyhow::Result<Value> {
        Ok(serde_json::from_slice(&self.etcdctl(words)?.stdout).unwrap_or_default())
    }

    fn etcdctl(&self, words: &str) -> anyhow::Result<Output> {
        let mut command = Command::new("etcdctl");
        command.args(["--write-out=json", "--command-timeout=1s", "--endpoints", &self.urls()]);
        command.args(words.split_whitespace()).output().context("cannot run etcdctl")
    }
}

fn url(host: &Host) -> String {
    format!("http://{}:2379", host.address)
}

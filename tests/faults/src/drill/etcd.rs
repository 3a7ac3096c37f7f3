//! A three-member etcd, and what the drill asks of it through `etcdctl`.

use base64::prelude::{BASE64_STANDARD, Engine};
use heirlock_harness::etcd::{self, Member};
use heirlock_harness::{Outcome, Process, wait_for, wait_until};
use serde_json::Value;

use super::servers::{ACTIVE_KEY, PREFIX, STANDBY_KEY};
use crate::daemon::Daemon;
use crate::network::{Host, Network};
use crate::sandbox::SCRATCH;

pub const MEMBERS: usize = 3;

pub struct Etcd {
    pub hosts: Vec<Host>,
    pub members: Vec<Daemon>,
    pub urls: String,
    /// How far its history has been read, and whether the record named a standby by then.
    read: (i64, bool),
}

impl Etcd {
    pub fn start(network: &mut Network) -> Self {
        let hosts = network.add_hosts("etcd", MEMBERS);
        let all = Vec::from_iter(hosts.iter().map(|Host { address, .. }| Member {
            client_url: format!("http://{address}:2379"),
            peer_url: format!("http://{address}:2380"),
        }));
        let start = |(index, host): (usize, &Host)| {
            // The data is in memory, or a busy disk would add elections of its own.
            let flags = format!(
                "--data-dir {SCRATCH}/{} --heartbeat-interval 50 --election-timeout 500 --logger zap",
                host.name
            );
            host.start(&etcd::member(&all, index, &flags), 0)
        };
        let urls = Vec::from_iter(all.iter().map(|it| it.client_url.as_str())).join(",");
        Self {
            members: hosts.iter().enumerate().map(start).collect(),
            hosts,
            urls,
            read: (1, false),
        }
    }

    /// Waits until every member answers and names the same leader, and says which that is.
    pub fn await_leader(&mut self) -> usize {
        wait_for("etcd's members to agree on a leader", || {
            self.members.iter_mut().for_each(Daemon::assert_running);
            let answer = self.query("endpoint status");
            let status = |member: usize| &answer[member]["Status"];
            (0..MEMBERS).find(|&candidate| {
                let id = &status(candidate)["header"]["member_id"];
                !id.is_null() && (0..MEMBERS).all(|member| status(member)["leader"] == *id)
            })
        })
    }

    pub fn lease_of(&self, key: &str) -> i64 {
        wait_for("a key's lease", || self.query(&format!("get {key}"))["kvs"][0]["lease"].as_i64())
    }

    pub fn revoke(&self, lease: i64) {
        wait_until("etcd to revoke a lease", || {
            let outcome = self.control(&format!("lease revoke {lease:x}"));
            // On a slow machine it may run out first.
            outcome.status.success() || outcome.stderr.contains("lease not found")
        });
    }

    /// For each election since the last call: whether the record named a standby at that revision.
    /// So it is etcd that says who was in step, and no server.
    pub fn takeovers(&mut self) -> Vec<bool> {
        let revision = || self.query(&format!("get {ACTIVE_KEY}"))["header"]["revision"].as_i64();
        let (latest, mut takeovers) = (wait_for("etcd's revision", revision), Vec::new());
        let words = format!("watch --write-out=json --rev {} --prefix {PREFIX}", self.read.0 + 1);
        let mut watch = Process::spawn(&mut etcd::etcdctl(&self.urls, &words));
        while self.read.0 < latest {
            let batch: Value =
                serde_json::from_str(&watch.next_line().expect("it never ends")).unwrap();
            for event in batch["Events"].as_array().into_iter().flatten() {
                let field =
                    |name| BASE64_STANDARD.decode(event["kv"][name].as_str().unwrap_or_default());
                let (key, value) = (field("key").unwrap(), field("value").unwrap());
                if key == STANDBY_KEY.as_bytes() {
                    self.read.1 = !value.is_empty();
                } else if key == ACTIVE_KEY.as_bytes() && value.starts_with(b"0 ") {
                    takeovers.push(self.read.1);
                }
                self.read.0 = event["kv"]["mod_revision"].as_i64().expect("each has one");
            }
        }
        takeovers
    }

    /// Null if there is no answer.
    fn query(&self, words: &str) -> Value {
        serde_json::from_str(&self.control(words).lines.concat()).unwrap_or_default()
    }

    fn control(&self, words: &str) -> Outcome {
        let words = format!("--write-out=json --command-timeout=1s {words}");
        Process::run(&mut etcd::etcdctl(&self.urls, &words))
    }
}

//! A three-member etcd, and what the drill asks of it through `etcdctl`.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use heirlock_harness::etcd::{self, Member};
use heirlock_harness::{Outcome, Process, wait_for, wait_until};
use serde_json::Value;

use super::servers::{ACTIVE_KEY, PREFIX};
use crate::daemon::Daemon;
use crate::network::{Host, Network};
use crate::sandbox::SCRATCH;

pub const MEMBERS: usize = 3;
pub const DEFAULT: &str = "default";

pub struct Election {
    pub space: String,
    /// Whether the record named a standby at that revision.
    pub is_in_step: bool,
}

pub struct Etcd {
    pub hosts: Vec<Host>,
    pub members: Vec<Daemon>,
    pub urls: String,
    /// How far its history has been read, and the spaces whose records named a standby by then.
    read: (i64, BTreeSet<String>),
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
            read: (1, BTreeSet::new()),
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

    pub fn delete_active_key(&self, space: &str) {
        let key = match space {
            DEFAULT => ACTIVE_KEY.into(),
            _ => format!("{PREFIX}/directory/active/{space}"),
        };
        wait_until("etcd to delete a key", || self.control(&format!("del {key}")).status.success());
    }

    /// The URLs in the directory of servers.
    pub fn listed_servers(&self) -> BTreeSet<String> {
        let words = format!("get --prefix {PREFIX}/directory/servers/");
        let answer =
            wait_for("etcd's directory", || Some(self.query(&words)).filter(Value::is_object));
        answer["kvs"].as_array().into_iter().flatten().map(|it| text(&it["value"])).collect()
    }

    /// Those since the last call. So it is etcd that says who was in step, and no server.
    pub fn elections(&mut self) -> Vec<Election> {
        let revision = || self.query(&format!("get {ACTIVE_KEY}"))["header"]["revision"].as_i64();
        let (latest, mut elections) = (wait_for("etcd's revision", revision), Vec::new());
        let words = format!("watch --write-out=json --rev {} --prefix {PREFIX}", self.read.0 + 1);
        let mut watch = Process::spawn(&mut etcd::etcdctl(&self.urls, &words));
        while self.read.0 < latest {
            let batch: Value =
                serde_json::from_str(&watch.next_line().expect("it never ends")).unwrap();
            for event in batch["Events"].as_array().into_iter().flatten() {
                let (key, value) = (text(&event["kv"]["key"]), text(&event["kv"]["value"]));
                let (kind, space) = match Vec::from_iter(key[PREFIX.len()..].split('/'))[1..] {
                    [kind] => (kind, DEFAULT.to_owned()),
                    ["directory", kind, space] => (kind, space.to_owned()),
                    _ => Default::default(),
                };
                match kind {
                    "standby" if value.is_empty() => _ = self.read.1.remove(&space),
                    "standby" => _ = self.read.1.insert(space),
                    "active" if value.starts_with("0 ") => {
                        elections.push(Election { is_in_step: self.read.1.contains(&space), space })
                    }
                    _ => {}
                }
                self.read.0 = event["kv"]["mod_revision"].as_i64().expect("each has one");
            }
        }
        elections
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

fn text(field: &Value) -> String {
    let bytes = BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

//! A standby is ready only if it could take over, and says why not.

use std::fs;

use heirlock_harness::{Etcd, Keyring, Server, assert_fits, eventually, get, own_host};
use rustix::process::Signal;
use serde_json::{Value, json};

struct Standby {
    server: Server,
    probes: String,
}

impl Standby {
    fn start(etcd: &Etcd, flags: &str) -> Self {
        let mut server = etcd.server(&format!("--metrics-listen 127.0.0.1:0 {flags}"));
        Self { probes: server.process.listening_on(), server }
    }

    #[track_caller]
    fn await_readiness(&self, status: u16, reason: &str) {
        eventually(|| match get(&self.probes, "/readyz") {
            (its, words) if its == status && words.contains(reason) => Ok(()),
            other => Err(format!("{other:?}")),
        });
    }

    fn metrics(&self) -> String {
        get(&self.probes, "/metrics").1
    }
}

#[test]
fn a_filling_etcd_is_warned_of_and_a_full_one_named_until_the_runbook_is_followed() {
    const QUOTA: usize = 2 << 20;
    let etcd = Etcd::start_with("http", own_host(), &format!("--quota-backend-bytes {QUOTA}"), "");
    let flags = format!("--etcd-quota {QUOTA}");
    let (mut active, standby) = (etcd.server(&flags), Standby::start(&etcd, &flags));
    standby.await_readiness(200, "ready");
    let mut holder = active.shell("");
    let grant = holder.acquire("disk", "ex");

    let litter = format!("put /other {}", "x".repeat(100_000));
    (0..12).for_each(|_| _ = etcd.control(&litter).succeeds());
    active.process.await_log("etcd is filling up", 1);
    let doctor = active.run("doctor --json").fails(1, "found something").rows();
    assert_fits(&doctor[2], json!({"check": "record", "state": "finding"}));

    eventually(|| etcd.control(&litter).stderr.find("space exceeded").ok_or("room".into()));
    standby.await_readiness(503, "full");
    standby.server.process.await_log("etcdctl alarm disarm", 1);
    assert!(standby.metrics().contains("\nheirlock_etcd_unusable 1"));
    eventually(|| {
        let detail = active.run("doctor --json").rows()[2]["detail"].to_string();
        detail.find("alarm").ok_or(detail)
    });
    active.run("run other --lease 1s -- true").fails(75, "cannot write its record");
    let status = standby.server.await_roles(&["standby", "active"]);
    assert!(status["servers"][0]["trouble"].as_str().unwrap().contains("full"), "{status}");

    let endpoints = etcd.control("endpoint status --write-out json").rows();
    let revision = &endpoints[0][0]["Status"]["header"]["revision"];
    for words in [&format!("compact --physical {revision}"), "defrag --cluster", "alarm disarm"] {
        etcd.control(words).succeeds();
    }
    standby.await_readiness(200, "ready");
    active.process.end_with(Signal::TERM).succeeds();
    standby.server.await_roles(&["active"]);
    assert_eq!(holder.acquire("disk", "ex"), grant);
}

#[test]
fn a_standby_with_another_key_is_not_ready_until_it_has_the_right_one() {
    let (etcd, ours, theirs) = (Etcd::start(), Keyring::new(), Keyring::new());
    let _active = etcd.server(&ours.flag("cluster"));
    let standby = Standby::start(&etcd, &theirs.flag("cluster"));
    standby.await_readiness(503, "shares no key");
    let page = standby.metrics();
    assert!(page.contains("\nheirlock_standby_unready 1") && page.contains("_etcd_unusable 0"));

    theirs.write("cluster", &ours.read("cluster"));
    standby.server.process.signal(Signal::HUP);
    standby.await_readiness(200, "ready");
}

#[test]
fn a_standby_that_cannot_read_the_record_is_not_ready() {
    let etcd = Etcd::start();
    let (active, standby) = (etcd.server(""), Standby::start(&etcd, ""));
    active.await_roles(&["active"]);
    etcd.control("put /heirlock/record/00 nonsense").succeeds();
    standby.await_readiness(503, "damaged or of a later release");
}

#[test]
fn logins_may_be_turned_on_and_the_password_and_the_rights_changed_under_running_servers() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    let as_root = |words: &str| _ = etcd.control(&format!("--user root:root {words}")).succeeds();
    let grant = |rights| format!("role grant-permission locks --prefix {rights} /heirlock/");
    let file = directory.path().join("password");
    fs::write(&file, "old").unwrap();
    let login = format!("--etcd-user locks --etcd-password-file {}", file.display());
    let (mut active, standby) = (etcd.server(&login), Standby::start(&etcd, &login));
    standby.await_readiness(200, "ready");

    let users = ["user add root:root", "user add locks:new", "role add locks", &grant("read")];
    for words in users.into_iter().chain(["user grant-role locks locks", "auth enable"]) {
        etcd.control(words).succeeds();
    }
    standby.await_readiness(503, "refuses");
    fs::write(&file, "new").unwrap();
    standby.server.process.await_log("permission denied", 1);
    standby.await_readiness(503, "refuses");
    as_root(&grant("readwrite"));
    standby.await_readiness(200, "ready");

    let mut holder = active.shell("");
    let grant = holder.acquire("disk", "ex");
    active.process.end_with(Signal::TERM).succeeds();
    standby.server.await_roles(&["active"]);
    assert_eq!(holder.acquire("disk", "ex"), grant);
}

#[test]
fn a_standby_has_every_counter_at_zero() {
    let etcd = Etcd::start();
    let (active, standby) = (Standby::start(&etcd, ""), Standby::start(&etcd, ""));
    let counters = |page: String| -> Vec<String> {
        let names = page.lines().filter_map(|line| line.rsplit_once(' ')).map(|it| it.0);
        names
            .filter(|it| it.starts_with("heirlock_") && it.contains("_total"))
            .map(Into::into)
            .collect()
    };
    active.await_readiness(200, "ready");
    assert_eq!(counters(standby.metrics()), counters(active.metrics()));
    assert!(standby.metrics().contains("\nheirlock_recoveries_undone_total 0\n"));
}

#[test]
fn the_doctor_misses_a_standby_and_a_lease_that_outlasts_a_failover() {
    let etcd = Etcd::start();
    let active = etcd.server_with_lease("20s", "");
    let findings = || {
        let rows = active.run("doctor --json").rows();
        let found = rows.as_array().unwrap().iter().filter(|it| it["state"] == "finding");
        found.map(|it| it["check"].clone()).collect::<Value>()
    };
    let mut hasty = active.shell_with_lease(std::time::Duration::from_secs(29), "");
    assert_eq!(findings(), json!(["standby", "leases"]));
    hasty.process.finish().succeeds();
    let (_patient, _standby) = (active.shell(""), etcd.server(""));
    eventually(|| {
        Some(findings()).filter(|it| *it != json!([])).map_or(Ok(()), |it| Err(it.to_string()))
    });
}

//! Today's server takes over the release's record, under the release's clients.

use std::fs;
use std::time::Duration;

use heirlock_harness::{
    Binary, Etcd, Listeners, Process, Server, Shell, assert_fits, eventually, fits, own_host,
    scaled, token,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::keys::Keys;
use crate::{released, today};

#[test]
fn a_restart_on_the_released_file_loses_no_lock() {
    for (signal, keys) in cases() {
        let mut server = start(&released(), &keys, "");
        let cluster = Cluster::fill(&server, &keys);
        server.process.end_with(signal);
        restart_as_today(&mut server, &keys, "--shards 3");
        cluster.check(&server);
    }
}

#[test]
fn a_rolling_upgrade_on_etcd_loses_no_lock() {
    for keys in [Keys::none(), Keys::released()] {
        let etcd = Etcd::start();
        let mut old = start(&released(), &keys, &etcd.flags());
        await_status(&old, &keys, json!({"servers": [{"role": "active"}]}));
        let new = start(&today(), &keys, &format!("{} --shards 3", etcd.flags()));
        let standing_by = json!({"servers": [{"role": "standby"}, {"role": "active"}]});
        await_status(&new, &keys, standing_by.clone());
        // Today's standby sends the clients to the release, so they know both.
        let cluster = Cluster::fill(&new, &keys);

        old.process.end_with(Signal::TERM).succeeds();
        await_status(&new, &keys, json!({"servers": [{"role": "active"}]}));
        restart_as_today(&mut old, &keys, &etcd.flags());
        await_status(&old, &keys, standing_by);
        cluster.check(&new);
    }
}

#[test]
fn migrating_the_released_file_to_etcd_loses_no_lock() {
    let (etcd, keys) = (Etcd::start(), Keys::none());
    let mut server = start(&released(), &keys, "");
    let cluster = Cluster::fill(&server, &keys);
    server.process.end_with(Signal::TERM).succeeds();
    let migrate = format!("migrate --etcd {} --state-dir", etcd.url);
    Process::run(today().command(&migrate).arg(server.state_dir.path())).succeeds();
    restart_as_today(&mut server, &keys, &etcd.flags());
    cluster.check(&server);
}

#[test]
fn the_release_says_that_todays_record_needs_a_later_one_and_leaves_it() {
    let (etcd, keys) = (Etcd::start(), Keys::none());
    for flags in [String::new(), etcd.flags()] {
        let mut server = start(&today(), &keys, &flags);
        let before = await_status(&server, &keys, json!({"servers": [{"role": "active"}]}));
        server.process.end_with(Signal::TERM).succeeds();
        let serve = format!("serve --listen {}:0 {flags} --state-dir", own_host());
        Process::run(released().command(&serve).arg(server.state_dir.path()))
            .fails(1, "needs a later release");
        restart_as_today(&mut server, &keys, &flags);
        await_status(&server, &keys, json!({"cluster": before["cluster"]}));
    }
}

#[test]
fn the_releases_clients_are_lost_and_warned_after_a_restore() {
    for is_declared in [true, false] {
        let (keys, lease) = (Keys::none(), scaled(Duration::from_secs(3)));
        let flags = format!("--max-lease {}ms", lease.as_millis());
        let mut server = start(&today(), &keys, &flags);
        let record = server.state_dir.path().join("record");
        let copy = fs::read(&record).unwrap();
        let mut unknown = server.shell_with_lease(lease, "");
        server.process.end_with(Signal::KILL);
        fs::write(&record, copy).unwrap();
        if is_declared {
            let mut declare = today().command("record restored --state-dir");
            Process::run(declare.arg(server.state_dir.path())).succeeds();
        }
        restart_as_today(&mut server, &keys, &flags);
        unknown.skip_to(json!({"event": "lost"}));

        let mut later = server.shell_with_lease(lease, "");
        let notice = later.expect(json!({"event": "knowledge-lost", "node": 0}));
        later.send("acquire disk ex").expect(json!({"event": "granted", "suspect": true}));
        let session = notice["session"].as_str().unwrap();
        server.run(&format!("recovery acknowledge {session}")).succeeds();
        assert_eq!(later.acquire("other", "ex")["suspect"], false);
    }
}

fn cases() -> [(Signal, Keys); 4] {
    let (term, kill) = (Signal::TERM, Signal::KILL);
    [(term, Keys::none()), (term, Keys::released()), (kill, Keys::none()), (kill, Keys::released())]
}

fn serve_flags(keys: &Keys, more: &str) -> String {
    format!("--recovery-period unlimited {} {more}", keys.cluster())
}

fn start(binary: &Binary, keys: &Keys, flags: &str) -> Server {
    let mut server = Server::start_with(binary, Listeners::fresh(), &serve_flags(keys, flags));
    server.client = released();
    server
}

fn restart_as_today(server: &mut Server, keys: &Keys, flags: &str) {
    server.binary = today();
    server.restart(&serve_flags(keys, flags));
}

/// Unlike `Server::await_status`, it bears with there being no active server for a while.
#[track_caller]
fn await_status(server: &Server, keys: &Keys, pattern: Value) -> Value {
    eventually(|| {
        let outcome = server.run(&format!("status --json {}", keys.of("--operator")));
        let status = outcome.rows()[0].clone();
        fits(&status, &pattern).then_some(status).ok_or(format!("{outcome:?}"))
    })
}

/// Sessions of each kind, holds in each mode, a waiter and an open recovery.
struct Cluster<'a> {
    keys: &'a Keys,
    holder: Shell,
    backup: Shell,
    rival: Shell,
    failed: Shell,
    grants: Vec<Value>,
    orphan: Value,
    status: Value,
}

impl<'a> Cluster<'a> {
    fn fill(server: &Server, keys: &'a Keys) -> Self {
        let [mut holder, backup, mut rival, mut failed] =
            [(1, "--backup 2"), (2, ""), (3, "--write-through"), (4, "--backup 2")]
                .map(|(node, flags)| server.shell(&format!("{} {flags}", keys.node(node))));
        let modes = ["ex", "pw", "pr", "cw", "cr"].into_iter().cycle();
        let grants = modes.zip(0..20).map(|(mode, it)| holder.acquire(&format!("disk/{it}"), mode));
        let grants = grants.collect();
        rival.send("acquire disk/0 ex");
        let orphan = failed.acquire("orphan", "ex");
        failed.send("abandon");
        let status = await_status(server, keys, json!({"waiters": 1, "open_recoveries": 1}));
        Self { keys, holder, backup, rival, failed, grants, orphan, status }
    }

    fn check(mut self, server: &Server) {
        self.check_record(server);
        self.check_recovery();
        self.check_locks(server);
    }

    fn check_record(&self, server: &Server) {
        let same = json!({"cluster": self.status["cluster"], "grace": false, "waiters": 1});
        let epoch = |status: &Value| status["epoch"].as_str().unwrap().parse::<u64>().unwrap();
        assert!(epoch(&await_status(server, self.keys, same)) > epoch(&self.status));
        let nodes = json!([
            {"node": 1, "session": self.holder.session, "backup": 2, "lease_ms": 60_000},
            {"node": 2, "session": self.backup.session, "backup": null, "write_through": false},
            {"node": 3, "session": self.rival.session, "write_through": true},
        ]);
        assert_fits(&self.rows(server, "nodes"), nodes);
        let open = json!({"node": 4, "session": self.failed.session, "backup": 2, "state": "open"});
        assert_fits(&self.rows(server, "recovery list"), json!([open]));
    }

    fn check_recovery(&mut self) {
        let session = &self.failed.session;
        self.backup.send(&format!("claim {session} orphan ex"));
        let heir = self.backup.skip_to(json!({"event": "granted", "inherited": true}));
        assert!(token(&heir) > token(&self.orphan));
        self.backup.send("release orphan settled").skip_to(json!({"event": "released"}));
        self.backup.send(&format!("done {session}")).skip_to(json!({"event": "done"}));
    }

    fn check_locks(&mut self, server: &Server) {
        let mut newcomer = server.shell(&self.keys.node(5));
        for grant in &self.grants {
            let lock = grant["lock"].as_str().unwrap();
            let holder = json!({"node": 1, "mode": grant["mode"], "token": grant["token"]});
            assert_fits(
                &self.rows(server, &format!("locks {lock}")),
                json!([{"holders": [holder]}]),
            );
            newcomer.send(&format!("acquire {lock} ex nowait")).expect_refusal(lock, "would-block");
        }
        for grant in &self.grants {
            let lock = grant["lock"].as_str().unwrap();
            self.holder.send(&format!("release {lock}"));
            let next = match lock {
                // Its first event, so it has had no grant and no refusal during the upgrade.
                "disk/0" => self.rival.expect(json!({"event": "granted", "lock": lock})),
                _ => newcomer.acquire(lock, "ex"),
            };
            assert!(token(&next) > token(grant));
        }
        self.holder.process.finish().succeeds();
    }

    fn rows(&self, server: &Server, words: &str) -> Value {
        server.rows(&format!("{words} {}", self.keys.of("--operator")))
    }
}

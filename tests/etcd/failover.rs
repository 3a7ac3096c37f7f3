//! Standing by, taking over and stepping down.

use std::net::TcpListener;

use heirlock_harness::{
    Binary, Etcd, Listeners, Server, assert_fits, own_host, short_lease, token, wait_until,
};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_rolling_restart_keeps_every_lock_though_the_clients_know_one_server() {
    let etcd = Etcd::start();
    let (mut first, mut second) = (etcd.server(""), etcd.server("--shards 3"));
    let status = second.await_roles(&["standby", "active"]);
    assert_fits(&status["servers"], json!([{"epoch": status["epoch"]}, {"url": first.url}]));
    let (mut holder, mut waiter) = (second.shell("--node 1"), second.shell("--node 2"));
    let grant = holder.acquire("disk", "ex");
    waiter.send("acquire disk ex");
    holder.expect_recall("disk", "ex");

    for _ in 0..2 {
        first.process.end_with(Signal::TERM).succeeds();
        second.await_roles(&["active"]);
        second.await_waiters("disk", &[2]);
        first.restart(&etcd.flags());
        first.await_roles(&["standby", "active"]);
        std::mem::swap(&mut first, &mut second);
    }
    assert_eq!(holder.acquire("disk", "ex"), grant);
    holder.release("disk");
    assert!(token(&waiter.expect(json!({"event": "granted"}))) > token(&grant));
}

#[test]
fn a_standbys_socket_leads_to_the_active_server_and_serves_once_it_takes_over() {
    let etcd = Etcd::start();
    let [mut active, standby] = [(); 2]
        .map(|()| Server::start_with(&Binary::built(), Listeners::with_unix(), &etcd.flags()));
    let status = standby.await_roles(&["standby", "active"]);
    let urls = json!([{"url": standby.url}, {"url": format!("tcp://{}", active.listeners.tcp)}]);
    assert_fits(&status["servers"], urls);
    let mut holder = standby.shell("--node 1");
    let grant = holder.acquire("disk", "ex");

    active.process.end_with(Signal::TERM).succeeds();
    standby.await_roles(&["active"]);
    let held = json!([{"grace": false, "holders": [{"token": grant["token"]}]}]);
    standby.await_rows("locks disk", held);
    let flags = format!("{} --advertise {}", etcd.flags(), active.url);
    Server::attempt(active.listeners, active.state_dir.path(), &flags).fails(2, "cannot reach");
}

#[test]
fn the_backup_goes_first_when_its_primary_dies_with_the_active_server() {
    let etcd = Etcd::start();
    let [mut active, standby] =
        [(); 2].map(|()| etcd.server_with_lease("3s", "--recovery-period unlimited"));
    let (mut backup, mut reader) = (standby.shell("--node 2"), standby.shell("--node 3"));
    let mut primary = standby.shell_with_lease(short_lease(), "--node 1 --backup 2");
    let first = primary.acquire("disk", "ex");
    active.process.end_with(Signal::KILL);
    primary.kill();

    reader.send("acquire disk pr");
    backup.expect_failure_of(&primary);
    let inherited = backup.claim(&primary, "disk");
    backup.send(&format!("done {}", primary.session)).skip_to(json!({"event": "recall"}));
    backup.send("release disk settled");
    let last = reader.expect(json!({"event": "granted", "unrecovered": false, "suspect": false}));
    assert!(token(&first) < token(&inherited) && token(&inherited) < token(&last));
}

#[test]
fn a_standby_takes_over_the_marks_of_both_kinds() {
    let etcd = Etcd::start();
    let [mut active, standby] =
        [(); 2].map(|()| etcd.server_with_lease("3s", "--recovery-period unlimited"));
    let [_, open] =
        [("--node 1", "firm"), ("--node 2 --backup 9", "provisional")].map(|(flags, lock)| {
            let mut writer = active.shell(flags);
            writer.acquire(lock, "ex");
            active.fence(&mut writer);
            writer.session
        });
    active.await_rows("recovery list", json!([{"recorded": true}, {"recorded": true}]));
    active.process.end_with(Signal::KILL);

    standby.await_roles(&["active"]);
    standby.run(&format!("recovery close {open}")).succeeds();
    let mut reader = standby.shell("");
    for (lock, unrecovered) in [("firm", true), ("provisional", true), ("other", false)] {
        assert_fits(
            &reader.acquire(lock, "pr"),
            json!({"unrecovered": unrecovered, "suspect": false}),
        );
    }
}

#[test]
fn without_etcd_clients_ride_it_out_in_jeopardy() {
    let etcd = Etcd::start();
    let server = etcd.server_with_lease("2s", "");
    let mut holder = server.shell_with_lease(short_lease(), "");
    let grant = holder.acquire("disk", "ex");
    etcd.process.signal(Signal::STOP);
    holder.expect(json!({"event": "jeopardy"}));
    server.run("status").fails(1, "no server is active");

    etcd.process.signal(Signal::CONT);
    holder.expect(json!({"event": "resumed"}));
    assert_eq!(holder.acquire("disk", "ex"), grant);
}

#[test]
fn a_server_steps_down_when_its_key_is_deleted_under_a_live_lease() {
    let etcd = Etcd::start();
    let server = etcd.server_with_lease("2s", "");
    let before = server.await_roles(&["active"]);
    etcd.control("del /heirlock/active").succeeds();
    wait_until("a new epoch", || server.await_roles(&["active"])["epoch"] != before["epoch"]);
}

#[test]
fn clusters_share_an_etcd_under_their_own_prefixes() {
    let etcd = Etcd::start();
    let servers =
        ["/a", "/a/b", "/ab"].map(|prefix| etcd.server(&format!("--etcd-prefix {prefix}")));
    let _holders = servers.each_ref().map(|server| {
        server.await_roles(&["active"]);
        let mut shell = server.shell("--node 1");
        shell.acquire("disk", "ex");
        shell
    });
}

#[test]
fn a_server_starts_before_etcd_and_passes_over_a_dead_member() {
    let etcd = Etcd::start();
    etcd.process.signal(Signal::STOP);
    let dead = format!("http://{}:1", own_host());
    let server = Server::start(&format!("--etcd {dead},{} --etcd-lease 2s", etcd.url));
    server.run("status").fails(1, "cannot use etcd");
    etcd.process.signal(Signal::CONT);
    server.await_roles(&["active"]);
}

#[test]
fn bad_settings_name_the_remedy() {
    let directory = tempfile::tempdir().unwrap();
    let nowhere = format!("http://{}:1", own_host());
    for (flags, status, remedy) in [
        ("--etcd-lease 10ms", 2, "--etcd-lease must be"),
        ("--advertise 0.0.0.0:1", 2, "--advertise"),
        ("--etcd-cacert ca.pem", 2, "https://"),
        ("--etcd-user u --etcd-password-file /no/such/file", 1, "cannot read"),
    ] {
        Server::attempt(Listeners::fresh(), directory.path(), &format!("--etcd {nowhere} {flags}"))
            .fails(status, remedy);
    }
}

#[test]
fn a_long_etcd_lease_is_no_reason_to_wait_long_for_a_silent_member() {
    let (etcd, silent) = (Etcd::start(), TcpListener::bind(Listeners::fresh().tcp).unwrap());
    let urls = format!("http://{},{}", silent.local_addr().unwrap(), etcd.url);
    Server::start(&format!("--etcd {urls} --etcd-lease 10m")).await_roles(&["active"]);
}

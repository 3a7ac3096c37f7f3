//! A planned stop passes the table on through the state directory (R6).

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use heirlock_harness::scene::{FLAGS, Scene};
use heirlock_harness::{Listeners, Server, Shell, assert_fits};
use rustix::process::Signal;
use serde_json::json;

fn table_of(server: &Server) -> PathBuf {
    server.state_dir.path().join("table")
}

fn stop(server: &mut Server) {
    server.process.end_with(Signal::TERM).succeeds();
}

/// A stopped server, whose one client cannot restate.
fn stopped_with_a_holder() -> (Server, Shell) {
    let mut server = Server::start("");
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    holder.process.signal(Signal::STOP);
    stop(&mut server);
    (server, holder)
}

#[track_caller]
fn assert_grace(server: &Server) {
    assert_fits(&server.rows("status"), json!([{"grace": true, "locks": 0}]));
}

#[test]
fn everything_passes_from_server_to_server_whatever_their_shards() {
    let mut server = Server::start(FLAGS);
    let scene = Scene::set(&server, "");
    for shards in [2, 5, 1, 3] {
        stop(&mut server);
        server.restart(&format!("{FLAGS} --shards {shards}"));
        scene.assert_passed_to(&server);
    }
    scene.play_out(&server);
}

#[test]
fn a_dead_client_with_a_long_lease_and_no_locks_holds_nobody_up() {
    let mut server = Server::start("");
    let (mut dead, mut live) = (server.shell("--node 1"), server.shell("--node 2"));
    dead.kill();
    stop(&mut server);
    server.restart("");
    live.acquire("disk", "ex");
    server.await_rows("nodes", json!([{"node": 1}, {"node": 2, "state": "live"}]));
}

#[test]
fn a_node_that_dies_with_the_server_has_an_ordinary_recovery_of_its_own_locks() {
    let mut server = Server::start(FLAGS);
    let [mut primary, mut backup, mut rival] =
        ["--node 1 --backup 2", "--node 2", "--node 3"].map(|it| server.shell(it));
    primary.acquire("disk", "ex");
    primary.kill();
    stop(&mut server);
    server.restart(FLAGS);
    rival.send("acquire disk ex").acquire("before", "ex");

    server.run("evict 1 --fenced").succeeds();
    backup.expect_failure_of(&primary);
    rival.acquire("during", "ex");
    assert_fits(&backup.claim(&primary, "disk"), json!({"unverified": false}));
    backup.send("release disk settled").send(&format!("done {}", primary.session));
    rival.expect(
        json!({"event": "granted", "lock": "disk", "unrecovered": false, "suspect": false}),
    );
}

#[test]
fn a_table_that_cannot_be_read_whole_means_a_grace() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, &str); 6] = [
        (|table| *table.iter_mut().nth_back(20).unwrap() ^= 1, "it is damaged"),
        (|table| table[32] ^= 1, "it is damaged"),
        (|table| _ = table.pop(), "it is damaged"),
        (|table| table.truncate(48), "it is damaged"),
        (Vec::clear, "it is damaged"),
        (|table| table[8] = 99, "it is of format 99"),
    ];
    for (damage, complaint) in cases {
        let (mut server, holder) = stopped_with_a_holder();
        let mut table = fs::read(table_of(&server)).unwrap();
        damage(&mut table);
        fs::write(table_of(&server), table).unwrap();
        server.restart("");
        server.process.await_log(complaint, 1);
        assert_grace(&server);
        holder.process.signal(Signal::CONT);
        server.await_status(json!({"grace": false, "locks": 1, "knowledge_lost": 0}));
    }
}

#[test]
fn a_missing_table_means_a_grace_and_a_stop_in_the_grace_leaves_none() {
    let (mut server, _holder) = stopped_with_a_holder();
    fs::remove_file(table_of(&server)).unwrap();
    for _ in 0..2 {
        server.restart("");
        assert_grace(&server);
        stop(&mut server);
        assert!(!table_of(&server).exists());
    }
}

#[test]
fn only_its_owner_can_read_a_table() {
    let (server, _holder) = stopped_with_a_holder();
    assert_eq!(fs::metadata(table_of(&server)).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_table_is_used_once() {
    let (mut server, _holder) = stopped_with_a_holder();
    let table = fs::read(table_of(&server)).unwrap();
    server.restart("");
    assert_fits(&server.rows("status"), json!([{"grace": false, "locks": 1}]));
    assert!(!table_of(&server).exists());

    server.process.end_with(Signal::KILL);
    fs::write(table_of(&server), table).unwrap();
    server.restart("");
    server.process.await_log("the table is stale", 1);
    assert_grace(&server);
}

#[test]
fn another_clusters_table_is_not_used() {
    let [(mut ours, _holder), (theirs, _stranger)] = [(); 2].map(|()| stopped_with_a_holder());
    fs::copy(table_of(&theirs), table_of(&ours)).unwrap();
    ours.restart("");
    assert_grace(&ours);
    assert_fits(&ours.rows("status"), json!([{"sessions": 1, "knowledge_lost": 0}]));
}

#[test]
fn a_start_that_fails_leaves_the_table_for_the_next() {
    let ((mut server, _holder), other) = (stopped_with_a_holder(), Server::start(""));
    Server::attempt(other.listeners, server.state_dir.path(), "").fails(1, "--listen");
    server.restart("");
    assert_fits(&server.rows("status"), json!([{"grace": false, "locks": 1}]));
}

#[test]
fn a_table_that_cannot_be_saved_means_a_grace() {
    let (mut server, _holder) = stopped_with_a_holder();
    server.restart("");
    fs::create_dir(table_of(&server)).unwrap();
    server.process.end_with(Signal::TERM).fails(0, "cannot save the table");
    server.restart("");
    assert_grace(&server);
}

#[test]
fn replicating_without_etcd_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    Server::attempt(Listeners::fresh(), directory.path(), "--replicate").fails(2, "--etcd");
}

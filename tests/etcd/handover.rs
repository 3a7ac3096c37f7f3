//! A planned stop passes the table to a standby (R6).

use heirlock_harness::scene::{FLAGS, Scene};
use heirlock_harness::{Etcd, Keyring, Server, assert_fits};
use rustix::process::Signal;
use serde_json::json;

/// What a server logs as it begins a term.
pub const ELECTED: &str = "this is the active server";

/// There and back, between servers with different shard counts.
fn rolling_restart(flags: &str, key: &str, state: &str) {
    let (etcd, flags) = (Etcd::start(), format!("{FLAGS} {flags} {key}"));
    let [mut first, mut second] = [2, 3].map(|it| etcd.server(&format!("{flags} --shards {it}")));
    let scene = Scene::set(&second, key);
    for shards in [1, 2] {
        let standbys = json!([{"standbys": [{"urls": [second.url], "state": state}]}]);
        first.await_rows(&format!("status {key}"), standbys);
        first.process.end_with(Signal::TERM).succeeds();
        assert!(!first.state_dir.path().join("table").exists());
        second.process.await_log(ELECTED, 1);
        scene.assert_passed_to(&second);
        first.restart(&format!("{} {flags} --shards {shards}", etcd.flags()));
        std::mem::swap(&mut first, &mut second);
    }
    scene.play_out(&first);
}

#[test]
fn a_cold_standby_is_brought_into_step_and_takes_over() {
    rolling_restart("", "", "cold");
}

#[test]
fn a_standby_in_step_takes_over() {
    rolling_restart("--replicate", "", "in-step");
}

#[test]
fn the_servers_prove_the_cluster_key_to_each_other() {
    let ring = Keyring::new();
    rolling_restart("", &ring.flag("cluster"), "cold");
    rolling_restart("--replicate", &ring.flag("cluster"), "in-step");
}

#[test]
fn a_standby_without_the_key_gets_no_table() {
    let (ours, theirs) = (Keyring::new(), Keyring::new());
    let key = ours.flag("cluster");
    let cases = [(theirs.flag("cluster"), "the same --key-file"), (String::new(), "name one with")];
    for (wrong, remedy) in cases {
        let etcd = Etcd::start();
        let [mut active, standby] =
            [&key, &wrong].map(|it| etcd.server(&format!("--replicate {it}")));
        let mut holder = active.shell(&key);
        holder.acquire("disk", "ex");
        standby.process.await_log("cannot follow the active server", 1);
        standby.process.await_log(remedy, 1);
        assert_fits(&active.rows(&format!("status {key}")), json!([{"standbys": []}]));

        active.process.end_with(Signal::TERM).succeeds();
        standby.process.await_log(ELECTED, 1);
        assert_fits(
            &standby.rows(&format!("status {wrong}")),
            json!([{"grace": true, "locks": 0}]),
        );
    }
}

#[test]
fn with_no_standby_the_table_goes_through_the_state_directory() {
    let etcd = Etcd::start();
    let mut server = etcd.server(FLAGS);
    let scene = Scene::set(&server, "");
    server.process.end_with(Signal::TERM).succeeds();
    server.restart(&format!("{} {FLAGS} --shards 3", etcd.flags()));
    scene.assert_passed_to(&server);
    scene.play_out(&server);
}

#[test]
fn a_saved_table_is_stale_once_another_server_has_had_a_term() {
    let etcd = Etcd::start();
    let mut first = etcd.server("");
    let mut holder = first.shell("");
    holder.acquire("disk", "ex");
    holder.process.signal(Signal::STOP);
    first.process.end_with(Signal::TERM).succeeds();
    let assert_grace = |server: &Server| {
        assert_fits(
            &server.rows("status"),
            json!([{"grace": true, "locks": 0, "knowledge_lost": 0}]),
        );
    };
    let mut second = etcd.server("");
    assert_grace(&second);
    second.process.end_with(Signal::TERM).succeeds();
    first.restart(&etcd.flags());
    assert_grace(&first);
}

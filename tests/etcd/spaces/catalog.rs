//! Changing and deleting spaces, and the commands that cover them all.

use heirlock_harness::{Etcd, Process, Server, assert_fits, eventually, heirlock};
use rustix::process::Signal;
use serde_json::json;

use super::{Holder, name, row, start};

#[test]
fn settings_reach_the_active_server_and_a_space_that_is_made_again_is_new() {
    let etcd = Etcd::start();
    let [other, active] = start(&etcd, "");
    assert_fits(&other.rows("space create a"), json!([{"server": name(&active)}]));
    let cluster = || other.rows("status --space a")[0]["cluster"].clone();
    let first = cluster();

    other.run("space set a --max-lease 30s").succeeds();
    eventually(|| match other.script("--space a", "") {
        outcome if outcome.status.success() => Err("a lease of 60 s is allowed".into()),
        outcome => Ok(outcome.fails(2, "use 30s or less")),
    });
    other.run("space set a --max-lease 60s").succeeds();
    // Its answer follows its own look at the directory.
    row(&active, "a");

    let mut shell = other.shell("--space a");
    other.run("space delete a").fails(1, "still has sessions (1)");
    shell.acquire("disk", "ex");
    shell.process.finish().succeeds();
    other.run("space delete a").succeeds();
    let keys = etcd.control("get --prefix /heirlock/ --keys-only").succeeds().lines;
    assert!(!keys.iter().any(|it| it.ends_with("/a") || it.contains("/a/")), "{keys:?}");

    other.run("space create a").succeeds();
    assert!(!first.is_null() && cluster() != first);
    other.shell("--space a").acquire("disk", "ex");
}

#[test]
fn named_spaces_move_to_etcd_with_their_settings_and_sessions() {
    let (etcd, mut server) = (Etcd::start(), Server::start(""));
    server.run("space create a --max-locks 77").succeeds();
    let mut holder = Holder::start(&server, "a");
    server.process.end_with(Signal::TERM).succeeds();
    let words = format!("migrate --etcd {} --state-dir", etcd.url);
    Process::run(heirlock(&words).arg(server.state_dir.path())).succeeds();
    server.restart(&etcd.flags());
    assert_fits(&row(&server, "a"), json!({"settings": {"max_locks": 77}}));
    holder.resume(&server);
}

#[test]
fn a_restore_is_declared_for_every_space() {
    let etcd = Etcd::start();
    let [mut server] = start(&etcd, "");
    server.run("space create a").succeeds();
    let _holder = Holder::start(&server, "a");
    let declare = || Process::run(&mut heirlock(&format!("record restored --etcd {}", etcd.url)));
    declare().fails(1, "stop every server");
    server.process.end_with(Signal::KILL);
    declare().succeeds();

    server.restart(&etcd.flags());
    for space in ["default", "a"] {
        row(&server, space);
        let status = &server.rows(&format!("status --space {space}"))[0];
        assert!(
            status["restore_wait_ms"].as_u64() > Some(0) && status["sessions"] == 0,
            "{status}"
        );
    }
}

//! `heirlock run` through a failover.

use heirlock_harness::{Etcd, Process, Server, eventually};
use rustix::process::Signal;
use serde_json::json;

/// The election takes longer than a join or a release is otherwise given.
#[test]
fn it_waits_for_the_election_to_start_and_to_release() {
    let etcd = Etcd::start();
    let [mut active, mut standby] = [(); 2].map(|()| etcd.server_with_lease("9s", ""));
    standby.await_roles(&["standby", "active"]);
    standby.url = format!("{},{}", active.url, standby.url);
    let run = |words: &str| Process::spawn(&mut standby.command(&format!("run {words}")));
    let mut ending = run("other --lease 5s -- head -n 1");
    eventually(|| {
        standby.rows("locks other")[0]["holders"].get(0).cloned().ok_or("no holder".into())
    });

    active.process.end_with(Signal::KILL);
    ending.write("now\n");
    let waiting =
        ["--timeout 60s", ""].map(|flag| run(&format!("disk --lease 60s {flag} -- true")));
    assert_eq!(ending.finish().succeeds().stderr, "");
    for mut run in waiting {
        run.finish().succeeds();
    }
    assert_eq!(standby.rows("recovery list"), serde_json::json!([]));
}

#[test]
fn a_timeout_that_ends_before_the_election_says_so() {
    let etcd = Etcd::start();
    let [mut active, standby] = [(); 2].map(|()| etcd.server(""));
    standby.await_roles(&["standby", "active"]);
    active.process.end_with(Signal::KILL);
    eventually(|| {
        let said = standby.run("run disk --timeout 500ms -- true").fails(75, "").stderr;
        said.find("no server is active").ok_or(said)
    });
}

#[test]
fn it_takes_no_lock_from_another_cluster_that_is_listed_behind_a_standby() {
    let (etcd, mut stranger) = (Etcd::start(), Server::start(""));
    let (active, standby) = (etcd.server_with_lease("60s", ""), etcd.server(""));
    active.await_status(json!({"standbys": [{"state": "cold"}]}));
    active.process.signal(Signal::STOP);
    stranger.url = format!("{},{}", standby.url, stranger.url);
    stranger.run("run disk --timeout 60s -- true").fails(75, "one cluster only");
    stranger.shell("").process.await_log("one cluster only", 1);
}

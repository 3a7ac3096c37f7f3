//! Slips of the hand and of the configuration, which must not be taken at their word.

use std::fs::File;

use heirlock::{Client, Config, Error};
use heirlock_harness::{Listeners, Process, Server, heirlock};
use rustix::process::Signal;
use serde_json::json;

fn cluster(server: &Server) -> String {
    server.rows("status")[0]["cluster"].as_str().unwrap().into()
}

#[test]
fn two_clusters_in_one_list_are_named_and_a_tie_keeps_to_one() {
    let [mut ours, mut mixed] = [(); 2].map(|()| Server::start(""));
    let (our_id, other_id, other_url) = (cluster(&ours), cluster(&mixed), mixed.url.clone());
    mixed.url = format!("{other_url},{}", ours.url);
    for id in [&our_id, &other_id] {
        mixed.run("status").fails(1, id);
        assert!(mixed.run("doctor").fails(1, "").lines[1].contains(id));
    }

    let tie = format!("--cluster {our_id}");
    let mut holder = mixed.shell(&tie);
    holder.acquire("disk", "ex");
    ours.run("run disk --nowait -- true").fails(75, "busy");
    mixed.run(&format!("locks {tie}")).succeeds();
    mixed.run(&format!("run other {tie} -- true")).succeeds();
    mixed.run(&format!("status {tie}")).fails(1, &other_id);
    let words = format!("--server {other_url} {tie}");
    for (command, status) in [("status", 1), ("shell", 1), ("run disk -- true", 75)] {
        Process::run(&mut heirlock(&format!("{words} {command}"))).fails(status, &other_id);
    }
    let config = Config::new(&other_url).cluster(u128::from_str_radix(&our_id, 16).unwrap());
    assert!(matches!(Client::connect(config), Err(Error::Denied(it)) if it.contains(&other_id)));

    // It passes the other cluster's server on its way back.
    ours.process.end_with(Signal::KILL);
    ours.restart("");
    ours.await_status(json!({"grace": false, "sessions": 1, "locks": 1}));
}

#[test]
fn a_client_that_meets_a_second_cluster_says_so() {
    let [mut first, mut second] = [(); 2].map(|()| Server::start(""));
    let ids = [&first, &second].map(cluster);
    second.url = format!("{},{}", first.url, second.url);
    let mut shell = second.shell("");
    first.process.end_with(Signal::KILL);
    let said = shell.process.wait().fails(1, "list the servers of one cluster only").stderr;
    assert!(ids.iter().all(|id| said.contains(id)), "{said}");
}

#[test]
fn a_nodes_number_is_no_session() {
    let server = Server::start("--recovery-period unlimited");
    let [mut primary, mut backup] = ["--node 1 --backup 2", "--node 2"].map(|it| server.shell(it));
    primary.acquire("disk", "ex");
    server.fence(&mut primary);
    backup.expect_failure_of(&primary);
    for never in ["1", &primary.session[1..], &u64::MAX.to_string()] {
        for line in
            [format!("claim {never} disk ex"), format!("done {never}"), format!("give-up {never}")]
        {
            backup.send(&line).expect(json!({"event": "refused", "reason": "unknown-session"}));
        }
    }
    backup.send(&format!("claim {} other ex", primary.session)).expect_refusal("other", "not-held");
    backup.claim(&primary, "disk");
}

#[test]
fn what_could_mean_something_else_is_refused_with_the_remedy() {
    let (server, directory) = (Server::start(""), tempfile::tempdir().unwrap());
    for period in ["8M", "1h8M"] {
        Server::attempt(
            Listeners::fresh(),
            directory.path(),
            &format!("--recovery-period {period}"),
        )
        .fails(2, "8m");
    }
    server.run("run disk --timeout 8M -- true").fails(2, "months");
    server.run("status --cluster 7").fails(2, "32 hexadecimal digits");
    for separator in [" ", ";", "; "] {
        let list = [&*server.url; 2].join(separator);
        Process::run(heirlock("status --server").arg(list)).fails(2, "commas");
    }
}

/// As on NFS, where a lock on the directory does not reach other hosts.
#[test]
fn a_lock_on_the_state_directorys_file_alone_keeps_a_server_out() {
    let mut server = Server::start("");
    let file = File::open(server.state_dir.path().join("lock")).unwrap();
    assert!(file.try_lock().is_err());
    server.process.end_with(Signal::KILL);
    file.lock().unwrap();
    Server::attempt(Listeners::fresh(), server.state_dir.path(), "").fails(1, "another server");
}

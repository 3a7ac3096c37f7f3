//! Marks across a restart, and clearing them and acknowledging lost knowledge in bulk.

use std::ops::Range;

use heirlock_harness::{Server, assert_fits};
use rustix::process::Signal;
use serde_json::json;

/// Fails a node that holds these locks, leaving its marks, and gives its session.
fn fail_with(server: &Server, node: u32, locks: Range<u32>) -> String {
    let mut writer = server.shell(&format!("--node {node} --backup 99"));
    locks.for_each(|lock| _ = writer.acquire(&lock.to_string(), "ex"));
    server.fence(&mut writer);
    server.run(&format!("recovery close {}", writer.session)).succeeds();
    writer.session
}

#[track_caller]
fn locks_of(server: &Server, words: &str) -> Vec<u32> {
    let rows = server.rows(words);
    let locks = rows.as_array().unwrap().iter().map(|row| row["lock"].as_str().unwrap());
    let mut locks = Vec::from_iter(locks.map(|lock| lock.parse().unwrap()));
    locks.sort();
    locks
}

fn crash_and_restart(server: &mut Server, flags: &str) {
    server.process.end_with(Signal::KILL);
    server.restart(flags);
}

#[test]
fn exactly_the_marked_locks_are_unrecovered_after_a_restart() {
    let mut server = Server::start("");
    fail_with(&server, 1, 1..3);
    server.await_rows("recovery list", json!([{"recorded": true}]));
    for (signal, flags) in [(Signal::TERM, ""), (Signal::KILL, "--shards 3")] {
        server.process.end_with(signal);
        server.restart(flags);
        assert_eq!(locks_of(&server, "marks list"), [1, 2]);
        let mut shell = server.shell("");
        for (lock, unrecovered) in [("1", true), ("2", true), ("3", false)] {
            let flags = json!({"unrecovered": unrecovered, "suspect": false});
            assert_fits(&shell.acquire(lock, "ex"), flags);
        }
        shell.process.finish().succeeds();
    }
    server.run("marks clear 1").succeeds();
    crash_and_restart(&mut server, "");
    assert_eq!(locks_of(&server, "marks list"), [2]);
}

#[test]
fn the_marks_of_a_recovery_that_is_still_open_survive_too() {
    let mut server = Server::start("--recovery-period unlimited");
    let mut writer = server.shell("--node 1 --backup 2");
    writer.acquire("1", "ex");
    server.fence(&mut writer);
    server.await_rows("recovery list", json!([{"state": "open", "recorded": true}]));
    crash_and_restart(&mut server, "--recovery-period unlimited");
    server.run(&format!("recovery close {}", writer.session)).succeeds();

    let mut shell = server.shell("");
    assert_fits(&shell.acquire("1", "ex"), json!({"unrecovered": true, "suspect": false}));
    assert_fits(&shell.acquire("2", "ex"), json!({"unrecovered": false, "suspect": false}));
}

/// Each shard has several pages of them.
#[test]
fn a_sessions_marks_are_cleared_and_then_all() {
    let server = Server::start("");
    let first = fail_with(&server, 1, 0..400);
    fail_with(&server, 2, 400..800);
    assert_eq!(
        locks_of(&server, &format!("marks clear --session {first}")),
        Vec::from_iter(0..400)
    );
    assert_eq!(locks_of(&server, "marks list"), Vec::from_iter(400..800));
    assert_eq!(locks_of(&server, "marks clear --all"), Vec::from_iter(400..800));
    server.await_rows("recovery list", json!([]));
    assert_eq!(server.run("marks clear --all").succeeds().lines, ["cleared no marks"]);
    assert!(server.run("marks clear --session 5").succeeds().lines[0].contains("recovery list"));
    assert_fits(&server.shell("").acquire("400", "ex"), json!({"unrecovered": false}));
}

#[test]
fn another_failures_mark_on_the_same_lock_stays() {
    let mut server = Server::start("");
    let first = fail_with(&server, 1, 1..3);
    fail_with(&server, 2, 2..4);
    server.await_rows("recovery list", json!([{"recorded": true}, {"recorded": true}]));
    assert_eq!(locks_of(&server, &format!("marks clear --session {first}")), [1, 2]);
    crash_and_restart(&mut server, "");
    assert_eq!(locks_of(&server, "marks list"), [2, 3]);
    assert_fits(&server.rows("locks 2"), json!([{"marks": [{"node": 2}]}]));
}

#[test]
fn all_lost_knowledge_is_acknowledged_and_other_recoveries_stay() {
    let mut server = Server::start("");
    let mut writers = ["--node 1", "--node 2", "--node 3 --backup 9"].map(|it| server.shell(it));
    writers.iter_mut().for_each(|it| it.kill());
    server.process.end_with(Signal::KILL);
    server.restart("--recovery-period unlimited");
    (1..=3).for_each(|node| _ = server.run(&format!("evict {node} --fenced")).succeeds());
    server.await_status(json!({"knowledge_lost": 2}));

    assert_fits(&server.rows("recovery acknowledge --all"), json!([{"node": 1}, {"node": 2}]));
    server.await_rows("recovery list", json!([{"node": 3, "state": "open"}]));
    assert_eq!(server.run("recovery acknowledge --all").succeeds().lines, ["no knowledge is lost"]);
}

#[test]
fn exactly_one_thing_must_be_named() {
    let server = Server::start("");
    for (words, remedy) in [
        ("marks clear", "--all"),
        ("marks clear 1 --all", "cannot be used with"),
        ("marks clear --session 1 --all", "cannot be used with"),
        ("marks clear --session one", "one"),
        ("recovery acknowledge", "--all"),
        ("recovery acknowledge 1 --all", "cannot be used with"),
    ] {
        server.run(words).fails(2, remedy);
    }
}

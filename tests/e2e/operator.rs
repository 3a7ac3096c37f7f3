//! The operator's commands, and how every command reports errors.

use heirlock_harness::{Process, Server, assert_fits, heirlock, short_lease};
use rustix::process::Signal;
use serde_json::json;

#[track_caller]
fn assert_says(server: &Server, words: &str, phrase: &str) {
    let text = server.run(words).succeeds().lines.join("\n");
    assert!(text.contains(phrase), "`{words}` does not say {phrase:?}:\n{text}");
}

#[test]
fn an_empty_server_says_so() {
    let server = Server::start("");
    let status = server.rows("status");
    let zeros = json!([{
        "shards": 2, "sessions": 0, "locks": 0, "waiters": 0, "marks": 0,
        "open_recoveries": 0, "knowledge_lost": 0,
    }]);
    assert_fits(&status, zeros);
    assert!(status[0]["io"].is_string());
    for (words, phrase) in [
        ("nodes", "no sessions"),
        ("locks", "no locks"),
        ("locks disk", "nobody holds or wants it"),
        ("recovery list", "no recoveries"),
        ("marks list", "no marks"),
    ] {
        assert_eq!(server.rows(words), json!([]));
        assert_says(&server, words, phrase);
    }
}

#[test]
fn nodes_and_locks_show_who_holds_and_who_waits() {
    let server = Server::start("");
    let mut holder = server.shell("--node 1 --backup 2");
    let mut waiter = server.shell("--node 2 --write-through");
    let grant = holder.acquire("7:9", "ex");
    waiter.send("acquire 7:9 pr");
    holder.expect_recall("7:9", "pr");

    let nodes = json!([
        {"node": 1, "session": holder.session, "state": "live", "backup": 2},
        {"node": 2, "session": waiter.session, "backup": null, "write_through": true},
    ]);
    assert_fits(&server.rows("nodes"), nodes);
    let locks = json!([{
        "lock": "7:9",
        "holders": [{"node": 1, "mode": "ex", "token": grant["token"], "recalled": "pr"}],
        "waiters": [{"node": 2, "mode": "pr"}],
    }]);
    assert_fits(&server.rows("locks"), locks);
    assert_fits(&server.rows("status"), json!([{"sessions": 2, "locks": 1, "waiters": 1}]));
    assert_says(&server, "nodes", &holder.session);
    assert_says(&server, "locks 7:9", "ex by node 1");
    assert_says(&server, "status", "waiters          1");
}

#[test]
fn an_evicted_node_fails_when_its_lease_runs_out() {
    let server = Server::start("");
    let mut holder = server.shell_with_lease(short_lease(), "--node 1");
    holder.acquire("disk", "ex");
    assert_says(&server, "evict 1", "when its lease runs out");
    holder.skip_to(json!({"event": "lost"}));
    holder.process.wait().fails(1, "lost");
}

#[test]
fn a_fenced_node_fails_at_once() {
    let server = Server::start("");
    let mut holder = server.shell("--node 1");
    assert_fits(&server.rows("evict 1 --fenced"), json!([{"session": holder.session}]));
    assert_eq!(server.rows("nodes"), json!([]));
    holder.expect(json!({"event": "lost"}));
}

#[test]
fn recoveries_and_marks_can_be_listed_and_ended() {
    let server = Server::start("--recovery-period unlimited");
    let mut primary = server.shell("--node 1 --backup 2");
    primary.acquire("42", "ex");
    primary.acquire("43", "pr");
    server.fence(&mut primary);
    let session = &primary.session;

    let open = json!([{"session": session, "node": 1, "backup": 2, "state": "open"}]);
    assert_fits(&server.rows("recovery list"), open);
    server.await_rows("marks list", json!([{"lock": "42", "marks": [{"session": session}]}]));
    assert_says(&server, "marks list", "by the failure of node 1");
    server.run(&format!("recovery acknowledge {session}")).fails(1, "no knowledge is lost");

    assert_fits(&server.rows(&format!("recovery close {session}")), json!([{"state": "closed"}]));
    server.await_status(json!({"open_recoveries": 0, "marks": 1}));
    assert_fits(&server.rows("marks clear 42"), json!([{"lock": "42"}]));
    assert_fits(&server.shell("").acquire("42", "ex"), json!({"unrecovered": false}));
    server.await_rows("recovery list", json!([]));
}

#[test]
fn failures_exit_with_1_and_bad_usage_with_2() {
    let server = Server::start("");
    for (words, code, remedy) in [
        ("evict 9", 1, "`heirlock nodes`"),
        ("recovery close 9", 1, "`heirlock recovery list`"),
        ("evict nine", 2, "nine"),
        ("unlock", 2, "--help"),
        ("shell --node 0", 2, "number nodes from 1"),
        ("shell --lease 1ms", 2, "50ms to 60s"),
        ("shell --lease 3", 2, "500ms"),
        ("shell --backup 2 --write-through", 2, "cannot be used with"),
        ("bench --depth 0", 2, "--depth"),
        ("bench --duration 0s", 2, "try 5s"),
    ] {
        assert!(server.run(words).fails(code, remedy).lines.is_empty());
    }
    Process::run(&mut heirlock("status --server nonsense")).fails(2, "tcp://HOST:PORT");
}

#[test]
fn an_absent_server_is_named_and_the_next_one_tried() {
    let (mut absent, present) = (Server::start(""), Server::start(""));
    absent.process.end_with(Signal::TERM);
    let mut attempts =
        ["status", "shell", "bench"].map(|words| Process::spawn(&mut absent.command(words)));
    for attempt in &mut attempts {
        attempt.finish().fails(1, "heirlock serve");
    }
    let both = format!("{},{}", absent.url, present.url);
    for words in ["status", "shell --lease 60s"] {
        Process::run(heirlock(words).env("HEIRLOCK_SERVER", &both)).succeeds();
    }
}

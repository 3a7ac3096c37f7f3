//! What fails a session, and what does not.

use std::os::unix::process::ExitStatusExt;
use std::thread;

use heirlock_harness::{Server, assert_fits, short_lease, token};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_paused_holder_sees_jeopardy_and_then_its_loss() {
    let server = Server::start("");
    let mut rival = server.shell("");
    let mut holder = server.shell_with_lease(short_lease(), "");
    let first = holder.acquire("disk", "ex");
    holder.process.signal(Signal::STOP);
    let second = rival.acquire("disk", "ex");
    assert_fits(&second, json!({"unrecovered": true}));
    assert!(token(&second) > token(&first));

    holder.process.signal(Signal::CONT);
    holder.skip_to(json!({"event": "jeopardy"}));
    assert_fits(&holder.process.wait().fails(1, "lost").rows(), json!([{"event": "lost"}]));
}

#[test]
fn a_stopped_server_evicts_nobody() {
    let server = Server::start("");
    let mut holder = server.shell_with_lease(short_lease(), "");
    let grant = holder.acquire("disk", "ex");
    server.process.signal(Signal::STOP);
    holder.expect(json!({"event": "jeopardy"}));
    // The client's count ends a little before the server's would.
    thread::sleep(short_lease() / 4);

    server.process.signal(Signal::CONT);
    holder.expect(json!({"event": "resumed"}));
    assert_eq!(holder.acquire("disk", "ex"), grant);
}

#[test]
fn neither_idle_input_nor_blocked_output_stops_the_heartbeats() {
    const LINES: usize = 2000;
    let server = Server::start("");
    let _idle = server.shell_with_lease(short_lease(), "--node 1");
    let mut blocked = server.shell_with_lease(short_lease(), "--node 2");
    blocked.process.write("help\n".repeat(LINES));

    // Two leases that end one after the other outlast any that stopped being renewed before.
    for _ in 0..2 {
        server.shell_with_lease(short_lease(), "--node 3").kill();
        server.await_rows("nodes", json!([{"node": 1}, {"node": 2}]));
    }
    assert_eq!(blocked.process.finish().succeeds().lines.len(), LINES);
}

#[test]
fn a_signal_ends_a_shell_as_a_crash_would() {
    let server = Server::start("");
    for signal in [Signal::INT, Signal::TERM] {
        let mut shell = server.shell("");
        shell.acquire(&shell.session.clone(), "ex");
        assert_eq!(shell.process.end_with(signal).status.signal(), Some(signal.as_raw()));
    }
    server.await_status(json!({"sessions": 2, "locks": 2}));
}

#[test]
fn a_session_that_writes_through_leaves_no_mark() {
    let server = Server::start("");
    server.script("--write-through", "acquire a ex\nabandon\n").fails(1, "abandoned");
    server.script("", "backup write-through\nacquire b ex\nabandon\n").fails(1, "abandoned");
    server.script("--write-through", "backup none\nacquire c ex\nabandon\n").fails(1, "abandoned");

    let mut shell = server.shell("");
    for (lock, unrecovered) in [("a", false), ("b", false), ("c", true)] {
        assert_fits(&shell.acquire(lock, "ex"), json!({"unrecovered": unrecovered}));
    }
}

#[test]
fn a_holder_that_ignores_a_recall_is_evicted_if_it_asked_to_be() {
    let server = Server::start("");
    let mut holder = server.shell_with_lease(short_lease(), "--recall-timeout 100ms");
    holder.acquire("disk", "ex");
    server.shell("").acquire("disk", "pr");
    holder.expect_recall("disk", "pr");
    holder.skip_to(json!({"event": "lost"}));
}

#[test]
fn a_node_has_one_life_at_a_time() {
    let server = Server::start("");
    let mut first = server.shell_with_lease(short_lease(), "--node 1");
    server.run("shell --node 1").fails(1, "node-in-use");
    first.process.finish().succeeds();
    assert_ne!(server.shell("--node 1").session, first.session);
}

#[test]
fn a_shell_whose_server_has_vanished_gives_up_closing() {
    let mut server = Server::start("");
    let mut shell = server.shell_with_lease(short_lease(), "");
    server.process.end_with(Signal::KILL);
    shell.send("acquire disk ex").send("release disk");
    shell.process.finish().fails(1, "cannot close the session");
}

#[test]
fn a_lease_above_the_servers_longest_is_refused_by_every_command() {
    let server = Server::start("--max-lease 30s");
    let remedy = "a lease of 31s is above the server's --max-lease; use 30s or less";
    for words in ["shell --lease 31s", "run disk --lease 31s -- true", "bench --lease 31s"] {
        server.run(words).fails(2, remedy);
    }
    server.run("run disk --lease 30s -- true").succeeds();
    server.run("bench --lease 30s --duration 1ms --held 10").succeeds();
    for lease in ["49ms", "49500us", "61s"] {
        let words = format!("serve --listen 127.0.0.1:0 --max-lease {lease} --state-dir");
        let mut serve = server.command(&words);
        heirlock_harness::Process::run(serve.arg(server.state_dir.path()))
            .fails(2, "use 50ms to 60s");
    }
}

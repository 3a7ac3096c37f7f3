//! What `heirlock run` waits through, and what it says when it stops waiting.

use std::time::{Duration, Instant};

use heirlock_harness::{Process, Server, eventually, short_lease};
use rustix::process::Signal;
use serde_json::json;

fn run(server: &Server, words: &str) -> Process {
    Process::spawn(&mut server.command(&format!("run disk {words}")))
}

fn short() -> String {
    format!("--lease {}ms", short_lease().as_millis())
}

#[test]
fn its_own_timeout_replaces_the_one_for_joining() {
    let mut server = Server::start("");
    server.process.end_with(Signal::KILL);
    let began = Instant::now();
    let [mut patient, mut brief, mut plain] = ["--timeout 10m", "--timeout 6s", ""]
        .map(|flag| run(&server, &format!("--lease 60s {flag} -- true")));
    plain.finish().fails(75, "Connection refused");
    brief.finish().fails(75, "Connection refused");
    assert!(began.elapsed() >= Duration::from_secs(6));
    server.restart("");
    patient.finish().succeeds();
}

#[test]
fn one_that_loses_its_session_in_the_queue_joins_it_again() {
    let server = Server::start("");
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    let mut waiting = run(&server, &format!("{} -- true", short()));
    server.await_status(json!({"waiters": 1}));
    waiting.signal(Signal::STOP);
    server.await_status(json!({"sessions": 1}));
    waiting.signal(Signal::CONT);
    server.await_status(json!({"waiters": 1}));
    holder.process.finish().succeeds();
    assert_eq!(waiting.finish().succeeds().stderr, "");
}

#[test]
fn one_that_is_evicted_from_the_queue_stays_out() {
    let server = Server::start("");
    let mut holder = server.shell("--node 1");
    holder.acquire("disk", "ex");
    let mut waiting = run(&server, "--lease 60s -- true");
    server.await_status(json!({"waiters": 1}));
    server.run(&format!("evict {} --fenced", server.rows("nodes")[1]["node"])).succeeds();
    waiting.finish().fails(75, "evicted");
}

#[test]
fn an_eviction_under_a_running_command_is_named_at_both_ends() {
    let server = Server::start("");
    let mut running = run(&server, &format!("{} -- cat", short()));
    running.write("started\n");
    running.next_line().unwrap();
    server.run(&format!("evict {}", server.rows("nodes")[0]["node"])).succeeds();
    running.wait().fails(137, "an operator has evicted");
    server.process.await_log("cause=an operator evicted it", 2);
}

#[test]
fn the_servers_own_eviction_is_not_laid_to_an_operator() {
    let server = Server::start("");
    let config = heirlock::Config::new(&server.url).recall_timeout(Duration::from_millis(50));
    let mut deaf = heirlock::Connection::connect(config).unwrap();
    deaf.acquire(7.into(), heirlock::Mode::Exclusive).unwrap();
    let mut asker = None;
    while deaf.core().is_evicted_by_operator.is_none() {
        deaf.poll(Some(Duration::from_millis(100))).unwrap();
        if matches!(deaf.next_event(), Some(heirlock::Event::Granted { .. })) {
            asker.insert(server.shell("")).send("acquire 7 ex");
        }
    }
    assert_eq!(deaf.core().is_evicted_by_operator, Some(false));
}

#[test]
fn one_that_cannot_have_written_leaves_nothing_to_acknowledge_after_an_outage() {
    let mut server = Server::start("");
    let mut reader = run(&server, &format!("{} --mode pr -- cat", short()));
    reader.write("started\n");
    reader.next_line().unwrap();
    let mut queued = run(&server, &format!("{} -- true", short()));
    let nodes = json!([{"write_through": true}, {"write_through": true}]);
    server.await_rows("nodes", nodes);
    // Its declaration is in the record once a later change is.
    server.script("", "").succeeds();

    server.process.end_with(Signal::KILL);
    queued.end_with(Signal::KILL);
    reader.end_with(Signal::KILL);
    server.restart("");
    server.await_status(json!({"sessions": 0, "knowledge_lost": 0, "marks": 0}));
}

#[test]
fn a_writer_that_has_queued_is_not_write_through_when_its_command_starts() {
    let server = Server::start("");
    let mut holder = server.shell("--node 1");
    holder.acquire("disk", "ex");
    let mut writer = run(&server, &format!("{} -- cat", short()));
    server.await_rows("nodes", json!([{}, {"write_through": true}]));
    holder.process.finish().succeeds();
    writer.write("started\n");
    writer.next_line().unwrap();
    writer.end_with(Signal::KILL);
    server.await_status(json!({"sessions": 0, "marks": 1}));
}

#[test]
fn the_message_names_the_holder() {
    let server = Server::start("");
    let mut holder = server.shell("--node 7");
    holder.acquire("disk", "ex");
    let words = format!("held in ex by node 7, heirlock[{}]@", holder.process.id());
    for flag in ["--nowait", "--timeout 200ms"] {
        // It does not wait long for the name.
        eventually(|| {
            let said = run(&server, &format!("--lease 60s {flag} -- true")).finish().fails(75, "");
            said.stderr.find(&words).ok_or(said.stderr)
        });
    }
}

#[test]
fn any_name_can_be_given_and_a_likely_slip_is_warned_of() {
    let server = Server::start("");
    let mut holder = server.shell("");
    holder.acquire("--help", "ex");
    server.run("run --lock --help --nowait -- true").fails(75, "lock \"--help\"");
    server.run("run disk --lock other -- true").fails(2, "--lock");
    for (name, warning) in [("", "is a variable unset?"), ("disk\r", "another than \"disk\"")] {
        Process::run(server.command("run").args([name, "--", "true"])).fails(0, warning);
    }
}

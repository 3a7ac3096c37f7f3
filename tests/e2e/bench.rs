//! The load generator reports honestly and cleans up.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::environment::{scaled, short_lease};
use crate::harness::{Process, Server, assert_fits, eventually};

/// Starts a run that will not end by itself, and waits until it has completed some pairs.
fn start_endless(server: &Server, flags: &str) -> Process {
    let words = format!("bench --json --connections 1 --depth 1 --duration 1h {flags}");
    let bench = Process::spawn(&mut server.command(&words));
    // With one request in flight, a lock that has come and gone is a pair.
    let mut seen = HashSet::new();
    eventually(|| {
        seen.extend(server.rows("locks")[0]["lock"].as_str().map(String::from));
        if seen.len() > 1 { Ok(()) } else { Err(format!("the only locks were {seen:?}")) }
    });
    bench
}

#[test]
fn a_run_reports_its_figures_and_leaves_nothing() {
    let server = Server::start("");
    let duration = scaled(Duration::from_secs(1)).as_millis();
    let flags = format!("--connections 3 --depth 8 --held 20000 --duration {duration}ms");
    let report = &server.rows(&format!("bench --lease 60s {flags}"))[0];
    assert_fits(report, json!({"errors": 0, "held": 20000}));
    assert!(report["pairs_per_sec"].as_f64().unwrap() > 0.0);
    let latencies =
        ["p50_us", "p99_us", "p999_us", "max_us"].map(|it| report[it].as_f64().unwrap());
    assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{report}");
    server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0}));
}

#[test]
fn held_locks_are_held_and_ctrl_c_gives_them_back() {
    let server = Server::start("");
    let words = "bench --lease 60s --connections 1 --depth 1 --held 1000 --duration 1h";
    let mut bench = Process::spawn(&mut server.command(words));
    server.await_status(json!({"sessions": 2, "locks": 1001}));
    assert!(bench.end_with(Signal::INT).status.code().is_some(), "the signal killed it");
    assert_fits(&server.rows("status"), json!([{"sessions": 0, "locks": 0, "marks": 0}]));
}

#[test]
fn ctrl_c_reports_what_was_measured() {
    let server = Server::start("");
    let outcome = start_endless(&server, "--lease 60s").end_with(Signal::INT).succeeds();
    assert_fits(&outcome.rows(), json!([{"errors": 0}]));
}

#[test]
fn refusals_are_errors() {
    let server = Server::start("--max-locks 2");
    server.run("bench --held 100").fails(1, "--max-locks");
    server.await_status(json!({"sessions": 0, "marks": 0}));

    let duration = scaled(Duration::from_secs(1)).as_millis();
    let words = format!("bench --json --lease 60s --duration {duration}ms");
    assert_ne!(server.run(&words).fails(1, "refused with limit").rows()[0]["errors"], 0);
}

#[test]
fn a_run_ends_when_its_server_does() {
    let mut server = Server::start("");
    let mut bench = start_endless(&server, &format!("--lease {}ms", short_lease().as_millis()));
    server.process.end_with(Signal::KILL);
    bench.wait().fails(1, "has not answered");
}

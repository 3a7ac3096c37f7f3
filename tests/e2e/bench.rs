//! The load generator reports honestly and cleans up.

use std::collections::HashSet;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use heirlock_harness::{LONG_LEASE, Process, Server, assert_fits, scaled, short_lease, wait_until};
use rustix::process::Signal;
use serde_json::json;

/// Starts a run that will not end by itself, and waits until it has completed some pairs.
fn start_endless(server: &Server, held: usize, lease: Duration) -> Process {
    let flags = format!("--held {held} --lease {}ms", lease.as_millis());
    let words = format!("bench --json --connections 1 --depth 1 --duration 1h {flags}");
    let bench = Process::spawn(&mut server.command(&words));
    // With one request in flight, a lock that has come and gone is a pair.
    let mut seen = HashSet::new();
    wait_until("a pair", || {
        let rows = server.rows("locks");
        seen.extend(rows.as_array().unwrap().iter().map(|row| row["lock"].to_string()));
        seen.len() > held + 1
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
fn every_kind_of_load_is_checked_and_leaves_nothing() {
    let server = Server::start("");
    let duration = scaled(Duration::from_millis(300)).as_millis();
    let run = |flags| {
        let report =
            server.rows(&format!("bench --lease 60s --duration {duration}ms {flags}"))[0].take();
        assert_fits(&report, json!({"errors": 0}));
        server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0, "open_recoveries": 0}));
        report
    };
    run("--threads 2 --connections 3 --depth 8 --keys 8 --shared 50");
    run("--connections 2 --keys 10000000 --zipf 0.99 --shared 95");
    run("--handoff");
    let failovers = run("--connections 1 --depth 1 --failover 300")["failover"].take();
    assert!(
        failovers["rounds"].as_u64() >= Some(1) && failovers["first_grant_us"].as_f64() > Some(0.0)
    );
}

#[test]
fn range_pairs_fall_between_the_held_ranges_of_one_lock() {
    let server = Server::start("--shards 1");
    let flags = "--workload ranges --held 50 --shared 50 --lease 60s --duration 1h";
    let mut bench = Process::spawn(&mut server.command(&format!("bench --json {flags}")));
    // No session asks for more before it has completed a pair.
    wait_until("a pair", || {
        let top = server.rows("top --count 1 --interval 100ms");
        top[0]["shards"][0]["grants"].as_u64() > Some(50 + 4 * 64)
    });
    let locks = server.rows("locks");
    assert_eq!(locks.as_array().unwrap().len(), 1, "{locks}");
    let holders = locks[0]["holders"].as_array().unwrap();
    assert!(holders.iter().any(|holder| holder["range"] == "0..4096"), "{locks}");
    let report = bench.end_with(Signal::INT).succeeds().rows();
    assert_fits(&report, json!([{"workload": "ranges", "errors": 0, "held": 50}]));
    server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0}));
}

#[test]
fn transactions_that_all_want_one_warehouse_are_checked_and_leave_nothing() {
    let server = Server::start("--shards 2");
    let duration = scaled(Duration::from_millis(300)).as_millis();
    let flags = format!("--warehouses 1 --connections 8 --threads 2 --duration {duration}ms");
    let report = &server.rows(&format!("bench --workload tpcc --lease 60s {flags}"))[0];
    assert_fits(report, json!({"workload": "tpcc", "warehouses": 1, "depth": 1, "errors": 0}));
    assert!(report["pairs"].as_u64() >= Some(1), "{report}");
    server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0}));

    let report = server.rows("bench --workload tpcc --lease 60s --duration 1ns");
    assert_fits(&report, json!([{"warehouses": 1200, "connections": 64, "errors": 0}]));
}

#[test]
fn the_shortest_run_still_completes_a_pair() {
    let server = Server::start("");
    for flags in ["--threads 2", "--rate 1", "--handoff", "--failover 1"] {
        let report = &server.rows(&format!("bench --lease 60s --duration 1ns {flags}"))[0];
        assert!(report["pairs"].as_u64() >= Some(1), "{flags}: {report}");
    }
}

#[test]
fn an_open_loop_counts_what_it_could_not_send_and_logs_every_answer() {
    let server = Server::start("");
    let log = server.state_dir.path().join("latency.hlog");
    let duration = scaled(Duration::from_millis(1200)).as_millis();
    let flags = format!(
        "--connections 1 --depth 1 --rate 1e8 --duration {duration}ms --hdr-log {}",
        log.display()
    );
    let report = &server.rows(&format!("bench --lease 60s {flags}"))[0];
    let [pairs, unsent, seconds, max_us] =
        ["pairs", "unsent", "seconds", "max_us"].map(|it| report[it].as_f64().unwrap());
    assert!(((pairs + unsent) / seconds / 1e8 - 1.0).abs() < 1e-3, "{report}");
    // Its last pair was due within the first milliseconds.
    assert!(max_us > 1e6 * seconds / 4.0, "{report}");

    let log = std::fs::read(log).unwrap();
    let answers = IntervalLogIterator::new(&log).map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => {
            let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
            Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap().len()
        }
        _ => 0,
    });
    assert!((0..=1).contains(&(answers.sum::<u64>() - pairs as u64)));
}

#[test]
fn loads_that_cannot_be_made_are_bad_usage() {
    let server = Server::start("");
    for (flags, remedy) in [
        ("--keys 8", "--depth"),
        ("--threads 5", "--connections"),
        ("--zipf 1", "--keys"),
        ("--shared 101", "0 to 100"),
        ("--rate nan", "a number"),
        ("--warehouses 5", "--workload tpcc"),
        ("--workload tpcc --depth 2", "--depth is only for"),
        ("--workload ranges --keys 100", "--keys is only for"),
        ("--workload ranges --held 3000000", "lower --held"),
    ] {
        server.run(&format!("bench {flags}")).fails(2, remedy);
    }
}

#[test]
fn ctrl_c_reports_what_was_measured_and_gives_the_held_locks_back() {
    let server = Server::start("");
    let mut bench = start_endless(&server, 1000, LONG_LEASE);
    server.await_status(json!({"sessions": 2, "locks": 1001}));
    let report = bench.end_with(Signal::INT).succeeds().rows();
    assert_fits(&report, json!([{"errors": 0, "held": 1000}]));
    assert_fits(&server.rows("status"), json!([{"sessions": 0, "locks": 0, "marks": 0}]));
}

#[test]
fn refusals_are_errors() {
    let server = Server::start("--max-locks 2");
    server.run("bench --held 100").fails(1, "--max-locks");
    server.await_status(json!({"sessions": 0, "marks": 0}));

    let duration = scaled(Duration::from_secs(1)).as_millis();
    let words = format!("bench --json --lease 60s --duration {duration}ms");
    let report = server.run(&words).fails(1, "refused with limit").rows();
    assert!(report[0]["errors"].as_u64() > Some(0), "{report}");
}

#[test]
fn a_run_ends_when_its_server_does() {
    let mut server = Server::start("");
    let mut bench = start_endless(&server, 0, short_lease());
    server.process.end_with(Signal::KILL);
    bench.wait().fails(1, "has not answered");
}

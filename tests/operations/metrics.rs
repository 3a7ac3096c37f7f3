//! The metrics, the probes and the alert rules, held to Prometheus's own tool.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use heirlock::internals::model::limits::{HTTP_REQUEST_BYTES_MAX, SCRAPERS_MAX};
use heirlock_harness::{Process, Server, eventually, wait_until};
use rustix::process::Signal;
use serde_json::json;

const FLAG: &str = "--metrics-listen 127.0.0.1:0";
const RULES: &str = include_str!("../../scripts/packaging/alerts.yml");

struct Endpoint(String);

impl Endpoint {
    fn of(server: &mut Server) -> Self {
        Self(server.process.listening_on().strip_prefix("http://").unwrap().into())
    }

    fn send(&self, request: &str) -> (u16, String) {
        heirlock_harness::http::send(&self.0, request)
    }

    fn get(&self, path: &str) -> (u16, String) {
        heirlock_harness::get(&self.0, path)
    }

    fn value(&self, name: &str) -> f64 {
        sum_of(&self.get("/metrics").1, name)
    }

    /// Waits until each metric, summed over its labels, has its value.
    #[track_caller]
    fn await_values(&self, expected: &[(&str, f64)]) {
        eventually(|| {
            let page = self.get("/metrics").1;
            let wrong = expected.iter().find(|&&(name, value)| sum_of(&page, name) != value);
            wrong.map_or(Ok(()), |wrong| Err(format!("{wrong:?} in\n{page}")))
        });
    }
}

fn sum_of(page: &str, name: &str) -> f64 {
    let samples = page.lines().filter_map(|it| it.strip_prefix("heirlock_")?.strip_prefix(name));
    let own = samples.filter(|rest| rest.starts_with([' ', '{']));
    own.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

fn promtool(words: &str) -> Command {
    let mut command = heirlock_harness::command("promtool", words);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/packaging"));
    command
}

#[test]
fn the_counts_follow_a_failure_and_its_recovery() {
    let mut server = Server::start(&format!("{FLAG} --recovery-period unlimited"));
    let endpoint = Endpoint::of(&mut server);
    let [mut primary, mut backup, mut reader] =
        ["--node 1 --backup 2", "--node 2", "--node 3"].map(|it| server.shell(it));
    primary.acquire("data", "ex");
    reader.send("acquire data pr nowait").expect_refusal("data", "would-block");
    reader.send("acquire data pr");
    server.fence(&mut primary);
    endpoint.await_values(&[
        ("active", 1.0),
        ("sessions", 2.0),
        ("session_failures_total", 1.0),
        ("recoveries_open", 1.0),
        ("marks", 1.0),
        ("sessions_backup_absent", 0.0),
        ("waiters", 1.0),
        ("refusals_total", 1.0),
        ("wait_seconds_count", 0.0),
    ]);

    backup.expect_failure_of(&primary);
    backup.claim(&primary, "data");
    server.run(&format!("recovery close {}", primary.session)).succeeds();
    backup.expect_recall("data", "pr");
    backup.release("data settled");
    endpoint.await_values(&[
        ("recoveries_open", 0.0),
        ("recoveries_total", 1.0),
        ("recoveries_undone_total", 1.0),
        ("marks", 0.0),
        ("grants_total", 3.0),
        ("claims_total", 1.0),
        ("recalls_total", 3.0),
        ("queued_total", 1.0),
        ("wait_seconds_count", 1.0),
    ]);

    // The rules also name the families that only a named space brings.
    server.run("space create blue").succeeds();
    let page = endpoint.get("/metrics").1;
    let mut check = Process::spawn(&mut promtool("check metrics"));
    check.write(&page);
    assert_eq!(check.finish().succeeds().stderr, "");
    assert_exported(RULES, &page);
}

#[test]
fn a_named_space_counts_in_families_of_its_own_until_it_is_deleted() {
    let mut server = Server::start(FLAG);
    let endpoint = Endpoint::of(&mut server);
    server.run("space create blue --max-locks 1000").succeeds();
    server.run("space create red").succeeds();
    let [mut ours, mut theirs] = ["", "--space blue"].map(|it| server.shell(it));
    ours.acquire("a", "ex");
    ["a", "b", "c"].iter().for_each(|lock| _ = theirs.acquire(lock, "ex"));
    endpoint.await_values(&[
        ("sessions", 1.0),
        ("locks", 1.0),
        ("grants_total", 1.0),
        ("space_active", 2.0),
        ("space_sessions", 1.0),
        ("space_grants_total", 3.0),
    ]);
    let page = endpoint.get("/metrics").1;
    for sample in
        [r#"locks{space="blue"} 3"#, r#"locks_limit{space="blue"} 1000"#, r#"locks{space="red"} 0"#]
    {
        assert!(page.lines().any(|it| it == format!("heirlock_space_{sample}")), "{page}");
    }

    theirs.process.finish().succeeds();
    ["blue", "red"].iter().for_each(|it| _ = server.run(&format!("space delete {it}")).succeeds());
    wait_until("no space's metrics", || !endpoint.get("/metrics").1.contains("heirlock_space_"));
}

#[track_caller]
fn assert_exported(queries: &str, page: &str) {
    let words = queries.split(|it: char| !it.is_alphanumeric() && it != '_');
    let names = Vec::from_iter(words.filter(|word| word.starts_with("heirlock_")));
    assert!(!names.is_empty(), "{queries}");
    for name in names {
        let is_sample = |line: &str| line.split([' ', '{']).next() == Some(name);
        assert!(page.lines().any(is_sample), "there is no {name}");
    }
}

#[test]
fn each_query_of_the_dashboard_parses_and_names_metrics_that_exist() {
    let dashboard = include_str!("../../scripts/packaging/dashboard.json");
    let dashboard: serde_json::Value = serde_json::from_str(dashboard).unwrap();
    let page = Endpoint::of(&mut Server::start(FLAG)).get("/metrics").1;
    let mut rules = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
            assert_exported(&query, &page);
            rules.push(json!({"record": format!("query{}", rules.len()), "expr": query}));
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let groups = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    std::fs::write(&file, groups.to_string()).unwrap();
    Process::run(promtool("check rules").arg(file.path())).succeeds();
}

#[test]
fn the_oldest_waiter_ages_however_many_grants_pass_it() {
    let mut server = Server::start(&format!("{FLAG} --shards 1"));
    let endpoint = Endpoint::of(&mut server);
    let [mut holder, mut stuck, mut busy] = ["", "", ""].map(|it| server.shell(it));
    holder.acquire("stuck", "ex");
    stuck.send("acquire stuck ex");
    wait_until("an old waiter", || {
        busy.acquire("busy", "ex");
        busy.release("busy");
        endpoint.value("oldest_wait_seconds") >= 0.5
    });
    holder.expect_recall("stuck", "ex");
    holder.release("stuck");
    endpoint.await_values(&[("oldest_wait_seconds", 0.0)]);
}

#[test]
fn the_alert_rules_fire_when_they_should_and_each_has_its_remedy() {
    Process::run(&mut promtool("check rules alerts.yml")).succeeds();
    Process::run(&mut promtool("test rules ../../tests/operations/alerts.yml")).succeeds();
    for alert in RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            include_str!("../../docs/operations.md").contains(&format!("`{alert}`")),
            "{alert}"
        );
    }
}

#[test]
fn it_is_healthy_but_not_ready_in_grace() {
    let mut server = Server::start(FLAG);
    let holder = server.shell("");
    holder.process.signal(Signal::STOP);
    server.process.end_with(Signal::KILL);
    server.restart(FLAG);
    let endpoint = Endpoint::of(&mut server);
    assert_eq!(endpoint.get("/readyz"), (503, "in grace\n".into()));
    assert_eq!(["/healthz", "/activez?why"].map(|path| endpoint.get(path).0), [200; 2]);
    holder.process.signal(Signal::CONT);
    wait_until("readiness", || endpoint.get("/readyz") == (200, "ready\n".into()));
}

#[test]
fn clearing_many_marks_takes_few_writes() {
    const LOCKS: usize = 20_000;
    let mut server = Server::start("--shards 1");
    let mut writer = server.shell("");
    for batch in Vec::from_iter(0..LOCKS).chunks(200) {
        writer
            .process
            .write(String::from_iter(batch.iter().map(|it| format!("acquire {it} ex\n"))));
        batch.iter().for_each(|_| _ = writer.expect(json!({"event": "granted"})));
    }
    server.fence(&mut writer);
    server.await_rows("recovery list", json!([{"recorded": true}]));
    server.process.end_with(Signal::KILL);
    server.restart(&format!("--shards 1 {FLAG}"));
    let endpoint = Endpoint::of(&mut server);

    assert_eq!(server.run("marks clear --all --json").succeeds().lines.len(), LOCKS);
    let writes = endpoint.value("record_writes_total");
    assert!(writes < 500.0, "{writes}");
    server.process.end_with(Signal::KILL);
    server.restart("");
    assert_eq!(server.run("marks list").succeeds().lines, ["no marks"]);
}

#[test]
fn idle_and_bad_requests_keep_no_scrape_out() {
    let mut server = Server::start(FLAG);
    let endpoint = Endpoint::of(&mut server);
    // The server finds them all at once, with a scrape in their midst.
    let connect = || TcpStream::connect(&endpoint.0).unwrap();
    let burst = || Vec::from_iter((0..2 * SCRAPERS_MAX).map(|_| connect()));
    server.process.signal(Signal::STOP);
    let (mut before, mut scrape, _after) = (burst(), connect(), burst());
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    scrape.shutdown(Shutdown::Write).unwrap();
    server.process.signal(Signal::CONT);
    assert!(io::read_to_string(scrape).unwrap().contains("heirlock_active 1"));
    assert_eq!(before[0].read(&mut [0]).unwrap(), 0);

    let head = |bytes: usize| format!("GET /healthz?{} HTTP/1.0\r\n\r\n", "x".repeat(bytes - 26));
    assert_eq!(endpoint.send(&head(HTTP_REQUEST_BYTES_MAX)).0, 200);
    assert_eq!(endpoint.send(&head(HTTP_REQUEST_BYTES_MAX + 1)[..HTTP_REQUEST_BYTES_MAX]).0, 400);
    assert_eq!(endpoint.send("\x01\x02\r\n\r\n").0, 400);
    assert_eq!(endpoint.send("POST /metrics HTTP/1.0\r\n\r\n").0, 501);
    assert_eq!(endpoint.send("HEAD /metrics HTTP/1.0\r\n\r\n"), (200, String::new()));
    assert_eq!(endpoint.get("/").0, 404);
    endpoint.await_values(&[("active", 1.0)]);
    server.process.end_with(Signal::TERM).succeeds();
}

#[test]
fn a_session_whose_backup_is_absent_and_a_ban_are_counted() {
    let mut server = Server::start(FLAG);
    let endpoint = Endpoint::of(&mut server);
    let _shells = ["--node 1 --backup 2", "--node 3 --backup 1"].map(|it| server.shell(it));
    server.run("evict 2 --ban").succeeds();
    endpoint.await_values(&[("sessions_backup_absent", 1.0), ("nodes_banned", 1.0)]);
}

//! A standby in step (R7). The etcd lease outlasts every test, so no takeover has waited for it.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use heirlock::internals::wire::{Ask, Message, ShardReply, ShardRequest, split_frame};
use heirlock::{LockId, Mode};
use heirlock_harness::scene::{FLAGS, Scene};
use heirlock_harness::{Etcd, Server, assert_fits, short_lease, token, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::handover::ELECTED;
use crate::raw_session::{Receive, encode, join};

fn start<const N: usize>(etcd: &Etcd, shards: [usize; N]) -> [Server; N] {
    shards.map(|shards| etcd.server(&format!("--replicate {FLAGS} --shards {shards}")))
}

#[track_caller]
fn await_in_step(active: &Server, standby: &Server) {
    active.await_status(json!({"standbys": [{"urls": [standby.url], "state": "in-step"}]}));
}

fn acquire(lock: u128) -> Vec<u8> {
    encode(ShardRequest::Acquire(LockId::new(lock), Ask::new(Mode::Exclusive)))
}

fn scrape(url: &str) -> String {
    let mut stream = TcpStream::connect(url.replace("http://", "")).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    io::read_to_string(stream).unwrap()
}

fn is_a_standby_named(etcd: &Etcd) -> bool {
    !etcd.control("get /heirlock/standby").succeeds().lines.is_empty()
}

#[test]
fn the_standby_of_a_killed_server_has_everything() {
    let etcd = Etcd::start();
    let [mut active, standby] = start(&etcd, [3, 2]);
    await_in_step(&active, &standby);
    let scene = Scene::set(&standby, "");
    await_in_step(&active, &standby);
    active.process.end_with(Signal::KILL);
    standby.process.await_log(ELECTED, 1);
    scene.assert_passed_to(&standby);
    scene.play_out(&standby);
}

/// The old server goes on beating, since its next renewal is minutes away.
#[test]
fn the_standby_has_everything_when_the_key_is_deleted() {
    let etcd = Etcd::start();
    let [active, standby] = start(&etcd, [3, 2]);
    let scene = Scene::set(&standby, "");
    await_in_step(&active, &standby);
    let _cold_rival = start(&etcd, [1]);
    etcd.control("del /heirlock/active").succeeds();
    standby.process.await_log(ELECTED, 1);
    scene.assert_passed_to(&standby);
}

fn a_node_goes_with_the_active_server(signal: Signal) {
    let etcd = Etcd::start();
    let [active, standby] = start(&etcd, [2, 2]);
    let [mut backup, mut rival] =
        ["--node 2", "--node 3"].map(|it| standby.shell_with_lease(4 * short_lease(), it));
    let mut primary = standby.shell("--node 1 --backup 2");
    await_in_step(&active, &standby);
    let first = primary.acquire("disk", "ex");
    active.process.signal(signal);
    primary.process.signal(signal);

    standby.process.await_log(ELECTED, 1);
    rival.send("acquire disk pr").acquire("before", "ex");
    standby.run("evict 1 --fenced").succeeds();
    backup.expect_failure_of(&primary);
    rival.acquire("during", "ex");
    assert_fits(&standby.rows("recovery list"), json!([{"state": "open", "blind": false}]));
    let inherited = backup.claim(&primary, "disk");
    assert_fits(&inherited, json!({"unverified": false}));
    backup.send("release disk settled").send(&format!("done {}", primary.session));
    let last = rival.expect(json!({"event": "granted", "unrecovered": false, "suspect": false}));
    assert!(token(&first) < token(&inherited) && token(&inherited) < token(&last));
}

#[test]
fn a_node_that_is_killed_with_the_server_has_an_ordinary_recovery() {
    a_node_goes_with_the_active_server(Signal::KILL);
}

#[test]
fn a_node_that_goes_silent_with_the_server_has_an_ordinary_recovery() {
    a_node_goes_with_the_active_server(Signal::STOP);
}

/// Its etcd lease has not run out by its own count, so only the standby's silence holds it back.
#[test]
fn a_server_that_resumes_after_a_takeover_grants_nothing() {
    let etcd = Etcd::start();
    let [old, new] = start(&etcd, [1, 1]);
    let [_control, mut shard] = join(&old);
    await_in_step(&old, &new);
    old.process.signal(Signal::STOP);
    new.process.await_log(ELECTED, 1);
    let mut rival = new.shell("");
    rival.acquire("7", "ex");

    shard.send(&acquire(7));
    old.process.signal(Signal::CONT);
    let mut bytes = Vec::new();
    let end = shard.stream.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(end, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{end:?}");
    let mut rest = &bytes[..];
    while let Some((frame, body)) = split_frame(&mut rest) {
        assert!(!matches!(ShardReply::decode(frame, body), Ok(ShardReply::Granted(_))));
    }
    await_in_step(&new, &old);
}

fn the_standby_goes_and_comes_back(signal: Signal) {
    let etcd = Etcd::start();
    let [mut active, mut standby] = start(&etcd, [2, 3]);
    let mut early = standby.shell("");
    await_in_step(&active, &standby);
    early.acquire("free", "ex");
    standby.process.signal(signal);
    active.process.await_log("giving up the standby", 1);
    early.release("free");
    assert!(!is_a_standby_named(&etcd));
    early.process.finish().succeeds();
    let scene = Scene::set(&active, "");

    if signal == Signal::STOP {
        standby.process.signal(Signal::CONT);
    } else {
        standby.process.wait();
        standby.restart(&format!("{} --replicate {FLAGS}", etcd.flags()));
    }
    await_in_step(&active, &standby);
    active.process.end_with(Signal::KILL);
    standby.process.await_log(ELECTED, 1);
    scene.assert_passed_to(&standby);
}

#[test]
fn a_standby_that_was_killed_catches_up_anew() {
    the_standby_goes_and_comes_back(Signal::KILL);
}

#[test]
fn a_standby_that_was_restarted_catches_up_anew() {
    the_standby_goes_and_comes_back(Signal::TERM);
}

#[test]
fn a_standby_that_was_stopped_catches_up_anew() {
    the_standby_goes_and_comes_back(Signal::STOP);
}

#[test]
fn nothing_is_granted_until_the_standbys_removal_is_confirmed() {
    let etcd = Etcd::start();
    let [active, mut standby] = start(&etcd, [1, 1]);
    let [_control, mut shard] = join(&active);
    await_in_step(&active, &standby);
    etcd.process.signal(Signal::STOP);
    standby.process.end_with(Signal::KILL);
    active.process.await_log("giving up the standby", 1);

    // The shard has decided, and its answer would have left in the same turn.
    shard.send(&acquire(7));
    active.await_rows("locks 7", json!([{"holder_count": 1}]));
    shard.stream.set_nonblocking(true).unwrap();
    assert_eq!(shard.stream.peek(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    shard.stream.set_nonblocking(false).unwrap();
    etcd.process.signal(Signal::CONT);
    assert!(matches!(shard.receive(), ShardReply::Granted(_)));
    assert!(!is_a_standby_named(&etcd));
}

#[test]
fn a_standby_that_was_removed_cannot_take_over_with_its_table() {
    let etcd = Etcd::start();
    let [mut active, standby] = start(&etcd, [2, 2]);
    let mut holder = standby.shell("");
    await_in_step(&active, &standby);
    standby.process.signal(Signal::STOP);
    active.process.await_log("giving up the standby", 1);
    holder.acquire("unheard-of", "ex");
    holder.process.signal(Signal::STOP);
    active.process.end_with(Signal::KILL);

    standby.process.signal(Signal::CONT);
    standby.process.await_log("the active server is silent", 1);
    // It goes back to following once etcd has turned it down.
    standby.process.await_log("cannot follow the active server", 1);
    standby.run("status").fails(1, "no server is active");
    etcd.control("del /heirlock/active").succeeds();
    standby.process.await_log(ELECTED, 1);
    assert_fits(&standby.rows("status"), json!([{"grace": true}]));
    holder.process.signal(Signal::CONT);
    standby.await_status(json!({"grace": false, "locks": 1}));
}

#[test]
fn of_two_standbys_the_one_in_step_takes_over_and_then_the_other() {
    let etcd = Etcd::start();
    let [mut first, mut second] = start(&etcd, [2, 3]);
    await_in_step(&first, &second);
    let [third] = start(&etcd, [1]);
    let scene = Scene::set(&third, "");
    let in_step = json!({"urls": [second.url], "state": "in-step"});
    wait_until("two standbys", || {
        let standbys = first.rows("status")[0]["standbys"].take();
        standbys.as_array().is_some_and(|it| it.len() == 2 && it.contains(&in_step))
    });

    first.process.end_with(Signal::KILL);
    second.process.await_log(ELECTED, 1);
    scene.assert_passed_to(&second);
    await_in_step(&second, &third);
    second.process.end_with(Signal::KILL);
    third.process.await_log(ELECTED, 1);
    scene.assert_passed_to(&third);
    scene.play_out(&third);
}

#[test]
fn status_and_the_metrics_say_whether_a_standby_is_in_step() {
    let etcd = Etcd::start();
    let mut active = etcd.server("--replicate --metrics-listen 127.0.0.1:0");
    let url = active.process.listening_on();
    let assert_says = |count: u8, text: &str| {
        let page = scrape(&url);
        for (name, value) in [("replicate", 1), ("standbys", count), ("standby_in_step", count)] {
            assert!(page.contains(&format!("\nheirlock_{name} {value}\n")), "{name} in {page}");
        }
        let status = active.run("status").succeeds().lines.join("\n");
        assert!(status.contains(text), "{status}");
        assert_eq!(is_a_standby_named(&etcd), count == 1);
    };
    assert_says(0, "No standby is in step");
    let mut standby = etcd.server("--replicate");
    await_in_step(&active, &standby);
    assert_says(1, &format!("{}  in-step", standby.url));
    active.process.await_log("a standby is in step", 1);

    standby.process.end_with(Signal::KILL);
    active.await_status(json!({"replicate": true, "standbys": []}));
    active.shell("").acquire("disk", "ex");
    assert_says(0, "No standby is in step");
}

#[test]
fn a_standby_with_too_little_memory_says_so_before_it_takes_over() {
    const LOCKS: usize = 24_000;
    let etcd = Etcd::start();
    let [mut active] = start(&etcd, [3]);
    let mut standby =
        etcd.server("--replicate --shards 2 --max-memory 1MiB --metrics-listen 127.0.0.1:0");
    let url = standby.process.listening_on();
    let is_too_large = || {
        let page = scrape(&url);
        let [bytes, limit] =
            ["heirlock_replica_bytes ", "heirlock_replica_limit_bytes "].map(|name| {
                page.lines().find_map(|it| it.strip_prefix(name)).unwrap().parse::<usize>().unwrap()
            });
        assert_eq!(limit, 512 << 10);
        bytes > limit
    };
    await_in_step(&active, &standby);
    assert!(!is_too_large());

    let mut holder = active.shell("");
    for first in (0..LOCKS).step_by(100) {
        (first..first + 100).for_each(|lock| _ = holder.send(&format!("acquire {lock} ex")));
        (0..100).for_each(|_| _ = holder.expect(json!({"event": "granted"})));
    }
    standby.process.await_log("raise its --max-memory", 1);
    wait_until("a copy beyond the limit", is_too_large);

    await_in_step(&active, &standby);
    active.process.end_with(Signal::TERM).succeeds();
    standby.process.await_log("cannot use the table, so this takeover has a grace", 1);
    standby.await_status(json!({"grace": false, "locks": LOCKS}));
}

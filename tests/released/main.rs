//! Holds this build to what earlier releases wrote and said. A release adds a directory here when
//! it changes a format. **No file in those directories may ever change.**
//!
//! The counters in `v1/record` are far ahead of any clock, so a server that starts on it gives
//! the same epoch, session ids and tokens every time. `v2` has the same entries, marks and a past.
//! `v2/stopped` is the state directory that a server with two shards left on SIGTERM.
//! `v3/stopped` is one with the space `blue`, and `v3/keys` has a cluster key and some that it gives.
//! `v3/ranges` is one with ranges, a ban and a naming. `v3/restored` has had `record restored`, and
//! `v3/etcd` is all that two servers with the space `blue` had put without a lease.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use heirlock::internals::record::{FileStore, Mark, MarkPage, PastEpoch, Record};
use heirlock::internals::wire::{Opcode, split_frame};
use heirlock::{LockId, SessionId};
#[cfg(feature = "etcd")]
use heirlock_harness::{Etcd, etcd::etcdctl};
use heirlock_harness::{Keyring, Process, Raw, Server, assert_fits, command, heirlock};
use rustix::process::Signal;
use serde_json::{Value, json};
use zerocopy::IntoBytes;

const FLAGS: &str = "--shards 1 --recovery-period unlimited";
const V2_STATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/v2/state");
const V3: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/v3");

fn start_on_copy_of(directory: &str) -> Server {
    let mut server = Server::start(FLAGS);
    server.process.end_with(Signal::TERM).succeeds();
    let files = format!("{V3}/{directory}/.");
    Process::run(command("cp", "-R").arg(files).arg(server.state_dir.path())).succeeds();
    server.restart(FLAGS);
    server
}

fn start_on(record: &[u8]) -> Server {
    let mut server = Server::start(FLAGS);
    server.process.end_with(Signal::TERM).succeeds();
    std::fs::write(server.state_dir.path().join("record"), record).unwrap();
    server.restart(FLAGS);
    server
}

fn assert_has_all_of_v1(server: &Server) {
    let id = |count: u64| ((1 << 62) + count).to_string();
    let status = json!({"cluster": "0123456789abcdef0123456789abcdef", "grace": true});
    assert_fits(&server.rows("status")[0], status);
    let nodes = json!([
        {"node": 1, "session": id(0), "backup": 2, "write_through": false, "lease_ms": 60_000},
        {"node": 2, "session": id(1), "backup": null, "write_through": true, "lease_ms": 60_000},
    ]);
    assert_fits(&server.rows("nodes"), nodes);
    let recoveries = json!([
        {"node": 8, "session": id(2), "backup": 2, "state": "open", "knowledge_lost": false},
        {"node": 9, "session": id(3), "backup": null, "state": "closed", "knowledge_lost": true},
    ]);
    assert_fits(&server.rows("recovery list"), recoveries);
    assert_eq!(server.shell("").session, id(4));
}

fn all_of_v2() -> Record {
    let mut record = Record::from_bytes(include_bytes!("v1/record")).unwrap();
    let base = 1 << 62;
    let mark = |count, lock| Mark {
        from: SessionId::new(base + count),
        lock,
        range: heirlock::ByteRange::WHOLE,
    };
    let page = |version, marks| Arc::new(MarkPage { version, marks, provisional: 0 });
    record.sessions[1].evicted = true;
    record.recoveries[0].complete = true;
    (record.writes, record.receipt_key, record.owes_wait) = (41, 0xc0ffee, true);
    record.line = vec![PastEpoch { epoch: base, writes: 17, next_session: base + 2 }];
    record.marks = vec![
        page((base, 7), vec![mark(2, LockId::new(42)), mark(2, LockId::pair(7, 9))]),
        page((base + 1, 1), vec![]),
        page((base + 1, 2), vec![mark(3, LockId::new(42))]),
    ];
    record
}

#[cfg(feature = "etcd")]
fn etcd_with(keys: &str) -> Etcd {
    let etcd = Etcd::start();
    for (key, value) in keys.lines().map(|line| line.split_once(' ').unwrap()) {
        // It takes no empty value from its input.
        let empty = value.is_empty().then_some("");
        let mut put = Process::spawn(etcdctl(&etcd.url, "put").arg(key).args(empty));
        put.write(hex::decode(value).unwrap());
        put.finish().succeeds();
    }
    etcd
}

#[test]
fn a_version_1_file_opens_whole_and_becomes_version_2() {
    let server = start_on(include_bytes!("v1/record"));
    let written = std::fs::read(server.state_dir.path().join("record")).unwrap();
    assert!(written.starts_with(b"HEIRLREC\x02\0\0\0"));
    assert_has_all_of_v1(&server);
}

#[cfg(feature = "etcd")]
#[test]
fn version_1_keys_in_etcd_open_whole_and_become_version_2() {
    let etcd = etcd_with(include_str!("v1/etcd"));
    let server = etcd.server(FLAGS);
    assert_has_all_of_v1(&server);
    let parts = etcd.control("get --write-out fields --prefix /heirlock/record/").lines;
    assert_eq!(parts.iter().filter(|line| line.contains(r"HEIRLREC\x02\x00")).count(), 64);
}

#[test]
fn a_restored_version_1_file_is_outwaited_for_the_longest_lease_of_its_release() {
    let mut server = Server::start(FLAGS);
    server.process.end_with(Signal::TERM).succeeds();
    std::fs::write(server.state_dir.path().join("record"), include_bytes!("v1/record")).unwrap();
    Process::run(heirlock("record restored --state-dir").arg(server.state_dir.path())).succeeds();
    server.restart("--max-lease 50ms");
    let status = &server.rows("status")[0];
    assert_fits(status, json!({"sessions": 0, "open_recoveries": 0, "knowledge_lost": 5}));
    assert!(status["restore_wait_ms"].as_u64() > Some(50), "{status}");
}

#[test]
fn a_version_2_directory_opens_whole() {
    assert_eq!(FileStore::peek(Path::new(V2_STATE)).unwrap(), Some(all_of_v2()));
}

#[test]
fn a_version_1_table_is_taken_over_whole() {
    let mut server = Server::start(FLAGS);
    server.process.end_with(Signal::TERM).succeeds();
    for file in std::fs::read_dir(Path::new(V2_STATE).with_file_name("stopped")).unwrap() {
        let file = file.unwrap();
        std::fs::copy(file.path(), server.state_dir.path().join(file.file_name())).unwrap();
    }
    server.restart(FLAGS);
    let status = json!([{"grace": false, "sessions": 3, "locks": 6, "knowledge_lost": 0}]);
    assert_fits(&server.rows("status"), status);
    let recoveries =
        json!([{"node": 7, "state": "closed"}, {"node": 8, "state": "open", "blind": false}]);
    assert_fits(&server.rows("recovery list"), recoveries);
    for (lock, row) in (1..).zip([
        json!({"holders": [{"node": 1, "mode": "ex", "token": "1798517636793511599"}], "waiters": [{"node": 3, "mode": "pr"}, {"node": 2, "mode": "ex"}]}),
        json!({"holder_count": 2}),
        json!({"holders": [{"node": 1, "mode": "pr"}]}),
        json!({"holders": [], "marks": [{"node": 7}]}),
        json!({"holders": [], "marks": [{"node": 8, "claimable": true}]}),
        json!({"holders": [{"node": 2, "mode": "ex", "inherited_from": "1798517636793511603"}]}),
    ]) {
        assert_fits(&server.rows(&format!("locks {lock}"))[0], row);
    }
    let value = json!({"event": "granted", "value": format!("{:0<64}", "c0ffee")});
    server.shell("").send("acquire 3 pr value").expect(value);
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn version_2_keys_in_etcd_open_whole() {
    use heirlock::internals::record::{EtcdConfig, etcd};

    let etcd = etcd_with(include_str!("v2/etcd"));
    let config = EtcdConfig::new(&etcd.url).lease(std::time::Duration::from_secs(600));
    let won = etcd::Etcd::new(&config).unwrap().campaign(&[], None).await.unwrap().unwrap();
    assert_eq!(won.record, Some(all_of_v2()));
}

#[test]
fn a_directory_with_a_space_is_taken_over_whole() {
    let server = start_on_copy_of("stopped");
    let settings = json!({
        "recovery_period_ms": null, "recovery_scope": "shard", "full_period": true,
        "max_lease_ms": 60_000, "max_locks": 1000, "max_memory_bytes": 64 << 20,
        "max_locks_per_session": 100, "max_waiting": 500, "max_waiting_per_session": 50,
    });
    let spaces = json!([{"space": "blue", "settings": settings}, {"space": "default"}]);
    assert_fits(&server.rows("space list"), spaces);
    for (space, mode, marks) in [("blue", "ex", 1), ("default", "pr", 0)] {
        let status = json!([{"grace": false, "sessions": 1, "marks": marks, "knowledge_lost": 0}]);
        assert_fits(&server.rows(&format!("status --space {space}")), status);
        let held = json!([{"holders": [{"node": 1, "mode": mode}]}]);
        assert_fits(&server.rows(&format!("locks 1 --space {space}")), held);
    }
    assert_fits(&server.rows("locks 2 --space blue"), json!([{"marks": [{"node": 7}]}]));
}

#[test]
fn a_record_with_a_ban_a_naming_and_marks_on_ranges_opens_whole() {
    let record = FileStore::peek(&Path::new(V3).join("ranges")).unwrap().unwrap();
    let primary = record.sessions.iter().find(|it| it.node == 1).unwrap();
    assert_eq!((record.namings[&primary.session], Vec::from_iter(record.banned)), (4, vec![9]));
    let [page] = &record.marks[..] else { panic!("{:?}", record.marks) };
    let marks = Vec::from_iter(page.marks.iter().map(|it| format!("{} {}", it.lock, it.range)));
    assert_eq!((marks.join(", "), page.provisional), ("3 30..40, 4 50..60, 5 70..80".into(), 2));
}

#[test]
fn a_table_with_ranges_is_taken_over_whole() {
    let server = start_on_copy_of("ranges");
    let status = json!([{"grace": false, "sessions": 3, "banned": [9], "knowledge_lost": 0}]);
    assert_fits(&server.rows("status"), status);
    for (lock, row) in (1..).zip([
        json!({"holders": [{"node": 1, "mode": "pw", "range": "10..20", "token": "1798757533467095814"}]}),
        json!({"holders": [{"node": 3, "range": "10..20"}], "waiters": [{"node": 2, "range": "15..30"}]}),
        json!({"holders": [], "marks": [{"node": 7, "range": "30..40", "claimable": false}]}),
        json!({"holders": [], "marks": [{"node": 8, "range": "50..60", "claimable": true}]}),
        json!({"holders": [{"node": 2, "range": "70..75", "inherited_from": "1798757533467095818"}]}),
    ]) {
        assert_fits(&server.rows(&format!("locks {lock}"))[0], row);
    }
    // The waiter desires more than it requires.
    server.run("evict 3 --fenced").succeeds();
    server.await_rows("locks 2", json!([{"holders": [{"node": 2, "range": "15..100"}]}]));
}

#[test]
fn a_record_that_is_marked_as_restored_loses_its_session_and_is_outwaited() {
    let status = &start_on_copy_of("restored").rows("status")[0];
    assert_fits(status, json!({"sessions": 0}));
    assert!(status["restore_wait_ms"].is_u64(), "{status}");
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn a_space_in_etcd_opens_whole() {
    use heirlock::internals::record::{EtcdConfig, etcd::Directory};

    let etcd = etcd_with(include_str!("v3/etcd"));
    let listing = Directory::new(&EtcdConfig::new(&etcd.url)).unwrap().read_from_any().await;
    let plan = listing.unwrap().spaces[&"blue".parse().unwrap()].plan.unwrap();
    assert_eq!((&*plan.server.to_string(), plan.is_move), ("tcp://127.0.0.1:39341", false));

    let server = etcd.server(FLAGS);
    let settings = json!({"max_locks": 1000, "max_memory_bytes": 64 << 20});
    server.await_rows("space list", json!([{"server": server.url, "settings": settings}, {}]));
    heirlock_harness::wait_until("blue", || server.run("status --space blue").status.success());
    assert_fits(&server.rows("nodes --space blue"), json!([{"node": 1, "backup": 2}]));
    let marks = json!([{"marks": [{"node": 7, "range": "30..40"}]}]);
    assert_fits(&server.rows("locks 2 --space blue"), marks);
}

#[test]
fn a_backups_offer_has_the_bytes_that_it_had() {
    let offer = heirlock::mirror::Offer::new("volume", "rack", "10.0.0.1:7500").unwrap();
    assert_eq!(offer.to_bytes(), b"heirlock mirror 1\nvolume\nrack\n10.0.0.1:7500");
}

#[test]
fn the_keys_of_spaces_and_observers_are_derived_as_they_were_and_open_their_doors() {
    let (ring, mut lines) = (Keyring::new(), include_str!("v3/keys").lines());
    let server = Server::start(&ring.write("cluster", lines.next().unwrap()));
    server.run(&format!("space create blue {}", ring.flag("cluster"))).succeeds();
    for (flags, words) in [
        ("--observer", "status"),
        ("--space blue", "--space blue admit 1"),
        ("--space blue --node 1", "--space blue shell --node 1"),
        ("--space blue --temporary", "--space blue shell"),
        ("--space blue --operator", "--space blue admit 1"),
        ("--space blue --observer", "--space blue status"),
    ] {
        let flag = ring.derive("derived", flags);
        assert_eq!(ring.read("derived"), lines.next().unwrap());
        server.run(&format!("{words} {flag}")).succeeds();
    }
}

#[test]
fn a_version_1_conversation_gets_the_same_answers() {
    let (server, mut connections) = (start_on(include_bytes!("v1/record")), HashMap::new());
    let lines = include_str!("v1/transcript").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words: Vec<_> = line.split(' ').collect();
        let raw = connections.entry(words[0]).or_insert_with(|| Raw::connect(&server));
        let recorded = hex::decode(words[2..].concat()).unwrap();
        if words[1] == ">" {
            raw.send(&recorded);
            continue;
        }
        let bytes = raw.next_frame();
        let (frame, body) = split_frame(&mut &bytes[..]).unwrap();
        let (header, (recorded_header, recorded_body)) = (frame.as_bytes(), recorded.split_at(32));
        let all_but_the_length = |header: &[u8]| [&header[..4], &header[6..]].concat();
        assert_eq!(all_but_the_length(header), all_but_the_length(recorded_header), "{line}");
        match frame.opcode().unwrap() {
            // Its words are for people.
            Opcode::Rejection => {}
            Opcode::Row => {
                let [row, recorded] =
                    [body, recorded_body].map(|it| serde_json::from_slice(it).unwrap());
                assert_fits(&without_timings(row), without_timings(recorded));
            }
            Opcode::Welcome => assert!(body.starts_with(recorded_body), "{line}"),
            _ => assert_eq!(body, recorded_body, "{line}"),
        }
    }
}

/// Keeps the names of the members that differ from run to run, and drops their values.
fn without_timings(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_timings).collect(),
        Value::Object(members) => members
            .into_iter()
            .map(|(name, it)| match &*name {
                "held_ms" | "waited_ms" | "lease_left_ms" => (name, it.is_u64().into()),
                "io" => (name, it.is_string().into()),
                _ => (name, without_timings(it)),
            })
            .collect(),
        other => other,
    }
}

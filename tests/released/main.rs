//! Holds this build to what earlier releases wrote and said. A release adds a directory here when
//! it changes a format. **No file in those directories may ever change.**
//!
//! The counters in `v1/record` are far ahead of any clock, so a server that starts on it gives
//! the same epoch, session ids and tokens every time.

use std::collections::HashMap;

use heirlock::internals::wire::{Opcode, split_frame};
use heirlock_harness::{Raw, Server, assert_fits};
use rustix::process::Signal;
use serde_json::{Value, json};
use zerocopy::IntoBytes;

const FLAGS: &str = "--shards 1 --recovery-period unlimited";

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

#[test]
fn a_version_1_file_opens_whole() {
    assert_has_all_of_v1(&start_on(include_bytes!("v1/record")));
}

#[cfg(feature = "etcd")]
#[test]
fn version_1_keys_in_etcd_open_whole() {
    use heirlock_harness::{Etcd, Process, etcd::etcdctl};

    let etcd = Etcd::start();
    for (key, value) in include_str!("v1/etcd").lines().map(|line| line.split_once(' ').unwrap()) {
        let mut put = Process::spawn(etcdctl(&etcd.url, "put").arg(key));
        put.write(hex::decode(value).unwrap());
        put.finish().succeeds();
    }
    assert_has_all_of_v1(&etcd.server(FLAGS));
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

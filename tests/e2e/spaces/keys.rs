//! The keys of spaces and of observers.

use heirlock_harness::nbd::Nbd;
use heirlock_harness::{Keyring, Process, Server, assert_fits, heirlock};
use serde_json::json;

fn guarded_server() -> (Keyring, Server) {
    let ring = Keyring::new();
    let server = Server::start(&ring.flag("cluster"));
    for space in ["blue", "red"] {
        server.run(&format!("space create {space} {}", ring.flag("cluster"))).succeeds();
    }
    (ring, server)
}

#[test]
fn a_key_opens_its_own_space_and_no_other() {
    let (ring, server) = guarded_server();
    let blue = ring.derive("blue", "--space blue");
    let derived = Process::run(&mut heirlock(&format!("keygen {blue} --space blue --node 1")));
    let node = ring.write("node", &derived.succeeds().lines.concat());
    server.shell(&format!("--space blue --node 1 {node}")).acquire("disk", "ex");
    server.run(&format!("status --space blue {blue}")).succeeds();

    for (space, label) in [("red", "red/node-1"), ("default", "node-1")] {
        let flags = |key: &str| format!("--space {space} --node 1 {key}");
        server.script(&flags(&blue), "").fails(2, "has only blue/cluster");
        // Relabelled, a key gets past the command's own check, and the server must refuse it.
        let relabelled = ring.write("relabelled", &ring.read("node").replace("blue/node-1", label));
        server.script(&flags(&relabelled), "").fails(1, "the key is wrong");
    }
    let operator = ring.derive("operator", "--operator");
    server.run(&format!("status --space blue {operator}")).fails(2, "needs the blue/operator key");
    Process::run(&mut heirlock("keygen --space blue")).fails(2, "name the cluster key");

    let root = ring.flag("cluster");
    let refused = Process::run(&mut heirlock(&format!("keygen {root} --space default")));
    assert!(refused.fails(2, "opens every space").lines.is_empty());
    let new = Process::run(heirlock(&format!("keygen {root}")).env("HEIRLOCK_SPACE", "blue"));
    assert!(new.succeeds().lines.concat().starts_with("heirlock1:cluster:"));
}

#[test]
fn a_tenant_sees_only_its_own_space_and_manages_none() {
    let (ring, server) = guarded_server();
    let tenant = format!("--space blue {}", ring.derive("blue", "--space blue"));
    assert_fits(&server.rows(&format!("space list {tenant}")), json!([{"space": "blue"}]));
    assert_fits(
        &server.rows(&format!("status {tenant}")),
        json!([{"spaces": [{"space": "blue"}]}]),
    );
    for words in ["space set blue --max-locks 9", "space delete red", "drain 127.0.0.1:1"] {
        server.run(&format!("{words} {tenant}")).fails(2, "needs the operator key");
    }
    let operator = ring.derive("operator", "--operator");
    server.run(&format!("space delete red --space blue {operator}")).succeeds();
}

#[test]
fn an_observer_can_look_and_cannot_order() {
    let (ring, server) = guarded_server();
    for space in ["default", "blue"] {
        let root = format!("--space {space} {}", ring.flag("cluster"));
        let key = ring.derive("observer", &format!("--space {space} --observer"));
        let run = |words: &str| server.run(&format!("--space {space} {key} {words}"));
        let [mut failed, _live] = [1, 2].map(|it| server.shell(&format!("--node {it} {root}")));
        failed.acquire("disk", "ex");
        server.run(&format!("evict 1 --fenced {root}")).succeeds();
        server.await_rows(&format!("status {root}"), json!([{"marks": 1}]));

        for words in
            ["nodes", "locks", "marks list", "recovery list", "space list", "top --interval 100ms"]
        {
            run(words).succeeds();
        }
        for words in [
            "evict 2 --fenced",
            "evict 2 --ban",
            "admit 2",
            "marks clear disk",
            "marks clear --all",
        ] {
            let refused = run(words).fails(1, "an observer's key gives no orders");
            assert!(!refused.stderr.contains("run this again"), "{refused:?}");
        }
        run("space create green").fails(2, "needs the operator key");
        run("shell").fails(2, "has only");
        let status = json!([{"sessions": 1, "marks": 1, "banned": []}]);
        assert_fits(&run("status --json").succeeds().rows(), status);
    }
}

#[test]
fn a_cache_node_and_its_store_work_with_the_keys_of_a_space() {
    let ((ring, server), directory) = (guarded_server(), tempfile::tempdir().unwrap());
    let key = format!("--space blue {}", ring.derive("node", "--space blue --node 1 --volume"));
    let mut store = heirlock(&format!("store {key} --listen 127.0.0.1:0 --size 1MiB --file"));
    let mut store = Process::spawn(store.arg(directory.path().join("volume")));
    let flags =
        format!("--node 1 --lease 60s --nbd-listen 127.0.0.1:0 --store {}", store.listening_on());
    let mut node = Process::spawn(&mut server.command(&format!("cache-node {key} {flags}")));
    let mut disk = Nbd::connect(node.listening_on().trim_start_matches("nbd://")).unwrap();
    disk.write(0, &[7; 4096]).unwrap().unwrap();
    disk.flush().unwrap().unwrap();
    assert_eq!(std::fs::read(directory.path().join("volume")).unwrap()[..4096], [7; 4096]);
    let nodes = |space| server.rows(&format!("nodes --space {space} {}", ring.flag("cluster")));
    assert_fits(&json!(["blue", "default"].map(nodes)), json!([[{"node": 1}], []]));
}

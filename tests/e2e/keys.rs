//! Keys, on whichever transport the suite uses.

use heirlock_harness::{Keyring, Process, Server, heirlock};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn each_key_plays_its_own_part_and_no_other() {
    let ring = Keyring::new();
    let server = Server::start(&ring.flag("cluster"));
    let [one, two, temporary, operator] = ["--node 1", "--node 2", "--temporary", "--operator"]
        .map(|flags| ring.derive(&flags.replace(' ', ""), flags));
    let mut primary = server.shell(&format!("--node 1 --backup 2 {one}"));
    let mut backup = server.shell(&format!("--node 2 {two}"));
    primary.acquire("data", "ex");

    // Relabelled, a key gets past the command's own check, and the server must refuse it.
    let forged = |scope| ring.write("forged", &ring.read("--node2").replace("node-2", scope));
    server.run(&format!("evict 1 {two}")).fails(2, "needs the operator key, and has only node-2");
    server.run(&format!("evict 1 {}", forged("operator"))).fails(1, "the key is wrong");
    server.script(&format!("--node 3 {temporary}"), "").fails(2, "--node 3`");
    server.script(&format!("--node 3 {}", forged("node-3")), "").fails(1, "the key is wrong");
    server.process.await_log("did not prove its key", 1);

    primary.kill();
    server.run(&format!("evict 1 --fenced {operator}")).succeeds();
    let mut other = server.shell(&temporary);
    other.send(&format!("claim {} data ex", primary.session)).expect_refusal("data", "not-backup");
    backup.expect_failure_of(&primary);
    backup.claim(&primary, "data");
    server.await_rows(&format!("locks data {operator}"), json!([{"holders": [{"node": 2}]}]));
}

#[test]
fn a_short_session_is_not_taken_for_one_without_a_key() {
    let ring = Keyring::new();
    let key = ring.flag("cluster");
    let mut server = Server::start(&format!("{key} --shards 8"));
    for _ in 0..30 {
        server.script(&key, "acquire disk ex\n").succeeds();
    }
    let log = server.process.end_with(Signal::TERM).succeeds().stderr;
    assert!(log.contains("joined") && !log.contains("did not prove"), "{log}");
}

#[test]
fn neither_side_talks_to_a_stranger() {
    let (ours, theirs) = (Keyring::new(), Keyring::new());
    let (guarded, open) = (Server::start(&ours.flag("cluster")), Server::start(""));
    for command in ["status", "shell"] {
        guarded.run(command).fails(1, "it asks for a key; name one with --key-file");
        guarded.run(&format!("{command} {}", theirs.flag("cluster"))).fails(1, "it takes no");
        open.run(&format!("{command} {}", ours.flag("cluster"))).fails(1, "it could be anyone");
        let both =
            format!("{command} --server {},{} {}", open.url, guarded.url, ours.flag("cluster"));
        Process::run(&mut heirlock(&both)).succeeds();
    }
}

#[test]
fn keys_rotate_under_a_session_that_keeps_its_lock() {
    let ring = Keyring::new();
    let mut server = Server::start(&ring.flag("cluster"));
    let mut holder = server.shell(&format!("--node 1 {}", ring.derive("node", "--node 1")));
    let token = holder.acquire("data", "ex")["token"].clone();
    let retired = ring.derive("retired", "--operator");

    let (old, new) = (ring.read("cluster"), Keyring::new().read("cluster"));
    for (count, text) in [(1, format!("{old}{new}")), (2, new)] {
        ring.write("cluster", &text);
        server.process.signal(Signal::HUP);
        server.process.await_log("read the key file again", count);
        ring.derive("node", "--node 1");
    }
    server.run(&format!("status {retired}")).fails(1, "it takes no operator key");

    // The holder has read only the old key, and now must connect again.
    server.process.end_with(Signal::KILL);
    server.restart(&ring.flag("cluster"));
    let query = format!("locks data {}", ring.flag("cluster"));
    server.await_rows(&query, json!([{"holders": [{"token": token}], "grace": false}]));
    holder.release("data");
}

//! A server is killed and started again on the same port and directory.

use heirlock_harness::{Server, Shell, assert_fits, short_lease, token};
use rustix::process::Signal;
use serde_json::json;

fn holds_tokens_and_waiters_survive(signal: Signal, flags_after: &str) {
    let mut server = Server::start("");
    let (mut holder, mut waiter) = (server.shell("--node 1"), server.shell("--node 2"));
    let grants: Vec<_> = (0..16).map(|lock| holder.acquire(&lock.to_string(), "ex")).collect();
    waiter.send("acquire 0 ex");
    holder.expect_recall("0", "ex");

    server.process.end_with(signal);
    server.restart(flags_after);
    server.await_status(json!({"grace": false, "sessions": 2, "locks": 16, "waiters": 1}));
    for (lock, grant) in grants.iter().enumerate() {
        let held = json!([{"holders": [{"node": 1, "mode": "ex", "token": grant["token"]}]}]);
        assert_fits(&server.rows(&format!("locks {lock}")), held);
    }

    holder.release("0");
    let next = waiter.expect(json!({"event": "granted", "unrecovered": false, "suspect": false}));
    assert!(grants.iter().all(|grant| token(grant) < token(&next)));
    holder.process.finish().succeeds();
}

#[test]
fn holds_survive_a_crash() {
    holds_tokens_and_waiters_survive(Signal::KILL, "");
}

#[test]
fn holds_survive_a_crash_and_another_shard_count() {
    holds_tokens_and_waiters_survive(Signal::KILL, "--shards 5");
}

#[test]
fn holds_survive_a_clean_stop() {
    holds_tokens_and_waiters_survive(Signal::TERM, "");
}

#[test]
fn nothing_is_granted_until_every_recorded_session_is_back() {
    let mut server = Server::start("");
    let mut absent = server.shell("");
    absent.acquire("disk", "ex");
    absent.kill();
    server.process.end_with(Signal::KILL);
    server.restart("");

    let mut newcomer = server.shell("");
    newcomer.send("acquire other ex");
    server.await_status(json!({"grace": true, "waiters": 1}));
    server.run(&format!("evict {} --fenced", absent.node)).succeeds();
    newcomer.skip_to(json!({"event": "granted", "lock": "other"}));
}

#[test]
fn the_backup_goes_first_when_server_and_primary_die_together() {
    let mut server = Server::start("");
    let (mut backup, mut rival) = (server.shell("--node 2"), server.shell("--node 3"));
    let mut primary = server.shell_with_lease(short_lease(), "--node 1 --backup 2");
    primary.acquire("disk", "ex");
    server.process.end_with(Signal::KILL);
    primary.kill();
    rival.send("acquire disk ex");

    server.restart("--recovery-period unlimited");
    backup.expect_failure_of(&primary);
    let inherited = backup.claim(&primary, "disk");
    assert_fits(&inherited, json!({"unverified": true}));
    backup.release("disk settled");
    server.await_waiters("disk", &[3]);
    backup.done(&primary);
    let last = rival.expect(json!({"event": "granted", "unrecovered": false, "suspect": false}));
    assert!(token(&last) > token(&inherited));
}

/// A server that cannot know which locks this shell held, since they died together.
pub fn with_knowledge_lost() -> (Server, Shell) {
    let mut server = Server::start("");
    let mut primary = server.shell("--node 1 --backup 2");
    primary.acquire("disk", "ex");
    server.process.end_with(Signal::KILL);
    primary.kill();
    server.restart("");
    server.run("evict 1 --fenced").succeeds();
    server.run(&format!("recovery close {}", primary.session)).succeeds();
    (server, primary)
}

#[test]
fn lost_knowledge_is_reported_until_acknowledged() {
    let (server, primary) = with_knowledge_lost();
    server.await_status(json!({"knowledge_lost": 1}));
    let mut shell = server.shell("");
    shell.expect(json!({"event": "knowledge-lost", "node": 1, "session": primary.session}));
    assert_fits(&shell.acquire("a", "ex"), json!({"suspect": true}));

    server.run(&format!("recovery acknowledge {}", primary.session)).succeeds();
    server.await_status(json!({"knowledge_lost": 0}));
    assert_fits(&shell.acquire("b", "ex"), json!({"suspect": false}));
}

#[test]
fn an_eviction_survives_a_crash() {
    let mut server = Server::start("");
    let _evicted = server.shell("--node 1");
    server.run("evict 1").succeeds();
    server.process.end_with(Signal::KILL);
    server.restart("");
    server.await_status(json!({"grace": false}));
    assert_fits(&server.rows("nodes"), json!([{"node": 1, "state": "evicted"}]));
}

#[test]
fn a_session_that_is_not_in_the_record_is_lost() {
    let mut server = Server::start("");
    let mut shell = server.shell("");
    server.process.end_with(Signal::KILL);
    std::fs::remove_file(server.state_dir.path().join("record")).unwrap();
    server.restart("");
    shell.expect(json!({"event": "lost"}));
    shell.process.wait().fails(1, "connect again");
}

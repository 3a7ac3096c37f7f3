//! `heirlock run` on several locks, and on ranges (X8).

use std::process::Command;

use heirlock::LockId;
use heirlock_harness::{LONG_LEASE, Process, Server};
use rustix::process::Signal;
use serde_json::json;

use super::assert_nothing_is_left;
use crate::ranges::take;
use crate::server_and_shells;

fn run(server: &Server, words: &str, script: &str) -> Command {
    let mut command =
        server.command(&format!("run {words} --lease {}ms --", LONG_LEASE.as_millis()));
    command.args(["sh", "-c", script]);
    command
}

#[test]
fn the_tokens_come_in_the_order_named_and_a_repeated_lock_is_taken_once() {
    let server = Server::start("");
    for words in ["2 1 0x2", "--lock 2 --lock 1 --lock 0x2"] {
        let script = "echo $HEIRLOCK_TOKEN; echo $HEIRLOCK_TOKENS; cat";
        let mut run = Process::spawn(&mut run(&server, words, script));
        let (first, all) = (run.next_line().unwrap(), run.next_line().unwrap());
        let [one, two] = [1, 2].map(|lock| {
            let rows = server.rows(&format!("locks {lock}"));
            rows[0]["holders"][0]["token"].as_str().unwrap().to_owned()
        });
        assert_eq!((all, first), (format!("{two} {one} {two}"), two));
        run.finish().succeeds();
    }
    assert_nothing_is_left(&server);
}

#[test]
fn it_takes_256_locks_and_no_more() {
    let server = Server::start("");
    let locks = |count| Vec::from_iter((0..count).map(|it| format!("disk/{it}"))).join(" ");
    let count = "set -- $HEIRLOCK_TOKENS; echo $#";
    assert_eq!(Process::run(&mut run(&server, &locks(256), count)).succeeds().lines, ["256"]);
    Process::run(&mut run(&server, &locks(257), count)).fails(2, "256 at most");
}

#[test]
fn it_waits_with_only_the_locks_before_the_busy_one_and_dies_there_without_a_mark() {
    let (server, [mut holder]) = server_and_shells();
    let mut names = ["a", "b", "c"];
    names.sort_by_key(|name| LockId::named(name));
    let [before, busy, after] = names;
    holder.acquire(busy, "ex");
    let mut waiting = Process::spawn(&mut run(&server, "c b a", "true"));
    let nodes = json!([{"write_through": false}, {"write_through": true}]);
    server.await_rows("nodes", nodes);
    server.await_rows(&format!("locks {after}"), json!([]));
    let node = server.rows(&format!("locks {before}"))[0]["holders"][0]["node"].clone();

    waiting.end_with(Signal::KILL);
    server.run(&format!("evict {node} --fenced")).succeeds();
    holder.process.finish().succeeds();
    assert_nothing_is_left(&server);
}

#[test]
fn runs_that_name_their_locks_in_opposite_orders_all_get_their_turn() {
    let (server, [mut holder]) = server_and_shells();
    let directory = tempfile::TempDir::new().unwrap();
    let alone = format!("mkdir {0}/turn && rmdir {0}/turn", directory.path().display());
    let orders = ["a b c d", "d c b a", "b d a", "c a d"];
    let start = |locks| Process::spawn(&mut run(&server, locks, &alone));
    ["b", "c"].iter().for_each(|lock| _ = holder.acquire(lock, "ex"));
    let queued = orders.map(start);
    server.await_status(json!({"waiters": 4}));
    let racing = orders.map(start);
    holder.process.finish().succeeds();
    queued.into_iter().chain(racing).for_each(|mut run| _ = run.finish().succeeds());
    assert_nothing_is_left(&server);
}

#[test]
fn the_message_names_the_busy_lock_and_the_holder_of_those_bytes() {
    let server = Server::start("");
    let mut holders = ["--node 1", "--node 2"].map(|it| server.shell(it));
    take(&mut holders[0], "ex", "0..10");
    take(&mut holders[1], "ex", "20..30");
    Process::run(&mut run(&server, "other file --range 10..20 --nowait", "true")).succeeds();
    for (flag, cause) in [
        ("--nowait", "lock \"file\" is busy (would-block)"),
        ("--timeout 200ms", "timeout at lock \"file\""),
    ] {
        let mut command = run(&server, &format!("other file --range 25.. {flag}"), "echo ran");
        let message = format!("{cause}; it is held in ex on 20..30 by node 2");
        assert!(Process::run(&mut command).fails(75, &message).lines.is_empty());
    }
    server.await_rows("locks other", json!([]));
    server.run("run file --range 5..5 -- true").fails(2, "not a range");
}

#[test]
fn each_mark_is_warned_of_and_only_the_bytes_held_are_settled() {
    let (server, [mut writer]) = server_and_shells();
    take(&mut writer, "ex", "10..30");
    writer.acquire("disk", "ex");
    server.fence(&mut writer);
    let flag = |words| Process::run(&mut run(&server, words, "echo $HEIRLOCK_UNRECOVERED"));
    assert_eq!(flag("clean file --range 0..10").succeeds().lines, ["0"]);
    let outcome = flag("clean file disk --range 0..20 --settle")
        .fails(0, "lock \"file\" is unrecovered in bytes 10..20")
        .fails(0, "lock \"disk\" is unrecovered in bytes 0..20");
    assert_eq!(outcome.lines, ["1"]);
    server.await_rows("locks file", json!([{"marks": [{"range": "20..30"}]}]));
    server.await_rows("locks disk", json!([{"marks": [{"range": "20.."}]}]));
}

//! `heirlock run`: getting the lock, and what passes between `run` and its command.

mod lifetime;
mod several;
mod terminal;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use heirlock_harness::{LONG_LEASE, Outcome, Process, Server, heirlock, token, under};
use rustix::process::Signal;
use serde_json::json;

use crate::server_and_shells;

const FLAGS: &str = "echo $HEIRLOCK_UNRECOVERED $HEIRLOCK_SUSPECT";

/// `run` on the lock `disk`, up to the `--`.
fn run_with_lease(server: &Server, lease: Duration, flags: &str) -> Command {
    server.command(&format!("run disk --lease {}ms {flags} --", lease.as_millis()))
}

fn script(server: &Server, flags: &str, text: &str) -> Command {
    let mut command = run_with_lease(server, LONG_LEASE, flags);
    command.args(["sh", "-c", text]);
    command
}

#[track_caller]
fn run_script(server: &Server, flags: &str, text: &str) -> Outcome {
    Process::run(&mut script(server, flags, text))
}

/// Has bash run `prelude`, and then become `command`.
fn after(prelude: &str, command: &Command) -> Command {
    under(&["bash", "-c", &format!("{prelude}\nexec \"$@\""), "bash"], command)
}

#[track_caller]
fn assert_nothing_is_left(server: &Server) {
    server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0}));
}

#[test]
fn the_command_holds_the_lock_and_has_the_pipes() {
    let server = Server::start("");
    let text = "echo $HEIRLOCK_TOKEN; echo $HEIRLOCK_UNRECOVERED; cat; echo aside >&2";
    let mut run = Process::spawn(&mut script(&server, "", text));
    let its_token = run.next_line().unwrap();
    server.await_rows("locks disk", json!([{"holders": [{"mode": "ex", "token": its_token}]}]));
    let mut rival = server.shell("--node 1");
    rival.send("acquire disk pr");
    server.await_waiters("disk", &[1]);

    run.write("piped\n");
    let outcome = run.finish().succeeds();
    assert_eq!(outcome.lines, ["0", "piped"]);
    assert_eq!(outcome.stderr, "aside\n");
    let grant = rival.expect(json!({"event": "granted", "unrecovered": false}));
    assert!(token(&grant) > its_token.parse().unwrap());
}

#[test]
fn the_status_is_what_a_shell_would_give() {
    let server = Server::start("");
    run_script(&server, "", "exit 42").fails(42, "");
    run_script(&server, "", "kill -KILL $$").fails(137, "");
    run_script(&server, "", "kill -PIPE $$").fails(141, "");
    let program = |name| Process::run(run_with_lease(&server, LONG_LEASE, "").arg(name));
    program("no-such\x1b[2J").fails(127, r#"cannot run "no-such\u{1b}[2J""#);
    program("/dev/null").fails(126, "executable");
    Process::run(&mut after("trap '' CHLD", &script(&server, "", "exit 7"))).fails(7, "");
    assert_nothing_is_left(&server);
}

/// nix has no name for such a signal, and its `waitpid` would lose the status.
#[test]
fn a_real_time_signal_gives_128_plus_its_number() {
    let server = Server::start("");
    run_script(&server, "", "kill -40 $$").fails(168, "");
    assert_nothing_is_left(&server);
}

#[test]
fn arguments_pass_byte_for_byte() {
    let server = Server::start("");
    let mut command = script(&server, "", r#"printf '%s,' "$@" | od -An -tx1"#);
    command.args([&b"sh"[..], b"\xff\xfe", b"", b"--", b"-h"].map(OsStr::from_bytes));
    assert_eq!(Process::run(&mut command).succeeds().lines, [" ff fe 2c 2c 2d 2d 2c 2d 68 2c"]);
}

#[test]
fn the_command_inherits_no_descriptor_or_signal_mask_of_runs() {
    let server = Server::start("");
    for words in [["ls", "-1", "/proc/self/fd"], ["grep", "SigBlk", "/proc/self/status"]] {
        let alone = Process::run(Command::new(words[0]).args(&words[1..])).succeeds();
        let locked = Process::run(run_with_lease(&server, LONG_LEASE, "").args(words)).succeeds();
        assert_eq!(locked.lines, alone.lines);
    }
}

#[test]
fn a_lock_that_is_not_got_gives_75_and_runs_nothing() {
    let (mut server, [mut holder]) = server_and_shells();
    holder.acquire("disk", "pr");
    for flags in ["--nowait", "--timeout 0s", "--timeout 200ms"] {
        let outcome = run_script(&server, flags, "echo ran").fails(75, "did not get lock \"disk\"");
        assert!(outcome.lines.is_empty());
    }
    run_script(&server, "--nowait --mode pr", "true").succeeds();

    server.process.end_with(Signal::KILL);
    run_script(&server, "--timeout 200ms", "true").fails(75, "heirlock serve");
}

#[test]
fn bad_usage_gives_2() {
    let server = Server::start("");
    server.run("run disk").fails(2, "<COMMAND>");
    server.run("run disk --mode xx -- true").fails(2, "not a mode");
    server.run("run disk --lease 1ms -- true").fails(2, "out of range");
    server.run("run disk --mode pr --settle -- true").fails(2, "--mode pw or ex");
    Process::run(&mut heirlock("run disk --nowait --timeout 1s -- true")).fails(2, "--nowait");
}

#[test]
fn signals_reach_the_command() {
    let server = Server::start("");
    let text = "for name in HUP USR1 USR2 WINCH; do trap \"echo $name\" $name; done
                sleep 600 & echo ready; while :; do wait; done";
    let mut run = Process::spawn(&mut script(&server, "", text));
    assert_eq!(run.next_line().unwrap(), "ready");
    let signals = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::WINCH];
    for (signal, name) in signals.into_iter().zip(["HUP", "USR1", "USR2", "WINCH"]) {
        run.signal(signal);
        assert_eq!(run.next_line().unwrap(), name);
    }
    run.end_with(Signal::TERM).fails(143, "");
    assert_nothing_is_left(&server);
}

#[test]
fn a_signal_ends_the_wait_unless_it_is_ignored() {
    let (server, [mut holder]) = server_and_shells();
    holder.acquire("disk", "ex");
    let mut nohup = Process::spawn(&mut after("trap '' HUP", &script(&server, "", "kill -HUP $$")));
    let mut plain = Process::spawn(&mut script(&server, "", "true"));
    server.await_status(json!({"waiters": 2}));

    nohup.signal(Signal::HUP);
    assert_eq!(plain.end_with(Signal::TERM).status.signal(), Some(Signal::TERM.as_raw()));
    server.await_status(json!({"sessions": 2, "waiters": 1}));
    holder.process.finish().succeeds();
    nohup.finish().succeeds();
    assert_nothing_is_left(&server);
}

#[test]
fn an_unrecovered_lock_is_warned_of_until_a_command_settles_it() {
    let (server, [mut writer]) = server_and_shells();
    writer.acquire("disk", "ex");
    server.fence(&mut writer);
    for (flags, status) in [("", 0), ("--settle", 3), ("--settle", 0)] {
        let outcome =
            run_script(&server, flags, &format!("echo $HEIRLOCK_UNRECOVERED; exit {status}"));
        assert_eq!(outcome.fails(status, "is unrecovered").lines, ["1"]);
    }
    let outcome = run_script(&server, "", "echo $HEIRLOCK_UNRECOVERED").succeeds();
    assert_eq!((outcome.lines, outcome.stderr), (vec!["0".into()], String::new()));
}

#[test]
fn a_killed_run_leaves_its_lock_unrecovered_across_a_restart() {
    let mut server = Server::start("");
    let mut killed = Process::spawn(&mut script(&server, "", "echo started; cat"));
    killed.next_line().unwrap();
    killed.end_with(Signal::KILL);
    if let Some(node) = server.rows("nodes").get(0).map(|row| row["node"].clone()) {
        server.run(&format!("evict {node} --fenced"));
    }
    server.await_rows("recovery list", json!([{"recorded": true}]));
    server.process.end_with(Signal::KILL);
    server.restart("");
    assert_eq!(run_script(&server, "", FLAGS).fails(0, "is unrecovered").lines, ["1 0"]);
}

#[test]
fn a_suspect_lock_is_warned_of() {
    let (server, _) = crate::restart::with_knowledge_lost();
    let outcome = run_script(&server, "", FLAGS).fails(0, "is suspect");
    assert_eq!(outcome.lines, ["1 1"]);
    server.run("recovery acknowledge --all").succeeds();
    assert_eq!(run_script(&server, "", FLAGS).succeeds().lines, ["0 0"]);
}

/// The grant does not say `suspect`. For the first `run` it is set off by the loss itself.
#[test]
fn lost_knowledge_of_a_writer_with_no_backup_is_warned_of() {
    let (mut server, [mut writer]) = server_and_shells();
    writer.acquire("disk", "ex");
    writer.kill();
    server.process.end_with(Signal::KILL);
    server.restart("");
    let mut waiting = Process::spawn(&mut script(&server, "", FLAGS));
    server.await_status(json!({"waiters": 1}));
    server.run(&format!("evict {} --fenced", writer.node)).succeeds();
    assert_eq!(waiting.finish().fails(0, "is suspect").lines, ["0 1"]);
    assert_eq!(run_script(&server, "", FLAGS).fails(0, "is suspect").lines, ["0 1"]);
}

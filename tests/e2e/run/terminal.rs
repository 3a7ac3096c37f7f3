//! `heirlock run` as a job of an interactive shell, on a pseudo-terminal.

use std::env;
use std::process::Command;
use std::time::Duration;

use heirlock_harness::{LONG_LEASE, Server, Terminal, short_lease};
use serde_json::json;

use super::assert_nothing_is_left;

const PROMPT: &str = "prompt>";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";
/// Answers each line with a word that the terminal's echo does not contain.
const PARROT: &str = "sed -u s/^/heard-/";

/// In it, `locked` is `run` up to the `--`.
fn bash(lease: Duration) -> (Server, Terminal) {
    let (server, mut command) = (Server::start(""), Command::new("env"));
    command.args(["-i", "HISTFILE=", &format!("PS1={PROMPT}")]);
    command.arg(format!("PATH={}", env::var("PATH").unwrap()));
    command.arg(format!("HEIRLOCK_SERVER={}", server.url));
    command.arg(format!("BINARY={}", server.client.path().display()));
    let mut terminal = Terminal::open(command.args(["bash", "--norc", "--noediting", "-i"]));
    let lease = lease.as_millis();
    terminal.expect(PROMPT);
    terminal.press(&format!("alias locked='\"$BINARY\" run disk --lease {lease}ms --'\n"));
    terminal.expect(PROMPT);
    (server, terminal)
}

#[track_caller]
fn expect_status(terminal: &mut Terminal, status: u8) {
    terminal.expect(PROMPT);
    terminal.press("echo status=$?.\n").expect(&format!("status={status}."));
    terminal.expect(PROMPT);
}

#[track_caller]
fn talk_to_parrot(terminal: &mut Terminal) {
    terminal.press("hello\n").expect("heard-hello");
}

#[test]
fn the_command_reads_the_terminal_and_can_be_suspended() {
    let (server, mut terminal) = bash(LONG_LEASE);
    talk_to_parrot(terminal.press(&format!("locked {PARROT} | cat\n")));
    terminal.press(CTRL_Z).expect("Stopped");
    terminal.expect(PROMPT);
    talk_to_parrot(terminal.press("fg\n"));
    expect_status(terminal.press(CTRL_D), 0);
    assert_nothing_is_left(&server);
}

#[test]
fn a_background_job_stops_when_it_reads() {
    let (_server, mut terminal) = bash(LONG_LEASE);
    terminal.press(&format!("set -b; locked {PARROT} &\n")).expect("Stopped");
    talk_to_parrot(terminal.press("fg\n"));
    expect_status(terminal.press(CTRL_D), 0);
}

#[test]
fn ctrl_c_ends_the_command_and_the_script_around_it() {
    let (server, mut terminal) = bash(LONG_LEASE);
    let script = format!("\"$BINARY\" run disk --lease 60s -- {PARROT}; exit 1");
    talk_to_parrot(terminal.press(&format!("bash -c '{script}'\n")));
    expect_status(terminal.press(CTRL_C), 130);
    assert_nothing_is_left(&server);
}

#[test]
fn ctrl_c_arrives_once() {
    let (_server, mut terminal) = bash(LONG_LEASE);
    // With `run` stopped, a second SIGINT could not merge with the first. It would come before
    // the SIGWINCH, which takes the same way. The outer shell hides the stop from job control.
    let script = r#"n=0; run=$(cut -d" " -f4 /proc/$PPID/stat); sleep 600 & :
        trap "n=\$((n+1)); kill -CONT $run; kill -WINCH $run" INT; trap "exit \$n" WINCH
        kill -STOP $run; echo armed-$n; while :; do wait; done"#;
    let script = script.replace('\n', ";");
    terminal.press(&format!("(trap : INT; locked sh -c '{script}'; exit $(($? + 10)))\n"));
    terminal.expect("armed-0");
    expect_status(terminal.press(CTRL_C), 11);
}

#[test]
fn a_job_that_stays_suspended_loses_its_command() {
    let (server, mut terminal) = bash(short_lease());
    talk_to_parrot(terminal.press(&format!("locked {PARROT}\n")));
    terminal.press(CTRL_Z).expect("resume within");
    terminal.expect(PROMPT);
    server.await_status(json!({"sessions": 0, "marks": 1}));
    terminal.press("fg\n").expect("killed the command");
    expect_status(&mut terminal, 137);
}

#[test]
fn a_suspended_waiter_leaves_the_queue_and_comes_back() {
    let (server, mut terminal) = bash(LONG_LEASE);
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    terminal.press(&format!("locked {PARROT}\n"));
    server.await_status(json!({"waiters": 1}));
    terminal.press(CTRL_Z).expect(PROMPT);
    holder.process.finish().succeeds();
    assert_nothing_is_left(&server);
    talk_to_parrot(terminal.press("fg\n"));
    expect_status(terminal.press(CTRL_D), 0);
}

#[test]
fn a_hangup_ends_the_command_and_releases_the_lock() {
    let (server, mut terminal) = bash(LONG_LEASE);
    talk_to_parrot(terminal.press(&format!("locked {PARROT}\n")));
    drop(terminal);
    assert_nothing_is_left(&server);
}

//! `heirlock run` as a job of an interactive shell, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, thread};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::json;

use super::assert_nothing_is_left;
use crate::harness::Server;
use crate::harness::environment::{LONG_LEASE, patience, short_lease};

const PROMPT: &str = "prompt>";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";
/// Answers each line with a word that the terminal's echo does not contain.
const PARROT: &str = "sed -u s/^/heard-/";

struct Terminal {
    bash: Child,
    keyboard: File,
    output: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    /// In it, `locked` is `run` up to the `--`.
    fn open(server: &Server, lease: Duration) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let bash = Command::new("setsid")
            .args(["--ctty", "bash", "--norc", "--noediting", "-i"])
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "PATH"))
            .envs([("PS1", PROMPT), ("HISTFILE", ""), ("HEIRLOCK_SERVER", &server.url)])
            .env("BINARY", env!("CARGO_BIN_EXE_heirlock"))
            .stdin(device())
            .stdout(device())
            .stderr(device())
            .spawn()
            .unwrap();
        let (mut screen, (sender, output)) = (keyboard.try_clone().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut bytes = [0; 1024];
            while let Ok(length @ 1..) = screen.read(&mut bytes) {
                let _ = sender.send(bytes[..length].to_vec());
            }
        });
        let mut terminal = Self { bash, keyboard, output, unread: String::new() };
        let lease = lease.as_millis();
        terminal.expect(PROMPT);
        terminal.press(&format!("alias locked='\"$BINARY\" run disk --lease {lease}ms --'\n"));
        terminal.expect(PROMPT);
        terminal
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Reads up to the end of this text.
    #[track_caller]
    fn expect(&mut self, text: &str) {
        loop {
            if let Some((_, after)) = self.unread.split_once(text) {
                self.unread = after.into();
                return;
            }
            match self.output.recv_timeout(patience()) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(_) => panic!("expected {text:?}, but the terminal shows {:?}", self.unread),
            }
        }
    }

    #[track_caller]
    fn expect_status(&mut self, status: u8) {
        self.expect(PROMPT);
        self.press("echo status=$?.\n").expect(&format!("status={status}."));
        self.expect(PROMPT);
    }

    #[track_caller]
    fn talk_to_parrot(&mut self) {
        self.press("hello\n").expect("heard-hello");
    }
}

impl Drop for Terminal {
    /// The end of the session's leader hangs up on its jobs.
    fn drop(&mut self) {
        let _ = self.bash.kill();
        let _ = self.bash.wait();
    }
}

#[test]
fn the_command_reads_the_terminal_and_can_be_suspended() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    terminal.press(&format!("locked {PARROT} | cat\n")).talk_to_parrot();
    terminal.press(CTRL_Z).expect("Stopped");
    terminal.expect(PROMPT);
    terminal.press("fg\n").talk_to_parrot();
    terminal.press(CTRL_D).expect_status(0);
    assert_nothing_is_left(&server);
}

#[test]
fn a_background_job_stops_when_it_reads() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    terminal.press(&format!("set -b; locked {PARROT} &\n")).expect("Stopped");
    terminal.press("fg\n").talk_to_parrot();
    terminal.press(CTRL_D).expect_status(0);
}

#[test]
fn ctrl_c_ends_the_command_and_the_script_around_it() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    let script = format!("\"$BINARY\" run disk --lease 60s -- {PARROT}; exit 1");
    terminal.press(&format!("bash -c '{script}'\n")).talk_to_parrot();
    terminal.press(CTRL_C).expect_status(130);
    assert_nothing_is_left(&server);
}

#[test]
fn ctrl_c_arrives_once() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    // With `run` stopped, a second SIGINT could not merge with the first. It would come before
    // the SIGWINCH, which takes the same way. The outer shell hides the stop from job control.
    let script = r#"n=0; run=$(cut -d" " -f4 /proc/$PPID/stat); sleep 600 & :
        trap "n=\$((n+1)); kill -CONT $run; kill -WINCH $run" INT; trap "exit \$n" WINCH
        kill -STOP $run; echo armed-$n; while :; do wait; done"#;
    let script = script.replace('\n', ";");
    terminal.press(&format!("(trap : INT; locked sh -c '{script}'; exit $(($? + 10)))\n"));
    terminal.expect("armed-0");
    terminal.press(CTRL_C).expect_status(11);
}

#[test]
fn a_job_that_stays_suspended_loses_its_command() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, short_lease());
    terminal.press(&format!("locked {PARROT}\n")).talk_to_parrot();
    terminal.press(CTRL_Z).expect("resume within");
    terminal.expect(PROMPT);
    server.await_status(json!({"sessions": 0, "marks": 1}));
    terminal.press("fg\n").expect("killed the command");
    terminal.expect_status(137);
}

#[test]
fn a_suspended_waiter_leaves_the_queue_and_comes_back() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    terminal.press(&format!("locked {PARROT}\n"));
    server.await_status(json!({"waiters": 1}));
    terminal.press(CTRL_Z).expect(PROMPT);
    holder.process.finish().succeeds();
    assert_nothing_is_left(&server);
    terminal.press("fg\n").talk_to_parrot();
    terminal.press(CTRL_D).expect_status(0);
}

#[test]
fn a_hangup_ends_the_command_and_releases_the_lock() {
    let server = Server::start("");
    let mut terminal = Terminal::open(&server, LONG_LEASE);
    terminal.press(&format!("locked {PARROT}\n")).talk_to_parrot();
    drop(terminal);
    assert_nothing_is_left(&server);
}

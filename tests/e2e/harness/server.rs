//! A running `heirlock serve`, and commands aimed at it.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::environment::{LONG_LEASE, Listeners};
use super::{Outcome, Process, Shell, eventually, fits, heirlock};

pub struct Server {
    pub process: Process,
    pub listeners: Listeners,
    pub url: String,
    pub state_dir: TempDir,
}

impl Server {
    /// With two shards, unless `flags` say otherwise.
    pub fn start(flags: &str) -> Self {
        Self::start_on(Listeners::fresh(), flags)
    }

    pub fn start_on(listeners: Listeners, flags: &str) -> Self {
        let state_dir = TempDir::new().unwrap();
        let (process, listeners) = launch(listeners, state_dir.path(), flags);
        Self { process, listeners, url: listeners.url(), state_dir }
    }

    /// Starts again on the same port and directory. The process must have ended.
    pub fn restart(&mut self, flags: &str) {
        (self.process, _) = launch(self.listeners, self.state_dir.path(), flags);
    }

    /// Runs a server that is expected not to start.
    #[track_caller]
    pub fn attempt(listeners: Listeners, state_dir: &Path, flags: &str) -> Outcome {
        Process::run(&mut serve(listeners, state_dir, flags))
    }

    pub fn command(&self, words: &str) -> Command {
        heirlock(&format!("--server {} {words}", self.url))
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> Outcome {
        Process::run(&mut self.command(words))
    }

    /// The rows that a command prints under `--json`, as an array.
    #[track_caller]
    pub fn rows(&self, words: &str) -> Value {
        self.run(&format!("{words} --json")).succeeds().rows()
    }

    /// Repeats a command until its rows fit `pattern`.
    #[track_caller]
    pub fn await_rows(&self, words: &str, pattern: Value) {
        eventually(|| match self.rows(words) {
            rows if fits(&rows, &pattern) => Ok(()),
            rows => Err(format!("`{words}` gives {rows}, not {pattern}")),
        });
    }

    #[track_caller]
    pub fn await_status(&self, pattern: Value) {
        self.await_rows("status", json!([pattern]));
    }

    /// Waits until exactly these nodes wait for a lock.
    #[track_caller]
    pub fn await_waiters(&self, lock: &str, nodes: &[u32]) {
        let waiters: Value = nodes.iter().map(|node| json!({"node": node})).collect();
        self.await_rows(&format!("locks {lock}"), json!([{"waiters": waiters}]));
    }

    /// A shell whose lease will not run out during a test.
    #[track_caller]
    pub fn shell(&self, flags: &str) -> Shell {
        self.shell_with_lease(LONG_LEASE, flags)
    }

    #[track_caller]
    pub fn shell_with_lease(&self, lease: Duration, flags: &str) -> Shell {
        let words = format!("shell --json --lease {}ms {flags}", lease.as_millis());
        Shell::start(&mut self.command(&words))
    }

    /// Pipes a whole script through a shell.
    #[track_caller]
    pub fn script(&self, flags: &str, script: impl AsRef<[u8]>) -> Outcome {
        let words = format!("shell --lease {}ms {flags}", LONG_LEASE.as_millis());
        let mut shell = Process::spawn(&mut self.command(&words));
        shell.write(script);
        shell.finish()
    }

    /// Kills a shell and fails its session, without the wait for its lease.
    #[track_caller]
    pub fn fence(&self, shell: &mut Shell) {
        shell.kill();
        self.run(&format!("evict {} --fenced", shell.node)).succeeds();
    }
}

fn serve(listeners: Listeners, state_dir: &Path, flags: &str) -> Command {
    let mut command = heirlock(&format!("serve {flags}"));
    command.args(listeners.flags()).arg("--state-dir").arg(state_dir);
    command.env("HEIRLOCK_SHARDS", "2");
    command
}

fn launch(listeners: Listeners, state_dir: &Path, flags: &str) -> (Process, Listeners) {
    let mut process = Process::spawn(&mut serve(listeners, state_dir, flags));
    let listeners = listeners.announced(|| process.next_line().expect("it has exited"));
    (process, listeners)
}

//! A running `heirlock serve`, and commands aimed at it.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Binary, LONG_LEASE, Listeners, Outcome, Process, Shell, eventually, fits};

pub struct Server {
    pub process: Process,
    pub listeners: Listeners,
    pub url: String,
    pub state_dir: TempDir,
    socket_dir: TempDir,
    /// What the next restart runs.
    pub binary: Binary,
    /// What shells and other commands run. At first it is the server's own.
    pub client: Binary,
}

impl Server {
    /// With two shards, unless `flags` say otherwise.
    pub fn start(flags: &str) -> Self {
        Self::start_with(&Binary::built(), Listeners::fresh(), flags)
    }

    pub fn start_with(binary: &Binary, listeners: Listeners, flags: &str) -> Self {
        let [state_dir, socket_dir] = [(); 2].map(|()| TempDir::new().unwrap());
        let mut command = serve(binary, listeners, state_dir.path(), flags);
        let mut process = Process::spawn(command.args(socket_flags(listeners, &socket_dir)));
        let listeners = listeners.announced(&mut process);
        let url = if listeners.unix { process.listening_on() } else { listeners.url() };
        let (binary, client) = (binary.clone(), binary.clone());
        Self { process, listeners, url, state_dir, socket_dir, binary, client }
    }

    /// Starts again on the same port and directory. The process must have ended.
    pub fn restart(&mut self, flags: &str) {
        let mut command = serve(&self.binary, self.listeners, self.state_dir.path(), flags);
        self.process = Process::spawn(command.args(socket_flags(self.listeners, &self.socket_dir)));
        self.listeners.announced(&mut self.process);
        if self.listeners.unix {
            self.process.listening_on();
        }
    }

    /// Runs a server that is expected not to start.
    #[track_caller]
    pub fn attempt(listeners: Listeners, state_dir: &Path, flags: &str) -> Outcome {
        Process::run(&mut serve(&Binary::built(), listeners, state_dir, flags))
    }

    pub fn command(&self, words: &str) -> Command {
        self.client.command(&format!("--server {} {words}", self.url))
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

    /// Waits until `status` gives these roles, for this server and any that it points at.
    #[track_caller]
    pub fn await_roles(&self, roles: &[&str]) -> Value {
        let wanted: Value = roles.iter().map(|role| json!({"role": role})).collect();
        eventually(|| {
            let outcome = self.run("status --json");
            let status = outcome.rows()[0].clone();
            fits(&status["servers"], &wanted).then_some(status).ok_or(format!("{outcome:?}"))
        })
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

fn socket_flags(listeners: Listeners, directory: &TempDir) -> Option<String> {
    listeners.unix.then(|| format!("--unix-listen={}/socket", directory.path().display()))
}

fn serve(binary: &Binary, listeners: Listeners, state_dir: &Path, flags: &str) -> Command {
    let mut command = binary.command(&format!("serve {flags}"));
    command.args(listeners.flags()).arg("--state-dir").arg(state_dir);
    command.env("HEIRLOCK_SHARDS", "2");
    command
}

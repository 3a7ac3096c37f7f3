//! A process that a fault ends, and that starts again.

use std::env;
use std::process::Command;

use heirlock_harness::Process;
use rustix::process::Signal;

/// The one setting that is the developer's to choose.
pub const LOG_LEVEL_VARIABLE: &str = "HEIRLOCK_LOG_LEVEL";

pub struct Daemon {
    /// What the next restart runs.
    pub command: Command,
    pub process: Process,
    name: String,
    listeners: usize,
}

impl Daemon {
    /// Returns once it has announced this many listeners. All its lives share `NAME.log`.
    pub fn start(name: &str, mut command: Command, listeners: usize) -> Self {
        command.envs(env::vars_os().filter(|(name, _)| name == LOG_LEVEL_VARIABLE));
        let process = launch(name, &mut command, listeners);
        Self { command, process, name: name.into(), listeners }
    }

    /// It must have ended.
    pub fn restart(&mut self) {
        self.process = launch(&self.name, &mut self.command, self.listeners);
    }

    pub fn signal(&mut self, signal: Signal) {
        self.assert_running();
        self.process.signal(signal);
    }

    /// Returns once it is gone.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.process.wait();
    }

    /// Asks it to leave, which it must do cleanly.
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        let status = self.process.wait().status;
        assert!(status.success(), "{} answered SIGTERM with {status}", self.name);
    }

    pub fn assert_running(&mut self) {
        if let Some(status) = self.process.status() {
            panic!("{} has ended by itself, with {status}", self.name);
        }
    }
}

fn launch(name: &str, command: &mut Command, listeners: usize) -> Process {
    let mut process = Process::spawn_with_log(command, format!("{name}.log").as_ref());
    (0..listeners).for_each(|_| drop(process.listening_on()));
    process
}

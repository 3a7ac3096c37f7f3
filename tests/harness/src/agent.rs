//! A running `heirlock agent`, and the stand-in for libdlm that leads to it.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Binary, Process, heirlock};

pub struct Agent {
    pub process: Process,
    pub directory: TempDir,
    /// What the next restart is given.
    pub flags: String,
}

/// The library that cargo built together with the running test or program.
pub fn stand_in() -> PathBuf {
    Binary::built().path().with_file_name("deps/libheirlock_dlm.so")
}

impl Agent {
    /// It has no watchdog.
    pub fn start(url: &str, node: u32, flags: &str) -> Self {
        let directory = TempDir::new().unwrap();
        symlink(stand_in(), directory.path().join("libdlm_lt.so.3")).unwrap();
        let flags = format!("--server {url} --node {node} {flags}");
        let mut process = Process::spawn(&mut Self::command(&directory, &flags));
        process.listening_on();
        Self { process, directory, flags }
    }

    pub fn command(directory: &TempDir, flags: &str) -> Command {
        let mut command = heirlock(&format!("agent --no-watchdog {flags}"));
        command.arg("--agent-dir").arg(directory.path());
        command
    }

    /// Starts again in the same directory. The process must have ended.
    pub fn restart(&mut self) {
        self.process = Process::spawn(&mut Self::command(&self.directory, &self.flags));
        self.process.listening_on();
    }

    pub fn kill_and_restart(&mut self) {
        self.process.end_with(Signal::KILL);
        self.restart();
    }

    /// Has a program that is linked with libdlm use this agent.
    pub fn serve<'a>(&self, program: &'a mut Command) -> &'a mut Command {
        let directory = self.directory.path();
        program.env("LD_LIBRARY_PATH", directory).env("HEIRLOCK_AGENT_DIR", directory)
    }
}

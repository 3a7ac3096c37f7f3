//! A process that can be started again and again, and does not outlive the run.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::wait::Waiter;

/// Dropping it kills the process.
pub struct Daemon {
    name: String,
    command: Command,
    listeners: usize,
    child: Option<Child>,
}

impl Daemon {
    /// Starts it, and waits for a line of output per listener. All its lives share one log.
    pub fn start(mut command: Command, listeners: usize, log: PathBuf) -> anyhow::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?);
        let name = log.file_stem().unwrap_or_default().display().to_string();
        let mut daemon = Self { name, command, listeners, child: None };
        daemon.restart()?;
        Ok(daemon)
    }

    /// Returns once it listens. It must have ended.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        let child =
            self.command.spawn().with_context(|| format!("cannot run {:?}", self.command))?;
        let stdout = self.child.insert(child).stdout.as_mut().expect("it is piped");
        let announced = BufReader::new(stdout).lines().take(self.listeners).count();
        ensure!(announced == self.listeners, "{} does not start", self.name);
        Ok(())
    }

    /// Restarts it with another value of an environment variable.
    pub fn restart_with(&mut self, variable: &str, value: impl ToString) -> anyhow::Result<()> {
        self.command.env(variable, value.to_string());
        self.restart()
    }

    /// An error if it has ended.
    pub fn signal(&mut self, signal: Signal) -> anyhow::Result<()> {
        Ok(kill_process(Pid::from_child(self.running()?), signal)?)
    }

    /// Returns once it is gone.
    pub fn kill(&mut self) -> anyhow::Result<()> {
        self.running()?.kill()?;
        self.child.take().expect("it was running").wait()?;
        Ok(())
    }

    /// Asks it to leave, which it must do cleanly.
    pub fn terminate(&mut self, waiter: &Waiter) -> anyhow::Result<()> {
        self.signal(Signal::TERM)?;
        let child = self.child.as_mut().expect("it was running");
        waiter.until(&format!("{} to exit", self.name), || Ok(child.try_wait()?.is_some()))?;
        let status = child.wait()?;
        ensure!(status.success(), "{} answered SIGTERM with {status}", self.name);
        Ok(())
    }

    /// An error if it has ended by itself.
    pub fn running(&mut self) -> anyhow::Result<&mut Child> {
        let child = self.child.as_mut().expect("it has been started");
        match child.try_wait()? {
            Some(status) => bail!("{} has ended by itself, with {status}", self.name),
            None => Ok(child),
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

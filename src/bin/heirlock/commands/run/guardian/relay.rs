//! Passes `run`'s signals to the command, but for those that it has had already.

use nix::sys::signal::Signal::{self, SIGCONT};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::commands::run::signals::suspends;
use crate::commands::run::tree::Process;

pub struct Relay {
    command: Pid,
    /// The process group of `run`.
    job: Pid,
    /// The latest order to stop or to continue, if it was passed on.
    job_control: Option<Signal>,
}

impl Relay {
    /// Call it before leaving `run`'s process group.
    pub fn new(command: Pid) -> Self {
        Self { command, job: getpgrp(), job_control: None }
    }

    /// Call it only while the command is not reaped.
    pub fn pass(&mut self, signal: i32, from_terminal: bool) {
        let Ok(signal) = Signal::try_from(signal) else { return };
        let is_news = !from_terminal || getpgid(Some(self.command)) != Ok(self.job);
        let is_due = match signal {
            // `fg` continues the whole job, and a late copy would undo the next Ctrl-Z.
            SIGCONT => {
                self.job_control.is_some_and(|last| last != SIGCONT)
                    || Process::find(self.command).is_some_and(|command| command.is_stopped)
            }
            // Where a copy was sent all the same, it may have done just that.
            _ if suspends(signal) => is_news || self.job_control == Some(SIGCONT),
            _ => is_news,
        };
        if signal == SIGCONT || suspends(signal) {
            self.job_control = is_due.then_some(signal);
        }
        if is_due {
            let _ = kill(self.command, signal);
        }
    }
}

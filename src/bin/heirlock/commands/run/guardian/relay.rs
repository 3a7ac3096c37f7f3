//! Passes `run`'s signals to the command, but for those that it has had already.

use nix::unistd::{self, getpgid, getpgrp};
use rustix::process::{Pid, Signal, kill_process};

use crate::commands::run::tree::Process;

pub struct Relay {
    command: Pid,
    /// The process group of `run`. It is zero, which rustix cannot hold, for a child of `init` or
    /// where its leader is in another PID namespace.
    job: unistd::Pid,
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
        let Some(signal) = Signal::from_named_raw(signal) else { return };
        let command = unistd::Pid::from_raw(self.command.as_raw_nonzero().get());
        let is_news = !from_terminal || getpgid(Some(command)) != Ok(self.job);
        let is_due = match signal {
            // `fg` continues the whole job, and a late copy would undo the next Ctrl-Z.
            Signal::CONT => {
                self.job_control.is_some_and(|last| last != Signal::CONT)
                    || Process::find(self.command).is_some_and(|command| command.is_stopped)
            }
            // Where a copy was sent all the same, it may have done just that.
            Signal::TSTP | Signal::TTIN | Signal::TTOU => {
                is_news || self.job_control == Some(Signal::CONT)
            }
            _ => is_news,
        };
        if let Signal::CONT | Signal::TSTP | Signal::TTIN | Signal::TTOU = signal {
            self.job_control = is_due.then_some(signal);
        }
        if is_due {
            let _ = kill_process(self.command, signal);
        }
    }
}

//! The guardian, as `run` sees it.

mod relay;
mod watch;

use std::ffi::OsString;
use std::{io, process};

use nix::sys::signal::SigSet;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, waitid, waitpid,
};

use super::channel::{self, Channel, Order, Report};
use super::fork::fork;
use super::say;
use super::tree::Tree;

/// Dropping it has the command's tree killed, and waits for that.
pub struct Guardian {
    pub id: Pid,
    pub channel: Channel<Order, Report>,
    /// The guardian and all below it, which become `run`'s children if it dies.
    pub tree: Tree,
}

impl Guardian {
    /// It starts `words` once it is ordered to, with `mask` for their signal mask.
    pub fn start(words: &[OsString], mask: SigSet) -> io::Result<Self> {
        let tree = Tree::adopt_orphans()?;
        let (channel, far_end) = channel::pair()?;
        if let Some(id) = fork()? {
            return Ok(Self { id, channel, tree });
        }
        drop(channel);
        let outcome = watch::guard(&far_end, words, mask);
        if let Err(error) = &outcome {
            say(format_args!("cannot guard the command: {error}"));
        }
        process::exit(outcome.is_err().into())
    }

    pub fn has_exited(&self) -> io::Result<bool> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(waitid(WaitId::Pid(self.id), peek)?.is_some())
    }

    /// Undoes a SIGSTOP, the one signal besides SIGKILL that it cannot block.
    pub fn wake(&self) {
        // It is reaped only on drop, so the id is still its own.
        let _ = kill_process(self.id, Signal::CONT);
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.channel.hang_up();
        self.wake();
        let _ = waitpid(Some(self.id), WaitOptions::empty());
    }
}

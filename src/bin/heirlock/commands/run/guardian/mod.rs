//! The guardian, as `run` sees it.

mod relay;
mod watch;

use std::ffi::OsString;
use std::{io, process};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid};

use super::channel::{self, Channel, Order, Report};
use super::tree::Tree;
use super::{say, sys};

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
        if let ForkResult::Parent { child: id } = sys::fork()? {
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
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.id), peek) {
            // A real-time signal has ended it, which nix cannot name.
            Err(Errno::EINVAL) => Ok(true),
            status => Ok(status? != WaitStatus::StillAlive),
        }
    }

    /// Undoes a SIGSTOP, the one signal besides SIGKILL that it cannot block.
    pub fn wake(&self) {
        // It is reaped only on drop, so the id is still its own.
        let _ = kill(self.id, Signal::SIGCONT);
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.channel.hang_up();
        self.wake();
        let _ = waitpid(self.id, None);
    }
}

//! The signals that `run` takes on the command's behalf.
//!
//! They are blocked and read from a descriptor. Unlike handlers, that leaves the command the
//! dispositions that `run` was started with, as under `nohup`.

use std::os::fd::{AsFd, BorrowedFd};
use std::{fs, io};

use anyhow::Context;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpid, getsid};

const ENDING: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const SUSPENDING: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];
const HARMLESS: [Signal; 3] = [SIGCONT, SIGWINCH, SIGCHLD];

pub struct Signals {
    queue: SignalFd,
    inherited_mask: SigSet,
    /// Bit N - 1 is set if signal N is ignored.
    ignored: u64,
}

pub struct Received {
    pub signal: Signal,
    /// The terminal sent it, to the whole process group.
    pub from_terminal: bool,
}

impl Signals {
    pub fn intercept() -> anyhow::Result<Self> {
        let ignored = ignored().context("cannot read /proc/self/status; mount /proc")?;
        super::sys::stop_ignoring_children()?;
        let taken: SigSet = ENDING.into_iter().chain(SUSPENDING).chain(HARMLESS).collect();
        let inherited_mask = taken.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { queue: queue_of(&taken)?, inherited_mask, ignored })
    }

    pub fn inherited_mask(&self) -> SigSet {
        self.inherited_mask
    }

    pub fn next(&self) -> io::Result<Option<Received>> {
        let Some(details) = self.queue.read_signal()? else { return Ok(None) };
        let signal = Signal::try_from(details.ssi_signo as i32)?;
        let from_terminal = details.ssi_code == nix::libc::SI_KERNEL
            && match signal {
                SIGALRM => false,
                // A hangup is told to the session's leader alone.
                SIGHUP | SIGCONT => getsid(None)? != getpid(),
                _ => true,
            };
        Ok(Some(Received { signal, from_terminal }))
    }

    /// The next signal that would have ended or stopped this process. Others are dropped.
    pub fn next_interruption(&self) -> io::Result<Option<Signal>> {
        while let Some(Received { signal, .. }) = self.next()? {
            if !HARMLESS.contains(&signal) && self.ignored & 1 << (signal as i32 - 1) == 0 {
                return Ok(Some(signal));
            }
        }
        Ok(None)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

pub fn queue_of(blocked: &SigSet) -> io::Result<SignalFd> {
    Ok(SignalFd::with_flags(blocked, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

pub fn suspends(signal: Signal) -> bool {
    SUSPENDING.contains(&signal)
}

/// Lets a signal end or stop this process after all. After a stop it returns on being continued.
pub fn take_effect(signal: Signal) -> io::Result<()> {
    raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    Ok(SigSet::from(signal).thread_block()?)
}

fn ignored() -> Option<u64> {
    let status = fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

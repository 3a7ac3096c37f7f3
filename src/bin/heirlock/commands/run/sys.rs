//! The system calls that nix lacks, or cannot offer safely.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid};

pub fn fork() -> io::Result<ForkResult> {
    assert_eq!(fs::read_dir("/proc/self/task")?.count(), 1, "fork before starting a thread");
    // SAFETY: there is no other thread, so none can have left a lock held or data half changed.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Were SIGCHLD ignored, the kernel would discard the command's status.
pub fn stop_ignoring_children() -> nix::Result<()> {
    // SAFETY: this installs no handler, and the old one is not used.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// A child that has ended or stopped, if any has. nix's `waitpid` would reap one that a real-time
/// signal has ended, and then lose its id and status.
pub fn try_wait() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let id = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) };
    Ok((Errno::result(id)? != 0).then(|| (Pid::from_raw(id), ExitStatus::from_raw(status))))
}

/// Refers to one process, even after its id has passed to another.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(id: Pid) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer.
        let raw = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, id.as_raw(), 0) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(raw as RawFd) }))
    }

    pub fn kill(&self, signal: Signal) -> nix::Result<()> {
        let (raw, details) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: the one pointer may be null.
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, raw, signal as i32, details, 0) };
        Errno::result(sent).map(drop)
    }
}

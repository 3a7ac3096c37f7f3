//! `fork`, for a process that has one thread.

use std::{fs, io};

use nix::unistd::ForkResult;
use rustix::process::Pid;

/// Returns the child's id in the parent, and `None` in the child.
#[allow(unsafe_code)]
pub fn fork() -> io::Result<Option<Pid>> {
    assert_eq!(fs::read_dir("/proc/self/task")?.count(), 1, "fork before starting a thread");
    // SAFETY: there is no other thread, so none can have left a lock held or data half changed.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    })
}

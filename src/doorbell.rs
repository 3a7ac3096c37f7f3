//! How one thread wakes another that waits on descriptors.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

/// An eventfd, readable from a ring until it is silenced. The server's loops watch for edges, and
/// so need not silence it: its 64-bit count does not fill up.
#[derive(Clone, Debug)]
pub struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Ring after queueing the message, never before.
    pub fn ring(&self) {
        // It fails only when the count is full, and then the bell is ringing already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when the bell is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Waits until it rings, `other` is readable or `timeout` has passed, and silences it. Says
    /// whether `other` is readable.
    pub fn wait(&self, other: &impl AsFd, timeout: Duration) -> io::Result<bool> {
        let mut both = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(other, PollFlags::IN)];
        match poll(&mut both, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if !both[0].revents().is_empty() {
            self.silence();
        }
        Ok(!both[1].revents().is_empty())
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

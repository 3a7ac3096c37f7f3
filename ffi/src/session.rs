//! What every handle of one session shares.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

use heirlock::internals::forks::Process;
use heirlock::{Client, Error};

use crate::failure::Outcome;
use crate::options::TimeLimits;

/// Whatever else keeps the client alive must be dropped before its share of this, or the threads
/// would be awaited without having been told to stop. So it is the last field of its owners.
pub struct Session {
    pub client: Client,
    pub limits: TimeLimits,
    pub process: Process,
    pub _threads: Threads,
}

impl Session {
    pub fn check_process(&self) -> Outcome {
        if self.process.is_this() { Ok(()) } else { Err(Error::Forked.into()) }
    }
}

/// Joined when dropped, so that C knows when the hooks have run for the last time.
pub struct Threads(pub Vec<JoinHandle<()>>);

impl Drop for Threads {
    fn drop(&mut self) {
        // `thread::current` would give a C thread a Rust handle, which leak checkers report.
        // SAFETY: it has no preconditions.
        let this_thread = unsafe { libc::pthread_self() };
        // The hook itself may free the last handle.
        for thread in self.0.drain(..).filter(|it| it.as_pthread_t() != this_thread) {
            let _ = thread.join();
        }
    }
}

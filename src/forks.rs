//! Tells a forked child from the process that it copies, with no system call.
#![allow(unsafe_code)]

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process that made it.
#[derive(Clone, Copy)]
pub struct Process(u64);

impl Process {
    pub fn this() -> io::Result<Self> {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static STATUS: OnceLock<i32> = OnceLock::new();
        // SAFETY: the handler is safe to call at any time.
        match *STATUS.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(in_child)) }) {
            0 => Ok(Self(FORKS.load(Ordering::Relaxed))),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    #[inline(always)]
    pub fn is_this(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

//! The operations that deserve another look, and the descriptor that says there are some.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

/// Names an operation. Those with one user pointer sort together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub user: usize,
    pub serial: u64,
}

/// The descriptor is readable exactly while there are keys.
pub struct Ready {
    keys: Mutex<VecDeque<Key>>,
    eventfd: OwnedFd,
}

impl Ready {
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { keys: Mutex::default(), eventfd })
    }

    pub fn descriptor(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub fn push(&self, key: Key) {
        let mut keys = self.keys.lock().unwrap();
        if keys.is_empty() {
            // It fails only when the counter is full, which is readable too.
            let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
        keys.push_back(key);
    }

    pub fn pop(&self) -> Option<Key> {
        let mut keys = self.keys.lock().unwrap();
        let key = keys.pop_front()?;
        if keys.is_empty() {
            // It fails only when the host's loop has read the counter already.
            let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
        Some(key)
    }

    pub fn waker(self: &Arc<Self>, key: Key) -> Waker {
        Arc::new(Bell { ready: self.clone(), key }).into()
    }
}

struct Bell {
    ready: Arc<Ready>,
    key: Key,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ready.push(self.key);
    }
}

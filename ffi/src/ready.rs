//! The operations that deserve another look, and the descriptor that says there are some.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use heirlock::internals::doorbell::Doorbell;

/// Names an operation. Those with one user pointer sort together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub user: usize,
    pub serial: u64,
}

/// The descriptor is readable exactly while there are keys.
pub struct Ready {
    keys: Mutex<VecDeque<Key>>,
    doorbell: Doorbell,
}

impl Ready {
    pub fn new() -> io::Result<Self> {
        Ok(Self { keys: Mutex::default(), doorbell: Doorbell::new()? })
    }

    pub fn descriptor(&self) -> RawFd {
        self.doorbell.as_raw_fd()
    }

    pub fn push(&self, key: Key) {
        let mut keys = self.keys.lock().unwrap();
        if keys.is_empty() {
            self.doorbell.ring();
        }
        keys.push_back(key);
    }

    pub fn pop(&self) -> Option<Key> {
        let mut keys = self.keys.lock().unwrap();
        let key = keys.pop_front()?;
        if keys.is_empty() {
            self.doorbell.silence();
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

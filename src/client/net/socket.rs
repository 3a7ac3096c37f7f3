//! One non-blocking socket, and what its session's epoll watches it for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::client::core::{Attempt, Link};

/// The least room that a read gets. The buffer doubles while reads fill it.
const READ_BYTES_MIN: usize = 4 << 10;
pub const INPUT: EventFlags = EventFlags::IN.union(EventFlags::RDHUP);
pub const ROOM: EventFlags = EventFlags::OUT;

/// Any thread may use it that has its link to itself.
pub struct Socket {
    pub attempt: Attempt,
    stream: OwnedFd,
    epoll: Arc<OwnedFd>,
    key: u64,
    interest: AtomicU32,
}

/// What a read has found.
#[derive(PartialEq, Eq)]
pub enum Found {
    Nothing,
    /// All the bytes that there were. The end may follow them unannounced.
    All,
    Some,
}

impl Socket {
    /// It is watched for room until it has connected.
    pub fn new(
        stream: OwnedFd,
        attempt: Attempt,
        epoll: Arc<OwnedFd>,
        key: u64,
    ) -> io::Result<Self> {
        let interest = INPUT | ROOM | EventFlags::ET;
        epoll::add(&*epoll, &stream, EventData::new_u64(key), interest)?;
        Ok(Self { attempt, stream, epoll, key, interest: interest.bits().into() })
    }

    /// Watching again announces what has come meanwhile.
    pub fn watch(&self, events: EventFlags, is_wanted: bool, link: &mut Link) {
        let mut interest = EventFlags::from_bits_retain(self.interest.load(Ordering::Relaxed));
        if interest.contains(events) != is_wanted {
            interest.toggle(events);
            self.interest.store(interest.bits(), Ordering::Relaxed);
            let key = EventData::new_u64(self.key);
            if let Err(error) = epoll::modify(&*self.epoll, &self.stream, key, interest) {
                link.handle_closed(&error);
            }
        }
    }

    pub fn receive(&self, link: &mut Link) -> Found {
        let input = link.input();
        input.reserve(READ_BYTES_MIN);
        match recv(&self.stream, spare_capacity(input), RecvFlags::empty()) {
            Ok((0, _)) => link.handle_closed(&"connection closed"),
            Ok(_) => {
                let found = if input.len() < input.capacity() { Found::All } else { Found::Some };
                return if link.handle_input() { found } else { Found::Nothing };
            }
            Err(Errno::AGAIN) => {}
            Err(error) => link.handle_closed(&error),
        }
        Found::Nothing
    }

    /// Says whether all of the output has gone.
    pub fn send(&self, link: &mut Link) -> bool {
        while !link.output().is_empty() {
            match send(&self.stream, link.output(), SendFlags::NOSIGNAL) {
                Ok(count) => link.handle_written(count),
                // After a hang-up the server may have said why, so the end is left to the read.
                Err(Errno::AGAIN | Errno::PIPE) => return false,
                Err(error) => {
                    link.handle_closed(&error);
                    return false;
                }
            }
        }
        true
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

//! Waits on an epoll through libc. Rustix leaves an unused argument of the call unset, which valgrind
//! reports in every program that links this library.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::event::epoll::EventFlags;

/// The key and the flags of each source that is ready. A signal ends the wait with none.
pub fn wait<'a>(
    epoll: BorrowedFd<'_>,
    room: &'a mut [MaybeUninit<libc::epoll_event>],
    timeout: Duration,
) -> io::Result<impl Iterator<Item = (u64, EventFlags)> + use<'a>> {
    let millis = timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
    let (epoll, places) = (epoll.as_raw_fd(), room.len() as i32);
    // SAFETY: `room` has that many places.
    let count = match unsafe { libc::epoll_wait(epoll, room.as_mut_ptr().cast(), places, millis) } {
        -1 => match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::Interrupted => 0,
            error => return Err(error),
        },
        count => count as usize,
    };
    // SAFETY: the kernel has filled in so many.
    let events = room[..count].iter().map(|event| unsafe { event.assume_init() });
    Ok(events.map(|event| (event.u64, EventFlags::from_bits_retain(event.events))))
}

//! Owned wrappers over librdmacm and libibverbs: all of the `unsafe` that RDMA needs.
//!
//! Each handle keeps alive what it depends on, so things are destroyed in the order that the
//! libraries demand whatever order they are dropped in.
#![allow(unsafe_code)]

mod cm;
mod events;
mod queue_pair;
mod queues;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use cm::{Channel, Context, Devices, Event, Id, IdKey};
pub use events::{Addressee, Events, Inbox, Note, Subject, Subscription};
pub use queue_pair::{Path, QueuePair};
pub use queues::{Buffer, Completion, Limits, Queues, Work};

/// For the calls that return null and set `errno`.
fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// librdmacm returns -1 and sets `errno`; libibverbs mostly returns the number itself.
fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}

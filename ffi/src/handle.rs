//! Keeps a forked child away from its parent's handles. Their mutexes may be locked for ever, their
//! threads are gone, and their descriptors are still the parent's. So they are not even dropped.

use crate::argument::required;
use crate::failure::{Outcome, boundary_or};

pub trait Handle {
    fn check_process(&self) -> Outcome;
}

pub fn borrowed<'a, T: Handle>(handle: Option<&'a T>, name: &str) -> Outcome<&'a T> {
    let handle = required(handle, name)?;
    handle.check_process().map(|()| handle)
}

/// For a call that frees its handle.
pub fn owned<T: Handle>(handle: Option<Box<T>>, name: &str) -> Outcome<Box<T>> {
    let handle = required(handle, name)?;
    if let Err(forked) = handle.check_process() {
        Box::leak(handle);
        return Err(forked);
    }
    Ok(handle)
}

/// The body of a call that only frees it.
pub fn free<T: Handle>(handle: Option<Box<T>>) {
    boundary_or((), || owned(Some(handle?), "handle").ok().map(drop));
}

//! The lockspaces that this process has open. A handle is looked up, so a stale one is an error.

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard};

use heirlock::internals::agent::Opening;
use libc::{EBADF, EINVAL};

use crate::Status;
use crate::lockspace::Lockspace;

/// `dlm_lshandle_t`.
pub type Handle = *mut c_void;

static OPEN: Mutex<Vec<Arc<Lockspace>>> = Mutex::new(Vec::new());
static DEFAULT: Mutex<Option<Arc<Lockspace>>> = Mutex::new(None);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic does not get past the C functions")
}

fn handle_of(lockspace: &Arc<Lockspace>) -> Handle {
    Arc::as_ptr(lockspace).cast_mut().cast()
}

pub fn open(name: &str, how: Opening) -> Result<Handle, Status> {
    let lockspace = Arc::new(Lockspace::open(name, how)?);
    lock(&OPEN).push(lockspace.clone());
    Ok(handle_of(&lockspace))
}

pub fn find(handle: Handle) -> Result<Arc<Lockspace>, Status> {
    lock(&OPEN).iter().find(|it| handle_of(it) == handle).cloned().ok_or(EINVAL)
}

pub fn find_by_descriptor(descriptor: RawFd) -> Result<Arc<Lockspace>, Status> {
    lock(&OPEN).iter().find(|it| it.descriptor() == descriptor).cloned().ok_or(EBADF)
}

pub fn close(handle: Handle) -> Result<(), Status> {
    find(handle).map(|closed| lock(&OPEN).retain(|it| !Arc::ptr_eq(it, &closed)))
}

/// The lockspace `default`, which is made at its first use.
pub fn default() -> Result<Arc<Lockspace>, Status> {
    let mut default = lock(&DEFAULT);
    if let Some(lockspace) = &*default {
        return Ok(lockspace.clone());
    }
    let handle =
        open("default", Opening::Existing).or_else(|_| open("default", Opening::Create))?;
    Ok(default.insert(find(handle)?).clone())
}

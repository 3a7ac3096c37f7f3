//! A stand-in for `libdlm_lt.so.3`, whose locks are taken by `heirlock agent`.
//!
//! The functions are libdlm's, so its header and its manual pages describe them, and say what
//! each pointer must be. `docs/dlm.md` has the differences.

#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

mod handles;
mod link;
mod lock;
mod lockspace;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use handles::Handle;
use heirlock::Mode;
use heirlock::internals::agent::{Call, NAME_BYTES_MAX, Opening};
use libc::{EINVAL, EOPNOTSUPP};
use lock::{CONVERT, Callback, Function, Landing, Lock, ORPHAN, StatusBlock, WAIT};
use lockspace::Lockspace;

const TIMEWARN: u32 = 0x2;
const NEWEXCL: u32 = 0x8;

/// An `errno`, or one of libdlm's own.
type Status = c_int;

fn or_errno<T>(failure: T, outcome: Result<T, Status>) -> T {
    outcome.unwrap_or_else(|status| {
        // SAFETY: it is this thread's `errno`.
        unsafe { *libc::__errno_location() = status };
        failure
    })
}

fn result(outcome: Result<(), Status>) -> c_int {
    or_errno(-1, outcome.map(|()| 0))
}

unsafe fn text<'a>(name: *const c_char) -> Result<&'a str, Status> {
    // SAFETY: the caller passes a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    name.and_then(|name| name.to_str().ok()).ok_or(EINVAL)
}

unsafe fn open(name: *const c_char, how: Opening) -> Result<Handle, Status> {
    // SAFETY: the caller passes a C string.
    handles::open(unsafe { text(name) }?, how)
}

/// What all the calls that lock come to.
unsafe fn lock(
    lockspace: Result<Arc<Lockspace>, Status>,
    (mode, flags): (u32, u32),
    block: *mut StatusBlock,
    (name, name_bytes): (*const c_void, c_uint),
    (on_completion, on_blocking, argument): (Function, Function, *mut c_void),
) -> c_int {
    let attempt = || {
        let (lockspace, block) = (lockspace?, NonNull::new(block).ok_or(EINVAL)?);
        let mode = *Mode::ALL.get(mode as usize).ok_or(EINVAL)?;
        let [on_completion, on_blocking] =
            [on_completion, on_blocking].map(|it| Callback::new(it, argument));
        let (landing, waits) =
            (Landing { block, on_completion, on_blocking }, flags & (WAIT | ORPHAN) != 0);
        let id = if on_completion.is_none() && !waits
            || flags & (CONVERT | ORPHAN) == CONVERT | ORPHAN
        {
            return Err(EINVAL);
        } else if flags & CONVERT != 0 {
            // SAFETY: the caller passes a block.
            unsafe { block.as_ref() }.id
        } else if name.is_null() || name_bytes as usize > NAME_BYTES_MAX {
            return Err(EINVAL);
        } else {
            // SAFETY: the caller passes a name of that length.
            let name = unsafe { std::slice::from_raw_parts(name.cast(), name_bytes as usize) };
            lockspace.add(Lock::new(name.into(), landing))
        };
        lockspace.act(id, waits, |lock| lock.lock(id, mode, flags, landing).map(Some))
    };
    result(attempt())
}

/// The same for those that unlock.
fn unlock(
    lockspace: Result<Arc<Lockspace>, Status>,
    id: u32,
    flags: u32,
    block: *mut StatusBlock,
    argument: *mut c_void,
) -> c_int {
    result(lockspace.and_then(|lockspace| {
        let block = NonNull::new(block).ok_or(EINVAL)?;
        lockspace.act(id, flags & WAIT != 0, |lock| lock.unlock(id, flags, block, argument))
    }))
}

/// That of the kernel's interface whose behaviour it has. LVM takes 6.0.1 to have a fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_kernel_version(
    major: *mut u32,
    minor: *mut u32,
    patch: *mut u32,
) -> c_int {
    // SAFETY: the caller passes room for three numbers.
    unsafe { (*major, *minor, *patch) = (6, 0, 2) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_library_version(major: *mut u32, minor: *mut u32, patch: *mut u32) {
    // SAFETY: as there.
    unsafe { dlm_kernel_version(major, minor, patch) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_create_lockspace(
    name: *const c_char,
    permissions: libc::mode_t,
) -> Handle {
    // SAFETY: as there.
    unsafe { dlm_new_lockspace(name, permissions, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_new_lockspace(
    name: *const c_char,
    _permissions: libc::mode_t,
    flags: u32,
) -> Handle {
    let how = match flags & !TIMEWARN {
        0 => Ok(Opening::Create),
        NEWEXCL => Ok(Opening::CreateNew),
        _ => Err(EOPNOTSUPP),
    };
    // SAFETY: the caller passes a C string.
    or_errno(null_mut(), how.and_then(|how| unsafe { open(name, how) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_open_lockspace(name: *const c_char) -> Handle {
    // SAFETY: the caller passes a C string.
    or_errno(null_mut(), unsafe { open(name, Opening::Existing) })
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_close_lockspace(lockspace: Handle) -> c_int {
    result(handles::close(lockspace))
}

/// The handle may be null, and stays open if the call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_release_lockspace(
    name: *const c_char,
    lockspace: Handle,
    force: c_int,
) -> c_int {
    let release = Call::Release { force: force != 0 };
    // SAFETY: the caller passes a C string.
    result(unsafe { text(name) }.and_then(|name| {
        if lockspace.is_null() {
            return Lockspace::open(name, Opening::Existing)?.call(release);
        }
        Some(handles::find(lockspace)?)
            .filter(|it| it.is_named(name))
            .ok_or(EINVAL)?
            .call(release)?;
        handles::close(lockspace)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_ls_get_fd(lockspace: Handle) -> c_int {
    or_errno(-1, handles::find(lockspace).map(|it| it.descriptor()))
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_get_fd() -> c_int {
    or_errno(-1, handles::default().map(|it| it.descriptor()))
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_dispatch(descriptor: c_int) -> c_int {
    result(handles::find_by_descriptor(descriptor).map(|it| it.dispatch()))
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_ls_purge(lockspace: Handle, node: c_int, pid: c_int) -> c_int {
    let call = Call::Purge { node: node.cast_unsigned(), pid: pid.cast_unsigned() };
    result(handles::find(lockspace).and_then(|it| it.call(call)))
}

#[unsafe(no_mangle)]
pub extern "C" fn dlm_ls_deadlock_cancel(lockspace: Handle, id: u32, _flags: u32) -> c_int {
    let cancel = |lock: &mut Lock| Ok(lock.cancel_as_deadlock());
    result(handles::find(lockspace).and_then(|it| it.act(id, false, cancel)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_ls_lock(
    lockspace: Handle,
    mode: u32,
    block: *mut StatusBlock,
    flags: u32,
    name: *const c_void,
    name_bytes: c_uint,
    _parent: u32,
    on_completion: Function,
    argument: *mut c_void,
    on_blocking: Function,
    _range: *mut c_void,
) -> c_int {
    let callbacks = (on_completion, on_blocking, argument);
    // SAFETY: the caller passes a block, and a name of that length.
    unsafe { lock(handles::find(lockspace), (mode, flags), block, (name, name_bytes), callbacks) }
}

/// The timeout counts only with a flag that is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_ls_lockx(
    lockspace: Handle,
    mode: u32,
    block: *mut StatusBlock,
    flags: u32,
    name: *const c_void,
    name_bytes: c_uint,
    _parent: u32,
    on_completion: Function,
    argument: *mut c_void,
    on_blocking: Function,
    _transaction: *mut u64,
    _timeout: *mut u64,
) -> c_int {
    let callbacks = (on_completion, on_blocking, argument);
    // SAFETY: the caller passes a block, and a name of that length.
    unsafe { lock(handles::find(lockspace), (mode, flags), block, (name, name_bytes), callbacks) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_ls_lock_wait(
    lockspace: Handle,
    mode: u32,
    block: *mut StatusBlock,
    flags: u32,
    name: *const c_void,
    name_bytes: c_uint,
    _parent: u32,
    argument: *mut c_void,
    on_blocking: Function,
    _range: *mut c_void,
) -> c_int {
    let (terms, callbacks) = ((mode, flags | WAIT), (None, on_blocking, argument));
    // SAFETY: the caller passes a block, and a name of that length.
    unsafe { lock(handles::find(lockspace), terms, block, (name, name_bytes), callbacks) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_lock(
    mode: u32,
    block: *mut StatusBlock,
    flags: u32,
    name: *const c_void,
    name_bytes: c_uint,
    _parent: u32,
    on_completion: Function,
    argument: *mut c_void,
    on_blocking: Function,
    _range: *mut c_void,
) -> c_int {
    let callbacks = (on_completion, on_blocking, argument);
    // SAFETY: the caller passes a block, and a name of that length.
    unsafe { lock(handles::default(), (mode, flags), block, (name, name_bytes), callbacks) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_lock_wait(
    mode: u32,
    block: *mut StatusBlock,
    flags: u32,
    name: *const c_void,
    name_bytes: c_uint,
    _parent: u32,
    argument: *mut c_void,
    on_blocking: Function,
    _range: *mut c_void,
) -> c_int {
    let (terms, callbacks) = ((mode, flags | WAIT), (None, on_blocking, argument));
    // SAFETY: the caller passes a block, and a name of that length.
    unsafe { lock(handles::default(), terms, block, (name, name_bytes), callbacks) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_ls_unlock(
    lockspace: Handle,
    id: u32,
    flags: u32,
    block: *mut StatusBlock,
    argument: *mut c_void,
) -> c_int {
    unlock(handles::find(lockspace), id, flags, block, argument)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_ls_unlock_wait(
    lockspace: Handle,
    id: u32,
    flags: u32,
    block: *mut StatusBlock,
) -> c_int {
    unlock(handles::find(lockspace), id, flags | WAIT, block, null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_unlock(
    id: u32,
    flags: u32,
    block: *mut StatusBlock,
    argument: *mut c_void,
) -> c_int {
    unlock(handles::default(), id, flags, block, argument)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlm_unlock_wait(id: u32, flags: u32, block: *mut StatusBlock) -> c_int {
    unlock(handles::default(), id, flags | WAIT, block, null_mut())
}

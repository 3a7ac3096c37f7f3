//! The flush hooks.

use std::ffi::{c_int, c_void};
use std::io;

use heirlock::{ClientBuilder, Flush, FlushCompletion};

use crate::argument::{invalid, required};
use crate::failure::{Outcome, boundary};
use crate::hold::heirlock_hold;
use crate::result::heirlock_result;

/// A deferred flush that has begun. Give it to `heirlock_flush_finish` exactly once.
pub struct heirlock_flush(FlushCompletion);

/// Writes a lock's cached data to storage with `hold->token`, and returns 0 or an errno value of
/// either sign. `hold` lasts for the call, and has no flags.
///
/// It is called before a lock that has had a PW or EX guard is released or downgraded at the
/// server, once that guard is gone. After a failure the lock is kept, and the call is repeated
/// after 10 ms, doubling up to 1 s. The lock admits nobody meanwhile, so the hook must not wait
/// for it, nor for a close. It must not throw or `longjmp`.
///
/// Threads: a thread of the client's, one call at a time, recalled locks first.
pub type heirlock_flush_hook =
    Option<unsafe extern "C" fn(user: *mut c_void, hold: *const heirlock_hold) -> c_int>;

/// Like `heirlock_flush_hook`, but it only starts the work, which `heirlock_flush_finish` ends.
/// Up to 1,024 flushes are in flight at once.
pub type heirlock_deferred_flush_hook = Option<
    unsafe extern "C" fn(user: *mut c_void, hold: *const heirlock_hold, flush: *mut heirlock_flush),
>;

/// Ends a deferred flush with 0 or an errno value of either sign, and frees `flush`. This is due
/// even if the client has been freed meanwhile.
///
/// Threads: any, also within the hook.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_flush_finish(
    flush: Option<Box<heirlock_flush>>,
    error: c_int,
) -> heirlock_result {
    boundary(|| required(flush, "flush").map(|flush| finish(flush.0, error)))
}

fn finish(completion: FlushCompletion, error: c_int) {
    match error {
        0 => completion.succeed(),
        _ => completion.fail(io::Error::from_raw_os_error(error.saturating_abs())),
    }
}

/// # Safety
/// The hook may be called with `user`, on another thread, for as long as the client runs.
pub(crate) unsafe fn with_hook(
    builder: ClientBuilder,
    plain: heirlock_flush_hook,
    deferred: heirlock_deferred_flush_hook,
    user: *mut c_void,
) -> Outcome<ClientBuilder> {
    // As a number, it may cross threads.
    let address = user.expose_provenance();
    let user = move || std::ptr::with_exposed_provenance_mut(address);
    let hold = |flush: Flush| heirlock_hold::new(flush.lock, flush.token, flush.mode, &[]);
    match (plain, deferred) {
        (None, None) => Ok(builder),
        (Some(hook), None) => Ok(builder.on_flush_deferred(move |flush, completion| {
            // SAFETY: the caller vouches for the hook, and the hold outlives the call.
            finish(completion, unsafe { hook(user(), &hold(flush)) });
        })),
        (None, Some(hook)) => Ok(builder.on_flush_deferred(move |flush, completion| {
            let started = Box::into_raw(Box::new(heirlock_flush(completion)));
            // SAFETY: the caller vouches for the hook, and the hold outlives the call.
            unsafe { hook(user(), &hold(flush), started) };
        })),
        (Some(_), Some(_)) => Err(invalid("set `on_flush` or `on_flush_deferred`, not both")),
    }
}

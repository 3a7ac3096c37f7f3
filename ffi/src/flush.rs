//! The hooks that run before a hold is lowered: flushing and invalidating.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use heirlock::internals::forks::Process;
use heirlock::{
    ByteRange, ClientBuilder, Error, Flush, FlushCompletion, Invalidation, Mode, Token,
};

use crate::argument::{User, invalid, required};
use crate::failure::{Outcome, boundary};
use crate::handle::{Handle, owned};
use crate::hold::{heirlock_hold, heirlock_mode, mode_number};
use crate::range::heirlock_range;
use crate::result::heirlock_result;

/// A deferred flush that has begun. Give it to `heirlock_flush_finish` exactly once.
pub struct heirlock_flush(FlushCompletion, Process);

impl Handle for heirlock_flush {
    fn check_process(&self) -> Outcome {
        if self.1.is_this() { Ok(()) } else { Err(Error::Forked.into()) }
    }
}

/// Writes a lock's cached data to storage with `hold->token`, and returns 0 or an errno value of
/// either sign. `hold` lasts for the call, and has no flags. A program that locks ranges must
/// write only those of `heirlock_hook_range`.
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

/// Drops what was cached under a PR, PW or EX guard, such as pages or a mapping, and returns 0 or
/// an errno value of either sign. `hold` lasts for the call, and has no token and no flags.
/// `heirlock_hook_range` says which bytes.
///
/// It is called before such a lock is released, or lowered to a mode that allows no caching. It
/// follows the flush, on the same thread and by the rules of `heirlock_flush_hook`. It is not called
/// when the session is lost, since the lock has then gone already.
pub type heirlock_invalidate_hook =
    Option<unsafe extern "C" fn(user: *mut c_void, hold: *const heirlock_hold) -> c_int>;

/// From `heirlock_hook_keep`: the lock is to be released.
pub const HEIRLOCK_KEEP_NOTHING: heirlock_mode = 0;

thread_local! {
    /// Set while a hook runs. A released `heirlock_hold` has no room for it.
    static LOWERING: Cell<Option<Lowering>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Lowering {
    range: ByteRange,
    keep: Option<Mode>,
}

/// Gives the mode that is to remain once the hook that calls this has succeeded, or
/// `HEIRLOCK_KEEP_NOTHING`. A later recall may lower it further, with no second flush.
///
/// Threads: only within a flush or invalidation hook; elsewhere it gets `HEIRLOCK_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_hook_keep(
    keep: Option<&mut MaybeUninit<heirlock_mode>>,
) -> heirlock_result {
    boundary(|| {
        required(keep, "keep")?.write(under_way()?.keep.map_or(HEIRLOCK_KEEP_NOTHING, mode_number));
        Ok(())
    })
}

/// Gives the bytes that the hook that calls this is to write or drop. Guards may stand on the
/// lock's other bytes meanwhile, so leave those alone.
///
/// Threads: as `heirlock_hook_keep`.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_hook_range(
    range: Option<&mut MaybeUninit<heirlock_range>>,
) -> heirlock_result {
    boundary(|| {
        required(range, "range")?.write(under_way()?.range.into());
        Ok(())
    })
}

fn under_way() -> Outcome<Lowering> {
    let outside = || invalid("this thread is in no hook; ask within the hook, and pass it on");
    LOWERING.get().ok_or_else(outside)
}

fn lowering<T>(range: ByteRange, keep: Option<Mode>, hook: impl FnOnce() -> T) -> T {
    LOWERING.set(Some(Lowering { range, keep }));
    let result = hook();
    LOWERING.set(None);
    result
}

/// Ends a deferred flush with 0 or an errno value of either sign, and frees `flush`. This is due
/// even if the client has been freed meanwhile.
///
/// Threads: any, also within the hook.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_flush_finish(
    flush: Option<Box<heirlock_flush>>,
    error: c_int,
) -> heirlock_result {
    boundary(|| owned(flush, "flush").map(|flush| finish(flush.0, error)))
}

fn finish(completion: FlushCompletion, error: c_int) {
    match outcome(error) {
        Ok(()) => completion.succeed(),
        Err(cause) => completion.fail(cause),
    }
}

fn outcome(error: c_int) -> io::Result<()> {
    if error == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(error.saturating_abs())) }
}

/// # Safety
/// The hook may be called with `user`, on another thread, for as long as the client runs.
pub(crate) unsafe fn with_flush_hook(
    builder: ClientBuilder,
    plain: heirlock_flush_hook,
    deferred: heirlock_deferred_flush_hook,
    user: *mut c_void,
) -> Outcome<ClientBuilder> {
    let (user, process) = (User::new(user), Process::this()?);
    let hold = |flush: Flush| heirlock_hold::new(flush.lock, flush.token, flush.mode, &[]);
    match (plain, deferred) {
        (None, None) => Ok(builder),
        (Some(hook), None) => Ok(builder.on_flush_deferred(move |flush, completion| {
            // SAFETY: the caller vouches for the hook, and the hold outlives the call.
            let call = || unsafe { hook(user.get(), &hold(flush)) };
            finish(completion, lowering(flush.range, flush.keep, call));
        })),
        (None, Some(hook)) => Ok(builder.on_flush_deferred(move |flush, completion| {
            let started = Box::into_raw(Box::new(heirlock_flush(completion, process)));
            // SAFETY: the caller vouches for the hook, and the hold outlives the call.
            let call = || unsafe { hook(user.get(), &hold(flush), started) };
            lowering(flush.range, flush.keep, call);
        })),
        (Some(_), Some(_)) => Err(invalid("set `on_flush` or `on_flush_deferred`, not both")),
    }
}

/// # Safety
/// As [`with_flush_hook`].
pub(crate) unsafe fn with_invalidate_hook(
    builder: ClientBuilder,
    hook: heirlock_invalidate_hook,
    user: *mut c_void,
) -> ClientBuilder {
    let Some(hook) = hook else { return builder };
    let user = User::new(user);
    builder.on_invalidate(move |&Invalidation { lock, range, mode, keep, .. }| {
        let hold = heirlock_hold::new(lock, Token::new(0), mode, &[]);
        // SAFETY: the caller vouches for the hook, and the hold outlives the call.
        Ok(outcome(lowering(range, keep, || unsafe { hook(user.get(), &hold) }))?)
    })
}

//! Taking, changing and giving up locks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use heirlock::{Acquire, Error, Guard, LockError, Pending, Refusal, Upgrade};

use crate::argument::{Output, array, cleared, invalid, output_array, required};
use crate::call::{Call, Form, Work, only};
use crate::client::heirlock_client;
use crate::failure::{Failure, Outcome, boundary, boundary_or, explained};
use crate::handle::{Handle, borrowed, free, owned};
use crate::hold::*;
use crate::lendable::Lendable;
use crate::lock_id::heirlock_lock_id;
use crate::queue::heirlock_queue;
use crate::range::{checked_range, heirlock_range, list_ranges};
use crate::result::{HEIRLOCK_NO_VALUE, HEIRLOCK_UNSUPPORTED, heirlock_result};
use crate::session::Session;

/// As a timeout: wait for as long as it takes.
pub const HEIRLOCK_FOREVER: i64 = -1;
/// As a timeout: wait for nothing but the server's answer, or get `HEIRLOCK_WOULD_BLOCK`. Holders
/// are still recalled, so a lock that they merely cache comes free for a retry.
pub const HEIRLOCK_NOWAIT: i64 = 0;

/// As a flag: ask the server for no more than the range.
pub const HEIRLOCK_LOCK_EXACT: u32 = 1;

/// The bytes in a value block.
pub const HEIRLOCK_VALUE_SIZE: usize = 32;

/// A lock or some of its bytes, held until this is freed or released.
pub struct heirlock_guard {
    guard: Arc<Lendable>,
    session: Arc<Session>,
}

impl heirlock_guard {
    pub(crate) fn new(guard: Guard, session: Arc<Session>) -> Box<Self> {
        Box::new(Self { guard: Arc::new(Lendable::new(guard)), session })
    }
}

impl Handle for heirlock_guard {
    fn check_process(&self) -> Outcome {
        self.session.check_process()
    }
}

/// None is for ever, and zero is no-wait.
pub(crate) fn checked_timeout(timeout_ms: i64) -> Outcome<Option<Duration>> {
    match timeout_ms {
        HEIRLOCK_FOREVER => Ok(None),
        HEIRLOCK_NOWAIT.. => Ok(Some(Duration::from_millis(timeout_ms.unsigned_abs()))),
        _ => Err(invalid(format!("{timeout_ms} is no timeout; for none use HEIRLOCK_FOREVER"))),
    }
}

pub(crate) fn is_exact(flags: u32) -> Outcome<bool> {
    if flags & !HEIRLOCK_LOCK_EXACT != 0 {
        let cause = format_args!("this library knows only HEIRLOCK_LOCK_EXACT, not {flags:#x}");
        return Err(Failure::new(HEIRLOCK_UNSUPPORTED, cause));
    }
    Ok(flags == HEIRLOCK_LOCK_EXACT)
}

/// Takes a lock. `timeout_ms` is positive, `HEIRLOCK_FOREVER` or `HEIRLOCK_NOWAIT`.
///
/// `*guard` is set after `HEIRLOCK_OK` AND AFTER `HEIRLOCK_UNRECOVERED`, which every local user
/// gets until one settles the lock. Local users obey the mode table among themselves, first come
/// first served. Locks are not reentrant.
///
/// Threads: any.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_lock(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    mode: heirlock_mode,
    timeout_ms: i64,
    guard: Option<&'static mut MaybeUninit<Option<Box<heirlock_guard>>>>,
) -> heirlock_result {
    boundary(|| acquire(client, lock, None, mode, timeout_ms, guard, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_lock`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_lock_async(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    mode: heirlock_mode,
    timeout_ms: i64,
    guard: Option<&'static mut MaybeUninit<Option<Box<heirlock_guard>>>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| {
        acquire(client, lock, None, mode, timeout_ms, guard, Form::Queued)?.submit(queue, user)
    })
}

/// As `heirlock_lock`, for some bytes of a lock. The session takes as much around them as is free,
/// and so need not ask again for the next. `flags` is 0 or `HEIRLOCK_LOCK_EXACT`; one that this
/// library does not know gets `HEIRLOCK_UNSUPPORTED`.
///
/// Threads: any.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_lock_range(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    range: heirlock_range,
    mode: heirlock_mode,
    flags: u32,
    timeout_ms: i64,
    guard: Option<&'static mut MaybeUninit<Option<Box<heirlock_guard>>>>,
) -> heirlock_result {
    let part = Some((range, flags));
    boundary(|| acquire(client, lock, part, mode, timeout_ms, guard, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_lock_range`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_lock_range_async(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    range: heirlock_range,
    mode: heirlock_mode,
    flags: u32,
    timeout_ms: i64,
    guard: Option<&'static mut MaybeUninit<Option<Box<heirlock_guard>>>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    let part = Some((range, flags));
    boundary(|| {
        acquire(client, lock, part, mode, timeout_ms, guard, Form::Queued)?.submit(queue, user)
    })
}

/// `part` is a range and its flags, or none for the whole lock.
fn acquire(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    part: Option<(heirlock_range, u32)>,
    mode: heirlock_mode,
    timeout_ms: i64,
    output: Option<Output<Option<Box<heirlock_guard>>>>,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    let output = cleared(output, "guard")?;
    let session = &borrowed(client, "client")?.session;
    let request = session.client.lock(lock, checked_mode(mode)?);
    let request = match part {
        None => request,
        Some((range, flags)) if is_exact(flags)? => request.range(checked_range(range)?).exact(),
        Some((range, _)) => request.range(checked_range(range)?),
    };
    let request = match checked_timeout(timeout_ms)? {
        None => request,
        Some(Duration::ZERO) => request.nowait(),
        Some(timeout) => request.timeout(timeout),
    };
    let owner = session.clone();
    Ok(Call::new(session, async move {
        let answer = form.finish(request, Acquire::wait).await;
        move || {
            let is_recovered = answer.is_ok();
            *output = Some(heirlock_guard::new(answer.or_else(LockError::into_guard)?, owner));
            if is_recovered { Ok(()) } else { Err(Error::Unrecovered(lock.into()).into()) }
        }
    }))
}

/// The fencing token, to send with each read and write, or 0 for NULL. Data cached under a PR, PW
/// or EX guard is still current if a later such guard has the same token.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_token(guard: Option<&heirlock_guard>) -> u64 {
    boundary_or(0, || Some(guard?.guard.token()))
}

/// As `heirlock_client_is_valid`. Call it before serving cached data.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_is_valid(guard: Option<&heirlock_guard>) -> bool {
    boundary_or(false, || Some(guard?.session.client.is_valid()))
}

/// Says what is held, and whether it is recalled, unrecovered or suspect.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_describe(
    guard: Option<&heirlock_guard>,
    hold: Option<&mut MaybeUninit<heirlock_hold>>,
) -> heirlock_result {
    boundary(|| {
        let hold = required(hold, "hold")?;
        with_guard(guard, |guard| {
            let flags = [
                (HEIRLOCK_HOLD_RECALLED, guard.is_recalled()),
                (HEIRLOCK_HOLD_UNRECOVERED, guard.is_unrecovered()),
                (HEIRLOCK_HOLD_SUSPECT, guard.is_suspect()),
            ];
            hold.write(heirlock_hold::new(guard.lock_id(), guard.token(), guard.mode(), &flags));
            Ok(())
        })
    })
}

/// Gives the guard's bytes. The session may hold more.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_range(
    guard: Option<&heirlock_guard>,
    range: Option<&mut MaybeUninit<heirlock_range>>,
) -> heirlock_result {
    boundary(|| {
        required(range, "range")?.write(with_guard(guard, |guard| Ok(guard.range()))?.into());
        Ok(())
    })
}

/// Lists the guard's bytes that are marked (see `HEIRLOCK_HOLD_UNRECOVERED`), in order. It sets
/// `*count` to the number of ranges, and writes as many as `capacity` allows.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_guard_unrecovered_ranges(
    guard: Option<&heirlock_guard>,
    ranges: *mut heirlock_range,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> heirlock_result {
    let find = || with_guard(guard, |guard| Ok(guard.unrecovered_ranges()));
    // SAFETY: the header asks for such an array.
    unsafe { list_ranges(ranges, capacity, count, find) }
}

/// Cuts a guard in two, so that each part can be freed, downgraded or upgraded alone. It keeps the
/// bytes below `at`, and `*rest` has the others. Unless both parts would have some, the result is
/// `HEIRLOCK_INVALID_ARGUMENT` and the guard is unchanged.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_split(
    guard: Option<&heirlock_guard>,
    at: u64,
    rest: Option<&mut MaybeUninit<Option<Box<heirlock_guard>>>>,
) -> heirlock_result {
    boundary(|| {
        let rest = cleared(rest, "rest")?;
        let heirlock_guard { guard, session } = borrowed(guard, "guard")?;
        let upper = guard.with(|guard| Ok(guard.split_off(at)?))?;
        *rest = Some(heirlock_guard::new(upper, session.clone()));
        Ok(())
    })
}

/// Waits until the guard is recalled (see `HEIRLOCK_HOLD_RECALLED`), or the lock has no guard left
/// in this session. The guard may be upgraded or freed while the non-blocking form waits.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_await_recall(guard: Option<&heirlock_guard>) -> heirlock_result {
    boundary(|| await_recall(guard)?.wait())
}

/// The non-blocking form of `heirlock_guard_await_recall`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_await_recall_async(
    guard: Option<&heirlock_guard>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| await_recall(guard)?.submit(queue, user))
}

fn await_recall(guard: Option<&heirlock_guard>) -> Outcome<Call<impl Work + use<>>> {
    let heirlock_guard { guard, session } = borrowed(guard, "guard")?;
    let recalled = guard.with(|guard| Ok(guard.recalled()))?;
    Ok(Call::new(session, async {
        recalled.await;
        only(Outcome::Ok(()))
    }))
}

/// Copies the value block, as of the server's grant or as set here since, into the
/// `HEIRLOCK_VALUE_SIZE` bytes at `value`. If it is invalid, the result is `HEIRLOCK_NO_VALUE`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_guard_value(
    guard: Option<&heirlock_guard>,
    value: *mut u8,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for that many bytes.
        let output = unsafe { output_array(value, HEIRLOCK_VALUE_SIZE, "value") }?;
        let missing = || Failure::new(HEIRLOCK_NO_VALUE, "the lock's value block is invalid");
        let value = with_guard(guard, |guard| guard.value().ok_or_else(missing))?;
        output.iter_mut().zip(value).for_each(|(output, byte)| _ = output.write(byte));
        Ok(())
    })
}

/// Sets the value block from the `HEIRLOCK_VALUE_SIZE` bytes at `value`. It takes a PW or EX guard
/// on the whole lock: one on a range gets `HEIRLOCK_INVALID_ARGUMENT`. Local users see it at once,
/// and the server when the hold is next released or downgraded.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_guard_set_value(
    guard: Option<&heirlock_guard>,
    value: *const u8,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for that many bytes.
        let value = unsafe { array(value, HEIRLOCK_VALUE_SIZE, "value") }?;
        let value = value.try_into().expect("it has the size of a value block");
        with_guard(guard, |guard| Ok(guard.set_value(value)?))
    })
}

/// Vouches that the data under this guard is whole again, which clears its marks for everyone. It
/// takes a PW or EX guard, which stays held. The server is told at once and without a flush, so
/// make the repair durable first.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_settle(guard: Option<&heirlock_guard>) -> heirlock_result {
    boundary(|| with_guard(guard, |guard| Ok(guard.settle()?)))
}

/// Moves to a stronger mode without letting go. The token may rise. After `HEIRLOCK_OK` and
/// `HEIRLOCK_UNRECOVERED` the guard is upgraded; after any other result it is unchanged.
///
/// Meanwhile the old mode is held, `heirlock_guard_token` and `heirlock_guard_is_valid` work, and
/// other calls on the guard get `HEIRLOCK_BUSY`. It may be freed while the non-blocking form
/// waits, and then unlocks when the upgrade ends.
///
/// Threads: any.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_upgrade(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
    timeout_ms: i64,
) -> heirlock_result {
    boundary(|| upgrade(guard, mode, timeout_ms, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_guard_upgrade`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_upgrade_async(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
    timeout_ms: i64,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| upgrade(guard, mode, timeout_ms, Form::Queued)?.submit(queue, user))
}

fn upgrade(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
    timeout_ms: i64,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    let heirlock_guard { guard, session } = borrowed(guard, "guard")?;
    let (mode, timeout) = (checked_mode(mode)?, checked_timeout(timeout_ms)?);
    let mut loan = guard.lend()?;
    Ok(Call::new(session, async move {
        let request = loan.guard().upgrade(mode);
        let request = match timeout {
            None => request,
            Some(Duration::ZERO) => request.nowait(),
            Some(timeout) => request.timeout(timeout),
        };
        only(form.finish(request, Upgrade::wait).await)
    }))
}

/// Moves to a weaker mode, at once. The session's hold follows, after a flush, as soon as another
/// session wants what this makes room for; with `HEIRLOCK_OPTION_NO_CACHE`, without waiting for that.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_downgrade(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
) -> heirlock_result {
    boundary(|| with_guard(guard, |guard| Ok(guard.downgrade(checked_mode(mode)?)?)))
}

/// Downgrades, and has the session's hold follow now, as far as its other guards allow. It waits
/// for the hooks and the server's confirmation, so another session's `HEIRLOCK_NOWAIT` then finds
/// the room. The guard has the new mode from the start, and may be used or freed while the
/// non-blocking form waits. After `HEIRLOCK_FLUSH_FAILED` the retries go on.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_downgrade_confirmed(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
) -> heirlock_result {
    boundary(|| downgrade(guard, mode, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_guard_downgrade_confirmed`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_downgrade_confirmed_async(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| downgrade(guard, mode, Form::Queued)?.submit(queue, user))
}

fn downgrade(
    guard: Option<&heirlock_guard>,
    mode: heirlock_mode,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    let heirlock_guard { guard, session } = borrowed(guard, "guard")?;
    let (mode, guard) = (checked_mode(mode)?, guard.clone());
    Ok(Call::new(session, async move {
        let started = guard.with(|guard| Ok(guard.downgrade_confirmed(mode)));
        // Or freeing the handle would not unlock until the answer was taken.
        drop(guard);
        only(match started {
            Ok(confirmed) => form.finish(confirmed, Pending::wait).await.map_err(Failure::from),
            Err(busy) => Err(busy),
        })
    }))
}

/// Flushes a cached lock and lowers it to PR, so that a failure of this session does not mark it.
/// What was cached stays valid, and writing again takes a new grant. It waits for the server's
/// confirmation, even if the lock is not held in PW or EX and there is nothing to do.
///
/// While such a hold has a CW, PW or EX guard, the result is `HEIRLOCK_WOULD_BLOCK`. After
/// `HEIRLOCK_FLUSH_FAILED` the retries go on.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_clean(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
) -> heirlock_result {
    boundary(|| clean(client, lock, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_clean`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_clean_async(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| clean(client, lock, Form::Queued)?.submit(queue, user))
}

fn clean(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    let session = &borrowed(client, "client")?.session;
    let client = session.client.clone();
    Ok(Call::new(session, async move {
        let answer = form.finish(client.clean(lock), Pending::wait).await;
        let in_use = "the lock has a cw, pw or ex guard; free or downgrade that first";
        only(explained(answer, Refusal::WouldBlock, in_use))
    }))
}

/// Frees the guard, WHATEVER THE RESULT, and gives the lock back to the server rather than caching
/// it. It waits for the flush and the server's confirmation, unless others in this session use or
/// await the lock: then the last of them gives it back.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_release(guard: Option<Box<heirlock_guard>>) -> heirlock_result {
    boundary(|| release(guard, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_guard_release`.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_release_async(
    guard: Option<Box<heirlock_guard>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| release(guard, Form::Queued)?.submit(queue, user))
}

fn release(guard: Option<Box<heirlock_guard>>, form: Form) -> Outcome<Call<impl Work + use<>>> {
    let handle = owned(guard, "guard")?;
    let guard = handle.guard.take()?;
    Ok(Call::new(&handle.session, async move {
        only(form.finish(guard.release(), Pending::wait).await)
    }))
}

/// Unlocks. The session keeps the lock cached until it is recalled or evicted.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_guard_free(guard: Option<Box<heirlock_guard>>) {
    free(guard);
}

fn with_guard<T>(
    guard: Option<&heirlock_guard>,
    action: impl FnOnce(&mut Guard) -> Outcome<T>,
) -> Outcome<T> {
    borrowed(guard, "guard")?.guard.with(action)
}

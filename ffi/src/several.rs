//! Taking several locks at once.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use heirlock::{AcquireAll, Guard, LockAllError, LockId};

use crate::argument::{array, output_array};
use crate::call::{Call, Form, Work};
use crate::client::heirlock_client;
use crate::failure::{Failure, Outcome, boundary};
use crate::guard::{checked_timeout, heirlock_guard, is_exact};
use crate::handle::borrowed;
use crate::hold::{checked_mode, heirlock_mode};
use crate::lock_id::heirlock_lock_id;
use crate::queue::heirlock_queue;
use crate::range::{checked_range, heirlock_range};
use crate::result::{HEIRLOCK_UNRECOVERED, heirlock_result};

/// One of the locks of `heirlock_lock_all`.
#[repr(C)]
#[allow(missing_docs)]
pub struct heirlock_wanted {
    pub lock: heirlock_lock_id,
    pub range: heirlock_range,
    pub mode: heirlock_mode,
}

/// Takes `count` locks or ranges, all or none. No two such calls can deadlock, and one that meets
/// nobody takes one round trip. `flags` and `timeout_ms` are as for `heirlock_lock_range`, and the
/// timeout is for all together.
///
/// `guards[i]` is the guard for `wanted[i]`, after `HEIRLOCK_OK` AND AFTER `HEIRLOCK_UNRECOVERED`;
/// `heirlock_guard_describe` says which need repair. Entries for one lock are joined, from the
/// first byte to the last and in the weakest mode that covers them. The first of them gets the
/// guard, and the others NULL: where a lock may be named twice, use the earlier entry's guard. It
/// covers the gaps too, and settling it vouches for them, so repair all of its unrecovered ranges.
///
/// Threads: any.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_lock_all(
    client: Option<&heirlock_client>,
    wanted: *const heirlock_wanted,
    count: usize,
    flags: u32,
    timeout_ms: i64,
    guards: *mut Option<Box<heirlock_guard>>,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { lock_all(client, wanted, count, flags, timeout_ms, guards, Form::Blocking) }?
            .wait()
    })
}

/// The non-blocking form of `heirlock_lock_all`. It moves on from one lock to the next within
/// `heirlock_queue_next`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_lock_all_async(
    client: Option<&heirlock_client>,
    wanted: *const heirlock_wanted,
    count: usize,
    flags: u32,
    timeout_ms: i64,
    guards: *mut Option<Box<heirlock_guard>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { lock_all(client, wanted, count, flags, timeout_ms, guards, Form::Queued) }?
            .submit(queue, user)
    })
}

/// # Safety
/// Each array is null or has `count` elements. `outputs` is left alone until the call is over.
unsafe fn lock_all(
    client: Option<&heirlock_client>,
    wanted: *const heirlock_wanted,
    count: usize,
    flags: u32,
    timeout_ms: i64,
    outputs: *mut Option<Box<heirlock_guard>>,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    // SAFETY: the caller vouches for it.
    let outputs = unsafe { output_array(outputs, count, "guards") }?;
    outputs.fill_with(|| MaybeUninit::new(None));
    // SAFETY: the caller vouches for it.
    let wanted = unsafe { array(wanted, count, "wanted") }?;
    let session = &borrowed(client, "client")?.session;
    let checked =
        wanted.iter().map(|it| Ok((it.lock, checked_mode(it.mode)?, checked_range(it.range)?)));
    let request = session.client.lock_all(checked.collect::<Outcome<Vec<_>>>()?);
    let request = if is_exact(flags)? { request.exact() } else { request };
    let request = match checked_timeout(timeout_ms)? {
        None => request,
        Some(Duration::ZERO) => request.nowait(),
        Some(timeout) => request.timeout(timeout),
    };
    let (places, owner) = (places(wanted), session.clone());
    Ok(Call::new(session, async move {
        let answer = form.finish(request, AcquireAll::wait).await;
        move || {
            let unrecovered = answer.as_ref().err().map(ToString::to_string);
            let guards: Vec<Guard> = answer.or_else(LockAllError::into_guards)?;
            for (guard, place) in guards.into_iter().zip(places) {
                outputs[place].write(Some(heirlock_guard::new(guard, owner.clone())));
            }
            unrecovered.map_or(Ok(()), |cause| Err(Failure::new(HEIRLOCK_UNRECOVERED, cause)))
        }
    }))
}

/// Where each lock is first named, in rising order, which is the order of the guards.
fn places(wanted: &[heirlock_wanted]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..wanted.len());
    places.sort_by_key(|&at| LockId::from(wanted[at].lock));
    places.dedup_by_key(|&mut at| LockId::from(wanted[at].lock));
    places.sort_unstable();
    places
}

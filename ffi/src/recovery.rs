//! A backup's calls: claims, verdicts and inherited holds.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use heirlock::{ByteRange, Inherited, Pending, SessionId};

use crate::argument::{Output, array, cleared, output_array, required};
use crate::call::{Call, Form, Work, only};
use crate::client::{command, heirlock_client};
use crate::failure::{Outcome, boundary, boundary_or, refusal_code};
use crate::handle::{Handle, borrowed, free, owned};
use crate::hold::{HEIRLOCK_HOLD_RECALLED, HEIRLOCK_HOLD_UNVERIFIED, heirlock_hold};
use crate::lock_id::heirlock_lock_id;
use crate::queue::heirlock_queue;
use crate::range::{checked_range, heirlock_range, list_ranges};
use crate::result::{HEIRLOCK_OK, heirlock_result};
use crate::session::Session;

/// A failed session's hold, taken over by its backup. Flush that session's data under it, write
/// nothing new, then settle it. The flush hook is not called for it.
pub struct heirlock_inherited {
    hold: Inherited,
    session: Arc<Session>,
}

impl Handle for heirlock_inherited {
    fn check_process(&self) -> Outcome {
        self.session.check_process()
    }
}

/// As the backup of `session`, takes over its hold on a lock, ahead of every waiter. If that
/// session has not failed yet, the claim waits until it does. The refusals are
/// `HEIRLOCK_NOT_BACKUP`, `HEIRLOCK_NOT_HELD`, `HEIRLOCK_TOO_LATE` and `HEIRLOCK_LIMIT`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_claim(
    client: Option<&heirlock_client>,
    session: u64,
    lock: heirlock_lock_id,
    inherited: Option<&'static mut MaybeUninit<Option<Box<heirlock_inherited>>>>,
) -> heirlock_result {
    boundary(|| claim(client, session, lock, inherited)?.wait())
}

/// The non-blocking form of `heirlock_claim`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_claim_async(
    client: Option<&heirlock_client>,
    session: u64,
    lock: heirlock_lock_id,
    inherited: Option<&'static mut MaybeUninit<Option<Box<heirlock_inherited>>>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| claim(client, session, lock, inherited)?.submit(queue, user))
}

fn claim(
    client: Option<&heirlock_client>,
    failed: u64,
    lock: heirlock_lock_id,
    output: Option<Output<Option<Box<heirlock_inherited>>>>,
) -> Outcome<Call<impl Work + use<>>> {
    let output = cleared(output, "inherited")?;
    let session = &borrowed(client, "client")?.session;
    let owner = session.clone();
    Ok(Call::new(session, async move {
        let answer = owner.client.claim(SessionId::new(failed), lock).await;
        move || {
            *output = Some(Box::new(heirlock_inherited { hold: answer?, session: owner }));
            Ok(())
        }
    }))
}

/// Claims `count` locks. `HEIRLOCK_OK` means that every claim was answered: `results[i]` is what
/// `heirlock_claim` would have returned for `locks[i]`, and `inherited[i]` its hold or NULL. After
/// any other result nothing is held, and `results` is unchanged.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_claim_all(
    client: Option<&heirlock_client>,
    session: u64,
    locks: *const heirlock_lock_id,
    count: usize,
    inherited: *mut Option<Box<heirlock_inherited>>,
    results: *mut heirlock_result,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { claim_all(client, session, locks, None, count, inherited, results) }?.wait()
    })
}

/// The non-blocking form of `heirlock_claim_all`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_claim_all_async(
    client: Option<&heirlock_client>,
    session: u64,
    locks: *const heirlock_lock_id,
    count: usize,
    inherited: *mut Option<Box<heirlock_inherited>>,
    results: *mut heirlock_result,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { claim_all(client, session, locks, None, count, inherited, results) }?
            .submit(queue, user)
    })
}

/// As `heirlock_claim_all`, for `ranges[i]` of `locks[i]`. Each inherits exactly what `session` had
/// of it: see `heirlock_inherited_ranges` and `heirlock_inherited_too_late`. But a claim of the
/// whole lock is a plain claim, which gets `HEIRLOCK_TOO_LATE` if any byte is too late.
///
/// Equal claims share a hold. One that otherwise overlaps a claim or a hold from that session gets
/// `HEIRLOCK_OVERLAP`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_claim_ranges(
    client: Option<&heirlock_client>,
    session: u64,
    locks: *const heirlock_lock_id,
    ranges: *const heirlock_range,
    count: usize,
    inherited: *mut Option<Box<heirlock_inherited>>,
    results: *mut heirlock_result,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { claim_all(client, session, locks, Some(ranges), count, inherited, results) }?
            .wait()
    })
}

/// The non-blocking form of `heirlock_claim_ranges`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_claim_ranges_async(
    client: Option<&heirlock_client>,
    session: u64,
    locks: *const heirlock_lock_id,
    ranges: *const heirlock_range,
    count: usize,
    inherited: *mut Option<Box<heirlock_inherited>>,
    results: *mut heirlock_result,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for such arrays.
        unsafe { claim_all(client, session, locks, Some(ranges), count, inherited, results) }?
            .submit(queue, user)
    })
}

/// Without `ranges` it claims whole locks.
///
/// # Safety
/// Each array is null or has `count` elements. The outputs are left alone until the call is over.
unsafe fn claim_all(
    client: Option<&heirlock_client>,
    failed: u64,
    locks: *const heirlock_lock_id,
    ranges: Option<*const heirlock_range>,
    count: usize,
    inherited: *mut Option<Box<heirlock_inherited>>,
    results: *mut heirlock_result,
) -> Outcome<Call<impl Work + use<>>> {
    // SAFETY: the caller vouches for it.
    let inherited = unsafe { output_array(inherited, count, "inherited") }?;
    inherited.fill_with(|| MaybeUninit::new(None));
    // SAFETY: the caller vouches for both.
    let (locks, results) = unsafe {
        (array(locks, count, "locks")?.to_vec(), output_array(results, count, "results")?)
    };
    let ranges = match ranges {
        None => vec![ByteRange::WHOLE; count],
        Some(ranges) => {
            // SAFETY: the caller vouches for it.
            let ranges = unsafe { array(ranges, count, "ranges") }?;
            ranges.iter().copied().map(checked_range).collect::<Outcome<_>>()?
        }
    };
    let session = &borrowed(client, "client")?.session;
    let owner = session.clone();
    Ok(Call::new(session, async move {
        let answers =
            owner.client.claim_ranges(SessionId::new(failed), locks.into_iter().zip(ranges)).await;
        move || {
            for ((_, answer), (handle, result)) in
                answers?.into_iter().zip(inherited.iter_mut().zip(results))
            {
                result.write(answer.as_ref().map_or_else(|&it| refusal_code(it), |_| HEIRLOCK_OK));
                let wrap = |hold| Box::new(heirlock_inherited { hold, session: owner.clone() });
                handle.write(answer.ok().map(wrap));
            }
            Ok(())
        }
    }))
}

/// Vouches that this node's mirror of `session` is unbroken since it was named, and that it has
/// claimed every lock that it has data for. That ends the recovery period, and clears the marks on
/// the unclaimed locks.
///
/// It waits for the claims under way, and gets `HEIRLOCK_CANCELLED`, `HEIRLOCK_LIMIT` or
/// `HEIRLOCK_OVERLAP` if one of them does. A claim that got one of the last two earlier is undecided
/// too: repeat it after `HEIRLOCK_LIMIT`, claim its other bytes after `HEIRLOCK_OVERLAP`, or give up.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_done(client: Option<&heirlock_client>, session: u64) -> heirlock_result {
    boundary(|| command(client, move |it| it.done(SessionId::new(session)))?.wait())
}

/// The non-blocking form of `heirlock_done`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_done_async(
    client: Option<&heirlock_client>,
    session: u64,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| command(client, move |it| it.done(SessionId::new(session)))?.submit(queue, user))
}

/// Ends the recovery period of `session`, but vouches for nothing: the unclaimed locks stay marked.
/// Say this if the mirror was ever broken or lost.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_give_up(
    client: Option<&heirlock_client>,
    session: u64,
) -> heirlock_result {
    boundary(|| command(client, move |it| it.give_up(SessionId::new(session)))?.wait())
}

/// The non-blocking form of `heirlock_give_up`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_give_up_async(
    client: Option<&heirlock_client>,
    session: u64,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| command(client, move |it| it.give_up(SessionId::new(session)))?.submit(queue, user))
}

/// The fencing token, which is higher than the failed session's, or 0 for NULL.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_token(inherited: Option<&heirlock_inherited>) -> u64 {
    boundary_or(0, || Some(inherited?.hold.token().get()))
}

/// As `heirlock_client_is_valid`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_is_valid(inherited: Option<&heirlock_inherited>) -> bool {
    boundary_or(false, || Some(inherited?.hold.is_valid()))
}

/// Says what is held, and whether it is recalled or unverified. Flush recalled holds first.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_describe(
    inherited: Option<&heirlock_inherited>,
    hold: Option<&mut MaybeUninit<heirlock_hold>>,
) -> heirlock_result {
    boundary(|| {
        let (output, hold) = (required(hold, "hold")?, &borrowed(inherited, "inherited")?.hold);
        let flags = [
            (HEIRLOCK_HOLD_RECALLED, hold.is_recalled()),
            (HEIRLOCK_HOLD_UNVERIFIED, hold.is_unverified()),
        ];
        output.write(heirlock_hold::new(hold.lock_id(), hold.token(), hold.mode(), &flags));
        Ok(())
    })
}

/// Lists the bytes that were inherited, in order: what the failed session had of those claimed.
/// Flush only these. It sets `*count` to the number of ranges, which is 0 once the session has
/// ended, and writes as many as `capacity` allows.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_inherited_ranges(
    inherited: Option<&heirlock_inherited>,
    ranges: *mut heirlock_range,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> heirlock_result {
    let find = || Ok(borrowed(inherited, "inherited")?.hold.ranges());
    // SAFETY: the header asks for such an array.
    unsafe { list_ranges(ranges, capacity, count, find) }
}

/// Likewise lists the bytes of a claimed range that had been handed on already. Write nothing
/// there, and report the loss.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_inherited_too_late(
    inherited: Option<&heirlock_inherited>,
    ranges: *mut heirlock_range,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> heirlock_result {
    let find = || Ok(borrowed(inherited, "inherited")?.hold.too_late());
    // SAFETY: the header asks for such an array.
    unsafe { list_ranges(ranges, capacity, count, find) }
}

/// Vouches that storage has all of the failed session's data for this lock, releases it, and waits
/// for the server to confirm. It frees the handle, WHATEVER THE RESULT.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_release_settled(
    inherited: Option<Box<heirlock_inherited>>,
) -> heirlock_result {
    boundary(|| settle(inherited, Form::Blocking)?.wait())
}

/// The non-blocking form of `heirlock_inherited_release_settled`.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_release_settled_async(
    inherited: Option<Box<heirlock_inherited>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| settle(inherited, Form::Queued)?.submit(queue, user))
}

fn settle(
    inherited: Option<Box<heirlock_inherited>>,
    form: Form,
) -> Outcome<Call<impl Work + use<>>> {
    let heirlock_inherited { hold, session } = *owned(inherited, "inherited")?;
    Ok(Call::new(&session, async move {
        only(form.finish(hold.release_settled(), Pending::wait).await)
    }))
}

/// Releases the lock UNSETTLED: it stays marked, and later grants are unrecovered.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inherited_free(inherited: Option<Box<heirlock_inherited>>) {
    free(inherited);
}

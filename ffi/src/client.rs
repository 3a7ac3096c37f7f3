//! A session's life: joining, changing its backup, and ending.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use heirlock::{Client, Error, Refusal};

use crate::argument::{Output, cleared};
use crate::call::{Call, Work, only};
use crate::connecting;
use crate::failure::{Outcome, boundary, boundary_or, explained};
use crate::handle::{Handle, borrowed, free};
use crate::options::{self, checked_backup, heirlock_backup, heirlock_options, within};
use crate::queue::heirlock_queue;
use crate::result::heirlock_result;
use crate::session::Session;

/// One session, for any number of threads. A thread of its own renews the lease and mends broken
/// connections.
pub struct heirlock_client {
    pub(crate) session: Arc<Session>,
}

impl Handle for heirlock_client {
    fn check_process(&self) -> Outcome {
        self.session.check_process()
    }
}

/// Names a cluster. Its halves, as 16 hexadecimal digits each, are what `heirlock status` shows.
#[repr(C)]
#[allow(missing_docs)]
pub struct heirlock_cluster_id {
    pub high: u64,
    pub low: u64,
}

/// Joins, and waits until the session is ready. The options and their strings are copied, and the
/// key file is read, before either form returns.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_connect(
    options: *const heirlock_options,
    client: Option<&'static mut MaybeUninit<Option<Box<heirlock_client>>>>,
) -> heirlock_result {
    // SAFETY: the header asks for such options.
    boundary(|| unsafe { connect(options, client) }?.wait())
}

/// The non-blocking form of `heirlock_connect`, which `heirlock_queue_cancel` can call off.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_connect_async(
    options: *const heirlock_options,
    client: Option<&'static mut MaybeUninit<Option<Box<heirlock_client>>>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    // SAFETY: the header asks for such options.
    boundary(|| unsafe { connect(options, client) }?.submit(queue, user))
}

/// # Safety
/// As [`options::builder`].
unsafe fn connect(
    options: *const heirlock_options,
    client: Option<Output<Option<Box<heirlock_client>>>>,
) -> Outcome<Call<impl Work + use<>>> {
    let client = cleared(client, "client")?;
    // SAFETY: the caller vouches for them.
    let (builder, limits) = unsafe { options::builder(options) }?;
    let work = async move {
        let session = connecting::connect(builder, limits).await;
        move || {
            *client = Some(Box::new(heirlock_client { session: Arc::new(session?) }));
            Ok(())
        }
    };
    Ok(Call { work, session: None })
}

/// This session's node, or 0 for NULL.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_client_node(client: Option<&heirlock_client>) -> u32 {
    boundary_or(0, || Some(client?.session.client.node()))
}

/// This session's id, which its backup needs for claims, or 0 for NULL.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_client_session(client: Option<&heirlock_client>) -> u64 {
    boundary_or(0, || Some(client?.session.client.session().get()))
}

/// The cluster's id, or zeros for NULL. It stays the same across restarts and failovers, so a host
/// can store it to notice that it has been pointed at another cluster.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_client_cluster(client: Option<&heirlock_client>) -> heirlock_cluster_id {
    let id = boundary_or(0, || Some(client?.session.client.cluster()));
    heirlock_cluster_id { high: (id >> 64) as u64, low: id as u64 }
}

/// Whether the session's locks can be trusted at this instant: false in jeopardy, after the
/// session's end, and for NULL. It reads the clock, so it is right even just after a pause.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_client_is_valid(client: Option<&heirlock_client>) -> bool {
    boundary_or(false, || Some(client?.session.client.is_valid()))
}

/// Changes this session's backup, and waits until that is durable. While one change is under way,
/// another gets `HEIRLOCK_BUSY`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_set_backup(
    client: Option<&heirlock_client>,
    backup: heirlock_backup,
) -> heirlock_result {
    boundary(|| set_backup(client, backup)?.wait())
}

/// The non-blocking form of `heirlock_set_backup`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_set_backup_async(
    client: Option<&heirlock_client>,
    backup: heirlock_backup,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| set_backup(client, backup)?.submit(queue, user))
}

fn set_backup(
    client: Option<&heirlock_client>,
    backup: heirlock_backup,
) -> Outcome<Call<impl Work + use<>>> {
    let backup = checked_backup(backup)?;
    command(client, move |client| client.set_backup(backup))
}

/// Ends the session cleanly. It refuses requests, recalls the guards and inherited holds, WAITS
/// UNTIL ALL ARE FREED, flushes, releases, and has the server confirm. With no server in reach it
/// waits for one, or for `close_limit_ms`. The client must still be freed.
///
/// A lock or claim that was won but is still in a queue counts as a guard, so the thread that
/// takes the completions must use the non-blocking form.
///
/// After `HEIRLOCK_FLUSH_FAILED` or `HEIRLOCK_TIMEOUT` the session lives on and keeps closing.
/// Close again to go on waiting, or abandon it to leave the data to the backup.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_close(client: Option<&heirlock_client>) -> heirlock_result {
    boundary(|| close(client)?.wait())
}

/// The non-blocking form of `heirlock_close`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_close_async(
    client: Option<&heirlock_client>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| close(client)?.submit(queue, user))
}

fn close(client: Option<&heirlock_client>) -> Outcome<Call<impl Work + use<>>> {
    let session = &borrowed(client, "client")?.session;
    let (client, limit) = (session.client.clone(), session.limits.close);
    Ok(Call::new(session, async move {
        let late = "the session is still closing after `close_limit_ms`; free its guards and \
                    close again, or abandon it";
        only(explained(within(client.close(), limit).await, Refusal::Timeout, late))
    }))
}

/// Fails the session now, so that its backup need not wait for the lease. Stop writing first,
/// flushes included. Guards are invalid from this call on, and nothing more is flushed. With no
/// server in reach it waits for one, or for `abandon_limit_ms`. The client must still be freed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_abandon(client: Option<&heirlock_client>) -> heirlock_result {
    boundary(|| abandon(client)?.wait())
}

/// The non-blocking form of `heirlock_abandon`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_abandon_async(
    client: Option<&heirlock_client>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| abandon(client)?.submit(queue, user))
}

fn abandon(client: Option<&heirlock_client>) -> Outcome<Call<impl Work + use<>>> {
    let session = &borrowed(client, "client")?.session;
    let (client, limit) = (session.client.clone(), session.limits.abandon);
    Ok(Call::new(session, async move {
        let answer = match (client.abandon(), limit) {
            (ended, Some(limit)) => ended.timeout(limit).await,
            (ended, None) => {
                ended.await;
                Ok(())
            }
        };
        let late = "no server has answered within `abandon_limit_ms`; free the client, and the \
                    session fails when its lease runs out";
        only(explained(answer, Refusal::Timeout, late))
    }))
}

/// Frees the handle. The session runs on while it has a guard, an inherited hold or an operation
/// in a queue. Whichever call frees the last of all these stops the client's threads and waits for
/// them, and so for a flush or invalidation hook that is running. After that neither is called.
///
/// So hold no mutex that a hook takes. A hook that uses this handle or a queue counts as another
/// call on it: unless `heirlock_close` has succeeded, stop it from doing so before you free either.
///
/// A session that is stopped without `heirlock_close` fails when its lease runs out.
///
/// Threads: any, once no other call uses this handle.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_client_free(client: Option<Box<heirlock_client>>) {
    free(client);
}

/// A call on a client that has no outputs.
pub(crate) fn command<F, S>(
    client: Option<&heirlock_client>,
    start: S,
) -> Outcome<Call<impl Work + use<F, S>>>
where
    S: FnOnce(&Client) -> F + Send + 'static,
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let session = &borrowed(client, "client")?.session;
    let client = session.client.clone();
    Ok(Call::new(session, async move { only(start(&client).await) }))
}

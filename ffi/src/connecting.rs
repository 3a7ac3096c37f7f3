//! Joins on a thread of its own, since the client's connect only blocks.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::{io, ptr, thread};

use heirlock::ClientBuilder;

use crate::failure::{Outcome, catching};
use crate::session::Session;

#[derive(Default)]
struct Handover {
    session: Option<Outcome<Session>>,
    waker: Option<Waker>,
}

/// Dropping the future leaves the thread to finish, and to drop the session.
pub async fn connect(builder: ClientBuilder) -> Outcome<Session> {
    let handover = Arc::new(Mutex::new(Handover::default()));
    let theirs = handover.clone();
    let thread = spawn_without_signals(move || {
        let session = catching(|| Ok(Session::new(builder.connect_with_threads()?)));
        let mut handover = theirs.lock().unwrap();
        handover.session = Some(session);
        handover.waker.take().into_iter().for_each(Waker::wake);
    })?;
    let session = poll_fn(|context| {
        let mut handover = handover.lock().unwrap();
        handover.waker = Some(context.waker().clone());
        handover.session.take().map_or(Poll::Pending, Poll::Ready)
    })
    .await;
    let _ = thread.join();
    session
}

/// The client's threads inherit the mask, so none of them takes a signal meant for the host.
fn spawn_without_signals(
    body: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are ours, and `sigfillset` initialises the one that is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // Blocked, a fault in the flush hook would bypass the host's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name("heirlock-join".into()).spawn(body);
    // SAFETY: the call above, whose arguments were valid, has initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

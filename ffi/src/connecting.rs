//! Joins on a thread of its own, since the client's connect only blocks.

use std::mem::MaybeUninit;
use std::{io, ptr, thread};

use heirlock::ClientBuilder;

use crate::failure::{Outcome, catching};
use crate::session::Session;

/// Dropping the future leaves the thread to finish, and to drop the session.
pub async fn connect(builder: ClientBuilder) -> Outcome<Session> {
    let (sender, session) = futures_channel::oneshot::channel();
    let thread = spawn_without_signals(move || {
        let _ = sender.send(catching(|| Ok(Session::new(builder.connect_with_threads()?))));
    })?;
    let session = session.await.expect("the thread catches its panics");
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

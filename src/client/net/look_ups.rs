//! Looks names up, each on a thread of its own, since the resolver may take any time.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::{io, ptr, thread};

use super::resolve::look_up;
use crate::client::core::{LookedUp, Session};
use crate::doorbell::Doorbell;

pub struct LookUps {
    /// It rings for each answer.
    pub bell: Doorbell,
    under_way: Vec<(String, Arc<OnceLock<LookedUp>>)>,
}

impl LookUps {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bell: Doorbell::new()?, under_way: Vec::new() })
    }

    /// Hands the session the answers that have come, and starts the look-ups that it wants.
    pub fn serve(&mut self, session: &mut Session) {
        self.under_way.retain(|(host, answer)| {
            answer.get().map(|answer| session.handle_look_up(host, answer.clone())).is_none()
        });
        while let Some(host) = session.take_wish_for_look_up() {
            let answer = Arc::new(OnceLock::new());
            self.under_way.push((host.clone(), answer.clone()));
            let bell = self.bell.clone();
            let reply = move |looked_up| {
                answer.get_or_init(|| looked_up);
                bell.ring();
            };
            let its_reply = reply.clone();
            if let Err(error) = spawn_without_signals(move || its_reply(look_up(&host))) {
                reply(Err(format!("cannot start a thread for the look-up: {error}")));
            }
        }
    }
}

/// It takes no signal that is meant for the host. Nobody waits for it: a look-up cannot be stopped.
fn spawn_without_signals(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are ours, and `sigfillset` initialises the one that is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // Blocked, a fault would bypass the host's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name("heirlock-name".into()).spawn(body);
    // SAFETY: the call above, whose arguments were valid, has initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map(drop)
}

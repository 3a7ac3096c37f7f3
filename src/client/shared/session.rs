//! What a session's threads share, and the one way in.

use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::state::State;
use crate::client::Error;
use crate::doorbell::Doorbell;
use crate::model::Time;

pub struct Session {
    state: Mutex<State>,
    /// A copy of the state's, so that a guard can check it without the mutex.
    valid_until: AtomicU64,
    pub doorbell: Doorbell,
}

impl Session {
    pub fn new(state: State) -> io::Result<Self> {
        Ok(Self {
            valid_until: AtomicU64::new(state.valid_until().0),
            state: Mutex::new(state),
            doorbell: Doorbell::new()?,
        })
    }

    /// Changes the state, then, with the mutex free again, wakes whoever the change concerns.
    pub fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock().unwrap_or_else(|poisoned| {
            // A state that broke an invariant may believe in locks that it does not hold.
            let mut state = poisoned.into_inner();
            state.end(Error::Lost);
            state
        });
        let result = change(&mut state);
        if self.valid_until.load(Ordering::Relaxed) != state.valid_until().0 {
            self.valid_until.store(state.valid_until().0, Ordering::Release);
        }
        let (ring, woken) = (state.take_driver_call(), state.take_woken());
        drop(state);
        if ring {
            self.doorbell.ring();
        }
        if let Some(woken) = woken {
            woken.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// For a change that concerns no other thread. Where it cannot be made, use [`with`](Self::with).
    #[inline(always)]
    pub fn quietly<R>(&self, change: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        change(&mut *self.state.lock().ok()?)
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        // The clock is read last, so that a pause between the two errs towards invalid.
        let valid_until = Time(self.valid_until.load(Ordering::Acquire));
        Time::now() < valid_until
    }
}

/// The application's interest in a session, shared by its clients, guards and futures. The
/// library's own threads have none, so they stop when it goes.
pub struct Handle(pub Arc<Session>);

impl Deref for Handle {
    type Target = Session;

    #[inline]
    fn deref(&self) -> &Session {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.with(|state| state.end(Error::Lost));
    }
}

//! A guard that an upgrade can borrow while C still has its handle.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use heirlock::Guard;

use crate::failure::{Failure, Outcome};
use crate::result::HEIRLOCK_BUSY;

pub struct Lendable {
    guard: Mutex<Option<Guard>>,
    /// A copy, so that I/O under the old mode can go on during a loan.
    token: AtomicU64,
}

impl Lendable {
    pub fn new(guard: Guard) -> Self {
        Self { token: guard.token().get().into(), guard: Mutex::new(Some(guard)) }
    }

    pub fn token(&self) -> u64 {
        self.token.load(Ordering::Relaxed)
    }

    pub fn with<T>(&self, action: impl FnOnce(&mut Guard) -> Outcome<T>) -> Outcome<T> {
        action(self.place().as_mut().ok_or_else(busy)?)
    }

    pub fn take(&self) -> Outcome<Guard> {
        self.place().take().ok_or_else(busy)
    }

    pub fn lend(self: &Arc<Self>) -> Outcome<Loan> {
        Ok(Loan { guard: Some(self.take()?), lender: self.clone() })
    }

    fn place(&self) -> MutexGuard<'_, Option<Guard>> {
        self.guard.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn busy() -> Failure {
    Failure::new(HEIRLOCK_BUSY, "the guard is being upgraded; wait for that, or cancel it")
}

/// Gives the guard back when dropped.
pub struct Loan {
    guard: Option<Guard>,
    lender: Arc<Lendable>,
}

impl Loan {
    pub fn guard(&mut self) -> &mut Guard {
        self.guard.as_mut().expect("it is given back only when dropped")
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let token = self.guard().token().get();
        self.lender.token.store(token, Ordering::Relaxed);
        *self.lender.place() = self.guard.take();
    }
}

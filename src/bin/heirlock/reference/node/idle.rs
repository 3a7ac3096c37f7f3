//! The stripes that have been flushed lately. Once one stays so, its lock is lowered to PR, and the
//! death of this node and its backup then does not mark it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::reference::Stripe;

/// Writing again after this takes a new grant.
pub const IDLE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Idle {
    flushed_at: RefCell<HashMap<Stripe, Instant>>,
}

impl Idle {
    pub fn note(&self, stripe: Stripe) {
        self.flushed_at.borrow_mut().insert(stripe, Instant::now());
    }

    /// Takes out those that were last flushed long enough ago.
    pub fn take_due(&self) -> Vec<Stripe> {
        let (now, mut flushed_at) = (Instant::now(), self.flushed_at.borrow_mut());
        flushed_at.extract_if(|_, at| now - *at >= IDLE_TIME).map(|it| it.0).collect()
    }
}

//! Makes changes durable in rounds, so that all which wait together share a sync.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::time::Instant;

use tokio::sync::{Notify, watch};

use super::files::Files;
use crate::reference::Stripe;
use crate::reference::monitor::Counter;

#[derive(Default)]
pub struct Commits {
    /// The stripes whose data or fence is not durable, with the round that will make it so.
    unsynced: RefCell<HashMap<Stripe, u64>>,
    pub rounds: Counter,
    finished: watch::Sender<u64>,
    wanted: Notify,
    /// After a failed sync the kernel may have dropped the pages, and a second would succeed.
    has_failed: Cell<bool>,
    pub sync_micros: Counter,
}

impl Commits {
    pub fn note_change(&self, stripe: Stripe) {
        self.unsynced.borrow_mut().insert(stripe, self.rounds.get() + 1);
        self.wanted.notify_one();
    }

    /// Finishes when all that has been done to the stripe so far is durable.
    pub async fn durable(&self, stripe: Stripe) -> io::Result<()> {
        let round = self.unsynced.borrow().get(&stripe).copied();
        if let Some(round) = round {
            let _ = self.finished.subscribe().wait_for(|&finished| finished >= round).await;
        }
        self.check()
    }

    pub fn check(&self) -> io::Result<()> {
        match self.has_failed.get() {
            true => Err(io::Error::other("a sync has failed; mend the disk and restart the store")),
            false => Ok(()),
        }
    }

    pub async fn run(&self, files: &Files) {
        loop {
            self.wanted.notified().await;
            self.rounds.add(1);
            let (round, began) = (self.rounds.get(), Instant::now());
            if let Err(error) = files.sync().await {
                tracing::error!(%error, "a sync has failed; mend the disk and restart the store");
                self.has_failed.set(true);
            }
            self.sync_micros.add(began.elapsed().as_micros() as usize);
            self.unsynced.borrow_mut().retain(|_, its| *its > round);
            self.finished.send_replace(round);
        }
    }
}

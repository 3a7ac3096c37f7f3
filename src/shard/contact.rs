//! Whether a member's connection to this shard works, which its heartbeats do not show (S7).
//!
//! Clients cannot be asked, so this goes by what they do anyway. They probe a quiet connection, and
//! replace one on which they hear nothing within a lease (S4). So a word on a connection that has
//! outlasted its restatement by a lease proves that both directions work.

use std::time::Duration;

use crate::model::Time;
use crate::model::limits::{PATIENCE_MIN, RESTATEMENT_TRIES};

#[derive(Debug, Default)]
pub struct Contact {
    patience: Duration,
    /// Once the connection is through its restatement, from when a word on it is proof.
    proves_from: Option<Time>,
    /// The shard has hung up, so the next restatement is proof in itself.
    is_challenged: bool,
    /// Connections since the last proof.
    tries: u32,
    /// The requests in this connection's restatement, and the number that it has to beat.
    restated: u64,
    furthest: u64,
    /// Rises when it does.
    pub advances: u64,
    trial: Option<Trial>,
}

/// Lasts from when a request waits for one of the member's holds, until proof.
#[derive(Debug, Default)]
struct Trial {
    /// The first survey without proof, and the first without a word.
    unproven_since: Option<Time>,
    unheard_since: Option<Time>,
    is_proven: bool,
    is_reviewed: bool,
}

/// What a survey finds.
#[derive(Default)]
pub struct Finding {
    pub is_in_doubt: bool,
    /// The shard is to hang up, since a client that is only quiet comes back.
    pub is_silent: bool,
}

impl Contact {
    pub fn new(lease: Duration) -> Self {
        Self { patience: lease.max(PATIENCE_MIN), ..Self::default() }
    }

    pub fn note_attach(&mut self) {
        (self.proves_from, self.restated) = (None, 0);
        self.tries = self.tries.saturating_add(1);
        if self.tries <= RESTATEMENT_TRIES {
            self.furthest = 0;
        }
    }

    /// Bytes with this many requests have come, and `is_through` says whether every hold can be
    /// recalled on the connection now.
    #[inline]
    pub fn note_read(&mut self, requests: u64, is_through: bool, now: Time) {
        if self.proves_from.is_none() {
            self.note_restating(requests, is_through, now);
        }
        if self.proves_from.is_some_and(|from| from <= now) {
            self.tries = 0;
            self.note_proof();
        }
        if let Some(trial) = &mut self.trial {
            trial.unheard_since = None;
        }
    }

    #[cold]
    fn note_restating(&mut self, requests: u64, is_through: bool, now: Time) {
        self.restated += requests;
        if self.restated > self.furthest {
            (self.furthest, self.advances) = (self.restated, self.advances + 1);
        }
        if is_through {
            let is_challenged = std::mem::take(&mut self.is_challenged);
            self.proves_from = Some(if is_challenged { now } else { now + self.patience });
        }
    }

    #[inline]
    pub fn note_proof(&mut self) {
        if let Some(trial) = &mut self.trial {
            trial.is_proven = true;
        }
    }

    /// Says whether there was none.
    #[inline]
    pub fn start_trial(&mut self) -> bool {
        let is_new = self.trial.is_none();
        self.trial.get_or_insert_default();
        is_new
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Says whether the trial has gone on since the last review.
    pub fn review(&mut self, is_awaited: bool) -> bool {
        if self.trial.as_ref().is_some_and(|trial| trial.is_proven) {
            self.trial = is_awaited.then(Trial::default);
        }
        self.trial.as_mut().is_some_and(|trial| std::mem::replace(&mut trial.is_reviewed, true))
    }

    /// `now` leaves out the server's stalls.
    pub fn survey(&mut self, now: Time, is_unread: bool) -> Finding {
        let Some(trial) = self.trial.as_mut().filter(|trial| !trial.is_proven) else {
            return Finding::default();
        };
        let is_overdue = |since: &mut Option<Time>| now - *since.get_or_insert(now) > self.patience;
        let is_in_doubt = is_overdue(&mut trial.unproven_since);
        let is_silent =
            is_overdue(&mut trial.unheard_since) && !is_unread && self.proves_from.is_some();
        Finding { is_in_doubt, is_silent }
    }

    pub fn note_challenge(&mut self) {
        (self.is_challenged, self.tries) = (true, 0);
    }
}

//! A primary's stream to its backup, and what the lock server has been told of it.
//!
//! ```text
//! Off ─► Opening ─► Naming ─► On ─► Broken ─► Unnaming ─► Off
//! ```

use std::collections::VecDeque;

use super::{Call, Order, Receipt};
use crate::model::{NodeId, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The lock server knows that the session writes through.
    Off,
    Opening,
    /// The backup has wiped its copies, and the lock server has yet to confirm it.
    Naming {
        has_broken: bool,
    },
    On,
    /// The backup is still named, and may have any copy that it was sent.
    Broken,
    Unnaming,
}

/// `T` is whatever waits for a call to be answered.
#[derive(Debug)]
pub struct Stream<T> {
    pub stage: Stage,
    pub backup: NodeId,
    pub naming: u64,
    /// As the backup has last said.
    pub room: usize,
    session: SessionId,
    calls_made: u64,
    unanswered: VecDeque<(u64, T)>,
}

impl<T> Stream<T> {
    pub fn new(session: SessionId) -> Self {
        let unanswered = VecDeque::new();
        Self {
            stage: Stage::Off,
            backup: 0,
            naming: 0,
            room: 0,
            session,
            calls_made: 0,
            unanswered,
        }
    }

    pub fn open<W>(&mut self, backup: NodeId) -> Call<W> {
        assert!(self.stage == Stage::Off && self.unanswered.is_empty(), "one stream at a time");
        (self.stage, self.backup, self.calls_made) = (Stage::Opening, backup, 0);
        self.naming += 1;
        self.call(Order::Open(backup), None)
    }

    pub fn call<W>(&mut self, order: Order<W>, waiter: Option<T>) -> Call<W> {
        let number = self.calls_made;
        self.calls_made += 1;
        self.unanswered.extend(waiter.map(|it| (number, it)));
        Call { session: self.session, naming: self.naming, number, order }
    }

    /// The next waiter that a receipt of this stream answers.
    pub fn next_answered(&mut self, receipt: Receipt) -> Option<T> {
        self.unanswered.front().filter(|it| it.0 <= receipt.number)?;
        self.unanswered.pop_front().map(|it| it.1)
    }

    /// Gives back those that now wait in vain.
    pub fn break_off(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.stage = match self.stage {
            Stage::Opening => Stage::Off,
            Stage::Naming { .. } => Stage::Naming { has_broken: true },
            Stage::On => Stage::Broken,
            stage => stage,
        };
        std::mem::take(&mut self.unanswered).into_iter().map(|it| it.1)
    }
}

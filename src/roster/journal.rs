//! Holds back what follows from a change until the change is durable (R1).

use std::collections::VecDeque;
use std::time::Duration;

use super::mail::News;
use super::peers::PendingReply;
use crate::model::{SessionId, Time};
use crate::wire::ControlReply;

const RETRY_DELAY: Duration = Duration::from_millis(50);

pub enum Effect {
    Tell(News),
    /// Confirm a join.
    Admit(SessionId),
    /// Tell a session how it has ended, and free its node.
    Dismiss(SessionId, ControlReply),
    Announce(Notice),
    Reply(PendingReply),
}

#[derive(Clone, Copy)]
pub enum Notice {
    /// To the backup node (B1).
    Failure { session: SessionId, node: u32, backup: u32, naming: u64 },
    /// To everyone (R4).
    KnowledgeLost { session: SessionId, node: u32 },
}

#[derive(Default)]
pub struct Journal {
    version: u64,
    durable: u64,
    writing: Option<u64>,
    retry_at: Time,
    /// When the first try at the write that is still owed began.
    awaiting_since: Option<Time>,
    /// Why the last write failed.
    pub error: Option<String>,
    /// In order, each with the version that it waits for.
    effects: VecDeque<(u64, Effect)>,
}

impl Journal {
    /// Notes that the record has changed, and returns its new version.
    pub fn change(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    pub fn is_durable(&self, version: u64) -> bool {
        version <= self.durable
    }

    /// Queues an effect behind every change so far.
    pub fn then(&mut self, effect: Effect) {
        self.effects.push_back((self.version, effect));
    }

    pub fn next_durable(&mut self) -> Option<Effect> {
        let &(version, _) = self.effects.front()?;
        if !self.is_durable(version) {
            return None;
        }
        self.effects.pop_front().map(|(_, effect)| effect)
    }

    pub fn is_written(&self) -> bool {
        self.durable == self.version
    }

    pub fn awaiting_since(&self) -> Time {
        self.awaiting_since.unwrap_or(Time::NEVER)
    }

    pub fn start_write(&mut self, now: Time) -> bool {
        let due = !self.is_written() && self.writing.is_none() && now >= self.retry_at;
        if due {
            self.writing = Some(self.version);
            self.awaiting_since.get_or_insert(now);
        }
        due
    }

    pub fn finish_write(&mut self, outcome: Result<(), String>, now: Time) {
        let version = self.writing.take().expect("a write was started");
        assert!(self.durable < version, "version {version} was written twice");
        match &outcome {
            Ok(()) => (self.durable, self.awaiting_since) = (version, None),
            Err(_) => self.retry_at = now + RETRY_DELAY,
        }
        let error = outcome.err();
        match &error {
            _ if error == self.error => {}
            Some(cause) => tracing::error!(
                cause,
                "cannot write the record: holders carry on, but nobody joins or leaves and no \
                 failed session's lock is handed on until it can be written"
            ),
            None => tracing::info!("the record can be written again"),
        }
        self.error = error;
    }
}

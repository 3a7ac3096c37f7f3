//! What the shell has asked for and not yet heard, which decides when the next command may run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use heirlock::{ByteRange, LockId, SessionId};

use super::command::{Command, Lock};

const UNANSWERED_MAX: usize = 1024;

/// How far a request or a claim has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Sent,
    Queued,
    Withdrawn,
}

pub struct Asked {
    pub stage: Stage,
    /// As the command named it.
    pub range: Option<ByteRange>,
}

#[derive(Default)]
pub struct LockState {
    /// As it was last typed.
    pub name: String,
    /// By their bytes: ordinary requests under `None`, and claims under their session.
    pub requests: BTreeMap<(Option<SessionId>, ByteRange), Asked>,
    /// `None` while any byte has an ordinary hold, and each session from which any is inherited.
    pub holds: BTreeSet<Option<SessionId>>,
    /// A release or a downgrade is unconfirmed.
    pub lowering: bool,
}

impl LockState {
    fn is_unanswered(&self) -> bool {
        self.lowering || self.requests.values().any(|it| it.stage != Stage::Queued)
    }
}

#[derive(Default)]
pub struct Pending {
    locks: HashMap<LockId, LockState>,
    unanswered_locks: usize,
    /// The sessions of unanswered `done` and `give-up` commands.
    pub verdicts: BTreeSet<SessionId>,
    pub changing_backup: bool,
    /// The line of an unanswered `members` or `inspect`, and the lock as it was typed.
    pub inquiry: Option<(u64, String)>,
}

impl Pending {
    /// Whether what `command` must follow is answered or known to be queued.
    pub fn admits(&self, command: &Command) -> bool {
        match command {
            Command::Nothing | Command::Help => true,
            // What follows may rely on the new backup.
            _ if self.changing_backup || self.inquiry.is_some() => false,
            Command::OnLock(lock, _) => {
                self.unanswered_locks < UNANSWERED_MAX
                    && !self.state(lock.id).is_some_and(LockState::is_unanswered)
            }
            _ => self.unanswered_locks == 0 && self.verdicts.iter().all(|&it| self.has_claims(it)),
        }
    }

    pub fn state(&self, lock: LockId) -> Option<&LockState> {
        self.locks.get(&lock)
    }

    pub fn begin(&mut self, lock: Lock, change: impl FnOnce(&mut LockState)) {
        self.update(lock.id, |state| {
            state.name = lock.name;
            change(state);
        });
    }

    /// A lock's state is kept while it has a hold or awaits an answer.
    pub fn update(&mut self, lock: LockId, change: impl FnOnce(&mut LockState)) {
        let state = self.locks.entry(lock).or_default();
        self.unanswered_locks -= usize::from(state.is_unanswered());
        change(state);
        self.unanswered_locks += usize::from(state.is_unanswered());
        if state.requests.is_empty() && state.holds.is_empty() && !state.lowering {
            self.locks.remove(&lock);
        }
    }

    /// A verdict is sent only after the claims on its session, so it is queued while they are.
    fn has_claims(&self, session: SessionId) -> bool {
        self.locks.values().flat_map(|state| state.requests.keys()).any(|it| it.0 == Some(session))
    }
}

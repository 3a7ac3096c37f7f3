//! What the shell has asked for and not yet heard, which decides when the next command may run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use heirlock::{LockId, SessionId};

use super::command::{Command, Lock};

const UNANSWERED_MAX: usize = 1024;

/// How far a request or a claim has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Sent,
    Queued,
    Withdrawn,
}

/// The shell's dealings with one lock.
#[derive(Default)]
pub struct Item {
    /// As it was last typed.
    pub name: String,
    /// The ordinary request under `None`, and each claim under its session.
    pub requests: BTreeMap<Option<SessionId>, Stage>,
    /// The ordinary hold under `None`, and each inherited one under its session.
    pub holds: BTreeSet<Option<SessionId>>,
    /// A release or a downgrade is unconfirmed.
    pub lowering: bool,
}

impl Item {
    fn is_unanswered(&self) -> bool {
        self.lowering || self.requests.values().any(|&stage| stage != Stage::Queued)
    }
}

#[derive(Default)]
pub struct Agenda {
    items: HashMap<LockId, Item>,
    unanswered_items: usize,
    /// The sessions of unanswered `done` and `give-up` commands.
    pub verdicts: BTreeSet<SessionId>,
    pub changing_backup: bool,
}

impl Agenda {
    /// Whether what `command` must follow is answered or known to be queued.
    pub fn admits(&self, command: &Command) -> bool {
        match command {
            Command::Nothing | Command::Help => true,
            // What follows may rely on the new backup.
            _ if self.changing_backup => false,
            Command::OnLock(lock, _) => {
                self.unanswered_items < UNANSWERED_MAX
                    && !self.item(lock.id).is_some_and(Item::is_unanswered)
            }
            _ => self.unanswered_items == 0 && self.verdicts.iter().all(|&it| self.has_claims(it)),
        }
    }

    pub fn item(&self, lock: LockId) -> Option<&Item> {
        self.items.get(&lock)
    }

    /// Notes a command on a lock.
    pub fn begin(&mut self, lock: Lock, change: impl FnOnce(&mut Item)) {
        self.update(lock.id, |item| {
            item.name = lock.name;
            change(item);
        });
    }

    /// Changes an item, which exists while it has a hold or awaits an answer.
    pub fn update(&mut self, lock: LockId, change: impl FnOnce(&mut Item)) {
        let item = self.items.entry(lock).or_default();
        self.unanswered_items -= usize::from(item.is_unanswered());
        change(item);
        self.unanswered_items += usize::from(item.is_unanswered());
        if item.requests.is_empty() && item.holds.is_empty() && !item.lowering {
            self.items.remove(&lock);
        }
    }

    /// A verdict is sent only after the claims on its session, so it is queued while they are.
    fn has_claims(&self, session: SessionId) -> bool {
        self.items.values().any(|item| item.requests.contains_key(&Some(session)))
    }
}

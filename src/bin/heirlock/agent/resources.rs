//! All resources, and the one path by which they change.

use std::collections::{BTreeMap, BTreeSet};

use heirlock::LockId;

use super::Letter;
use super::journal::{SavedHold, SavedResource};
use super::resource::Resource;
use super::session::Session;

/// Granted and waiting, on one host.
const LOCKS_MAX: usize = 1 << 18;

pub struct Resources {
    pub session: Session,
    /// Answers, in order.
    pub letters: Vec<Letter>,
    by_id: BTreeMap<LockId, Resource>,
    locks: usize,
    in_use: usize,
    retries: BTreeSet<LockId>,
    /// The names of those that the journal may have wrong.
    changed: BTreeSet<String>,
}

impl Resources {
    pub fn new(session: Session, saved: Vec<Resource>) -> Self {
        Self {
            session,
            letters: Vec::new(),
            locks: saved.iter().map(Resource::size).sum(),
            in_use: saved.iter().filter(|it| it.is_in_use()).count(),
            retries: saved.iter().map(|it| LockId::named(it.name())).collect(),
            by_id: saved.into_iter().map(|it| (LockId::named(it.name()), it)).collect(),
            changed: BTreeSet::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_full(&self) -> bool {
        self.locks >= LOCKS_MAX
    }

    /// On how many a program holds more than NL.
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    pub fn get(&self, id: LockId) -> Option<&Resource> {
        self.by_id.get(&id)
    }

    /// Those whose names start so.
    pub fn under(&self, prefix: &str) -> Vec<LockId> {
        let all = self.by_id.iter();
        all.filter(|(_, it)| it.name().starts_with(prefix)).map(|(&id, _)| id).collect()
    }

    /// Makes one if there is none. A visit must follow.
    pub fn named(&mut self, name: String) -> LockId {
        let id = LockId::named(&name);
        self.by_id.entry(id).or_insert_with(|| Resource::new(name, Vec::new()));
        id
    }

    pub fn visit<R>(
        &mut self,
        id: LockId,
        act: impl FnOnce(&mut Resource, &mut Session, &mut Vec<Letter>) -> R,
    ) -> Option<R> {
        let resource = self.by_id.get_mut(&id)?;
        let saved = |it: &Resource, session: &Session| (it.locks().to_vec(), session.held(id));
        let before = saved(resource, &self.session);
        self.locks -= resource.size();
        self.in_use -= usize::from(resource.is_in_use());

        let result = act(resource, &mut self.session, &mut self.letters);
        resource.advance(&mut self.session, &mut self.letters);

        self.locks += resource.size();
        self.in_use += usize::from(resource.is_in_use());
        if saved(resource, &self.session) != before {
            self.changed.insert(resource.name().into());
        }
        if resource.wants_retry() {
            self.retries.insert(id);
        } else if resource.is_idle() {
            self.by_id.remove(&id);
        }
        Some(result)
    }

    /// The same after an answer from the server, which may have changed the hold already.
    pub fn visit_answered<R>(
        &mut self,
        id: LockId,
        act: impl FnOnce(&mut Resource, &mut Session, &mut Vec<Letter>) -> R,
    ) -> Option<R> {
        self.changed.extend(self.by_id.get(&id).map(|it| it.name().into()));
        self.visit(id, act)
    }

    pub fn has_retries(&self) -> bool {
        !self.retries.is_empty()
    }

    pub fn retry(&mut self) {
        for id in std::mem::take(&mut self.retries) {
            self.visit(id, |resource, _, _| resource.retry());
        }
    }

    /// For the journal: those that have changed since the last call, or all.
    pub fn take_saved(&mut self, all: bool) -> Vec<SavedResource> {
        let mut names = std::mem::take(&mut self.changed);
        if all {
            names = self.by_id.values().map(|it| it.name().into()).collect();
        }
        let save = |name: String| {
            let id = LockId::named(&name);
            let locks = self.by_id.get(&id).map_or(Vec::new(), |it| it.locks().to_vec());
            let held = self.session.held(id);
            let hold = held.map(|held| SavedHold { mode: held.mode, token: held.token.get() });
            SavedResource { name, hold, locks }
        };
        names.into_iter().map(save).collect()
    }
}

//! The lockspaces that this host has joined, their handles, and what each call and event means.
//!
//! A resource is the lock `dlm/LOCKSPACE/RESOURCE`. A host in a lockspace holds `dlm/LOCKSPACE` in
//! NL, so that lock's holders are its members.

use std::collections::BTreeMap;
use std::io;

use heirlock::internals::agent::{Action, Call, EUNLOCK, Handle, Opening};
use heirlock::{Event, LockId, LockState, Mode, NodeId};
use libc::{EBUSY, EEXIST, ENOENT, ENOMEM, EOPNOTSUPP};
use serde::{Deserialize, Serialize};

use super::configfs::Configfs;
use super::resource::Key;
use super::resources::Resources;

const LOCKSPACES_MAX: usize = 1024;
/// No program has this lock.
const MEMBERSHIP: Key = Key { handle: 0, id: 0 };

#[derive(Clone, Serialize, Deserialize)]
pub struct Lockspace {
    name: String,
    /// It goes when it has been released as often.
    creations: u32,
    /// With the process that opened each.
    handles: BTreeMap<Handle, u32>,
    /// Unanswered questions about its members.
    #[serde(skip)]
    roll_calls: usize,
}

impl Lockspace {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_released(&self) -> bool {
        self.creations == 0
    }

    fn membership(&self) -> String {
        format!("dlm/{}", self.name)
    }

    fn prefix(&self) -> String {
        format!("dlm/{}/", self.name)
    }
}

pub struct Lockspaces {
    pub resources: Resources,
    node: NodeId,
    configfs: Configfs,
    /// By the id of their membership lock.
    by_id: BTreeMap<LockId, Lockspace>,
    by_handle: BTreeMap<Handle, LockId>,
    /// For the journal, in order.
    changed: Vec<Lockspace>,
}

impl Lockspaces {
    pub fn new(
        resources: Resources,
        node: NodeId,
        configfs: Configfs,
        saved: Vec<Lockspace>,
    ) -> io::Result<Self> {
        configfs.keep_lockspaces(saved.iter().map(Lockspace::name))?;
        let by_id: BTreeMap<_, _> =
            saved.into_iter().map(|it| (LockId::named(it.membership()), it)).collect();
        let handles =
            by_id.iter().flat_map(|(&id, it)| it.handles.keys().map(move |&its| (its, id)));
        let by_handle = handles.collect();
        let mut this = Self { resources, node, configfs, by_id, by_handle, changed: Vec::new() };
        Vec::from_iter(this.by_id.keys().copied()).into_iter().for_each(|id| this.join(id));
        Ok(this)
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        self.by_handle.keys().copied()
    }

    /// Whether a handle's answers are to wait. LVM reads the list of members after it has joined,
    /// or has been granted EX, and will remove a volume group if it finds no other host there.
    pub fn is_listing_members(&self, handle: Handle) -> bool {
        let (Some(id), session) = (self.by_handle.get(&handle), &self.resources.session) else {
            return false;
        };
        !session.is_lost() && (self.by_id[id].roll_calls > 0 || session.held(*id).is_none())
    }

    /// `pid` is of the process at the other end of the handle's connection.
    pub fn handle_call(&mut self, handle: Handle, pid: u32, call: Call) -> io::Result<()> {
        let own = Key { handle, id: 0 };
        let letter = match (call, self.by_handle.get(&handle).copied()) {
            (Call::Open { lockspace, how, .. }, _) => {
                Some(own.status(self.open(handle, pid, lockspace, how)?))
            }
            (Call::OnLock { id, resource, action }, Some(lockspace)) => {
                let name =
                    format!("{}{}", self.by_id[&lockspace].prefix(), resource.escape_ascii());
                self.act(Key { handle, id }, name, action);
                None
            }
            (Call::Purge { node, .. }, _) if node != 0 && node != self.node => {
                Some(own.status(EOPNOTSUPP))
            }
            (Call::Purge { pid, .. }, Some(lockspace)) => {
                for id in self.resources.under(&self.by_id[&lockspace].prefix()) {
                    self.resources.visit(id, |resource, _, _| resource.purge(pid));
                }
                Some(own.status(0))
            }
            (Call::Release { force }, Some(lockspace)) => {
                self.release(own, lockspace, force)?.map(|status| own.status(status))
            }
            // Its lockspace has been released through another handle.
            (Call::OnLock { action: Action::Cancel, .. }, None) => None,
            (Call::OnLock { id, action, .. }, None) => {
                let is_unlock = matches!(action, Action::Unlock { .. });
                Some(Key { handle, id }.status(if is_unlock { EUNLOCK } else { ENOENT }))
            }
            (_, None) => Some(own.status(ENOENT)),
        };
        self.resources.letters.extend(letter);
        Ok(())
    }

    fn open(&mut self, handle: Handle, pid: u32, name: String, how: Opening) -> io::Result<i32> {
        if let Some(id) = self.by_handle.get(&handle) {
            return Ok(if self.by_id[id].name == name { 0 } else { EBUSY });
        }
        let fresh = Lockspace { name, creations: 0, handles: BTreeMap::new(), roll_calls: 0 };
        let id = LockId::named(fresh.membership());
        // One that a dead program has left empty would otherwise keep the next one out for good.
        let is_deserted = |it: &Lockspace| it.handles.is_empty() && !self.has_locks(it);
        if how == Opening::CreateNew && self.by_id.get(&id).is_some_and(is_deserted) {
            self.by_id.remove(&id);
        }
        match (how, self.by_id.contains_key(&id)) {
            (Opening::Again, _) | (Opening::Existing, false) => return Ok(ENOENT),
            (Opening::CreateNew, true) => return Ok(EEXIST),
            (_, false) if self.by_id.len() >= LOCKSPACES_MAX => return Ok(ENOMEM),
            _ => {}
        }
        let lockspace = self.by_id.entry(id).or_insert(fresh);
        lockspace.creations = lockspace.creations.saturating_add((how != Opening::Existing).into());
        lockspace.handles.insert(handle, pid);
        self.by_handle.insert(handle, id);
        self.configfs.add_lockspace(&lockspace.name)?;
        self.changed.push(lockspace.clone());
        self.join(id);
        Ok(0)
    }

    fn has_locks(&self, lockspace: &Lockspace) -> bool {
        let resources = self.resources.under(&lockspace.prefix()).into_iter();
        resources.filter_map(|id| self.resources.get(id)).any(|resource| resource.size() > 0)
    }

    fn join(&mut self, id: LockId) {
        self.resources.named(self.by_id[&id].membership());
        self.resources.visit(id, |resource, _, _| resource.insert_null(MEMBERSHIP));
        self.call_roll(id);
    }

    fn call_roll(&mut self, id: LockId) {
        if let Some(lockspace) = self.by_id.get_mut(&id) {
            lockspace.roll_calls += usize::from(self.resources.session.inspect(id));
        }
    }

    /// A handle that a restarted agent has inherited has connected again.
    pub fn handle_return(&mut self, handle: Handle) {
        let Some(lockspace) = self.by_handle.get(&handle) else { return };
        for id in self.resources.under(&self.by_id[lockspace].prefix()) {
            self.resources.visit(id, |resource, _, _| resource.tell_again(handle));
        }
    }

    fn act(&mut self, key: Key, name: String, action: Action) {
        let (is_full, id) = (self.resources.is_full(), self.resources.named(name));
        self.resources.visit(id, |resource, session, letters| match action {
            Action::Lock(_) if is_full && !resource.knows(key) => letters.push(key.status(ENOMEM)),
            Action::Lock(terms) => resource.lock(key, terms, letters),
            Action::Adopt { mode, is_persistent } => {
                letters.push(key.status(resource.adopt(key, mode, is_persistent)));
            }
            Action::Cancel => resource.cancel(key, session),
            Action::Unlock { value } => resource.unlock(key, value, session),
        });
    }

    /// With no status, the answer follows when the server knows that this host has left.
    fn release(&mut self, caller: Key, id: LockId, force: bool) -> io::Result<Option<i32>> {
        let lockspace = self.by_id.get_mut(&id).expect("it has a handle");
        if lockspace.creations > 1 {
            lockspace.creations -= 1;
            self.close(caller.handle);
            return Ok(Some(0));
        }
        if !force && self.has_locks(&self.by_id[&id]) {
            return Ok(Some(EBUSY));
        }
        let lockspace = self.by_id.remove(&id).expect("it has a handle");
        self.by_handle.retain(|_, its| *its != id);
        for id in self.resources.under(&lockspace.prefix()).into_iter().chain([id]) {
            self.resources.visit(id, |resource, session, letters| {
                resource.clear(session, letters);
                if resource.name() == lockspace.membership() {
                    resource.answer_when_lowered(caller.status(0));
                }
            });
        }
        self.configfs.remove_lockspace(&lockspace.name)?;
        self.changed.push(Lockspace { creations: 0, ..lockspace });
        Ok(None)
    }

    /// Releases a handle's locks, and makes orphans of the persistent ones.
    pub fn close(&mut self, handle: Handle) {
        let Some(id) = self.by_handle.remove(&handle) else { return };
        let lockspace = self.by_id.get_mut(&id).expect("it has a handle");
        let pid = lockspace.handles.remove(&handle).expect("both tables have it");
        self.changed.push(lockspace.clone());
        for id in self.resources.under(&lockspace.prefix()) {
            self.resources.visit(id, |resource, session, _| resource.close(handle, pid, session));
        }
    }

    pub fn handle_event(&mut self, event: &Event) -> io::Result<()> {
        match *event {
            Event::Granted { grant, .. } => {
                let name = self.resources.get(grant.lock).map_or("", |it| it.name());
                let end = name.match_indices('/').nth(1).map_or(name.len(), |(at, _)| at);
                let lockspace = LockId::named(&name[..end]);
                if grant.mode == Mode::Exclusive || grant.lock == lockspace {
                    self.call_roll(lockspace);
                }
                let outcome = self.resources.visit_answered(grant.lock, |it, session, _| {
                    it.handle_granted(grant.value, session)
                });
                outcome.transpose()?;
            }
            Event::Queued { lock, .. } => {
                _ = self.resources.visit(lock, |it, _, _| it.handle_queued())
            }
            Event::Refused { lock, reason, .. } => {
                self.resources.visit_answered(lock, |resource, session, letters| {
                    resource.handle_refused(reason, session, letters);
                });
            }
            Event::Inspected { lock, ref result, .. } => {
                self.handle_inspected(lock, result.as_deref().ok())?;
            }
            Event::Lost(_) => {
                self.by_id.values_mut().for_each(|lockspace| lockspace.roll_calls = 0);
                for id in self.resources.under("") {
                    self.resources.visit(id, |resource, _, _| resource.handle_session_lost());
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_inspected(&mut self, id: LockId, state: Option<&LockState>) -> io::Result<()> {
        if let Some(lockspace) = self.by_id.get_mut(&id) {
            lockspace.roll_calls = lockspace.roll_calls.saturating_sub(1);
            let Some(state) = state else { return Ok(()) };
            let nodes = state.holders.iter().map(|holder| holder.node).chain([self.node]);
            return self.configfs.set_members(&lockspace.name, nodes);
        }
        // The membership lock of a lockspace that has been released never asks.
        if self.resources.get(id).is_some_and(|it| it.name().matches('/').count() > 1) {
            self.resources
                .visit(id, |it, _, letters| it.handle_inspected(state, self.node, letters));
        }
        Ok(())
    }

    pub fn set_cluster(&self, cluster: u128) -> io::Result<()> {
        self.configfs.set_cluster(cluster, self.node)
    }

    /// For the journal: those that have changed since the last call, or all.
    pub fn take_saved(&mut self, all: bool) -> Vec<Lockspace> {
        let changed = std::mem::take(&mut self.changed);
        if all { self.by_id.values().cloned().collect() } else { changed }
    }
}

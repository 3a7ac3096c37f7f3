//! The sessions by id and by node: one to a node, and no id twice (S5).

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

use super::session::Session;
use crate::model::{NodeId, SessionId, TEMPORARY_NODES};
use crate::record::SessionEntry;

pub struct Sessions {
    by_id: BTreeMap<SessionId, Session>,
    by_node: BTreeMap<NodeId, SessionId>,
    first_id: u64,
    next_id: u64,
}

impl Sessions {
    pub fn new(Range { start: first_id, end: next_id }: Range<u64>) -> Self {
        Self { by_id: BTreeMap::new(), by_node: BTreeMap::new(), first_id, next_id }
    }

    /// No session of this cluster has had another.
    pub fn ids(&self) -> Range<u64> {
        self.first_id..self.next_id
    }

    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    pub fn take_id(&mut self) -> SessionId {
        self.next_id += 1;
        SessionId::new(self.next_id - 1)
    }

    pub fn insert(&mut self, new: Session) {
        let SessionEntry { session, node, .. } = new.entry;
        assert_eq!(self.by_node.insert(node, session), None, "node {node} has two sessions");
        assert!(self.by_id.insert(session, new).is_none(), "two sessions have the id {session}");
    }

    pub fn remove(&mut self, id: SessionId) -> Session {
        let session = self.by_id.remove(&id).expect("a session departs once");
        self.by_node.remove(&session.entry.node);
        session
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn temporary(&self) -> usize {
        self.by_node.range(TEMPORARY_NODES..).count()
    }

    pub fn get(&self, id: SessionId) -> Option<&Session> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.by_id.get_mut(&id)
    }

    pub fn of_node(&self, node: NodeId) -> Option<&Session> {
        self.by_node.get(&node).map(|&id| &self[id])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.by_id.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Session> {
        self.by_id.values_mut()
    }

    pub fn by_node(&self) -> impl Iterator<Item = &Session> {
        self.by_node.values().map(|&id| &self[id])
    }
}

impl Index<SessionId> for Sessions {
    type Output = Session;

    fn index(&self, id: SessionId) -> &Session {
        &self.by_id[&id]
    }
}

impl IndexMut<SessionId> for Sessions {
    fn index_mut(&mut self, id: SessionId) -> &mut Session {
        self.get_mut(id).expect("nothing refers to a session once it is dismissed")
    }
}

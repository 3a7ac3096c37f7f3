//! What a watcher is told of the members adds up to a list (M2).

use std::collections::BTreeMap;

use heirlock::{NodeId, SessionId};

use super::{Checked, Invariant};

#[derive(Default)]
pub struct Watched(BTreeMap<NodeId, SessionId>);

impl Watched {
    pub fn check_joined(&mut self, node: NodeId, session: SessionId) -> Checked {
        match self.0.insert(node, session) {
            None => Ok(()),
            Some(earlier) => {
                Invariant::Protocol.broken(format!("{session} joins beside {earlier}"))
            }
        }
    }

    pub fn check_left(&mut self, node: NodeId, session: SessionId) -> Checked {
        if self.0.remove(&node) == Some(session) {
            return Ok(());
        }
        Invariant::Protocol.broken(format!("{session} leaves, and was never said to have joined"))
    }

    pub fn is(&self, sessions: impl Iterator<Item = (NodeId, SessionId)>) -> bool {
        self.0 == sessions.collect()
    }
}

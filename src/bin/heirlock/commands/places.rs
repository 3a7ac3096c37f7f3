//! Joins what control knows of sessions to a shard's rows, which name them only by number.

use std::collections::HashMap;

use heirlock::SessionId;
use heirlock::internals::wire::operator::{LockRow, NodeRow, Place};

use super::printer::escape_controls;

pub struct Places(HashMap<SessionId, Place>);

impl Places {
    pub fn of(nodes: &[NodeRow]) -> Self {
        Self(nodes.iter().map(|it| (it.session.0, it.place.clone())).collect())
    }

    pub fn fill_in(&self, row: &mut LockRow) {
        let place = |session| Some(self.0.get(&session).cloned().unwrap_or_default());
        row.holders.iter_mut().for_each(|it| it.place = place(it.session.0));
        row.waiters.iter_mut().for_each(|it| it.place = place(it.session.0));
    }
}

/// For people. It is empty if nothing is known.
pub fn describe(Place { label, address }: &Place) -> String {
    let from = address.as_ref().map(|address| format!("from {address}"));
    escape_controls(&Vec::from_iter(label.clone().into_iter().chain(from)).join(" "))
}

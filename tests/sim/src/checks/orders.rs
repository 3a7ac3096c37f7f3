//! An operator's order that has been confirmed outlasts the server (R1).

use std::collections::BTreeMap;
use std::time::Duration;

use heirlock::SessionId;
use heirlock::internals::model::Time;
use heirlock::internals::record::{Mark, Record};
use heirlock::internals::wire::operator::{Answer, LockRow, NodeRow, Query};

use super::{Checked, Invariant};
use crate::rig::decode_all;

#[derive(Default)]
pub struct Orders {
    /// When each eviction was confirmed.
    evicted: BTreeMap<SessionId, Time>,
}

impl Orders {
    /// Checks an order as its confirmation leaves the server.
    pub fn check(&mut self, order: Query, answer: &[u8], record: &Record, now: Time) -> Checked {
        let Some(&Answer::Row(row)) = decode_all(answer).first() else { return Ok(()) };
        let is_durable = match order {
            Query::Evict { .. } => {
                let session = serde_json::from_slice::<NodeRow>(row).expect("a node").session.0;
                self.evicted.entry(session).or_insert(now);
                record.sessions.iter().all(|it| it.session != session || it.evicted)
            }
            Query::ClearMarks { lock } => {
                let cleared = serde_json::from_slice::<LockRow>(row).expect("a lock").marks;
                let is_back = |&Mark { from, lock: marked, .. }: &Mark| {
                    marked == lock.0
                        && cleared.iter().any(|it| it.session.0 == from)
                        && record.recoveries.iter().any(|it| it.session == from)
                };
                !record.marks.iter().flat_map(|page| &page.marks).any(is_back)
            }
            _ => true,
        };
        match is_durable {
            true => Ok(()),
            false => Invariant::Orders.broken(format!("{order:?} is confirmed and not durable")),
        }
    }

    /// A session that trusts its lease has been renewed within `span`.
    pub fn check_renewed(&self, session: SessionId, span: Duration, now: Time) -> Checked {
        match self.evicted.get(&session) {
            Some(&evicted) if now - evicted > span => {
                Invariant::Orders.broken(format!("session {session} outlives its eviction"))
            }
            _ => Ok(()),
        }
    }
}

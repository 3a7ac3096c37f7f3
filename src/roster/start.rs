//! From the last server's record to a new epoch.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::clock::Clock;
use super::recovery::Recovery;
use super::session::{Session, Stage};
use super::{Roster, RosterConfig, TOKEN_END};
use crate::model::Time;
use crate::record::Record;
use crate::roster::mail::ToShard;

/// A counter has no room left to rise.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the cluster's tokens, session ids or epochs are used up; check the system clock")]
pub struct Exhausted;

/// A server that is about to start. Its [`record`](Self::record) must be durable before it does.
pub struct Start {
    config: RosterConfig,
    record: Record,
    first_token: u64,
    allowance: Duration,
}

impl Start {
    /// Raises every counter above the record's, and above `wall_nanos`, the time since 1970, in
    /// case the record was lost or restored (G6).
    pub fn new(
        config: RosterConfig,
        mut record: Record,
        wall_nanos: u64,
    ) -> Result<Self, Exhausted> {
        let first_token = record.token_limit.max(wall_nanos + 1);
        if first_token >= TOKEN_END {
            return Err(Exhausted);
        }
        record.token_limit = (first_token + config.tokens_ahead).min(TOKEN_END);
        record.epoch = record.epoch.max(wall_nanos).checked_add(1).ok_or(Exhausted)?;
        record.next_session = record.next_session.max(wall_nanos + 1);
        for recovery in &mut record.recoveries {
            // The marks went with the last server, and nobody will bring these back (R4).
            recovery.lost |= std::mem::take(&mut recovery.fragile);
        }
        Ok(Self { config, record, first_token, allowance: Duration::ZERO })
    }

    /// Says that an earlier server may go on answering heartbeats for this long. A session that is
    /// absent may be with that one, so it gets this much on top of its lease (R5).
    #[must_use]
    pub fn succeeding(self, allowance: Duration) -> Self {
        Self { allowance, ..self }
    }

    /// The record of the new epoch.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The token that every shard starts with.
    pub fn first_token(&self) -> u64 {
        self.first_token
    }

    /// The roster, and what every shard must be told before it serves anyone.
    pub fn finish(self, now: Time) -> (Roster, Vec<ToShard>) {
        let Self { config, record, first_token, allowance } = self;
        let mut roster = Roster {
            config,
            cluster: record.cluster,
            epoch: record.epoch,
            first_token,
            token_limit: record.token_limit,
            next_session: record.next_session,
            sessions: BTreeMap::new(),
            by_node: BTreeMap::new(),
            recoveries: BTreeMap::new(),
            shards_in_grace: config.shards,
            clock: Clock::new(now),
            journal: Default::default(),
            peers: Default::default(),
            survey: None,
            mail: VecDeque::new(),
            unsynced: VecDeque::new(),
            syncs_sent: 0,
            totals: Default::default(),
            synced: vec![Default::default(); config.shards],
        };
        let mut opening = vec![ToShard::Tokens(record.token_limit)];
        if !record.sessions.is_empty() {
            let sessions = record.sessions.len();
            tracing::info!(
                sessions,
                "grace: granting nothing until the recorded sessions are back"
            );
        }
        for entry in record.sessions {
            let mut session = Session::new(entry, Stage::Live);
            session.watch.restating = true;
            session.expires = Some(roster.clock.now() + entry.lease + allowance);
            opening.push(session.joined(true));
            roster.by_node.insert(entry.node, entry.session);
            roster.sessions.insert(entry.session, session);
        }
        for entry in record.recoveries {
            let recovery = Recovery::recorded(entry, config.shards);
            if entry.lost {
                recovery.log_lost();
            }
            opening.push(ToShard::Recovery(recovery.state()));
            roster.recoveries.insert(entry.session, recovery);
        }
        (roster, opening)
    }
}

//! From the last server's record to a new epoch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::clock::Clock;
use super::ending::Cause;
use super::history::History;
use super::mail::Term;
use super::marking::Arrears;
use super::marks::RecordedMarks;
use super::recovery::Recovery;
use super::restore::void_sessions;
use super::session::{Session, Stage};
use super::sessions::Sessions;
use super::syncs::Syncs;
use super::tokens::{Reservation, TOKEN_END};
use super::{Roster, RosterConfig};
use crate::model::{Label, Time};
use crate::record::{MarkKind, Record};
use crate::replica::{PassedTable, Stamp};
use crate::wire::change::Caveats;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the cluster's tokens, session ids or epochs are used up; check the system clock")]
pub struct Exhausted;

/// A server that is about to start. Its [`record`](Self::record) must be durable before it does.
pub struct Start {
    config: RosterConfig,
    record: Record,
    marks: RecordedMarks,
    first_token: u64,
    allowance: Duration,
    table: Option<Arc<PassedTable>>,
}

impl Start {
    /// Raises every counter above the record's, and above `wall_nanos`, the time since 1970, in
    /// case the record was lost or restored (G6). A table serves only the epoch that follows its
    /// own, and so only once (R6).
    pub fn new(
        config: RosterConfig,
        mut record: Record,
        table: Option<Arc<PassedTable>>,
        wall_nanos: u64,
    ) -> Result<Self, Exhausted> {
        let table = table.filter(|table| belongs_to(&mut record, table));
        let is_waiting = record.restored || record.owes_wait;
        let owed = is_waiting.then_some(record.longest_lease);
        let leases = record.sessions.iter().map(|it| it.lease).chain(owed);
        record.longest_lease = leases.fold(config.max_lease, Duration::max);
        // Nothing is granted in the wait, so the tokens can start where the clock will be by then.
        let head_start = if record.restored { record.longest_lease.as_nanos() as u64 } else { 0 };
        if record.restored && wall_nanos < record.epoch {
            tracing::error!("the clock is behind the restored record, so tokens may be repeated");
        }
        History::close_epoch(&mut record);
        record.writes = record.writes.saturating_add(1);
        let first_token = record.token_limit.max(wall_nanos + head_start + 1);
        if first_token >= TOKEN_END {
            return Err(Exhausted);
        }
        record.token_limit = (first_token + config.tokens_ahead).min(TOKEN_END);
        record.epoch = record.epoch.max(wall_nanos).checked_add(1).ok_or(Exhausted)?;
        record.next_session = record.next_session.max(wall_nanos + 1);
        record.standby = None;
        if record.restored {
            void_sessions(&mut record)?;
        }
        let marks = match &table {
            Some(table) => keep_marks(&mut record, table),
            None => load_marks(&mut record),
        };
        Ok(Self { config, record, marks, first_token, allowance: Duration::ZERO, table })
    }

    /// Says that an earlier server may go on answering heartbeats for this long. A session that is
    /// absent may be with that one, so it gets this much on top of its lease (R5).
    #[must_use]
    pub fn succeeding(self, allowance: Duration) -> Self {
        Self { allowance, ..self }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn finish(self, now: Time) -> (Roster, Term) {
        let Self { config, record, marks, first_token, allowance, table } = self;
        let Record { cluster, epoch, token_limit, next_session, .. } = record;
        let mut term = Term { cluster, epoch, first_token, token_limit, ..Term::default() };
        term.owes_wait = record.owes_wait;
        term.session_ids = lowest_session_id(&record)..next_session;
        term.marks = Arc::new(marks.iter().collect());
        let caveats = table.as_ref().map(|table| table.caveats());
        let awaited = if table.is_some() { 0 } else { record.sessions.len() };
        let mut roster = Roster {
            config,
            cluster,
            epoch,
            tokens: Reservation::new(first_token, token_limit),
            tokens_version: 0,
            sessions: Sessions::new(term.session_ids.clone()),
            recoveries: BTreeMap::new(),
            banned: record.banned.clone(),
            turned_away: BTreeSet::new(),
            marks,
            clearings: VecDeque::new(),
            shards_in_grace: config.shards,
            has_had_grace: awaited > 0 || record.owes_wait,
            standbys: Default::default(),
            history: History::new(&record),
            longest_lease: record.longest_lease,
            restore_wait_ends: None,
            clock: Clock::new(now),
            hearing: Default::default(),
            journal: Default::default(),
            peers: Default::default(),
            survey: None,
            is_survey_wanted: false,
            syncs: Syncs::new(config.shards),
            news: VecDeque::new(),
            totals: Default::default(),
            etcd: None,
        };
        if record.owes_wait {
            let wait = record.longest_lease + allowance;
            tracing::warn!(
                ?wait,
                "the record was restored: granting nothing until every earlier lease has run out"
            );
            roster.restore_wait_ends = Some(roster.clock.now() + wait);
        }
        term.table =
            table.inspect(|it| tracing::info!(epoch = it.stamp.epoch, "taking over the table"));
        if let sessions @ 1.. = awaited {
            tracing::info!(
                sessions,
                "grace: granting nothing until the recorded sessions are back"
            );
        }
        let naming = |session| record.namings.get(&session).copied().unwrap_or(0);
        for entry in record.sessions {
            let mut session = Session::new(entry, Stage::Live);
            session.label = record.labels.get(&entry.session).copied().unwrap_or(Label::NONE);
            (session.naming, session.published) = (naming(entry.session), None);
            session.watch.restating = true;
            session.evicted = entry.evicted.then_some(Cause::Evicted);
            session.expires = Some(roster.clock.now() + entry.lease + allowance);
            term.sessions.push(session.joined());
            roster.sessions.insert(session);
        }
        for entry in record.recoveries {
            let mut recovery = match &caveats {
                Some(all) => {
                    let caveats = all.get(&entry.session).copied().unwrap_or_default();
                    Recovery::handed_over(entry, config.shards, caveats)
                }
                None if entry.fragile => {
                    let mut recovery = Recovery::recorded(entry, config.shards);
                    recovery.arrears = Arrears::until(roster.marks.hurry());
                    recovery
                }
                None => Recovery::recorded(entry, config.shards),
            };
            recovery.naming = naming(entry.session);
            if entry.lost {
                recovery.log_lost();
            }
            term.recoveries.push(recovery.state());
            term.complete.extend(entry.complete.then_some(entry.session));
            term.known.extend((!recovery.blind).then_some(entry.session));
            roster.recoveries.insert(entry.session, recovery);
        }
        (roster, term)
    }
}

/// Ids follow the clock (G6), so under one that has always been sane none is as low as a node's
/// number, or has lost a digit.
fn lowest_session_id(record: &Record) -> u64 {
    /// In the year 2006.
    const SANE: u64 = 1 << 60;
    let sessions = record
        .sessions
        .iter()
        .map(|it| it.session)
        .chain(record.recoveries.iter().map(|it| it.session));
    let past = record.line.iter().flat_map(|it| [it.epoch, it.next_session]);
    let mut known = sessions.map(|it| it.get()).chain(past).chain([record.next_session]);
    if known.all(|it| it >= SANE) { SANE } else { 0 }
}

/// Whether a table is of the record's own epoch. One that has seen more than the record proves
/// that an old copy (R8).
fn belongs_to(record: &mut Record, table: &PassedTable) -> bool {
    let Stamp { cluster, epoch, writes } = table.stamp;
    if cluster == record.cluster && (epoch, writes) > (record.epoch, record.writes) {
        tracing::error!(epoch, "the table has seen more than the record, which is an old copy");
        record.epoch = epoch;
        record.declare_restored();
    }
    let belongs = (cluster, epoch) == (record.cluster, record.epoch) && !record.restored;
    if !belongs {
        tracing::warn!(epoch, "the table is stale, and is not used");
    }
    belongs
}

/// With a table no mark is lost. The shards tell which of these still stand.
fn keep_marks(record: &mut Record, table: &PassedTable) -> RecordedMarks {
    let caveats = table.caveats();
    for recovery in &mut record.recoveries {
        recovery.lost |=
            caveats.get(&recovery.session).is_some_and(|it| it.contains(Caveats::LOST));
    }
    let failures = BTreeSet::from_iter(record.recoveries.iter().map(|it| it.session));
    RecordedMarks::load(&record.marks, |mark, kind| failures.contains(&mark.from).then_some(kind))
}

/// Leaves `fragile` the failures whose marks turn firm here (R4).
fn load_marks(record: &mut Record) -> RecordedMarks {
    let failures = BTreeMap::from_iter(record.recoveries.iter().map(|it| (it.session, it)));
    let mut turned_firm = BTreeSet::new();
    let marks = RecordedMarks::load(&record.marks, |mark, kind| {
        let failure = failures.get(&mark.from)?;
        let is_past_vouching = failure.fragile || !failure.open && !failure.done;
        if kind == MarkKind::Provisional && is_past_vouching {
            turned_firm.insert(mark.from);
            return Some(MarkKind::Firm);
        }
        Some(kind)
    });
    for recovery in &mut record.recoveries {
        // The marks went with the last server, and nobody will bring these back.
        recovery.lost |= recovery.fragile && !recovery.complete;
        recovery.fragile = recovery.complete && turned_firm.contains(&recovery.session);
    }
    marks
}

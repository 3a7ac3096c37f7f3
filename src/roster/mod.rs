//! Sessions, leases and recoveries: what the control thread decides, with no I/O and no clock.
//!
//! A change is made in memory at once and bumps the record's version. What follows from it, for
//! shards and clients, waits in the journal until that version is durable (R1).
//!
//! ```text
//! bytes ─► peers ──┬─► session   join, resume, heartbeat, change of backup
//!                  ├─► members   who is there, for the sessions that ask
//!                  ├─► standbys  which one is in step, and a planned stop
//!                  ├─► history   what a client has seen, which may prove the record old
//!                  ├─► operate   an operator's questions and orders
//!                  ├─► ending    close, abandon: News::Freeze
//!                  └─► recovery  a verdict
//! a shard's report ┬─► ending    all have frozen it: record the end, and begin a recovery
//!                  ├─► recovery  what marks are left; `revise` is the one way to change one
//!                  ├─► marking   which marks the record needs; `marks` has them in pages
//!                  ├─► watch     progress with recalls and restating, or else eviction
//!                  └─► tokens, syncs
//! time ─► clock ─────► leases (session), periods, a survey (watch), the wait after a restore
//! written ─► journal ► effects: news, welcomes, farewells, notices, and replies by way of syncs
//! ```

mod arrears;
mod clock;
mod ending;
mod history;
mod invariants;
mod journal;
pub mod mail;
mod marking;
mod marks;
mod members;
mod operate;
mod peers;
mod periods;
mod recovery;
mod restore;
mod session;
mod sessions;
mod standbys;
mod start;
mod stats;
mod syncs;
mod tokens;
mod watch;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::model::limits::RECORDED_LABEL_BYTES_MAX;
use crate::model::{ClusterId, Epoch, NodeId, SessionId, SpaceSettings, Time};
use crate::record::{Record, label_bytes};
use crate::replica::Stamp;
use crate::transport::Outbox;
use crate::wire::ControlReply;
use clock::Clock;
use history::History;
use journal::{Effect, Journal};
use mail::{News, Report};
use marks::{RecordedMarks, Turn};
use peers::{Peers, PendingReply};
use periods::Hearing;
use recovery::Recovery;
use sessions::Sessions;
pub use standbys::Parting;
use standbys::Standbys;
pub use start::{Exhausted, Start};
pub use stats::Stats;
use stats::Totals;
use syncs::Syncs;
use tokens::Reservation;
use watch::Survey;

/// A server's settings, as far as they concern the roster.
#[derive(Clone, Copy, Debug)]
pub struct RosterConfig {
    pub shards: usize,
    /// How long a backup goes first; none for as long as it takes.
    pub recovery_period: Option<Duration>,
    /// A backup's verdict does not end the period early.
    pub full_period: bool,
    /// The longest lease that a join may ask for.
    pub max_lease: Duration,
    /// How long a recovery lasts before its provisional marks are recorded.
    pub provisional_delay: Duration,
    /// The fewest tokens to reserve ahead of need.
    pub tokens_ahead: u64,
    /// Keep a standby in step at all times, and not only at a planned stop.
    pub replicate: bool,
    /// How long a standby may be silent.
    pub standby_patience: Duration,
    /// What drives the shards' sockets, for `status`.
    pub io: &'static str,
}

impl RosterConfig {
    /// On the same server, for a space with these settings.
    pub fn with(self, settings: SpaceSettings) -> Self {
        let recovery_period = settings.recovery_period_ms.map(Duration::from_millis);
        let (full_period, max_lease) = (settings.full_period, settings.max_lease());
        Self { recovery_period, full_period, max_lease, ..self }
    }
}

pub struct Roster {
    config: RosterConfig,
    cluster: ClusterId,
    epoch: Epoch,
    tokens: Reservation,
    /// The version of the record that has the latest reservation.
    tokens_version: u64,
    sessions: Sessions,
    recoveries: BTreeMap<SessionId, Recovery>,
    banned: BTreeSet<NodeId>,
    /// Those of them whose try at joining is in the log.
    turned_away: BTreeSet<NodeId>,
    marks: RecordedMarks,
    /// Shards that wait to confirm an operator's clearing of marks.
    clearings: VecDeque<(Turn, usize)>,
    shards_in_grace: usize,
    /// The shards have had to wait for some session.
    has_had_grace: bool,
    standbys: Standbys,
    history: History,
    longest_lease: Duration,
    /// Until when sessions from before a restore may trust their locks.
    restore_wait_ends: Option<Time>,

    clock: Clock,
    hearing: Hearing,
    journal: Journal,
    peers: Peers,
    survey: Option<Survey>,
    /// A shard has asked for one.
    is_survey_wanted: bool,
    syncs: Syncs,
    news: VecDeque<News>,
    totals: Totals,
    /// For its status alone.
    pub etcd: Option<crate::wire::operator::EtcdRow>,
}

impl Roster {
    pub fn stamp(&self) -> Stamp {
        Stamp { cluster: self.cluster, epoch: self.epoch, writes: self.history.receipt.writes }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Whether it has no session and remembers no failure.
    pub fn is_empty(&self) -> bool {
        self.sessions.len() == 0 && self.recoveries.is_empty()
    }

    /// Sessions keep their leases, and a period that runs keeps its length.
    pub fn revise_settings(&mut self, settings: SpaceSettings) {
        self.config = self.config.with(settings);
        if self.longest_lease < self.config.max_lease {
            self.longest_lease = self.config.max_lease;
            self.journal.change();
        }
    }

    pub fn handle_report(&mut self, shard: usize, report: Report, out: &mut Outbox) {
        match report {
            Report::Frozen(session, frozen) => self.handle_frozen(shard, session, frozen),
            Report::Marks(session, summary) => self.handle_marks(shard, session, summary),
            Report::Unsettled(session) => self.revise(session, |it| it.note_unsettled(shard)),
            Report::GraceEnded => self.handle_grace_ended(),
            Report::TokensLow(next) => self.reserve_tokens(next),
            Report::WantsSurvey => self.is_survey_wanted = true,
            Report::Surveyed(progress, heard) => self.handle_surveyed(progress, heard),
            Report::Synced(number, load) => {
                self.syncs.note_answer(shard, number, load);
                while let Some(reply) = self.syncs.next_finished() {
                    self.send_reply(reply, out);
                }
            }
            Report::MarkChanges(changes) => self.handle_mark_changes(shard, changes),
            Report::MarksCleared(cleared, from) => self.handle_marks_cleared(shard, cleared, from),
            Report::StandbyCaughtUp(life) => self.handle_standby_caught_up(life),
            Report::StandbyLost(life) => self.remove_standby(life, "a shard has lost it"),
        }
    }

    /// Runs the timers and acts on all that is durable. Call it last in a turn, with a time read
    /// after the turn's input.
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        let surveyed_at = self.survey.as_ref().map_or(Time::NEVER, |survey| survey.asked);
        self.hearing.finish_turn(now);
        if let Some(elapsed) = self.clock.advance(now, surveyed_at, self.journal.awaiting_since()) {
            self.run_periods(elapsed);
            self.expire_leases();
            self.end_restore_wait_if_due();
            self.ask_for_provisional_marks();
            self.merge_temporary_failures();
            self.start_survey();
        }
        self.ask_to_write_marks();
        let mut has_failure = false;
        while let Some(effect) = self.journal.next_durable() {
            has_failure |= matches!(effect, Effect::Dismiss(_, ControlReply::Failed));
            match effect {
                Effect::Tell(news) => self.news.push_back(news),
                Effect::Admit(session) => self.admit(session, out),
                Effect::Dismiss(session, farewell) => self.dismiss(session, farewell, out),
                Effect::Announce(notice) => self.announce(notice, out),
                Effect::Reply(owed) => self.reply_once_synced(owed),
            }
        }
        if has_failure {
            // Whoever gets its locks must be able to disprove a copy in which it lives (R8).
            self.peers.send_receipt_to_all(self.history.receipt, out);
        }
        self.tell_audience(out);
        self.tend_standbys(out);
        if cfg!(debug_assertions) {
            self.check_everything();
        }
    }

    pub fn deadline(&self) -> Time {
        let idle = self.sessions.len() == 0
            && self.journal.is_written()
            && self.standbys.is_idle()
            && self.restore_wait_ends.is_none()
            && !self.marks.has_changes()
            && !self.recoveries.values().any(Recovery::is_timed);
        if idle { Time::NEVER } else { self.clock.next_tick() }
    }

    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// A record to write. There is one write at a time, and it carries every change so far.
    pub fn poll_write(&mut self) -> Option<Record> {
        self.journal.start_write(self.clock.now()).then(|| self.take_mark_pages())?;
        self.history.writes = self.history.writes.saturating_add(1);
        let record = self.record();
        self.check_record(&record);
        Some(record)
    }

    /// Takes the outcome of that write. A failed one is tried again.
    pub fn handle_written(&mut self, outcome: Result<(), String>) {
        self.totals.writes += 1;
        self.totals.failed_writes += u64::from(outcome.is_err());
        if outcome.is_ok() {
            self.confirm_mark_pages();
            self.history.confirm_write(self.epoch);
        }
        self.journal.finish_write(outcome, self.clock.now());
    }

    fn record(&self) -> Record {
        let sessions = || self.sessions.iter().filter(|session| session.is_recorded());
        let mut room = RECORDED_LABEL_BYTES_MAX;
        let labels = sessions().filter_map(|it| Some((it.entry.session, it.label.given()?)));
        let labels = labels.map_while(|it| {
            room = room.checked_sub(label_bytes(&it.1))?;
            Some(it)
        });
        let namings = sessions().map(|it| (it.entry.session, it.naming));
        let namings = namings.chain(self.recoveries.values().map(|it| (it.session, it.naming)));
        Record {
            cluster: self.cluster,
            epoch: self.epoch,
            token_limit: self.tokens.limit(),
            next_session: self.sessions.next_id(),
            writes: self.history.writes,
            receipt_key: self.history.receipt_key,
            restored: false,
            owes_wait: self.restore_wait_ends.is_some(),
            longest_lease: self.longest_lease,
            line: self.history.line.clone(),
            sessions: sessions().map(|session| session.entry).collect(),
            labels: labels.collect(),
            namings: namings.filter(|it| it.1 > 0).collect(),
            banned: self.banned.clone(),
            recoveries: self.recoveries.values().map(Recovery::entry).collect(),
            marks: self.marks.taken_pages(),
            standby: self.standbys.named(),
        }
    }

    fn reserve_tokens(&mut self, next: u64) {
        if self.tokens.extend_beyond(next, self.config.tokens_ahead) {
            self.tokens_version = self.journal.change();
            self.journal.then(Effect::Tell(News::Tokens(self.tokens.limit())));
        }
    }

    fn reply_once_synced(&mut self, reply: PendingReply) {
        self.news.push_back(self.syncs.start(reply));
    }
}

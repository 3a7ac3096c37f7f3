//! Sessions, leases and recoveries: what the control thread decides, with no I/O and no clock.
//!
//! A change is made in memory at once and bumps the record's version. What follows from it, for
//! shards and clients, waits in the journal until that version is durable (R1).

mod clock;
mod ending;
mod journal;
pub mod mail;
mod operate;
mod peers;
mod porter;
mod recovery;
mod session;
mod start;
mod vitals;
mod watch;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::model::limits::TOKENS_AHEAD_MAX;
use crate::model::{ClusterId, Epoch, NodeId, SessionId, Time};
use crate::record::Record;
use crate::roster::mail::{Load, ToRoster, ToShard};
use crate::transport::Outbox;
use clock::Clock;
use journal::{Effect, Journal};
use peers::{Owed, Peers};
pub use porter::Porter;
use recovery::Recovery;
use session::Session;
pub use start::{Exhausted, Start};
use vitals::Totals;
pub use vitals::Vitals;
use watch::Survey;

/// Tokens have 63 bits, so that languages without unsigned numbers can compare them.
const TOKEN_END: u64 = 1 << 63;

/// What the roster needs to know that never changes.
#[derive(Clone, Copy, Debug)]
pub struct RosterConfig {
    /// How many shards there are.
    pub shards: usize,
    /// How long a backup goes first; none for as long as it takes.
    pub recovery_period: Option<Duration>,
    /// A backup's verdict does not end the period early.
    pub full_period: bool,
    /// The fewest tokens to reserve ahead of need.
    pub tokens_ahead: u64,
    /// What drives the shards' sockets, for `status`.
    pub io: &'static str,
}

/// The roster.
///
/// Each turn, a driver hands in the connections' [bytes](crate::transport::Endpoint), the shards'
/// [mail](Self::handle_mail) and the outcome of a [write](Self::handle_written), then calls
/// [`handle_time`](Self::handle_time). Then it sends the outbox, sends each
/// [`poll_mail`](Self::poll_mail) to every shard, starts a [`poll_write`](Self::poll_write), and
/// waits no later than the [`deadline`](Self::deadline).
pub struct Roster {
    config: RosterConfig,
    cluster: ClusterId,
    epoch: Epoch,
    first_token: u64,
    token_limit: u64,
    next_session: u64,

    sessions: BTreeMap<SessionId, Session>,
    by_node: BTreeMap<NodeId, SessionId>,
    recoveries: BTreeMap<SessionId, Recovery>,
    shards_in_grace: usize,

    clock: Clock,
    journal: Journal,
    peers: Peers,
    survey: Option<Survey>,
    mail: VecDeque<ToShard>,
    /// Replies that wait for every shard to answer the `Sync` with their number.
    unsynced: VecDeque<(u64, Owed)>,
    syncs_sent: u64,
    /// By shard: the last `Sync` that it answered, and its load then.
    synced: Vec<(u64, Load)>,
    totals: Totals,
}

impl Roster {
    /// Takes one message from a shard.
    pub fn handle_mail(&mut self, shard: usize, report: ToRoster, out: &mut Outbox) {
        match report {
            ToRoster::Frozen(session, leavings) => self.handle_frozen(shard, session, leavings),
            ToRoster::Tally(session, tally) => self.handle_tally(shard, session, tally),
            ToRoster::Unsettled(session) => self.revise(session, Recovery::lose_knowledge),
            ToRoster::GraceEnded => self.handle_grace_ended(),
            ToRoster::TokensLow(next) => self.reserve_tokens(next),
            ToRoster::Surveyed(progress) => self.handle_surveyed(progress),
            ToRoster::Synced(number, load) => self.handle_synced(shard, number, load, out),
            ToRoster::MarksCleared(lock) => tracing::warn!(%lock, "an operator cleared the marks"),
        }
    }

    /// Runs the timers and acts on all that is durable. Call it last in a turn, with a time read
    /// after the turn's input.
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        let surveyed_at = self.survey.as_ref().map_or(Time::NEVER, |survey| survey.asked);
        if self.clock.advance(now, surveyed_at.min(self.journal.awaiting_since())) {
            self.expire_leases();
            self.start_periods();
            self.expire_periods();
            self.start_survey();
        }
        while let Some(effect) = self.journal.next_durable() {
            match effect {
                Effect::Tell(news) => self.mail.push_back(news),
                Effect::Admit(session) => self.admit(session, out),
                Effect::Dismiss(session, farewell) => self.dismiss(session, farewell, out),
                Effect::Announce(notice) => self.announce(notice, out),
                Effect::Reply(owed) => self.reply_once_synced(owed),
            }
        }
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    pub fn deadline(&self) -> Time {
        let idle = self.sessions.is_empty()
            && self.journal.is_written()
            && !self.recoveries.values().any(Recovery::is_timed);
        if idle { Time::NEVER } else { self.clock.next_tick() }
    }

    /// The next message, for every shard.
    pub fn poll_mail(&mut self) -> Option<ToShard> {
        self.mail.pop_front()
    }

    /// A record to write. There is one write at a time, and it carries every change so far.
    pub fn poll_write(&mut self) -> Option<Record> {
        self.journal.start_write(self.clock.now()).then(|| self.record())
    }

    /// Takes the outcome of that write. A failed one is tried again.
    pub fn handle_written(&mut self, outcome: Result<(), String>) {
        self.totals.writes += 1;
        self.totals.failed_writes += u64::from(outcome.is_err());
        self.journal.finish_write(outcome, self.clock.now());
    }

    fn record(&self) -> Record {
        let sessions = self.sessions.values().filter(|session| session.is_recorded());
        Record {
            cluster: self.cluster,
            epoch: self.epoch,
            token_limit: self.token_limit,
            next_session: self.next_session,
            sessions: sessions.map(|session| session.entry).collect(),
            recoveries: self.recoveries.values().map(Recovery::entry).collect(),
        }
    }

    /// The reserve grows with use. A large one at the start would carry a server that restarts
    /// in a loop ahead of the clock, which is all that orders tokens after a lost record (G6).
    fn reserve_tokens(&mut self, next: u64) {
        let earned = (next - self.first_token).saturating_mul(16);
        let ahead = earned.saturating_add(self.config.tokens_ahead).min(TOKENS_AHEAD_MAX);
        let limit = (next + ahead).min(TOKEN_END);
        if limit > self.token_limit {
            self.token_limit = limit;
            self.journal.change();
            self.journal.then(Effect::Tell(ToShard::Tokens(limit)));
        } else if limit == TOKEN_END {
            tracing::error!("the fencing tokens are about to run out; then nothing is granted");
        }
    }

    fn reply_once_synced(&mut self, owed: Owed) {
        self.syncs_sent += 1;
        self.mail.push_back(ToShard::Sync(self.syncs_sent));
        self.unsynced.push_back((self.syncs_sent, owed));
    }

    fn handle_synced(&mut self, shard: usize, number: u64, load: Load, out: &mut Outbox) {
        self.synced[shard] = (number, load);
        let by_all = self.synced.iter().map(|&(number, _)| number).min().unwrap_or(0);
        while self.unsynced.front().is_some_and(|&(number, _)| number <= by_all) {
            let (_, owed) = self.unsynced.pop_front().expect("just seen");
            self.pay(owed, out);
        }
    }
}

//! A session's side of the protocol, with no I/O and no clock.

mod answers;
mod control;
mod directory;
mod handshake;
mod ledger;
mod link;
mod links;
mod requests;
mod restate;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Config, Error, Event};
use crate::auth::{KeyRing, Nonces};
use crate::model::{Address, Backup, NodeId, Refusal, SessionId, Time};
use crate::wire::{Route, Verdict, Welcome};
use directory::Directory;
use ledger::{Key, Ledger};
use link::Link;

/// What the driver must do to its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Open a connection for this route to this server.
    Connect(Route, Address),
    /// Drop this route's connection, and report nothing more from it.
    Disconnect(Route),
    /// A server takes none of the keys. Read their file again, if there is one, and then call
    /// [`Machine::handle_keys_reloaded`].
    ReloadKeys,
}

/// Where a session is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Not yet ready; it gives up at this time.
    Joining(Time),
    Open,
    /// Closing: cancelled requests are not all answered.
    Draining,
    /// Closing: the shards have not all confirmed that they have everything.
    Confirming,
    /// `Close` has been sent.
    Closing,
    Abandoning,
    Ended,
}

/// One session.
///
/// A driver repeats these steps:
/// 1. carry out each [`poll_action`](Self::poll_action), then write each [`output`](Self::output);
/// 2. wait for input or the [`deadline`](Self::deadline);
/// 3. call [`handle_bytes`](Self::handle_bytes) and [`handle_closed`](Self::handle_closed), with
///    step 1's actions after each, then [`handle_time`](Self::handle_time);
/// 4. take each [`next_event`](Self::next_event), making requests as it goes.
///
/// A shard's frames take effect only in step 4, so what the machine believes is always what its
/// host has been told.
pub struct Machine {
    config: Config,
    keys: Option<KeyRing>,
    nonces: Nonces,
    key: u64,
    now: Time,
    phase: Phase,
    /// The newest server's welcome.
    welcome: Option<Welcome>,
    valid_until: Time,
    jeopardy: bool,
    node_in_use: bool,

    directory: Directory,
    last_failure: String,
    /// Handshakes that have failed over keys since the last welcome.
    denials: usize,
    control: Link,
    shards: Vec<Link>,
    /// The shard whose input `next_event` is reading.
    reading: usize,

    ledger: Ledger,
    timeouts: BTreeSet<(Time, Key)>,
    /// Requests whose `Cancel` is on its way, and what their answer will be.
    withdrawn: BTreeMap<Key, Refusal>,
    /// Failed sessions with a mark that this one knows of and holds no inherited hold for.
    /// A restarted server must hear of these, or the mark would vanish unreported (R4).
    unsettled: BTreeSet<SessionId>,
    /// Unconfirmed verdicts, and whether each has been sent on the current connection.
    verdicts: Vec<(SessionId, Verdict, bool)>,
    backup_change: Option<Backup>,

    actions: VecDeque<Action>,
    notices: VecDeque<Event>,
}

impl Machine {
    /// A session that starts joining one of `servers`. Both numbers are to be random:
    /// `key` ties its connections together, and `seed` keys its table.
    pub fn new(
        config: &Config,
        servers: Vec<Address>,
        key: u64,
        seed: u64,
        nonces: Nonces,
        now: Time,
    ) -> Self {
        let mut machine = Self {
            key,
            now,
            phase: Phase::Joining(now + config.connect_timeout),
            config: Config { keys: None, ..config.clone() },
            keys: config.keys.as_ref().map(KeyRing::of),
            nonces,
            welcome: None,
            valid_until: Time(0),
            jeopardy: false,
            node_in_use: false,
            directory: Directory::new(servers),
            last_failure: "no answer".into(),
            denials: 0,
            control: Link::new(),
            shards: Vec::new(),
            reading: 0,
            ledger: Ledger::new(seed),
            timeouts: BTreeSet::new(),
            withdrawn: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            verdicts: Vec::new(),
            backup_change: None,
            actions: VecDeque::new(),
            notices: VecDeque::new(),
        };
        machine.handle_time(now);
        machine
    }

    /// The node and the session, once joined.
    pub fn identity(&self) -> Option<(NodeId, SessionId)> {
        self.welcome.map(|welcome| (welcome.node, welcome.session))
    }

    /// Until when the session's holds may be trusted (S1).
    pub fn valid_until(&self) -> Time {
        self.valid_until
    }

    /// Whether the session is past joining, one way or the other.
    pub fn has_settled_in(&self) -> bool {
        !matches!(self.phase, Phase::Joining(_))
    }

    /// The error with which the session ended, while the host has not taken that event.
    pub fn failure(&self) -> Option<&Error> {
        match self.notices.back() {
            Some(Event::Lost(error)) => Some(error),
            _ => None,
        }
    }

    /// The next thing to do to a connection.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    pub fn deadline(&self) -> Time {
        let own = match self.phase {
            Phase::Ended => return Time::NEVER,
            Phase::Joining(deadline) => deadline,
            _ if self.trusts_lease() && !self.jeopardy => self.valid_until,
            _ => Time::NEVER,
        };
        let timeout = self.timeouts.first().map_or(Time::NEVER, |&(deadline, _)| deadline);
        own.min(timeout).min(self.links_deadline())
    }

    /// Runs the timers.
    pub fn handle_time(&mut self, now: Time) {
        self.advance(now);
        match self.phase {
            Phase::Ended => return,
            Phase::Joining(deadline) if now >= deadline => {
                let error = match self.config.node {
                    Some(node) if self.node_in_use => Error::NodeInUse(node),
                    _ => Error::Unreachable(self.last_failure.clone()),
                };
                return self.end(Event::Lost(error));
            }
            _ => {}
        }
        while self.timeouts.first().is_some_and(|&(deadline, _)| deadline <= now) {
            let (_, key) = self.timeouts.pop_first().expect("just seen");
            self.withdraw(key, Refusal::Timeout);
        }
        self.tend_links();
    }

    /// The next answer or notice. There is none before `Ready`, unless joining fails.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        while self.has_settled_in() {
            if !self.notices.is_empty() {
                return self.notices.pop_front();
            }
            let shard = self.shard_with_input()?;
            let event = match self.phase {
                Phase::Open => self.read_answer(shard),
                _ => self.read_answer_while_closing(shard),
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }

    /// Whether [`next_event`](Self::next_event) has anything to look at.
    pub fn has_events(&self) -> bool {
        self.has_settled_in() && !self.notices.is_empty()
            || self.reads_answers() && self.shards.iter().any(Link::has_frame)
    }

    #[inline]
    fn shard_with_input(&mut self) -> Option<usize> {
        if !self.reads_answers() {
            return None;
        }
        if !self.shards[self.reading].has_frame() {
            let mut turn = (self.reading..self.shards.len()).chain(0..self.reading);
            self.reading = turn.find(|&shard| self.shards[shard].has_frame())?;
        }
        Some(self.reading)
    }

    /// In jeopardy a grant stays unread: the lock may be someone else's by now (S3).
    #[inline]
    fn reads_answers(&self) -> bool {
        self.trusts_lease() && !self.jeopardy
    }

    #[inline]
    fn trusts_lease(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining | Phase::Confirming)
    }

    fn advance(&mut self, now: Time) {
        // A driver may hand in a reading from before a pause, which must not revive the lease.
        self.now = self.now.max(now);
        let expired = self.now >= self.valid_until;
        if self.trusts_lease() && expired != self.jeopardy {
            self.jeopardy = expired;
            self.notices.push_back(if expired { Event::Jeopardy } else { Event::Resumed });
        }
    }

    fn end(&mut self, event: Event) {
        self.phase = Phase::Ended;
        self.valid_until = Time(0);
        self.ledger = Ledger::new(0);
        self.disconnect_shards();
        self.disconnect(Route::Control);
        self.notices.push_back(event);
    }
}

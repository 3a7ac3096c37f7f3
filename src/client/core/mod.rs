//! A session's side of the protocol, with no I/O, no clock and no randomness of its own.
//!
//! | file | job |
//! |---|---|
//! | `requests`, `answers`, `withdrawals` | locks: from the host, from the shards, and taken back |
//! | `control`, `phase` | the session as a whole |
//! | `handshake`, `restate`, `reconnect` | a connection's start, first words and end |
//! | `lookout` | word from a standby of a new active server |
//!
//! The other files each have one part of [`Machine`], and know nothing of it.

mod answers;
mod control;
mod handshake;
mod joining;
mod lease;
mod ledger;
mod link;
mod lookout;
mod phase;
mod reconnect;
mod requests;
mod restate;
mod routes;
mod servers;
pub(super) mod verdicts;
mod withdrawals;

use std::collections::{BTreeSet, VecDeque};

use super::{Config, Error, Event};
use crate::auth::Nonces;
use crate::model::{Address, Backup, Epoch, NodeId, SessionId, Time};
use crate::wire::{Receipt, Route, Welcome};
use handshake::Credentials;
use joining::Joining;
use lease::Lease;
use ledger::Ledger;
use link::Link;
use lookout::Lookout;
use phase::Phase;
use routes::Routes;
use servers::Servers;
use verdicts::Verdicts;
use withdrawals::Withdrawals;

/// One of a session's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line {
    /// To a standby.
    Lookout,
    Session(Route),
}

impl Line {
    /// Zero for the lookout, then the routes in order.
    pub fn number(self) -> usize {
        if let Self::Session(route) = self { route.number() + 1 } else { 0 }
    }

    pub fn numbered(number: usize) -> Self {
        number.checked_sub(1).map_or(Self::Lookout, |route| Route::numbered(route).into())
    }
}

impl From<Route> for Line {
    fn from(route: Route) -> Self {
        Self::Session(route)
    }
}

/// What the driver must do to its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Open a connection for this line to this server.
    Connect(Line, Address),
    /// Drop this line's connection, and report nothing more from it.
    Disconnect(Line),
    /// A server takes none of the keys. Read their file again, if there is one, and then call
    /// [`Machine::handle_keys_reloaded`].
    ReloadKeys,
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
    now: Time,
    phase: Phase,
    joining: Joining,
    lease: Lease,

    credentials: Credentials,
    servers: Servers,
    /// The newest server's welcome.
    welcome: Option<Welcome>,
    routes: Routes,
    lookout: Lookout,

    ledger: Ledger,
    withdrawals: Withdrawals,
    /// Failed sessions with a mark that this one knows of and holds no inherited hold for.
    /// A restarted server must hear of these, or the mark would vanish unreported (R4).
    unsettled: BTreeSet<SessionId>,
    verdicts: Verdicts<()>,
    /// As it was last confirmed.
    backup: Backup,
    backup_change: Option<Backup>,
    /// The last one in this epoch.
    receipt: Receipt,

    actions: VecDeque<Action>,
    events: VecDeque<Event>,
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
            now,
            phase: Phase::Joining,
            joining: Joining::new(config.connect_timeout, now),
            lease: Lease::new(config.lease),
            credentials: Credentials::new(config, key, nonces),
            servers: Servers::new(servers),
            welcome: None,
            routes: Routes::new(config.lease),
            lookout: Lookout::new(),
            ledger: Ledger::new(seed),
            withdrawals: Withdrawals::default(),
            unsettled: BTreeSet::new(),
            verdicts: Verdicts::new(),
            backup: config.backup,
            backup_change: None,
            receipt: Receipt::NONE,
            actions: VecDeque::new(),
            events: VecDeque::new(),
        };
        machine.handle_time(now);
        machine
    }

    pub fn identity(&self) -> Option<(NodeId, SessionId)> {
        self.welcome.map(|welcome| (welcome.node, welcome.session))
    }

    /// The newest epoch and count of the record's writes that it knows of.
    pub fn witnessed(&self) -> Option<(Epoch, u64)> {
        self.welcome.map(|welcome| (welcome.epoch, self.receipt.writes))
    }

    /// Until when the session's holds may be trusted (S1).
    pub fn valid_until(&self) -> Time {
        self.lease.valid_until()
    }

    pub fn is_past_joining(&self) -> bool {
        self.phase != Phase::Joining
    }

    /// The error with which the session ended, while the host has not taken that event.
    pub fn failure(&self) -> Option<&Error> {
        match self.events.back() {
            Some(Event::Lost(error)) => Some(error),
            _ => None,
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether an action that the driver has yet to take drops a line's connection.
    pub fn is_dropping(&self, line: Line) -> bool {
        self.actions.contains(&Action::Disconnect(line))
    }

    /// The lines that may have a connection.
    pub fn lines(&self) -> impl Iterator<Item = Line> + use<> {
        (0..self.routes.shards().len() + 2).map(Line::numbered)
    }

    /// Control first.
    fn routes(&self) -> impl Iterator<Item = Route> + use<> {
        (0..=self.routes.shards().len()).map(Route::numbered)
    }

    fn link(&self, line: Line) -> &Link {
        if let Line::Session(route) = line { &self.routes[route] } else { &self.lookout.link }
    }

    fn link_mut(&mut self, line: Line) -> &mut Link {
        if let Line::Session(route) = line {
            &mut self.routes[route]
        } else {
            &mut self.lookout.link
        }
    }

    pub fn output(&self, line: Line) -> &[u8] {
        self.link(line).output()
    }

    pub fn handle_written(&mut self, line: Line, count: usize) {
        self.link_mut(line).handle_written(count);
    }

    pub fn wants_input(&self, line: Line) -> bool {
        self.link(line).wants_input()
    }

    pub fn handle_bytes(&mut self, line: Line, bytes: &[u8], now: Time) {
        self.advance(now);
        self.link_mut(line).receive(bytes, now);
        let Line::Session(route) = line else { return self.read_lookout() };
        self.continue_handshake(route);
        if route == Route::Control {
            self.read_control();
        }
    }

    /// Says that a line's connection has ended or could not be made.
    pub fn handle_closed(&mut self, line: Line, cause: &str, now: Time) {
        self.advance(now);
        let Line::Session(route) = line else { return self.drop_lookout() };
        // Unread answers can go, since the restatement asks again; the server's last word cannot.
        match self.routes[route].final_rejection() {
            Some(rejection) => self.handle_rejection(route, rejection),
            None => self.fail_link(route, cause),
        }
    }

    pub fn deadline(&self) -> Time {
        let own = match self.phase {
            Phase::Ended => return Time::NEVER,
            Phase::Joining => self.joining.deadline(),
            _ if self.reads_answers() => self.valid_until(),
            _ => Time::NEVER,
        };
        let links = self.routes().map(|route| self.link_deadline(route));
        let own = own.min(self.lookout.deadline());
        links.fold(own.min(self.withdrawals.deadline()), Time::min)
    }

    pub fn handle_time(&mut self, now: Time) {
        self.advance(now);
        match self.phase {
            Phase::Ended => {}
            Phase::Joining if now >= self.joining.deadline() => {
                self.end(Event::Lost(self.joining.error(self.credentials.node())));
            }
            _ => {
                self.withdraw_overdue(now);
                self.routes().for_each(|route| self.tend_link(route));
                self.tend_lookout();
            }
        }
    }

    /// The next answer or notice. There is none before `Ready`, unless joining fails.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        while self.is_past_joining() {
            if !self.events.is_empty() {
                return self.events.pop_front();
            }
            if !self.reads_answers() {
                return None;
            }
            let shard = self.routes.shard_with_input()?;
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
        self.is_past_joining() && !self.events.is_empty()
            || self.reads_answers() && self.routes.shards().iter().any(Link::has_frame)
    }
}

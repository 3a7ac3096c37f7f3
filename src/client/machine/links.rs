//! Opening, probing and replacing a session's connections (S3, S4).

use std::time::Duration;

use super::link::{Link, State};
use super::{Action, Machine, Phase};
use crate::client::{Error, Event};
use crate::model::limits::CLIENT_INPUT_BYTES_MAX;
use crate::model::{Address, Time};
use crate::wire::{
    ControlRequest, Fault, Hello, Message, Opcode, Redirect, Rejection, Role, Route, Welcome,
    split_frame,
};

const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(50);
/// However long the lease, a handshake gets no longer than this.
const HANDSHAKE_PATIENCE_MAX: Duration = Duration::from_secs(2);
/// Added to a rival's lease, for its failure to be declared and recorded.
const RIVAL_SLACK: Duration = Duration::from_secs(1);

impl Machine {
    /// The routes that may have a connection.
    pub fn routes(&self) -> impl Iterator<Item = Route> + use<> {
        (0..=self.shards.len()).map(Route::numbered)
    }

    /// The bytes waiting to be written to a route's connection.
    pub fn output(&self, route: Route) -> &[u8] {
        self.link(route).output.unread()
    }

    /// Says that the first `count` of those bytes were written.
    pub fn handle_written(&mut self, route: Route, count: usize) {
        let output = &mut self.link_mut(route).output;
        output.take(count);
        output.compact();
    }

    /// Whether an action that the driver has yet to take drops a route's connection.
    pub fn is_dropping(&self, route: Route) -> bool {
        self.actions.contains(&Action::Disconnect(route))
    }

    /// Whether the driver should read from a route's connection.
    pub fn wants_input(&self, route: Route) -> bool {
        self.link(route).input.unread().len() < CLIENT_INPUT_BYTES_MAX
    }

    /// Takes bytes that a route's connection has received.
    pub fn handle_bytes(&mut self, route: Route, bytes: &[u8], now: Time) {
        self.advance(now);
        let quiet_until = now + self.config.lease / 3;
        let link = self.link_mut(route);
        link.input.compact();
        link.input.bytes.extend_from_slice(bytes);
        match &mut link.state {
            State::Down { .. } => return,
            State::Greeting { .. } => self.read_welcome(route),
            State::Up { probe_at, dead_at } => {
                *dead_at = Time::NEVER;
                if route != Route::Control {
                    *probe_at = quiet_until;
                }
            }
        }
        if route == Route::Control {
            self.read_control();
        }
    }

    /// Says that a route's connection has ended or could not be made.
    pub fn handle_closed(&mut self, route: Route, cause: &str, now: Time) {
        self.advance(now);
        // Unread answers can go, since the restatement asks again; the server's last word cannot.
        let mut unread = self.link(route).input.unread();
        let frames = std::iter::from_fn(|| split_frame(&mut unread));
        match frames.last().map(|(frame, body)| Rejection::decode(frame, body)) {
            Some(Ok(rejection)) => self.handle_rejection(route, rejection),
            _ => self.fail_link(route, cause),
        }
    }

    pub(super) fn links_deadline(&self) -> Time {
        let deadlines = self.routes().map(|route| match self.link(route).state {
            State::Down { retry_at } if self.may_connect(route) => retry_at,
            State::Down { .. } => Time::NEVER,
            State::Greeting { give_up_at } => give_up_at,
            State::Up { probe_at, dead_at } => probe_at.min(dead_at),
        });
        deadlines.min().unwrap_or(Time::NEVER)
    }

    pub(super) fn tend_links(&mut self) {
        let now = self.now;
        for route in self.routes() {
            match self.link(route).state {
                State::Greeting { give_up_at: at } | State::Up { dead_at: at, .. } if at <= now => {
                    self.fail_link(route, "no answer");
                }
                State::Up { probe_at, .. } if probe_at <= now => self.probe(route),
                State::Down { retry_at } if retry_at <= now && self.may_connect(route) => {
                    self.connect(route);
                }
                _ => {}
            }
        }
    }

    /// With these fractions a silent control connection is replaced in half a lease, which leaves
    /// the other half to renew over the new one.
    pub(super) fn probe(&mut self, route: Route) {
        let (now, lease) = (self.now, self.config.lease);
        let link = self.link_mut(route);
        let State::Up { dead_at, .. } = link.state else { return };
        link.state = State::Up { probe_at: now + lease / 6, dead_at: dead_at.min(now + lease / 3) };
        match route {
            Route::Control => link.send(ControlRequest::Heartbeat(now.0)),
            Route::Shard(_) => link.ping(),
        }
    }

    /// Only the control connection finds out which server is the active one.
    fn may_connect(&self, route: Route) -> bool {
        route == Route::Control || self.control.is_up()
    }

    fn connect(&mut self, route: Route) {
        let Self { key, ref config, .. } = *self;
        let role = match self.welcome {
            Some(Welcome { session, cluster, epoch, .. }) => {
                let seen = self.link(route).seen;
                Role::Attach { session, key, cluster, epoch, seen }
            }
            None => {
                let crate::Config { node, backup, lease, recall_timeout, .. } = *config;
                let node = node.unwrap_or(0);
                Role::Join { node, key, backup, lease, recall_timeout }
            }
        };
        let give_up_at = self.now + HANDSHAKE_PATIENCE_MAX.min(config.lease / 5);
        let link = self.link_mut(route);
        link.state = State::Greeting { give_up_at };
        Hello { route, role }.encode(&mut link.output.bytes);
        self.actions.push_back(Action::Connect(route, self.directory.current()));
    }

    fn read_welcome(&mut self, route: Route) {
        let input = &mut self.link_mut(route).input;
        let mut unread = input.unread();
        let expected = [Opcode::Welcome, Opcode::Rejection, Opcode::Redirect].map(|it| it as u8);
        if unread.first().is_some_and(|opcode| !expected.contains(opcode)) {
            return self.fail_link(route, &Fault::NotHeirlock.to_string());
        }
        let Some((frame, body)) = split_frame(&mut unread) else { return };
        if let Ok(rejection) = Rejection::decode(frame, body) {
            return self.handle_rejection(route, rejection);
        }
        if let Ok(redirect) = Redirect::decode(frame, body) {
            let cause = format!("{}: {redirect}", self.directory.current());
            return self.leave_for(&redirect.active, route, &cause);
        }
        let welcome = Welcome::decode(frame, body);
        input.take(input.unread().len() - unread.len());
        match (welcome, route) {
            (Err(fault), _) => self.fail_link(route, &fault.to_string()),
            (Ok(welcome), Route::Control) => self.handle_welcome(welcome),
            (Ok(welcome), Route::Shard(shard)) if Some(welcome) == self.welcome => {
                self.bring_up(route);
                self.restate(shard);
            }
            (Ok(_), Route::Shard(_)) => self.fail_link(route, &Fault::WrongEpoch.to_string()),
        }
    }

    pub(super) fn bring_up(&mut self, route: Route) {
        let probe_at = self.now + self.config.lease / 3;
        let link = self.link_mut(route);
        link.state = State::Up { probe_at, dead_at: Time::NEVER };
        link.backoff = Duration::ZERO;
    }

    pub(super) fn handle_rejection(&mut self, route: Route, rejection: Rejection) {
        let fault = rejection.fault;
        let joining = self.welcome.is_none();
        match fault {
            Fault::UnknownSession if route == Route::Control => self.handle_forgotten(),
            Fault::Limit if joining => self.end(Event::Lost(Error::Refused(crate::Refusal::Limit))),
            Fault::NodeInUse if joining => {
                // Only a rival that seems alive for a whole lease, with no break, is one.
                let seems_alive = !rejection.patience.is_zero();
                if !(seems_alive && self.node_in_use) {
                    let wait = if seems_alive {
                        rejection.patience + RIVAL_SLACK
                    } else {
                        self.config.connect_timeout
                    };
                    self.phase = Phase::Joining(self.now + wait);
                }
                self.node_in_use = seems_alive;
                self.disconnect(route);
            }
            Fault::UnknownSession | Fault::WrongEpoch | Fault::Limit | Fault::Version => {
                self.fail_link(route, &fault.to_string());
            }
            // The server has found fault with what was said, and saying it again would not help.
            _ => self.end(Event::Lost(Error::Protocol(fault.to_string()))),
        }
    }

    /// Gives a connection up; a new one follows.
    pub(super) fn fail_link(&mut self, route: Route, cause: &str) {
        self.leave_for(&[], route, cause);
    }

    fn leave_for(&mut self, active: &[Address], route: Route, cause: &str) {
        if route == Route::Control && !self.control.is_up() {
            self.directory.move_on(active);
        }
        if std::mem::take(&mut self.node_in_use) {
            self.phase = Phase::Joining(self.now + self.config.connect_timeout);
        }
        cause.clone_into(&mut self.last_failure);
        self.disconnect(route);
    }

    pub(super) fn disconnect(&mut self, route: Route) {
        let (now, longest) = (self.now, BACKOFF_MAX.min(self.config.lease / 20));
        let link = self.link_mut(route);
        if matches!(link.state, State::Down { .. }) {
            return;
        }
        link.backoff = (link.backoff * 2).clamp(BACKOFF_MIN, longest.max(BACKOFF_MIN));
        link.reset(now + link.backoff);
        self.actions.push_back(Action::Disconnect(route));
        if let Route::Shard(shard) = route {
            self.answer_withdrawn(shard);
        }
    }

    pub(super) fn disconnect_shards(&mut self) {
        (0..self.shards.len()).for_each(|shard| self.disconnect(Route::Shard(shard)));
    }

    fn link(&self, route: Route) -> &Link {
        match route {
            Route::Control => &self.control,
            Route::Shard(shard) => &self.shards[shard],
        }
    }

    fn link_mut(&mut self, route: Route) -> &mut Link {
        match route {
            Route::Control => &mut self.control,
            Route::Shard(shard) => &mut self.shards[shard],
        }
    }
}

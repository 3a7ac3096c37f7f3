//! Probing and replacing a session's connections (S3, S4).

use std::time::Duration;

use super::link::{Link, State};
use super::{Action, Machine, Phase};
use crate::model::limits::CLIENT_INPUT_BYTES_MAX;
use crate::model::{Address, Time};
use crate::wire::{ControlRequest, Message, Rejection, Route, split_frame};

const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(50);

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
            Some(Ok(rejection)) if self.link(route).is_up() => {
                self.handle_rejection(route, rejection)
            }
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

    pub(super) fn bring_up(&mut self, route: Route) {
        let probe_at = self.now + self.config.lease / 3;
        let link = self.link_mut(route);
        link.state = State::Up { probe_at, dead_at: Time::NEVER };
        link.backoff = Duration::ZERO;
    }

    /// Gives a connection up; a new one follows.
    pub(super) fn fail_link(&mut self, route: Route, cause: &str) {
        self.leave_for(&[], route, cause);
    }

    pub(super) fn leave_for(&mut self, active: &[Address], route: Route, cause: &str) {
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

    pub(super) fn link(&self, route: Route) -> &Link {
        match route {
            Route::Control => &self.control,
            Route::Shard(shard) => &self.shards[shard],
        }
    }

    pub(super) fn link_mut(&mut self, route: Route) -> &mut Link {
        match route {
            Route::Control => &mut self.control,
            Route::Shard(shard) => &mut self.shards[shard],
        }
    }
}

//! Opening a connection, and what to make of the server's answer.

use std::time::Duration;

use super::link::{Link, State};
use super::{Action, Machine, Phase};
use crate::auth::Denial;
use crate::client::{Error, Event};
use crate::wire::{
    Fault, Greeting, Heard, Hello, Message, Opcode, Redirect, Rejection, Role, Route, Welcome,
    split_frame,
};

/// However long the lease, a handshake gets no longer than this.
const HANDSHAKE_PATIENCE_MAX: Duration = Duration::from_secs(2);
/// Added to a rival's lease, for its failure to be declared and recorded.
const RIVAL_SLACK: Duration = Duration::from_secs(1);

impl Machine {
    pub(super) fn connect(&mut self, route: Route) {
        let Self { key, ref config, .. } = *self;
        let role = match self.welcome {
            Some(Welcome { session, node, cluster, epoch, .. }) => {
                let seen = self.link(route).seen;
                Role::Attach { session, node, key, cluster, epoch, seen }
            }
            None => {
                let crate::Config { node, backup, lease, recall_timeout, .. } = *config;
                let node = node.unwrap_or(0);
                Role::Join { node, key, backup, lease, recall_timeout }
            }
        };
        let give_up_at = self.now + HANDSHAKE_PATIENCE_MAX.min(config.lease / 5);
        let (hello, mut output) = (Hello { route, role }, Vec::new());
        let greeting = Greeting::open(hello, self.keys.clone(), &mut self.nonces, &mut output);
        let link = self.link_mut(route);
        link.state = State::Greeting { give_up_at };
        (link.greeting, link.reloaded_keys, link.output.bytes) = (greeting, false, output);
        self.actions.push_back(Action::Connect(route, self.directory.current()));
    }

    /// Goes on with the handshakes that asked for [`Action::ReloadKeys`].
    pub fn handle_keys_reloaded(&mut self) {
        for route in self.routes() {
            if let State::Greeting { .. } = self.link(route).state {
                self.read_welcome(route);
            }
        }
    }

    pub(super) fn read_welcome(&mut self, route: Route) {
        use Opcode::{Challenge, Proof};
        let Link { input, output, greeting, reloaded_keys, .. } = self.link_mut(route);
        let mut unread = input.unread();
        let expected = [Challenge, Proof, Opcode::Welcome, Opcode::Rejection, Opcode::Redirect];
        if unread.first().is_some_and(|&first| expected.iter().all(|&it| it as u8 != first)) {
            return self.fail_link(route, &Fault::NotHeirlock.to_string());
        }
        let Some((frame, body)) = split_frame(&mut unread) else { return };
        match greeting.hear(frame, body, &mut output.bytes) {
            Ok(Heard::Answer) => {}
            Ok(Heard::Step) => {
                input.take(input.unread().len() - unread.len());
                return self.read_welcome(route);
            }
            Ok(Heard::Hearsay(fault @ Fault::Denied)) => return self.handle_denial(route, &fault),
            Ok(Heard::Hearsay(fault)) => return self.fail_link(route, &fault.to_string()),
            // The challenge stays unread, for a second try.
            Err(Denial::NoSharedKey(_)) if !std::mem::replace(reloaded_keys, true) => {
                return self.actions.push_back(Action::ReloadKeys);
            }
            Err(denial) => return self.handle_denial(route, &denial),
        }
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
            (Ok(welcome), Route::Control) => {
                self.denials = 0;
                self.handle_welcome(welcome);
            }
            (Ok(welcome), Route::Shard(shard)) if Some(welcome) == self.welcome => {
                self.bring_up(route);
                self.restate(shard);
            }
            (Ok(_), Route::Shard(_)) => self.fail_link(route, &Fault::WrongEpoch.to_string()),
        }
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

    /// One that is joining gives each server a chance. One that has joined keeps trying, since
    /// someone may be about to mend the keys.
    fn handle_denial(&mut self, route: Route, cause: &dyn std::fmt::Display) {
        let cause = format!("{}: {cause}", self.directory.current());
        self.denials += 1;
        if self.welcome.is_none() && self.denials >= self.directory.len() {
            return self.end(Event::Lost(Error::Denied(cause)));
        }
        if self.denials == 1 {
            tracing::warn!(cause, "turned away");
        }
        self.fail_link(route, &cause);
    }
}

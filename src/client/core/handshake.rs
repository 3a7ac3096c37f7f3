//! Opening a connection, and what to make of the server's answer.

use std::fmt::Display;

use super::{Action, Machine, Phase};
use crate::auth::{Denial, KeyRing, Nonces};
use crate::client::{Config, Error, Event};
use crate::model::NodeId;
use crate::wire::{
    Fault, Features, Greeting, Heard, Hello, Message, Receipt, Redirect, Rejection, Role, Route,
    Welcome,
};

/// Who the session says it is, and how it proves that.
pub struct Credentials {
    join: Role,
    node: Option<NodeId>,
    attach_key: u64,
    keys: Option<KeyRing>,
    nonces: Nonces,
    /// Handshakes that have failed over keys since the last welcome.
    denials: usize,
}

impl Credentials {
    pub fn new(config: &Config, key: u64, nonces: Nonces) -> Self {
        let Config { node, backup, lease, recall_timeout, .. } = *config;
        let join = Role::Join { node: node.unwrap_or(0), key, backup, lease, recall_timeout };
        let keys = config.keys.as_ref().map(KeyRing::of);
        Self { join, node, attach_key: key, keys, nonces, denials: 0 }
    }

    pub fn node(&self) -> Option<NodeId> {
        self.node
    }

    pub fn greet(&mut self, hello: Hello, output: &mut Vec<u8>) -> Greeting {
        Greeting::open(hello, self.keys.clone(), &mut self.nonces, output)
    }
}

impl Machine {
    pub(super) fn connect(&mut self, route: Route) {
        let Credentials { join, attach_key, .. } = self.credentials;
        let link = &mut self.routes[route];
        let role =
            self.welcome.map_or(join, |Welcome { session, node, cluster, epoch, .. }| {
                Role::Attach { session, node, key: attach_key, cluster, epoch, seen: link.seen }
            });
        let mut hello = Hello::new(route, role);
        if route == Route::Control {
            (hello.features, hello.receipt) = (Features::HISTORY | Features::LOOKOUT, self.receipt);
        }
        link.greet(self.now, |out| self.credentials.greet(hello, out));
        self.actions.push_back(Action::Connect(route.into(), self.servers.current()));
    }

    /// Goes on with the handshakes that asked for [`Action::ReloadKeys`].
    pub fn handle_keys_reloaded(&mut self) {
        self.routes().for_each(|route| self.continue_handshake(route));
        self.read_lookout();
    }

    pub(super) fn continue_handshake(&mut self, route: Route) {
        let link = &mut self.routes[route];
        match link.hear_greeting() {
            None | Some(Ok(Heard::Step)) => {}
            Some(Ok(Heard::Answer)) => self.read_welcome(route),
            Some(Ok(Heard::Unproven(Fault::Denied))) => self.handle_denial(route, &Fault::Denied),
            Some(Ok(Heard::Unproven(fault))) => self.fail_link(route, &fault.to_string()),
            Some(Err(Denial::NoSharedKey(_))) if link.may_reload_keys() => {
                self.actions.push_back(Action::ReloadKeys);
            }
            Some(Err(denial)) => self.handle_denial(route, &denial),
        }
    }

    fn read_welcome(&mut self, route: Route) {
        let (frame, body) = self.routes[route].take_frame().expect("it was heard");
        if let Ok(rejection) = Rejection::decode(frame, body) {
            return self.handle_rejection(route, rejection);
        }
        if let Ok(redirect) = Redirect::decode(frame, body) {
            let cause = format!("{}: {redirect}", self.servers.current());
            return self.leave_for(&redirect.active, route, &cause);
        }
        match (Welcome::decode(frame, body), route) {
            (Err(fault), _) => self.fail_link(route, &fault.to_string()),
            (Ok(welcome), Route::Control) => self.handle_welcome(welcome),
            (Ok(welcome), Route::Shard(shard)) if self.agrees_with_control(welcome) => {
                self.routes[route].bring_up(self.now);
                self.restate(shard);
            }
            (Ok(_), Route::Shard(_)) => self.fail_link(route, &Fault::WrongEpoch.to_string()),
        }
    }

    fn agrees_with_control(&self, shard: Welcome) -> bool {
        self.welcome.is_some_and(|it| it == Welcome { features: it.features, ..shard })
    }

    fn handle_welcome(&mut self, welcome: Welcome) {
        self.credentials.denials = 0;
        match self.welcome {
            // A deposed server may still answer; there is no going back to it (R5).
            Some(known) if welcome.epoch < known.epoch => {
                return self.fail_link(Route::Control, "the server has been deposed");
            }
            Some(known) if welcome.epoch == known.epoch => {}
            _ => self.enter_epoch(welcome),
        }
        // A server that has a standby names it next.
        self.lookout.standby = None;
        self.routes[Route::Control].bring_up(self.now);
        self.restate_to_control(welcome.features);
    }

    fn enter_epoch(&mut self, welcome: Welcome) {
        self.disconnect_shards();
        self.routes.reshard(welcome.shards, self.lease.length());
        self.joining.restart(self.now);
        // The new server would take a close before the restatement for a failure.
        if self.phase == Phase::Closing {
            self.phase = Phase::Confirming;
        }
        (self.welcome, self.receipt) = (Some(welcome), Receipt::NONE);
    }

    /// One that is joining gives each server a chance. One that has joined keeps trying, since
    /// someone may be about to mend the keys.
    fn handle_denial(&mut self, route: Route, cause: &dyn Display) {
        let cause = format!("{}: {cause}", self.servers.current());
        self.credentials.denials += 1;
        if self.welcome.is_none() && self.credentials.denials >= self.servers.len() {
            return self.end(Event::Lost(Error::Denied(cause)));
        }
        if self.credentials.denials == 1 {
            tracing::warn!(cause, "turned away");
        }
        self.fail_link(route, &cause);
    }
}

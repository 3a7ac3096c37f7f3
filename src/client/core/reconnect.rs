//! Giving connections up and making new ones (S4).

use super::{Action, Machine, Phase};
use crate::client::{Error, Event};
use crate::model::{Address, Refusal, Time};
use crate::wire::{Fault, Rejection, Route};

impl Machine {
    pub(super) fn link_deadline(&self, route: Route) -> Time {
        // Only the control connection finds out which server is the active one.
        let may_connect = route == Route::Control || self.routes[Route::Control].is_up();
        let link = &self.routes[route];
        if may_connect || !link.is_down() { link.deadline() } else { Time::NEVER }
    }

    pub(super) fn tend_link(&mut self, route: Route) {
        if self.link_deadline(route) > self.now {
            return;
        }
        match &mut self.routes[route] {
            link if link.is_down() => self.connect(route),
            link if link.is_silent(self.now) => self.fail_link(route, "no answer"),
            link => link.probe(self.now),
        }
    }

    #[cold]
    pub(super) fn handle_unexpected(&mut self, route: Route, frame: Result<Rejection, Fault>) {
        match frame {
            Ok(rejection) => self.handle_rejection(route, rejection),
            // A later server may send notices that this client does not know.
            Err(Fault::UnknownOpcode) => {}
            Err(fault) => self.fail_link(route, &fault.to_string()),
        }
    }

    pub(super) fn handle_rejection(&mut self, route: Route, rejection: Rejection) {
        let Rejection { fault, patience } = rejection;
        let joining = self.welcome.is_none();
        match fault {
            Fault::UnknownSession if route == Route::Control => {
                // With everything released and confirmed, only the answer to `Close` went missing.
                let closed = self.phase == Phase::Closing;
                self.end(if closed { Event::Closed } else { Event::Lost(Error::Lost) });
            }
            Fault::Limit if joining => self.end(Event::Lost(Error::Refused(Refusal::Limit))),
            Fault::BadLease if joining && !patience.is_zero() => {
                let lease = self.lease.length();
                self.end(Event::Lost(Error::Config(format!(
                    "a lease of {lease:?} is above the server's --max-lease; use {patience:?} or less"
                ))));
            }
            Fault::NodeInUse if joining => {
                self.joining.handle_node_in_use(patience, self.now);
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

    pub(super) fn leave_for(&mut self, active: &[Address], route: Route, cause: &str) {
        if route == Route::Control && !self.routes[route].is_up() {
            self.servers.move_on(active);
        }
        self.joining.handle_failure(cause, self.now);
        self.disconnect(route);
    }

    pub(super) fn disconnect(&mut self, route: Route) {
        if self.routes[route].is_down() {
            return;
        }
        self.routes[route].bring_down(self.now);
        self.actions.push_back(Action::Disconnect(route.into()));
        if let Route::Shard(shard) = route {
            self.answer_withdrawn(shard);
        }
    }

    pub(super) fn disconnect_shards(&mut self) {
        self.routes().skip(1).for_each(|route| self.disconnect(route));
    }
}

//! A session's way to its end (S2, S6).

use super::Session;
use crate::client::Error;
use crate::client::core::{Lanes, Part, Phase};
use crate::wire::{ControlRequest, ShardRequest};

impl Session {
    /// Ends the session cleanly, once its lanes have given everything back.
    pub fn close(&mut self) {
        match self.standing.phase() {
            _ if self.welcome.is_none() => self.end(Error::Closed),
            Phase::Joining | Phase::Open => self.standing.set_phase(Phase::Draining),
            _ => {}
        }
    }

    /// Fails the session now, so that its backup need not wait for the lease.
    pub fn abandon(&mut self) {
        if self.welcome.is_none() {
            self.end(Error::Lost);
        } else if self.standing.phase() < Phase::Closing {
            self.standing.set_phase(Phase::Abandoning);
            self.control.send(ControlRequest::Abandon);
        }
    }

    pub(super) fn continue_closing(&mut self, lanes: &mut impl Lanes) {
        if self.standing.phase() == Phase::Draining && lanes.all(|part| part.is_drained()) {
            self.standing.set_phase(Phase::Confirming);
            lanes.each(|part| part.lane_mut().ping(ShardRequest::Ping));
        }
        if self.standing.phase() == Phase::Confirming
            && lanes.all(|part| part.lane().is_in_step())
            && self.verdicts.len() == 0
            && self.backup_change.is_none()
        {
            self.standing.set_phase(Phase::Closing);
            self.control.send(ControlRequest::Close);
        }
    }

    /// Nobody is to wait any longer. It may be called again.
    pub(super) fn halt(&mut self, lanes: &mut impl Lanes) {
        let change = self.backup_change.as_mut().and_then(|(_, ticket)| ticket.take());
        for ticket in self.verdicts.take_tickets().chain(change) {
            ticket.answer(Err(self.standing.error()), &mut self.woken);
        }
        lanes.each(|part| part.lane_mut().halt());
        if self.standing.phase() == Phase::Ended {
            self.control.bring_down(self.now);
            self.drop_lookout();
        }
    }
}

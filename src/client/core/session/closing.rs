//! A session's way to its end (S2, S6).

use super::Session;
use crate::client::core::{Lanes, Part, Phase};
use crate::wire::{ControlRequest, ShardRequest};

impl Session {
    /// Ends the session cleanly, once its lanes have given everything back.
    pub fn close(&mut self) {
        if self.standing.phase() <= Phase::Open {
            self.standing.set_phase(Phase::Draining);
        }
        self.end_if_never_joined();
    }

    /// Fails the session now, so that its backup need not wait for the lease.
    pub fn abandon(&mut self) {
        if self.standing.phase() < Phase::Closing {
            self.standing.set_phase(Phase::Abandoning);
            self.control.send(ControlRequest::Abandon);
        }
        self.end_if_never_joined();
    }

    /// A join that is called off still waits for the answer to what it has sent. The server may
    /// have made a session of that, which would hold the node's number for a lease and then fail.
    pub(super) fn end_if_never_joined(&mut self) {
        let awaits_answer = !self.control.is_down() && self.control.backlog() == 0;
        if self.welcome.is_none() && self.standing.phase() != Phase::Joining && !awaits_answer {
            self.end(self.standing.error());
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
        self.refuse_lists(&self.standing.error());
        lanes.each(|part| part.lane_mut().halt());
        if self.standing.phase() == Phase::Ended {
            self.control.bring_down(self.now);
            self.drop_lookout();
        }
    }
}

//! A session's way from joining to its end.

use super::Machine;
use super::ledger::Ledger;
use super::link::Link;
use crate::client::{Error, Event, Release};
use crate::model::{Refusal, Time};
use crate::wire::{ControlRequest, Route, ShardRequest};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Joining,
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

impl Machine {
    pub(super) fn check_ready(&mut self) {
        if let (Phase::Joining, Some((node, session))) = (self.phase, self.identity())
            && self.now < self.valid_until()
            && self.routes.shards().iter().all(Link::is_up)
        {
            self.phase = Phase::Open;
            // Notices that came with the welcome make sense only after this one.
            self.events.push_front(Event::Ready { node, session });
        }
    }

    /// Withdraws every request, releases every hold, and ends the session cleanly (S6).
    pub fn close(&mut self) -> Result<(), Error> {
        self.check_open()?;
        if self.welcome.is_none() {
            self.end(Event::Closed);
            return Ok(());
        }
        let keys: Vec<_> = self.ledger.iter().map(|(key, _)| key).collect();
        for key in keys {
            self.withdraw(key, Refusal::Cancelled);
            self.ledger.update(key, |entry| entry.pending.as_mut().map(|it| it.repeats = false));
            let release = Release { inherited_from: key.from, ..Release::new() };
            // It fails only where there was a request and no hold.
            let _ = self.lower(key.lock, None, release);
        }
        self.phase = Phase::Draining;
        self.advance(self.now);
        self.continue_closing();
        Ok(())
    }

    /// Fails the session now, so that its backup need not wait for the lease (S2).
    pub fn abandon(&mut self) {
        match self.phase {
            Phase::Ended | Phase::Closing | Phase::Abandoning => {}
            _ if self.welcome.is_none() => self.end(Event::Lost(Error::Lost)),
            _ => {
                self.phase = Phase::Abandoning;
                self.lease.forfeit();
                self.routes[Route::Control].send(ControlRequest::Abandon);
            }
        }
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Joining | Phase::Open => Ok(()),
            _ => Err(Error::Closed),
        }
    }

    pub(super) fn continue_closing(&mut self) {
        if self.phase == Phase::Draining && self.ledger.len() == 0 {
            self.phase = Phase::Confirming;
            self.routes().skip(1).for_each(|route| self.routes[route].ping(ShardRequest::Ping));
        }
        if self.phase == Phase::Confirming
            && self.routes.shards().iter().all(Link::has_answered_pings)
            && self.verdicts.len() == 0
            && self.backup_change.is_none()
        {
            self.phase = Phase::Closing;
            self.routes[Route::Control].send(ControlRequest::Close);
        }
    }

    /// In jeopardy a grant stays unread: the lock may be someone else's by now (S3).
    #[inline]
    pub(super) fn reads_answers(&self) -> bool {
        self.trusts_lease() && !self.lease.in_jeopardy()
    }

    #[inline]
    pub(super) fn trusts_lease(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining | Phase::Confirming)
    }

    pub(super) fn advance(&mut self, now: Time) {
        // A driver may hand in a reading from before a pause, which must not revive the lease.
        self.now = self.now.max(now);
        if self.trusts_lease() {
            self.events.extend(self.lease.check(self.now));
        }
    }

    pub(super) fn end(&mut self, event: Event) {
        self.phase = Phase::Ended;
        self.lease.forfeit();
        self.ledger = Ledger::new(0);
        self.disconnect_shards();
        self.disconnect(Route::Control);
        self.drop_lookout();
        self.events.push_back(event);
    }
}

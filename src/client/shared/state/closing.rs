//! The session's end, and what may still be done on the way there.

use super::{Command, Phase, State, Ticket};
use crate::client::Error;
use crate::model::Time;

impl State {
    /// Starts closing (S6). The idle locks go by eviction, and the others as they fall idle.
    pub fn close(&mut self) -> Ticket {
        match &self.phase {
            Phase::Ended(Error::Closed) => return self.tickets.issue_answered(Ok(())),
            Phase::Ended(error) => return self.tickets.issue_answered(Err(error.clone())),
            Phase::Draining | Phase::Closing | Phase::Abandoning => {}
            Phase::Open => {
                self.phase = Phase::Draining;
                self.idle.stop_caching();
                self.refuse_waiters();
                self.refuse_claims();
            }
        }
        self.tickets.issue_into(&mut self.closers)
    }

    fn refuse_waiters(&mut self) {
        for slot in self.entries.slots_where(|it| !it.queue.is_empty() || !it.watchers.is_empty()) {
            while !self.entries[slot].queue.is_empty() {
                self.refuse(slot, 0, Error::Closed);
            }
            self.advance(slot);
        }
    }

    #[inline]
    pub(super) fn has_drained(&self) -> bool {
        matches!(self.phase, Phase::Draining) && self.entries.is_empty() && self.claims.is_empty()
    }

    /// The ticket is answered when the session has ended.
    pub fn abandon(&mut self) -> Ticket {
        match self.phase {
            Phase::Ended(_) => return self.tickets.issue_answered(Ok(())),
            Phase::Closing | Phase::Abandoning => {}
            Phase::Open | Phase::Draining => {
                self.halt(Phase::Abandoning, &Error::Lost);
                self.commands.push_back(Command::Abandon);
            }
        }
        self.tickets.issue()
    }

    /// Only the first end counts. [`Error::Closed`] is the clean one.
    pub fn end(&mut self, error: Error) {
        if self.has_ended() {
            return;
        }
        if matches!(error, Error::Closed) {
            self.closers.drain(..).for_each(|ticket| self.tickets.answer(ticket, Ok(())));
        }
        self.halt(Phase::Ended(error.clone()), &error);
    }

    /// The entries stay as they are, since guards still point at them.
    fn halt(&mut self, phase: Phase, error: &Error) {
        self.phase = phase;
        self.lease.set_end(Time(0));
        self.tickets.fail_all(error);
        self.wake_flusher();
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// Whether nothing more will be granted, flushed or released.
    #[inline]
    pub(super) fn has_halted(&self) -> bool {
        matches!(self.phase, Phase::Abandoning | Phase::Ended(_))
    }

    /// For work that may go on while the guards drain.
    pub(super) fn check_alive(&self) -> Result<(), Error> {
        match &self.phase {
            Phase::Open | Phase::Draining => Ok(()),
            Phase::Closing => Err(Error::Closed),
            Phase::Abandoning => Err(Error::Lost),
            Phase::Ended(error) => Err(error.clone()),
        }
    }

    /// For new requests and claims.
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Draining => Err(Error::Closed),
            _ => self.check_alive(),
        }
    }
}

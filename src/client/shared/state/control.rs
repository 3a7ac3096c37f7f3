//! The session as a whole: its backup, its verdicts and its end.

use super::{Command, Phase, State, Ticket};
use crate::client::Error;
use crate::client::config::check_backup;
use crate::model::limits::CLIENT_VERDICTS_MAX;
use crate::model::{Backup, Refusal, SessionId, Time};
use crate::wire::Verdict;

/// An unanswered verdict.
pub struct Conclusion {
    session: SessionId,
    verdict: Verdict,
    ticket: Ticket,
    sent: bool,
}

impl State {
    pub fn set_backup(&mut self, backup: Backup) -> Ticket {
        let busy = self.backup_change.map_or(Ok(()), |_| Err(Error::BackupPending));
        if let Err(error) = self.check_alive().and(check_backup(backup)).and(busy) {
            return self.tickets.issue_answered(Err(error));
        }
        self.commands.push_back(Command::SetBackup(backup));
        *self.backup_change.insert(self.tickets.issue())
    }

    pub(super) fn handle_backup_set(&mut self) {
        if let Some(ticket) = self.backup_change.take() {
            self.tickets.answer(ticket, Ok(()));
        }
    }

    pub fn conclude(&mut self, session: SessionId, verdict: Verdict) -> Ticket {
        if let Err(error) = self.check_alive() {
            return self.tickets.issue_answered(Err(error));
        }
        // The caller cannot know yet that one of its claims went undecided (B4).
        let overstates = verdict == Verdict::Done && self.claims.have_met_limit(session);
        if overstates || self.conclusions.len() >= CLIENT_VERDICTS_MAX {
            return self.tickets.issue_answered(Err(Error::Refused(Refusal::Limit)));
        }
        let ticket = self.tickets.issue();
        self.conclusions.push(Conclusion { session, verdict, ticket, sent: false });
        self.send_verdicts(session);
        ticket
    }

    /// The connection holds a verdict back too, but it does not know of claims yet to be sent (B4).
    pub(super) fn send_verdicts(&mut self, session: SessionId) {
        if self.claims.are_unanswered(session) {
            return;
        }
        for conclusion in self.conclusions.iter_mut().filter(|it| it.session == session) {
            if !std::mem::replace(&mut conclusion.sent, true) {
                self.commands.push_back(Command::Conclude(session, conclusion.verdict));
            }
        }
    }

    /// A waiting `done` vouches for the claims under way, so it falls with any of them.
    pub(super) fn retract_done(&mut self, session: SessionId, reason: Refusal) {
        let vouches =
            |it: &mut Conclusion| it.session == session && it.verdict == Verdict::Done && !it.sent;
        for conclusion in self.conclusions.extract_if(.., vouches) {
            self.tickets.answer(conclusion.ticket, Err(Error::Refused(reason)));
        }
    }

    pub(super) fn handle_concluded(
        &mut self,
        session: SessionId,
        verdict: Verdict,
        result: Result<(), Refusal>,
    ) {
        let answered = |it: &Conclusion| it.sent && (it.session, it.verdict) == (session, verdict);
        if let Some(position) = self.conclusions.iter().position(answered) {
            let ticket = self.conclusions.remove(position).ticket;
            self.tickets.answer(ticket, result.map_err(Error::Refused));
        }
    }

    /// Starts closing (S6). The idle locks go by eviction, and the others as they fall idle.
    pub fn close(&mut self) -> Ticket {
        match &self.phase {
            Phase::Ended(Error::Closed) => return self.tickets.issue_answered(Ok(())),
            Phase::Ended(error) => return self.tickets.issue_answered(Err(error.clone())),
            Phase::Draining | Phase::Closing | Phase::Abandoning => {}
            Phase::Open => {
                self.phase = Phase::Draining;
                self.cache_capacity = 0;
                self.refuse_waiters();
                self.refuse_claims();
            }
        }
        self.tickets.issue_into(&mut self.closers)
    }

    fn refuse_waiters(&mut self) {
        for slot in self.slots_where(|it| !it.queue.is_empty() || !it.watchers.is_empty()) {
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
        self.valid_until = Time(0);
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

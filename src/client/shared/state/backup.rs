//! Naming a backup, and passing a verdict as one.

use super::{Command, State, Ticket};
use crate::client::Error;
use crate::client::config::check_backup;
use crate::model::limits::CLIENT_VERDICTS_MAX;
use crate::model::{Backup, Refusal, SessionId};
use crate::wire::Verdict;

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
        let overstates = verdict == Verdict::Done && self.batches.have_met_limit(session);
        if overstates || self.verdicts.len() >= CLIENT_VERDICTS_MAX {
            return self.tickets.issue_answered(Err(Error::Refused(Refusal::Limit)));
        }
        let ticket = self.tickets.issue();
        self.verdicts.push(session, verdict, ticket);
        self.send_verdicts(session);
        ticket
    }

    /// The connection holds a verdict back too, but it does not know of claims yet to be sent (B4).
    pub(super) fn send_verdicts(&mut self, session: SessionId) {
        if !self.batches.are_unanswered(session) {
            let send =
                |session, verdict| self.commands.push_back(Command::Conclude(session, verdict));
            self.verdicts.send(|it| it == session, send);
        }
    }

    pub(super) fn retract_done(&mut self, session: SessionId, reason: Refusal) {
        for ticket in self.verdicts.retract_done(session) {
            self.tickets.answer(ticket, Err(Error::Refused(reason)));
        }
    }

    pub(super) fn handle_concluded(
        &mut self,
        session: SessionId,
        verdict: Verdict,
        result: Result<(), Refusal>,
    ) {
        if let Some(ticket) = self.verdicts.take_answered(session, verdict) {
            self.tickets.answer(ticket, result.map_err(Error::Refused));
        }
    }
}

//! What goes over the control connection: renewals, the backup, verdicts and notices.

use super::{Machine, Phase};
use crate::client::config::check_backup;
use crate::client::{Error, Event};
use crate::model::{Backup, SessionId, Time};
use crate::wire::{ControlReply, ControlRequest, Route, Verdict};

impl Machine {
    /// Changes the backup. [`Event::BackupSet`] follows.
    pub fn set_backup(&mut self, backup: Backup) -> Result<(), Error> {
        self.check_open()?;
        check_backup(backup)?;
        if self.backup_change.is_some() {
            return Err(Error::BackupPending);
        }
        self.backup_change = Some(backup);
        self.routes[Route::Control].send(ControlRequest::SetBackup(backup));
        Ok(())
    }

    /// Passes a verdict on a failed session, as soon as the claims on it are answered (B4).
    pub fn conclude(&mut self, session: SessionId, verdict: Verdict) -> Result<(), Error> {
        self.check_open()?;
        self.verdicts.push(session, verdict, ());
        self.send_verdicts();
        Ok(())
    }

    /// Sends a heartbeat ahead of its time, and says until when its answer makes the lease valid.
    pub fn renew_early(&mut self, now: Time) -> Time {
        self.advance(now);
        self.routes[Route::Control].probe(self.now);
        self.lease.end_from(self.now)
    }

    pub(super) fn send_verdicts(&mut self) {
        let control = &mut self.routes[Route::Control];
        if control.is_up() {
            self.verdicts.send(
                |session| !self.ledger.has_unanswered_claims(session),
                |session, verdict| control.send(ControlRequest::Conclude(session, verdict)),
            );
        }
    }

    pub(super) fn read_control(&mut self) {
        while self.routes[Route::Control].is_up()
            && let Some(reply) = self.routes[Route::Control].read()
        {
            match reply {
                Ok(reply) => self.handle_control(reply),
                Err(unexpected) => self.handle_unexpected(Route::Control, unexpected),
            }
        }
    }

    fn handle_control(&mut self, reply: ControlReply) {
        match reply {
            ControlReply::Renewed(sent_at) => self.renew(Time(sent_at).min(self.now)),
            ControlReply::NotRenewed => {}
            ControlReply::Recorded(receipt) => self.receipt = receipt,
            ControlReply::Standby(addresses) => self.handle_standby(&addresses),
            ControlReply::BackupSet(backup) => {
                if self.backup_change.take_if(|wanted| *wanted == backup).is_some() {
                    self.backup = backup;
                    self.events.push_back(Event::BackupSet { backup });
                }
            }
            ControlReply::Concluded(session, verdict, result) => {
                let Some(()) = self.verdicts.take_answered(session, verdict) else { return };
                self.events.push_back(match verdict {
                    Verdict::Done => Event::Done { session, result },
                    Verdict::GiveUp => Event::GaveUp { session, result },
                });
            }
            ControlReply::Closed => self.end(Event::Closed),
            ControlReply::Failed => self.end(Event::Lost(Error::Lost)),
            ControlReply::NodeFailed(session, node) => {
                self.events.push_back(Event::NodeFailed { node, session });
            }
            ControlReply::KnowledgeLost(session, node) => {
                self.events.push_back(Event::KnowledgeLost { node, session });
            }
        }
        self.continue_closing();
    }

    fn renew(&mut self, sent_at: Time) {
        if self.phase != Phase::Abandoning {
            self.lease.renew(sent_at);
            self.check_ready();
            self.advance(self.now);
        }
    }
}

//! A session's life: its lease, its backup, its verdicts and its end.

use super::link::Link;
use super::{Machine, Phase};
use crate::client::config::check_backup;
use crate::client::{Error, Event, Release};
use crate::model::limits::DRIFT_MARGIN_DIVISOR;
use crate::model::{Backup, Refusal, SessionId, Time};
use crate::wire::{
    ControlReply, ControlRequest, Fault, Message, Rejection, Route, Verdict, Welcome, split_frame,
};

impl Machine {
    /// Changes the backup. [`Event::BackupSet`] follows.
    pub fn set_backup(&mut self, backup: Backup) -> Result<(), Error> {
        self.check_open()?;
        check_backup(backup)?;
        if self.backup_change.is_some() {
            return Err(Error::BackupPending);
        }
        self.backup_change = Some(backup);
        self.control.send(ControlRequest::SetBackup(backup));
        Ok(())
    }

    /// Passes a verdict on a failed session, as soon as the claims on it are answered (B4).
    pub fn conclude(&mut self, session: SessionId, verdict: Verdict) -> Result<(), Error> {
        self.check_open()?;
        self.verdicts.push((session, verdict, false));
        self.send_verdicts();
        Ok(())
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
                self.valid_until = Time(0);
                self.control.send(ControlRequest::Abandon);
            }
        }
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Joining(_) | Phase::Open => Ok(()),
            _ => Err(Error::Closed),
        }
    }

    pub(super) fn continue_closing(&mut self) {
        if self.phase == Phase::Draining && self.ledger.len() == 0 {
            self.phase = Phase::Confirming;
            self.shards.iter_mut().for_each(Link::ping);
        }
        if self.phase == Phase::Confirming
            && self.shards.iter().all(|link| link.is_up() && link.unanswered == 0)
            && self.verdicts.is_empty()
            && self.backup_change.is_none()
        {
            self.phase = Phase::Closing;
            self.control.send(ControlRequest::Close);
        }
    }

    /// A claim has ended undecided, so a `done` that waited for it would vouch for too much.
    pub(super) fn retract_done(&mut self, session: SessionId, reason: Refusal) {
        let waiting = self.verdicts.extract_if(.., |it| *it == (session, Verdict::Done, false));
        self.notices.extend(waiting.map(|_| Event::Done { session, result: Err(reason) }));
    }

    pub(super) fn send_verdicts(&mut self) {
        for (session, verdict, sent) in &mut self.verdicts {
            if !*sent && self.control.is_up() && !self.ledger.has_unanswered_claims(*session) {
                *sent = true;
                self.control.send(ControlRequest::Conclude(*session, *verdict));
            }
        }
    }

    pub(super) fn handle_welcome(&mut self, welcome: Welcome) {
        match self.welcome {
            // A deposed server may still answer; there is no going back to it (R5).
            Some(known) if welcome.epoch < known.epoch => {
                return self.fail_link(Route::Control, "the server has been deposed");
            }
            Some(known) if welcome.epoch == known.epoch => {}
            _ => self.enter_epoch(welcome),
        }
        self.bring_up(Route::Control);
        self.probe(Route::Control);
        if let Some(backup) = self.backup_change {
            self.control.send(ControlRequest::SetBackup(backup));
        }
        self.verdicts.iter_mut().for_each(|(.., sent)| *sent = false);
        self.send_verdicts();
        match self.phase {
            Phase::Closing => self.control.send(ControlRequest::Close),
            Phase::Abandoning => self.control.send(ControlRequest::Abandon),
            _ => {}
        }
    }

    fn enter_epoch(&mut self, welcome: Welcome) {
        self.reroute(welcome.shards);
        self.node_in_use = false;
        self.phase = match self.phase {
            Phase::Joining(_) => Phase::Joining(self.now + self.config.connect_timeout),
            // The new server would take a close before the restatement for a failure.
            Phase::Closing => Phase::Confirming,
            phase => phase,
        };
        self.welcome = Some(welcome);
    }

    /// The server has no such session, or belongs to another cluster.
    pub(super) fn handle_forgotten(&mut self) {
        // With everything released and confirmed, only the answer to `Close` went missing.
        let closed = self.phase == Phase::Closing;
        self.end(if closed { Event::Closed } else { Event::Lost(Error::Lost) });
    }

    pub(super) fn check_ready(&mut self) {
        if let (Phase::Joining(_), Some((node, session))) = (self.phase, self.identity())
            && self.now < self.valid_until
            && self.shards.iter().all(Link::is_up)
        {
            self.phase = Phase::Open;
            // Notices that came with the welcome make sense only after this one.
            self.notices.push_front(Event::Ready { node, session });
        }
    }

    pub(super) fn read_control(&mut self) {
        while self.control.is_up() {
            let mut unread = self.control.input.unread();
            let Some((frame, body)) = split_frame(&mut unread) else { return };
            let (reply, rejection) =
                (ControlReply::decode(frame, body), Rejection::decode(frame, body));
            self.control.input.take(self.control.input.unread().len() - unread.len());
            match (reply, rejection) {
                (Ok(reply), _) => self.handle_control(reply),
                (_, Ok(rejection)) => self.handle_rejection(Route::Control, rejection),
                // A later server may send notices that this client does not know.
                (Err(Fault::UnknownOpcode), _) => {}
                (Err(fault), _) => self.fail_link(Route::Control, &fault.to_string()),
            }
        }
    }

    fn handle_control(&mut self, reply: ControlReply) {
        match reply {
            ControlReply::Renewed(sent_at) => self.renew(Time(sent_at).min(self.now)),
            ControlReply::NotRenewed => {}
            ControlReply::BackupSet(backup) => {
                if self.backup_change.take_if(|wanted| *wanted == backup).is_some() {
                    self.notices.push_back(Event::BackupSet { backup });
                }
            }
            ControlReply::Concluded(session, verdict, result) => {
                let sent = (session, verdict, true);
                let Some(index) = self.verdicts.iter().position(|&it| it == sent) else { return };
                self.verdicts.remove(index);
                self.notices.push_back(match verdict {
                    Verdict::Done => Event::Done { session, result },
                    Verdict::GiveUp => Event::GaveUp { session, result },
                });
            }
            ControlReply::Closed => self.end(Event::Closed),
            ControlReply::Failed => self.end(Event::Lost(Error::Lost)),
            ControlReply::NodeFailed(session, node) => {
                self.notices.push_back(Event::NodeFailed { node, session });
            }
            ControlReply::KnowledgeLost(session, node) => {
                self.notices.push_back(Event::KnowledgeLost { node, session });
            }
        }
        self.continue_closing();
    }

    /// The lease counts from when the heartbeat was sent, so it ends here before it does at the
    /// server, which counts from when it arrived (S1).
    fn renew(&mut self, sent_at: Time) {
        if self.phase == Phase::Abandoning {
            return;
        }
        let lease = self.config.lease;
        let trusted = lease - lease / DRIFT_MARGIN_DIVISOR;
        self.valid_until = self.valid_until.max(sent_at + trusted);
        self.check_ready();
        self.advance(self.now);
    }
}

//! What goes over the control connection: renewals, the backup, verdicts and notices.

use super::Session;
use crate::client::config::check_backup;
use crate::client::core::{Lane, Lanes, Part, Phase, Ticket};
use crate::client::{Error, Event};
use crate::model::limits::DRIFT_MARGIN_DIVISOR;
use crate::model::{Backup, Refusal, SessionId, Time};
use crate::wire::{ControlReply, ControlRequest, Features, Verdict};

/// Where a method takes a ticket, the answer goes to that. Otherwise it is an event.
impl Session {
    /// A node is named under `naming`, or else under the next number (B8).
    pub fn set_backup(
        &mut self,
        backup: Backup,
        naming: Option<u64>,
        ticket: Option<Ticket>,
    ) -> Result<(), Error> {
        check_backup(backup)?;
        if self.backup_change.is_some() {
            return Err(Error::BackupPending);
        }
        if backup.node().is_some() {
            let (last, naming) = (self.naming, naming.unwrap_or(self.naming.saturating_add(1)));
            if naming <= last {
                return Err(Error::Config(format!(
                    "the naming {naming} could be taken for an earlier one; use a number above {last}"
                )));
            }
            self.naming = naming;
        }
        self.backup_change = Some((backup, ticket));
        self.send_backup_change();
        Ok(())
    }

    fn send_backup_change(&mut self) {
        if let Some((backup, _)) = self.backup_change {
            let is_numbered = backup.node().is_some() && self.check_membership().is_ok();
            self.control
                .send(ControlRequest::SetBackup(backup, if is_numbered { self.naming } else { 0 }));
        }
    }

    /// Passes a verdict on a failed session, as soon as the claims on it are answered (B4). A turn
    /// must have come since any claim that the caller has seen refused.
    pub fn conclude(&mut self, failed: SessionId, verdict: Verdict, ticket: Option<Ticket>) {
        self.verdicts.push(failed, verdict, ticket);
    }

    pub fn verdicts_unanswered(&self) -> usize {
        self.verdicts.len()
    }

    /// Counts a batch of claims in or out. Verdicts wait for those that no lane has yet, too.
    pub fn count_batch(&mut self, failed: SessionId, is_unanswered: bool) {
        self.verdicts.count_batch(failed, is_unanswered);
    }

    /// A claim has ended undecided, so a `done` that waited for it would vouch for too much.
    pub fn retract_done(&mut self, failed: SessionId, reason: Refusal) {
        for ticket in self.verdicts.retract_done(failed) {
            self.answer_verdict(failed, Verdict::Done, Err(reason), ticket);
        }
    }

    /// Sends a heartbeat ahead of its time, and says until when its answer makes the lease valid.
    pub fn renew_early(&mut self, now: Time) -> Time {
        self.advance(now);
        self.heartbeat(true);
        self.lease_end(self.now)
    }

    pub(super) fn heartbeat(&mut self, is_early: bool) {
        if self.control.start_probe(self.now, is_early) {
            self.control.send(ControlRequest::Heartbeat(self.now.0));
        }
    }

    /// The lease counts from when the heartbeat was sent, so it ends here before it does at the
    /// server, which counts from when it arrived (S1).
    fn lease_end(&self, sent_at: Time) -> Time {
        sent_at + (self.lease - self.lease / DRIFT_MARGIN_DIVISOR)
    }

    pub(super) fn send_verdicts(&mut self, lanes: &mut impl Lanes) {
        if self.control.is_up() {
            // A claim that has ended undecided since its lane's visit is seen in the next turn.
            let is_decided = |lane: &Lane, failed| {
                !lane.has_unanswered_claims(failed) && lane.undecided.is_empty()
            };
            self.verdicts.send(
                |failed| lanes.all(|part| is_decided(part.lane(), failed)),
                |failed, verdict| self.control.send(ControlRequest::Conclude(failed, verdict)),
            );
        }
    }

    /// The first words on a new connection (S4).
    pub(super) fn restate_to_control(&mut self, features: Features) {
        // Ahead of the heartbeat, so that a server with an old record renews nothing (R8).
        if features.contains(Features::HISTORY) && self.backup_change.is_none() {
            self.control.send(ControlRequest::HasBackup(self.backup));
        }
        self.heartbeat(true);
        self.features = Some(features);
        self.send_backup_change();
        self.restate_membership();
        self.verdicts.mark_unsent();
        match self.standing.phase() {
            Phase::Closing => self.control.send(ControlRequest::Close),
            Phase::Abandoning => self.control.send(ControlRequest::Abandon),
            _ => {}
        }
    }

    pub(super) fn read_control(&mut self) {
        while self.standing.phase() != Phase::Ended
            && let Some(reply) = self.control.read()
        {
            self.control.end_probe(Default::default());
            self.handle_control(reply);
        }
    }

    fn handle_control(&mut self, reply: ControlReply) {
        match reply {
            ControlReply::Renewed(sent_at) => {
                self.standing.extend_lease(self.lease_end(Time(sent_at).min(self.now)));
                self.advance(self.now);
                self.mark_review.note_renewal();
            }
            ControlReply::NotRenewed { is_own_verdict } => self.note_eviction(!is_own_verdict),
            ControlReply::Recorded(receipt) => self.receipt = receipt,
            ControlReply::Standby(addresses) => self.handle_standby(&addresses),
            ControlReply::BackupSet(backup) => {
                let Some((_, ticket)) = self.backup_change.take_if(|it| it.0 == backup) else {
                    return;
                };
                self.backup = backup;
                self.members.forget_backup();
                match ticket {
                    Some(ticket) => ticket.answer(Ok(()), &mut self.woken),
                    None => self.events.push_back(Event::BackupSet { backup }),
                }
            }
            ControlReply::Concluded(failed, verdict, result) => {
                if let Some(ticket) = self.verdicts.take_answered(failed, verdict) {
                    self.answer_verdict(failed, verdict, result, ticket);
                }
            }
            ControlReply::Closed => self.end(Error::Closed),
            ControlReply::Failed => {
                self.note_eviction(true);
                self.end(Error::Lost);
            }
            ControlReply::Members(news) => self.handle_member_news(news),
            ControlReply::NodeFailed(session, node, naming) => {
                self.mark_review.note_remembered(session);
                let naming = (naming > 0).then_some(naming);
                self.events.push_back(Event::NodeFailed { node, session, naming });
            }
            ControlReply::KnowledgeLost(session, node) => {
                self.events.push_back(Event::KnowledgeLost { node, session });
            }
        }
    }

    /// The first word counts. In jeopardy the lease may just have run out.
    fn note_eviction(&mut self, is_by_operator: bool) {
        self.is_evicted_by_operator.get_or_insert(is_by_operator && !self.in_jeopardy);
    }

    fn answer_verdict(
        &mut self,
        session: SessionId,
        verdict: Verdict,
        result: Result<(), Refusal>,
        ticket: Option<Ticket>,
    ) {
        match (ticket, verdict) {
            (Some(ticket), _) => ticket.answer(result.map_err(Error::Refused), &mut self.woken),
            (None, Verdict::Done) => self.events.push_back(Event::Done { session, result }),
            (None, Verdict::GiveUp) => self.events.push_back(Event::GaveUp { session, result }),
        }
    }
}

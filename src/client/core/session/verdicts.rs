//! A backup's unanswered verdicts, each held back until its claims are answered (B4).

use std::collections::BTreeMap;

use crate::client::core::Ticket;
use crate::model::SessionId;
use crate::wire::Verdict;

#[derive(Default)]
pub struct Verdicts {
    unanswered: Vec<Unanswered>,
    /// Unanswered batches of claims, by the failed session.
    batches: BTreeMap<SessionId, usize>,
}

struct Unanswered {
    failed: SessionId,
    verdict: Verdict,
    sent: bool,
    ticket: Option<Ticket>,
}

impl Verdicts {
    pub fn len(&self) -> usize {
        self.unanswered.len()
    }

    pub fn push(&mut self, failed: SessionId, verdict: Verdict, ticket: Option<Ticket>) {
        self.unanswered.push(Unanswered { failed, verdict, sent: false, ticket });
    }

    pub fn count_batch(&mut self, failed: SessionId, is_unanswered: bool) {
        let count = self.batches.entry(failed).or_default();
        *count = if is_unanswered { *count + 1 } else { *count - 1 };
        if *count == 0 {
            self.batches.remove(&failed);
        }
    }

    /// Sends, once, each verdict on a session whose claims are all answered.
    pub fn send(
        &mut self,
        mut lanes_have_answers: impl FnMut(SessionId) -> bool,
        mut send: impl FnMut(SessionId, Verdict),
    ) {
        for it in &mut self.unanswered {
            if !it.sent && !self.batches.contains_key(&it.failed) && lanes_have_answers(it.failed) {
                it.sent = true;
                send(it.failed, it.verdict);
            }
        }
    }

    /// For a new connection.
    pub fn mark_unsent(&mut self) {
        self.unanswered.iter_mut().for_each(|it| it.sent = false);
    }

    pub fn retract_done(&mut self, failed: SessionId) -> Vec<Option<Ticket>> {
        let waits = |it: &mut Unanswered| {
            (it.failed, it.verdict, it.sent) == (failed, Verdict::Done, false)
        };
        self.unanswered.extract_if(.., waits).map(|it| it.ticket).collect()
    }

    pub fn take_answered(&mut self, failed: SessionId, verdict: Verdict) -> Option<Option<Ticket>> {
        let is_it = |it: &Unanswered| (it.failed, it.verdict, it.sent) == (failed, verdict, true);
        let position = self.unanswered.iter().position(is_it)?;
        Some(self.unanswered.remove(position).ticket)
    }

    pub fn take_tickets(&mut self) -> impl Iterator<Item = Ticket> {
        self.unanswered.extract_if(.., |it| it.ticket.is_some()).filter_map(|it| it.ticket)
    }
}

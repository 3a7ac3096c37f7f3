//! Answers the roster's surveys, by which it finds sessions that hold others up (S2, S7, R2).

use std::time::Duration;

use super::Shard;
use super::contact::Finding;
use super::members::Slot;
use crate::model::{SessionId, Time};
use crate::roster::mail::Progress;
use crate::transport::Outbox;

/// Most trials are over sooner, and the roster never hears of them.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

impl Shard {
    #[inline]
    pub(super) fn review_trials(&mut self) {
        let now = self.clock.now();
        if now >= self.review_at {
            self.review_at = Time::NEVER;
            if self.members.review_trials() {
                self.reports.ask_for_survey();
            }
        }
        if self.review_at == Time::NEVER && !self.members.on_trial.is_empty() {
            self.review_at = now + REVIEW_INTERVAL;
        }
    }

    /// Speaks of the sessions asked about, which are in order, and of any whose contact is in doubt.
    pub(super) fn answer_survey(&mut self, asked: Vec<SessionId>, now: Time, out: &mut Outbox) {
        self.tell_crowds(out);
        let mut doubted = Vec::new();
        for index in 0..self.members.on_trial.len() {
            let slot = self.members.on_trial[index];
            doubted.extend(self.try_contact(slot, now, out).then_some(self.members[slot].session));
        }
        doubted.sort_unstable();
        let unasked = doubted.iter().filter(|session| asked.binary_search(session).is_err());
        let progress = |&it| self.progress(it, doubted.binary_search(&it).is_ok(), now, out);
        let answers = asked.iter().chain(unasked).map(progress).collect();
        self.reports.answer_survey(answers);
    }

    /// Says whether it is in doubt.
    fn try_contact(&mut self, slot: Slot, now: Time, out: &mut Outbox) -> bool {
        let member = &mut self.members[slot];
        let is_unread = member.peer.is_some_and(|peer| out.is_behind(peer));
        let Finding { is_in_doubt, is_silent } = member.contact.survey(now, is_unread);
        if is_silent && member.peer.is_some() {
            member.contact.note_challenge();
            self.detach(slot, out);
        }
        is_in_doubt
    }

    fn progress(
        &mut self,
        session: SessionId,
        is_in_doubt: bool,
        now: Time,
        out: &Outbox,
    ) -> Progress {
        let slot = self.slot(session);
        let member = &mut self.members[slot];
        if !member.known {
            let restated = member.counts.entries - member.counts.stale;
            member.restated_most = member.restated_most.max(restated);
        }
        Progress {
            session,
            owed: member.debts.survey(now),
            restating: !member.known,
            restated: member.restated_most as u64 + u64::from(member.known),
            is_in_doubt,
            blocks_at: (is_in_doubt && !member.debts.is_empty()).then_some(self.config.index),
            advances: member.contact.advances,
            is_unread: member.peer.is_some_and(|peer| out.is_behind(peer)),
        }
    }
}

//! What the shard says, turned into beliefs and events.

use super::ledger::{Hold, HoldKey, PendingRequest};
use super::{Asker, Lane, Unconfirmed};
use crate::client::core::{Part, Phase};
use crate::client::{Event, Release};
use crate::model::{ByteRange, Grant, LockId, Mode, ModeSet, Refusal, Value};
use crate::wire::ShardReply;

/// What a frame has meant.
pub enum Answer {
    Event(Event),
    /// The modes for which requests wait on these bytes have changed.
    Awaited(LockId, ByteRange),
    /// They may have on any lock, since the restatement is over.
    Restated,
    Nothing,
}

impl Lane {
    #[inline]
    pub fn has_answers(&self) -> bool {
        !self.events.is_empty() || self.link.has_frame()
    }

    /// Whether there are some that come from no frame.
    #[inline]
    pub fn has_own_answers(&self) -> bool {
        !self.events.is_empty()
    }

    /// A frame takes effect only here, so what the lane believes is what its owner has been told.
    #[inline(always)]
    pub fn next_answer(&mut self) -> Option<Answer> {
        if !self.events.is_empty() {
            return self.events.pop_front().map(Answer::Event);
        }
        if self.link.is_at_ranged_frame() || self.ranges.is_in_use() {
            return self.next_range_answer();
        }
        let reply = self.link.read_frame()?;
        self.handle_reply(reply)
    }

    /// For one that is not about a lock with ranges.
    #[inline(always)]
    pub(super) fn handle_reply(&mut self, reply: ShardReply) -> Option<Answer> {
        let event = match reply {
            // It comes unasked, so it does not show that the shard hears this end.
            ShardReply::Recall(lock, from, wanted) => {
                return Some(self.handle_recall(HoldKey { lock, from }, wanted, true));
            }
            ShardReply::Hint(lock, from, wanted) => {
                return Some(self.handle_recall(HoldKey { lock, from }, wanted, false));
            }
            ShardReply::Awaited(lock, from, modes) => {
                return Some(self.handle_awaited(HoldKey { lock, from }, modes));
            }
            ShardReply::Granted(grant) => self.handle_granted(grant),
            ShardReply::Extent(..) => None,
            ShardReply::Confirmed(..) => self.handle_confirmed(),
            ShardReply::Refused(lock, from, reason) => {
                self.handle_refused(HoldKey { lock, from }, reason)
            }
            ShardReply::Queued(lock, inherited_from) => {
                Some(Event::Queued { lock, inherited_from, range: ByteRange::WHOLE })
            }
            ShardReply::Ready => {
                self.cut_off_since = None;
                self.handle_pong();
                return Some(Answer::Restated);
            }
            ShardReply::Inspection(part) => self.handle_inspection(part),
            ShardReply::Pong => {
                self.handle_pong();
                None
            }
        };
        self.link.note_answer();
        Some(event.map_or(Answer::Nothing, Answer::Event))
    }

    fn handle_pong(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
        if self.unanswered == 0 {
            self.link.end_probe(self.link.lease() / 6);
        }
        self.steps_behind = self.steps_behind.saturating_sub(1);
        self.calls |= self.standing.phase() == Phase::Confirming;
    }

    #[inline(always)]
    fn handle_granted(&mut self, grant: Grant) -> Option<Event> {
        let Grant { lock, mode, token, inherited_from: from, .. } = grant;
        let key = HoldKey { lock, from };
        self.seen = self.seen.max(token);
        if self.standing.phase() == Phase::Draining {
            self.withdraw(key, Refusal::Cancelled);
        }
        if self.withdrawals.is_under_way(key) {
            return self.give_back(key, grant);
        }
        let pending = self.ledger.update(key, |entry| {
            let pending = entry.pending.take()?;
            entry.hold = Some(Hold::granted(entry.hold, mode, token));
            Some(pending)
        })?;
        self.finish_request(key, pending);
        if !pending.raced {
            return Some(granted(grant, pending.context));
        }
        let value = self.redo_overtaken(key, grant);
        let value = value.filter(|_| pending.ask.want_value).or(grant.value);
        let grant = Grant { value, ..grant };
        self.events.push_back(granted(grant, pending.context));
        None
    }

    /// The grant overtook releases or downgrades, which the shard will ignore for their outdated
    /// token (G8). So what they said is said again under the new one, and the host is told that
    /// they came first, which has the same outcome. Returns the value that they wrote.
    #[cold]
    fn redo_overtaken(&mut self, key: HoldKey, grant: Grant) -> Option<Value> {
        let mut again = Release::new();
        for overtaken in self.unconfirmed.iter_mut().filter(|it| it.key == key) {
            if let Some(Asker::Host(context)) = overtaken.asker {
                overtaken.asker = None;
                self.events.push_back(overtaken.confirmation(context));
            }
            again.settled |= overtaken.settled;
            again.value = overtaken.value.as_deref().copied().or(again.value);
        }
        if again.settled || again.value.is_some() {
            self.send_lowering(key, grant.token, Some(grant.mode), again, None);
        }
        again.value
    }

    /// Undoes a grant that won the race against its cancel (G5).
    #[cold]
    fn give_back(&mut self, key: HoldKey, grant: Grant) -> Option<Event> {
        if self.ledger.get(key).pending.is_some_and(|pending| pending.raced) {
            self.redo_overtaken(key, grant);
        }
        let kept = self.ledger.update(key, |entry| {
            let hold = entry.hold.as_mut()?;
            hold.token = grant.token;
            Some(hold.mode)
        });
        if kept != Some(grant.mode) {
            self.unsettled.extend(key.from);
            self.send_lowering(key, grant.token, kept, Release::new(), None);
        }
        self.handle_refused(key, Refusal::Cancelled)
    }

    #[inline]
    fn handle_confirmed(&mut self) -> Option<Event> {
        let confirmed = self.unconfirmed.pop_front()?;
        match *confirmed.asker.as_ref()? {
            Asker::Host(context) => return Some(confirmed.confirmation(context)),
            Asker::User(ref ticket) => ticket.answer(Ok(()), &mut self.woken),
        }
        None
    }

    pub(super) fn handle_refused(&mut self, key: HoldKey, reason: Refusal) -> Option<Event> {
        let pending = self.ledger.update(key, |entry| entry.pending.take())?;
        let withdrawn = self.withdrawals.finish(key);
        self.finish_request(key, pending);
        Some(self.refusal(key, ByteRange::WHOLE, pending.context, reason, withdrawn))
    }

    /// What follows from the end of a request, which may have been `withdrawn` for another reason.
    pub(super) fn refusal(
        &mut self,
        HoldKey { lock, from }: HoldKey,
        range: ByteRange,
        context: u64,
        reason: Refusal,
        withdrawn: Option<Refusal>,
    ) -> Event {
        if reason == Refusal::TooLate {
            self.unsettled.extend(from);
        }
        let reason = withdrawn.filter(|_| reason == Refusal::Cancelled).unwrap_or(reason);
        if let Some(from) = from.filter(|_| leaves_claim_undecided(reason))
            && self.undecided.iter().all(|it| it.0 != from)
        {
            self.undecided.push((from, reason));
            self.calls = true;
        }
        self.calls |= self.standing.phase() == Phase::Draining && self.is_drained();
        Event::Refused { lock, inherited_from: from, reason, context, range }
    }

    #[inline]
    fn finish_request(&mut self, key: HoldKey, pending: PendingRequest) {
        self.withdrawals.clear_timeout(key, pending.deadline);
        self.note_answered(key);
    }

    /// A verdict may be waiting for it.
    #[inline]
    pub(super) fn note_answered(&mut self, key: HoldKey) {
        self.calls |= key.from.is_some_and(|from| !self.has_unanswered_claims(from));
    }

    /// A recall may cross the release that answers it, and a reconnect repeats it.
    fn handle_recall(&mut self, key: HoldKey, wanted: Mode, is_awaited: bool) -> Answer {
        let HoldKey { lock, from: inherited_from } = key;
        self.ledger.update(key, |entry| {
            let Some(hold) = entry.hold.as_mut().filter(|it| !it.mode.fits(wanted)) else {
                return Answer::Nothing;
            };
            if is_awaited {
                hold.awaited.insert(wanted);
            }
            if hold.recalled.contains(wanted) {
                return Answer::Awaited(lock, ByteRange::WHOLE);
            }
            hold.recalled.insert(wanted);
            Answer::Event(Event::Recall { lock, inherited_from, wanted, range: ByteRange::WHOLE })
        })
    }

    /// Acts as if EX were awaited, where a rival is known to wait and no recall has said for what.
    pub fn presume_recall(&mut self, lock: LockId) {
        if self.look_at(lock).hold.is_some_and(|hold| hold.awaited.is_empty()) {
            self.handle_recall(HoldKey { lock, from: None }, Mode::Exclusive, true);
        }
    }

    fn handle_awaited(&mut self, key: HoldKey, modes: ModeSet) -> Answer {
        self.ledger.update(key, |entry| {
            let Some(hold) = &mut entry.hold else { return Answer::Nothing };
            hold.awaited = hold.awaited.iter().filter(|&mode| modes.contains(mode)).collect();
            Answer::Awaited(key.lock, ByteRange::WHOLE)
        })
    }
}

/// Whether a claim that is refused so says nothing about its orphan (B4).
pub fn leaves_claim_undecided(reason: Refusal) -> bool {
    matches!(reason, Refusal::Cancelled | Refusal::Timeout | Refusal::Limit)
}

#[inline(always)]
fn granted(grant: Grant, context: u64) -> Event {
    Event::Granted { grant, context, range: ByteRange::WHOLE, extents: Box::default() }
}

impl Unconfirmed {
    #[inline]
    pub(super) fn confirmation(&self, context: u64) -> Event {
        let Self { key: HoldKey { lock, from: inherited_from }, range, .. } = *self;
        match self.keep {
            None => Event::Released { lock, inherited_from, context, range },
            Some(_) => Event::Downgraded { lock, inherited_from, context, range },
        }
    }
}

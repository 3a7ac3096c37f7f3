//! What the shards say, turned into beliefs and events.

use super::Machine;
use super::ledger::{Hold, HoldKey, PendingRequest};
use super::link::Unconfirmed;
use crate::client::{Event, Release};
use crate::model::{Grant, Mode, ModeSet, Refusal, Value};
use crate::wire::{Route, ShardReply};

impl Machine {
    #[inline(always)]
    pub(super) fn read_answer(&mut self, shard: usize) -> Option<Event> {
        let link = &mut self.routes[Route::Shard(shard)];
        match link.read()? {
            Ok(ShardReply::Granted(grant)) => {
                link.seen = link.seen.max(grant.token);
                self.handle_granted(shard, grant)
            }
            Ok(ShardReply::Confirmed(..)) => link.unconfirmed.pop_front()?.take_event(),
            Ok(ShardReply::Refused(lock, from, reason)) => {
                self.handle_refused(HoldKey { lock, from }, reason)
            }
            Ok(ShardReply::Queued(lock, inherited_from)) => {
                Some(Event::Queued { lock, inherited_from })
            }
            Ok(ShardReply::Recall(lock, from, wanted)) => {
                self.handle_recall(HoldKey { lock, from }, wanted)
            }
            Ok(ShardReply::Hint(..) | ShardReply::Awaited(..)) => None,
            Ok(ShardReply::Ready | ShardReply::Pong) => {
                link.handle_pong();
                None
            }
            Err(unexpected) => {
                self.handle_unexpected(Route::Shard(shard), unexpected);
                None
            }
        }
    }

    #[cold]
    pub(super) fn read_answer_while_closing(&mut self, shard: usize) -> Option<Event> {
        let event = self.read_answer(shard);
        self.continue_closing();
        event
    }

    #[inline(always)]
    fn handle_granted(&mut self, shard: usize, grant: Grant) -> Option<Event> {
        let Grant { lock, mode, token, inherited_from: from, .. } = grant;
        let key = HoldKey { lock, from };
        if self.withdrawals.is_under_way(key) {
            return self.give_back(shard, key, grant);
        }
        let pending = self.ledger.update(key, |entry| {
            let pending = entry.pending.take()?;
            let fresh = Hold { token, mode, recalled: ModeSet::EMPTY, settled: false };
            entry.hold = Some(Hold { token, mode, ..entry.hold.unwrap_or(fresh) });
            Some(pending)
        })?;
        self.finish_request(key, pending);
        if !pending.raced {
            return Some(Event::Granted { grant, context: pending.context });
        }
        let value = self.redo_overtaken(shard, key, grant);
        let value = value.filter(|_| pending.ask.want_value).or(grant.value);
        self.events.push_back(Event::Granted {
            grant: Grant { value, ..grant },
            context: pending.context,
        });
        None
    }

    /// The grant overtook releases or downgrades, which the shard will ignore for their outdated
    /// token (G8). So what they said is said again under the new one, and the host is told that
    /// they came first, which has the same outcome. Returns the value that they wrote.
    #[cold]
    fn redo_overtaken(&mut self, shard: usize, key: HoldKey, grant: Grant) -> Option<Value> {
        let mut again = Release::new();
        let unconfirmed = &mut self.routes[Route::Shard(shard)].unconfirmed;
        for overtaken in unconfirmed.iter_mut().filter(|it| it.key == key) {
            self.events.extend(overtaken.take_event());
            again.settled |= overtaken.settled;
            again.value = overtaken.value.as_deref().copied().or(again.value);
        }
        if again.settled || again.value.is_some() {
            self.send_lowering(key, grant.token, Some(grant.mode), again);
        }
        again.value
    }

    /// Undoes a grant that won the race against its cancel (G5).
    #[cold]
    fn give_back(&mut self, shard: usize, key: HoldKey, grant: Grant) -> Option<Event> {
        if self.ledger.get(key).pending.is_some_and(|pending| pending.raced) {
            self.redo_overtaken(shard, key, grant);
        }
        let kept = self.ledger.update(key, |entry| {
            let hold = entry.hold.as_mut()?;
            hold.token = grant.token;
            Some(hold.mode)
        });
        if kept != Some(grant.mode) {
            self.unsettled.extend(key.from);
            self.send_lowering(key, grant.token, kept, Release::new());
        }
        self.handle_refused(key, Refusal::Cancelled)
    }

    pub(super) fn handle_refused(&mut self, key: HoldKey, reason: Refusal) -> Option<Event> {
        let pending = self.ledger.update(key, |entry| entry.pending.take())?;
        if reason == Refusal::TooLate {
            self.unsettled.extend(key.from);
        }
        let withdrawn = self.withdrawals.finish(key);
        let reason = withdrawn.filter(|_| reason == Refusal::Cancelled).unwrap_or(reason);
        if let (Some(from), Refusal::Cancelled | Refusal::Timeout | Refusal::Limit) =
            (key.from, reason)
        {
            let refused = |()| Event::Done { session: from, result: Err(reason) };
            self.events.extend(self.verdicts.retract_done(from).map(refused));
        }
        self.finish_request(key, pending);
        let HoldKey { lock, from: inherited_from } = key;
        Some(Event::Refused { lock, inherited_from, reason, context: pending.context })
    }

    #[inline]
    fn finish_request(&mut self, key: HoldKey, pending: PendingRequest) {
        self.withdrawals.clear_timeout(key, pending.deadline);
        if key.from.is_some() {
            self.send_verdicts();
        }
    }

    /// A recall may cross the release that answers it, and a reconnect repeats it.
    fn handle_recall(&mut self, key: HoldKey, wanted: Mode) -> Option<Event> {
        let is_news = self.ledger.update(key, |entry| {
            let hold = entry.hold.as_mut();
            hold.is_some_and(|it| !it.mode.fits(wanted) && it.recalled.insert_uncovered(wanted))
        });
        is_news.then_some(Event::Recall { lock: key.lock, inherited_from: key.from, wanted })
    }
}

impl Unconfirmed {
    #[inline]
    fn take_event(&mut self) -> Option<Event> {
        let (HoldKey { lock, from: inherited_from }, context) = (self.key, self.report.take()?);
        Some(match self.keep {
            None => Event::Released { lock, inherited_from, context },
            Some(_) => Event::Downgraded { lock, inherited_from, context },
        })
    }
}

//! What the shards say, turned into beliefs and events.

use super::Machine;
use super::ledger::{Hold, Key, Pending};
use super::link::Unconfirmed;
use crate::client::{Event, Release};
use crate::model::{Grant, Mode, ModeSet, Refusal, Time, Value};
use crate::wire::{Fault, Message, Rejection, Route, ShardReply, split_frame};

impl Machine {
    /// Acts on a shard's next frame.
    #[inline(always)]
    pub(super) fn read_answer(&mut self, shard: usize) -> Option<Event> {
        let link = &mut self.shards[shard];
        let mut unread = link.input.unread();
        let (frame, body) = split_frame(&mut unread)?;
        let reply = ShardReply::decode(frame, body)
            .map_err(|fault| Rejection::decode(frame, body).map_err(|_| fault));
        link.input.take(link.input.unread().len() - unread.len());
        match reply {
            Ok(ShardReply::Granted(grant)) => {
                link.seen = link.seen.max(grant.token);
                self.handle_granted(shard, grant)
            }
            Ok(ShardReply::Confirmed(..)) => link.unconfirmed.pop_front()?.take_event(),
            Ok(ShardReply::Refused(lock, from, reason)) => {
                self.handle_refused(Key { lock, from }, reason)
            }
            Ok(ShardReply::Queued(lock, inherited_from)) => {
                Some(Event::Queued { lock, inherited_from })
            }
            Ok(ShardReply::Recall(lock, from, wanted)) => {
                self.handle_recall(Key { lock, from }, wanted)
            }
            Ok(ShardReply::Ready | ShardReply::Pong) => {
                link.unanswered = link.unanswered.saturating_sub(1);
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

    #[cold]
    fn handle_unexpected(&mut self, route: Route, frame: Result<Rejection, Fault>) {
        match frame {
            Ok(rejection) => self.handle_rejection(route, rejection),
            // A later server may send notices that this client does not know.
            Err(Fault::UnknownOpcode) => {}
            Err(fault) => self.fail_link(route, &fault.to_string()),
        }
    }

    #[inline(always)]
    fn handle_granted(&mut self, shard: usize, grant: Grant) -> Option<Event> {
        let Grant { lock, mode, token, inherited_from: from, .. } = grant;
        let key = Key { lock, from };
        if !self.withdrawn.is_empty() && self.withdrawn.contains_key(&key) {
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
        self.notices.push_back(Event::Granted {
            grant: Grant { value, ..grant },
            context: pending.context,
        });
        None
    }

    /// The grant overtook releases or downgrades, which the shard will ignore for their outdated
    /// token (G8). So what they said is said again under the new one, and the host is told that
    /// they came first, which has the same outcome. Returns the value that they wrote.
    #[cold]
    fn redo_overtaken(&mut self, shard: usize, key: Key, grant: Grant) -> Option<Value> {
        let mut again = Release::new();
        for overtaken in self.shards[shard].unconfirmed.iter_mut().filter(|it| it.key == key) {
            self.notices.extend(overtaken.take_event());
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
    fn give_back(&mut self, shard: usize, key: Key, grant: Grant) -> Option<Event> {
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

    pub(super) fn handle_refused(&mut self, key: Key, reason: Refusal) -> Option<Event> {
        let pending = self.ledger.update(key, |entry| entry.pending.take())?;
        if reason == Refusal::TooLate {
            self.unsettled.extend(key.from);
        }
        let withdrawn = self.withdrawn.remove(&key);
        let reason = withdrawn.filter(|_| reason == Refusal::Cancelled).unwrap_or(reason);
        if let (Some(from), Refusal::Cancelled | Refusal::Timeout | Refusal::Limit) =
            (key.from, reason)
        {
            self.retract_done(from, reason);
        }
        self.finish_request(key, pending);
        let Key { lock, from: inherited_from } = key;
        Some(Event::Refused { lock, inherited_from, reason, context: pending.context })
    }

    #[inline]
    fn finish_request(&mut self, key: Key, pending: Pending) {
        if pending.deadline != Time::NEVER {
            self.timeouts.remove(&(pending.deadline, key));
        }
        if key.from.is_some() {
            self.send_verdicts();
        }
    }

    /// A recall may cross the release that answers it, and a reconnect repeats it.
    fn handle_recall(&mut self, key: Key, wanted: Mode) -> Option<Event> {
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
        let (Key { lock, from: inherited_from }, context) = (self.key, self.report.take()?);
        Some(match self.keep {
            None => Event::Released { lock, inherited_from, context },
            Some(_) => Event::Downgraded { lock, inherited_from, context },
        })
    }
}

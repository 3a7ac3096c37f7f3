//! What the shard says about ranges, turned into beliefs and events.

use super::RangeRequest;
use crate::client::core::Phase;
use crate::client::core::lane::ledger::{Hold, HoldKey};
use crate::client::core::lane::{Answer, Asker, Lane};
use crate::client::{Event, Release};
use crate::model::{ByteRange, Extent, Grant, LockId, Mode, ModeSet, Party, Refusal, Value};
use crate::wire::{Inspection, Ranged, ShardReply};

impl Lane {
    #[inline(never)]
    pub(in crate::client::core::lane) fn next_range_answer(&mut self) -> Option<Answer> {
        let Ranged { range, extent, message } = self.link.read_frame()?;
        let has = |lock, from| self.ranges.has(HoldKey { lock, from });
        let event = match message {
            ShardReply::Extent(_, mode, unrecovered) => {
                self.ranges.extents.push(Extent { range, mode, unrecovered });
                None
            }
            ShardReply::Granted(grant @ Grant { lock, inherited_from: from, .. })
                if !extent.is_whole() || !self.ranges.extents.is_empty() || has(lock, from) =>
            {
                if range.is_whole() {
                    self.split(lock, from);
                }
                self.handle_range_granted(range, Grant { range: extent, ..grant })
            }
            ShardReply::Refused(lock, from, reason) if has(lock, from) => {
                self.handle_range_refused(HoldKey { lock, from }, range, reason)
            }
            ShardReply::Queued(lock, inherited_from) => {
                Some(Event::Queued { lock, inherited_from, range })
            }
            ShardReply::Recall(lock, from, wanted) | ShardReply::Hint(lock, from, wanted)
                if has(lock, from) =>
            {
                let is_awaited = matches!(message, ShardReply::Recall(..));
                return Some(self.recall_range(HoldKey { lock, from }, range, wanted, is_awaited));
            }
            // A hold on the whole lock is recalled for each range that is wanted of it.
            ShardReply::Recall(lock, inherited_from, wanted)
            | ShardReply::Hint(lock, inherited_from, wanted)
                if !range.is_whole() =>
            {
                let blocks = !matches!(self.handle_reply(message)?, Answer::Nothing);
                let recall = Event::Recall { lock, inherited_from, wanted, range };
                return Some(if blocks { Answer::Event(recall) } else { Answer::Nothing });
            }
            // And it is told apart what is awaited on none of its bytes.
            ShardReply::Awaited(lock, from, modes) if has(lock, from) || !range.is_whole() => {
                return Some(self.handle_range_awaited(HoldKey { lock, from }, range, modes));
            }
            ShardReply::Inspection(part) => self.handle_inspection(match part {
                Inspection::Holder(party) => Inspection::Holder(Party { range, ..party }),
                Inspection::Waiter(party) => Inspection::Waiter(Party { range, ..party }),
                end => end,
            }),
            _ => return self.handle_reply(message),
        };
        self.link.note_answer();
        Some(event.map_or(Answer::Nothing, Answer::Event))
    }

    fn handle_range_granted(&mut self, range: ByteRange, mut grant: Grant) -> Option<Event> {
        let key = HoldKey { lock: grant.lock, from: grant.inherited_from };
        let extents = std::mem::take(&mut self.ranges.extents).into_boxed_slice();
        self.seen = self.seen.max(grant.token);
        let request = self.ranges.request(key, range)?;
        if self.standing.phase() == Phase::Draining {
            self.withdraw_within(key, range, Refusal::Cancelled);
        }
        let uniform = [grant.extent()];
        let granted = if extents.is_empty() { &uniform[..] } else { &extents };
        self.unsettled.extend(key.from.filter(|_| granted.iter().any(|it| it.mode.is_none())));
        // It has only repeated a grant, and a release that crossed it has then taken effect.
        let is_undone = request.lowered >= Some(grant.token);
        if request.lowered.is_some() && !is_undone {
            self.redo_overtaken_ranges(key, &mut grant, granted, request);
        }
        if self.ranges.withdrawals.is_under_way((key, range)) {
            self.give_range_back(key, &grant, granted);
            return self.handle_range_refused(key, range, Refusal::Cancelled);
        }
        if is_undone {
            self.give_range_back(key, &grant, granted);
            let request = RangeRequest { lowered: None, ..request };
            self.ranges.update(key, |entry| entry.requests.set(range, Some(request)));
            self.send_range_request(key, request);
            return None;
        }
        self.ranges.update(key, |entry| {
            entry.requests.remove_if(range, |_| true);
            for &Extent { range, mode, .. } in granted {
                let Some(mode) = mode else { continue };
                let hold =
                    |_, old: Option<&Hold>| Some(Hold::granted(old.copied(), mode, grant.token));
                entry.holds.update(range, hold);
            }
        });
        self.ranges.withdrawals.clear_timeout((key, range), request.pending.deadline);
        self.note_answered(key);
        let event = Event::Granted { grant, context: request.pending.context, range, extents };
        if self.events.is_empty() {
            return Some(event);
        }
        self.events.push_back(event);
        None
    }

    /// The grant overtook releases or downgrades, which the shard will ignore for their outdated
    /// token (G8). So what they said is said again, and the host is told that they came first.
    #[cold]
    fn redo_overtaken_ranges(
        &mut self,
        key: HoldKey,
        grant: &mut Grant,
        granted: &[Extent],
        request: RangeRequest,
    ) {
        let (mut again, mut value) = (Vec::new(), None::<Value>);
        let overtaken = self.unconfirmed.iter_mut().filter(|it| it.key == key);
        for overtaken in overtaken.filter(|it| it.range.overlaps(request.range)) {
            if let Some(Asker::Host(context)) = overtaken.asker {
                overtaken.asker = None;
                self.events.push_back(overtaken.confirmation(context));
            }
            value = overtaken.value.as_deref().copied().or(value);
            again.extend(overtaken.settled.then_some(overtaken.range));
        }
        let written = || granted.iter().filter(|it| it.mode.is_some_and(Mode::is_dirty));
        for (settled, extent) in again.iter().flat_map(|it| written().map(move |other| (it, other)))
        {
            let how = Release::new().settled().range(settled.intersection(extent.range));
            if !how.range.is_empty() {
                self.send_lowering(key, grant.token, extent.mode, how, None);
            }
        }
        if let Some(value) = value {
            let writes_all = grant.range.is_whole() && written().count() == granted.len();
            if let Some(first) = granted.first().filter(|_| writes_all) {
                let how = Release::new().value(value).range(first.range);
                self.send_lowering(key, grant.token, first.mode, how, None);
            }
            grant.value = Some(value).filter(|_| writes_all && request.pending.ask.want_value);
        }
    }

    /// Brings what a grant has given down to what was believed before it (G5).
    #[cold]
    fn give_range_back(&mut self, key: HoldKey, grant: &Grant, granted: &[Extent]) {
        let mut lowerings = Vec::new();
        self.ranges.update(key, |entry| {
            for extent in granted.iter().filter(|it| it.mode.is_some()) {
                entry.holds.update(extent.range, |run, hold| {
                    let kept = hold.map(|hold| hold.mode);
                    lowerings.extend((kept != extent.mode).then_some((run, kept)));
                    hold.map(|&hold| Hold { token: grant.token, ..hold })
                });
            }
            lowerings.iter().for_each(|&(run, _)| entry.note_lowering(run, grant.token));
        });
        for (run, kept) in lowerings {
            self.unsettled.extend(key.from);
            self.send_lowering(key, grant.token, kept, Release::new().range(run), None);
        }
    }

    pub(super) fn handle_range_refused(
        &mut self,
        key: HoldKey,
        range: ByteRange,
        reason: Refusal,
    ) -> Option<Event> {
        let request = self.ranges.update(key, |entry| entry.requests.remove_if(range, |_| true))?;
        let withdrawn = self.ranges.withdrawals.finish((key, range));
        self.ranges.withdrawals.clear_timeout((key, range), request.pending.deadline);
        self.note_answered(key);
        Some(self.refusal(key, range, request.pending.context, reason, withdrawn))
    }

    /// Acts as if the shard had recalled these bytes, for a request that waits or for none.
    pub fn presume_range_recall(
        &mut self,
        lock: LockId,
        range: ByteRange,
        wanted: Mode,
        is_awaited: bool,
    ) {
        self.recall_range(HoldKey { lock, from: None }, range, wanted, is_awaited);
    }

    /// A recall may cross the release that answers it. One that is repeated is passed on again, since
    /// a hold that was recalled while it was whole does not remember for which bytes.
    fn recall_range(
        &mut self,
        key: HoldKey,
        range: ByteRange,
        wanted: Mode,
        is_awaited: bool,
    ) -> Answer {
        let (HoldKey { lock, from: inherited_from }, mut blocks) = (key, false);
        self.change_holds(key, range, |hold| {
            if !hold.mode.fits(wanted) {
                blocks = true;
                hold.recalled.insert(wanted);
                hold.awaited = hold.awaited | is_awaited.then_some(wanted).into_iter().collect();
            }
        });
        match blocks {
            true => Answer::Event(Event::Recall { lock, inherited_from, wanted, range }),
            false => Answer::Nothing,
        }
    }

    fn handle_range_awaited(&mut self, key: HoldKey, range: ByteRange, modes: ModeSet) -> Answer {
        self.change_holds(key, range, |hold| hold.awaited = hold.awaited & modes);
        Answer::Awaited(key.lock, range)
    }

    fn change_holds(&mut self, key: HoldKey, range: ByteRange, mut change: impl FnMut(&mut Hold)) {
        self.ranges.update(key, |entry| {
            entry.holds.update(range, |_, hold| {
                let mut hold = *hold?;
                change(&mut hold);
                Some(hold)
            });
        });
    }
}

//! What the host asks for on ranges, and takes back.

use std::ops::Bound;

use super::{RangeRequest, RangeWalk, joined};
use crate::client::core::Ticket;
use crate::client::core::lane::Lane;
use crate::client::core::lane::ledger::{Hold, HoldKey, PendingRequest};
use crate::client::{Error, Release, Request};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{ByteRange, LockId, Mode, Refusal, SessionId, Time, Token};
use crate::wire::{Ranged, ShardRequest};

impl Lane {
    /// Asks for a range, or with `from` claims what that session had of it.
    #[inline(never)]
    pub fn request_range(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        Request { ask, range, desired, context, .. }: Request,
        deadline: Time,
    ) -> Result<(), Error> {
        let key = self.prepare(lock, from, range)?;
        let desired = desired.filter(|it| from.is_none() && !it.is_empty());
        let desired = desired.map_or(range, |it| it.hull(range));
        let pending = PendingRequest { context, deadline, ask, repeats: false, raced: false };
        let request = RangeRequest { range, desired, pending, lowered: None };
        let is_full = self.ledger.len() + self.ranges.size >= self.entries_max;
        let across = self.ranges.update(key, |entry| {
            if is_full && !entry.holds.overlaps(range) {
                return Err(Error::Refused(Refusal::Limit));
            }
            if !entry.requests.insert_if_vacant(range, request) {
                return Err(Error::RequestPending(lock));
            }
            entry.stated_on = self.connection;
            let may_be_across = matches!(ask.mode, Mode::ProtectedRead | Mode::ConcurrentWrite);
            let holds = (may_be_across && from.is_none()).then(|| entry.holds.within(range));
            let stone = |(run, hold): (_, &Hold)| Some((run, hold.stepping_stone(ask.mode)?));
            Ok(Vec::from_iter(holds.into_iter().flatten().filter_map(stone)))
        })?;
        for (run, stone) in across {
            self.lower_range(lock, Some(stone), Release::new().range(run), None)?;
            // They go ahead of the request.
            self.ranges.update(key, |entry| entry.requests.set(range, Some(request)));
        }
        self.ranges.withdrawals.set_timeout((key, range), deadline);
        self.send_range_request(key, request);
        Ok(())
    }

    pub(super) fn send_range_request(&mut self, key: HoldKey, request: RangeRequest) {
        let RangeRequest { range, desired: extent, pending, .. } = request;
        self.link.send(Ranged { range, extent, message: key.request(pending.ask) });
    }

    /// Checks a range, and readies its lock for a change.
    fn prepare(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        range: ByteRange,
    ) -> Result<HoldKey, Error> {
        let key = HoldKey { lock, from };
        range.check()?;
        self.check_ranges_are_taken()?;
        if self.ledger.len() > 0 {
            self.split(lock, from);
        }
        if self.restating.is_some() {
            self.restate_ranges(key);
        }
        Ok(key)
    }

    /// Downgrades what is held within a range to `keep`, or releases it.
    #[inline(never)]
    pub fn lower_range(
        &mut self,
        lock: LockId,
        keep: Option<Mode>,
        mut how: Release,
        mut ticket: Option<Ticket>,
    ) -> Result<(), Error> {
        let (key, range) = (self.prepare(lock, how.inherited_from, how.range)?, how.range);
        let mut leaves_mark = false;
        // The belief goes before the frames do, so a restatement never overstates (S4).
        let (mut earlier, last) = self.ranges.update(key, |entry| {
            let held = || entry.holds.within(range);
            if let Some(wanted) = keep
                && let Some((_, hold)) = held().find(|(_, hold)| !hold.mode.covers(wanted))
            {
                return Err(Error::NotADowngrade { held: hold.mode, wanted });
            }
            // A frame names one token, and only a writer's can settle.
            let mut frames = joined(held().map(|(run, it)| (run, (it.token, it.mode.is_dirty()))));
            let mut last = frames.next().ok_or(Error::NoHold(lock))?;
            let earlier = Vec::from_iter(frames.map(|next| std::mem::replace(&mut last, next)));
            let writes = |(_, hold): (_, Option<&Hold>)| hold.is_some_and(|it| it.mode.is_dirty());
            how.value = how.value.filter(|_| entry.holds.stretches(ByteRange::WHOLE).all(writes));
            earlier
                .iter()
                .chain([&last])
                .for_each(|&(run, (token, _))| entry.note_lowering(run, token));
            entry.holds.update(range, |_, hold| {
                let mut hold = *hold?;
                hold.settled |= how.settled && hold.mode.is_dirty() && key.from.is_some();
                leaves_mark |= !hold.settled && !keep.is_some_and(Mode::is_dirty);
                keep.map(|keep| hold.lower_to(keep)).and(Some(hold))
            });
            Ok((earlier, last))
        })?;
        self.unsettled.extend(key.from.filter(|_| leaves_mark));
        // The last frame has the caller's range. It must not settle more than was held, since what it
        // says is repeated for all of its bytes if a grant overtakes it.
        let (last_run, (last_token, is_last_writer)) = last;
        let settles_apart = how.settled && is_last_writer && last_run != range;
        earlier.extend(settles_apart.then_some(last));
        // If the last is to be confirmed, so are the others, and a new connection repeats them all.
        let is_confirmed = ticket.is_some() || how.confirm.is_some();
        for (run, (token, is_writer)) in earlier {
            let (settled, value) = (how.settled && is_writer, how.value.take());
            let ticket = is_confirmed.then(|| Ticket::answered(Ok(())));
            let how = Release { range: run, settled, value, ..Release::new() };
            self.send_lowering(key, token, keep, how, ticket);
        }
        how.settled &= is_last_writer && !settles_apart;
        self.send_lowering(key, last_token, keep, how, ticket.take());
        Ok(())
    }

    /// Answers a ticket once the shard has all confirmed releases and downgrades so far. No hold
    /// has token zero, so this changes nothing (G8).
    pub fn confirm_ranges(&mut self, lock: LockId, ticket: Ticket) {
        let (key, how) = (HoldKey { lock, from: None }, Release::new().range(0..1));
        self.send_lowering(key, Token::new(0), None, how, Some(ticket));
    }

    pub fn is_withdrawing_range(&self, lock: LockId, range: ByteRange) -> bool {
        self.ranges.withdrawals.is_under_way((HoldKey { lock, from: None }, range))
    }

    /// Says whether any request overlaps `range`.
    pub(in crate::client::core::lane) fn withdraw_within(
        &mut self,
        key: HoldKey,
        range: ByteRange,
        reason: Refusal,
    ) -> bool {
        let requests = self.ranges.entries.get(&key).map(|entry| entry.requests.within(range));
        let ranges = Vec::from_iter(requests.into_iter().flatten().map(|(_, it)| it.range));
        for &range in &ranges {
            if self.ranges.withdrawals.is_under_way((key, range)) {
                continue;
            }
            if !self.link.is_up() {
                self.refuse_range_unheard(key, range, reason);
                continue;
            }
            if self.restating.is_some() {
                self.restate_ranges(key);
            }
            self.link.send(Ranged::new(range, ShardRequest::Cancel(key.lock, key.from)));
            self.ranges.withdrawals.start((key, range), reason);
        }
        !ranges.is_empty()
    }

    pub(in crate::client::core::lane) fn withdraw_overdue_ranges(&mut self, now: Time) {
        for _ in 0..DRIVER_SLICE {
            let Some((key, range)) = self.ranges.withdrawals.pop_overdue(now) else { return };
            self.withdraw_within(key, range, Refusal::Timeout);
        }
    }

    /// Answers the withdrawn requests here, their connection being gone.
    pub(in crate::client::core::lane) fn disconnect_ranges(&mut self) {
        self.ranges.extents = Vec::new();
        while let Some(((key, range), reason)) = self.ranges.withdrawals.any_under_way() {
            self.refuse_range_unheard(key, range, reason);
        }
    }

    /// It is not restated, so the shard drops it, and any grant that it led to.
    fn refuse_range_unheard(&mut self, key: HoldKey, range: ByteRange, reason: Refusal) {
        self.unsettled.extend(key.from);
        let refused = self.handle_range_refused(key, range, reason);
        self.events.push_back(refused.expect("a withdrawal is of a request"));
    }

    /// For a close, once the whole locks have gone (S6).
    pub(in crate::client::core::lane) fn release_range_slice(&mut self) {
        let mut budget = DRIVER_SLICE;
        while let Some(key) = self.releasing.1.next(&self.ranges) {
            self.withdraw_within(key, ByteRange::WHOLE, Refusal::Cancelled);
            while let Some((run, _)) = { self.held(key.lock, key.from, ByteRange::WHOLE).next() } {
                if budget == 0 {
                    return self.releasing.1 = RangeWalk(Some(Bound::Included(key)));
                }
                budget -= 1;
                let release = Release { inherited_from: key.from, ..Release::new().range(run) };
                self.lower_range(key.lock, None, release, None).expect("it is held");
            }
        }
    }
}

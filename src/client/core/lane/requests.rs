//! What the host asks for: requests, claims, releases and downgrades.

use super::ledger::{Hold, HoldKey, PendingRequest};
use super::{Asker, Lane, Unconfirmed};
use crate::client::core::Ticket;
use crate::client::{Error, Release, Request};
use crate::model::limits::UNCONFIRMED_MAX;
use crate::model::{LockId, Mode, Refusal, SessionId, Time, Token};
use crate::wire::{Ask, Lowering, Ranged, ShardRequest};

impl Lane {
    /// Asks for a lock, or with `from` claims that session's hold on it.
    #[inline(always)]
    pub fn request(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        request: Request,
        now: impl FnOnce() -> Time,
    ) -> Result<(), Error> {
        let Request { ask, range, timeout, context, .. } = request;
        let key = HoldKey { lock, from };
        if !range.is_whole() || self.ranges.has(key) {
            let deadline = timeout.map_or(Time::NEVER, |timeout| now() + timeout);
            return self.request_range(lock, from, request, deadline);
        }
        self.restate_before_changing(key);
        let full = self.ledger.len() >= self.entries_max;
        let deadline = timeout.map_or(Time::NEVER, |timeout| now() + timeout);
        let sidestep = self.ledger.update(key, |entry| {
            if entry.pending.is_some() {
                return Err(Error::RequestPending(lock));
            }
            if full && entry.hold.is_none() {
                return Err(Error::Refused(Refusal::Limit));
            }
            let repeats = entry.hold.is_some_and(|it| from.is_some() || it.mode.covers(ask.mode));
            entry.pending = Some(PendingRequest { context, deadline, ask, repeats, raced: false });
            entry.stated_on = self.connection;
            Ok(entry.hold.as_mut().filter(|_| !repeats).and_then(|hold| {
                let stone = hold.stepping_stone(ask.mode)?;
                Some((hold.lower_to(stone), stone))
            }))
        })?;
        if let Some((token, stone)) = sidestep {
            self.send_lowering(key, token, Some(stone), Release::new(), None);
        }
        self.withdrawals.set_timeout(key, deadline);
        self.link.send(key.request(ask));
        Ok(())
    }

    /// Downgrades a hold to `keep`, or releases it. A `ticket` is answered when the shard confirms.
    #[inline(always)]
    pub fn lower(
        &mut self,
        lock: LockId,
        keep: Option<Mode>,
        mut how: Release,
        ticket: Option<Ticket>,
    ) -> Result<(), Error> {
        let key = HoldKey { lock, from: how.inherited_from };
        if !how.range.is_whole() || self.ranges.has(key) {
            return self.lower_range(lock, keep, how, ticket);
        }
        self.restate_before_changing(key);
        // The belief goes before the frame does, so a restatement never overstates (S4).
        let (token, settled, is_writer) = self.ledger.update(key, |entry| {
            let hold = entry.hold.as_mut().ok_or(Error::NoHold(lock))?;
            if let Some(wanted) = keep.filter(|&wanted| !hold.mode.covers(wanted)) {
                return Err(Error::NotADowngrade { held: hold.mode, wanted });
            }
            match &mut entry.pending {
                // The repeated grant would describe a hold that is gone.
                Some(pending) if pending.repeats => return Err(Error::RequestPending(lock)),
                Some(pending) => pending.raced = true,
                None => {}
            }
            let is_writer = hold.mode.is_dirty();
            hold.settled |= how.settled && is_writer;
            let lowered = (hold.lower_to(keep.unwrap_or(Mode::Null)), hold.settled, is_writer);
            if keep.is_none() {
                entry.hold = None;
            }
            Ok(lowered)
        })?;
        if !settled && !keep.is_some_and(Mode::is_dirty) {
            self.unsettled.extend(key.from);
        }
        if !is_writer {
            (how.settled, how.value) = (false, None);
        }
        self.send_lowering(key, token, keep, how, ticket);
        Ok(())
    }

    /// A release cannot be refused, and there is only one for each hold.
    pub fn check_room_to_downgrade(&self) -> Result<(), Error> {
        let has_room = self.unconfirmed.len() < UNCONFIRMED_MAX;
        if has_room { Ok(()) } else { Err(Error::Refused(Refusal::Limit)) }
    }

    /// Answers a ticket once the shard has the last release or downgrade of the hold that had
    /// this token, by saying it again.
    pub fn confirm(&mut self, lock: LockId, token: Token, keep: Option<Mode>, ticket: Ticket) {
        self.send_lowering(HoldKey { lock, from: None }, token, keep, Release::new(), Some(ticket));
    }

    #[inline(always)]
    pub(super) fn send_lowering(
        &mut self,
        key: HoldKey,
        token: Token,
        keep: Option<Mode>,
        how: Release,
        ticket: Option<Ticket>,
    ) {
        let Release { range, settled, ref value, confirm: context, .. } = how;
        let asker = ticket.map(Asker::User).or(context.map(Asker::Host));
        let confirm = asker.is_some() || settled || value.is_some();
        let lock = key.lock;
        let lowering = Lowering { lock, token, keep, settled, confirm, value: value.as_ref() };
        self.link.send(Ranged::new(range, ShardRequest::Lower(lowering)));
        if confirm {
            let value = value.map(Box::new);
            self.unconfirmed.push_back(Unconfirmed {
                key,
                range,
                token,
                keep,
                settled,
                value,
                asker,
            });
        }
    }
}

impl HoldKey {
    #[inline]
    pub(super) fn request(self, ask: Ask) -> ShardRequest<'static> {
        let Ask { mode, tell_queued, .. } = ask;
        match self.from {
            None => ShardRequest::Acquire(self.lock, ask),
            Some(from) => ShardRequest::Claim { lock: self.lock, from, mode, tell_queued },
        }
    }
}

impl Hold {
    /// Between PR and CW the way is through CR, since neither covers the other (G3).
    #[inline]
    pub fn stepping_stone(&self, wanted: Mode) -> Option<Mode> {
        (!self.mode.covers(wanted) && !wanted.covers(self.mode)).then_some(Mode::ConcurrentRead)
    }

    #[inline]
    pub(super) fn lower_to(&mut self, mode: Mode) -> Token {
        self.mode = mode;
        self.recalled = self.recalled.blocked_by(mode);
        self.awaited = self.awaited.blocked_by(mode);
        self.token
    }
}

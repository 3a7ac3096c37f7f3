//! What the host asks for: requests, claims, releases and downgrades.

use super::Machine;
use super::ledger::{Hold, HoldKey, PendingRequest};
use super::link::Unconfirmed;
use crate::client::{Error, Held, Release, Request};
use crate::model::limits::{LOCKS_PER_SESSION_MAX, UNCONFIRMED_MAX};
use crate::model::{LockId, Mode, Refusal, SessionId, Time, Token};
use crate::wire::{Ask, Lowering, ShardRequest};

impl Machine {
    /// The ordinary hold on a lock, or the one inherited from a session.
    pub fn held(&self, lock: LockId, from: Option<SessionId>) -> Option<Held> {
        self.ledger
            .get(HoldKey { lock, from })
            .hold
            .map(|Hold { mode, token, .. }| Held { mode, token })
    }

    /// Asks for a lock, or with `from` claims that session's hold on it.
    #[inline(always)]
    pub fn request(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        request: Request,
        now: impl FnOnce() -> Time,
    ) -> Result<(), Error> {
        self.check_open()?;
        let Request { ask, timeout, context } = request;
        let key = HoldKey { lock, from };
        let full = self.ledger.len() >= LOCKS_PER_SESSION_MAX;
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
            // Between PR and CW, by way of CR: neither covers the other (G3).
            let hold = entry.hold.as_mut().filter(|it| !repeats && !ask.mode.covers(it.mode));
            Ok(hold.map(|hold| hold.lower_to(Mode::ConcurrentRead)))
        })?;
        if let Some(token) = sidestep {
            self.send_lowering(key, token, Some(Mode::ConcurrentRead), Release::new());
        }
        self.withdrawals.set_timeout(key, deadline);
        if let Some(link) = self.routes.link_of(lock) {
            link.send(key.request(ask));
        }
        Ok(())
    }

    /// Downgrades a hold to `keep`, or releases it.
    #[inline(always)]
    pub fn lower(
        &mut self,
        lock: LockId,
        keep: Option<Mode>,
        mut how: Release,
    ) -> Result<(), Error> {
        self.check_open()?;
        let key = HoldKey { lock, from: how.inherited_from };
        let backlog = self.routes.link_of(lock).map_or(0, |link| link.unconfirmed.len());
        if backlog >= UNCONFIRMED_MAX && keep.is_some() {
            return Err(Error::Refused(Refusal::Limit));
        }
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
        self.send_lowering(key, token, keep, how);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send_lowering(
        &mut self,
        key: HoldKey,
        token: Token,
        keep: Option<Mode>,
        how: Release,
    ) {
        let Release { settled, ref value, confirm: report, .. } = how;
        let confirm = report.is_some() || settled || value.is_some();
        let link = self.routes.link_of(key.lock).expect("a hold came from a shard");
        let lock = key.lock;
        let lowering = Lowering { lock, token, keep, settled, confirm, value: value.as_ref() };
        link.send(ShardRequest::Lower(lowering));
        if confirm {
            let value = value.map(Box::new);
            link.unconfirmed.push_back(Unconfirmed { key, token, keep, settled, value, report });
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
    #[inline]
    fn lower_to(&mut self, mode: Mode) -> Token {
        self.mode = mode;
        self.recalled = self.recalled.blocked_by(mode);
        self.token
    }
}

//! Taking a request back, when the host cancels it or its time is up (G5).

use std::collections::{BTreeMap, BTreeSet};

use super::Lane;
use super::ledger::HoldKey;
use crate::model::limits::DRIVER_SLICE;
use crate::model::{LockId, Refusal, SessionId, Time};
use crate::wire::ShardRequest;

#[derive(Default)]
pub struct Withdrawals {
    timeouts: BTreeSet<(Time, HoldKey)>,
    /// Requests whose `Cancel` is on its way, and what their answer will be.
    sent: BTreeMap<HoldKey, Refusal>,
}

impl Withdrawals {
    pub fn deadline(&self) -> Time {
        self.timeouts.first().map_or(Time::NEVER, |&(deadline, _)| deadline)
    }

    #[inline]
    pub fn set_timeout(&mut self, key: HoldKey, deadline: Time) {
        if deadline != Time::NEVER {
            self.timeouts.insert((deadline, key));
        }
    }

    #[inline]
    pub fn clear_timeout(&mut self, key: HoldKey, deadline: Time) {
        if deadline != Time::NEVER {
            self.timeouts.remove(&(deadline, key));
        }
    }

    #[inline]
    pub fn is_under_way(&self, key: HoldKey) -> bool {
        !self.sent.is_empty() && self.sent.contains_key(&key)
    }

    /// Ends a request's withdrawal, if there is one, and gives the reason for it.
    pub fn finish(&mut self, key: HoldKey) -> Option<Refusal> {
        self.sent.remove(&key)
    }
}

impl Lane {
    /// Withdraws a request or a claim. Says whether there was one; if so it is refused.
    pub fn cancel(&mut self, lock: LockId, from: Option<SessionId>) -> bool {
        self.withdraw(HoldKey { lock, from }, Refusal::Cancelled)
    }

    pub fn is_withdrawing(&self, lock: LockId) -> bool {
        self.withdrawals.is_under_way(HoldKey { lock, from: None })
    }

    pub(super) fn withdraw_overdue(&mut self, now: Time) {
        for _ in 0..DRIVER_SLICE {
            let overdue = self.withdrawals.timeouts.first().filter(|it| it.0 <= now);
            let Some(&(deadline, key)) = overdue else { return };
            self.withdrawals.clear_timeout(key, deadline);
            self.withdraw(key, Refusal::Timeout);
        }
    }

    pub(super) fn withdraw(&mut self, key: HoldKey, reason: Refusal) -> bool {
        if self.ledger.get(key).pending.is_none() {
            return false;
        }
        if self.withdrawals.is_under_way(key) {
            return true;
        }
        if self.link.is_up() {
            self.restate_before_changing(key);
            self.link.send(ShardRequest::Cancel(key.lock, key.from));
            self.withdrawals.sent.insert(key, reason);
        } else {
            self.refuse_unheard(key, reason);
        }
        true
    }

    /// Answers the withdrawn requests here, their connection being gone.
    pub(super) fn answer_withdrawn(&mut self) {
        while let Some((&key, &reason)) = self.withdrawals.sent.first_key_value() {
            self.refuse_unheard(key, reason);
        }
    }

    /// Ends a request without the shard's word. It is not restated, so the shard drops it, and
    /// any grant that it led to.
    fn refuse_unheard(&mut self, key: HoldKey, reason: Refusal) {
        self.unsettled.extend(key.from);
        let refused = self.handle_refused(key, reason).expect("a withdrawal is of a request");
        self.events.push_back(refused);
    }
}

//! Taking a request back, when the host cancels it or its time is up (G5).

use std::collections::{BTreeMap, BTreeSet};

use super::Lane;
use super::ledger::HoldKey;
use crate::model::limits::DRIVER_SLICE;
use crate::model::{ByteRange, LockId, Refusal, SessionId, Time};
use crate::wire::ShardRequest;

/// `K` names a request.
pub struct Withdrawals<K> {
    timeouts: BTreeSet<(Time, K)>,
    /// Requests whose `Cancel` is on its way, and what their answer will be.
    sent: BTreeMap<K, Refusal>,
}

impl<K> Default for Withdrawals<K> {
    fn default() -> Self {
        Self { timeouts: BTreeSet::new(), sent: BTreeMap::new() }
    }
}

impl<K: Copy + Ord> Withdrawals<K> {
    pub fn deadline(&self) -> Time {
        self.timeouts.first().map_or(Time::NEVER, |&(deadline, _)| deadline)
    }

    #[inline]
    pub fn set_timeout(&mut self, key: K, deadline: Time) {
        if deadline != Time::NEVER {
            self.timeouts.insert((deadline, key));
        }
    }

    #[inline]
    pub fn clear_timeout(&mut self, key: K, deadline: Time) {
        if deadline != Time::NEVER {
            self.timeouts.remove(&(deadline, key));
        }
    }

    #[inline]
    pub fn is_under_way(&self, key: K) -> bool {
        !self.sent.is_empty() && self.sent.contains_key(&key)
    }

    /// Takes a timeout that has run out.
    pub fn pop_overdue(&mut self, now: Time) -> Option<K> {
        self.timeouts.first().filter(|it| it.0 <= now)?;
        self.timeouts.pop_first().map(|(_, key)| key)
    }

    pub fn start(&mut self, key: K, reason: Refusal) {
        self.sent.insert(key, reason);
    }

    pub fn any_under_way(&self) -> Option<(K, Refusal)> {
        self.sent.first_key_value().map(|(&key, &reason)| (key, reason))
    }

    /// Ends a request's withdrawal, if there is one, and gives the reason for it.
    pub fn finish(&mut self, key: K) -> Option<Refusal> {
        self.sent.remove(&key)
    }
}

impl Lane {
    /// Withdraws a request or a claim. Says whether there was one; if so it is refused.
    pub fn cancel(&mut self, lock: LockId, from: Option<SessionId>) -> bool {
        self.cancel_within(lock, from, ByteRange::WHOLE)
    }

    /// The same for each that overlaps `range`.
    pub fn cancel_within(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        range: ByteRange,
    ) -> bool {
        let key = HoldKey { lock, from };
        match self.ranges.has(key) {
            true => self.withdraw_within(key, range, Refusal::Cancelled),
            false => !range.is_empty() && self.withdraw(key, Refusal::Cancelled),
        }
    }

    pub fn is_withdrawing(&self, lock: LockId) -> bool {
        self.withdrawals.is_under_way(HoldKey { lock, from: None })
    }

    pub(super) fn withdraw_overdue(&mut self, now: Time) {
        for _ in 0..DRIVER_SLICE {
            let Some(key) = self.withdrawals.pop_overdue(now) else { return };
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
            self.withdrawals.start(key, reason);
        } else {
            self.refuse_unheard(key, reason);
        }
        true
    }

    /// Answers the withdrawn requests here, their connection being gone.
    pub(super) fn answer_withdrawn(&mut self) {
        while let Some((key, reason)) = self.withdrawals.any_under_way() {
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

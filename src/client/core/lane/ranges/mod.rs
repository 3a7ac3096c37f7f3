//! What a session holds and has asked for on the locks that it uses by ranges (X1).
//!
//! A lock moves here from the ledger with the first request or answer that names a range, and stays
//! until nothing is left of it. Requests for the whole of it are then those for all of its bytes.

mod answers;
mod requests;
mod restate;

use std::collections::BTreeMap;
use std::ops::Bound;

use super::Lane;
use super::ledger::{Entry, Hold, HoldKey, PendingRequest};
use super::withdrawals::Withdrawals;
use crate::client::Held;
use crate::client::core::Part;
use crate::model::limits::DRIVER_SLICE;
use crate::model::{ByteRange, Extent, LockId, SessionId, Time, Token};
use crate::table::RangeMap;

#[derive(Default)]
pub struct RangeEntry {
    pub holds: RangeMap<Hold>,
    pub requests: RangeMap<RangeRequest>,
    /// As [`Entry::stated_on`].
    stated_on: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub struct RangeRequest {
    pub range: ByteRange,
    desired: ByteRange,
    pub pending: PendingRequest,
    /// The highest token under which some of its bytes have been lowered since it was sent.
    lowered: Option<Token>,
}

impl RangeEntry {
    fn size(&self) -> usize {
        self.holds.runs() + self.requests.runs()
    }

    /// A release or downgrade is about to follow the requests that are under way.
    fn note_lowering(&mut self, range: ByteRange, token: Token) {
        for mut request in Vec::from_iter(self.requests.within(range).map(|(_, it)| *it)) {
            request.lowered = request.lowered.max(Some(token));
            self.requests.set(request.range, Some(request));
        }
    }
}

#[derive(Default)]
pub struct RangeLedger {
    entries: BTreeMap<HoldKey, RangeEntry>,
    /// Runs of holds, and requests.
    size: usize,
    unanswered_claims: BTreeMap<SessionId, usize>,
    withdrawals: Withdrawals<(HoldKey, ByteRange)>,
    /// Of the grant that is arriving.
    extents: Vec<Extent>,
    /// The shard is of a release without ranges.
    are_refused: bool,
}

impl RangeLedger {
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn has(&self, key: HoldKey) -> bool {
        self.size > 0 && self.entries.contains_key(&key)
    }

    /// Whether a frame that names no range may concern it.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.size + self.extents.len() > 0
    }

    pub fn has_unanswered_claims(&self, from: SessionId) -> bool {
        self.unanswered_claims.contains_key(&from)
    }

    pub fn deadline(&self) -> Time {
        self.withdrawals.deadline()
    }

    fn request(&self, key: HoldKey, range: ByteRange) -> Option<RangeRequest> {
        let (_, request) = self.entries.get(&key)?.requests.run_at(range.start)?;
        Some(*request).filter(|it| it.range == range)
    }

    /// Changes an entry, which exists while it has a hold or a request.
    #[inline]
    fn update<R>(&mut self, key: HoldKey, change: impl FnOnce(&mut RangeEntry) -> R) -> R {
        let entry = self.entries.entry(key).or_default();
        let (size, requests) = (entry.size(), entry.requests.runs());
        let result = change(entry);
        self.size = self.size + entry.size() - size;
        if let Some(from) = key.from {
            let unanswered = self.unanswered_claims.entry(from).or_default();
            *unanswered = *unanswered + entry.requests.runs() - requests;
            if *unanswered == 0 {
                self.unanswered_claims.remove(&from);
            }
        }
        if entry.size() == 0 {
            self.entries.remove(&key);
        }
        result
    }
}

/// A way through the entries, in order, that may be spread over any number of changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RangeWalk(Option<Bound<HoldKey>>);

impl RangeWalk {
    pub const ALL: Self = Self(Some(Bound::Unbounded));
    pub const OVER: Self = Self(None);

    pub fn next(&mut self, ranges: &RangeLedger) -> Option<HoldKey> {
        let next = ranges.entries.range((self.0?, Bound::Unbounded)).next().map(|(&key, _)| key);
        self.0 = next.map(Bound::Excluded);
        next
    }
}

impl Lane {
    /// None unless the lock is used by ranges, and has a hold or a request.
    #[inline]
    pub fn ranges(&self, lock: LockId, from: Option<SessionId>) -> Option<&RangeEntry> {
        self.ranges.entries.get(&HoldKey { lock, from })
    }

    /// Runs of holds, and requests, on all locks with ranges.
    pub fn range_count(&self) -> usize {
        self.ranges.size
    }

    /// The holds within `range`, wherever the lock is kept.
    pub fn holds(
        &self,
        lock: LockId,
        from: Option<SessionId>,
        range: ByteRange,
    ) -> impl Iterator<Item = (ByteRange, Hold)> {
        let runs = self.ranges(lock, from).into_iter().flat_map(move |it| it.holds.within(range));
        let whole = self.entry(lock, from).hold.map(|hold| (range, hold));
        whole.into_iter().chain(runs.map(|(run, &hold)| (run, hold)))
    }

    /// The same as a host sees them, to which their recalls make no difference.
    pub fn held(
        &self,
        lock: LockId,
        from: Option<SessionId>,
        range: ByteRange,
    ) -> impl Iterator<Item = (ByteRange, Held)> {
        let held = |(run, Hold { mode, token, .. })| (run, Held { mode, token });
        joined(self.holds(lock, from, range).map(held))
    }

    /// Has a lock kept by ranges from now on, if anything is held or asked for there.
    pub fn split(&mut self, lock: LockId, from: Option<SessionId>) {
        let (key, all) = (HoldKey { lock, from }, ByteRange::WHOLE);
        if let Entry { hold: None, pending: None, .. } = self.ledger.get(key) {
            return;
        }
        self.restate_before_changing(key);
        let Entry { hold, pending, stated_on } = self.ledger.update(key, std::mem::take);
        if let Some(PendingRequest { deadline, .. }) = pending {
            self.withdrawals.clear_timeout(key, deadline);
            self.ranges.withdrawals.set_timeout((key, all), deadline);
        }
        if let Some(reason) = self.withdrawals.finish(key) {
            self.ranges.withdrawals.start((key, all), reason);
        }
        let request = |pending: PendingRequest| {
            // A whole lock is not lowered under a request that would repeat its grant.
            let lowered = pending.raced.then_some(Token::new(0));
            RangeRequest { range: all, desired: all, pending, lowered }
        };
        self.ranges.update(key, |entry| {
            entry.holds.set(all, hold);
            entry.requests.set(all, pending.map(request));
            entry.stated_on = stated_on;
        });
    }

    /// Says whether more are left.
    pub(super) fn move_ranges<P: Part>(&mut self, successors: &mut [P]) -> bool {
        for _ in 0..DRIVER_SLICE {
            let Some(key) = { RangeWalk::ALL }.next(&self.ranges) else { return false };
            let entry = self.ranges.update(key, std::mem::take);
            let ranges = &mut successors[key.lock.shard(successors.len())].lane_mut().ranges;
            for (range, request) in entry.requests.iter() {
                ranges.withdrawals.set_timeout((key, range), request.pending.deadline);
            }
            ranges.update(key, |it| *it = RangeEntry { stated_on: 0, ..entry });
        }
        true
    }
}

/// Joins neighbours that have the same value.
pub fn joined<V: PartialEq>(
    runs: impl Iterator<Item = (ByteRange, V)>,
) -> impl Iterator<Item = (ByteRange, V)> {
    let mut runs = runs.peekable();
    std::iter::from_fn(move || {
        let (mut range, value) = runs.next()?;
        while let Some((next, _)) = runs.next_if(|it| it.0.start == range.end && it.1 == value) {
            range.end = next.end;
        }
        Some((range, value))
    })
}

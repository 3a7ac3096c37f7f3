//! What a session holds and has asked for on one shard, and its link to that shard.

mod answers;
mod ledger;
mod ranges;
mod remarks;
mod requests;
mod restate;
mod withdrawals;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Link, Part, Phase, Standing, Ticket};
use crate::client::{Event, Release};
use crate::model::limits::{DRIVER_SLICE, LOCKS_PER_SESSION_MAX};
use crate::model::{ByteRange, Epoch, LockId, Mode, Refusal, SessionId, Time, Token, Value};
use crate::wire::ShardRequest;
pub use answers::{Answer, leaves_claim_undecided};
pub use ledger::{Entry, Hold, PendingRequest};
use ledger::{HoldKey, Ledger, Walk};
pub use ranges::joined;
use ranges::{RangeLedger, RangeWalk};
use remarks::Remarks;
use withdrawals::Withdrawals;

pub struct Lane {
    pub link: Link,
    pub(super) standing: Arc<Standing>,
    /// Of the server that the link is for.
    pub(super) epoch: Epoch,
    /// The highest token read from this shard. A hold above it is one whose grant was lost.
    pub(super) seen: Token,
    /// Since when it has lacked a connection on which the shard has everything.
    pub(super) cut_off_since: Option<Time>,
    /// Counts the times that the link has come up.
    connection: u32,
    /// Pings that the shard has not answered.
    unanswered: usize,
    /// Those of them up to the last that was no mere probe. On a slow link a probe is always out.
    steps_behind: usize,

    ledger: Ledger,
    entries_max: usize,
    withdrawals: Withdrawals<HoldKey>,
    /// A lock is in this or in the ledger, never in both.
    ranges: RangeLedger,
    unconfirmed: VecDeque<Unconfirmed>,
    /// Failed sessions with a mark here that this one knows of and holds no inherited hold for.
    /// A restarted server must hear of these, or the mark would vanish unreported (R4).
    pub(super) unsettled: BTreeSet<SessionId>,
    restating: Option<(Walk, RangeWalk)>,
    /// At a close.
    releasing: (Walk, RangeWalk),
    remarks: Remarks,

    /// What has come about other than by a frame's plain meaning.
    events: VecDeque<Event>,
    /// Claims that have ended undecided, for the session to take (B4).
    pub(super) undecided: Vec<(SessionId, Refusal)>,
    /// The session is to have a turn.
    pub(super) calls: bool,
    pub woken: Vec<Waker>,
}

/// A release or downgrade that is sent again on each new connection until it is confirmed.
struct Unconfirmed {
    key: HoldKey,
    range: ByteRange,
    token: Token,
    keep: Option<Mode>,
    settled: bool,
    value: Option<Box<Value>>,
    asker: Option<Asker>,
}

/// Who is to hear of a confirmation.
pub enum Asker {
    /// By an event with this context.
    Host(u64),
    User(Ticket),
}

impl Lane {
    pub(super) fn new(standing: Arc<Standing>, lease: Duration, seed: u64) -> Self {
        Self {
            link: Link::new(lease),
            standing,
            epoch: 0,
            seen: Token::new(0),
            cut_off_since: None,
            connection: 0,
            unanswered: 0,
            steps_behind: 0,
            ledger: Ledger::new(seed),
            entries_max: LOCKS_PER_SESSION_MAX,
            withdrawals: Withdrawals::default(),
            ranges: RangeLedger::default(),
            unconfirmed: VecDeque::new(),
            unsettled: BTreeSet::new(),
            restating: None,
            releasing: (Walk::ALL, RangeWalk::ALL),
            remarks: Remarks::default(),
            events: VecDeque::new(),
            undecided: Vec::new(),
            calls: false,
            woken: Vec::new(),
        }
    }

    #[inline]
    pub fn entry(&self, lock: LockId, from: Option<SessionId>) -> Entry {
        self.ledger.get(HoldKey { lock, from })
    }

    /// The same for an ordinary hold that is being worked on.
    #[inline(always)]
    pub(super) fn look_at(&mut self, lock: LockId) -> Entry {
        self.ledger.look_at(lock).copied().unwrap_or_default()
    }

    /// Takes over a hold that an earlier process of the session had, to restate it.
    pub(super) fn resume_hold(&mut self, lock: LockId, mode: Mode, token: Token) {
        let hold = Some(Hold::granted(None, mode, token));
        self.ledger.update(HoldKey { lock, from: None }, |entry| entry.hold = hold);
    }

    pub(super) fn seed(&self) -> u64 {
        self.ledger.seed
    }

    pub(super) fn has_unanswered_claims(&self, from: SessionId) -> bool {
        self.ledger.has_unanswered_claims(from) || self.ranges.has_unanswered_claims(from)
    }

    /// Sends `Ping` or `Restated`, whose answer shows that the shard has all that came before.
    pub(super) fn ping(&mut self, ping: ShardRequest) {
        self.unanswered += usize::from(self.link.is_up());
        self.steps_behind = self.unanswered;
        self.link.send(ping);
    }

    /// It goes on while the host leaves the answers unread, since the shard listens for it (S7).
    pub(super) fn probe_if_due(&mut self, now: Time) {
        if self.link.start_probe(now, false) {
            self.unanswered += 1;
            self.link.send(ShardRequest::Ping);
        }
    }

    /// Whether the shard has all that was sent before the last [`ping`](Self::ping).
    pub(super) fn is_in_step(&self) -> bool {
        self.link.is_up() && self.restating.is_none() && self.steps_behind == 0
    }

    pub(super) fn disconnect(&mut self, now: Time) {
        self.link.bring_down(now);
        (self.unanswered, self.steps_behind, self.restating) = (0, 0, None);
        self.cut_off_since.get_or_insert(now);
        self.answer_withdrawn();
        self.disconnect_ranges();
    }

    /// Fails the tickets of a session that has halted, and at its end forgets everything.
    pub(super) fn halt(&mut self) {
        for asker in self.unconfirmed.iter_mut().filter_map(|it| it.asker.take()) {
            if let Asker::User(ticket) = asker {
                ticket.answer(Err(self.standing.error()), &mut self.woken);
            }
        }
        self.refuse_inquiries(&self.standing.error());
        if self.standing.phase() == Phase::Ended {
            let woken = std::mem::take(&mut self.woken);
            *self = Self { woken, ..self.sibling(1) };
        }
    }

    /// The part of [`Part::work`] that is the same under a cache.
    pub(super) fn keep_going(&mut self, now: Time) {
        self.withdraw_overdue(now);
        self.withdraw_overdue_ranges(now);
        self.restate_slice();
    }

    #[inline]
    pub(super) fn own_deadline(&self) -> Time {
        let is_due = self.calls || self.link.calls() || self.may_restate_more();
        if is_due { Time(0) } else { self.withdrawals.deadline().min(self.ranges.deadline()) }
    }

    fn is_releasing(&self) -> bool {
        self.standing.phase() == Phase::Draining && self.releasing != (Walk::OVER, RangeWalk::OVER)
    }

    /// Withdraws every request and releases every hold, a slice at a time (S6).
    fn release_slice(&mut self) {
        for _ in 0..DRIVER_SLICE {
            let Some(key) = self.releasing.0.next(&self.ledger) else {
                return self.release_range_slice();
            };
            self.withdraw(key, Refusal::Cancelled);
            self.ledger.update(key, |entry| entry.pending.as_mut().map(|it| it.repeats = false));
            let release = Release { inherited_from: key.from, ..Release::new() };
            // It fails only where there was a request and no hold.
            let _ = self.lower(key.lock, None, release, None);
        }
    }

    /// Whether the link has room for bulk work, which would otherwise all pile up in memory.
    pub(super) fn has_room_to_send(&self) -> bool {
        self.link.backlog() < 256 << 10
    }

    /// As [`Part::move_to`], given the way to each successor's lane.
    pub(super) fn move_among<P: Part>(&mut self, successors: &mut [P]) -> bool {
        self.disconnect(Time(0));
        let shards = successors.len();
        for _ in 0..DRIVER_SLICE {
            let Some((key, entry)) = self.ledger.pop() else { break };
            let lane = successors[key.lock.shard(shards)].lane_mut();
            lane.ledger.update(key, |it| *it = Entry { stated_on: 0, ..entry });
            entry.pending.inspect(|it| lane.withdrawals.set_timeout(key, it.deadline));
        }
        if self.ledger.len() > 0 || self.move_ranges(successors) {
            return true;
        }
        self.move_remarks(successors);
        for lowering in self.unconfirmed.drain(..) {
            successors[lowering.key.lock.shard(shards)].lane_mut().unconfirmed.push_back(lowering);
        }
        for lane in successors.iter_mut().map(P::lane_mut) {
            (lane.seen, lane.calls) = (lane.seen.max(self.seen), true);
            lane.unsettled.extend(&self.unsettled);
            lane.events.append(&mut self.events);
            lane.undecided.append(&mut self.undecided);
            lane.woken.append(&mut self.woken);
        }
        false
    }
}

impl Part for Lane {
    #[inline]
    fn lane(&self) -> &Lane {
        self
    }

    #[inline]
    fn lane_mut(&mut self) -> &mut Lane {
        self
    }

    fn work(&mut self, now: Time, events: &mut VecDeque<Event>) {
        self.keep_going(now);
        if self.is_releasing() && self.has_room_to_send() {
            self.release_slice();
        }
        events.append(&mut self.events);
    }

    fn deadline(&self) -> Time {
        if self.is_releasing() && self.has_room_to_send() { Time(0) } else { self.own_deadline() }
    }

    fn is_drained(&self) -> bool {
        self.ledger.len() + self.ranges.size() == 0
    }

    fn sibling(&self, shards: usize) -> Self {
        let fresh = Self::new(self.standing.clone(), self.link.lease(), self.ledger.seed);
        Self { entries_max: LOCKS_PER_SESSION_MAX / shards, ..fresh }
    }

    fn move_to(&mut self, successors: &mut [Self]) -> bool {
        self.move_among(successors)
    }
}

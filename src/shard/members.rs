//! The sessions that a shard knows, living and failed, and how much each has in the table.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::blocks::{Block, Blocks};
use super::contact::Contact;
use super::debts::{Debt, Debts};
use super::lock::{FailedHold, Hold, Lock, Pools};
use super::sweep::Pass;
use crate::model::{ByteRange, ModeSet, NodeId, SessionId, Token};
use crate::record::MarkKind;
use crate::roster::mail::{Joined, MarkSummary};
use crate::transport::PeerId;
use crate::wire::Features;

/// A member's place. It is reused only when nothing in the table refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(NonZeroU16);

impl Slot {
    #[inline]
    pub fn numbered(number: u16) -> Option<Self> {
        NonZeroU16::new(number).map(Self)
    }

    #[inline]
    pub fn number(self) -> u16 {
        self.0.get()
    }

    fn at(index: usize) -> Self {
        u16::try_from(index + 1).ok().and_then(Self::numbered).expect("the record is bounded")
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0.get()) - 1
    }
}

impl From<Slot> for NonZeroU16 {
    #[inline]
    fn from(slot: Slot) -> Self {
        slot.0
    }
}

/// Whose a hold, request or claim is, and on which of their connections it was last stated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub slot: Slot,
    pub connection: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// Ending. Its holds stand until the end is durable.
    Frozen,
    /// Ended, leaving no orphan.
    Gone,
    /// Ended, and its holds in dirty modes are orphans.
    Failed,
}

/// A failed member's recovery.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recovery {
    pub open: bool,
    pub reprieve: bool,
    pub done: bool,
    pub lost: bool,
    pub forgotten: bool,
    /// It came from the record with all of its marks.
    pub was_complete: bool,
    /// Its provisional marks go into the record too.
    pub lingers: bool,
    /// Whether its marks that were in doubt stand, once that is known.
    pub doubted_stand: Option<bool>,
    /// The failed member to which its marks are to pass.
    pub merging_into: Option<Slot>,
    pub reported: Option<MarkSummary>,
}

/// A member's part of the table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Holds, requests and claims. A hold on a lock with ranges counts once for each piece.
    pub entries: usize,
    /// Those of them that date from an earlier connection.
    pub stale: usize,
    pub waiting: usize,
    /// Ordinary holds in a dirty mode.
    pub dirty: usize,
    /// Inherited holds that stand for a mark, by the failed member.
    pub inherited: BTreeMap<Slot, usize>,

    // What its own failure has left; `MarkSummary` explains the kinds of marks.
    pub failed_holds: usize,
    pub marks: usize,
    pub unclaimed: usize,
    pub under_heirs: usize,
    pub recorded: usize,
}

#[derive(Debug)]
pub struct Member {
    pub session: SessionId,
    pub node: NodeId,
    pub key: u64,
    pub backup: Option<NodeId>,
    pub standing: Standing,
    /// The table has all of its holds: it joined in this epoch or has restated in it. A member
    /// that fails without this has a blind recovery (R3).
    pub known: bool,

    pub peer: Option<PeerId>,
    /// Those of its latest connection.
    pub features: Features,
    /// How often it has cut a piece of a lock while the shard was far beyond its limits.
    pub excess_cuts: u16,
    /// Counts its connections, wrapping.
    pub connection: u16,
    /// No entry is from a connection before this one.
    pub oldest_connection: u16,
    /// It has finished restating on the current connection, so stale entries are void (S4).
    pub restated: bool,
    /// The highest token that it had read when the current connection began.
    pub seen: Token,

    pub counts: Counts,
    /// Every block in which it has had an entry or a failed hold, or a claim has named it.
    pub blocks: Blocks,
    pub debts: Debts,
    pub contact: Contact,
    pub restated_most: usize,
    /// Once frozen, the failed members whose marks go unreported until its end.
    pub inherited_from: Vec<Slot>,
    pub has_frozen_heir: bool,
    pub recovery: Recovery,
    /// Its counts are exact once this pass of the sweep is over.
    pub exact_after: Pass,
}

impl Member {
    pub fn new(session: SessionId, node: NodeId, standing: Standing) -> Self {
        Self {
            session,
            node,
            key: 0,
            backup: None,
            standing,
            known: false,
            peer: None,
            features: Features::empty(),
            excess_cuts: 0,
            connection: 0,
            oldest_connection: 0,
            restated: false,
            seen: Token::new(0),
            counts: Counts::default(),
            blocks: Blocks::default(),
            debts: Debts::default(),
            contact: Contact::default(),
            restated_most: 0,
            inherited_from: Vec::new(),
            has_frozen_heir: false,
            recovery: Recovery::default(),
            exact_after: Pass::default(),
        }
    }

    pub fn live(Joined { session, node, key, backup, lease, has_recall_timeout }: Joined) -> Self {
        let (debts, contact) = (Debts::new(has_recall_timeout), Contact::new(lease));
        Self {
            key,
            backup: backup.node(),
            debts,
            contact,
            ..Self::new(session, node, Standing::Live)
        }
    }

    /// A failure that the record has forgotten, and whose heir still holds a lock.
    pub fn forgotten(session: SessionId) -> Self {
        let recovery = Recovery { forgotten: true, ..Recovery::default() };
        Self { recovery, ..Self::new(session, 0, Standing::Failed) }
    }

    /// Whether each of its holds can be recalled on its present connection.
    #[inline]
    pub fn is_through(&self) -> bool {
        self.restated || self.known && self.counts.stale == 0
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.standing, Standing::Gone | Standing::Failed)
    }

    #[inline(always)]
    fn counts_for(&mut self, change: Change) -> &mut Counts {
        if let Change::Add(block) = change {
            self.blocks.insert(block);
        }
        &mut self.counts
    }

    /// Whether it has entries that news has made void, or that may no longer wait.
    fn is_outdated(&self) -> bool {
        self.has_ended() && self.counts.entries > 0
            || self.standing == Standing::Frozen && self.counts.waiting > 0
            || self.restated && self.counts.stale > 0
    }
}

/// Whether entries are being counted in or out.
#[derive(Clone, Copy)]
pub enum Change {
    Add(Block),
    Remove,
}

impl Change {
    #[inline]
    pub fn apply(self, count: &mut usize, condition: bool) {
        self.apply_many(count, condition.into());
    }

    #[inline]
    pub fn apply_many(self, count: &mut usize, amount: usize) {
        match self {
            Self::Add(_) => *count += amount,
            Self::Remove => *count = count.checked_sub(amount).expect("it was counted in"),
        }
    }
}

#[derive(Default)]
pub struct Members {
    slots: Slab<Member>,
    by_session: BTreeMap<SessionId, Slot>,
    /// Ended members that may have a summary to report or a slot to give up.
    pub changed: BTreeSet<Slot>,
    /// Those that have entries for the sweep to remove.
    outdated: Vec<Slot>,
    /// Those that have yet to show that their connections work (S7).
    pub on_trial: Vec<Slot>,
    /// Waiting requests and claims of all members.
    pub waiting: usize,
    /// The claims among those.
    pub claiming: usize,
    /// Holds beyond the first of each lock.
    pub sharing: usize,
    /// Marked locks.
    pub marked: usize,
    /// Marks that are in doubt.
    pub in_doubt: usize,
}

impl Members {
    /// Whether a client may make the shard remember one more session. The other half of the
    /// slots is for the roster, whose record is smaller than that.
    pub fn has_room(&self) -> bool {
        self.slots.len() < usize::from(u16::MAX / 2)
    }

    pub fn insert(&mut self, member: Member) -> Slot {
        let session = member.session;
        let slot = Slot::at(self.slots.insert(member));
        self.by_session.insert(session, slot);
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        let session = self.slots.remove(slot.index()).session;
        self.outdated.retain(|&outdated| outdated != slot);
        self.on_trial.retain(|&on_trial| on_trial != slot);
        // A client may have restated an inheritance from an id that a real session has got since.
        if self.find(session) == Some(slot) {
            self.by_session.remove(&session);
        }
    }

    /// Has an ended member looked at again once this pass is over.
    pub fn recount(&mut self, slot: Slot, exact_after: Pass) {
        self[slot].exact_after = exact_after;
        self.changed.insert(slot);
    }

    pub fn find(&self, session: SessionId) -> Option<Slot> {
        self.by_session.get(&session).copied()
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Member)> {
        self.slots.iter().map(|(index, member)| (Slot::at(index), member))
    }

    /// Whether an entry has not been restated on its member's current connection.
    #[inline]
    pub fn is_stale(&self, owner: Owner) -> bool {
        self[owner.slot].connection != owner.connection
    }

    /// Where to send a reply about an entry, unless its owner has yet to restate it.
    #[inline]
    pub fn peer_of(&self, owner: Owner) -> Option<PeerId> {
        self[owner.slot].peer.filter(|_| !self.is_stale(owner))
    }

    /// Whether an entry's member has ended, or has reconnected without it.
    #[inline]
    pub fn is_void(&self, owner: Owner) -> bool {
        let member = &self[owner.slot];
        member.has_ended() || member.restated && member.connection != owner.connection
    }

    /// Whether a request or claim may go on waiting.
    pub fn may_wait(&self, owner: Owner) -> bool {
        self[owner.slot].standing == Standing::Live && !self.is_void(owner)
    }

    /// Whether ordinary requests must queue on account of this failed hold (B2, B7).
    pub fn protects(&self, failed: &FailedHold) -> bool {
        let recovery = &self[failed.from].recovery;
        recovery.open || recovery.reprieve && failed.reprieved
    }

    /// Says whether the latest news of a member has left entries for the sweep to remove.
    pub fn note_news(&mut self, slot: Slot) -> bool {
        let is_outdated = self[slot].is_outdated();
        if is_outdated && !self.outdated.contains(&slot) {
            self.outdated.push(slot);
        }
        is_outdated
    }

    /// Ends the trials that are over, and says whether any has outlasted two reviews.
    pub fn review_trials(&mut self) -> bool {
        let mut any_lasts = false;
        self.on_trial.retain(|slot| {
            let Member { contact, debts, standing, .. } = &mut self.slots[slot.index()];
            any_lasts |= contact.review(!debts.is_empty());
            contact.is_on_trial() && *standing == Standing::Live
        });
        any_lasts
    }

    pub fn prune_outdated(&mut self) {
        self.outdated.retain(|slot| self.slots[slot.index()].is_outdated());
    }

    /// The members whose ordinary hold or request on a lock may have to go, and how many it took
    /// to look at. It goes through the outdated members or the lock's, whichever are fewer.
    pub fn outdated_on(&self, lock: &Lock, pools: &Pools) -> (Vec<Slot>, usize) {
        let entries = lock.holds.len() + lock.waiters.len();
        if entries <= self.outdated.len() {
            let outdated = lock.owners(pools).filter(|&owner| !self.may_wait(owner));
            return (outdated.map(|owner| owner.slot).collect(), entries);
        }
        let is_here = |&slot: &Slot| {
            lock.holds.get(&pools.holds, slot).is_some()
                || lock.waiters.get(&pools.waiters, slot).is_some()
        };
        (self.outdated.iter().copied().filter(is_here).collect(), self.outdated.len())
    }

    /// A claim in this block waits for news of `from`.
    pub fn note_named(&mut self, from: SessionId, block: Block) {
        if let Some(slot) = self.find(from) {
            self[slot].blocks.insert(block);
        }
    }

    #[inline]
    pub fn count_waiting(&mut self, owner: Owner, change: Change) {
        change.apply(&mut self.count_entry(owner, change).waiting, true);
        change.apply(&mut self.waiting, true);
    }

    #[inline(always)]
    pub fn count_hold(&mut self, hold: &Hold, change: Change) {
        let counts = self.count_entry(hold.owner, change);
        change.apply(&mut counts.dirty, hold.mode.is_dirty());
    }

    /// A hold has come, gone or changed. A lock on the plain path has no debts.
    #[inline]
    pub fn count_debt(&mut self, debt: Debt, old: Option<Hold>, new: Option<Hold>) {
        self.count_debt_on(debt, None, old, new);
    }

    /// The same, for some bytes if the lock has ranges.
    #[inline]
    pub fn count_debt_on(
        &mut self,
        debt: Debt,
        range: Option<ByteRange>,
        old: Option<Hold>,
        new: Option<Hold>,
    ) {
        let awaited = |hold: Option<Hold>| hold.map_or(ModeSet::EMPTY, |it| it.recalls.awaited());
        let (before, after) = (awaited(old), awaited(new));
        if let Some(old) = old.filter(|_| !before.is_empty()) {
            let member = &mut self[old.owner.slot];
            if new.is_none_or(|new| before.blocked_by(new.mode) != before) {
                member.debts.note_answer();
                member.contact.note_proof();
            }
            if after.is_empty() {
                member.debts.remove(debt, range);
            }
        } else if let Some(new) = new.filter(|_| !after.is_empty()) {
            let member = &mut self[new.owner.slot];
            member.debts.insert(debt, range);
            if member.contact.start_trial() {
                self.on_trial.push(new.owner.slot);
            }
        }
    }

    pub fn count_failed_hold(&mut self, failed: &FailedHold, change: Change) {
        let FailedHold { from, marked, orphan, heir, recorded, in_doubt, .. } = *failed;
        if let Some(heir) = heir {
            let counts = self.count_entry(heir.owner, change);
            change.apply(counts.inherited.entry(from).or_default(), marked);
        }
        let unclaimed = in_doubt || orphan.is_some_and(|orphan| !orphan.claimed);
        let counts = self[from].counts_for(change);
        change.apply(&mut counts.failed_holds, true);
        change.apply(&mut counts.marks, marked);
        change
            .apply(&mut counts.unclaimed, marked && unclaimed && recorded != Some(MarkKind::Firm));
        change.apply(&mut counts.under_heirs, marked && heir.is_some());
        change.apply(&mut counts.recorded, recorded.is_some());
        change.apply(&mut self.in_doubt, in_doubt);
        self.changed.insert(from);
    }

    #[inline(always)]
    fn count_entry(&mut self, owner: Owner, change: Change) -> &mut Counts {
        let member = &mut self[owner.slot];
        let is_stale = member.connection != owner.connection;
        let counts = member.counts_for(change);
        change.apply(&mut counts.entries, true);
        change.apply(&mut counts.stale, is_stale);
        counts
    }
}

impl Counts {
    /// The failed members whose marks this one's inherited holds stand for.
    pub fn inherited_from(&self) -> Vec<Slot> {
        self.inherited.iter().filter(|&(_, &holds)| holds > 0).map(|(&from, _)| from).collect()
    }
}

impl Index<Slot> for Members {
    type Output = Member;

    #[inline]
    fn index(&self, slot: Slot) -> &Member {
        &self.slots[slot.index()]
    }
}

impl IndexMut<Slot> for Members {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Member {
        &mut self.slots[slot.index()]
    }
}

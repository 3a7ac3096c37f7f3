//! Tells holders which of their bytes are wanted, and when they no longer are (G4, G5, X5).

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::piece::FullPiece;
use super::{Piece, RangeVisit};
use crate::model::{ByteRange, Mode, ModeSet, SessionId};
use crate::shard::lock::{Hold, Recalls, Waiter};
use crate::shard::members::{Members, Owner, Slot};
use crate::table::RangeMap;
use crate::wire::{Features, Ranged, ShardReply};

/// The requests for some bytes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Demand {
    wanted: ModeSet,
    /// By mode: who waits for it, if that is only one session.
    sole_askers: [Option<Slot>; Mode::ALL.len()],
}

impl Demand {
    fn with(mut self, Waiter { owner, mode, .. }: Waiter) -> Self {
        let sole = &mut self.sole_askers[mode as usize];
        *sole = Some(owner.slot).filter(|&it| !self.wanted.contains(mode) || *sole == Some(it));
        self.wanted.insert(mode);
        self
    }

    /// Nobody waits for their own ordinary hold.
    fn of_others(self, holder: Slot, from: Option<Slot>) -> ModeSet {
        let is_own = |mode| from.is_none() && self.sole_askers[mode as usize] == Some(holder);
        self.wanted.iter().filter(|&mode| !is_own(mode)).collect()
    }
}

/// A holder, and the failed member if the hold is inherited.
type Holder = (Slot, Option<Slot>);

/// A change of recalls that is the same on all that one holder has in `range`.
struct Notice {
    range: ByteRange,
    owner: Owner,
    old: Recalls,
    new: Recalls,
}

/// Gathers changes from the lowest byte up, so that a holder of many ranges gets few frames.
#[derive(Default)]
struct Notices {
    growing: BTreeMap<Holder, Notice>,
    finished: Vec<(Holder, Notice)>,
}

impl Notices {
    fn push(
        &mut self,
        range: ByteRange,
        hold: Hold,
        from: Option<Slot>,
        old: Recalls,
        new: Recalls,
    ) {
        let (owner, holder) = (hold.owner, (hold.owner.slot, from));
        if let Entry::Occupied(mut last) = self.growing.entry(holder) {
            let notice = last.get_mut();
            if (notice.owner, notice.old, notice.new) == (owner, old, new) {
                return notice.range.end = range.end;
            }
            self.finished.push((holder, last.remove()));
        }
        if old != new {
            self.growing.insert(holder, Notice { range, owner, old, new });
        }
    }

    fn finish(self) -> impl Iterator<Item = (Holder, Notice)> {
        self.finished.into_iter().chain(self.growing)
    }
}

impl RangeVisit<'_> {
    /// Brings the recalls on the bytes that have been touched into line with the whole queue.
    pub(super) fn recall_blockers(&mut self) {
        for window in Vec::from_iter(self.touched.iter().map(|(range, _)| range)) {
            let mut demands = RangeMap::<Demand>::default();
            for it in self.lock.waiters.iter().filter(|it| it.range.overlaps(window)) {
                let add = |_, old: Option<&Demand>| {
                    Some(old.copied().unwrap_or_default().with(it.waiter))
                };
                demands.update(it.range.intersection(window), add);
            }
            self.steps += self.lock.waiters.len();
            for (range, demand) in demands.stretches(window) {
                let demand = demand.copied().unwrap_or_default();
                self.revise(range, |hold, from, is_held_back| {
                    // Where it is held back, requests wait for the recovery and not for the holders.
                    let wanted = demand.of_others(hold.owner.slot, from).blocked_by(hold.mode);
                    let awaited = if is_held_back { ModeSet::EMPTY } else { wanted };
                    Recalls::new(hold.recalls.recalled(), awaited)
                });
            }
        }
    }

    /// Recalls for a request that does not stay to wait.
    pub(super) fn hint(&mut self, range: ByteRange, wanted: Mode, asker: Slot) {
        self.revise(range, |hold, from, is_held_back| {
            let mut recalled = hold.recalls.recalled();
            if !is_held_back && !hold.mode.fits(wanted) && (hold.owner.slot, from) != (asker, None)
            {
                recalled.insert(wanted);
            }
            Recalls::new(recalled, hold.recalls.awaited())
        });
    }

    /// Gives each hold in `range` the recalls that are `due`, and tells the holders.
    fn revise(&mut self, range: ByteRange, due: impl Fn(Hold, Option<Slot>, bool) -> Recalls) {
        let is_barred = self.shard.barriers.hold_back_all();
        let changes = |members: &Members, piece: &Piece| {
            let is_held_back = is_barred || piece.is_held_back(members);
            piece.all_holds().any(|(hold, from)| due(hold, from, is_held_back) != hold.recalls)
        };
        let mut notices = Notices::default();
        for (range, piece) in self.lock.pieces.within(range) {
            let is_held_back = is_barred || piece.is_held_back(&self.shard.members);
            for (hold, from) in piece.all_holds() {
                notices.push(range, hold, from, hold.recalls, due(hold, from, is_held_back));
            }
        }
        if notices.growing.is_empty() && notices.finished.is_empty() {
            return;
        }
        let apply = |this: &mut Self, _, piece: &mut FullPiece| {
            let protects = |failed| this.shard.members.protects(failed);
            let is_held_back = is_barred || piece.failed_holds.iter().any(protects);
            let ordinary = piece.holds.iter_mut().map(|hold| (hold, None));
            let failed = piece.failed_holds.iter_mut();
            let heirs = failed.filter_map(|it| Some((it.heir.as_mut()?, Some(it.from))));
            ordinary.chain(heirs).for_each(|(it, from)| it.recalls = due(*it, from, is_held_back));
        };
        self.edit_as_is(range, |members, it| it.is_some_and(|it| changes(members, it)), apply);
        self.shard.activity.recalls += self.send_notices(notices);
    }

    pub(super) fn repeat_recalls(
        &mut self,
        range: ByteRange,
        owner: Owner,
        from: Option<SessionId>,
    ) {
        let (from, mut notices) = (self.slot_of(from), Notices::default());
        for (range, piece) in self.lock.pieces.within(range) {
            for (hold, _) in piece.all_holds().filter(|it| (it.0.owner, it.1) == (owner, from)) {
                notices.push(range, hold, from, Recalls::NONE, hold.recalls);
            }
        }
        self.send_notices(notices);
    }

    /// Returns how many recalls that is.
    fn send_notices(&mut self, notices: Notices) -> u64 {
        let (mut recalls, mut replies, mut demand) = (0, Vec::new(), None);
        for ((_, from), Notice { range, owner, old, new }) in notices.finish() {
            let members = &self.shard.members;
            let hold = (self.lock.id, from.map(|from| members[from].session));
            recalls += members[owner.slot].tell_recalls(hold, old, new, |it| replies.push(it));
            replies.drain(..).for_each(|reply| self.send(owner, Ranged::new(range, reply)));
            let dropped = old.awaited() - new.awaited();
            if !dropped.is_empty() && !range.is_whole() && self.may_hold_all(owner, from) {
                let all = || self.lock.waiters.iter().map(|it| it.waiter);
                let demand =
                    *demand.get_or_insert_with(|| all().fold(Demand::default(), Demand::with));
                let owes = self.shard.members[owner.slot].debts.has_ranges((self.lock.id, from));
                let left = if owes { demand.of_others(owner.slot, from) } else { ModeSet::EMPTY };
                if !(dropped - left).is_empty() {
                    let reply = ShardReply::Awaited(hold.0, hold.1, left);
                    self.send(owner, Ranged::new(ByteRange::WHOLE, reply));
                }
            }
        }
        recalls
    }

    /// Such a holder may not keep track of bytes, and so is also told what is awaited on none.
    fn may_hold_all(&self, owner: Owner, from: Option<Slot>) -> bool {
        let has = |piece: &Piece| piece.all_holds().any(|it| (it.0.owner, it.1) == (owner, from));
        self.shard.members[owner.slot].features.contains(Features::AWAITED)
            && self.lock.pieces.run_at(0).is_some_and(|(_, piece)| has(piece))
    }
}

//! What there is on some bytes that are all alike.

use crate::model::Mode;
use crate::shard::lock::{FailedHold, Hold};
use crate::shard::members::{Change, Members, Slot};

/// What the allocator takes beyond each block's size, roughly.
const BLOCK_OVERHEAD: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Sole(Hold),
    Full(Box<FullPiece>),
}

const _: () = assert!(size_of::<Piece>() == 24);

/// The form in which a piece is changed. An empty one stands for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FullPiece {
    /// In order of their slots.
    pub holds: Vec<Hold>,
    pub failed_holds: Vec<FailedHold>,
}

impl Piece {
    pub fn pack(mut full: FullPiece) -> Option<Self> {
        match (&full.holds[..], &full.failed_holds[..]) {
            ([], []) => None,
            (&[hold], []) => Some(Self::Sole(hold)),
            _ => {
                full.holds.shrink_to_fit();
                Some(Self::Full(Box::new(full)))
            }
        }
    }

    pub fn unpack(&self) -> FullPiece {
        FullPiece { holds: self.holds().into(), failed_holds: self.failed_holds().into() }
    }

    /// The ordinary ones.
    #[inline]
    pub fn holds(&self) -> &[Hold] {
        match self {
            Self::Sole(hold) => std::slice::from_ref(hold),
            Self::Full(full) => &full.holds,
        }
    }

    #[inline]
    pub fn failed_holds(&self) -> &[FailedHold] {
        match self {
            Self::Sole(_) => &[],
            Self::Full(full) => &full.failed_holds,
        }
    }

    /// Inherited ones too, each with the member that it came from.
    #[inline]
    pub fn all_holds(&self) -> impl Iterator<Item = (Hold, Option<Slot>)> {
        let heirs = self.failed_holds().iter().filter_map(|it| Some((it.heir?, Some(it.from))));
        heirs.chain(self.holds().iter().map(|&hold| (hold, None)))
    }

    #[inline]
    pub fn hold_of(&self, slot: Slot) -> Option<Hold> {
        hold_among(self.holds(), slot)
    }

    /// The holds beside which `mode` does not fit, other than the ordinary one of `asker`.
    pub fn blockers(&self, mode: Mode, asker: Slot) -> impl Iterator<Item = Hold> {
        let is_own =
            move |hold: Hold, from: Option<Slot>| from.is_none() && hold.owner.slot == asker;
        let others = self.all_holds().filter(move |&(hold, from)| !is_own(hold, from));
        others.map(|(hold, _)| hold).filter(move |hold| !hold.mode.fits(mode))
    }

    pub fn is_marked(&self) -> bool {
        self.failed_holds().iter().any(|failed| failed.marked)
    }

    /// Whether a recovery keeps ordinary requests off it (B2).
    pub fn is_held_back(&self, members: &Members) -> bool {
        self.failed_holds().iter().any(|failed| members.protects(failed))
    }

    /// Counts it in or out, for its members and for its lock.
    #[inline(always)]
    pub fn count(&self, change: Change, members: &mut Members, tally: &mut Tally) {
        match self {
            Self::Sole(hold) => {
                members.count_hold(hold, change);
                change.apply(&mut tally.holds, true);
            }
            Self::Full(full) => self.count_full(full, change, members, tally),
        }
    }

    fn count_full(
        &self,
        full: &FullPiece,
        change: Change,
        members: &mut Members,
        tally: &mut Tally,
    ) {
        full.holds.iter().for_each(|hold| members.count_hold(hold, change));
        full.failed_holds.iter().for_each(|failed| members.count_failed_hold(failed, change));
        let lists = size_of_val(&full.holds[..]) + size_of_val(&full.failed_holds[..]);
        change.apply_many(&mut tally.bytes, size_of::<FullPiece>() + lists + 2 * BLOCK_OVERHEAD);
        change.apply_many(&mut tally.holds, self.all_holds().count());
        change.apply_many(&mut tally.failed_holds, full.failed_holds.len());
        members.marked -= usize::from(tally.marked > 0);
        change.apply(&mut tally.marked, self.is_marked());
        members.marked += usize::from(tally.marked > 0);
    }
}

impl FullPiece {
    pub fn hold_of(&self, slot: Slot) -> Option<Hold> {
        hold_among(&self.holds, slot)
    }

    pub fn set_hold(&mut self, slot: Slot, hold: Option<Hold>) {
        match (self.holds.binary_search_by_key(&slot, |it| it.owner.slot), hold) {
            (Ok(index), Some(hold)) => self.holds[index] = hold,
            (Ok(index), None) => _ = self.holds.remove(index),
            (Err(index), Some(hold)) => self.holds.insert(index, hold),
            (Err(_), None) => {}
        }
    }

    pub fn failed_hold_of(&self, from: Slot) -> Option<FailedHold> {
        self.failed_holds.iter().copied().find(|failed| failed.from == from)
    }
}

#[inline]
fn hold_among(holds: &[Hold], slot: Slot) -> Option<Hold> {
    holds.binary_search_by_key(&slot, |it| it.owner.slot).ok().map(|index| holds[index])
}

/// Sums over a lock's pieces.
#[derive(Debug, Default)]
pub struct Tally {
    /// Inherited ones too.
    pub holds: usize,
    pub failed_holds: usize,
    pub marked: usize,
    /// Beside the map.
    pub bytes: usize,
}

//! A lock's ordinary holds, kept by mode, so that no question about them takes a search.

use super::Hold;
use super::pool::{Moved, Pool};
use super::slot_map::{Keyed, SlotMap};
use crate::model::{Mode, ModeSet};
use crate::shard::members::Slot;
use crate::table::Hash;

impl Keyed for Hold {
    #[inline]
    fn slot(&self) -> Slot {
        self.owner.slot
    }
}

/// Two or more holds in one mode.
#[derive(Clone, Copy, Debug)]
pub struct Sharers {
    map: SlotMap,
    pub mode: Mode,
    /// What all of them but `spared` have been recalled for, so that they are gone through once.
    recalled: ModeSet,
    /// One that asked for the mode itself.
    spared: Option<Slot>,
}

impl Sharers {
    /// The second must follow.
    pub fn starting_with(first: Hold, pool: &mut Pool<Hold>, lock: Hash) -> Self {
        let map = SlotMap::new(pool, lock);
        let recalled = first.recalls.recalled();
        let mut sharers = Self { map, mode: first.mode, recalled, spared: None };
        assert!(sharers.insert(pool, first));
        sharers
    }

    /// Adds a hold, unless its member has one here, and says whether it did.
    #[inline(always)]
    #[must_use]
    pub fn insert(&mut self, pool: &mut Pool<Hold>, hold: Hold) -> bool {
        assert!(hold.mode == self.mode && hold.mode.fits(hold.mode), "not so: holds fit (G1)");
        let is_new = self.map.insert(pool, hold);
        if !self.recalled.is_empty() && is_new {
            self.recalled = self.recalled & hold.recalls.recalled();
        }
        is_new
    }

    #[inline]
    pub fn remove_if(
        &mut self,
        pool: &mut Pool<Hold>,
        slot: Slot,
        is_meant: impl FnOnce(&Hold) -> bool,
    ) -> Option<Hold> {
        self.map.remove_if(pool, slot, is_meant)
    }

    /// If only one is left, hands it over and ends.
    #[inline]
    pub fn dissolve(self, pool: &mut Pool<Hold>) -> Option<Hold> {
        if self.map.len() > 1 {
            return None;
        }
        self.map.free(pool);
        self.map.iter(pool).next().copied()
    }

    #[inline]
    pub fn prefetch(self, pool: &Pool<Hold>, slot: Slot) {
        self.map.prefetch(pool, slot);
    }

    pub fn follow(&mut self, moved: &Moved) -> bool {
        self.map.follow(moved)
    }

    fn offer_recall(
        &mut self,
        pool: &mut Pool<Hold>,
        wanted: Mode,
        asker: Option<Slot>,
        recall: impl FnMut(&mut Hold),
    ) {
        if self.recalled.contains(wanted) {
            let spared = self.spared.filter(|&spared| Some(spared) != asker);
            spared.and_then(|slot| self.map.get_mut(pool, slot)).into_iter().for_each(recall);
        } else {
            self.map.iter_mut(pool).filter(|hold| Some(hold.slot()) != asker).for_each(recall);
            if let Some(asker) = asker.filter(|&asker| self.map.get(pool, asker).is_some())
                && self.spared.replace(asker).is_some_and(|spared| spared != asker)
            {
                self.recalled = ModeSet::EMPTY;
            }
        }
        self.recalled.insert(wanted);
    }
}

/// The holds in one mode.
#[derive(Clone, Copy, Debug, Default)]
pub enum Holders {
    #[default]
    Nobody,
    One(Hold),
    Many(Sharers),
}

impl Holders {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Nobody => 0,
            Self::One(_) => 1,
            Self::Many(sharers) => sharers.map.len(),
        }
    }

    #[inline]
    pub fn get(&self, pool: &Pool<Hold>, slot: Slot) -> Option<Hold> {
        match *self {
            Self::Nobody => None,
            Self::One(hold) => (hold.slot() == slot).then_some(hold),
            Self::Many(sharers) => sharers.map.get(pool, slot).copied(),
        }
    }

    #[inline]
    fn block(&self, modes: ModeSet) -> bool {
        match self {
            Self::Nobody => false,
            Self::One(Hold { mode, .. }) | Self::Many(Sharers { mode, .. }) => !modes.fits(*mode),
        }
    }

    pub fn iter(self, pool: &Pool<Hold>) -> impl Iterator<Item = Hold> {
        let (one, many) = match self {
            Self::Nobody => (None, None),
            Self::One(hold) => (Some(hold), None),
            Self::Many(sharers) => (None, Some(sharers.map.iter(pool))),
        };
        one.into_iter().chain(many.into_iter().flatten().copied())
    }
}

/// Those in NL, those in CR, and the rest, who can only be in one mode (G1).
#[derive(Debug, Default)]
pub struct Holds([Holders; 3]);

impl Holds {
    /// Holds that are all in `mode`.
    #[inline]
    pub fn of(mode: Mode, holders: Holders) -> Self {
        let mut holds = Self::default();
        *holds.place_of(mode) = holders;
        holds
    }

    /// One of these in each mode, which is all that a question about modes needs.
    pub fn standing_for(all: &[Hold]) -> Self {
        let mut holds = Self::default();
        all.iter().for_each(|&hold| *holds.place_of(hold.mode) = Holders::One(hold));
        holds
    }

    /// All of them, if they are in one mode.
    #[inline]
    pub fn in_one_mode(&self) -> Option<Holders> {
        match self.0 {
            [Holders::Nobody, Holders::Nobody, only]
            | [Holders::Nobody, only, Holders::Nobody]
            | [only, Holders::Nobody, Holders::Nobody] => Some(only),
            _ => None,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.iter().map(Holders::len).sum()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self.0, [Holders::Nobody, Holders::Nobody, Holders::Nobody])
    }

    /// The modes of all but the hold of `except`.
    #[inline]
    pub fn modes(&self, except: Option<Slot>) -> ModeSet {
        let mode = |holders: &Holders| match holders {
            Holders::One(hold) if Some(hold.slot()) != except => Some(hold.mode),
            Holders::Many(sharers) => Some(sharers.mode),
            _ => None,
        };
        self.0.iter().filter_map(mode).collect()
    }

    #[inline]
    pub fn get(&self, pool: &Pool<Hold>, slot: Slot) -> Option<Hold> {
        self.0.iter().find_map(|holders| holders.get(pool, slot))
    }

    /// Strongest first.
    pub fn iter(&self, pool: &Pool<Hold>) -> impl Iterator<Item = Hold> {
        self.0.into_iter().rev().flat_map(|holders| holders.iter(pool))
    }

    pub fn insert(&mut self, pool: &mut Pool<Hold>, hold: Hold, lock: impl FnOnce() -> Hash) {
        let holders = self.place_of(hold.mode);
        let mut sharers = match *holders {
            Holders::Nobody => return *holders = Holders::One(hold),
            Holders::One(first) => Sharers::starting_with(first, pool, lock()),
            Holders::Many(sharers) => sharers,
        };
        assert!(sharers.insert(pool, hold), "not so: a session has one ordinary hold");
        *holders = Holders::Many(sharers);
    }

    /// Takes out a hold that is there.
    pub fn remove(&mut self, pool: &mut Pool<Hold>, hold: Hold) {
        let holders = self.place_of(hold.mode);
        let removed;
        (removed, *holders) = match *holders {
            Holders::Nobody => (None, Holders::Nobody),
            Holders::One(only) => (Some(only), Holders::Nobody),
            Holders::Many(mut sharers) => (
                sharers.remove_if(pool, hold.slot(), |_| true),
                sharers.dissolve(pool).map_or(Holders::Many(sharers), Holders::One),
            ),
        };
        assert_eq!(removed, Some(hold), "the hold was read from this lock");
    }

    /// How many block one of `modes`.
    #[inline]
    pub fn count_blockers(&self, modes: ModeSet) -> usize {
        self.0.iter().filter(|holders| holders.block(modes)).map(Holders::len).sum()
    }

    /// Passes `recall` each hold that blocks one of `modes`.
    #[inline]
    pub fn for_each_blocker(
        &mut self,
        pool: &mut Pool<Hold>,
        modes: ModeSet,
        mut recall: impl FnMut(&mut Hold),
    ) {
        for holders in self.0.iter_mut().filter(|holders| holders.block(modes)) {
            match holders {
                Holders::Nobody => {}
                Holders::One(hold) => recall(hold),
                Holders::Many(sharers) => sharers.map.iter_mut(pool).for_each(&mut recall),
            }
        }
    }

    /// Only its recalls may be changed.
    pub fn get_mut<'a>(&'a mut self, pool: &'a mut Pool<Hold>, hold: Hold) -> Option<&'a mut Hold> {
        match self.place_of(hold.mode) {
            Holders::Nobody => None,
            Holders::One(only) => (only.slot() == hold.slot()).then_some(only),
            Holders::Many(sharers) => sharers.map.get_mut(pool, hold.slot()),
        }
    }

    /// Passes `recall` each hold that blocks `wanted` and may not have been recalled for it,
    /// other than the asker's own.
    #[inline]
    pub fn offer_recall(
        &mut self,
        pool: &mut Pool<Hold>,
        wanted: Mode,
        asker: Option<Slot>,
        mut recall: impl FnMut(&mut Hold),
    ) {
        for holders in &mut self.0 {
            match holders {
                Holders::One(hold) if Some(hold.slot()) != asker => recall(hold),
                Holders::Many(sharers) if !sharers.mode.fits(wanted) => {
                    sharers.offer_recall(pool, wanted, asker, &mut recall);
                }
                _ => {}
            }
        }
    }

    pub fn follow(&mut self, moved: &Moved) -> bool {
        let follows =
            |it: &mut Holders| if let Holders::Many(it) = it { it.follow(moved) } else { false };
        self.0.iter_mut().any(follows)
    }

    #[inline]
    fn place_of(&mut self, mode: Mode) -> &mut Holders {
        &mut self.0[(mode as usize).min(2)]
    }
}

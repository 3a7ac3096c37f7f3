//! Lets a table entry say in two bytes what one failure has left on its lock. A failure leaves
//! many locks in a few states, so each state is kept once. A recovery then needs no more memory
//! than the locks took before, which matters because nothing in it can be refused.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::ops::Index;

use slab::Slab;

use super::lock::{FailedHold, Hold, Orphan};
use super::members::Slot;
use crate::record::MarkKind;

/// A failed hold, less its heir's hold.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Remnant {
    pub from: Slot,
    marked: bool,
    orphan: Option<Orphan>,
    reprieved: bool,
    pub recorded: Option<MarkKind>,
    in_doubt: bool,
    pub has_heir: bool,
}

impl Remnant {
    /// Whether it is an heir's that has not settled. Only the heir's end is news to that.
    pub fn is_unsettled_inheritance(self) -> bool {
        self.has_heir && self.marked && !self.reprieved && self.orphan.is_none_or(|it| it.claimed)
    }

    /// `hold` is the lock's one hold, if it has any.
    pub fn failed_hold(self, hold: Option<Hold>) -> FailedHold {
        let Self { from, marked, orphan, reprieved, recorded, in_doubt, has_heir } = self;
        FailedHold {
            from,
            marked,
            orphan,
            heir: hold.filter(|_| has_heir),
            reprieved,
            recorded,
            in_doubt,
        }
    }
}

#[derive(Clone, Copy)]
pub struct RemnantId(NonZeroU16);

#[derive(Default)]
pub struct Remnants {
    by_id: Slab<Remnant>,
    ids: HashMap<Remnant, RemnantId>,
}

impl Remnants {
    /// None if the ids are used up.
    pub fn id_of(&mut self, failed: &FailedHold) -> Option<RemnantId> {
        let FailedHold { from, marked, orphan, heir, reprieved, recorded, in_doubt } = *failed;
        let remnant = Remnant {
            from,
            marked,
            orphan,
            reprieved,
            recorded,
            in_doubt,
            has_heir: heir.is_some(),
        };
        if let Some(&id) = self.ids.get(&remnant) {
            return Some(id);
        }
        let id = RemnantId(NonZeroU16::new(u16::try_from(self.by_id.vacant_key() + 1).ok()?)?);
        self.by_id.insert(remnant);
        self.ids.insert(remnant, id);
        Some(id)
    }

    /// Call it when the member has no failed hold left.
    pub fn forget(&mut self, from: Slot) {
        self.by_id.retain(|_, remnant| remnant.from != from);
        self.ids.retain(|remnant, _| remnant.from != from);
    }
}

impl Index<RemnantId> for Remnants {
    type Output = Remnant;

    fn index(&self, id: RemnantId) -> &Remnant {
        &self.by_id[usize::from(id.0.get()) - 1]
    }
}

//! The recalls that a member owes: its holds for which a request waits (S2).

use std::collections::BTreeMap;

use super::members::Slot;
use crate::model::{LockId, Time};
use crate::roster::mail::Owed;

/// A hold: its lock, and the failed member if it is inherited.
pub type Debt = (LockId, Option<Slot>);

#[derive(Debug, Default)]
pub struct Debts {
    count: u64,
    answered: u64,
    /// Only a recall timeout needs them.
    ages: Option<Box<Ages>>,
}

/// Debts that arise between two surveys are of one round, which the second dates.
#[derive(Debug, Default)]
struct Ages {
    round: u64,
    round_of: BTreeMap<Debt, u64>,
    /// The date of each, and how many of its debts are left.
    rounds: BTreeMap<u64, (Time, u64)>,
}

impl Debts {
    pub fn new(are_timed: bool) -> Self {
        Self { ages: are_timed.then(Box::default), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn insert(&mut self, debt: Debt) {
        self.count += 1;
        if let Some(ages) = &mut self.ages {
            assert!(ages.round_of.insert(debt, ages.round).is_none(), "a hold is owed once");
            ages.rounds.entry(ages.round).or_insert((Time::NEVER, 0)).1 += 1;
        }
    }

    #[inline]
    pub fn remove(&mut self, debt: Debt) {
        self.count = self.count.checked_sub(1).expect("it was counted in");
        if let Some(ages) = &mut self.ages {
            let round = ages.round_of.remove(&debt).expect("it was counted in");
            let (_, left) = ages.rounds.get_mut(&round).expect("a round outlasts its debts");
            *left -= 1;
            if *left == 0 {
                ages.rounds.remove(&round);
            }
        }
    }

    #[inline]
    pub fn note_answer(&mut self) {
        self.answered += 1;
    }

    pub fn survey(&mut self, now: Time) -> Owed {
        let oldest = self.ages.as_mut().and_then(|ages| {
            ages.rounds.entry(ages.round).and_modify(|(date, _)| *date = now);
            ages.round += 1;
            ages.rounds.values().next().copied()
        });
        Owed { count: self.count, answered: self.answered, oldest }
    }
}

//! The recalls that a member owes: its holds for which a request waits (S2).

use std::collections::BTreeMap;

use super::members::Slot;
use crate::model::{ByteRange, LockId, Time};
use crate::roster::mail::Owed;
use crate::table::RangeMap;

/// A hold: its lock, and the failed member if it is inherited.
pub type Debt = (LockId, Option<Slot>);

#[derive(Debug, Default)]
pub struct Debts {
    count: u64,
    answered: u64,
    /// Only a recall timeout needs them.
    ages: Option<Box<Ages>>,
    /// On locks with ranges, each run of bytes from one round is a debt.
    ranges: BTreeMap<Debt, RangeMap<u64>>,
}

/// Debts that arise between two surveys are of one round, which the second dates.
#[derive(Debug, Default)]
struct Ages {
    round: u64,
    round_of: BTreeMap<Debt, u64>,
    /// The date of each, and how much of it is left: one for a lock, and for a range its bytes. So an
    /// answer for part of a range shows.
    rounds: BTreeMap<u64, (Time, u128)>,
}

impl Ages {
    fn count(&mut self, round: u64, amount: u64, is_owed: bool) {
        let (_, left) = self.rounds.entry(round).or_insert((Time::NEVER, 0));
        *left = if is_owed { *left + u128::from(amount) } else { *left - u128::from(amount) };
        if *left == 0 {
            self.rounds.remove(&round);
        }
    }
}

impl Debts {
    pub fn new(are_timed: bool) -> Self {
        Self { ages: are_timed.then(Box::default), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn has_ranges(&self, debt: Debt) -> bool {
        self.ranges.contains_key(&debt)
    }

    #[inline]
    pub fn insert(&mut self, debt: Debt, range: Option<ByteRange>) {
        if let Some(range) = range {
            return self.set_range(debt, range, Some(self.ages.as_ref().map_or(0, |it| it.round)));
        }
        self.count += 1;
        if let Some(ages) = &mut self.ages {
            assert!(ages.round_of.insert(debt, ages.round).is_none(), "a hold is owed once");
            ages.count(ages.round, 1, true);
        }
    }

    #[inline]
    pub fn remove(&mut self, debt: Debt, range: Option<ByteRange>) {
        if let Some(range) = range {
            return self.set_range(debt, range, None);
        }
        self.count = self.count.checked_sub(1).expect("it was counted in");
        if let Some(ages) = &mut self.ages {
            let round = ages.round_of.remove(&debt).expect("it was counted in");
            ages.count(round, 1, false);
        }
    }

    /// Its lock has ranges from now on. It stays as old as it is.
    pub fn split(&mut self, debt: Debt) {
        let round = self.ages.as_ref().map_or(0, |ages| ages.round_of[&debt]);
        self.set_range(debt, ByteRange::WHOLE, Some(round));
        self.remove(debt, None);
    }

    #[inline(never)]
    fn set_range(&mut self, debt: Debt, range: ByteRange, round: Option<u64>) {
        let owed = self.ranges.entry(debt).or_default();
        owed.set_counting(range, round, |run, &round, is_owed| {
            self.count = if is_owed { self.count + 1 } else { self.count - 1 };
            self.ages.iter_mut().for_each(|ages| ages.count(round, run.len(), is_owed));
        });
        if owed.is_empty() {
            self.ranges.remove(&debt);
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
            ages.rounds.values().next().map(|&(date, left)| (date, left as u64))
        });
        Owed { count: self.count, answered: self.answered, oldest }
    }
}

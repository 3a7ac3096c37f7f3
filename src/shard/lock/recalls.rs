//! What a hold has been recalled for (G4), in the one byte that it has to spare.

use crate::model::{Mode, ModeSet};

/// Five digits in base three, from CR up: not recalled, recalled, or recalled and awaited. No hold
/// blocks NL.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Recalls(u8);

/// By a set's bits without that of NL: the number that has a one for each member.
const ONES: [u8; 32] = {
    let (mut ones, mut bits) = ([0; 32], 1);
    while bits < 32 {
        ones[bits] = 3 * ones[bits / 2] + bits as u8 % 2;
        bits += 1;
    }
    ones
};

/// By number: the bits of the recalled modes, and those of the awaited ones.
const SETS: [[u8; 2]; 243] = {
    let (mut sets, mut number) = ([[0; 2]; 243], 1);
    while number < 243 {
        let ([recalled, awaited], digit) = (sets[number / 3], number % 3);
        sets[number] = [(recalled | (digit > 0) as u8) << 1, (awaited | (digit > 1) as u8) << 1];
        number += 1;
    }
    sets
};

impl Recalls {
    pub const NONE: Self = Self(0);

    /// What is awaited counts as recalled.
    #[inline]
    pub fn new(recalled: ModeSet, awaited: ModeSet) -> Self {
        let ones = |modes: ModeSet| ONES[usize::from(modes.bits() >> 1)];
        Self(ones(recalled | awaited) + ones(awaited))
    }

    /// The modes that the hold has been recalled for and still blocks.
    #[inline]
    pub fn recalled(self) -> ModeSet {
        ModeSet::from_bits(SETS[usize::from(self.0)][0])
    }

    /// Those of them for which a request waits.
    #[inline]
    pub fn awaited(self) -> ModeSet {
        ModeSet::from_bits(SETS[usize::from(self.0)][1])
    }

    pub fn or(self, other: Self) -> Self {
        Self::new(self.recalled() | other.recalled(), self.awaited() | other.awaited())
    }

    pub fn blocked_by(self, held: Mode) -> Self {
        Self::new(self.recalled().blocked_by(held), self.awaited().blocked_by(held))
    }
}

impl std::fmt::Debug for Recalls {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?}, awaited {:?}", self.recalled(), self.awaited())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_sets_come_back_as_they_went_in() {
        let sets = || (0..64).step_by(2).map(ModeSet::from_bits);
        for (recalled, awaited) in sets().flat_map(|one| sets().map(move |other| (one, other))) {
            let recalls = Recalls::new(recalled, awaited);
            assert_eq!((recalls.recalled(), recalls.awaited()), (recalled | awaited, awaited));
        }
    }
}

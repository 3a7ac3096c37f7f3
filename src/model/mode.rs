//! The six lock modes and which of them may stand together (G1).

use std::fmt;
use std::str::FromStr;

/// What a holder may do, and what it lets others do. These are the modes of the VMS and Linux
/// lock managers; most programs need only `ProtectedRead` and `Exclusive`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Mode {
    /// NL: no access. Keeps the lock and its value block in existence.
    Null,
    /// CR: read while others may write.
    ConcurrentRead,
    /// CW: write through while others may too. Not fenced.
    ConcurrentWrite,
    /// PR: read, and cache what was read; nobody writes.
    ProtectedRead,
    /// PW: write, and cache writes; others may only hold CR.
    ProtectedWrite,
    /// EX: sole access.
    Exclusive,
}

/// Row: a mode. Bits, from the right: NL, CR, CW, PR, PW, EX may stand beside it.
const FITS: [u8; 6] = [0b111111, 0b011111, 0b000111, 0b001011, 0b000011, 0b000001];

impl Mode {
    /// Every mode, weakest first. The index is the mode's number on the wire.
    pub const ALL: [Self; 6] = [
        Self::Null,
        Self::ConcurrentRead,
        Self::ConcurrentWrite,
        Self::ProtectedRead,
        Self::ProtectedWrite,
        Self::Exclusive,
    ];

    /// Whether holds in the two modes may stand on one lock together.
    #[inline]
    pub const fn fits(self, other: Self) -> bool {
        FITS[self as usize] & 1 << other as u8 != 0
    }

    /// Whether this mode is at least as strong as `other`. Neither of PR and CW covers the other.
    #[inline]
    pub const fn covers(self, other: Self) -> bool {
        FITS[self as usize] & !FITS[other as usize] == 0
    }

    /// Whether a holder may cache writes: PW and EX.
    #[inline]
    pub const fn is_dirty(self) -> bool {
        matches!(self, Self::ProtectedWrite | Self::Exclusive)
    }

    /// The two-letter name, in lower case.
    pub const fn name(self) -> &'static str {
        ["nl", "cr", "cw", "pr", "pw", "ex"][self as usize]
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Text that names no [`Mode`].
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a mode; use nl, cr, cw, pr, pw or ex")]
pub struct ParseModeError(String);

/// The same text, since this is what `?` in `main` prints.
impl fmt::Debug for ParseModeError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Reads a two-letter name in either case.
impl FromStr for Mode {
    type Err = ParseModeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| ParseModeError(text.into()))
    }
}

/// A set of modes: those held on a lock, or those that a hold was recalled for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModeSet(u8);

#[allow(missing_docs)]
impl ModeSet {
    pub const EMPTY: Self = Self(0);

    /// Bit `n` is the mode numbered `n`. Higher bits are dropped.
    #[inline]
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits & 0b111111)
    }

    #[inline]
    pub const fn bits(self) -> u8 {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self == Self::EMPTY
    }

    pub fn insert(&mut self, mode: Mode) {
        self.0 |= 1 << mode as u8;
    }

    pub fn contains(self, mode: Mode) -> bool {
        self.0 & 1 << mode as u8 != 0
    }

    pub fn remove(&mut self, mode: Mode) {
        self.0 &= !(1 << mode as u8);
    }

    /// Whether some member is at least as strong as `mode`.
    pub fn covers(self, mode: Mode) -> bool {
        self.iter().any(|member| member.covers(mode))
    }

    /// Adds a mode unless one that covers it is there, and says whether it did. Making way for
    /// the stronger mode makes way for the weaker, so a second recall would say nothing new.
    pub fn insert_uncovered(&mut self, mode: Mode) -> bool {
        let uncovered = !self.covers(mode);
        if uncovered {
            self.insert(mode);
        }
        uncovered
    }

    /// The members that cannot stand beside `mode`.
    #[must_use]
    pub fn blocked_by(self, mode: Mode) -> Self {
        Self(self.0 & !FITS[mode as usize])
    }

    /// Whether `mode` may stand beside every member.
    pub fn fits(self, mode: Mode) -> bool {
        self.blocked_by(mode).is_empty()
    }

    /// The members, strongest first.
    pub fn iter(mut self) -> impl Iterator<Item = Mode> {
        std::iter::from_fn(move || {
            let strongest = *Mode::ALL.get(self.0.checked_ilog2()? as usize)?;
            self.remove(strongest);
            Some(strongest)
        })
    }
}

impl std::ops::BitOr for ModeSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::ops::BitAnd for ModeSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl std::ops::Sub for ModeSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl FromIterator<Mode> for ModeSet {
    fn from_iter<I: IntoIterator<Item = Mode>>(modes: I) -> Self {
        Self(modes.into_iter().fold(0, |bits, mode| bits | 1 << mode as u8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(holds: fn(Mode, Mode) -> bool) -> [String; 6] {
        Mode::ALL.map(|row| {
            Mode::ALL.iter().map(|&column| if holds(row, column) { 'y' } else { '.' }).collect()
        })
    }

    #[test]
    fn compatibility_is_the_classic_table() {
        assert_eq!(table(Mode::fits), ["yyyyyy", "yyyyy.", "yyy...", "yy.y..", "yy....", "y....."]);
    }

    #[test]
    fn strength_orders_all_but_pr_and_cw() {
        let expected = ["y.....", "yy....", "yyy...", "yy.y..", "yyyyy.", "yyyyyy"];
        assert_eq!(table(Mode::covers), expected);
    }
}

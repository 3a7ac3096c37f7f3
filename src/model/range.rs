//! Some of a lock's bytes (X1).

use std::fmt;
use std::ops::{Range, RangeFrom, RangeFull};
use std::str::FromStr;

/// The bytes of a lock from `start` up to `end`, without `end`. An end of `u64::MAX` means "to the
/// end". It converts from `0..4096`, `4096..` and `..`, and is written like the first two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteRange {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl ByteRange {
    /// Every byte: the whole lock.
    pub const WHOLE: Self = Self::new(0, u64::MAX);

    /// It is empty unless `start` is below `end`, and a request for it then fails.
    pub const fn new(start: u64, end: u64) -> Self {
        Self { start, end }
    }

    /// The first byte.
    pub const fn start(self) -> u64 {
        self.start
    }

    /// The first byte beyond it.
    pub const fn end(self) -> u64 {
        self.end
    }

    /// How many bytes it has.
    pub const fn len(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Whether it has none.
    pub const fn is_empty(self) -> bool {
        self.start >= self.end
    }

    /// Whether it has all.
    #[inline]
    pub const fn is_whole(self) -> bool {
        self.start == 0 && self.end == u64::MAX
    }

    /// Whether the two have a byte in common.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }

    /// Whether `other` lies within it.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The bytes that both have, which may be none.
    #[inline]
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// The shortest range that contains both.
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }

    /// What is left on either side of `other`.
    pub(crate) fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let sides = [Self::new(0, other.start), Self::new(other.end, u64::MAX)];
        sides.into_iter().map(move |side| side.intersection(self)).filter(|it| !it.is_empty())
    }

    /// What is left from `start` on.
    #[inline]
    pub(crate) fn starting_at(self, start: u64) -> Self {
        Self { start, ..self }
    }
}

impl From<Range<u64>> for ByteRange {
    fn from(range: Range<u64>) -> Self {
        Self::new(range.start, range.end)
    }
}

impl From<RangeFrom<u64>> for ByteRange {
    fn from(range: RangeFrom<u64>) -> Self {
        Self::new(range.start, u64::MAX)
    }
}

impl From<RangeFull> for ByteRange {
    fn from(_: RangeFull) -> Self {
        Self::WHOLE
    }
}

impl fmt::Display for ByteRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match *self {
            Self { start, end: u64::MAX } => format!("{start}.."),
            Self { start, end } => format!("{start}..{end}"),
        })
    }
}

impl fmt::Debug for ByteRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Text that names no [`ByteRange`], or an empty one.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a range; use START..END in bytes, with START below END, or START..")]
pub struct ParseRangeError(String);

/// The same text, since this is what `?` in `main` prints.
impl fmt::Debug for ParseRangeError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for ByteRange {
    type Err = ParseRangeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = text.split_once("..").and_then(|(start, end)| {
            let end = if end.is_empty() { u64::MAX } else { end.parse().ok()? };
            Some(Self::new(start.parse().ok()?, end))
        });
        range.filter(|it| !it.is_empty()).ok_or_else(|| ParseRangeError(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_comes_back_as_it_went_in_and_an_empty_range_is_refused() {
        for text in ["0..", "0..1", "4096..8192", "18446744073709551614.."] {
            assert_eq!(text.parse::<ByteRange>().unwrap().to_string(), text);
        }
        let too_far = ["18446744073709551615..", "0..18446744073709551616"];
        for text in ["", "..", "..5", "5", "5..5", "6..5", "1..=2", "-1..2"].iter().chain(&too_far)
        {
            assert!(text.parse::<ByteRange>().is_err(), "{text}");
        }
    }
}

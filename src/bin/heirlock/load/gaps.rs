//! Where ranges lie on one lock: some are held, and pairs fall between them. `scripts/compare` uses
//! this file too.

use heirlock::{ByteRange, LockId};

const RANGE_BYTES: u64 = 4096;

/// The held ranges are spread evenly over all offsets, so two pairs practically never meet.
#[derive(Clone, Copy)]
pub struct Gaps {
    pub lock: LockId,
    count: u64,
    stride: u64,
}

impl Gaps {
    pub const fn new(lock: LockId, held: u64) -> Self {
        let count = if held == 0 { 1 } else { held };
        Self { lock, count, stride: u64::MAX / count }
    }

    pub fn held(self, index: u64) -> ByteRange {
        range_at(index * self.stride)
    }

    /// The range that these random bits stand for. Half choose the gap, and half the place in it.
    #[inline]
    pub fn free(self, random: u128) -> ByteRange {
        let below = |bound: u64, bits: u64| ((u128::from(bits) * u128::from(bound)) >> 64) as u64;
        let gap = below(self.count, (random >> 64) as u64) * self.stride + RANGE_BYTES;
        range_at(gap + below(self.stride - 2 * RANGE_BYTES, random as u64))
    }
}

#[inline]
fn range_at(start: u64) -> ByteRange {
    ByteRange::new(start, start + RANGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_at_either_end_of_a_gap_meets_no_held_range() {
        let gaps = Gaps::new(LockId::new(1), 1000);
        let (first, last) = (gaps.free(0), gaps.free(u64::MAX.into()));
        assert!(gaps.held(0).end() <= first.start() && last.end() <= gaps.held(1).start());
        assert!(gaps.held(999).end() < gaps.free(u128::MAX).start());
    }
}

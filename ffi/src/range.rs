//! Byte ranges.

use std::mem::MaybeUninit;

use heirlock::{ByteRange, Error};

use crate::argument::{output_array, required};
use crate::failure::{Outcome, boundary};
use crate::result::heirlock_result;

/// As the end of a range: to the end of the lock.
pub const HEIRLOCK_TO_END: u64 = u64::MAX;

/// Some bytes of a lock. `{0, HEIRLOCK_TO_END}` is the whole lock. A call that is given an empty
/// range gets `HEIRLOCK_INVALID_ARGUMENT`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct heirlock_range {
    /// The first byte.
    pub start: u64,
    /// The first byte beyond it.
    pub end: u64,
}

impl From<ByteRange> for heirlock_range {
    fn from(range: ByteRange) -> Self {
        Self { start: range.start(), end: range.end() }
    }
}

pub(crate) fn checked_range(heirlock_range { start, end }: heirlock_range) -> Outcome<ByteRange> {
    let range = ByteRange::new(start, end);
    if range.is_empty() { Err(Error::EmptyRange(range).into()) } else { Ok(range) }
}

/// The body of a call that lists ranges.
///
/// # Safety
/// `ranges` is null, or room for `capacity`.
pub(crate) unsafe fn list_ranges(
    ranges: *mut heirlock_range,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    find: impl FnOnce() -> Outcome<Vec<ByteRange>>,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the caller vouches for it.
        let room = unsafe { output_array(ranges, capacity, "ranges") }?;
        let (count, found) = (required(count, "count")?, find()?);
        count.write(found.len());
        room.iter_mut().zip(found).for_each(|(place, it)| _ = place.write(it.into()));
        Ok(())
    })
}

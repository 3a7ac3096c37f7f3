//! How the commands speak of ranges.

use heirlock::internals::wire::operator::Text;
use heirlock::{ByteRange, Extent, Grant};

/// Ranges that a line of prose lists.
const LISTED_MAX: usize = 8;

/// To follow a mode. Nothing is said of a whole lock.
pub fn on_bytes(range: Option<Text<ByteRange>>) -> String {
    range.map_or(String::new(), |Text(range)| format!(" on {range}"))
}

pub fn list(ranges: &[ByteRange]) -> String {
    let listed = Vec::from_iter(ranges.iter().take(LISTED_MAX).map(ToString::to_string));
    match ranges.len() - listed.len() {
        0 => listed.join(", "),
        more => format!("{} and {more} more", listed.join(", ")),
    }
}

/// The marked bytes of a grant, with neighbours joined.
pub fn unrecovered_ranges(grant: &Grant, extents: &[Extent]) -> Vec<ByteRange> {
    let (uniform, mut ranges) = ([grant.extent()], Vec::<ByteRange>::new());
    let extents = if extents.is_empty() { &uniform } else { extents };
    for &Extent { range, .. } in extents.iter().filter(|it| it.unrecovered) {
        match ranges.last_mut() {
            Some(last) if last.end() == range.start() => *last = last.hull(range),
            _ => ranges.push(range),
        }
    }
    ranges
}

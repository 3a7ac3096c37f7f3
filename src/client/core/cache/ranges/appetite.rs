//! How much of a lock a session asks for, and how much it gives up when it is recalled (X5).
//!
//! Alone on a lock it takes all, and so asks once. Others then recall what they need. One that goes
//! through the bytes in order is given twice as much each time. A session that keeps being recalled
//! elsewhere is in a crowd: it asks for little, and lets go of what it has never used.

use super::Usage;
use crate::client::core::lane::Hold;
use crate::model::ByteRange;
use crate::table::RangeMap;

/// Recalls that follow on from none, at which a session is in a crowd.
const CROWD_RECALLS: u32 = 8;
/// Grants after which it forgets one of them.
const GRANTS_PER_PARDON: u32 = 256;
/// Used runs, between which it lets go of everything at one recall in a crowd.
const GAPS_PER_RECALL: usize = 256;
const CEDED_RUNS_MAX: usize = 256;
/// Runs that are looked at to learn how far a session has come in order.
const RUNS_BEHIND_MAX: usize = 64;

#[derive(Default)]
pub struct Appetite {
    /// What it has given up for recalls, and not been granted since.
    ceded: RangeMap<()>,
    recalls: u32,
    grants: u32,
}

impl Appetite {
    pub fn is_in_a_crowd(&self) -> bool {
        self.recalls >= CROWD_RECALLS
    }

    /// In a crowd it looks ahead only as far as it has come.
    pub fn desired(&self, required: ByteRange, holds: Option<&RangeMap<Hold>>) -> ByteRange {
        if !self.is_in_a_crowd() {
            return ByteRange::WHOLE;
        }
        let behind = holds.map(|it| it.within_backwards(ByteRange::new(0, required.start)));
        let mut start = required.start;
        for (run, _) in behind.into_iter().flatten().take(RUNS_BEHIND_MAX) {
            if run.end != start {
                break;
            }
            start = run.start;
        }
        ByteRange::new(required.start, required.end.saturating_add(required.start - start))
    }

    pub fn note_grant(&mut self, granted: ByteRange) {
        self.ceded.set(granted, None);
        self.grants = (self.grants + 1) % GRANTS_PER_PARDON;
        self.recalls = self.recalls.saturating_sub((self.grants == 0).into());
    }

    /// The bytes to give up for a recall of these: those with no guard, or in a crowd those unused.
    pub(super) fn cede(&mut self, wanted: ByteRange, usage: &RangeMap<Usage>) -> ByteRange {
        let ceded_at = |offset: Option<u64>| Some(self.ceded.run_at(offset?)?.0.len());
        let (below, above) = (ceded_at(wanted.start.checked_sub(1)), ceded_at(Some(wanted.end)));
        let mut range = match (below, above) {
            (Some(length), _) => ByteRange::new(wanted.start, wanted.start.saturating_add(length)),
            (None, Some(length)) => ByteRange::new(wanted.end.saturating_sub(length), wanted.end),
            (None, None) => {
                self.recalls = CROWD_RECALLS.min(self.recalls + 1);
                wanted
            }
        }
        .hull(wanted);
        if self.is_in_a_crowd() {
            let below = usage.within_backwards(ByteRange::new(0, range.start)).next();
            let above = usage.within(ByteRange::WHOLE.starting_at(range.end));
            let above = above.take(GAPS_PER_RECALL).last();
            range = ByteRange::new(
                below.map_or(0, |it| it.0.end),
                above.map_or(u64::MAX, |it| it.0.start),
            );
        } else if self.ceded.runs() < CEDED_RUNS_MAX {
            self.ceded.set(range, Some(()));
        }
        range
    }
}

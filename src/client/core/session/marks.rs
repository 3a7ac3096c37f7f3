//! Keeps the lanes from remembering every failure for which they have ever left a mark (R4).
//!
//! On each new control connection, ahead of the first renewal, a server names the failures of which
//! this node is the backup and that may still have marks. So when the lanes remember many, the
//! session connects anew, and they forget those that are not named.

use std::collections::BTreeSet;

use super::Session;
use crate::client::core::{Lanes, Part};
use crate::model::SessionId;
use crate::model::limits::UNSETTLED_REVIEW_MIN;

#[derive(Default)]
pub struct MarkReview {
    /// While one is under way: those that have not been named, and whether the naming is over.
    unnamed: Option<(BTreeSet<SessionId>, bool)>,
    /// The most that a lane has in this turn, and that one has kept after the last review.
    most: usize,
    kept: usize,
}

impl MarkReview {
    pub fn note_lane(&mut self, unsettled: usize) {
        self.most = self.most.max(unsettled);
    }

    pub fn note_remembered(&mut self, failed: SessionId) {
        self.unnamed.iter_mut().for_each(|(unnamed, _)| _ = unnamed.remove(&failed));
    }

    pub fn note_renewal(&mut self) {
        self.unnamed.iter_mut().for_each(|(_, is_over)| *is_over = true);
    }
}

impl Session {
    pub(super) fn review_marks(&mut self, lanes: &mut impl Lanes) {
        let review = &mut self.mark_review;
        let most = std::mem::take(&mut review.most);
        if let Some((unnamed, _)) = review.unnamed.take_if(|(_, is_over)| *is_over) {
            review.kept = 0;
            lanes.each(|part| {
                let unsettled = &mut part.lane_mut().unsettled;
                unsettled.retain(|failed| !unnamed.contains(failed));
                review.kept = review.kept.max(unsettled.len());
            });
        } else if most > UNSETTLED_REVIEW_MIN.max(2 * review.kept)
            && review.unnamed.is_none()
            && self.control.is_up()
        {
            let mut all = BTreeSet::new();
            lanes.each(|part| all.extend(&part.lane().unsettled));
            review.unnamed = Some((all, false));
            self.control.bring_down(self.now);
        }
    }
}

//! The marks that the record keeps (R4), as the shards report them.
//!
//! They lie in pages, and a write takes only a few of the pages that have changed. So a million
//! marks are written in parts, between which sessions join and leave as usual.
//!
//! A page that has only lost marks can wait, since a mark too many is safe. Those are paced:
//! otherwise repairing a million locks would write a page for each.
//!
//! A shard reports a change to any bytes, whatever ranges they were first reported in. What is left of
//! such a range stays in its page if there is room, so that no write lacks it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::model::limits::{
    MARK_PAGES_MAX, MARK_PAGES_PER_WRITE_MAX, MARK_REWRITES_PER_SECOND, RECORDED_MARKS_MAX,
};
use crate::model::{ByteRange, Epoch, Time};
use crate::record::{Mark, MarkKind, MarkPage};

const PAGE_MARKS: usize = RECORDED_MARKS_MAX / MARK_PAGES_MAX;

/// Counts the pages that writes have taken. A change is in every write from some turn on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(u64);

#[derive(Default)]
struct Page {
    marks: Vec<(Mark, MarkKind)>,
    /// The sum of their weights.
    weight: usize,
    /// As the last write has it.
    taken: Arc<MarkPage>,
    /// When it will next be taken, if it has changed.
    due: Option<Turn>,
}

/// A mark on a range takes the room of two.
fn weight(mark: Mark) -> usize {
    if mark.range.is_whole() { 1 } else { 2 }
}

#[derive(Default)]
pub struct RecordedMarks {
    pages: Vec<Page>,
    /// Each one's page, and its index there. No two of one failure overlap.
    places: BTreeMap<Mark, (u16, u16)>,
    /// No page before this one has room.
    first_with_room: usize,
    changed: VecDeque<usize>,
    turn: Turn,
    /// Pages are taken without a pause up to this turn, and beyond it from that time on.
    owed: Turn,
    rests_until: Time,
    /// Pages taken since the last write that is known to have landed.
    unconfirmed: usize,
}

impl RecordedMarks {
    /// `judge` says as what each mark is kept, if at all. A crash may have left one in two pages.
    pub fn load(
        stored: &[Arc<MarkPage>],
        mut judge: impl FnMut(Mark, MarkKind) -> Option<MarkKind>,
    ) -> Self {
        let (mut loaded, mut kept, mut altered) = (Self::default(), Vec::new(), BTreeSet::new());
        for (number, stored) in stored.iter().enumerate() {
            loaded.pages.push(Page { taken: stored.clone(), ..Page::default() });
            for (mark, stored_kind) in stored.iter() {
                let kind = judge(mark, stored_kind);
                kept.extend(kind.map(|kind| (mark, kind, number)));
                altered.extend((kind != Some(stored_kind)).then_some(number));
            }
        }
        // Longest first, so that the others can lose only their ends, and no page grows.
        kept.sort_by_key(|(mark, ..)| Reverse(mark.range.len()));
        for (mut mark, kind, number) in kept {
            let mut rest = mark;
            while let Some(other) = loaded.last_overlapping(rest) {
                if kind == MarkKind::Firm {
                    loaded.make_firm(other);
                }
                mark.range = mark.range.without(other.range).last().unwrap_or(ByteRange::new(0, 0));
                rest.range.end = other.range.start;
                altered.insert(number);
            }
            if !mark.range.is_empty() {
                loaded.put(mark, kind, number);
            }
        }
        altered.into_iter().for_each(|number| _ = loaded.note_change(number));
        loaded.hurry();
        loaded
    }

    pub fn iter(&self) -> impl Iterator<Item = (Mark, MarkKind)> {
        self.pages.iter().flat_map(|page| page.marks.iter().copied())
    }

    /// Says when it will be written; never, if the record is full.
    pub fn add(&mut self, mark: Mark, kind: MarkKind) -> Option<Turn> {
        while self.pages.get(self.first_with_room).is_some_and(|it| it.weight >= PAGE_MARKS) {
            self.first_with_room += 1;
        }
        let number = (self.first_with_room..MARK_PAGES_MAX).find(|&it| self.has_room(it, mark))?;
        self.pages.resize_with(self.pages.len().max(number + 1), Page::default);
        self.put(mark, kind, number);
        Some(self.note_urgent_change(number))
    }

    /// Puts part of a mark that was just taken out back into its page. False if there is no room.
    pub fn put_back(&mut self, part: Mark, kind: MarkKind, number: usize) -> bool {
        self.has_room(number, part).then(|| self.put(part, kind, number)).is_some()
    }

    /// It stays in its page, so no write lacks it. None if no page has exactly this mark.
    pub fn make_firm(&mut self, mark: Mark) -> Option<Turn> {
        let &(number, index) = self.places.get(&mark)?;
        self.pages[usize::from(number)].marks[usize::from(index)].1 = MarkKind::Firm;
        Some(self.note_urgent_change(number.into()))
    }

    /// Takes out a mark that has bytes in common with this one. Gives its kind and its page too.
    pub fn take_overlapping(&mut self, mark: Mark) -> Option<(Mark, MarkKind, usize)> {
        let place @ (number, index) = self.places.remove(&self.last_overlapping(mark)?)?;
        let (number, index) = (usize::from(number), usize::from(index));
        let Page { marks, weight: page_weight, .. } = &mut self.pages[number];
        let (taken, kind) = marks.swap_remove(index);
        *page_weight -= weight(taken);
        match marks.get(index) {
            Some(&(moved, _)) => _ = self.places.insert(moved, place),
            None if marks.is_empty() => marks.shrink_to_fit(),
            None => {}
        }
        self.first_with_room = self.first_with_room.min(number);
        self.note_change(number);
        Some((taken, kind, number))
    }

    /// Has every change so far written without a pause, and says by which turn.
    pub fn hurry(&mut self) -> Turn {
        self.owed = self.horizon();
        self.owed
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn has_a_page_due(&self, now: Time) -> bool {
        self.turn < self.owed || self.has_changes() && now >= self.rests_until
    }

    pub fn has_taken(&self, turn: Turn) -> bool {
        turn <= self.turn
    }

    /// Takes as many changed pages into the next write as it has room for.
    pub fn take_pages(&mut self, epoch: Epoch, now: Time) {
        while self.unconfirmed < MARK_PAGES_PER_WRITE_MAX && self.has_a_page_due(now) {
            let number = self.changed.pop_front().expect("one is due");
            self.turn.0 += 1;
            self.unconfirmed += 1;
            let page = &mut self.pages[number];
            assert_eq!(page.due.take(), Some(self.turn), "pages are taken in their turn");
            let of_kind = |kind| page.marks.iter().filter(move |it| it.1 == kind).map(|it| it.0);
            let [mut marks, mut provisional] =
                [MarkKind::Firm, MarkKind::Provisional].map(|kind| Vec::from_iter(of_kind(kind)));
            // As a store gives them back.
            marks.sort_by_key(|&mark| weight(mark));
            provisional.sort_by_key(|&mark| weight(mark));
            marks.extend(&provisional);
            let provisional = provisional.len();
            page.taken = Arc::new(MarkPage { version: (epoch, self.turn.0), marks, provisional });
            if self.turn > self.owed {
                let length = page.marks.len() as u32;
                self.rests_until = now + Duration::from_secs(1) * length / MARK_REWRITES_PER_SECOND;
            }
        }
    }

    pub fn confirm_write(&mut self) {
        self.unconfirmed = 0;
    }

    pub fn taken_pages(&self) -> Vec<Arc<MarkPage>> {
        self.pages.iter().map(|page| page.taken.clone()).collect()
    }

    fn horizon(&self) -> Turn {
        Turn(self.turn.0 + self.changed.len() as u64)
    }

    fn has_room(&self, number: usize, mark: Mark) -> bool {
        self.pages.get(number).is_none_or(|page| page.weight + weight(mark) <= PAGE_MARKS)
    }

    fn last_overlapping(&self, mark: Mark) -> Option<Mark> {
        let at = |start| Mark { range: ByteRange::new(start, 0), ..mark };
        let last = self.places.range(at(0)..at(mark.range.end)).next_back();
        last.map(|(&other, _)| other).filter(|other| other.range.overlaps(mark.range))
    }

    fn put(&mut self, mark: Mark, kind: MarkKind, number: usize) {
        self.pages[number].weight += weight(mark);
        let marks = &mut self.pages[number].marks;
        let earlier = self.places.insert(mark, (number as u16, marks.len() as u16));
        assert!(earlier.is_none(), "a failure leaves one mark on a lock: {mark:?}");
        marks.push((mark, kind));
    }

    fn note_urgent_change(&mut self, number: usize) -> Turn {
        let turn = self.note_change(number);
        self.owed = self.owed.max(turn);
        turn
    }

    fn note_change(&mut self, number: usize) -> Turn {
        let next = Turn(self.horizon().0 + 1);
        *self.pages[number].due.get_or_insert_with(|| {
            self.changed.push_back(number);
            next
        })
    }
}

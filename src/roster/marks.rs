//! The marks that the record keeps (R4), as the shards report them.
//!
//! They lie in pages, and a write takes only a few of the pages that have changed. So a million
//! marks are written in parts, between which sessions join and leave as usual.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::model::Epoch;
use crate::model::limits::{MARK_PAGES_MAX, MARK_PAGES_PER_WRITE_MAX, RECORDED_MARKS_MAX};
use crate::record::{Mark, MarkPage};

const PAGE_MARKS: usize = RECORDED_MARKS_MAX / MARK_PAGES_MAX;

/// Counts the pages that writes have taken. A change is in every write from some turn on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(u64);

#[derive(Default)]
struct Page {
    marks: Vec<Mark>,
    /// As the last write has it.
    taken: Arc<MarkPage>,
    /// When it will next be taken, if it has changed.
    due: Option<Turn>,
}

#[derive(Default)]
pub struct RecordedMarks {
    pages: Vec<Page>,
    /// Each one's page, and its index there.
    places: BTreeMap<Mark, (u16, u16)>,
    /// No page before this one has room.
    first_with_room: usize,
    changed: VecDeque<usize>,
    turn: Turn,
    /// Pages taken since the last write that is known to have landed.
    unconfirmed: usize,
}

impl RecordedMarks {
    /// Leaves out the marks that are not `is_remembered`, and any that a crash has left in two
    /// pages.
    pub fn load(stored: &[Arc<MarkPage>], is_remembered: impl Fn(&Mark) -> bool) -> Self {
        let mut loaded = Self::default();
        for (number, stored) in stored.iter().enumerate() {
            loaded.pages.push(Page { taken: stored.clone(), ..Page::default() });
            for &mark in stored.marks.iter().filter(|mark| is_remembered(mark)) {
                if !loaded.places.contains_key(&mark) {
                    loaded.put(mark, number);
                }
            }
            if loaded.pages[number].marks.len() < stored.marks.len() {
                loaded.note_change(number);
            }
        }
        loaded
    }

    pub fn iter(&self) -> impl Iterator<Item = Mark> {
        self.pages.iter().flat_map(|page| page.marks.iter().copied())
    }

    /// Says when it will be written; never, if the record is full.
    pub fn add(&mut self, mark: Mark) -> Option<Turn> {
        while self.pages.get(self.first_with_room).is_some_and(|it| it.marks.len() >= PAGE_MARKS) {
            self.first_with_room += 1;
        }
        if self.first_with_room >= MARK_PAGES_MAX {
            return None;
        }
        self.pages.resize_with(self.pages.len().max(self.first_with_room + 1), Page::default);
        self.put(mark, self.first_with_room);
        Some(self.note_change(self.first_with_room))
    }

    /// It may be one for which there was no room.
    pub fn remove(&mut self, mark: Mark) {
        let Some(place @ (number, index)) = self.places.remove(&mark) else { return };
        let (number, index) = (usize::from(number), usize::from(index));
        let marks = &mut self.pages[number].marks;
        marks.swap_remove(index);
        match marks.get(index) {
            Some(&moved) => _ = self.places.insert(moved, place),
            None if marks.is_empty() => marks.shrink_to_fit(),
            None => {}
        }
        self.first_with_room = self.first_with_room.min(number);
        self.note_change(number);
    }

    /// The turn by which every change so far is written.
    pub fn horizon(&self) -> Turn {
        Turn(self.turn.0 + self.changed.len() as u64)
    }

    pub fn has_taken(&self, turn: Turn) -> bool {
        turn <= self.turn
    }

    /// Takes as many changed pages into the next write as it has room for.
    pub fn take_pages(&mut self, epoch: Epoch) {
        while self.unconfirmed < MARK_PAGES_PER_WRITE_MAX
            && let Some(number) = self.changed.pop_front()
        {
            self.turn.0 += 1;
            self.unconfirmed += 1;
            let page = &mut self.pages[number];
            assert_eq!(page.due.take(), Some(self.turn), "pages are taken in their turn");
            page.taken =
                Arc::new(MarkPage { version: (epoch, self.turn.0), marks: page.marks.clone() });
        }
    }

    pub fn confirm_write(&mut self) {
        self.unconfirmed = 0;
    }

    pub fn taken_pages(&self) -> Vec<Arc<MarkPage>> {
        self.pages.iter().map(|page| page.taken.clone()).collect()
    }

    fn put(&mut self, mark: Mark, number: usize) {
        let marks = &mut self.pages[number].marks;
        let earlier = self.places.insert(mark, (number as u16, marks.len() as u16));
        assert!(earlier.is_none(), "a failure leaves one mark on a lock: {mark:?}");
        marks.push(mark);
    }

    fn note_change(&mut self, number: usize) -> Turn {
        let next = Turn(self.horizon().0 + 1);
        *self.pages[number].due.get_or_insert_with(|| {
            self.changed.push_back(number);
            next
        })
    }
}

//! The marks that the record keeps (R4), as the shards report them.
//!
//! They lie in pages, and a write takes only a few of the pages that have changed. So a million
//! marks are written in parts, between which sessions join and leave as usual.
//!
//! A page that has only lost marks can wait, since a mark too many is safe. Those are paced:
//! otherwise repairing a million locks would write a page for each.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::model::limits::{
    MARK_PAGES_MAX, MARK_PAGES_PER_WRITE_MAX, MARK_REWRITES_PER_SECOND, RECORDED_MARKS_MAX,
};
use crate::model::{Epoch, Time};
use crate::record::{Mark, MarkKind, MarkPage};

const PAGE_MARKS: usize = RECORDED_MARKS_MAX / MARK_PAGES_MAX;

/// Counts the pages that writes have taken. A change is in every write from some turn on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(u64);

#[derive(Default)]
struct Page {
    marks: Vec<(Mark, MarkKind)>,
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
        let mut loaded = Self::default();
        for (number, stored) in stored.iter().enumerate() {
            loaded.pages.push(Page { taken: stored.clone(), ..Page::default() });
            for (mark, kind) in stored.iter() {
                match judge(mark, kind) {
                    None => {}
                    Some(kind) if !loaded.places.contains_key(&mark) => {
                        loaded.put(mark, kind, number);
                    }
                    Some(MarkKind::Firm) => _ = loaded.make_firm(mark),
                    Some(MarkKind::Provisional) => {}
                }
            }
            if !stored.iter().eq(loaded.pages[number].marks.iter().copied()) {
                loaded.note_change(number);
            }
        }
        loaded.hurry();
        loaded
    }

    pub fn iter(&self) -> impl Iterator<Item = (Mark, MarkKind)> {
        self.pages.iter().flat_map(|page| page.marks.iter().copied())
    }

    /// Says when it will be written; never, if the record is full.
    pub fn add(&mut self, mark: Mark, kind: MarkKind) -> Option<Turn> {
        while self.pages.get(self.first_with_room).is_some_and(|it| it.marks.len() >= PAGE_MARKS) {
            self.first_with_room += 1;
        }
        if self.first_with_room >= MARK_PAGES_MAX {
            return None;
        }
        self.pages.resize_with(self.pages.len().max(self.first_with_room + 1), Page::default);
        self.put(mark, kind, self.first_with_room);
        Some(self.note_urgent_change(self.first_with_room))
    }

    /// It stays in its page, so no write lacks it. None if there was no room for it.
    pub fn make_firm(&mut self, mark: Mark) -> Option<Turn> {
        let &(number, index) = self.places.get(&mark)?;
        self.pages[usize::from(number)].marks[usize::from(index)].1 = MarkKind::Firm;
        Some(self.note_urgent_change(number.into()))
    }

    /// False if there was no room for it.
    pub fn remove(&mut self, mark: Mark) -> bool {
        let Some(place @ (number, index)) = self.places.remove(&mark) else { return false };
        let (number, index) = (usize::from(number), usize::from(index));
        let marks = &mut self.pages[number].marks;
        marks.swap_remove(index);
        match marks.get(index) {
            Some(&(moved, _)) => _ = self.places.insert(moved, place),
            None if marks.is_empty() => marks.shrink_to_fit(),
            None => {}
        }
        self.first_with_room = self.first_with_room.min(number);
        self.note_change(number);
        true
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
            let marks = of_kind(MarkKind::Firm).chain(of_kind(MarkKind::Provisional)).collect();
            let provisional = of_kind(MarkKind::Provisional).count();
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

    fn put(&mut self, mark: Mark, kind: MarkKind, number: usize) {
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

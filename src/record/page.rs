//! A page of marks as a store keeps it: apart from the record, under a name, and never changed.

use std::collections::BTreeSet;
use std::fmt;

use zerocopy::little_endian::{U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::envelope::{self, FORMAT};
use super::{Damage, Mark, MarkKind, MarkPage, Record};
use crate::model::{ByteRange, ClusterId, Epoch, LockId, SessionId};

const MAGIC: [u8; 8] = *b"HEIRLMRK";
const FIRM: u32 = 1;
const PROVISIONAL: u32 = 2;
const FIRM_RANGES: u32 = 3;
const PROVISIONAL_RANGES: u32 = 4;

/// A page's version. As text it is fixed in width, so that etcd's keys sort as these do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageName(pub Epoch, pub u64);

impl PageName {
    /// Accepts only what `Display` writes.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (epoch, count) = text.split_once('-')?;
        Some(Self(epoch.parse().ok()?, count.parse().ok()?)).filter(|it| it.to_string() == text)
    }
}

impl fmt::Display for PageName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:020}-{:020}", self.0, self.1)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredMark {
    from: U64,
    lock: U128,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredRange {
    mark: StoredMark,
    start: U64,
    end: U64,
}

/// The entries for marks on whole locks, and those for marks on ranges.
fn write_marks(marks: &[Mark]) -> [Vec<u8>; 2] {
    let (mut whole, mut ranges) = (Vec::new(), Vec::new());
    for &Mark { from, lock, range } in marks {
        let mark = StoredMark { from: from.get().into(), lock: lock.get().into() };
        if range.is_whole() {
            whole.extend(mark.as_bytes());
        } else {
            let (start, end) = (range.start.into(), range.end.into());
            ranges.extend(StoredRange { mark, start, end }.as_bytes());
        }
    }
    [whole, ranges]
}

fn read_marks(whole: &[StoredMark], ranges: &[StoredRange]) -> Result<Vec<Mark>, Damage> {
    let whole = whole.iter().map(|mark| (mark, ByteRange::WHOLE));
    let ranges = ranges.iter().map(|it| (&it.mark, ByteRange::new(it.start.get(), it.end.get())));
    let mark = |(it, range): (&StoredMark, ByteRange)| {
        let (from, lock) = (SessionId::new(it.from.get()), LockId::new(it.lock.get()));
        if range.is_empty() { Err(Damage::Inconsistent) } else { Ok(Mark { from, lock, range }) }
    };
    whole.chain(ranges).map(mark).collect()
}

impl MarkPage {
    pub fn iter(&self) -> impl Iterator<Item = (Mark, MarkKind)> {
        let (firm, provisional) = self.marks.split_at(self.marks.len() - self.provisional);
        let firm = firm.iter().map(|&mark| (mark, MarkKind::Firm));
        firm.chain(provisional.iter().map(|&mark| (mark, MarkKind::Provisional)))
    }

    pub(super) fn name(&self) -> PageName {
        PageName(self.version.0, self.version.1)
    }

    pub(super) fn to_bytes(&self, cluster: ClusterId) -> Vec<u8> {
        let version = [self.version.0, self.version.1].map(U64::new);
        let (firm, provisional) = self.marks.split_at(self.marks.len() - self.provisional);
        let ([firm, firm_ranges], [provisional, provisional_ranges]) =
            (write_marks(firm), write_marks(provisional));
        let sections = [
            (FIRM, &firm[..]),
            (PROVISIONAL, &provisional),
            (FIRM_RANGES, &firm_ranges),
            (PROVISIONAL_RANGES, &provisional_ranges),
        ];
        envelope::seal(MAGIC, cluster, version.as_bytes(), &sections)
    }

    /// Reads the page that a record of `cluster` names, and says has `count` marks.
    pub(super) fn from_bytes(
        bytes: &[u8],
        cluster: ClusterId,
        name: PageName,
        count: usize,
    ) -> Result<Self, Damage> {
        match Self::parse(bytes) {
            Ok((owner, page))
                if (owner, page.name(), page.marks.len()) == (cluster, name, count) =>
            {
                Ok(page)
            }
            Ok(_) => Err(Damage::WrongPage(name)),
            Err(later @ (Damage::Version(_) | Damage::Section(_))) => Err(later),
            Err(_) => Err(Damage::DamagedPage(name)),
        }
    }

    fn parse(bytes: &[u8]) -> Result<(ClusterId, Self), Damage> {
        let (head, rest) = envelope::open(MAGIC, bytes)?;
        let (Ok(([epoch, count], rest)), FORMAT) =
            (<[U64; 2]>::read_from_prefix(rest), head.format.get())
        else {
            return Err(Damage::Inconsistent);
        };
        let [firm, provisional, firm_ranges, provisional_ranges] =
            envelope::sections(rest, [FIRM, PROVISIONAL, FIRM_RANGES, PROVISIONAL_RANGES])?;
        let read =
            |whole, ranges| read_marks(envelope::entries(whole)?, envelope::entries(ranges)?);
        let provisional = read(provisional, provisional_ranges)?;
        let marks = [&read(firm, firm_ranges)?[..], &provisional].concat();
        let version = (epoch.get(), count.get());
        Ok((head.cluster.get(), Self { version, marks, provisional: provisional.len() }))
    }
}

impl Record {
    /// The pages that take room in a store.
    pub(super) fn stored_pages(&self) -> impl Iterator<Item = &MarkPage> {
        self.marks.iter().map(|page| &**page).filter(|page| !page.marks.is_empty())
    }
}

/// Which pages a store has. A write only adds pages, and a sweep follows a confirmed write, so
/// those of the last confirmed write are there whatever became of the later ones.
pub struct Inventory {
    confirmed: BTreeSet<PageName>,
    is_writing: bool,
    /// There may be other pages.
    needs_sweep: bool,
}

impl Inventory {
    /// For a store in which `found` was read.
    pub fn new(found: Option<&Record>) -> Self {
        let confirmed = found.map(names).unwrap_or_default();
        Self { confirmed, is_writing: false, needs_sweep: true }
    }

    /// Begins a write, and returns the pages that it must add.
    pub fn begin<'a>(&mut self, record: &'a Record) -> Vec<&'a MarkPage> {
        self.needs_sweep |= std::mem::replace(&mut self.is_writing, true);
        record.stored_pages().filter(|page| !self.confirmed.contains(&page.name())).collect()
    }

    pub fn confirm(&mut self, record: &Record) {
        let earlier = std::mem::replace(&mut self.confirmed, names(record));
        self.needs_sweep |= !earlier.is_subset(&self.confirmed);
        self.is_writing = false;
    }

    /// The pages to keep, if there may be others and it is safe to remove them.
    pub fn sweep_around(&self) -> Option<&BTreeSet<PageName>> {
        (self.needs_sweep && !self.is_writing).then_some(&self.confirmed)
    }

    pub fn swept(&mut self) {
        self.needs_sweep = false;
    }
}

fn names(record: &Record) -> BTreeSet<PageName> {
    record.stored_pages().map(MarkPage::name).collect()
}

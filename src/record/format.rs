//! The record's bytes. `docs/architecture.md` has the layout. Every later release must be able to
//! read them, in format 1 as well.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::envelope::{self, FORMAT, entries};
use super::labels;
use super::{Damage, MarkPage, PageName, PastEpoch, Record, RecoveryEntry, SessionEntry};
use crate::model::limits::{LEASE_MAX, MARK_PAGES_MAX, PAST_EPOCHS_MAX, RECORDED_MARKS_MAX};
use crate::model::{Backup, SessionId};

const MAGIC: [u8; 8] = *b"HEIRLREC";

const SESSIONS: u32 = 1;
const RECOVERIES: u32 = 2;
const EVICTED: u32 = 3;
const PAGES: u32 = 4;
const STANDING: u32 = 5;
const LINE: u32 = 6;
const LABELS: u32 = 7;
const NAMINGS: u32 = 8;
const BANNED: u32 = 9;

const OPEN: u32 = 1 << 0;
const DONE: u32 = 1 << 1;
const LOST: u32 = 1 << 2;
const FRAGILE: u32 = 1 << 3;
const COMPLETE: u32 = 1 << 4;
const FLAGS: u32 = OPEN | DONE | LOST | FRAGILE | COMPLETE;

const RESTORED: u32 = 1 << 0;
const OWES_WAIT: u32 = 1 << 1;

/// In every format, since the first release calls anything shorter damaged, whatever its version.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Counters {
    epoch: U64,
    token_limit: U64,
    next_session: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Standing {
    writes: U64,
    receipt_key: U128,
    longest_lease_ms: U32,
    flags: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredEpoch {
    epoch: U64,
    writes: U64,
    next_session: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredSession {
    session: U64,
    key: U64,
    backup: U64,
    node: U32,
    lease_ms: U32,
    recall_timeout_ms: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredRecovery {
    session: U64,
    node: U32,
    backup: U32,
    flags: U32,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct NamedPage {
    epoch: U64,
    count: U64,
    marks: U32,
}

impl NamedPage {
    fn name(&self) -> PageName {
        PageName(self.epoch.get(), self.count.get())
    }
}

impl Record {
    /// Everything that a store keeps, end to end: the record, and then its pages.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.outline_bytes();
        for page in self.stored_pages() {
            bytes.append(&mut page.to_bytes(self.cluster));
        }
        bytes
    }

    /// Reads a record whole, or not at all.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self, Damage> {
        let outline = Outline::from_bytes(envelope::take_first(&mut bytes))?;
        let record =
            outline.fill(|_| (!bytes.is_empty()).then(|| envelope::take_first(&mut bytes)))?;
        if bytes.is_empty() { Ok(record) } else { Err(Damage::Inconsistent) }
    }

    /// The record with only the names of its pages.
    pub(super) fn outline_bytes(&self) -> Vec<u8> {
        let counters = Counters {
            epoch: self.epoch.into(),
            token_limit: self.token_limit.into(),
            next_session: self.next_session.into(),
        };
        let sessions: Vec<_> = self.sessions.iter().map(StoredSession::from).collect();
        let recoveries: Vec<_> = self.recoveries.iter().map(StoredRecovery::from).collect();
        let evicted = self.sessions.iter().filter(|it| it.evicted);
        let evicted: Vec<_> = evicted.map(|it| U64::new(it.session.get())).collect();
        let pages: Vec<_> = self.marks.iter().map(|page| NamedPage::from(&**page)).collect();
        let standing = Standing::from(self);
        let standing = Some(standing.as_bytes()).filter(|it| it.iter().any(|&byte| byte != 0));
        let line: Vec<_> = self.line.iter().map(StoredEpoch::from).collect();
        let labels = labels::to_bytes(&self.labels);
        let namings = self.namings.iter().map(|(id, &naming)| [id.get(), naming].map(U64::new));
        let namings = Vec::from_iter(namings);
        let banned = Vec::from_iter(self.banned.iter().copied().map(U32::new));
        let sections = [
            (SESSIONS, sessions.as_bytes()),
            (RECOVERIES, recoveries.as_bytes()),
            (EVICTED, evicted.as_bytes()),
            (PAGES, pages.as_bytes()),
            (STANDING, standing.unwrap_or_default()),
            (LINE, line.as_bytes()),
            (LABELS, &labels),
            (NAMINGS, namings.as_bytes()),
            (BANNED, banned.as_bytes()),
        ];
        envelope::seal(MAGIC, self.cluster, counters.as_bytes(), &sections)
    }

    /// A server relies on an id naming one session for ever, on a node having one at a time, on
    /// a version naming one page for ever, and on the line leading up to this epoch.
    fn adds_up(&self) -> bool {
        let (mut ids, mut nodes, mut names) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let mut is_sound = |id: SessionId| id.get() < self.next_session && ids.insert(id);
        self.sessions.iter().all(|it| is_sound(it.session) && nodes.insert(it.node))
            && self.recoveries.iter().all(|it| is_sound(it.session))
            && self.line.len() <= PAST_EPOCHS_MAX
            && self.line.iter().map(|it| it.epoch).chain([self.epoch]).is_sorted_by(|a, b| a < b)
            && self.stored_pages().all(|page| {
                page.version.0 <= self.epoch
                    && names.insert(page.name())
                    && page.marks.iter().all(|it| it.from.get() < self.next_session)
            })
    }
}

/// A record, or one of its parts in etcd, whose pages have not been read. It need not add up.
pub struct Outline {
    /// Without its marks.
    pub record: Record,
    pub pages: Vec<NamedPage>,
}

impl Outline {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Damage> {
        let (head, rest) = envelope::open(MAGIC, bytes)?;
        let (counters, rest) = Counters::ref_from_prefix(rest).map_err(|_| Damage::Checksum)?;
        let [sessions, recoveries, evicted, pages, standing, line, labels, namings, banned] =
            if head.format == FORMAT {
                let tags =
                    [SESSIONS, RECOVERIES, EVICTED, PAGES, STANDING, LINE, LABELS, NAMINGS, BANNED];
                envelope::sections(rest, tags)?
            } else {
                let length =
                    (head.length.get() as usize).saturating_mul(size_of::<StoredSession>());
                let (sessions, recoveries) =
                    rest.split_at_checked(length).ok_or(Damage::Inconsistent)?;
                [sessions, recoveries, &[], &[], &[], &[], &[], &[], &[]]
            };
        let standing = match standing {
            [] => Standing::new_zeroed(),
            bytes => Standing::read_from_bytes(bytes).map_err(|_| Damage::Inconsistent)?,
        };
        if standing.flags.get() & !(RESTORED | OWES_WAIT) != 0 {
            return Err(Damage::Flags(standing.flags.get()));
        }
        let mut evicted: BTreeSet<_> = entries::<U64>(evicted)?.iter().map(|it| it.get()).collect();
        let session = |stored: &StoredSession| stored.entry(evicted.remove(&stored.session.get()));
        let record = Record {
            cluster: head.cluster.get(),
            epoch: counters.epoch.get(),
            token_limit: counters.token_limit.get(),
            next_session: counters.next_session.get(),
            writes: standing.writes.get(),
            receipt_key: standing.receipt_key.get(),
            restored: standing.flags.get() & RESTORED != 0,
            owes_wait: standing.flags.get() & OWES_WAIT != 0,
            longest_lease: match head.format.get() {
                FORMAT => Duration::from_millis(standing.longest_lease_ms.get().into()),
                _ => LEASE_MAX,
            },
            line: entries(line)?.iter().map(StoredEpoch::entry).collect(),
            sessions: entries(sessions)?.iter().map(session).collect::<Result<_, _>>()?,
            recoveries: entries(recoveries)?
                .iter()
                .map(StoredRecovery::entry)
                .collect::<Result<_, _>>()?,
            labels: labels::from_bytes(labels)?,
            namings: entries::<[U64; 2]>(namings)?
                .iter()
                .map(|[session, naming]| (SessionId::new(session.get()), naming.get()))
                .collect(),
            banned: entries::<U32>(banned)?.iter().map(|node| node.get()).collect(),
            ..Record::default()
        };
        let pages = entries::<NamedPage>(pages)?;
        let fits =
            |page: &NamedPage| page.marks.get() as usize <= RECORDED_MARKS_MAX / MARK_PAGES_MAX;
        if !evicted.is_empty() || pages.len() > MARK_PAGES_MAX || !pages.iter().all(fits) {
            return Err(Damage::Inconsistent);
        }
        Ok(Self { record, pages: pages.into() })
    }

    /// The pages that the store must have.
    pub fn stored_pages(&self) -> impl Iterator<Item = PageName> {
        self.pages.iter().filter(|page| page.marks != 0).map(NamedPage::name)
    }

    /// Makes the whole record. `find` is asked for each of the stored pages in turn.
    pub fn fill<'a>(
        self,
        mut find: impl FnMut(PageName) -> Option<&'a [u8]>,
    ) -> Result<Record, Damage> {
        let Self { mut record, pages } = self;
        for page in pages {
            let name = page.name();
            record.marks.push(Arc::new(match page.marks.get() as usize {
                0 => MarkPage { version: (name.0, name.1), ..MarkPage::default() },
                count => {
                    let bytes = find(name).ok_or(Damage::MissingPage(name))?;
                    MarkPage::from_bytes(bytes, record.cluster, name, count)?
                }
            }));
        }
        if record.adds_up() { Ok(record) } else { Err(Damage::Inconsistent) }
    }
}

impl From<&MarkPage> for NamedPage {
    fn from(page: &MarkPage) -> Self {
        let (epoch, count) = page.version;
        Self { epoch: epoch.into(), count: count.into(), marks: (page.marks.len() as u32).into() }
    }
}

impl From<&Record> for Standing {
    fn from(record: &Record) -> Self {
        let flags = RESTORED * u32::from(record.restored) + OWES_WAIT * u32::from(record.owes_wait);
        Self {
            writes: record.writes.into(),
            receipt_key: record.receipt_key.into(),
            longest_lease_ms: (record.longest_lease.as_millis() as u32).into(),
            flags: flags.into(),
        }
    }
}

impl From<&PastEpoch> for StoredEpoch {
    fn from(&PastEpoch { epoch, writes, next_session }: &PastEpoch) -> Self {
        Self { epoch: epoch.into(), writes: writes.into(), next_session: next_session.into() }
    }
}

impl StoredEpoch {
    fn entry(&self) -> PastEpoch {
        let [epoch, writes, next_session] =
            [self.epoch, self.writes, self.next_session].map(U64::get);
        PastEpoch { epoch, writes, next_session }
    }
}

impl From<&SessionEntry> for StoredSession {
    fn from(entry: &SessionEntry) -> Self {
        let milliseconds = |duration: Duration| (duration.as_millis() as u32).into();
        Self {
            session: entry.session.get().into(),
            key: entry.key.into(),
            backup: entry.backup.to_word().into(),
            node: entry.node.into(),
            lease_ms: milliseconds(entry.lease),
            recall_timeout_ms: milliseconds(entry.recall_timeout.unwrap_or_default()),
        }
    }
}

impl StoredSession {
    fn entry(&self, evicted: bool) -> Result<SessionEntry, Damage> {
        let duration = |milliseconds: U32| Duration::from_millis(milliseconds.get().into());
        Ok(SessionEntry {
            session: SessionId::new(self.session.get()),
            node: self.node.get(),
            key: self.key.get(),
            backup: Backup::from_word(self.backup.get()).ok_or(Damage::Inconsistent)?,
            lease: duration(self.lease_ms),
            recall_timeout: Some(duration(self.recall_timeout_ms)).filter(|it| !it.is_zero()),
            evicted,
        })
    }
}

impl From<&RecoveryEntry> for StoredRecovery {
    fn from(entry: &RecoveryEntry) -> Self {
        let bits = [
            (entry.open, OPEN),
            (entry.done, DONE),
            (entry.lost, LOST),
            (entry.fragile, FRAGILE),
            (entry.complete, COMPLETE),
        ];
        Self {
            session: entry.session.get().into(),
            node: entry.node.into(),
            backup: entry.backup.unwrap_or(0).into(),
            flags: bits.iter().filter(|(set, _)| *set).map(|(_, bit)| bit).sum::<u32>().into(),
        }
    }
}

impl StoredRecovery {
    fn entry(&self) -> Result<RecoveryEntry, Damage> {
        if self.flags.get() & !FLAGS != 0 {
            return Err(Damage::Flags(self.flags.get()));
        }
        let has = |bit| self.flags.get() & bit != 0;
        Ok(RecoveryEntry {
            session: SessionId::new(self.session.get()),
            node: self.node.get(),
            backup: Some(self.backup.get()).filter(|&node| node != 0),
            open: has(OPEN),
            done: has(DONE),
            lost: has(LOST),
            fragile: has(FRAGILE),
            complete: has(COMPLETE),
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::model::{ByteRange, LockId};
    use crate::record::Mark;

    pub fn page(count: u64, marks: u64) -> Arc<MarkPage> {
        let mark = |it| Mark {
            from: SessionId::new(16),
            lock: LockId::pair(count, it),
            range: ByteRange::WHOLE,
        };
        let (provisional, marks) = (marks as usize / 2, (0..marks).map(mark).collect());
        Arc::new(MarkPage { version: (5, count), marks, provisional })
    }

    /// Changes an envelope as a release that wrote it so would have.
    fn resealed(bytes: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut bytes = bytes[..bytes.len() - 4].to_vec();
        change(&mut bytes);
        let length = bytes.len() as u32 + 4;
        bytes[12..16].copy_from_slice(&length.to_le_bytes());
        bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn sample() -> Record {
        let session = SessionEntry {
            session: SessionId::new(7),
            node: 1,
            key: 0xfeed,
            backup: Backup::Node(2),
            lease: Duration::from_secs(3),
            recall_timeout: Some(Duration::from_millis(1500)),
            evicted: true,
        };
        let plain = SessionEntry {
            backup: Backup::WriteThrough,
            recall_timeout: None,
            evicted: false,
            ..session
        };
        let recovery = |bits: u32| RecoveryEntry {
            session: SessionId::new(bits.into()),
            node: 3,
            backup: Some(bits).filter(|&node| node != 0),
            open: bits & 1 != 0,
            done: bits & 2 != 0,
            lost: bits & 4 != 0,
            fragile: bits & 8 != 0,
            complete: bits & 16 != 0,
        };
        Record {
            cluster: 0x0123_4567_89ab_cdef_0011_2233_4455_6677,
            epoch: 5,
            token_limit: 1 << 40,
            next_session: 99,
            writes: 41,
            receipt_key: 0xc0ffee,
            restored: true,
            owes_wait: false,
            longest_lease: Duration::from_secs(20),
            line: [1, 3]
                .map(|epoch| PastEpoch { epoch, writes: 10 * epoch, next_session: 8 })
                .into(),
            sessions: vec![session, SessionEntry { session: SessionId::new(20), node: 2, ..plain }],
            recoveries: [0, 1, 2, 4, 8, 16].map(recovery).into(),
            labels: [(session.session, crate::model::Label::of("é", 7, "b"))].into(),
            namings: [(SessionId::new(1), 3), (session.session, u64::MAX)].into(),
            banned: [4, 9].into(),
            marks: vec![page(1, 3), Arc::default(), page(2, 0), page(3, 3)],
            standby: None,
        }
    }

    #[test]
    fn a_record_reads_back_whole() {
        for record in [sample(), Record { restored: false, owes_wait: true, ..sample() }] {
            assert_eq!(Record::from_bytes(&record.to_bytes()), Ok(record));
        }
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        let bytes = sample().to_bytes();
        for index in 0..bytes.len() {
            assert!(Record::from_bytes(&bytes[..index]).is_err(), "cut at {index}");
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[index] ^= 1 << bit;
                assert!(Record::from_bytes(&flipped).is_err(), "bit {bit} of byte {index}");
            }
        }
    }

    #[test]
    fn entries_that_collide_now_or_later_or_exceed_a_limit_are_refused() {
        let changes: [fn(&mut Record); 14] = [
            |it| it.next_session = it.sessions[1].session.get(),
            |it| it.recoveries[0].session = SessionId::new(it.next_session),
            |it| it.sessions[0].session = it.sessions[1].session,
            |it| it.recoveries[0].session = it.recoveries[1].session,
            |it| it.recoveries[0].session = it.sessions[0].session,
            |it| it.sessions[0].node = it.sessions[1].node,
            |it| it.marks[1] = it.marks[0].clone(),
            |it| it.epoch -= 1,
            |it| it.line.reverse(),
            |it| it.line[1].epoch = it.epoch,
            |it| {
                it.epoch = PAST_EPOCHS_MAX as u64 + 1;
                it.line = (0..it.epoch).map(|epoch| PastEpoch { epoch, ..it.line[0] }).collect();
            },
            |it| Arc::make_mut(&mut it.marks[0]).marks[0].from = SessionId::new(it.next_session),
            |it| it.marks.resize(MARK_PAGES_MAX + 1, Arc::default()),
            |it| it.marks[0] = page(1, (RECORDED_MARKS_MAX / MARK_PAGES_MAX) as u64 + 1),
        ];
        for change in changes {
            let mut record = sample();
            change(&mut record);
            assert_eq!(Record::from_bytes(&record.to_bytes()), Err(Damage::Inconsistent));
        }
    }

    #[test]
    fn what_a_later_release_adds_is_told_from_damage() {
        let (labels, namings, banned) = Default::default();
        let record = Record { marks: vec![page(1, 3)], labels, namings, banned, ..sample() };
        let (outline, page) = (record.outline_bytes(), record.marks[0].to_bytes(record.cluster));
        let read = |outline: &[u8], page: &[u8]| Record::from_bytes(&[outline, page].concat());
        let section = |it: &mut Vec<u8>| it.extend([99, 0, 0, 0, 1, 0, 0, 0, 42]);
        assert_eq!(read(&resealed(&outline, section), &page), Err(Damage::Section(99)));
        assert_eq!(read(&outline, &resealed(&page, section)), Err(Damage::Section(99)));
        assert_eq!(read(&resealed(&outline, |it| it[8] = 3), &[]), Err(Damage::Version(3)));
        assert_eq!(read(&outline, &resealed(&page, |it| it[8] = 3)), Err(Damage::Version(3)));
        let first_flags = 56 + 8 + 2 * size_of::<StoredSession>() + 8 + 16;
        let flagged = resealed(&outline, |it| it[first_flags] = 32);
        assert_eq!(read(&flagged, &page), Err(Damage::Flags(32)));
        let standing_flags = outline.len() - 4 - 2 * size_of::<StoredEpoch>() - 8 - 4;
        let flagged = resealed(&outline, |it| it[standing_flags] = 4);
        assert_eq!(read(&flagged, &page), Err(Damage::Flags(4)));
    }

    #[test]
    fn a_repeated_section_and_the_eviction_of_no_session_are_refused() {
        let eviction =
            |it: &mut Vec<u8>| it.extend([3, 0, 0, 0, 8, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0]);
        for record in [sample(), Record::default()] {
            let bytes = resealed(&record.outline_bytes(), eviction);
            assert_eq!(Outline::from_bytes(&bytes).err(), Some(Damage::Inconsistent));
        }
    }

    #[test]
    fn only_the_page_that_is_named_will_do() {
        let record = Record { marks: vec![page(1, 3)], ..sample() };
        let own = record.cluster;
        for (page, cluster) in [(page(2, 3), own), (page(1, 2), own), (page(1, 3), own + 1)] {
            let bytes = [record.outline_bytes(), page.to_bytes(cluster)].concat();
            assert_eq!(Record::from_bytes(&bytes), Err(Damage::WrongPage(PageName(5, 1))));
        }
    }
}

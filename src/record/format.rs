//! The record's bytes: a header, the entries, and a CRC-32 of both. `docs/architecture.md` has
//! the layout. Every later release must be able to read it.

use std::collections::BTreeSet;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Record, RecoveryEntry, SessionEntry};
use crate::model::{Backup, SessionId};

const MAGIC: [u8; 8] = *b"HEIRLREC";
const VERSION: u32 = 1;

const OPEN: u32 = 1 << 0;
const DONE: u32 = 1 << 1;
const LOST: u32 = 1 << 2;
const FRAGILE: u32 = 1 << 3;

/// Why some bytes are not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is not a Heirlock record")]
    Foreign,
    #[error("it is cut short or its checksum does not match")]
    Checksum,
    #[error("it has format version {0}, which needs a later release of Heirlock")]
    Version(u32),
    #[error("its contents do not add up")]
    Inconsistent,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    sessions: U32,
    cluster: U128,
    epoch: U64,
    token_limit: U64,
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

impl Record {
    pub fn to_bytes(&self) -> Vec<u8> {
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            sessions: (self.sessions.len() as u32).into(),
            cluster: self.cluster.into(),
            epoch: self.epoch.into(),
            token_limit: self.token_limit.into(),
            next_session: self.next_session.into(),
        };
        let mut bytes = header.as_bytes().to_vec();
        for session in &self.sessions {
            bytes.extend_from_slice(StoredSession::from(session).as_bytes());
        }
        for recovery in &self.recoveries {
            bytes.extend_from_slice(StoredRecovery::from(recovery).as_bytes());
        }
        bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads a record whole, or not at all.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Damage> {
        Self::part_from_bytes(bytes)?.checked()
    }

    /// A server relies on an id naming one session for ever, and on a node having one at a time.
    pub(super) fn checked(self) -> Result<Self, Damage> {
        let (mut ids, mut nodes) = (BTreeSet::new(), BTreeSet::new());
        let mut is_sound = |id: SessionId| id.get() < self.next_session && ids.insert(id);
        let adds_up = self.sessions.iter().all(|it| is_sound(it.session) && nodes.insert(it.node))
            && self.recoveries.iter().all(|it| is_sound(it.session));
        if adds_up { Ok(self) } else { Err(Damage::Inconsistent) }
    }

    /// Reads what may be only some of a record, and so need not add up.
    pub(super) fn part_from_bytes(bytes: &[u8]) -> Result<Self, Damage> {
        if !bytes.iter().zip(MAGIC).all(|(&found, expected)| found == expected) {
            return Err(Damage::Foreign);
        }
        let (content, checksum) = bytes.split_last_chunk().ok_or(Damage::Checksum)?;
        if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
            return Err(Damage::Checksum);
        }
        let (header, rest) = Header::ref_from_prefix(content).map_err(|_| Damage::Checksum)?;
        if header.version != VERSION {
            return Err(Damage::Version(header.version.get()));
        }
        let count = header.sessions.get() as usize;
        let (sessions, rest) = <[StoredSession]>::ref_from_prefix_with_elems(rest, count)
            .map_err(|_| Damage::Inconsistent)?;
        let recoveries =
            <[StoredRecovery]>::ref_from_bytes(rest).map_err(|_| Damage::Inconsistent)?;
        Ok(Self {
            cluster: header.cluster.get(),
            epoch: header.epoch.get(),
            token_limit: header.token_limit.get(),
            next_session: header.next_session.get(),
            sessions: sessions.iter().map(SessionEntry::try_from).collect::<Result<_, _>>()?,
            recoveries: recoveries.iter().map(RecoveryEntry::from).collect(),
            marks: Vec::new(),
        })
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

impl TryFrom<&StoredSession> for SessionEntry {
    type Error = Damage;

    fn try_from(stored: &StoredSession) -> Result<Self, Damage> {
        let duration = |milliseconds: U32| Duration::from_millis(milliseconds.get().into());
        Ok(Self {
            session: SessionId::new(stored.session.get()),
            node: stored.node.get(),
            key: stored.key.get(),
            backup: Backup::from_word(stored.backup.get()).ok_or(Damage::Inconsistent)?,
            lease: duration(stored.lease_ms),
            recall_timeout: Some(duration(stored.recall_timeout_ms)).filter(|it| !it.is_zero()),
            evicted: false,
        })
    }
}

impl From<&RecoveryEntry> for StoredRecovery {
    fn from(entry: &RecoveryEntry) -> Self {
        let bits =
            [(entry.open, OPEN), (entry.done, DONE), (entry.lost, LOST), (entry.fragile, FRAGILE)];
        Self {
            session: entry.session.get().into(),
            node: entry.node.into(),
            backup: entry.backup.unwrap_or(0).into(),
            flags: bits.iter().filter(|(set, _)| *set).map(|(_, bit)| bit).sum::<u32>().into(),
        }
    }
}

impl From<&StoredRecovery> for RecoveryEntry {
    fn from(stored: &StoredRecovery) -> Self {
        let has = |bit| stored.flags.get() & bit != 0;
        Self {
            session: SessionId::new(stored.session.get()),
            node: stored.node.get(),
            backup: Some(stored.backup.get()).filter(|&node| node != 0),
            open: has(OPEN),
            done: has(DONE),
            lost: has(LOST),
            fragile: has(FRAGILE),
            complete: false,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn sample() -> Record {
        let session = SessionEntry {
            session: SessionId::new(7),
            node: 1,
            key: 0xfeed,
            backup: Backup::Node(2),
            lease: Duration::from_secs(3),
            recall_timeout: Some(Duration::from_millis(1500)),
            evicted: false,
        };
        let plain = SessionEntry { backup: Backup::WriteThrough, recall_timeout: None, ..session };
        let recovery = |bits: u32| RecoveryEntry {
            session: SessionId::new(bits.into()),
            node: 3,
            backup: Some(bits).filter(|&node| node != 0),
            open: bits & 1 != 0,
            done: bits & 2 != 0,
            lost: bits & 4 != 0,
            fragile: bits & 8 != 0,
            complete: false,
        };
        Record {
            cluster: 0x0123_4567_89ab_cdef_0011_2233_4455_6677,
            epoch: 5,
            token_limit: 1 << 40,
            next_session: 99,
            sessions: vec![session, SessionEntry { session: SessionId::new(20), node: 2, ..plain }],
            recoveries: [0, 1, 2, 4, 8].map(recovery).into(),
            marks: Vec::new(),
        }
    }

    #[test]
    fn a_record_reads_back_whole() {
        assert_eq!(Record::from_bytes(&sample().to_bytes()), Ok(sample()));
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
    fn entries_that_collide_now_or_with_a_later_join_are_refused() {
        let changes: [fn(&mut Record); 6] = [
            |it| it.next_session = it.sessions[1].session.get(),
            |it| it.recoveries[0].session = SessionId::new(it.next_session),
            |it| it.sessions[0].session = it.sessions[1].session,
            |it| it.recoveries[0].session = it.recoveries[1].session,
            |it| it.recoveries[0].session = it.sessions[0].session,
            |it| it.sessions[0].node = it.sessions[1].node,
        ];
        for change in changes {
            let mut record = sample();
            change(&mut record);
            assert_eq!(Record::from_bytes(&record.to_bytes()), Err(Damage::Inconsistent));
        }
    }

    #[test]
    fn a_later_format_is_told_from_damage() {
        let mut bytes = sample().to_bytes();
        bytes.truncate(bytes.len() - 4);
        bytes[8] = 2;
        bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
        assert_eq!(Record::from_bytes(&bytes), Err(Damage::Version(2)));
    }
}

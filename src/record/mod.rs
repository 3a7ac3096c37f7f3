//! What a server must remember across a restart (R1). Locks are not part of it.

mod damage;
mod envelope;
#[cfg(feature = "etcd")]
pub mod etcd;
pub(crate) mod etcd_config;
mod file;
mod format;
mod labels;
mod page;

pub use damage::Damage;
pub use etcd_config::EtcdConfig;
pub use file::{FileStore, OpenError, StoredSpace};
pub use labels::stored_bytes as label_bytes;
pub use page::PageName;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{Backup, ByteRange, ClusterId, Epoch, Label, Life, LockId, NodeId, SessionId};

/// The durable state of a cluster. Each write replaces all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Chosen at random when the record is first made.
    pub cluster: ClusterId,
    /// The epoch of the server that wrote it.
    pub epoch: Epoch,
    /// No token at or above this one has been granted.
    pub token_limit: u64,
    /// No session has this id or a higher one.
    pub next_session: u64,
    /// Rises with every write, across epochs too, so no two versions of a record share it.
    pub writes: u64,
    /// Seals the receipts that clients get for those writes. Zero until a server has drawn it.
    pub receipt_key: u128,
    /// It is an old copy, so nothing that it says of sessions can be trusted (R8). The next start
    /// acts on this and clears it.
    pub restored: bool,
    /// Sessions from before a restore may still trust their locks, so a start has to outwait them.
    pub owes_wait: bool,
    /// No session has had a longer one in this epoch, or may get one.
    pub longest_lease: Duration,
    /// The epochs that led to this one, oldest first, with no gap. A restore empties it.
    pub line: Vec<PastEpoch>,
    pub sessions: Vec<SessionEntry>,
    /// The failures that are open, have marks, or await an operator's acknowledgement.
    pub recoveries: Vec<RecoveryEntry>,
    /// Of live sessions, as far as there is room.
    pub labels: BTreeMap<SessionId, Label>,
    /// Of the sessions and failures that have a backup under a number (B8).
    pub namings: BTreeMap<SessionId, u64>,
    pub banned: BTreeSet<NodeId>,
    /// The failures' marks, in pages by number.
    /// One write brings at most `MARK_PAGES_PER_WRITE_MAX` pages that the last durable one lacked.
    pub marks: Vec<Arc<MarkPage>>,
    /// The standby that may take over with its table (R7). etcd has it in a key of its own, which
    /// guards the takeover, so it is never read back.
    pub standby: Option<Life>,
}

impl Record {
    /// Whether it has no session and no failure, and so no mark.
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.recoveries.is_empty()
    }

    /// Has the next start take this for an old copy (R8).
    pub fn declare_restored(&mut self) {
        (self.restored, self.standby, self.writes) = (true, None, self.writes.saturating_add(1));
    }
}

/// How far an earlier epoch had got when the next one began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PastEpoch {
    pub epoch: Epoch,
    pub writes: u64,
    pub next_session: u64,
}

/// Some marks. A page is written only when it changes, so marks cost a join nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MarkPage {
    /// Names these contents for ever: the epoch that made them, and a count within it.
    pub version: (Epoch, u64),
    pub marks: Vec<Mark>,
    /// How many of them, at the end, are provisional.
    pub provisional: usize,
}

/// What a recorded mark is worth to a later server (R4).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MarkKind {
    /// Its lock awaits the backup, which may have dealt with it since. It stands unless the backup
    /// vouches for that.
    Provisional,
    /// It stands.
    Firm,
}

/// One failure's mark on a lock's bytes. A page may still have marks of a failure that the record has
/// forgotten; those mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub from: SessionId,
    pub lock: LockId,
    pub range: ByteRange,
}

/// A live session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionEntry {
    pub session: SessionId,
    pub node: NodeId,
    /// What its connections must present.
    pub key: u64,
    pub backup: Backup,
    /// In whole milliseconds.
    pub lease: Duration,
    /// How long it may leave a recall unanswered, in whole milliseconds.
    pub recall_timeout: Option<Duration>,
    /// Its lease is renewed no more.
    pub evicted: bool,
}

/// A failed session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecoveryEntry {
    pub session: SessionId,
    pub node: NodeId,
    pub backup: Option<NodeId>,
    /// The recovery period has not ended.
    pub open: bool,
    /// The backup has said `done`.
    pub done: bool,
    /// It has marks that nobody can name, and no operator has acknowledged that (R4).
    pub lost: bool,
    /// It has firm marks that the record does not have as such.
    pub fragile: bool,
    /// The record has every mark that it has left, of one kind or the other.
    pub complete: bool,
}

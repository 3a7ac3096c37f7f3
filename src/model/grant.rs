//! The two answers to a request.

use std::fmt;

use super::{ByteRange, LockId, Mode, SessionId, Token};

/// A lock's value block.
pub type Value = [u8; 32];

/// A request or a claim was granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The lock.
    pub lock: LockId,
    /// The bytes granted: those asked for, and as many of the desired ones as were free. For a
    /// claim, from the first byte inherited to the last.
    pub range: ByteRange,
    /// The mode now held. For a claim it is the failed session's mode. Where the bytes differ, it
    /// is the weakest.
    pub mode: Mode,
    /// The hold's fencing token.
    pub token: Token,
    /// For a claim, the failed session whose hold this was.
    pub inherited_from: Option<SessionId>,
    /// The lock is marked: storage may lack a failed writer's data for it.
    pub unrecovered: bool,
    /// A restarted server took this claim on trust.
    pub unverified: bool,
    /// The server has lost track of which locks are marked, and this may be one.
    pub suspect: bool,
    /// The value block, if it was asked for and is valid.
    pub value: Option<Value>,
}

/// Some bytes of a grant whose bytes are not all alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The bytes.
    pub range: ByteRange,
    /// The mode now held there. None where a claim came too late: write nothing there, and report
    /// the loss.
    pub mode: Option<Mode>,
    /// Storage may lack a failed writer's data for these bytes.
    pub unrecovered: bool,
}

impl Grant {
    /// All of it, as one extent.
    pub fn extent(&self) -> Extent {
        Extent { range: self.range, mode: Some(self.mode), unrecovered: self.unrecovered }
    }
}

/// Why a request, a claim or a backup's verdict was not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// A no-wait request would have had to queue.
    WouldBlock = 1,
    /// The upgrade would wait for a session that waits for it. Release, then ask again.
    Deadlock,
    /// The request was withdrawn.
    Cancelled,
    /// The server's or the session's limit on locks or waiting requests is reached.
    Limit,
    /// This node is not the backup that the session named.
    NotBackup,
    /// The failed session had released the lock. Drop the copy.
    NotHeld,
    /// The lock has been handed on. Do not write the copy; report the loss.
    TooLate,
    /// The session that a verdict names has not failed.
    NotFailed,
    /// The request's timeout ran out.
    Timeout,
    /// The cluster has never had the session that a claim or a verdict names. A node's number is none.
    UnknownSession,
    /// The claim overlaps another on that session without being equal. Claim only the other bytes.
    Overlap,
}

impl Refusal {
    /// Those that a server sends.
    pub(crate) const ALL: [Self; 10] = [
        Self::WouldBlock,
        Self::Deadlock,
        Self::Cancelled,
        Self::Limit,
        Self::NotBackup,
        Self::NotHeld,
        Self::TooLate,
        Self::NotFailed,
        Self::Timeout,
        Self::UnknownSession,
    ];

    /// The word that the commands print, such as `would-block`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::WouldBlock => "would-block",
            Self::Deadlock => "deadlock",
            Self::Cancelled => "cancelled",
            Self::Limit => "limit",
            Self::NotBackup => "not-backup",
            Self::NotHeld => "not-held",
            Self::TooLate => "too-late",
            Self::NotFailed => "not-failed",
            Self::Timeout => "timeout",
            Self::UnknownSession => "unknown-session",
            Self::Overlap => "overlap",
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl std::error::Error for Refusal {}

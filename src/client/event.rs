//! What a [`Connection`](super::Connection) tells its host.

use super::Error;
use crate::model::{
    Backup, ByteRange, Extent, Grant, LockId, LockState, Member, Mode, NodeId, Refusal, SessionId,
};

/// An answer or a notice. Every request and claim gets exactly one `Granted` or `Refused`, unless
/// the session ends first; `Closed` or `Lost` is the last event.
///
/// `context` repeats the number given with the request or release. `inherited_from` is set where
/// a claim or an inherited hold is meant. `range` is the one that was named, and in a recall the
/// bytes that are wanted.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Event {
    /// The session has joined and reaches every shard.
    #[non_exhaustive]
    Ready { node: NodeId, session: SessionId },
    /// The hold stands. Look at [`Grant::unrecovered`] and [`Grant::suspect`] before reading.
    ///
    /// `extents` is empty if all bytes of [`Grant::range`] are alike. Otherwise it says in order
    /// which are unrecovered, and for a claim which were inherited.
    #[non_exhaustive]
    Granted { grant: Grant, context: u64, range: ByteRange, extents: Box<[Extent]> },
    /// The request is over. A refused upgrade leaves the hold as it was.
    #[non_exhaustive]
    Refused {
        lock: LockId,
        inherited_from: Option<SessionId>,
        reason: Refusal,
        context: u64,
        range: ByteRange,
    },
    /// The request waits. Sent only if it [asked](super::Request::tell_queued), and perhaps twice.
    #[non_exhaustive]
    Queued { lock: LockId, inherited_from: Option<SessionId>, range: ByteRange },
    /// Someone wants this mode: flush, then release or downgrade to a mode that fits it.
    #[non_exhaustive]
    Recall { lock: LockId, inherited_from: Option<SessionId>, wanted: Mode, range: ByteRange },
    /// The server has a release that asked to be [confirmed](super::Release::confirm).
    #[non_exhaustive]
    Released { lock: LockId, inherited_from: Option<SessionId>, context: u64, range: ByteRange },
    /// The server has a downgrade that asked to be [confirmed](super::Release::confirm).
    #[non_exhaustive]
    Downgraded { lock: LockId, inherited_from: Option<SessionId>, context: u64, range: ByteRange },
    /// A session that named this node as its backup has failed. Repeated after each reconnect
    /// while its recovery is open or has marks. `naming` is as in
    /// [`Notice::NodeFailed`](super::Notice::NodeFailed).
    #[non_exhaustive]
    NodeFailed { node: NodeId, session: SessionId, naming: Option<u64> },
    /// The answer to [`done`](super::Connection::done).
    #[non_exhaustive]
    Done { session: SessionId, result: Result<(), Refusal> },
    /// The answer to [`give_up`](super::Connection::give_up).
    #[non_exhaustive]
    GaveUp { session: SessionId, result: Result<(), Refusal> },
    /// The change of backup is durable.
    #[non_exhaustive]
    BackupSet { backup: Backup },
    /// The server cannot name the locks that this session's failure marked. Repeated after each
    /// reconnect until an operator acknowledges it. Node 0 stands for a restore of its record.
    #[non_exhaustive]
    KnowledgeLost { node: NodeId, session: SessionId },
    /// The lease has run out by this side's count: stop using every lock. No grant is reported
    /// until `Resumed`.
    Jeopardy,
    /// The session lives, with all of its locks.
    Resumed,
    /// The session has closed cleanly.
    Closed,
    /// The session has failed, was abandoned, or never joined.
    Lost(Error),
    /// The answer to [`list_members`](super::Connection::list_members), by node.
    #[non_exhaustive]
    Members { result: Result<Vec<Member>, Error> },
    /// With [`watch_members`](super::Connection::watch_members): a session is there.
    #[non_exhaustive]
    MemberJoined { member: Member },
    /// It has another backup, or has published something else.
    #[non_exhaustive]
    MemberChanged { member: Member },
    /// It has closed or failed.
    #[non_exhaustive]
    MemberLeft { member: Member },
    /// With [`watch_backup`](super::Connection::watch_backup): this session's backup has no session.
    #[non_exhaustive]
    BackupAbsent { node: NodeId },
    /// It has one again.
    #[non_exhaustive]
    BackupPresent { node: NodeId },
    /// The answer to [`inspect`](super::Connection::inspect).
    #[non_exhaustive]
    Inspected { lock: LockId, result: Result<Box<LockState>, Error> },
}

//! What can go wrong for a client.

use std::sync::Arc;
use std::{fmt, io};

use crate::auth::KeyError;
use crate::model::{ByteRange, LockId, Mode, NodeId, Refusal};

/// Why a call failed, or why a session ended.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// A URL or a setting cannot be used.
    #[error("{0}")]
    Config(String),
    /// No server let the session join in time. The text is the last attempts' fate.
    #[error("cannot join: {0}; check that `heirlock serve` runs there, and its log")]
    Unreachable(String),
    /// Client and server could not show each other that they share a key, or every server is of
    /// [another cluster](crate::Config::cluster).
    #[error("cannot join {0}")]
    Denied(String),
    /// Another session of this node stayed alive for a whole lease.
    #[error("node-in-use: node {0} has a live session; stop it, or choose another number")]
    NodeInUse(NodeId),
    /// An operator keeps this node out.
    #[error("node {0} is banned; an operator can let it in with `heirlock admit {0}`")]
    Banned(NodeId),
    /// The server is of a release that cannot do this.
    #[error("the server is too old for this; upgrade it")]
    Unsupported,
    /// The session has failed, and its locks may be someone else's.
    #[error(
        "the session is lost, and its locks with it; write only with their old tokens, and connect again"
    )]
    Lost,
    /// The session is closing or has ended.
    #[error("the session is closing or has ended")]
    Closed,
    /// The server said no.
    #[error("refused: {0}")]
    Refused(Refusal),
    /// Client and server disagree about the protocol.
    #[error("protocol error: {0}")]
    Protocol(String),
    /// There is no hold to release or downgrade.
    #[error("lock {0} is not held")]
    NoHold(LockId),
    /// An earlier request on these bytes of the lock has not been answered.
    #[error("a request on lock {0} is still unanswered; wait for it, or cancel it")]
    RequestPending(LockId),
    /// An earlier change of backup has not been confirmed.
    #[error("a change of backup is still unconfirmed; wait for it")]
    BackupPending,
    /// A downgrade named a mode that the held one does not cover.
    #[error("{held} to {wanted} is no downgrade; ask for an upgrade instead")]
    NotADowngrade { held: Mode, wanted: Mode },
    /// An upgrade named a mode that is neither stronger nor weaker: PR and CW.
    #[error("{held} to {wanted} is no upgrade; downgrade to cr first")]
    NotAnUpgrade { held: Mode, wanted: Mode },
    /// Only a PW or EX guard can settle a lock or write its value block.
    #[error("this needs a pw or ex guard, not {0}; upgrade first")]
    NotAWriter(Mode),
    /// An upgrade took effect, but the lock is unrecovered or suspect.
    #[error("storage may lack a failed writer's data for lock {0}; repair it, then settle")]
    Unrecovered(LockId),
    /// The flush hook keeps failing, last with `cause`. The lock is still held, and the retries go on.
    #[error("cannot flush lock {lock}, so it is still held: {cause}")]
    #[non_exhaustive]
    FlushFailed { lock: LockId, cause: Arc<str> },
    /// The operating system refused something that the client cannot do without.
    #[error("{0}")]
    Io(Arc<io::Error>),
    /// The [`Client`](crate::Client) was made by this process's parent, before a `fork`.
    #[error("the session belongs to the parent process; connect again in this one")]
    Forked,
    /// A range has no bytes.
    #[error("the range {0} is empty; its end must be above its start")]
    EmptyRange(ByteRange),
    /// Only a guard on the whole lock can write its value block.
    #[error("this needs a guard on the whole lock, not on {0}")]
    NotWhole(ByteRange),
    /// A guard can be split only between two of its bytes.
    #[error("cannot split {range} at {at}; both parts must have some bytes")]
    #[non_exhaustive]
    NotWithin { range: ByteRange, at: u64 },
}

/// The same text, since this is what `?` in `main` prints, and a remedy for a bare refusal.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remedy = match self {
            Self::Refused(Refusal::Timeout) => {
                "; allow longer, or see with `heirlock status` and `heirlock locks` whether the \
                 server answers and who is in the way"
            }
            Self::Refused(Refusal::WouldBlock) => "; the lock is in use, so wait or try again",
            Self::Refused(Refusal::Deadlock) => "; give the lock up, then ask for it again",
            Self::Refused(Refusal::UnknownSession) => {
                "; name the session of the notice, not its node"
            }
            Self::Refused(Refusal::Limit) => {
                "; release some locks, or see the server's limits in `heirlock serve --help`"
            }
            Self::Refused(Refusal::Overlap) => "; claim only the bytes that no other claim has",
            _ => "",
        };
        write!(formatter, "{self}{remedy}")
    }
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        Self::Config(error.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

impl ByteRange {
    #[inline]
    pub(super) fn check(self) -> Result<(), Error> {
        if self.is_empty() { Err(Error::EmptyRange(self)) } else { Ok(()) }
    }
}

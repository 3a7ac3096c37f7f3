//! What a primary and its backup say to each other. The host gives them a form on its own wire.

use crate::model::{LockId, NodeId, SessionId};

/// From a primary. Send each once and in order. A gap is noticed, and ends the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call<W> {
    /// The primary's.
    pub session: SessionId,
    /// Tells the stream from the session's others, and is the number of its naming.
    pub naming: u64,
    /// Counts from 0 within the stream.
    pub number: u64,
    /// What the backup is to do.
    pub order: Order<W>,
}

/// What a [`Call`] asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order<W> {
    /// Start afresh with no copies, if you are this node.
    Open(NodeId),
    /// Lay these over the lock's copy.
    Keep(LockId, W),
    /// Storage has the rest, so these are the whole copy now.
    Replace(LockId, W),
    /// Storage has it all.
    Drop(LockId),
}

/// From a backup: it has done a call, and all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// As in the call.
    pub naming: u64,
    /// As in the call.
    pub number: u64,
    /// How many bytes the primary may have unflushed.
    pub room: usize,
}

/// Why a backup has not done a call. The primary's host [breaks](super::Primary::break_stream) the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Declined {
    #[error("this is node {own}, not {wanted}; check the address")]
    OtherNode { own: NodeId, wanted: NodeId },
    #[error("the backup has no valid session, so it could not claim")]
    CannotClaim,
    #[error("the backup is leaving")]
    Resigned,
    #[error("the backup has been told that the session has failed")]
    Sealed,
    #[error("that stream is not open, or a call is missing from it")]
    Gap,
    #[error("the backup has no room for more")]
    Full,
}

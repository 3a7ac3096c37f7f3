//! The numbers that name nodes, sessions, grants and servers.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

/// A cluster member. Zero names no node.
pub type NodeId = u32;

/// Temporary nodes are numbered from here up, out of the way of numbers that people choose.
pub const TEMPORARY_NODES: NodeId = 0xf000_0000;

/// No session has this node. A failure that names it stands for a restore of the record (R8).
pub const RESTORE_NODE: NodeId = 0;

/// Tells one cluster's record from another's.
pub type ClusterId = u128;

/// Rises at every start of a server.
pub type Epoch = u64;

/// A random number for one spell in which a standby follows the active server without a break.
pub type Life = u64;

macro_rules! decimal_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            /// Wraps a number that came from [`get`](Self::get).
            pub const fn new(number: u64) -> Self {
                Self(number)
            }

            /// The number, for storing or sending.
            pub const fn get(self) -> u64 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}

decimal_id! {
    /// One life of a node, from joining until it closes or fails. Never reused.
    SessionId
}

decimal_id! {
    /// A 63-bit fencing token, greater than every earlier token of the same lock.
    ///
    /// Send it with each read and write, and let storage refuse a write whose token is lower
    /// than one it has seen: a lease alone cannot stop a paused process.
    Token
}

/// Who has a session's unflushed writes if it fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backup {
    /// Nobody. Locks that it held for writing are marked as unrecovered and handed on at once.
    #[default]
    None,
    /// This node, which goes first on those locks. A node with a journal may name itself.
    Node(NodeId),
    /// There are no unflushed writes, so a failure leaves nothing to recover and no mark.
    WriteThrough,
}

impl Backup {
    const WRITE_THROUGH_WORD: u64 = 1 << 32;

    /// The backup node, if one is named.
    pub fn node(self) -> Option<NodeId> {
        match self {
            Self::Node(node) => Some(node),
            _ => None,
        }
    }

    /// The form that frames and the record share.
    pub(crate) fn to_word(self) -> u64 {
        match self {
            Self::None => 0,
            Self::Node(node) => node.into(),
            Self::WriteThrough => Self::WRITE_THROUGH_WORD,
        }
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        match word {
            0 => Some(Self::None),
            Self::WRITE_THROUGH_WORD => Some(Self::WriteThrough),
            node => node.try_into().ok().map(Self::Node),
        }
    }
}

//! The bytes that RDMA adds to the protocol.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const MAGIC: [u8; 4] = *b"HLR1";
/// The smallest MTU that InfiniBand has.
const MESSAGE_BYTES_MIN: usize = 256;

/// The private data of a connection's request and of its acceptance.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Terms {
    magic: [u8; 4],
    /// Which thread the connection is for. A queue pair is tied to its thread's completion queue
    /// from the start, so this cannot wait for the `Hello`.
    pub route: U16,
    /// The longest message that the sender of these terms takes.
    pub message_bytes: U16,
}

impl Terms {
    pub fn new(route: usize, message_bytes: usize) -> Self {
        let [route, message_bytes] = [route, message_bytes].map(|it| U16::new(it as u16));
        Self { magic: MAGIC, route, message_bytes }
    }

    /// Private data may arrive padded.
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let (terms, _) = Self::read_from_prefix(private_data).ok()?;
        let is_usable = usize::from(terms.message_bytes.get()) >= MESSAGE_BYTES_MIN;
        (terms.magic == MAGIC && is_usable).then_some(terms)
    }
}

/// Starts every message. It is not immediate data, which iWARP cannot send.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// How many more messages the receiver of this one may send.
    pub credits: u8,
    /// Not zero if the sender has more bytes waiting, and could use more credits.
    pub more: u8,
}

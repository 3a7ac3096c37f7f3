//! The calls and their answers, and how they look on the wire.

use std::io;

use bytes::Bytes;
use heirlock::{NodeId, SessionId, Token};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::reference::net::{Reader, Writer, invalid};
use crate::reference::store::Volume;
use crate::reference::{STRIPE_BYTES, Stripe};

/// The last byte is the version.
pub const MAGIC: [u8; 3] = *b"HC1";

#[derive(Clone)]
pub enum Call {
    // To the store.
    Describe,
    Read { stripe: Stripe, token: Token },
    Write { stripe: Stripe, token: Token, serial: u64, data: Bytes },
    // To a backup.
    Open { stream: StreamId, primary: NodeId, backup: NodeId, volume: u32 },
    Keep { stream: StreamId, stripe: Stripe, data: Bytes },
    Drop { stream: StreamId, stripe: Stripe },
    // To either, first of all, where there are keys.
    Greet,
    Prove(Bytes),
}

/// A session's streams are numbered in rising order.
#[derive(Clone, Copy)]
pub struct StreamId {
    pub session: SessionId,
    pub number: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// With the stripe for `Read`, the challenge for `Greet` and the counterproof for `Prove`.
    Done(Bytes),
    Described(Volume),
    Opened {
        copies_max: usize,
    },
    /// The store has seen a higher token.
    Fenced,
    Refused(String),
}

/// Starts a call or an answer. The data follows.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 3],
    verb: u8,
    data_bytes: U32,
    /// An answer repeats its call's.
    number: U64,
    fields: [U64; 3],
}

/// A call or an answer that has been read. What an answer means depends on its call.
pub struct Frame(Header, Bytes);

impl Frame {
    pub async fn receive(reader: &mut Reader) -> io::Result<Self> {
        let header: Header = reader.read().await?;
        let length = header.data_bytes.get() as usize;
        if header.magic != MAGIC || length > STRIPE_BYTES {
            return Err(foreign());
        }
        // A copy, so that keeping it does not keep the rest of the read buffer.
        Ok(Self(header, Bytes::copy_from_slice(&reader.take(length).await?)))
    }

    pub fn number(&self) -> u64 {
        self.0.number.get()
    }
}

impl Call {
    pub async fn send(&self, number: u64, writer: &Writer) -> io::Result<()> {
        let on = |stream: StreamId, last| [stream.session.get(), stream.number, last];
        let (verb, fields, data): (_, _, &[u8]) = match *self {
            Self::Describe => (1, [0; 3], &[]),
            Self::Read { stripe, token } => (2, [stripe, token.get(), 0], &[]),
            Self::Write { stripe, token, serial, ref data } => {
                (3, [stripe, token.get(), serial], data)
            }
            Self::Open { stream, primary, backup, volume } => {
                (4, on(stream, u64::from(primary) << 32 | u64::from(backup)), &volume.to_le_bytes())
            }
            Self::Keep { stream, stripe, ref data } => (5, on(stream, stripe), data),
            Self::Drop { stream, stripe } => (6, on(stream, stripe), &[]),
            Self::Greet => (7, [0; 3], &[]),
            Self::Prove(ref proof) => (8, [0; 3], proof),
        };
        send(writer, verb, number, fields, data).await
    }

    pub async fn receive(reader: &mut Reader) -> io::Result<(u64, Self)> {
        let Frame(header, data) = Frame::receive(reader).await?;
        let [first, second, third] = header.fields.map(U64::get);
        let stream = StreamId { session: SessionId::new(first), number: second };
        let call = match header.verb {
            1 => Self::Describe,
            2 => Self::Read { stripe: first, token: Token::new(second) },
            3 => Self::Write { stripe: first, token: Token::new(second), serial: third, data },
            4 => {
                let volume = U32::read_from_bytes(&data).map_err(|_| foreign())?.get();
                Self::Open { stream, primary: (third >> 32) as _, backup: third as _, volume }
            }
            5 => Self::Keep { stream, stripe: third, data },
            6 => Self::Drop { stream, stripe: third },
            7 => Self::Greet,
            8 => Self::Prove(data),
            _ => return Err(foreign()),
        };
        Ok((header.number.get(), call))
    }
}

impl Answer {
    pub const DONE: Self = Self::Done(Bytes::new());

    pub fn refusal(reason: impl ToString) -> Self {
        Self::Refused(reason.to_string())
    }

    pub async fn send(&self, number: u64, writer: &Writer) -> io::Result<()> {
        let (verb, fields, data): (_, _, &[u8]) = match self {
            Self::Done(data) => (128, [0; 3], data),
            Self::Described(volume) => (128, [volume.id.into(), volume.bytes, 0], &[]),
            Self::Opened { copies_max } => (128, [*copies_max as u64, 0, 0], &[]),
            Self::Fenced => (129, [0; 3], &[]),
            Self::Refused(reason) => (130, [0; 3], reason.as_bytes()),
        };
        send(writer, verb, number, fields, data).await
    }

    /// A refusal is an error, and so is an answer that does not fit the call.
    pub fn decode(Frame(header, data): Frame, call: &Call) -> io::Result<Self> {
        let [first, second, _] = header.fields.map(U64::get);
        Ok(match (header.verb, call) {
            (128, Call::Describe) => Self::Described(Volume { id: first as u32, bytes: second }),
            (128, Call::Open { .. }) => Self::Opened { copies_max: first as usize },
            (128, _) => Self::Done(data),
            (129, Call::Write { .. }) => Self::Fenced,
            (130, _) => return Err(io::Error::other(data.escape_ascii().to_string())),
            _ => return Err(foreign()),
        })
    }
}

async fn send(to: &Writer, verb: u8, number: u64, fields: [u64; 3], data: &[u8]) -> io::Result<()> {
    let (data_bytes, fields) = ((data.len() as u32).into(), fields.map(U64::new));
    let header = Header { magic: MAGIC, verb, data_bytes, number: number.into(), fields };
    to.send(&[header.as_bytes(), data]).await
}

fn foreign() -> io::Error {
    invalid("the peer is no Heirlock store or cache node; check the address")
}

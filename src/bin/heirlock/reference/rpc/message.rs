//! The calls and their answers, and how they look on the wire.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use heirlock::mirror::{self, Order, Receipt};
use heirlock::{LockId, SessionId, Token};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::reference::Stripe;
use crate::reference::net::{Reader, Writer, invalid};
use crate::reference::patch::{ENCODED_BYTES_MAX, Patch};
use crate::reference::store::{Description, Volume};

/// The last byte is the version.
pub const MAGIC: [u8; 3] = *b"HC2";

type Fields = [u64; 5];

#[derive(Clone)]
pub enum Call {
    // To the store.
    Describe,
    Read {
        stripe: Stripe,
        token: Token,
        range: Range<usize>,
    },
    Write {
        stripe: Stripe,
        token: Token,
        serial: u64,
        patch: Patch,
    },
    // To a backup, for the volume with this id.
    Mirror(u32, mirror::Call<Patch>),
    /// Could it flush for this session and naming now?
    CanInherit(SessionId, u64),
    // To either. Where there are keys, the first two come first.
    Greet,
    Prove(Bytes),
    Ping,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// With the bytes for `Read`, the challenge for `Greet` and the counterproof for `Prove`.
    Done(Bytes),
    Described(Description),
    Mirrored(Receipt),
    /// The store has seen a higher token.
    Fenced,
    /// It may work later, and the connection is good.
    Failed(String),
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
    fields: [U64; 5],
}

impl Header {
    fn new(verb: u8, number: u64, fields: Fields, data_bytes: usize) -> Self {
        let (data_bytes, fields) = ((data_bytes as u32).into(), fields.map(U64::new));
        Self { magic: MAGIC, verb, data_bytes, number: number.into(), fields }
    }

    async fn receive(reader: &mut Reader) -> io::Result<(Self, Bytes)> {
        // Alone, since another program may send less than a header and wait.
        if reader.peek(MAGIC.len()).await? != MAGIC {
            return Err(foreign());
        }
        let header: Self = reader.read().await?;
        match header.data_bytes.get() as usize {
            length @ ..=ENCODED_BYTES_MAX => Ok((header, reader.take(length).await?)),
            _ => Err(foreign()),
        }
    }
}

impl Call {
    pub fn send(&self, number: u64, writer: &Writer) {
        let none = &Patch::default();
        let (verb, fields, patch) = match *self {
            Self::Describe => (1, [0; 5], none),
            Self::Read { stripe, token, ref range } => {
                (2, [stripe, token.get(), range.start as u64, range.end as u64, 0], none)
            }
            Self::Write { stripe, token, serial, ref patch } => {
                (3, [stripe, token.get(), serial, 0, 0], patch)
            }
            Self::Mirror(volume, ref call) => {
                let (verb, about, patch) = match call.order {
                    Order::Open(node) => (4, node.into(), none),
                    Order::Keep(lock, ref patch) => (5, lock.halves().1, patch),
                    Order::Replace(lock, ref patch) => (6, lock.halves().1, patch),
                    Order::Drop(lock) => (7, lock.halves().1, none),
                };
                (verb, [call.session.get(), call.naming, call.number, volume.into(), about], patch)
            }
            Self::CanInherit(session, naming) => (8, [session.get(), naming, 0, 0, 0], none),
            Self::Greet => (9, [0; 5], none),
            Self::Prove(ref proof) => {
                let header = Header::new(10, number, [0; 5], proof.len());
                return writer.queue(header.as_bytes(), proof.clone());
            }
            Self::Ping => (11, [0; 5], none),
        };
        let header = Header::new(verb, number, fields, patch.encoded_bytes());
        writer.queue(header.as_bytes(), Bytes::new());
        patch.encode(|header, data| writer.queue(header, data));
    }

    pub async fn receive(reader: &mut Reader) -> io::Result<(u64, Self)> {
        let (header, data) = Header::receive(reader).await?;
        let [first, second, third, fourth, fifth] = header.fields.map(U64::get);
        let (patch, token) = (|| Patch::decode(&data).ok_or_else(foreign), Token::new(second));
        let lock = LockId::pair(u64::from(fourth as u32), fifth);
        let mirror = |order| {
            let session = SessionId::new(first);
            Self::Mirror(
                fourth as u32,
                mirror::Call { session, naming: second, number: third, order },
            )
        };
        let call = match header.verb {
            1 => Self::Describe,
            2 => Self::Read { stripe: first, token, range: third as usize..fourth as usize },
            3 => Self::Write { stripe: first, token, serial: third, patch: patch()? },
            4 => mirror(Order::Open(fifth as _)),
            5 => mirror(Order::Keep(lock, patch()?)),
            6 => mirror(Order::Replace(lock, patch()?)),
            7 => mirror(Order::Drop(lock)),
            8 => Self::CanInherit(SessionId::new(first), second),
            9 => Self::Greet,
            10 => Self::Prove(data),
            11 => Self::Ping,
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

    pub fn send(self, number: u64, writer: &Writer) {
        let (verb, fields, data) = match self {
            Self::Done(data) => (128, [0; 5], data),
            Self::Fenced => (129, [0; 5], Bytes::new()),
            Self::Refused(reason) => (130, [0; 5], reason.into()),
            Self::Failed(reason) => (131, [0; 5], reason.into()),
            Self::Described(Description { volume, highest_fence: (token, stripe) }) => {
                (132, [volume.id.into(), volume.bytes, token, stripe, 0], Bytes::new())
            }
            Self::Mirrored(Receipt { naming, number, room }) => {
                (133, [naming, number, room as u64, 0, 0], Bytes::new())
            }
        };
        writer.queue(Header::new(verb, number, fields, data.len()).as_bytes(), data);
    }

    /// A refusal is an error.
    pub async fn receive(reader: &mut Reader) -> io::Result<(u64, Self)> {
        let (header, data) = Header::receive(reader).await?;
        let [first, second, third, fourth, _] = header.fields.map(U64::get);
        let answer = match header.verb {
            // A copy, so that keeping it does not keep the rest of the read buffer.
            128 => Self::Done(Bytes::copy_from_slice(&data)),
            129 => Self::Fenced,
            130 => return Err(io::Error::other(data.escape_ascii().to_string())),
            131 => Self::Failed(data.escape_ascii().to_string()),
            132 => {
                let volume = Volume { id: first as u32, bytes: second };
                Self::Described(Description { volume, highest_fence: (third, fourth) })
            }
            133 => Self::Mirrored(Receipt { naming: first, number: second, room: third as usize }),
            _ => return Err(foreign()),
        };
        Ok((header.number.get(), answer))
    }
}

pub fn foreign() -> io::Error {
    invalid("the peer is no Heirlock store or cache node of this release; check the address")
}

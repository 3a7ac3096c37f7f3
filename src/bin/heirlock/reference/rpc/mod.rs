//! Calls to the store and to a backup: many in flight on one connection, answered in any order.

mod admission;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use heirlock::Keys;
use heirlock::internals::auth::Denial;
use tokio::sync::{Semaphore, oneshot};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, Unaligned};

use super::STRIPE_BYTES;
use super::net::{self, Reader, Writer, invalid};

/// The last byte is the version.
const MAGIC: [u8; 3] = *b"HC1";
/// Calls under way on one connection. Further ones wait, at both ends.
pub const IN_FLIGHT_MAX: usize = 64;

/// What a message says, and what its words and data are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Verb {
    /// To the store. Answered with the volume's id and size.
    Describe = 1,
    /// To the store: stripe, token. Answered with the data.
    Read = 2,
    /// To the store: stripe, token, the write's serial number; the data.
    Write = 3,
    /// To a backup: session, stream, the nodes of primary and backup; the volume's id as data.
    /// Answered with how many copies it will keep.
    Open = 4,
    /// To a backup: session, stream, stripe; the data.
    Keep = 5,
    /// To a backup: session, stream, stripe.
    Drop = 6,
    /// The first call where there are keys. Answered with a challenge.
    Greet = 7,
    /// The second, with the proof. Answered with the counterproof.
    Prove = 8,

    Done = 128,
    /// The store has seen a higher token.
    Fenced = 129,
    /// The data says why.
    Refused = 130,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub verb: Verb,
    pub words: [u64; 3],
    pub data: Bytes,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 3],
    verb: u8,
    data_bytes: U32,
    /// An answer repeats its call's.
    number: U64,
    words: [U64; 3],
}

impl Message {
    pub fn new(verb: Verb, words: [u64; 3]) -> Self {
        Self { verb, words, data: Bytes::new() }
    }

    pub fn done() -> Self {
        Self::new(Verb::Done, [0; 3])
    }

    pub fn refusal(reason: impl ToString) -> Self {
        Self::new(Verb::Refused, [0; 3]).with(reason.to_string().into())
    }

    pub fn with(self, data: Bytes) -> Self {
        Self { data, ..self }
    }

    async fn send(&self, number: u64, writer: &Writer) -> io::Result<()> {
        let header = Header {
            magic: MAGIC,
            verb: self.verb as u8,
            data_bytes: (self.data.len() as u32).into(),
            number: number.into(),
            words: self.words.map(Into::into),
        };
        writer.send(&[header.as_bytes(), &self.data]).await
    }

    async fn receive(reader: &mut Reader) -> io::Result<(u64, Self)> {
        let Header { magic, verb, data_bytes, number, words } = reader.read().await?;
        let length = data_bytes.get() as usize;
        let verb = Verb::try_read_from_bytes(&[verb])
            .ok()
            .filter(|_| magic == MAGIC && length <= STRIPE_BYTES);
        let verb =
            verb.ok_or(invalid("the peer is no Heirlock store or cache node; check the address"))?;
        // A copy, so that keeping it does not keep the rest of the read buffer.
        let data = Bytes::copy_from_slice(&reader.take(length).await?);
        Ok((number.get(), Self { verb, words: words.map(U64::get), data }))
    }
}

/// Answers a connection's calls, each in a task of its own.
pub async fn serve<F>(
    mut reader: Reader,
    writer: Rc<Writer>,
    keys: Option<Keys>,
    answer: impl Fn(Message) -> F,
) -> io::Result<()>
where
    F: Future<Output = Message> + 'static,
{
    if let Some(keys) = keys {
        admission::challenge(&mut reader, &writer, &keys).await?;
    }
    writer.is_stranger.set(false);
    let slots = std::sync::Arc::new(Semaphore::new(IN_FLIGHT_MAX));
    loop {
        let slot = slots.clone().acquire_owned().await;
        let (number, call) = Message::receive(&mut reader).await?;
        if call.verb == Verb::Greet {
            return Message::refusal(Denial::Unguarded).send(number, &writer).await;
        }
        let (answer, writer) = (answer(call), writer.clone());
        tokio_uring::spawn(async move {
            // If this fails, so does the next read.
            let _ = answer.await.send(number, &writer).await;
            drop(slot);
        });
    }
}

/// The calling end of a connection. After any failure it is broken for good.
pub struct Caller {
    writer: Rc<Writer>,
    timeout: Duration,
    /// Closed once it is broken.
    slots: Semaphore,
    waiting: RefCell<HashMap<u64, oneshot::Sender<Message>>>,
    calls_made: Cell<u64>,
    cause: tokio::sync::SetOnce<String>,
}

impl Caller {
    /// `timeout` is for connecting, and for each call.
    pub async fn connect(
        address: SocketAddr,
        keys: Option<&Keys>,
        timeout: Duration,
    ) -> io::Result<Rc<Self>> {
        let connecting = async {
            let (mut reader, writer) = net::connect(address).await?;
            if let Some(keys) = keys {
                admission::prove(&mut reader, &writer, keys).await?;
            }
            io::Result::Ok((reader, writer))
        };
        let (mut reader, writer) = tokio::time::timeout(timeout, connecting).await??;
        let (waiting, calls_made, cause) = Default::default();
        let slots = Semaphore::new(IN_FLIGHT_MAX);
        let caller = Rc::new(Self { writer, timeout, slots, waiting, calls_made, cause });
        let weak = Rc::downgrade(&caller);
        tokio_uring::spawn(async move {
            while let (received, Some(caller)) =
                (Message::receive(&mut reader).await, weak.upgrade())
            {
                match received {
                    Ok((number, answer)) => {
                        _ = caller.waiting.borrow_mut().remove(&number).map(|it| it.send(answer))
                    }
                    Err(error) => return caller.break_off(&error.to_string()),
                }
            }
        });
        Ok(caller)
    }

    /// The answer, which is `Done` or `Fenced`. A refusal is an error like any other.
    pub async fn call(&self, call: Message) -> io::Result<Message> {
        let Ok(_slot) = self.slots.acquire().await else { return Err(self.broken().await) };
        let (number, (sender, answer)) =
            (self.calls_made.replace(self.calls_made.get() + 1), oneshot::channel());
        self.waiting.borrow_mut().insert(number, sender);
        let exchange = async {
            call.send(number, &self.writer).await?;
            answer.await.map_err(io::Error::other)
        };
        match tokio::time::timeout(self.timeout, exchange).await {
            Ok(Ok(Message { verb: Verb::Refused, data, .. })) => {
                self.break_off(&data.escape_ascii().to_string())
            }
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => self.break_off(&error.to_string()),
            Err(_) => self.break_off("no answer"),
        }
        Err(self.broken().await)
    }

    pub fn is_broken(&self) -> bool {
        self.cause.initialized()
    }

    /// Finishes when it breaks, with the first cause.
    pub async fn broken(&self) -> io::Error {
        io::Error::other(self.cause.wait().await.clone())
    }

    pub fn break_off(&self, cause: &str) {
        let _ = self.cause.set(cause.into());
        self.slots.close();
        self.waiting.borrow_mut().clear();
        self.writer.hang_up();
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.writer.hang_up();
    }
}

//! Calls to the store and to a backup: many in flight on one connection, answered in any order.

mod handshake;
mod message;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use heirlock::Keys;
use heirlock::internals::auth::Denial;
use tokio::sync::{Semaphore, oneshot};

use super::net::{self, Reader, Writer};
use super::peer::Peer;
use message::Frame;
pub use message::{Answer, Call, StreamId};

/// Calls under way on one connection. Further ones wait, at both ends.
pub const IN_FLIGHT_MAX: usize = 64;

/// Answers a connection's calls, each in a task of its own.
pub async fn serve<F>(
    mut reader: Reader,
    writer: Rc<Writer>,
    keys: Option<Keys>,
    answer: impl Fn(Call) -> F,
) -> io::Result<()>
where
    F: Future<Output = Answer> + 'static,
{
    if let Some(keys) = keys {
        handshake::challenge(&mut reader, &writer, &keys).await?;
    }
    writer.in_handshake.set(false);
    let slots = std::sync::Arc::new(Semaphore::new(IN_FLIGHT_MAX));
    loop {
        let slot = slots.clone().acquire_owned().await;
        let (number, call) = Call::receive(&mut reader).await?;
        if let Call::Greet = call {
            return Answer::refusal(Denial::Unguarded).send(number, &writer).await;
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
    waiting: RefCell<HashMap<u64, oneshot::Sender<Frame>>>,
    calls_made: Cell<u64>,
    cause: tokio::sync::SetOnce<String>,
}

impl Caller {
    /// `timeout` is for connecting, and for each call.
    pub async fn connect(
        address: &Peer,
        keys: Option<&Keys>,
        timeout: Duration,
    ) -> io::Result<Rc<Self>> {
        let connecting = async {
            let (mut reader, writer) = net::connect(address).await?;
            if let Some(keys) = keys {
                handshake::prove(&mut reader, &writer, keys).await?;
            }
            io::Result::Ok((reader, writer))
        };
        let (mut reader, writer) = tokio::time::timeout(timeout, connecting).await??;
        let (waiting, calls_made, cause) = Default::default();
        let slots = Semaphore::new(IN_FLIGHT_MAX);
        let caller = Rc::new(Self { writer, timeout, slots, waiting, calls_made, cause });
        let weak = Rc::downgrade(&caller);
        tokio_uring::spawn(async move {
            while let (received, Some(caller)) = (Frame::receive(&mut reader).await, weak.upgrade())
            {
                match received {
                    Ok(answer) => {
                        let waiter = caller.waiting.borrow_mut().remove(&answer.number());
                        let _ = waiter.map(|it| it.send(answer));
                    }
                    Err(error) => return caller.break_off(&error.to_string()),
                }
            }
        });
        Ok(caller)
    }

    /// A refusal is an error like any other.
    pub async fn call(&self, call: &Call) -> io::Result<Answer> {
        let Ok(_slot) = self.slots.acquire().await else { return Err(self.broken().await) };
        let (number, (sender, answer)) =
            (self.calls_made.replace(self.calls_made.get() + 1), oneshot::channel());
        self.waiting.borrow_mut().insert(number, sender);
        let exchange = async {
            call.send(number, &self.writer).await?;
            Answer::decode(answer.await.map_err(io::Error::other)?, call)
        };
        match tokio::time::timeout(self.timeout, exchange).await {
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

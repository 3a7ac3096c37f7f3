//! The calling end of a connection. After any failure it is broken for good.
//!
//! A call may take any time. What has a limit is silence: pings show that the peer is there, and
//! keep a firewall from taking the connection for idle.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use heirlock::Keys;
use heirlock::mirror::Receipt;
use tokio::sync::{Semaphore, SetOnce, oneshot};

use super::{Answer, Call, IN_FLIGHT_MAX, handshake};
use crate::reference::net::{self, Reader, Writer};
use crate::reference::peer::Peer;

const PING_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// The number of a call for which nobody waits.
const UNAWAITED: u64 = 0;

pub struct Caller {
    writer: Rc<Writer>,
    /// Closed once it is broken.
    slots: Semaphore,
    waiting: RefCell<HashMap<u64, oneshot::Sender<Answer>>>,
    calls_made: Cell<u64>,
    on_receipt: OnceCell<Box<dyn Fn(Receipt)>>,
    /// Counted, not timed, so that a pause of this process is not the peer's silence.
    pings_unheard: Cell<u32>,
    cause: SetOnce<String>,
}

impl Caller {
    /// `patience` is for connecting, and for each silence.
    pub async fn connect(
        address: &Peer,
        keys: Option<&Keys>,
        patience: Duration,
    ) -> io::Result<Rc<Self>> {
        let connecting = async {
            let (mut reader, writer) = net::connect(address).await?;
            if let Some(keys) = keys {
                handshake::prove(&mut reader, &writer, keys).await?;
            }
            io::Result::Ok((reader, writer))
        };
        let (reader, writer) = tokio::time::timeout(patience, connecting).await??;
        let (waiting, calls_made, on_receipt, pings_unheard, cause) = Default::default();
        let slots = Semaphore::new(IN_FLIGHT_MAX);
        let caller =
            Rc::new(Self { writer, slots, waiting, calls_made, on_receipt, pings_unheard, cause });
        tokio_uring::spawn(Self::read_answers(Rc::downgrade(&caller), reader));
        tokio_uring::spawn(Self::ping(Rc::downgrade(&caller), patience));
        Ok(caller)
    }

    async fn read_answers(caller: Weak<Self>, mut reader: Reader) {
        while let (received, Some(caller)) = (Answer::receive(&mut reader).await, caller.upgrade())
        {
            caller.pings_unheard.set(0);
            match received {
                Ok((_, Answer::Mirrored(receipt))) => {
                    caller.on_receipt.get().iter().for_each(|it| it(receipt))
                }
                Ok((number, answer)) => {
                    let waiter = caller.waiting.borrow_mut().remove(&number);
                    let _ = waiter.map(|it| it.send(answer));
                }
                Err(error) => return caller.break_off(&error.to_string()),
            }
        }
    }

    async fn ping(caller: Weak<Self>, patience: Duration) {
        let interval = PING_INTERVAL_MAX.min(patience / 4);
        while let ((), Some(caller)) = (tokio::time::sleep(interval).await, caller.upgrade()) {
            if interval * caller.pings_unheard.get() >= patience || caller.is_broken() {
                return caller.break_off("no answer");
            }
            caller.pings_unheard.update(|count| count + 1);
            caller.tell(&Call::Ping);
        }
    }

    pub async fn call(&self, call: &Call) -> io::Result<Answer> {
        let Ok(_slot) = self.slots.acquire().await else { return Err(self.broken().await) };
        let (sender, answer) = oneshot::channel();
        self.calls_made.update(|count| count + 1);
        if !self.is_broken() {
            self.waiting.borrow_mut().insert(self.calls_made.get(), sender);
            call.send(self.calls_made.get(), &self.writer);
            if let Ok(answer) = answer.await {
                return Ok(answer);
            }
        }
        Err(self.broken().await)
    }

    /// Sends a call at once. Its answer goes to [`on_receipt`](Self::on_receipt), if it is one.
    pub fn tell(&self, call: &Call) {
        call.send(UNAWAITED, &self.writer);
    }

    pub fn on_receipt(&self, take: impl Fn(Receipt) + 'static) {
        assert!(self.on_receipt.set(Box::new(take)).is_ok(), "a connection has one stream");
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

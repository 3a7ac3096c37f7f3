//! A primary's side of mirroring: naming a backup while it answers, and un-naming it when not.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use heirlock::{Backup, Error, NodeId, SessionId};
use tokio::sync::Notify;

use super::life::Life;
use crate::reference::Stripe;
use crate::reference::rpc::{Caller, Message, Verb};

const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A backup gets a lease to answer, and no less than this.
const TIMEOUT_MIN: Duration = Duration::from_secs(1);

/// One spell of mirroring. The backup starts each with no copies, and any failure ends it.
pub struct Stream {
    pub number: u64,
    pub copies_max: usize,
    session: SessionId,
    caller: Rc<Caller>,
}

impl Stream {
    pub async fn keep(&self, stripe: Stripe, data: Bytes) -> io::Result<Message> {
        self.caller.call(self.message(Verb::Keep, stripe).with(data)).await
    }

    fn message(&self, verb: Verb, stripe: Stripe) -> Message {
        Message::new(verb, [self.session.get(), self.number, stripe])
    }
}

enum State {
    /// Writes wait for the first try at reaching the backup, rather than all going to the store.
    Starting,
    /// The lock server knows that this session writes through.
    Off,
    /// The lock server has this stream's backup on record, even if the stream has broken.
    Named(Rc<Stream>),
}

pub struct Mirror {
    state: RefCell<State>,
    changed: Notify,
}

impl Mirror {
    pub fn new() -> Self {
        Self { state: RefCell::new(State::Starting), changed: Notify::new() }
    }

    /// The stream to mirror on, if any. None at all while that is changing.
    pub fn current(&self) -> Option<Option<Rc<Stream>>> {
        match &*self.state.borrow() {
            State::Off => Some(None),
            State::Named(stream) if !stream.caller.is_broken() => Some(Some(stream.clone())),
            State::Starting | State::Named(_) => None,
        }
    }

    /// Finishes when it is not changing.
    pub async fn steady(&self) {
        while self.current().is_none() {
            self.changed.notified().await;
        }
    }

    /// Whether a copy sent on that stream is one that the backup might claim for.
    pub fn may_have(&self, copied_on: Option<u64>) -> bool {
        matches!(&*self.state.borrow(), State::Named(stream) if Some(stream.number) == copied_on)
    }

    /// Says whether the backup has confirmed it.
    pub async fn drop_copy(&self, stripe: Stripe) -> bool {
        let Some(Some(stream)) = self.current() else { return false };
        stream.caller.call(stream.message(Verb::Drop, stripe)).await.is_ok()
    }

    fn set(&self, state: State) {
        self.state.replace(state);
        self.changed.notify_waiters();
    }
}

impl Life {
    pub async fn keep_mirroring(&self) -> Error {
        match self.node.settings.backup {
            // When this gives up the session is ending, and the notices will say how.
            Some((backup, address)) => _ = self.mirror_to(backup, address).await,
            None => self.mirror.set(State::Off),
        }
        std::future::pending().await
    }

    async fn mirror_to(&self, backup: NodeId, address: SocketAddr) -> Result<(), Error> {
        let mut complaint = String::new();
        for number in 1.. {
            let cause = match self.open_stream(backup, address, number).await {
                Ok(stream) => self.use_stream(backup, stream).await?,
                Err(error) => error,
            };
            let was_off = matches!(*self.mirror.state.borrow(), State::Off);
            self.mirror.set(State::Off);
            if !was_off || complaint != cause.to_string() {
                complaint = cause.to_string();
                tracing::warn!(backup, %cause, "the backup is away; writing through");
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        Ok(())
    }

    /// There is no dirty data at this point, so the backup may wipe what it has.
    async fn open_stream(
        &self,
        backup: NodeId,
        address: SocketAddr,
        number: u64,
    ) -> io::Result<Stream> {
        let (settings, session) = (&self.node.settings, self.client.session());
        let caller =
            Caller::connect(address, settings.keys.as_ref(), settings.lease.max(TIMEOUT_MIN))
                .await?;
        let nodes = u64::from(settings.node) << 32 | u64::from(backup);
        let volume = Bytes::copy_from_slice(&self.node.store.volume.id.to_le_bytes());
        let answer = caller
            .call(Message::new(Verb::Open, [session.get(), number, nodes]).with(volume))
            .await?;
        Ok(Stream {
            number,
            copies_max: settings.dirty_max().min(answer.words[0] as usize),
            session,
            caller,
        })
    }

    /// Names the backup, and when the stream breaks un-names it again. Returns why it broke.
    async fn use_stream(&self, backup: NodeId, stream: Stream) -> Result<io::Error, Error> {
        let stream = Rc::new(stream);
        self.client.set_backup(Backup::Node(backup)).await?;
        self.mirror.set(State::Named(stream.clone()));
        tracing::info!(backup, "mirroring");
        let cause = stream.caller.broken().await;

        // Until the store has everything, the backup's copies are still the only safety.
        if !self.flush_oldest(0).await {
            return Err(Error::Lost);
        }
        self.client.set_backup(Backup::WriteThrough).await?;
        Ok(cause)
    }
}

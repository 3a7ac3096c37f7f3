//! A primary's side of mirroring: naming a backup while it answers, and un-naming it when not.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use heirlock::{Backup, Error, NodeId};
use tokio::sync::Notify;

use super::Node;
use super::session::Session;
use crate::reference::Stripe;
use crate::reference::peer::Peer;
use crate::reference::rpc::{Answer, Call, Caller, StreamId};

const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A backup gets a lease to answer, and no less than this.
const TIMEOUT_MIN: Duration = Duration::from_secs(1);

/// One unbroken run of mirroring. The backup starts each with no copies, and any failure ends it.
pub struct Stream {
    pub id: StreamId,
    pub copies_max: usize,
    caller: Rc<Caller>,
}

impl Stream {
    pub async fn keep(&self, stripe: Stripe, data: Bytes) -> io::Result<Answer> {
        self.caller.call(&Call::Keep { stream: self.id, stripe, data }).await
    }
}

#[derive(Default)]
enum State {
    /// Writes wait for the first try at reaching the backup, rather than all going to the store.
    #[default]
    Starting,
    /// The lock server knows that this session writes through.
    Off,
    /// The lock server has this stream's backup on record, even if the stream has broken.
    Named(Rc<Stream>),
}

#[derive(Default)]
pub struct Mirror {
    state: RefCell<State>,
    changed: Notify,
}

impl Mirror {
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
        matches!(&*self.state.borrow(), State::Named(stream) if Some(stream.id.number) == copied_on)
    }

    /// Says whether the backup has confirmed it.
    pub async fn drop_copy(&self, stripe: Stripe) -> bool {
        let Some(Some(stream)) = self.current() else { return false };
        stream.caller.call(&Call::Drop { stream: stream.id, stripe }).await.is_ok()
    }

    fn set(&self, state: State) {
        self.state.replace(state);
        self.changed.notify_waiters();
    }
}

impl Session {
    pub async fn keep_mirroring(&self) -> Error {
        match self.node.settings.backup {
            // When this gives up the session is ending, and the notices will say how.
            Some((backup, ref address)) => _ = self.mirror_to(backup, address).await,
            None => self.mirror.set(State::Off),
        }
        std::future::pending().await
    }

    async fn mirror_to(&self, backup: NodeId, address: &Peer) -> Result<(), Error> {
        let mut last_logged = String::new();
        for number in 1.. {
            let cause = match self.open_stream(backup, address, number).await {
                Ok(stream) => self.use_stream(backup, stream).await?,
                Err(error) => error,
            };
            let was_off = matches!(*self.mirror.state.borrow(), State::Off);
            self.mirror.set(State::Off);
            if !was_off || last_logged != cause.to_string() {
                last_logged = cause.to_string();
                tracing::warn!(backup, %cause, "the backup is away; writing through");
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        Ok(())
    }

    /// There is no dirty data at this point, so the backup may wipe what it has.
    async fn open_stream(&self, backup: NodeId, address: &Peer, number: u64) -> io::Result<Stream> {
        let Node { settings, store, .. } = &*self.node;
        let timeout = settings.lease.max(TIMEOUT_MIN);
        let caller = Caller::connect(address, settings.keys.as_ref(), timeout).await?;
        let id = StreamId { session: self.client.session(), number };
        let open =
            Call::Open { stream: id, primary: settings.node, backup, volume: store.volume.id };
        let answer = caller.call(&open).await?;
        let Answer::Opened { copies_max } = answer else { unreachable!("{answer:?} to an open") };
        Ok(Stream { id, copies_max: copies_max.min(settings.dirty_max()), caller })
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

//! Reads and writes, a stripe at a time: PR to read, EX to write.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use heirlock::{Guard, Mode};

use super::session::Session;
use super::stripes::Cached;
use super::{Node, Presence};
use crate::reference::nbd::{Device, Failure};
use crate::reference::store::Fenced;
use crate::reference::{STRIPE_BYTES, Stripe};

/// Stripes of one request that are under way at a time. Each takes its own lock and waits for no
/// other, so requests cannot deadlock.
const STRIPES_IN_FLIGHT_MAX: usize = 16;

/// Why one stripe's read or write has not been done.
enum StripeError {
    /// The session is over; the next one is to try.
    SessionEnded,
    /// The store's data cannot be trusted.
    Untrusted,
    /// The client has hung up.
    Abandoned,
}

impl From<Fenced> for StripeError {
    fn from(_: Fenced) -> Self {
        Self::SessionEnded
    }
}

impl Device for Node {
    fn size(&self) -> u64 {
        self.store.volume.bytes
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Vec<Bytes>, Failure> {
        let reads = pieces(offset, length).map(|(stripe, range)| async move {
            Ok(self.in_session(async |session| session.read(stripe).await).await?.slice(range))
        });
        finish_all(reads).await
    }

    async fn write(
        &self,
        offset: u64,
        mut data: Bytes,
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), Failure> {
        let writes = pieces(offset, data.len()).map(|(stripe, range)| {
            let piece = data.split_to(range.len());
            self.in_session(async move |session| {
                session.write(stripe, range.start, &piece, is_abandoned).await
            })
        });
        finish_all(writes).await.map(drop)
    }
}

/// The stripes that a request touches, and the range within each.
fn pieces(offset: u64, length: usize) -> impl Iterator<Item = (Stripe, Range<usize>)> {
    let (size, end) = (STRIPE_BYTES as u64, offset + length as u64);
    let within = move |stripe: u64, at: u64| at.saturating_sub(stripe * size).min(size) as usize;
    let all = (offset / size..end.div_ceil(size))
        .map(move |it| (it, within(it, offset)..within(it, end)));
    all.filter(|(_, range)| !range.is_empty())
}

/// An error does not cut the others short: a write dropped halfway could leave a copy astray.
async fn finish_all<T>(
    work: impl Iterator<Item: Future<Output = Result<T, Failure>>>,
) -> Result<Vec<T>, Failure> {
    let outcomes: Vec<_> = stream::iter(work).buffered(STRIPES_IN_FLIGHT_MAX).collect().await;
    outcomes.into_iter().collect()
}

impl Node {
    /// Runs `work` in the present session, and again in the next if that one ends.
    async fn in_session<T>(
        &self,
        work: impl AsyncFn(&Session) -> Result<T, StripeError>,
    ) -> Result<T, Failure> {
        let mut presence = self.presence.subscribe();
        loop {
            let session = match &*presence.borrow_and_update() {
                Presence::Joining => None,
                Presence::Joined(session) => Some(Rc::clone(session)),
                Presence::Leaving => return Err(Failure::ShuttingDown),
            };
            if let Some(session) = session {
                match session.unless_ended(work(&session)).await {
                    Some(Ok(done)) => return Ok(done),
                    Some(Err(StripeError::Untrusted | StripeError::Abandoned)) => {
                        return Err(Failure::Io);
                    }
                    Some(Err(StripeError::SessionEnded)) | None => {}
                }
            }
            presence.changed().await.expect("the node keeps the sender");
        }
    }
}

impl Session {
    async fn read(&self, stripe: Stripe) -> Result<Bytes, StripeError> {
        let guard = self.lock(stripe, Mode::ProtectedRead).await?;
        self.fetch(stripe, &guard).await
    }

    async fn write(
        &self,
        stripe: Stripe,
        start: usize,
        piece: &[u8],
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), StripeError> {
        let guard = self.lock(stripe, Mode::Exclusive).await?;
        // Asked under the lock, so that what the client writes after hanging up comes later.
        if is_abandoned() {
            return Err(StripeError::Abandoned);
        }
        let data = if piece.len() == self.node.store.volume.stripe_bytes(stripe) {
            Bytes::copy_from_slice(piece)
        } else {
            let mut data = self.fetch(stripe, &guard).await?.to_vec();
            data[start..][..piece.len()].copy_from_slice(piece);
            data.into()
        };
        while !self
            .stripes
            .exclusively(stripe, self.make_safe(stripe, &guard, data.clone()))
            .await?
        {
            self.mirror.steady().await;
        }
        if guard.is_unrecovered() {
            tracing::info!(stripe, "an unrecovered stripe has been overwritten whole");
            guard.settle().map_err(|_| StripeError::SessionEnded)?;
        }
        Ok(())
    }

    /// In jeopardy this waits. A flagged grant is a grant all the same: `fetch` looks at the flags.
    async fn lock(&self, stripe: Stripe, mode: Mode) -> Result<Guard, StripeError> {
        loop {
            let locked = self.client.lock(self.node.store.volume.lock(stripe), mode).await;
            match locked.or_else(|error| error.into_guard()) {
                Ok(guard) if guard.is_valid() => return Ok(guard),
                // The lease has just run out, and the next try waits for the end of the jeopardy.
                Ok(_) => {}
                Err(heirlock::Error::Refused(reason)) => {
                    tracing::error!(stripe, %reason, "the lock server refused a lock");
                    return Err(StripeError::Untrusted);
                }
                Err(_) => return Err(StripeError::SessionEnded),
            }
            tokio::task::yield_now().await;
        }
    }

    async fn fetch(&self, stripe: Stripe, guard: &Guard) -> Result<Bytes, StripeError> {
        let token = guard.token();
        if let Some(cached) = self.stripes.get(stripe).filter(|cached| cached.token == token) {
            return Ok(cached.data);
        }
        if guard.is_unrecovered() || guard.is_suspect() {
            let (offset, length) =
                (stripe * STRIPE_BYTES as u64, self.node.store.volume.stripe_bytes(stripe));
            let why = match guard.is_unrecovered() {
                true => {
                    "unrecovered: a failed node's writes may be lost; overwrite it in one write"
                }
                false => "suspect until an operator acts; see `heirlock recovery list`",
            };
            tracing::error!(stripe, offset, length, lock = %guard.lock_id(), "the stripe is {why}");
            return Err(StripeError::Untrusted);
        }
        let data = self.node.store.read(stripe, token).await;
        self.stripes
            .put(stripe, Cached { data: data.clone(), token, is_dirty: false, copied_on: None });
        Ok(data)
    }

    /// Puts a stripe's new data where this node's death cannot take it: at the backup, or else in
    /// the store. Says whether it has; if not, the mirror is changing.
    async fn make_safe(&self, stripe: Stripe, guard: &Guard, data: Bytes) -> Result<bool, Fenced> {
        let Some(stream) = self.mirror.current() else { return Ok(false) };
        let token = guard.token();
        // An old copy must be replaced, or the backup would one day flush it over this write.
        let has_copy =
            self.stripes.get(stripe).is_some_and(|it| self.mirror.may_have(it.copied_on));
        // Writing through is also the back-pressure; and a repair must be durable to be settled.
        let stream =
            stream.filter(|it| has_copy || !guard.is_unrecovered() && self.has_room(it.copies_max));
        let Some(stream) = stream else {
            let written = self.node.store.write(stripe, token, data.clone()).await;
            written.inspect_err(|fenced| tracing::warn!(stripe, %fenced, "a write was refused"))?;
            self.stripes.put(stripe, Cached { data, token, is_dirty: false, copied_on: None });
            return Ok(true);
        };
        let copied_on = Some(stream.id.number);
        self.stripes.put(stripe, Cached { data: data.clone(), token, is_dirty: true, copied_on });
        Ok(stream.keep(stripe, data).await.is_ok())
    }
}

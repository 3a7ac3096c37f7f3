//! Reads and writes, a stripe at a time: PR to read, EX to write.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use heirlock::mirror::Writes;
use heirlock::{Guard, Mode};

use super::report::{FLUSH, LOCK, MIRROR, RECOVERY, SESSION, STORE};
use super::session::Session;
use super::{FlushTo, Node, Presence};
use crate::reference::nbd::{Device, Failure};
use crate::reference::patch::{Content, Patch};
use crate::reference::{STRIPE_BYTES, Stripe};

/// Stripes of one request that are under way at a time. Each takes its own lock and waits for no
/// other, so requests cannot deadlock.
const STRIPES_IN_FLIGHT_MAX: usize = 16;
/// What is read from the store is rounded out to this.
const PAGE_BYTES: usize = 4096;

/// Why one stripe's read or write has not been done.
enum StripeError {
    /// The session is over; the next one is to try.
    SessionEnded,
    /// The store's data cannot be trusted.
    Untrusted,
    /// The client has hung up.
    Abandoned,
}

impl Device for Node {
    fn size(&self) -> u64 {
        self.store.volume.bytes
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Vec<Bytes>, Failure> {
        self.counts.read_bytes.add(length);
        let reads = pieces(offset, length).map(|(stripe, range)| {
            self.in_session(async move |session| session.read(stripe, range.clone()).await)
        });
        Ok(finish_all(reads).await?.concat())
    }

    async fn write(
        &self,
        offset: u64,
        content: Content,
        is_forced: bool,
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), Failure> {
        self.counts.written_bytes.add(content.len());
        self.spin.extend();
        let (is_forced, mut taken) = (is_forced && self.settings.flush_to == FlushTo::Store, 0);
        let writes = pieces(offset, content.len()).map(|(stripe, range)| {
            let patch = Patch::new(range.start, content.part(taken..taken + range.len()));
            taken += range.len();
            self.in_session(async move |session| {
                session.write(stripe, &patch, is_forced, is_abandoned).await
            })
        });
        finish_all(writes).await.map(drop)
    }

    /// It covers what earlier sessions have answered too, in this process or another. A session opens
    /// for I/O only when the store has been offered what they left, and the rest is with their backups.
    async fn flush(&self) -> Result<(), Failure> {
        if self.settings.flush_to == FlushTo::Mirror {
            return Ok(());
        }
        let sync = async |session: &Rc<Session>| {
            self.waits.during(FLUSH, None, session.ask(|primary, tag| primary.sync(tag))).await;
            self.waits.during(RECOVERY, None, session.is_recovered.wait()).await;
            Ok(())
        };
        self.in_session(sync).await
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

/// An error does not cut the others short: a write must keep its lock until it is safe.
async fn finish_all<T>(
    work: impl Iterator<Item: Future<Output = Result<T, Failure>>>,
) -> Result<Vec<T>, Failure> {
    let mut work = work.peekable();
    let (Some(first), is_alone) = (work.next(), work.peek().is_none()) else {
        return Ok(Vec::new());
    };
    if is_alone {
        return Ok(vec![first.await?]);
    }
    let all = stream::iter([first].into_iter().chain(work)).buffered(STRIPES_IN_FLIGHT_MAX);
    all.collect::<Vec<_>>().await.into_iter().collect()
}

impl Node {
    /// Runs `work` in the present session, and again in the next if that one ends.
    async fn in_session<T>(
        &self,
        work: impl AsyncFn(&Rc<Session>) -> Result<T, StripeError>,
    ) -> Result<T, Failure> {
        let mut presence = self.presence.subscribe();
        loop {
            let session = match &*presence.borrow_and_update() {
                Presence::Joining => None,
                Presence::Serving(session) => Some(Rc::clone(session)),
                Presence::Leaving => return Err(Failure::ShuttingDown),
            };
            if let Some(session) = session {
                match session.unless_ended(work(&session)).await {
                    Some(Ok(done)) => return Ok(done),
                    Some(Err(StripeError::Untrusted | StripeError::Abandoned)) => {
                        self.counts.errors.add(1);
                        return Err(Failure::Io);
                    }
                    Some(Err(StripeError::SessionEnded)) | None => {}
                }
            }
            let changed = self.waits.during(SESSION, None, presence.changed());
            changed.await.expect("the node keeps the sender");
        }
    }
}

impl Session {
    async fn read(
        self: &Rc<Self>,
        stripe: Stripe,
        range: Range<usize>,
    ) -> Result<Vec<Bytes>, StripeError> {
        let Node { store, waits, counts, .. } = &*self.node;
        let mut guard = self.lock(stripe, Mode::ProtectedRead).await?;
        if let Some(cached) = self.cache.borrow_mut().read(stripe, guard.token(), range.clone()) {
            counts.hits.add(1);
            return Ok(cached);
        }
        if let Some(written) = self.mirror.unflushed(&guard).and_then(|it| it.read(range.clone())) {
            counts.hits.add(1);
            return Ok(written);
        }
        if is_flagged(&guard) {
            guard = self.lock_afresh(stripe, guard).await?;
        }
        counts.misses.add(1);
        let end = range.end.next_multiple_of(PAGE_BYTES).min(store.volume.stripe_bytes(stripe));
        let pages = range.start / PAGE_BYTES * PAGE_BYTES..end;
        let written = self.mirror.unflushed(&guard);
        let stored = store.read(stripe, guard.token(), pages.clone());
        let mut patch =
            Patch::new(pages.start, Content::Data(waits.during(STORE, Some(stripe), stored).await));
        patch.absorb(written.unwrap_or_default());
        let data = patch.read(range).expect("the pages cover it");
        self.keep(stripe, &guard, patch);
        Ok(data)
    }

    async fn write(
        self: &Rc<Self>,
        stripe: Stripe,
        patch: &Patch,
        is_forced: bool,
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), StripeError> {
        let Node { store, waits, .. } = &*self.node;
        waits.during(MIRROR, Some(stripe), self.mirror.has_tried.wait()).await;
        let mut guard = self.lock(stripe, Mode::Exclusive).await?;
        if is_flagged(&guard) && patch.read(0..store.volume.stripe_bytes(stripe)).is_none() {
            guard = self.lock_afresh(stripe, guard).await?;
        }
        // Asked under the lock, so that what the client writes after hanging up comes later.
        if is_abandoned() {
            self.idle.note(stripe);
            return Err(StripeError::Abandoned);
        }
        self.keep(stripe, &guard, patch.clone());
        let (lock, token, is_repair) = (guard.lock_id(), guard.token(), guard.is_unrecovered());
        let safe = self.ask(|primary, tag| match is_forced || is_repair {
            true => primary.write_through(lock, token, patch.clone(), tag),
            false => primary.write(lock, token, patch.clone(), tag),
        });
        waits.during(MIRROR, Some(stripe), safe).await;
        if is_repair {
            tracing::info!(stripe, "an unrecovered stripe has been overwritten whole");
            guard.settle().map_err(|_| StripeError::SessionEnded)?;
        }
        Ok(())
    }

    fn keep(&self, stripe: Stripe, guard: &Guard, patch: Patch) {
        let room = self.node.settings.cache_bytes.saturating_sub(self.mirror.unflushed_bytes());
        self.cache.borrow_mut().add(stripe, guard.token(), patch, room);
    }

    /// In jeopardy this waits. A flagged grant is a grant all the same.
    async fn lock(&self, stripe: Stripe, mode: Mode) -> Result<Guard, StripeError> {
        loop {
            let locking = self.client.lock(self.node.store.volume.lock(stripe), mode);
            let locked = self.node.waits.during(LOCK, Some(stripe), locking).await;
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

    /// A flag is as old as its grant, and a backup or an operator may have cleared the mark since.
    async fn lock_afresh(&self, stripe: Stripe, flagged: Guard) -> Result<Guard, StripeError> {
        let mode = flagged.mode();
        drop(flagged.release());
        let guard = self.lock(stripe, mode).await?;
        if !is_flagged(&guard) {
            return Ok(guard);
        }
        let (offset, length) =
            (stripe * STRIPE_BYTES as u64, self.node.store.volume.stripe_bytes(stripe));
        let why = match guard.is_unrecovered() {
            true => {
                "unrecovered: a failed node's writes may be lost; overwrite it in one write, or accept the store's data with `heirlock marks clear`"
            }
            false => "suspect until an operator acts; see `heirlock recovery list`",
        };
        if self.node.counts.may_log_an_error() {
            tracing::error!(stripe, offset, length, lock = %guard.lock_id(), "the stripe is {why}");
        }
        drop(guard.release());
        Err(StripeError::Untrusted)
    }
}

fn is_flagged(guard: &Guard) -> bool {
    guard.is_unrecovered() || guard.is_suspect()
}

//! Writing dirty stripes back: before a lock goes, in the background, and to make room.

use futures_util::{StreamExt, stream};
use heirlock::Error;

use super::session::Session;
use super::stripes::Cached;
use crate::reference::Stripe;
use crate::reference::rpc::IN_FLIGHT_MAX;
use crate::reference::store::Fenced;

/// Leaves half of the store's connection for reads and recalls.
pub const FLUSHES_IN_FLIGHT_MAX: usize = IN_FLIGHT_MAX / 2;

impl Session {
    /// Finishes when the lock may go: the store has the data, and no named backup has a copy.
    pub async fn flush_for_release(&self, stripe: Stripe) -> Result<(), Fenced> {
        while !self.flush(stripe).await? {
            self.mirror.steady().await;
        }
        Ok(())
    }

    /// Flushes all but the `spared` newest stripes. Says whether the store has taken them all.
    pub async fn flush_oldest(&self, spared: usize) -> bool {
        let flushes =
            self.stripes.oldest_pinned(spared).into_iter().map(|stripe| self.flush(stripe));
        let outcomes = stream::iter(flushes).buffer_unordered(FLUSHES_IN_FLIGHT_MAX);
        outcomes.fold(true, async |all, outcome| all && outcome.is_ok()).await
    }

    /// Offers the store what a lost session leaves dirty. Mostly the backup has seen to it, and the
    /// store refuses. But a lock server that has forgotten the session tells no backup.
    pub async fn flush_after_loss(&self) {
        let writes = self.stripes.oldest_pinned(0).into_iter().filter_map(|stripe| {
            let cached = self.stripes.get(stripe).filter(|it| it.is_dirty)?;
            Some(self.node.store.write(stripe, cached.token, cached.data))
        });
        let outcomes: Vec<_> =
            stream::iter(writes).buffer_unordered(FLUSHES_IN_FLIGHT_MAX).collect().await;
        if !outcomes.is_empty() {
            let fenced = outcomes.iter().filter(|it| it.is_err()).count();
            tracing::warn!(stripes = outcomes.len(), fenced, "flushed a lost session's stripes");
        }
    }

    pub async fn flush_in_background(&self) -> Error {
        let interval = self.node.settings.flush_interval;
        let mut due = tokio::time::Instant::now() + interval;
        loop {
            let spared = match tokio::time::timeout_at(due, self.stripes.pressure.notified()).await
            {
                Ok(()) => self.stripes.pinned_count() / 2,
                Err(_) => 0,
            };
            self.flush_oldest(spared).await;
            if spared == 0 {
                due = tokio::time::Instant::now() + interval;
            }
        }
    }

    /// Whether one more stripe may be dirty. Near the limit it starts a flush.
    pub fn has_room(&self, limit: usize) -> bool {
        let count = self.stripes.pinned_count();
        if count >= limit - limit / 4 {
            self.stripes.pressure.notify_waiters();
        }
        count < limit
    }

    /// Writes a stripe back and has the backup drop its copy. Says whether the copy is dealt with.
    ///
    /// It needs no guard: the lock cannot go before the flush hook has come through here too. If
    /// the session has failed meanwhile, the token is outdated and the store refuses.
    async fn flush(&self, stripe: Stripe) -> Result<bool, Fenced> {
        let work = async {
            let Some(mut cached) = self.stripes.get(stripe) else { return Ok(true) };
            if !cached.is_dirty && cached.copied_on.is_none() {
                return Ok(true);
            }
            if cached.is_dirty {
                let written =
                    self.node.store.write(stripe, cached.token, cached.data.clone()).await;
                written
                    .inspect_err(|fenced| tracing::warn!(stripe, %fenced, "a flush was refused"))?;
            }
            if !self.mirror.may_have(cached.copied_on) || self.mirror.drop_copy(stripe).await {
                cached.copied_on = None;
            }
            let is_dealt_with = cached.copied_on.is_none();
            self.stripes.put(stripe, Cached { is_dirty: false, ..cached });
            Ok(is_dealt_with)
        };
        self.stripes.exclusively(stripe, work).await
    }
}

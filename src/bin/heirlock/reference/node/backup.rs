//! A backup's duty: seal, claim, say `done`, flush, release.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use heirlock::{Error, Inherited, Refusal, SessionId};

use super::copies::Copies;
use super::flush::FLUSHES_IN_FLIGHT_MAX;
use super::session::Session;
use crate::reference::Stripe;

/// No volume has this stripe. A claim on it waits for as long as the session lives and names us.
const PROBE: Stripe = Stripe::MAX;
const RETRY_DELAY: Duration = Duration::from_millis(100);

impl Session {
    /// Deals with a session that has failed or is over. Doing so twice does no harm.
    pub async fn inherit(&self, session: SessionId) {
        if !self.node.settings.claims {
            return;
        }
        // An error means that this session is ending. The copies stay, for the next one.
        let _ = match self.node.primaries.get(session) {
            Some(copies) => self.recover(session, &copies, None).await,
            // It has restarted since it was named, or has been through this already.
            None => self.client.give_up(session).await,
        };
    }

    /// A session that closed, or un-named this node and then failed, brings no notice.
    pub async fn clear_out_copies(self: &Rc<Self>) -> Error {
        loop {
            for session in self.node.primaries.superseded() {
                self.spawn(async move |this| this.inherit(session).await);
            }
            self.node.primaries.opened.notified().await;
        }
    }

    /// Finishes when no session depends on this node: each has un-named it, or has failed and
    /// been flushed.
    pub async fn resign_as_backup(&self) {
        let await_end = async |session| {
            if let Some(copies) =
                self.node.primaries.get(session).filter(|_| self.node.settings.claims)
            {
                let _ = self.recover(session, &copies, Some(PROBE)).await;
            }
        };
        join_all(self.node.primaries.resign().into_iter().map(await_end)).await;
    }

    async fn recover(
        &self,
        session: SessionId,
        copies: &Copies,
        probe: Option<Stripe>,
    ) -> Result<(), Error> {
        // First of all: the primary may only be paused, and a copy taken after the claim would be
        // acknowledged and never flushed.
        copies.sealed.set(true);
        let _alone = copies.recovering.lock().await;
        if self.node.primaries.get(session).is_none() {
            return Ok(());
        }
        let mut heirs = self.claim(session, copies, probe).await?;
        // Others need wait only for the locks just claimed, so this comes before the flush.
        match self.client.done(session).await {
            Ok(()) => tracing::info!(%session, "said done"),
            Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
        let count = heirs.len();
        while !heirs.is_empty() {
            heirs.sort_by_cached_key(Inherited::is_recalled);
            let batch = heirs.split_off(heirs.len().saturating_sub(FLUSHES_IN_FLIGHT_MAX));
            let flushes = batch.into_iter().map(|heir| self.flush_copy(copies, heir));
            join_all(flushes).await.into_iter().collect::<Result<(), _>>()?;
        }
        if count > 0 {
            tracing::info!(%session, stripes = count, "released every inherited lock");
        }
        self.node.primaries.forget(session);
        Ok(())
    }

    /// Finishes only when every claim is decided, since `done` vouches for that.
    async fn claim(
        &self,
        session: SessionId,
        copies: &Copies,
        probe: Option<Stripe>,
    ) -> Result<Vec<Inherited>, Error> {
        let volume = self.node.store.volume;
        let stripes: Vec<_> = copies.stripes.borrow().keys().copied().chain(probe).collect();
        let mut undecided: Vec<_> = stripes.into_iter().map(|stripe| volume.lock(stripe)).collect();
        let mut heirs = Vec::new();
        while !undecided.is_empty() {
            for (lock, outcome) in
                self.client.claim_all(session, std::mem::take(&mut undecided)).await?
            {
                let stripe = lock.halves().1;
                match outcome {
                    Ok(heir) => heirs.push(heir),
                    Err(Refusal::Limit) => undecided.push(lock),
                    Err(refusal) => {
                        let had_copy = copies.stripes.borrow_mut().remove(&stripe).is_some();
                        if had_copy && refusal == Refusal::TooLate {
                            tracing::error!(%session, stripe, "claimed too late: its last write is lost");
                        }
                    }
                }
            }
            if !undecided.is_empty() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
        if !heirs.is_empty() {
            tracing::info!(%session, stripes = heirs.len(), "granted first: inherited the locks");
        }
        Ok(heirs)
    }

    async fn flush_copy(&self, copies: &Copies, heir: Inherited) -> Result<(), Error> {
        let stripe = heir.lock_id().halves().1;
        let copy = copies.stripes.borrow().get(&stripe).cloned();
        if let Some(data) = copy {
            self.node.store.write(stripe, heir.token(), data).await.map_err(|_| Error::Lost)?;
            tracing::debug!(stripe, "flushed the copy to the store; releasing");
        }
        copies.stripes.borrow_mut().remove(&stripe);
        heir.release_settled().await
    }
}

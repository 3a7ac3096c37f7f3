//! The election for a named space. It asks etcd nothing while it stands by, and goes by the views.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::leader::{Leader, Orders, next_replica};
use super::registry::View;
use super::{COURTESY, PRECEDENCE, REFUSAL_DELAY, RETRY_DELAY, unready_for};
use crate::dispatch::ToControl;
use crate::model::Time;
use crate::record::etcd::{Etcd, Lease, SpaceEntry};
use crate::server::error::Cause;
use crate::wire::{Redirect, Unready};

pub struct Candidate {
    etcd: Etcd,
    leader: Leader,
    /// The revision that made the space.
    created: i64,
    campaigns: Rc<Semaphore>,
    vacant_since: Option<Time>,
    /// What control was last told.
    redirect: Redirect,
    may_follow: Option<bool>,
    /// What was last logged as being in the way.
    obstacle: String,
}

impl Candidate {
    pub fn new(etcd: Etcd, leader: Leader, created: i64, campaigns: Rc<Semaphore>) -> Self {
        let (vacant_since, redirect, may_follow, obstacle) = Default::default();
        Self { etcd, leader, created, campaigns, vacant_since, redirect, may_follow, obstacle }
    }

    pub async fn run(mut self, mut orders: Orders) {
        loop {
            let Err(cause) = self.follow_or_lead(&mut orders).await else { continue };
            let trouble = unready_for(&cause);
            let is_transient = trouble == Unready::CutOff;
            if !is_transient
                && std::mem::replace(&mut self.obstacle, cause.to_string()) != self.obstacle
            {
                tracing::error!(%cause, "cannot take part in the election");
            }
            self.stand_by(Redirect { trouble: Some(trouble), ..self.redirect.clone() });
            sleep(if is_transient { RETRY_DELAY } else { REFUSAL_DELAY }).await;
        }
    }

    async fn follow_or_lead(&mut self, orders: &mut Orders) -> Result<(), Cause> {
        let view = self.leader.views.latest();
        let entry =
            view.listing.spaces.get(&self.leader.space).filter(|it| it.created == self.created);
        let mut pause = Duration::MAX;
        if let Some(entry) = entry {
            // Following anew would hang up on a server that has yielded, before etcd has been asked.
            if self.leader.replica.is_none() || view.lease.is_none() || !is_usable(entry) {
                pause = self.follow(&view, entry).await?;
            }
            if let (Some(Ok(settings)), Some(lease)) = (&entry.settings, view.lease)
                && (pause.is_zero() || self.leader.replica.is_some())
            {
                (self.leader.settings, self.leader.max_memory) =
                    (Some(*settings), settings.max_memory);
                self.campaign(lease, orders).await?;
            }
        }
        tokio::select! {
            biased;
            replica = next_replica(orders) => self.leader.replica = Some(replica),
            _ = self.leader.views.next() => {}
            () = sleep(pause), if !pause.is_zero() => {}
        }
        Ok(())
    }

    /// Sends clients to the active server. Says how long to wait before taking its place.
    async fn follow(&mut self, view: &View, entry: &SpaceEntry) -> Result<Duration, Cause> {
        let trouble = view.trouble.as_ref().map(|it| it.0);
        let Some(holder) = &entry.active else {
            self.stand_by(Redirect { trouble, ..self.redirect.clone() });
            return Ok(self.await_turn(view, entry));
        };
        self.vacant_since = None;
        if view.lease.is_some_and(|it| it.id == holder.lease) {
            // Its term is over, or a campaign has landed late. The lease goes on for the other spaces.
            self.etcd.release(holder).await?;
            return Ok(Duration::MAX);
        }
        self.leader.saved.take_if(|table| table.stamp.epoch < holder.epoch);
        let may_follow = is_usable(entry) && entry.plan.is_some_and(|it| view.is_own(it.server));
        if self.may_follow.replace(may_follow) != Some(may_follow) {
            self.leader.tell(ToControl::MayFollow(may_follow));
        }
        let (epoch, active) = (holder.epoch, holder.addresses.clone());
        self.stand_by(Redirect { epoch, active, cluster: 0, trouble });
        Ok(Duration::MAX)
    }

    /// One that is in step goes first, since it needs no grace. Then the spaces are shared out.
    fn await_turn(&mut self, view: &View, entry: &SpaceEntry) -> Duration {
        if view.trouble.is_some() {
            // The vacancy that it finds later may be another, with a standby that goes first.
            self.vacant_since = None;
            return Duration::MAX;
        }
        if entry.has_standby && self.vacant_since.is_none() {
            self.leader.tell(ToControl::Vacant);
        }
        let is_chosen =
            view.first_choices.iter().any(|it| it.0 == self.leader.space && view.is_own(it.1));
        // One that has failed at it must not keep it from those that may not.
        let is_last = view.is_draining() || !self.obstacle.is_empty();
        let courtesies = if is_last { 2 } else { u32::from(!is_chosen) };
        let delay = PRECEDENCE * entry.has_standby.into() + COURTESY * courtesies;
        *self.vacant_since.get_or_insert_with(Time::now) + delay - Time::now()
    }

    async fn campaign(&mut self, lease: Lease, orders: &mut Orders) -> Result<(), Cause> {
        let turn = self.campaigns.clone();
        let turn = turn.acquire().await.expect("it is never closed");
        let life = self.leader.replica.as_ref().map(|(life, _)| *life);
        let (space, addresses) =
            ((self.leader.space, self.created), self.leader.addresses.borrow().clone());
        let won = self.etcd.campaign_under(lease, space, &addresses, life).await?;
        self.vacant_since = None;
        let Some(won) = won else {
            self.leader.replica = None;
            return Ok(());
        };
        let epoch = self.leader.lead(won, orders, || drop(turn)).await?;
        self.obstacle.clear();
        self.redirect = Redirect { epoch, ..Redirect::default() };
        self.leader.tell(ToControl::StandBy(self.redirect.clone()));
        Ok(())
    }

    /// A follower is told each time, since that is when it makes its link again.
    fn stand_by(&mut self, redirect: Redirect) {
        let is_news = std::mem::replace(&mut self.redirect, redirect) != self.redirect;
        if is_news || self.may_follow == Some(true) {
            self.leader.tell(ToControl::StandBy(self.redirect.clone()));
        }
    }
}

/// A server that cannot read the settings never takes the space, so nothing may be handed to it.
fn is_usable(entry: &SpaceEntry) -> bool {
    matches!(entry.settings, Some(Ok(_)))
}

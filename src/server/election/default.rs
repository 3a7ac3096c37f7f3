//! The election for `default`. It has keys and a lease of its own, as servers of the first release
//! expect, and it stands by only for as long as it could take over.

use std::sync::mpsc;
use std::time::Duration;

use tokio::time::sleep;

use super::leader::{Leader, Orders, next_replica};
use super::{COURTESY, PRECEDENCE, REFUSAL_DELAY, RETRY_DELAY, unready_for};
use crate::dispatch::ToControl;
use crate::model::{Address, ClusterId, Time};
use crate::record::etcd::{Etcd, EtcdError};
use crate::server::error::Cause;
use crate::wire::{Redirect, Unready};

/// Each one is a write to etcd's log, though not to its keys.
const REHEARSAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Candidate {
    etcd: Etcd,
    leader: Leader,
    /// When it last made sure that it could take over, and what was then in the way.
    rehearsal: Option<(Time, Option<Unready>)>,
    /// What was last logged as being in the way. When one cause is mended, the next must show.
    obstacle: String,
    /// For an error that stops the server from starting. Dropped once it has started.
    start_error: Option<mpsc::Sender<Cause>>,
    /// What clients are told while it stands by.
    redirect: Redirect,
}

impl Candidate {
    pub fn new(etcd: Etcd, leader: Leader, start_error: mpsc::Sender<Cause>) -> Self {
        let (rehearsal, obstacle, redirect) = Default::default();
        Self { etcd, leader, rehearsal, obstacle, start_error: Some(start_error), redirect }
    }

    pub async fn resign(&mut self) {
        for _ in 0..self.etcd.members() {
            let _ = self.etcd.resign().await;
        }
    }

    pub async fn run(&mut self, orders: &mut Orders) {
        let (mut failures, mut last_trouble) = (0, Unready::CutOff);
        loop {
            let Err(cause) = self.follow_or_lead(orders).await else {
                (failures, last_trouble) = (0, Unready::CutOff);
                continue;
            };
            let trouble = unready_for(&cause);
            let is_transient = trouble == Unready::CutOff;
            if let Some(start_error) =
                self.start_error.take_if(|_| !is_transient && trouble != Unready::Alarm)
            {
                let _ = start_error.send(cause);
                return;
            }
            (failures, self.rehearsal) = (failures + 1, None);
            // An outage that was logged must not hide an error that outlasts it.
            let is_new = (std::mem::replace(&mut last_trouble, trouble) != trouble)
                | (!is_transient && self.note_obstacle(&cause));
            if failures == self.etcd.members() || is_new {
                tracing::error!(%cause, "cannot take part in the election");
                self.stand_by(Redirect { trouble: Some(trouble), ..self.redirect.clone() });
            }
            if !is_transient {
                let _ = self.etcd.resign().await;
            }
            sleep(if is_transient { RETRY_DELAY } else { REFUSAL_DELAY }).await;
        }
    }

    async fn follow_or_lead(&mut self, orders: &mut Orders) -> Result<(), Cause> {
        self.etcd.resign().await?;
        if self.leader.replica.is_none() {
            tokio::select! {
                biased;
                replica = next_replica(orders) => self.leader.replica = Some(replica),
                is_vacant = self.follow() => if !is_vacant? { return Ok(()) },
            }
        }
        let life = self.leader.replica.as_ref().map(|(life, _)| *life);
        let addresses = self.leader.addresses.borrow().clone();
        let Some(won) = self.etcd.campaign(&addresses, life).await? else {
            self.leader.replica = None;
            return Ok(());
        };
        let on_start = || (self.obstacle, self.start_error) = Default::default();
        let epoch = self.leader.lead(won, orders, on_start).await?;
        self.stand_by(Redirect { epoch, ..Redirect::default() });
        Ok(())
    }

    /// Sends clients to the active server, until it may have changed. Says whether there is none.
    async fn follow(&mut self) -> Result<bool, EtcdError> {
        let is_draining = self.leader.views.latest().is_draining();
        self.leader.tell(ToControl::MayFollow(!is_draining));
        let Some(active) = self.etcd.active().await? else {
            // One that is in step needs no grace, so it goes first. It cannot wait for silence: a
            // server may go on beating until its next renewal shows that it has lost the key.
            if self.etcd.names_a_standby().await? {
                self.leader.tell(ToControl::Vacant);
                sleep(PRECEDENCE).await;
            }
            if is_draining {
                sleep(COURTESY).await;
            }
            return Ok(true);
        };
        let epoch = active.epoch;
        self.leader.saved.take_if(|table| table.stamp.epoch < epoch);
        let mut redirect =
            Redirect { epoch, active: active.addresses.clone(), ..self.redirect.clone() };
        if self.start_error.is_none() && redirect != self.redirect {
            // Clients are not to wait for the rehearsal.
            self.leader.tell(ToControl::StandBy(redirect.clone()));
        }
        (redirect.cluster, redirect.trouble) = self.rehearse().await?;
        if redirect.trouble.is_none()
            && epoch > 0
            && (epoch, &redirect.active, None)
                != (self.redirect.epoch, &self.redirect.active, self.redirect.trouble)
        {
            tracing::info!(active = Address::join(&redirect.active), epoch, "standing by");
        }
        self.stand_by(redirect);
        self.etcd.await_change(&active).await.map(|()| false)
    }

    /// Reading etcd proves too little: a takeover also writes there, and must understand the record.
    async fn rehearse(&mut self) -> Result<(ClusterId, Option<Unready>), EtcdError> {
        let mut cluster = self.redirect.cluster;
        if let Some((_, trouble)) = self.rehearsal.filter(|it| {
            Time::now() - it.0 < REHEARSAL_INTERVAL && (cluster != 0 || it.1.is_some())
        }) {
            return Ok((cluster, trouble));
        }
        let trouble = match self.etcd.rehearse().await {
            Ok(found) => {
                cluster = found.unwrap_or(0);
                self.obstacle.clear();
                None
            }
            Err(error @ EtcdError::Unavailable(_)) => return Err(error),
            Err(error) => {
                let cause = Cause::Etcd(error);
                if self.note_obstacle(&cause) {
                    tracing::error!(%cause, "this standby could not take over");
                }
                Some(unready_for(&cause))
            }
        };
        self.rehearsal = Some((Time::now(), trouble));
        Ok((cluster, trouble))
    }

    /// Says whether it is another than the last.
    fn note_obstacle(&mut self, cause: &Cause) -> bool {
        std::mem::replace(&mut self.obstacle, cause.to_string()) != self.obstacle
    }

    fn stand_by(&mut self, redirect: Redirect) {
        self.redirect = redirect.clone();
        self.leader.tell(ToControl::StandBy(redirect));
        self.start_error = None;
    }
}

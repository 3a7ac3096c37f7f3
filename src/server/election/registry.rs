//! Keeps the server listed in etcd's directory, and shows the other tasks what that says.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::{REFUSAL_DELAY, RETRY_DELAY, placement, unready_for};
use crate::model::{Address, SpaceName, Time};
use crate::record::etcd::{Directory, EtcdError, Lease, Listing, ServerEntry};
use crate::server::advertised::Advertised;
use crate::server::error::Cause;
use crate::wire::Unready;

const READ_INTERVAL_MAX: Duration = Duration::from_millis(500);
/// So that a burst of changes takes few reads.
const READ_INTERVAL_MIN: Duration = Duration::from_millis(2);
const READS_PER_LEASE: u32 = 4;

#[derive(Clone, Default)]
pub struct View {
    /// The last that could be read.
    pub listing: Listing,
    /// The server's.
    pub lease: Option<Lease>,
    /// Who is to take each vacant space.
    pub first_choices: Vec<(SpaceName, Address)>,
    /// When the last read began, and what was in its way.
    pub tried_at: Time,
    pub trouble: Option<(Unready, String)>,
}

impl View {
    /// None until it has been listed.
    pub fn own_entry(&self) -> Option<&ServerEntry> {
        self.listing.servers.iter().find(|it| Some(it.lease) == self.lease.map(|it| it.id))
    }

    pub fn is_own(&self, address: Address) -> bool {
        self.own_entry().is_some_and(|it| it.addresses.contains(&address))
    }

    pub fn is_draining(&self) -> bool {
        self.own_entry().is_some_and(|it| it.is_draining)
    }
}

#[derive(Clone)]
pub struct Views {
    receiver: watch::Receiver<Rc<View>>,
    hurry: Rc<Notify>,
}

impl Views {
    pub fn latest(&mut self) -> Rc<View> {
        self.receiver.borrow_and_update().clone()
    }

    pub async fn next(&mut self) -> Rc<View> {
        if self.receiver.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.latest()
    }

    /// Has the directory read again now.
    pub fn hurry(&self) {
        self.hurry.notify_one();
    }

    /// One from a read that begins after this call.
    pub async fn fresh(&mut self) -> Rc<View> {
        let now = Time::now();
        self.hurry();
        loop {
            let view = self.next().await;
            if view.tried_at >= now {
                return view;
            }
        }
    }
}

pub struct Registry {
    directory: Directory,
    addresses: Advertised,
    lease: Option<Lease>,
    /// What etcd has under that lease, if that is known.
    enlisted: Option<Vec<Address>>,
    kept_alive_at: Time,
    views: watch::Sender<Rc<View>>,
    hurry: Rc<Notify>,
}

impl Registry {
    pub fn new(directory: Directory, addresses: Advertised) -> (Self, Views) {
        let ((views, receiver), hurry) = (watch::channel(Rc::default()), Rc::new(Notify::new()));
        let (lease, enlisted, kept_alive_at) = Default::default();
        let registry = Self {
            directory,
            addresses,
            lease,
            enlisted,
            kept_alive_at,
            views,
            hurry: hurry.clone(),
        };
        (registry, Views { receiver, hurry })
    }

    /// The election for `default` logs what is wrong with etcd.
    pub async fn run(&mut self) {
        let mut failures = 0;
        loop {
            let tried_at = Time::now();
            let listing = match self.directory.read().await {
                Ok(listing) => listing,
                Err(error) => {
                    failures += 1;
                    let (text, trouble) = (error.to_string(), unready_for(&Cause::Etcd(error)));
                    if failures >= self.directory.members() || trouble != Unready::CutOff {
                        let last = View::clone(&self.views.borrow());
                        self.views.send_replace(
                            View { tried_at, trouble: Some((trouble, text)), ..last }.into(),
                        );
                    }
                    sleep(if trouble == Unready::CutOff { RETRY_DELAY } else { REFUSAL_DELAY })
                        .await;
                    continue;
                }
            };
            failures = 0;
            let (revision, first_choices) = (listing.revision, placement::first_choices(&listing));
            let view = Rc::new(View {
                listing,
                lease: self.lease,
                first_choices,
                tried_at,
                trouble: None,
            });
            self.views.send_replace(view.clone());
            match self.stay_listed(&view).await {
                Ok(()) => self.rest(revision).await,
                Err(error) => {
                    tracing::debug!(%error, "cannot stay in etcd's directory");
                    let is_passing =
                        matches!(error, EtcdError::Unavailable(_) | EtcdError::NotFound);
                    sleep(if is_passing { RETRY_DELAY } else { self.interval() }).await;
                }
            }
        }
    }

    fn interval(&self) -> Duration {
        self.lease
            .map_or(READ_INTERVAL_MAX, |it| READ_INTERVAL_MAX.min(it.length / READS_PER_LEASE))
    }

    async fn stay_listed(&mut self, view: &View) -> Result<(), EtcdError> {
        let addresses = self.addresses.borrow().clone();
        // A namesake has only hidden its entry. Taking turns at that would never end.
        let has_namesake = view.listing.server_at(addresses[0]).is_some();
        if self.enlisted.is_some() && view.own_entry().is_none() && !has_namesake {
            (self.lease, self.enlisted) = (None, None);
        }
        let lease = match self.lease {
            Some(lease) => lease,
            None => *self.lease.insert(self.directory.grant().await?),
        };
        if self.enlisted.as_ref() != Some(&addresses) {
            let enlisted = self.directory.enlist(lease, &addresses).await;
            self.lease = self.lease.filter(|_| !matches!(enlisted, Err(EtcdError::NotFound)));
            self.enlisted = enlisted.map(|()| Some(addresses))?;
        }
        let now = Time::now();
        if now - self.kept_alive_at + self.interval() >= lease.length / READS_PER_LEASE {
            self.directory.keep_alive(lease).await?;
            self.kept_alive_at = now;
        }
        Ok(())
    }

    async fn rest(&mut self, revision: i64) {
        let interval = self.interval();
        sleep(READ_INTERVAL_MIN).await;
        tokio::select! {
            Ok(()) = self.directory.await_change(revision) => {}
            () = self.hurry.notified() => {}
            () = sleep(interval) => {}
        }
    }

    pub async fn resign(&mut self) {
        if let Some(lease) = self.lease.take() {
            let _ = self.directory.revoke(lease).await;
        }
    }
}

//! Finds a backup, mirrors to it while it answers, and moves on when it does not.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use heirlock::NodeId;
use heirlock::mirror::Candidate;

use super::BackupChoice;
use super::session::Session;
use crate::reference::peer::Peer;
use crate::reference::rpc::Call;

const RETRY_DELAY: Duration = Duration::from_millis(100);
/// How often the members are looked at again, though no change has been heard of.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A node whose stream has ended is asked last for this long, and is no reason to leave another. It
/// doubles each time that the node fails before it is used.
const SHUN_TIME: Duration = Duration::from_secs(30);
const SHUN_TIME_MAX: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Search {
    /// Since when, and for how long.
    shunned: HashMap<NodeId, (Instant, Duration)>,
    /// What the log last said of writing through, since the last stream.
    last_logged: String,
}

enum Ending {
    Superseded,
    Broken { was_used: bool, cause: io::Error },
}

impl Search {
    fn shunned_since(&self, node: NodeId) -> Option<Instant> {
        self.shunned.get(&node).filter(|(since, time)| since.elapsed() < *time).map(|it| it.0)
    }

    fn shun(&mut self, node: NodeId, was_used: bool) {
        self.shunned.retain(|_, (since, _)| since.elapsed() < 2 * SHUN_TIME_MAX);
        let is_anew = was_used || self.shunned_since(node).is_some();
        let doubled = self.shunned.get(&node).filter(|_| !is_anew).map(|it| 2 * it.1);
        self.shunned
            .insert(node, (Instant::now(), doubled.unwrap_or(SHUN_TIME).min(SHUN_TIME_MAX)));
    }

    fn note(&mut self, backup: NodeId, address: &Peer, ending: Ending) {
        let Ending::Broken { was_used, cause } = ending else {
            return tracing::info!(backup, "leaving the backup for one in another failure domain");
        };
        if was_used {
            self.last_logged.clear();
        }
        self.shun(backup, was_used);
        self.complain(Some(backup), &format!("{address}: {cause}"));
    }

    fn complain(&mut self, backup: Option<NodeId>, cause: &str) {
        if std::mem::replace(&mut self.last_logged, cause.into()) != cause {
            tracing::warn!(backup, cause, "the backup is away; writing through");
        }
    }
}

impl Session {
    pub async fn keep_mirroring(self: &Rc<Self>) {
        let mut search = Search::default();
        loop {
            match &self.node.settings.backup {
                BackupChoice::None => {
                    let _ = self.mirror.has_tried.set(());
                    return;
                }
                BackupChoice::Fixed(node, address) => {
                    let ending = self.mirror_to(*node, address, std::future::pending()).await;
                    search.note(*node, address, ending);
                }
                BackupChoice::Auto => self.mirror_to_best(&mut search).await,
            }
            let _ = self.mirror.has_tried.set(());
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn mirror_to_best(self: &Rc<Self>, search: &mut Search) {
        let candidates = self.candidates().await.into_iter();
        // Of those that are shunned, the one that was tried longest ago.
        let Some(best) = candidates.min_by_key(|it| search.shunned_since(it.node)) else {
            search.complain(None, "no other node of this volume offers to be one");
            let _ = self.mirror.has_tried.set(());
            return self.await_members().await;
        };
        let superseded = async {
            while best.is_apart || !self.reaches_another_domain(search).await {
                self.await_members().await;
            }
        };
        let address = Rc::new(Peer::new(best.address.clone()));
        let ending = self.mirror_to(best.node, &address, superseded).await;
        search.note(best.node, &address, ending);
    }

    /// A backup that works is not left for one that does not answer.
    async fn reaches_another_domain(&self, search: &mut Search) -> bool {
        for Candidate { node, address, is_apart, .. } in self.candidates().await {
            if is_apart && search.shunned_since(node).is_none() {
                let ping = async {
                    self.node.dial(&Peer::new(address.clone())).await?.call(&Call::Ping).await
                };
                let Err(cause) = ping.await else { return true };
                tracing::warn!(node, address, %cause, "cannot reach a node in another failure domain");
                search.shun(node, false);
            }
        }
        false
    }

    async fn candidates(&self) -> Vec<Candidate> {
        let members = self.client.members().await.unwrap_or_default();
        self.node.offer.candidates(self.node.settings.node, &members)
    }

    async fn await_members(&self) {
        let _ = tokio::time::timeout(REVIEW_INTERVAL, self.members_changed.notified()).await;
    }

    /// Returns once the lock server knows again that this session writes through.
    async fn mirror_to(
        self: &Rc<Self>,
        backup: NodeId,
        address: &Rc<Peer>,
        superseded: impl Future<Output = ()>,
    ) -> Ending {
        let link = match self.node.dial(address).await {
            Ok(link) => link,
            Err(cause) => return Ending::Broken { was_used: false, cause },
        };
        let session = Rc::downgrade(self);
        link.on_receipt(move |receipt| {
            _ = session.upgrade().map(|it| it.tell(|it| it.answered(receipt)))
        });
        self.mirror.link.replace(Some(link.clone()));
        let naming = self.tell(|primary| primary.open(backup)).expect("the last stream is over");
        let mut was_used = false;
        let using = async {
            while self.mirror.backup().is_none() {
                self.mirror.changed.notified().await;
            }
            self.mirror.named.replace(Some((address.clone(), naming)));
            tracing::info!(backup, "mirroring");
            (was_used, _) = (true, self.mirror.has_tried.set(()));
            superseded.await;
        };
        let cause = tokio::select! {
            cause = link.broken() => Some(cause),
            () = using => None,
        };
        link.break_off("the stream is over");
        self.mirror.link.take();
        self.tell(|primary| primary.break_stream(naming));
        while !self.mirror.is_off() {
            self.mirror.changed.notified().await;
        }
        self.mirror.named.take();
        cause.map_or(Ending::Superseded, |cause| Ending::Broken { was_used, cause })
    }
}

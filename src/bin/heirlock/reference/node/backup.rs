//! A node as the backup of others: it takes their calls, and carries out the duties of its [`Copies`].

use std::cell::RefCell;
use std::net::TcpListener;
use std::rc::{Rc, Weak};
use std::time::Duration;

use heirlock::mirror::{self, Copies, Duty, Order};
use heirlock::{Error, Inherited, LockId, NodeId, Refusal, SessionId, Token};

use super::Node;
use super::report::{CLAIMS, STORE};
use super::session::Session;
use crate::reference::net::{self, Writer};
use crate::reference::patch::Patch;
use crate::reference::rpc::{self, Answer, Call};

const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Primaries {
    pub copies: RefCell<Copies<Patch>>,
    connections: RefCell<Vec<Weak<Writer>>>,
}

impl Primaries {
    pub fn new(node: NodeId, bytes_max: usize) -> Self {
        Self { copies: Copies::new(node, bytes_max).into(), connections: RefCell::default() }
    }
}

impl Node {
    pub async fn serve_primaries(self: Rc<Self>, listener: TcpListener) {
        net::accept(listener, |reader, writer| {
            let (node, mut connections) = (self.clone(), self.primaries.connections.borrow_mut());
            connections.retain(|it| it.strong_count() > 0);
            connections.push(Rc::downgrade(&writer));
            rpc::serve(reader, writer, self.settings.keys.clone(), move |call| {
                node.clone().answer(call)
            })
        })
        .await;
    }

    fn can_claim(&self) -> bool {
        self.session().is_some_and(|it| it.client.is_valid())
    }

    async fn answer(self: Rc<Self>, call: Call) -> Answer {
        match call {
            Call::Mirror(_, mirror::Call { order: Order::Open(_), .. })
                if self.store.away_for().is_some() =>
            {
                Answer::refusal("the backup has lost the store")
            }
            Call::Mirror(volume, call) if volume == self.store.volume.id => {
                self.spin.extend();
                let taken = self.primaries.copies.borrow_mut().take(call, self.can_claim());
                taken.map_or_else(Answer::refusal, Answer::Mirrored)
            }
            Call::Mirror(..) => Answer::refusal("the backup uses another volume; check --store"),
            Call::CanInherit(session, naming) => {
                let has_copies = self.primaries.copies.borrow().covers(session, naming);
                match has_copies && self.can_claim() && self.store.answers().await {
                    true => Answer::DONE,
                    false => Answer::Failed("it lacks the copies, a session or the store".into()),
                }
            }
            _ => Answer::refusal("this is a cache node's mirror port, not a store"),
        }
    }
}

impl Session {
    /// The way to change the copies that may give them duties.
    pub fn tell_copies(self: &Rc<Self>, news: impl FnOnce(&mut Copies<Patch>)) {
        let copies = &mut *self.node.primaries.copies.borrow_mut();
        news(copies);
        while let Some(duty) = copies.poll() {
            self.start_duty(duty);
        }
    }

    pub fn inherit(self: &Rc<Self>, session: SessionId, naming: Option<u64>) {
        self.tell_copies(|copies| {
            if copies.failed(session, naming) {
                tracing::warn!(%session, "its copies are from an earlier turn as the backup, and are dropped");
            }
        });
    }

    pub async fn drop_needless_copies(self: &Rc<Self>) {
        loop {
            let change = self.members_changed.notified();
            let Some(members) = self.members_after_notices().await else { return };
            self.tell_copies(|copies| copies.retain(&members));
            change.await;
        }
    }

    /// Finishes when no session depends on this node: each has un-named it, or has failed and
    /// been flushed.
    pub async fn resign_as_backup(self: &Rc<Self>) {
        let _ = self.client.publish(&[]);
        self.tell_copies(Copies::resign);
        let connections = self.node.primaries.connections.take();
        connections.iter().filter_map(Weak::upgrade).for_each(|it| it.hang_up());
        while let Some(members) = self.members_after_notices().await
            && self.node.primaries.copies.borrow().is_needed(&members)
        {
            let _ = tokio::time::timeout(RETRY_DELAY, self.members_changed.notified()).await;
        }
    }

    /// An error means that this session is ending. The copies stay, for the next one.
    fn start_duty(self: &Rc<Self>, duty: Duty<Patch>) {
        let take_hold = |failed, lock| self.inherited.borrow_mut().remove(&(failed, lock));
        match duty {
            Duty::Claim(failed, locks) => {
                self.spawn(async move |this| this.claim(failed, locks).await)
            }
            Duty::Done(session) => {
                let done = self.client.done(session);
                self.spawn(async move |_| {
                    _ = done.await.map(|()| tracing::info!(%session, "said done"))
                });
            }
            Duty::GiveUp(session) => {
                tracing::warn!(%session, "has no copies that it can vouch for, and gives up");
                drop(self.client.give_up(session));
            }
            Duty::Store(failed, lock, token, patch) => {
                self.spawn(async move |this| this.flush_copy(failed, lock, token, patch).await);
            }
            Duty::Settle(session, lock) => {
                let settling = take_hold(session, lock).map(Inherited::release_settled);
                self.spawn(async move |this| {
                    if settling.expect("it was claimed").await.is_ok() {
                        this.tell_copies(|copies| copies.settled(session, lock));
                    }
                });
                if self.inherited.borrow().is_empty() {
                    tracing::info!(%session, "released every inherited lock");
                }
            }
            Duty::Release(failed, lock) => drop(take_hold(failed, lock)),
            Duty::ReportLoss(session, lock) => {
                let stripe = lock.halves().1;
                tracing::error!(%session, stripe, "claimed too late: its last write is lost");
            }
        }
    }

    async fn claim(self: &Rc<Self>, session: SessionId, locks: Vec<LockId>) {
        let claiming = self.client.claim_all(session, locks.clone());
        let outcomes = match self.node.waits.during(CLAIMS, None, claiming).await {
            Ok(outcomes) => outcomes,
            Err(Error::Refused(refusal)) => {
                locks.into_iter().map(|it| (it, Err(refusal))).collect()
            }
            Err(_) => return,
        };
        if outcomes.iter().any(|it| matches!(it.1, Err(Refusal::Limit | Refusal::Overlap))) {
            tokio::time::sleep(RETRY_DELAY).await;
        }
        if let stripes @ 1.. = outcomes.iter().filter(|it| it.1.is_ok()).count() {
            tracing::info!(%session, stripes, "granted first: inherited the locks");
        }
        for (lock, outcome) in outcomes {
            let token = outcome.as_ref().map(Inherited::token).map_err(|&refusal| refusal);
            self.inherited.borrow_mut().extend(outcome.ok().map(|hold| ((session, lock), hold)));
            self.tell_copies(|copies| copies.claimed(session, lock, token));
        }
    }

    async fn flush_copy(
        self: &Rc<Self>,
        failed: SessionId,
        lock: LockId,
        token: Token,
        patch: Patch,
    ) {
        let stripe = lock.halves().1;
        let writing = self.node.store.write(stripe, token, patch);
        let stored = self.node.waits.during(STORE, Some(stripe), writing).await;
        match &stored {
            Ok(()) => tracing::debug!(stripe, "flushed the copy to the store; releasing"),
            Err(fenced) => tracing::warn!(stripe, %fenced, "a copy was refused"),
        }
        self.tell_copies(|copies| copies.stored(failed, lock, stored.is_ok()));
    }
}

//! Carries out the tasks of a session's [`Primary`].

use std::cell::RefCell;
use std::rc::Rc;

use heirlock::mirror::{Primary, Task};
use heirlock::{Backup, FlushCompletion, Guard, LockId, NodeId, SessionId, Token};
use tokio::sync::{Notify, SetOnce, oneshot};

use super::report::{NAMING, STORE};
use super::session::Session;
use crate::reference::patch::Patch;
use crate::reference::peer::Peer;
use crate::reference::rpc::{Call, Caller};

pub enum Tag {
    Request(oneshot::Sender<()>),
    Hook(FlushCompletion),
}

pub struct Mirror {
    primary: RefCell<Primary<Patch, Tag>>,
    /// To the backup of the present stream.
    pub link: RefCell<Option<Rc<Caller>>>,
    /// Where the backup is and its naming, for as long as it is named.
    pub named: RefCell<Option<(Rc<Peer>, u64)>>,
    /// Writes wait for the first try at finding a backup, rather than all going to the store.
    pub has_tried: SetOnce<()>,
    /// The lock server has confirmed a change of backup.
    pub changed: Notify,
}

impl Mirror {
    pub fn new(session: SessionId, bytes_max: usize) -> Self {
        let (link, named, has_tried, changed) = Default::default();
        Self { primary: Primary::new(session, bytes_max).into(), link, named, has_tried, changed }
    }

    pub fn unflushed(&self, guard: &Guard) -> Option<Patch> {
        self.primary.borrow().unflushed(guard.lock_id())
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.primary.borrow().unflushed_bytes()
    }

    pub fn is_clean(&self, lock: LockId) -> bool {
        self.primary.borrow().is_clean(lock)
    }

    pub fn is_off(&self) -> bool {
        self.primary.borrow().is_off()
    }

    pub fn backup(&self) -> Option<NodeId> {
        self.primary.borrow().backup()
    }

    pub fn leftovers(&self) -> Vec<(LockId, Token, Patch)> {
        self.primary.borrow().leftovers().collect()
    }
}

impl Session {
    /// The one way to change the primary.
    pub fn tell<R>(self: &Rc<Self>, news: impl FnOnce(&mut Primary<Patch, Tag>) -> R) -> R {
        let primary = &mut *self.mirror.primary.borrow_mut();
        let outcome = news(primary);
        while let Some(task) = primary.poll() {
            self.start(task);
        }
        outcome
    }

    /// Makes a request at once, and finishes when that does.
    pub fn ask(
        self: &Rc<Self>,
        request: impl FnOnce(&mut Primary<Patch, Tag>, Tag),
    ) -> impl Future<Output = ()> {
        let (sender, finished) = oneshot::channel();
        self.tell(|primary| request(primary, Tag::Request(sender)));
        async { finished.await.expect("the primary lasts as long as its session") }
    }

    fn start(self: &Rc<Self>, task: Task<Patch, Tag>) {
        match task {
            Task::Call(call) => {
                let call = Call::Mirror(self.node.store.volume.id, call);
                self.mirror.link.borrow().iter().for_each(|link| link.tell(&call));
            }
            Task::Store(lock, token, patch) => {
                self.spawn(async move |this| this.store(lock, token, patch).await);
            }
            Task::Name(node, naming) => self.await_change(self.client.name_backup(node, naming)),
            Task::Unname => self.await_change(self.client.set_backup(Backup::WriteThrough)),
            Task::Finished(Tag::Request(sender)) => _ = sender.send(()),
            Task::Finished(Tag::Hook(completion)) => completion.succeed(),
        }
    }

    async fn store(self: &Rc<Self>, lock: LockId, token: Token, patch: Patch) {
        let stripe = lock.halves().1;
        let writing = self.node.store.write(stripe, token, patch);
        match self.node.waits.during(STORE, Some(stripe), writing).await {
            Ok(()) => {
                self.idle.note(stripe);
                self.tell(|primary| primary.stored(lock));
            }
            Err(fenced) => {
                tracing::warn!(stripe, %fenced, "a write was refused, so this session is over");
                self.client.abandon().await;
            }
        }
    }

    fn await_change(self: &Rc<Self>, change: heirlock::Pending<Result<(), heirlock::Error>>) {
        self.spawn(async move |this| {
            // An error means that the session is ending.
            if this.node.waits.during(NAMING, None, change).await.is_ok() {
                this.tell(Primary::backup_set);
                this.mirror.changed.notify_waiters();
            }
        });
    }
}

//! An open lockspace: its locks, and the waiting for their answers.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use heirlock::internals::agent::{Action, Call, EUNLOCK, Opening, Reply, is_lockspace_name};
use libc::EINVAL;

use crate::Status;
use crate::link::{Broken, Link};
use crate::lock::{Callback, Lock};

/// For all handles, so that a lock is not taken for one of another lockspace.
static LAST_ID: AtomicU32 = AtomicU32::new(0);

pub struct Lockspace {
    descriptor: RawFd,
    state: Mutex<State>,
}

struct State {
    link: Link,
    locks: BTreeMap<u32, Lock>,
    /// On the handle itself. Its id is 0.
    unanswered: Option<Call>,
    /// By id, the calls that are being waited for, and their status once it has come.
    awaited: BTreeMap<u32, Option<Status>>,
}

impl Lockspace {
    pub fn open(name: &str, how: Opening) -> Result<Self, Status> {
        if !is_lockspace_name(name) {
            return Err(EINVAL);
        }
        let link = Link::open(name, how).map_err(|error| error.raw_os_error())?;
        let (descriptor, locks, awaited) = (link.descriptor(), BTreeMap::new(), BTreeMap::new());
        Ok(Self { descriptor, state: Mutex::new(State { link, locks, unanswered: None, awaited }) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic does not get past the C functions")
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.state().link.lockspace() == name
    }

    pub fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    /// Adds a lock, on which something must then be started. Gives its id.
    pub fn add(&self, lock: Lock) -> u32 {
        let mut state = self.state();
        let mut ids =
            std::iter::repeat_with(|| LAST_ID.fetch_add(1, Ordering::Relaxed).wrapping_add(1));
        let id = ids.find(|id| *id != 0 && !state.locks.contains_key(id)).expect("it has no end");
        state.locks.insert(id, lock);
        id
    }

    /// Sends what `start` makes of a lock. If it `waits`, it gives the status of the completion.
    pub fn act(
        &self,
        id: u32,
        waits: bool,
        start: impl FnOnce(&mut Lock) -> Result<Option<Action>, Status>,
    ) -> Result<(), Status> {
        let mut state = self.state();
        let lock = state.locks.get_mut(&id).ok_or(EINVAL)?;
        let (outcome, resource) = (start(lock), lock.resource.clone());
        if lock.is_gone() {
            state.locks.remove(&id);
        }
        let Some(action) = outcome? else { return Ok(()) };
        state.send(&Call::OnLock { id, resource, action });
        if waits { self.wait(state, id) } else { Ok(()) }
    }

    /// Makes a call on the handle itself, and waits for its answer.
    pub fn call(&self, call: Call) -> Result<(), Status> {
        let mut state = self.state();
        state.unanswered = Some(call.clone());
        state.send(&call);
        self.wait(state, 0)
    }

    /// Runs the callbacks that come up meanwhile, as libdlm does.
    fn wait<'a>(&'a self, mut state: MutexGuard<'a, State>, id: u32) -> Result<(), Status> {
        state.awaited.insert(id, None);
        loop {
            let callback = state.take_reply(true);
            let status = state.awaited.get(&id).copied().unwrap_or(Some(0));
            if status.is_some() {
                state.awaited.remove(&id);
            }
            drop(state);
            callback.into_iter().for_each(Callback::run);
            state = self.state();
            // A callback that has waited for something may have met this answer too.
            let status = status.or_else(|| state.awaited.get(&id).copied().unwrap_or(Some(0)));
            if let Some(status) = status {
                state.awaited.remove(&id);
                return if matches!(status, 0 | EUNLOCK) { Ok(()) } else { Err(status) };
            }
        }
    }

    /// Runs the callbacks that are due.
    pub fn dispatch(&self) {
        loop {
            let Some(callback) = self.state().take_reply(false) else { return };
            callback.run();
        }
    }
}

impl State {
    fn send(&mut self, call: &Call) {
        if self.link.send(call).is_err() {
            self.reconnect();
        }
    }

    /// An agent that no longer has the lockspace stays connected, and says so to each call.
    fn reconnect(&mut self) {
        loop {
            let is_gone = self.link.reconnect(Opening::Again).is_err();
            let on_locks = self.locks.iter().flat_map(|(&id, lock)| {
                let call =
                    move |action| Call::OnLock { id, resource: lock.resource.clone(), action };
                lock.actions_unanswered().map(call)
            });
            let mut calls = on_locks.chain(self.unanswered.clone());
            if calls.try_for_each(|call| self.link.send(&call)).is_ok() {
                // The release was done, and only its answer is missing.
                if is_gone && matches!(self.unanswered, Some(Call::Release { .. })) {
                    self.unanswered = None;
                }
                return;
            }
        }
    }

    /// None if nothing has come.
    fn take_reply(&mut self, waits: bool) -> Option<Callback> {
        let reply = loop {
            match self.link.receive(waits) {
                Ok(reply) => break reply?,
                Err(Broken) => self.reconnect(),
            }
        };
        let (id, completion) = match reply {
            Reply::Blocks { id } => {
                return Some(self.locks.get(&id).map_or(Callback::NONE, Lock::on_blocking));
            }
            Reply::Done { id: 0, status, .. } => {
                (0, Some((self.unanswered.take().map_or(0, |_| status), Callback::NONE)))
            }
            Reply::Done { id, status, value } => {
                (id, self.locks.get_mut(&id).and_then(|lock| lock.complete(id, status, value)))
            }
        };
        let Some((status, callback)) = completion else { return Some(Callback::NONE) };
        if self.locks.get(&id).is_some_and(Lock::is_gone) {
            self.locks.remove(&id);
        }
        self.awaited.entry(id).and_modify(|awaited| _ = awaited.get_or_insert(status));
        Some(callback)
    }
}

//! A caller that blocks reads its shard's socket itself, and the driver is not woken meanwhile.
//! One caller at a time *leads* like that. It acts on whatever comes, for whomever.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use super::session::Session;
use super::shards::Shard;
use crate::client::Error;
use crate::client::core::{Part, Ticket};
use crate::client::net::{INPUT, Socket};
use crate::client::sync::Doorbell;
use crate::client::sync::atomic::AtomicU8;
use crate::model::{LockId, Time};

#[derive(Default)]
pub struct Lead {
    /// Made by the first leader.
    bell: Option<Arc<Bell>>,
    pub is_taken: bool,
}

impl Lead {
    pub fn waker(&self) -> Option<Waker> {
        self.bell.clone().filter(|_| self.is_taken).map(Waker::from)
    }
}

/// Wakes a leader whose answer has come from another thread.
pub struct Bell {
    state: AtomicU8,
    doorbell: Doorbell,
}

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if self.state.swap(RUNG, AcqRel) == ASLEEP {
            self.doorbell.ring();
        }
    }
}

struct Leader<'a> {
    session: &'a Session,
    shard: usize,
    socket: Arc<Socket>,
    bell: Arc<Bell>,
}

/// Blocks until a ticket is answered, by something that happens to this lock.
pub fn wait_for<T>(session: &Session, lock: LockId, ticket: &Ticket<T>) -> Result<T, Error> {
    let lead = || Leader::start(session, lock)?.wait_for(|it| ticket.poll(it), None);
    let led = ticket.take_answer().or_else(lead);
    led.unwrap_or_else(|| pollster::block_on(std::future::poll_fn(|it| ticket.poll(it.waker()))))
}

/// Leads until `poll` is ready or `limit` has passed, if the socket can be led.
pub fn poll_for<T>(
    session: &Session,
    lock: LockId,
    limit: Duration,
    poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    session.check_process().ok()?;
    Leader::start(session, lock)?.wait_for(poll, Some(Time::now() + limit))
}

impl Shard {
    /// Anything out of the ordinary is the driver's business.
    fn can_be_led(&mut self) -> Option<&Arc<Socket>> {
        let is_trusted = self.cache.is_trusted();
        let (link, socket) = self.link();
        socket.filter(|_| is_trusted && !link.calls() && link.backlog() == 0 && link.wants_input())
    }
}

impl<'a> Leader<'a> {
    fn start(session: &'a Session, lock: LockId) -> Option<Self> {
        let (index, shard) = session.shards.lock_for(lock);
        session.change(shard, |shard| {
            shard.send();
            let socket = shard.can_be_led()?.clone();
            if shard.lead.bell.is_none() {
                shard.lead.bell = Bell::new();
            }
            let bell = shard.lead.bell.clone().filter(|_| !shard.lead.is_taken)?;
            shard.lead.is_taken = true;
            socket.watch(INPUT, false, shard.link().0);
            Some(Self { session, shard: index, socket, bell })
        })
    }

    /// Gives up if the socket can no longer be led, or at `end`.
    fn wait_for<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>, end: Option<Time>) -> Option<T> {
        let (waker, spin) = (Waker::from(self.bell.clone()), self.session.spin);
        let spin_until = (!spin.is_zero()).then(|| Time::now() + spin);
        loop {
            if let Poll::Ready(answer) = poll(&waker) {
                return Some(answer);
            }
            let left = end.map_or(Duration::MAX, |end| end - Time::now());
            if left.is_zero() {
                return None;
            }
            let has_input = spin_until.is_some_and(|end| Time::now() < end)
                || self.bell.sleep(&self.socket, left)?;
            let goes_on = self.session.change(self.session.shards.lock(self.shard), |shard| {
                if has_input && self.leads(shard) {
                    self.socket.receive(shard.link().0);
                    shard.cache.read_answers();
                    shard.send();
                    shard.may_send = shard.cache.lane().woken.len() <= 1;
                }
                self.leads(shard)
            });
            if !goes_on {
                return None;
            }
        }
    }

    fn leads(&self, shard: &mut Shard) -> bool {
        shard.can_be_led().is_some_and(|socket| Arc::ptr_eq(socket, &self.socket))
    }
}

impl Bell {
    pub fn new() -> Option<Arc<Self>> {
        Some(Arc::new(Self { state: AtomicU8::new(AWAKE), doorbell: Doorbell::new().ok()? }))
    }

    /// Says whether there is input. With `Duration::MAX` it sets no timer, which would cost as much as
    /// all the rest.
    pub fn sleep(&self, socket: &impl AsFd, limit: Duration) -> Option<bool> {
        let Bell { state, doorbell } = self;
        let may_sleep = state.swap(ASLEEP, AcqRel) == AWAKE;
        let has_input = may_sleep.then(|| doorbell.wait(socket, limit).ok());
        state.swap(AWAKE, AcqRel);
        has_input.unwrap_or(Some(false))
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.session.change(self.session.shards.lock(self.shard), |shard| {
            shard.lead.is_taken = false;
            if let (link, Some(socket)) = shard.link() {
                socket.watch(INPUT, true, link);
            }
        });
    }
}

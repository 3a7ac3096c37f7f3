//! One thread's RDMA streams.

mod connect;
mod ending;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::credits::Credits;
use super::pool::Pool;
use super::tuning::Tuning;
use super::verbs::{Channel, Completion, Id, IdKey, Inbox, QueuePair, Subscription};
use super::wakers::Wakers;
use super::{Sizing, StreamEvent, StreamKey};

enum Stream {
    /// Finding the way to the thread with this route number.
    Resolving(Id, usize),
    Open(Open),
    /// It has lost its id on the way, and is about to be reported.
    Failed,
}

struct Open {
    subscription: Subscription,
    queue_pair: QueuePair,
    pool: usize,
    credits: Credits,
    /// The longest message that both ends take. Zero until the connection is established.
    message_bytes: usize,
    stage: Stage,
    /// Its owner has not closed it, nor been told that it has ended.
    owned: bool,
    is_faulty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Flowing,
    /// Its last words are on their way.
    Lingering,
    /// It is shut down, and may still have shared buffers.
    Draining,
}

/// An event loop calls [`poll`](Self::poll) each turn, and [`read_events`](Self::read_events)
/// first if the descriptor was readable. Before it sleeps on that, it calls
/// [`prepare_to_sleep`](Self::prepare_to_sleep).
pub struct Fabric {
    streams: Slab<Stream>,
    by_id: BTreeMap<IdKey, StreamKey>,
    /// Requests that have ended on their way here.
    abandoned: BTreeSet<IdKey>,
    has_accepted: bool,
    pools: Slab<Pool>,
    sizing: Sizing,
    tuning: Tuning,
    channel: Arc<Channel>,
    inbox: Arc<Inbox>,
    /// Those two, each pool's completion channel, and the next deadline.
    wakers: Wakers,
    /// Taken from the pools and not yet handled.
    completions: VecDeque<(usize, Completion)>,
    /// Streams to report as writable for the first time.
    established: Vec<StreamKey>,
    /// Streams to report as ended, with the reason.
    endings: BTreeMap<StreamKey, String>,
    /// Streams to destroy.
    finished: BTreeSet<StreamKey>,
    /// When streams that are silent or ending run out of time.
    deadlines: BTreeMap<StreamKey, Instant>,
}

impl Fabric {
    /// Fails, naming the remedy, where there is no RDMA library or device.
    pub fn new(sizing: Sizing) -> io::Result<Self> {
        let (tuning, channel) = (Tuning::from_environment()?, Channel::new()?);
        let (inbox, wakers) = (Inbox::new()?, Wakers::new()?);
        wakers.watch(&*channel).and(wakers.watch(&inbox.bell))?;
        Ok(Self {
            streams: Slab::new(),
            by_id: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            has_accepted: false,
            pools: Slab::new(),
            sizing,
            tuning,
            channel,
            inbox,
            wakers,
            completions: VecDeque::new(),
            established: Vec::new(),
            endings: BTreeMap::new(),
            finished: BTreeSet::new(),
            deadlines: BTreeMap::new(),
        })
    }

    /// Where a listener is to send the requests that this fabric will accept.
    pub fn channel(&self) -> Arc<Channel> {
        self.channel.clone()
    }

    /// Whether [`poll`](Self::poll) has something to do. It makes no system call.
    #[inline]
    pub fn has_work(&mut self) -> bool {
        self.fetch_completions()
            || !(self.established.is_empty() && self.endings.is_empty() && self.finished.is_empty())
            || self.pools.iter().any(|(_, pool)| pool.broken)
    }

    /// Has the next completion or deadline wake the descriptor, and says whether sleeping is safe: a
    /// completion that came before this call would not.
    pub fn prepare_to_sleep(&mut self) -> bool {
        for (_, pool) in self.pools.iter_mut().filter(|(_, pool)| !pool.armed) {
            pool.broken |= pool.queues.arm().is_err();
            pool.armed = true;
        }
        self.wakers.set_alarm(self.deadlines.values().min().copied());
        !self.has_work()
    }

    /// Reads whatever has made the descriptor readable.
    pub fn read_events(&mut self) {
        for (_, pool) in self.pools.iter_mut().filter(|(_, pool)| pool.armed) {
            pool.armed = !pool.queues.take_event();
        }
        while let Some((id, event)) = self.channel.next_event() {
            match self.by_id.get(&id) {
                Some(&key) => self.handle_event(key, event),
                None => _ = self.abandoned.insert(id),
            }
        }
        for (addressee, note) in self.inbox.take() {
            self.take_note(addressee, note);
        }
    }

    pub fn poll(&mut self, mut report: impl FnMut(StreamKey, StreamEvent<'_>)) {
        if !self.has_work() && self.deadlines.is_empty() {
            return;
        }
        self.established.drain(..).for_each(|key| report(key, StreamEvent::Writable));
        self.complete_fetched(&mut report);
        self.end_what_is_due(&mut report);
        // Before anyone writes, since a write promises these buffers again.
        for (_, pool) in &mut self.pools {
            pool.broken |= pool.queues.post_receives().is_err();
        }
    }

    /// Says whether there are any.
    #[inline]
    fn fetch_completions(&mut self) -> bool {
        if self.completions.is_empty() {
            for (index, pool) in &mut self.pools {
                let polled = pool.queues.poll(|it| self.completions.push_back((index, it)));
                pool.broken |= polled.is_err();
            }
        }
        !self.completions.is_empty()
    }

    fn complete_fetched(&mut self, report: &mut impl FnMut(StreamKey, StreamEvent<'_>)) {
        while let Some((pool, completion)) = self.completions.pop_front() {
            self.complete(pool, completion, report);
        }
    }

    /// It ends, since no peer gets a credit meanwhile.
    fn complete_all(&mut self, report: &mut impl FnMut(StreamKey, StreamEvent<'_>)) {
        while self.fetch_completions() {
            self.complete_fetched(report);
        }
    }
}

impl AsFd for Fabric {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakers.as_fd()
    }
}

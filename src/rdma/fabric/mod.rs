//! One thread's RDMA streams.

mod connect;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use slab::Slab;

use super::credits::Credits;
use super::device::Device;
use super::verbs::{Channel, Completion, Id, IdKey, QueuePair};
use super::{Sizing, StreamEvent, StreamKey};

/// How long a stream may take over each step of ending.
const LINGER: Duration = Duration::from_secs(5);

enum Stream {
    /// Finding the way to the thread with this route number.
    Resolving(Id, usize),
    Open(Open),
    /// It has lost its id on the way, and is about to be reported.
    Failed,
}

struct Open {
    queue_pair: QueuePair,
    device: usize,
    credits: Credits,
    /// The longest message that both ends take. Zero until the connection is established.
    message_bytes: usize,
    stage: Stage,
    /// Its owner has not closed it, and is to be told when it ends.
    owned: bool,
    is_faulty: bool,
}

enum Stage {
    Flowing,
    /// Its last words are on their way.
    Lingering,
    /// Shut down for this reason. Until its completions are all in, it may hold shared buffers.
    Draining(String),
}

/// An event loop calls [`poll`](Self::poll) each turn, and [`read_events`](Self::read_events)
/// first if the descriptor was readable. Before it sleeps on that, it calls
/// [`prepare_to_sleep`](Self::prepare_to_sleep).
pub struct Fabric {
    streams: Slab<Stream>,
    by_id: BTreeMap<IdKey, StreamKey>,
    /// Requests that have ended on their way here.
    abandoned: BTreeSet<IdKey>,
    devices: Slab<Device>,
    sizing: Sizing,
    channel: Arc<Channel>,
    /// Watches the event channel and each device's completion channel.
    epoll: OwnedFd,
    /// Taken from the devices and not yet handled.
    completions: VecDeque<(usize, Completion)>,
    /// Streams to report as writable for the first time.
    established: Vec<StreamKey>,
    /// Streams to destroy and report, with the reason.
    failures: BTreeMap<StreamKey, String>,
    /// When streams that are silent or ending run out of time.
    deadlines: BTreeMap<StreamKey, Instant>,
}

impl Fabric {
    /// Fails, naming the remedy, where there is no RDMA library or device.
    pub fn new(sizing: Sizing) -> io::Result<Self> {
        let (channel, epoll) = (Channel::new()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        watch(&epoll, &*channel)?;
        Ok(Self {
            streams: Slab::new(),
            by_id: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            devices: Slab::new(),
            sizing,
            channel,
            epoll,
            completions: VecDeque::new(),
            failures: BTreeMap::new(),
            established: Vec::new(),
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
        if self.completions.is_empty() {
            for (index, device) in &mut self.devices {
                let polled = device.queues.poll(|it| self.completions.push_back((index, it)));
                device.broken |= polled.is_err();
            }
        }
        !(self.completions.is_empty() && self.failures.is_empty() && self.established.is_empty())
            || self.devices.iter().any(|(_, device)| device.broken)
    }

    /// Has the next completion wake the descriptor, and says whether sleeping is safe: one that
    /// came before this call would not.
    pub fn prepare_to_sleep(&mut self) -> bool {
        for (_, device) in self.devices.iter_mut().filter(|(_, device)| !device.armed) {
            device.broken |= device.queues.arm().is_err();
            device.armed = true;
        }
        !self.has_work()
    }

    /// Reads whatever has made the descriptor readable.
    pub fn read_events(&mut self) {
        for (_, device) in self.devices.iter_mut().filter(|(_, device)| device.armed) {
            device.armed = !device.queues.take_event();
        }
        while let Some((id, event)) = self.channel.next_event() {
            match self.by_id.get(&id) {
                Some(&key) => self.handle_event(key, event),
                None => _ = self.abandoned.insert(id),
            }
        }
    }

    pub fn poll(&mut self, mut report: impl FnMut(StreamKey, StreamEvent<'_>)) {
        if !self.has_work() && self.deadlines.is_empty() {
            return;
        }
        self.established.drain(..).for_each(|key| report(key, StreamEvent::Writable));
        while let Some((device, completion)) = self.completions.pop_front() {
            self.complete(device, completion, &mut report);
        }
        self.enforce_deadlines();
        // Before anyone writes, since a write promises these buffers again.
        for (_, device) in &mut self.devices {
            device.broken |= device.queues.post_receives().is_err();
        }
        self.drop_broken_devices();
        while let Some((key, cause)) = self.failures.pop_first() {
            if self.destroy(key) {
                report(key, StreamEvent::Ended(&cause));
            }
        }
    }

    /// Ends a stream, after one try at sending `last_words`. Nothing more is reported of it.
    pub fn close(&mut self, key: StreamKey, last_words: &[u8]) {
        self.established.retain(|&it| it != key);
        let is_lingering = self.send(key, last_words, true, true) > 0;
        let Stream::Open(open) = &mut self.streams[key] else {
            self.failures.remove(&key);
            self.destroy(key);
            return;
        };
        open.owned = false;
        if is_lingering && matches!(open.stage, Stage::Flowing) {
            open.stage = Stage::Lingering;
            self.deadlines.insert(key, Instant::now() + LINGER);
        } else {
            self.shut_down(key, "closed");
        }
    }

    /// Starts to end a stream. What it has received so far is still reported.
    fn shut_down(&mut self, key: StreamKey, cause: &str) {
        match &mut self.streams[key] {
            Stream::Open(Open { stage: Stage::Draining(_), .. }) => {}
            // One that was never established has no completions to wait for.
            Stream::Open(open) if open.message_bytes > 0 => {
                open.stage = Stage::Draining(cause.into());
                self.deadlines.insert(key, Instant::now() + LINGER);
                if open.queue_pair.shut_down().is_err() {
                    self.failures.insert(key, cause.into());
                }
            }
            _ => _ = self.failures.entry(key).or_insert(cause.into()),
        }
    }

    /// Takes the next step of ending, if the stream is ready for it or `is_overdue`.
    fn continue_ending(&mut self, key: StreamKey, is_overdue: bool) {
        let Stream::Open(open) = &self.streams[key] else { return };
        match &open.stage {
            Stage::Flowing if is_overdue => self.shut_down(key, "it said nothing"),
            _ if !is_overdue && !open.queue_pair.is_drained() => {}
            Stage::Flowing => {}
            Stage::Lingering => self.shut_down(key, "closed"),
            Stage::Draining(cause) => _ = self.failures.insert(key, cause.clone()),
        }
    }

    /// This runs only when the thread is awake anyway, which is when the resources are wanted.
    fn enforce_deadlines(&mut self) {
        if !self.deadlines.is_empty() {
            let now = Instant::now();
            let overdue = self.deadlines.iter().filter(|&(_, &deadline)| deadline <= now);
            let overdue: Vec<_> = overdue.map(|(&key, _)| key).collect();
            overdue.into_iter().for_each(|key| self.continue_ending(key, true));
        }
    }

    fn drop_broken_devices(&mut self) {
        self.devices.retain(|_, device| {
            let streams = device.streams.values().filter(|_| device.broken);
            self.failures
                .extend(streams.map(|&key| (key, "the RDMA device has failed or gone".into())));
            !device.broken || !device.streams.is_empty()
        });
    }

    /// Frees all that a stream has, and says whether its owner is to be told.
    fn destroy(&mut self, key: StreamKey) -> bool {
        self.deadlines.remove(&key);
        self.by_id.retain(|_, stream| *stream != key);
        let Stream::Open(Open { queue_pair, device, credits, owned, .. }) =
            self.streams.remove(key)
        else {
            return true;
        };
        let device = &mut self.devices[device];
        device.streams.remove(&queue_pair.number);
        device.spare_receives += credits.borrowed();
        let mut lent = queue_pair.buffers_lent();
        queue_pair.destroy().for_each(|buffer| device.return_send_buffer(buffer, &mut lent));
        owned
    }
}

impl AsFd for Fabric {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn watch(epoll: &OwnedFd, source: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

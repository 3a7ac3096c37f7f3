//! Queues of a fixed size on one device, for some of one thread's streams, and the budget of their
//! buffers. Resizing a completion queue fails on many cards and harms it on some, so a thread that
//! runs out of room opens another pool.

use std::collections::BTreeMap;
use std::io;

use super::credits::{WINDOW_MAX, WINDOW_MIN};
use super::verbs::{Buffer, Context, Limits, QueuePair, Queues, Subscription};
use super::{Sizing, StreamKey};

/// Slots in a send queue, unless the device has fewer.
const SEND_DEPTH: usize = 64;
/// Buffers are registered for this many streams at a time.
const STREAMS_PER_REGION: usize = 8;

/// How large a pool's queues are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub streams: usize,
    pub send_depth: usize,
    pub window_max: usize,
    spare: usize,
}

impl Plan {
    /// For as many of `streams` as the device allows.
    fn new(limits: Limits, streams: usize, spare: usize) -> Option<Self> {
        let receives = limits.shared_receives.unwrap_or(usize::MAX);
        let send_depth = SEND_DEPTH.min(limits.queue_depth).min(limits.completions / 4);
        let spare = spare.min(receives / 4).min(limits.completions / 4);
        let streams = streams
            .min((receives - spare) / WINDOW_MIN)
            .min((limits.completions - spare) / (WINDOW_MIN + send_depth));
        let window_max = WINDOW_MAX.min(limits.queue_depth);
        let is_usable = streams > 0 && window_max >= WINDOW_MIN && send_depth > 0;
        is_usable.then_some(Self { streams, send_depth, window_max, spare })
    }

    fn receives(self) -> usize {
        self.spare + WINDOW_MIN * self.streams
    }

    /// When a connection fails, each of its sends completes. One too many would kill the queue.
    fn completions(self) -> usize {
        self.receives() + self.send_depth * self.streams
    }
}

/// Each stream is sure of `WINDOW_MIN` receive buffers and one send buffer, so none can starve
/// another. Only that much memory is added per stream.
pub struct Pool {
    pub port: (Context, u8),
    pub plan: Plan,
    pub subscriptions: Vec<Subscription>,
    pub queues: Queues,
    /// By queue pair number.
    pub streams: BTreeMap<u32, StreamKey>,
    pub spare_receives: usize,
    pub armed: bool,
    /// It or its device has failed or gone, and it is kept only until its streams have too.
    pub broken: bool,
    /// How many streams there are buffers for.
    provided_for: usize,
    /// Without a shared receive queue, those that no queue pair has.
    receive_buffers: Vec<Buffer>,
    send_buffers: Vec<Buffer>,
    spare_sends: usize,
}

impl Pool {
    pub fn open(
        port: (Context, u8),
        mut limits: Limits,
        streams: usize,
        sizing: Sizing,
    ) -> io::Result<Self> {
        limits.shared_receives.take_if(|_| !sizing.is_server);
        let plan = Plan::new(limits, streams, sizing.spare_buffers).ok_or(io::Error::new(
            io::ErrorKind::Unsupported,
            "the RDMA device's queues are too shallow for a reliable connection; use TCP",
        ))?;
        let shared = limits.shared_receives.map(|_| plan.receives());
        let mut pool = Self {
            port,
            plan,
            subscriptions: Vec::new(),
            queues: Queues::new(port.0, limits, plan.completions(), shared)?,
            streams: BTreeMap::new(),
            spare_receives: plan.spare,
            armed: false,
            broken: false,
            provided_for: 0,
            receive_buffers: Vec::new(),
            send_buffers: Vec::new(),
            spare_sends: plan.spare,
        };
        pool.grow(plan.spare)?;
        tracing::debug!(
            ?plan,
            shared = pool.queues.shares_receives(),
            "opened a pool of RDMA queues"
        );
        Ok(pool)
    }

    pub fn is_full(&self) -> bool {
        self.streams.len() >= self.plan.streams
    }

    /// Makes sure that there are buffers for one more stream.
    pub fn make_room(&mut self) -> io::Result<()> {
        assert!(!self.is_full(), "its completion queue could overflow");
        if self.streams.len() < self.provided_for { Ok(()) } else { self.grow(0) }
    }

    /// Has a queue pair ready for `window` messages. A shared queue is, after its next post.
    pub fn top_up(&mut self, queue_pair: &mut QueuePair, window: usize) -> io::Result<()> {
        while !self.queues.shares_receives() && queue_pair.receives_posted() < window {
            let buffer = self.receive_buffers.pop().expect("the windows add up to no more");
            queue_pair.receive_into(&self.queues, buffer)?;
        }
        Ok(())
    }

    pub fn return_receive_buffer(&mut self, buffer: Buffer) {
        match self.queues.shares_receives() {
            true => self.queues.receive_into(buffer),
            false => self.receive_buffers.push(buffer),
        }
    }

    /// A send buffer for a stream that already has `lent` of them out.
    pub fn borrow_send_buffer(&mut self, lent: usize) -> Option<Buffer> {
        if lent > 0 {
            self.spare_sends = self.spare_sends.checked_sub(1)?;
        }
        self.send_buffers.pop()
    }

    /// Takes back one of a stream's `lent` send buffers.
    pub fn return_send_buffer(&mut self, buffer: Buffer, lent: &mut usize) {
        *lent -= 1;
        self.spare_sends += usize::from(*lent > 0);
        self.send_buffers.push(buffer);
    }

    /// Destroys a queue pair that had `borrowed` spare receives, and takes back all that it had.
    pub fn dismiss(&mut self, queue_pair: QueuePair, borrowed: usize) {
        self.streams.remove(&queue_pair.number);
        self.spare_receives += borrowed;
        let (sends, receives) = queue_pair.destroy();
        let mut lent = sends.len();
        sends.into_iter().for_each(|buffer| self.return_send_buffer(buffer, &mut lent));
        self.receive_buffers.extend(receives);
    }

    fn grow(&mut self, spare: usize) -> io::Result<()> {
        let streams = STREAMS_PER_REGION.min(self.plan.streams - self.provided_for);
        let sends = spare + streams;
        let mut buffers = self.queues.register(sends + spare + WINDOW_MIN * streams)?;
        self.send_buffers.extend(buffers.by_ref().take(sends));
        buffers.for_each(|buffer| self.return_receive_buffer(buffer));
        self.queues.post_receives()?;
        self.provided_for += streams;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_plan_asks_for_more_than_the_device_has() {
        let random = &mut fastrand::Rng::with_seed(1);
        let mut size = || random.usize(..1 << 17) >> random.u32(..17);
        for _ in 0..10_000 {
            let (shared_receives, completions, queue_depth) =
                (Some(size()).filter(|&it| it > 0), size(), size());
            let limits = Limits {
                shared_receives,
                completions,
                queue_depth,
                inline_bytes: 0,
                message_bytes: 0,
            };
            let Some(plan) = Plan::new(limits, 1 + size(), 96) else {
                assert!(
                    completions < 16
                        || queue_depth < 4
                        || shared_receives < Some(8) && shared_receives.is_some(),
                    "{limits:?}"
                );
                continue;
            };
            assert!(
                plan.completions() <= completions
                    && plan.send_depth.max(plan.window_max) <= queue_depth
            );
            assert!(shared_receives.is_none_or(|most| plan.receives() <= most));
        }
    }
}

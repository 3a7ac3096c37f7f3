//! One thread's share of one device, and the budget of its buffers.

use std::collections::BTreeMap;
use std::io;

use super::credits::WINDOW_MIN;
use super::verbs::{Buffer, Context, Queues};
use super::{Sizing, StreamKey};

/// Slots in a send queue, unless the device has fewer.
const SEND_DEPTH: usize = 64;
/// Buffers are registered for this many streams at a time.
const STREAMS_PER_REGION: usize = 8;

/// Each stream is sure of `WINDOW_MIN` receive buffers and one send buffer, so none can starve
/// another. Only that much memory is added per stream.
pub struct Device {
    pub context: Context,
    pub queues: Queues,
    /// By queue pair number.
    pub streams: BTreeMap<u32, StreamKey>,
    pub spare_receives: usize,
    pub armed: bool,
    /// It has been removed or has failed, and is kept only until its streams have gone.
    pub broken: bool,
    sizing: Sizing,
    /// How many streams there are buffers for.
    provided_for: usize,
    send_buffers: Vec<Buffer>,
    spare_sends: usize,
}

impl Device {
    pub fn open(context: Context, port: u8, sizing: Sizing) -> io::Result<Self> {
        let Sizing { streams_max, spare_buffers: spare } = sizing;
        let mut device = Self {
            context,
            queues: Queues::new(
                context,
                port,
                spare + WINDOW_MIN * streams_max,
                SEND_DEPTH * streams_max,
            )?,
            streams: BTreeMap::new(),
            spare_receives: spare,
            armed: false,
            broken: false,
            sizing,
            provided_for: 0,
            send_buffers: Vec::new(),
            spare_sends: spare,
        };
        device.grow(spare)?;
        Ok(device)
    }

    pub fn send_depth(&self) -> usize {
        SEND_DEPTH.min(self.queues.limits.sends)
    }

    /// Makes sure that one more stream will find its receives posted, and room to complete.
    pub fn make_room(&mut self) -> io::Result<()> {
        if self.streams.len() < self.provided_for { Ok(()) } else { self.grow(0) }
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

    fn grow(&mut self, spare: usize) -> io::Result<()> {
        let streams = self.provided_for + STREAMS_PER_REGION;
        let receives = self.sizing.spare_buffers + WINDOW_MIN * streams;
        // When a connection fails, every one of its sends completes, signalled or not.
        let completions = receives + self.send_depth() * streams;
        let limits = self.queues.limits;
        if self.provided_for >= self.sizing.streams_max
            || receives > limits.receives
            || completions > limits.completions
        {
            let most = self.provided_for;
            return Err(io::Error::other(format!(
                "one thread can have only {most} RDMA connections on this device"
            )));
        }
        self.queues.reserve_completions(completions)?;
        let sends = spare + STREAMS_PER_REGION;
        let mut buffers = self.queues.register(sends + spare + WINDOW_MIN * STREAMS_PER_REGION)?;
        self.send_buffers.extend(buffers.by_ref().take(sends));
        buffers.for_each(|buffer| self.queues.receive_into(buffer));
        self.queues.post_receives()?;
        self.provided_for = streams;
        Ok(())
    }
}

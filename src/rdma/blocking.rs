//! One RDMA stream that blocks like a socket, for the operator's commands.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Fabric, Sizing, StreamEvent, StreamKey};

pub struct BlockingStream {
    fabric: Fabric,
    /// The stream, or why it has ended.
    stream: Result<StreamKey, String>,
    input: VecDeque<u8>,
    /// A read or a write that takes longer fails with `WouldBlock`, as a socket's does.
    pub timeout: Duration,
}

impl BlockingStream {
    /// Starts connecting to the server's thread with this route number. The first write waits.
    pub fn connect(address: SocketAddr, route: usize) -> io::Result<Self> {
        let mut fabric = Fabric::new(Sizing {
            streams_first: 1,
            streams_max: 1,
            spare_buffers: 16,
            is_server: false,
        })?;
        let stream = Ok(fabric.connect(address, route)?);
        Ok(Self { fabric, stream, input: VecDeque::new(), timeout: Duration::from_secs(60) })
    }

    /// Sends what it can of `bytes` until `is_done`, which is told how much that was.
    fn drive(&mut self, bytes: &[u8], is_done: impl Fn(&Self, usize) -> bool) -> io::Result<usize> {
        let deadline = Instant::now() + self.timeout;
        loop {
            let sent = self.stream.as_ref().map_or(0, |&key| self.fabric.write(key, bytes, false));
            if is_done(self, sent) {
                return Ok(sent);
            }
            self.stream.as_ref().map_err(|cause| io::Error::other(cause.clone()))?;
            let left = deadline
                .checked_duration_since(Instant::now())
                .ok_or(io::Error::new(ErrorKind::WouldBlock, "timed out"))?;
            if self.fabric.prepare_to_sleep() {
                let left = Timespec::try_from(left).ok();
                // After a signal the loop simply comes round again.
                let _ = poll(&mut [PollFd::new(&self.fabric, PollFlags::IN)], left.as_ref());
            }
            self.fabric.read_events();
            self.fabric.poll(|_, event| match event {
                StreamEvent::Bytes(bytes) => self.input.extend(bytes),
                StreamEvent::Writable => {}
                StreamEvent::Ended(cause) => self.stream = Err(cause.into()),
            });
        }
    }
}

impl io::Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_empty() {
            self.drive(&[], |this, _| !this.input.is_empty())?;
        }
        self.input.read(buffer)
    }
}

impl io::Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.drive(bytes, |_, sent| sent > 0 || bytes.is_empty())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

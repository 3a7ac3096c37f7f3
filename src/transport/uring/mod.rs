//! Connections on io_uring: a multishot receive on each, and at most one send.
//!
//! The ring defers its work until this thread asks (`DEFER_TASKRUN`) and raises a flag when there
//! is some (`TASKRUN_FLAG`), so spinning reads one shared word and makes no system call.
#![allow(unsafe_code)]

mod buffers;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::net::{SendFlags, Shutdown};
use slab::Slab;

use super::sending::Sending;
use super::{
    Endpoint, Lane, Outbox, PeerId, READ_BYTES, TURN_BYTES, TURN_READS, TURN_SENDS, Transport,
};
use crate::doorbell::Doorbell;
use buffers::Buffers;

const SUBMISSIONS: u32 = 256;
/// The kernel keeps completions that overflow this, at some cost.
const COMPLETIONS: u32 = 4096;

// A completion's `user_data` is one of these and a connection's key, or for a doorbell its
// descriptor. A key is not reused until all of its operations have completed, so it needs no
// generation.
const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const CANCEL: u64 = 2;
const DOORBELL: u64 = 3;

fn tag(key: usize, kind: u64) -> u64 {
    (key as u64) << 2 | kind
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receive {
    Off,
    Armed,
    Cancelling,
}

struct Connection {
    stream: OwnedFd,
    sending: Sending,
    send_in_flight: bool,
    receive: Receive,
    /// Shut down, and kept only until its operations complete.
    dead: bool,
}

/// It must stay on the thread that made it.
pub struct Uring {
    ring: IoUring,
    buffers: Buffers,
    connections: Slab<Connection>,
    _doorbell: Doorbell,
    /// Descriptors that count as the doorbell and whose poll has ended.
    unwatched: Vec<RawFd>,
    /// The outbox may have some connection down as behind.
    is_any_behind: bool,
}

impl Uring {
    pub fn new(doorbell: &Doorbell) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        // SAFETY: `drop` waits for every receive to complete.
        let buffers = unsafe { Buffers::register(&ring)? };
        let (connections, unwatched) = (Slab::new(), Vec::new());
        let _doorbell = doorbell.clone();
        let mut uring =
            Self { ring, buffers, connections, _doorbell, unwatched, is_any_behind: false };
        uring.ring_on(doorbell.as_raw_fd())?;
        Ok(uring)
    }

    /// Brings a connection's operations in line with its state.
    fn tend(
        &mut self,
        peer: PeerId,
        endpoint: &mut impl Endpoint,
        out: &mut Outbox,
    ) -> io::Result<()> {
        let Some(key) = Lane::Socket.key(peer) else { return Ok(()) };
        let Some(connection) = self.connections.get_mut(key) else { return Ok(()) };
        if !connection.dead
            && (out.is_closing(peer) || connection.sending.is_overflowing(peer, out))
        {
            if !connection.send_in_flight {
                let last_words = connection.sending.next(peer, out);
                let _ = rustix::net::send(
                    &connection.stream,
                    last_words,
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                );
            }
            connection.kill(peer, endpoint, out);
        }
        if connection.dead {
            if !connection.send_in_flight && connection.receive == Receive::Off {
                self.connections.remove(key);
                self.buffers.provide_for(self.connections.len());
                out.reset(peer);
            }
            return Ok(());
        }

        let socket = Fd(connection.stream.as_raw_fd());
        if !connection.send_in_flight
            && let bytes @ [_, ..] = connection.sending.next(peer, out)
        {
            let send = opcode::Send::new(socket, bytes.as_ptr(), bytes.len() as u32);
            let send = send.flags(libc::MSG_NOSIGNAL).build().user_data(tag(key, SEND));
            // SAFETY: `sending` is not touched or dropped while `send_in_flight` is set.
            unsafe { push(&mut self.ring, &send)? };
            connection.send_in_flight = true;
        }
        // A multishot receive would go on reading from a peer that never reads its replies.
        let is_backed_up = connection.sending.is_backed_up(peer, out);
        if is_backed_up {
            out.set_behind(peer, false);
        }
        let entry = match (connection.receive, is_backed_up) {
            (Receive::Off, false) => {
                connection.receive = Receive::Armed;
                opcode::RecvMulti::new(socket, buffers::GROUP).build().user_data(tag(key, RECEIVE))
            }
            (Receive::Armed, true) => {
                connection.receive = Receive::Cancelling;
                opcode::AsyncCancel::new(tag(key, RECEIVE)).build().user_data(tag(key, CANCEL))
            }
            _ => return Ok(()),
        };
        // SAFETY: the only memory involved is `buffers`, which outlives every receive.
        unsafe { push(&mut self.ring, &entry) }
    }

    /// Acts on a send's or a receive's completion, and returns how many bytes came in.
    fn complete(
        &mut self,
        completion: &cqueue::Entry,
        endpoint: &mut impl Endpoint,
        out: &mut Outbox,
    ) -> usize {
        let key = (completion.user_data() >> 2) as usize;
        let (peer, connection) = (Lane::Socket.peer(key), &mut self.connections[key]);
        let (result, flags) = (completion.result(), completion.flags());
        let count = result.max(0) as usize;
        if completion.user_data() & 3 == SEND {
            connection.send_in_flight = false;
            connection.sending.advance(count, out);
            if result < 0 {
                connection.kill(peer, endpoint, out);
            }
            if connection.dead
                || connection.receive != Receive::Armed
                || connection.sending.backlog(peer, out) > 0
                || out.has_tunnel_output(peer)
            {
                out.to(peer);
            }
            return 0;
        }
        // Whatever has happened, `tend` decides what comes next.
        out.to(peer);
        // Any other input that came before a ring of the doorbell also completes before it.
        let is_behind = count == READ_BYTES || result == -libc::ENOBUFS;
        out.set_behind(peer, is_behind);
        self.is_any_behind |= is_behind;
        if let Some(buffer) = cqueue::buffer_select(flags) {
            let heard = count > 0 && !connection.dead && !out.is_closing(peer);
            let read = |bytes: &[u8]| _ = heard.then(|| out.deliver(peer, bytes, endpoint));
            // SAFETY: both numbers come from this completion.
            unsafe { self.buffers.consume(buffer, count, read) };
        }
        if !cqueue::more(flags) {
            connection.receive = Receive::Off;
            // Buffers go back as they are read, so there are some by the time it is armed again.
            if result <= 0 && ![libc::ENOBUFS, libc::ECANCELED].contains(&-result) {
                connection.kill(peer, endpoint, out);
            }
        }
        count
    }

    /// Whether entering the kernel would submit or complete anything.
    #[inline]
    fn has_kernel_work(&mut self) -> bool {
        let queue = self.ring.submission();
        queue.taskrun() || queue.cq_overflow() || !queue.is_empty()
    }

    /// No completion says that a full read was the last. But when the ring has nothing more to do,
    /// every socket with an armed receive is empty.
    fn note_caught_up(&mut self, out: &mut Outbox) {
        if self.has_kernel_work() || !self.ring.completion().is_empty() {
            return;
        }
        self.is_any_behind = false;
        for (key, connection) in &self.connections {
            let peer = Lane::Socket.peer(key);
            match connection.receive {
                Receive::Armed => out.set_behind(peer, false),
                _ => self.is_any_behind |= out.is_behind(peer),
            }
        }
    }
}

impl Connection {
    /// Closing the descriptor would cancel nothing; a shutdown makes both operations complete.
    fn kill(&mut self, peer: PeerId, endpoint: &mut impl Endpoint, out: &Outbox) {
        if !std::mem::replace(&mut self.dead, true) {
            let _ = rustix::net::shutdown(&self.stream, Shutdown::Both);
            if !out.is_closing(peer) {
                endpoint.handle_closed(peer);
            }
        }
    }
}

impl Transport for Uring {
    fn adopt(&mut self, stream: impl Into<OwnedFd>, out: &mut Outbox) -> io::Result<PeerId> {
        let stream = stream.into();
        // Some kernels would fail an operation on a non-blocking socket rather than wait.
        rustix::io::ioctl_fionbio(&stream, false)?;
        let sending = Sending::default();
        let connection = Connection {
            stream,
            sending,
            send_in_flight: false,
            receive: Receive::Off,
            dead: false,
        };
        let peer = Lane::Socket.peer(self.connections.insert(connection));
        self.buffers.provide_for(self.connections.len());
        out.reset(peer);
        out.to(peer);
        Ok(peer)
    }

    fn ring_on(&mut self, descriptor: RawFd) -> io::Result<()> {
        let poll = opcode::PollAdd::new(Fd(descriptor), libc::POLLIN as u32).multi(true).build();
        // SAFETY: a poll refers to no memory.
        unsafe { push(&mut self.ring, &poll.user_data(tag(descriptor as usize, DOORBELL))) }
    }

    #[inline]
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        // Work through what there is first, so that nobody is starved and the queue stays short.
        if !self.ring.completion().is_empty() {
            return Ok(true);
        }
        match timeout {
            Some(Duration::ZERO) => {
                if !self.has_kernel_work() {
                    return Ok(false);
                }
                entered(self.ring.submit())?;
            }
            Some(timeout) => {
                let timeout = Timespec::from(timeout);
                entered(
                    self.ring
                        .submitter()
                        .submit_with_args(1, &SubmitArgs::new().timespec(&timeout)),
                )?;
            }
            None => entered(self.ring.submit_and_wait(1))?,
        }
        Ok(!self.ring.completion().is_empty())
    }

    fn receive(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> bool {
        let (mut rung, mut bytes, mut reads) = (false, 0, 0);
        while bytes < TURN_BYTES && reads < TURN_READS {
            let Some(completion) = self.ring.completion().next() else { break };
            match completion.user_data() & 3 {
                CANCEL => {}
                DOORBELL => {
                    rung = true;
                    let has_ended = !cqueue::more(completion.flags());
                    self.unwatched
                        .extend(has_ended.then_some((completion.user_data() >> 2) as RawFd));
                }
                _ => {
                    let count = self.complete(&completion, endpoint, out);
                    bytes += count;
                    reads += usize::from(count > 0);
                }
            }
        }
        if rung && self.is_any_behind {
            self.note_caught_up(out);
        }
        rung
    }

    fn send(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> io::Result<()> {
        for _ in 0..TURN_SENDS {
            let Some(peer) = out.next_touched() else { break };
            self.tend(peer, endpoint, out)?;
        }
        while let Some(descriptor) = self.unwatched.pop() {
            self.ring_on(descriptor)?;
        }
        if self.ring.submission().is_empty() { Ok(()) } else { entered(self.ring.submit()) }
    }
}

impl Drop for Uring {
    /// The kernel may use the buffers until each operation's last completion.
    fn drop(&mut self) {
        // A panic may have come between a completion and its bookkeeping; waiting could hang.
        if std::thread::panicking() {
            std::process::abort();
        }
        struct Deaf;
        impl Endpoint for Deaf {
            fn handle_bytes(&mut self, _: PeerId, _: &[u8], _: &mut Outbox) {}
            fn handle_closed(&mut self, _: PeerId) {}
        }
        let mut out = Outbox::default();
        for (key, connection) in &mut self.connections {
            out.reset(Lane::Socket.peer(key));
            connection.kill(Lane::Socket.peer(key), &mut Deaf, &out);
        }
        while self.connections.iter().any(|(_, it)| it.send_in_flight || it.receive != Receive::Off)
        {
            if self.wait(None).is_err() {
                // Freeing memory that the kernel may yet write to is not an option.
                std::process::abort();
            }
            self.receive(&mut Deaf, &mut out);
        }
    }
}

/// # Safety
/// Any memory that `entry` refers to must stay in place until its last completion.
unsafe fn push(ring: &mut IoUring, entry: &squeue::Entry) -> io::Result<()> {
    // SAFETY: the caller's promise.
    while unsafe { ring.submission().push(entry) }.is_err() {
        entered(ring.submit())?;
    }
    Ok(())
}

/// A signal, a timeout or a passing shortage leaves the entries queued for the next call.
fn entered(outcome: io::Result<usize>) -> io::Result<()> {
    let passing = [libc::EINTR, libc::ETIME, libc::EBUSY, libc::EAGAIN];
    match outcome {
        Err(error) if !error.raw_os_error().is_some_and(|code| passing.contains(&code)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

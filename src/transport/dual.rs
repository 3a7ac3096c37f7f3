//! A thread's sockets and its RDMA streams, in one loop.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use super::sending::Sending;
use super::{Endpoint, Lane, Outbox, PeerId, TURN_SENDS, Transport};
use crate::model::limits::HANDSHAKE_TIMEOUT;
use crate::rdma::{Fabric, Incoming, StreamEvent};

/// Each turn polls the completion queue beside the sockets. To sleep, it arms the queue and waits
/// in the sockets' loop, which watches the fabric's descriptor as it does the doorbell.
pub struct Dual<T> {
    pub sockets: T,
    fabric: Option<Fabric>,
    /// By stream, while the endpoint knows of it.
    sending: Vec<Option<Sending>>,
    accept_failing: bool,
}

impl<T: Transport> Dual<T> {
    /// Without a fabric it is just `sockets`.
    pub fn new(mut sockets: T, fabric: Option<Fabric>) -> io::Result<Self> {
        fabric.iter().try_for_each(|fabric| sockets.ring_on(fabric.as_fd().as_raw_fd()))?;
        Ok(Self { sockets, fabric, sending: Vec::new(), accept_failing: false })
    }

    /// Takes on an RDMA connection that was sent to this thread's fabric, or else rejects it.
    pub fn accept(&mut self, incoming: Incoming, out: &mut Outbox) -> Option<PeerId> {
        let fabric = self.fabric.as_mut().expect("requests go only to threads with a fabric");
        let accepted = fabric.accept(incoming, Instant::now() + HANDSHAKE_TIMEOUT);
        if accepted.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::ConnectionAborted) {
            return None;
        }
        let was_failing = std::mem::replace(&mut self.accept_failing, accepted.is_err());
        if let (Err(error), false) = (&accepted, was_failing) {
            tracing::warn!(%error, "cannot accept an RDMA connection");
        }
        let key = accepted.ok()?;
        if self.sending.len() <= key {
            self.sending.resize_with(key + 1, || None);
        }
        self.sending[key] = Some(Sending::default());
        out.reset(Lane::Rdma.peer(key));
        Some(Lane::Rdma.peer(key))
    }
}

impl<T: Transport> Transport for Dual<T> {
    fn adopt(&mut self, stream: impl Into<OwnedFd>, out: &mut Outbox) -> io::Result<PeerId> {
        self.sockets.adopt(stream, out)
    }

    fn ring_on(&mut self, descriptor: RawFd) -> io::Result<()> {
        self.sockets.ring_on(descriptor)
    }

    #[inline]
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let has_work = self.fabric.as_mut().is_some_and(|fabric| {
            fabric.has_work() || timeout != Some(Duration::ZERO) && !fabric.prepare_to_sleep()
        });
        Ok(self.sockets.wait(if has_work { Some(Duration::ZERO) } else { timeout })? || has_work)
    }

    fn receive(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> bool {
        let rung = self.sockets.receive(endpoint, out);
        let Some(fabric) = &mut self.fabric else { return rung };
        if rung {
            fabric.read_events();
        }
        fabric.poll(|key, event| {
            let peer = Lane::Rdma.peer(key);
            match event {
                StreamEvent::Bytes(bytes) if !out.is_closing(peer) => {
                    out.deliver(peer, bytes, endpoint)
                }
                StreamEvent::Bytes(_) | StreamEvent::Writable => _ = out.to(peer),
                StreamEvent::Ended(_) => {
                    self.sending[key] = None;
                    out.forget(peer, endpoint);
                }
            }
        });
        rung
    }

    fn send(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> io::Result<()> {
        // The sockets' loop takes as many off the list afterwards, and passes over these.
        let due = if self.fabric.is_some() { out.touched().len().min(TURN_SENDS) } else { 0 };
        for index in 0..due {
            let peer = out.touched()[index];
            let (Some(fabric), Some(key)) = (&mut self.fabric, Lane::Rdma.key(peer)) else {
                continue;
            };
            let Some(Some(sending)) = self.sending.get_mut(key) else { continue };
            if out.is_closing(peer) || sending.is_overflowing(peer, out) {
                fabric.close(key, sending.next(peer, out));
                self.sending[key] = None;
                out.forget(peer, endpoint);
                continue;
            }
            // Once more after the last bytes, in case that has ended a pause and credits are due.
            while {
                let paused = sending.is_backed_up(peer, out);
                let count = fabric.write(key, sending.next(peer, out), paused);
                sending.advance(count, out);
                count > 0
            } {}
        }
        self.sockets.send(endpoint, out)
    }
}

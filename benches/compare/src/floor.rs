//! The floor: an echo server on a shard's event loop, which always spins.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use heirlock::internals::doorbell::Doorbell;
use heirlock::internals::transport::{Endpoint, Outbox, PeerId, Transport, Uring};

struct Echo;

impl Endpoint for Echo {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        out.to(peer).extend_from_slice(bytes);
    }

    fn handle_closed(&mut self, _: PeerId) {}
}

pub fn serve(port: u16) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    let (mut transport, mut out) = (Uring::new(&Doorbell::new()?)?, Outbox::default());
    transport.ring_on(listener.as_raw_fd())?;
    loop {
        if !transport.wait(Some(Duration::ZERO))? && out.is_empty() {
            continue;
        }
        if transport.receive(&mut Echo, &mut out) {
            while let Ok((stream, _)) = listener.accept() {
                stream.set_nodelay(true)?;
                transport.adopt(stream, &mut out)?;
            }
        }
        transport.send(&mut Echo, &mut out)?;
    }
}

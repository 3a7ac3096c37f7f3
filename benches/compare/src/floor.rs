//! The floor: an echo server on a shard's event loop, which always spins.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use heirlock::internals::doorbell::Doorbell;
use heirlock::internals::transport::{Endpoint, Outbox, PeerId, Transport, Uring};
use socket2::{SockAddr, Socket, Type};

struct Echo;

impl Endpoint for Echo {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        out.to(peer).extend_from_slice(bytes);
    }

    fn handle_closed(&mut self, _: PeerId) {}
}

/// On a TCP address, or else on the Unix socket with this path.
pub fn serve(place: &str) -> Result<()> {
    let address =
        place.parse::<SocketAddr>().map_or_else(|_| SockAddr::unix(place), |it| Ok(it.into()))?;
    let listener = Socket::new(address.domain(), Type::STREAM, None)?;
    listener.bind(&address)?;
    listener.listen(128)?;
    listener.set_nonblocking(true)?;
    let (mut transport, mut out) = (Uring::new(&Doorbell::new()?)?, Outbox::default());
    transport.ring_on(listener.as_raw_fd())?;
    loop {
        if !transport.wait(Some(Duration::ZERO))? && out.is_empty() {
            continue;
        }
        if transport.receive(&mut Echo, &mut out) {
            while let Ok((socket, _)) = listener.accept() {
                if !address.is_unix() {
                    socket.set_tcp_nodelay(true)?;
                }
                transport.adopt(socket, &mut out)?;
            }
        }
        transport.send(&mut Echo, &mut out)?;
    }
}

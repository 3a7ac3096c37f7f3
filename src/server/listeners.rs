//! Where a server's connections come in.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::process::{Resource, getrlimit};

use super::ServerConfig;
use super::error::Cause;
use super::unix_listener::UnixListener;
use crate::model::limits::{DESCRIPTORS_RESERVED, RDMA_STREAMS_MAX};
use crate::model::{Origin, SocketPath};
use crate::rdma::{self, Channel, Fabric, Incoming, Sizing};
use crate::wire::Route;

/// After a restart every client comes back at once. The kernel may allow less.
const BACKLOG: i32 = 4096;
const SIZING: Sizing =
    Sizing { streams_first: 32, streams_max: RDMA_STREAMS_MAX, spare_buffers: 96, is_server: true };

/// A socket, and where it is from.
type Accepted = (OwnedFd, Origin);

pub struct Listeners {
    tcp: TcpListener,
    unix: Option<UnixListener>,
    /// They take turns, so that a storm on one does not shut the other out.
    is_unix_first: bool,
    rdma: Option<rdma::Listener>,
    /// Each thread's fabric's, by route number.
    channels: Vec<Arc<Channel>>,
}

impl Listeners {
    pub fn bind(config: &ServerConfig) -> Result<Self, Cause> {
        let tcp = bind_tcp(&config.listen, "--listen", config)?;
        let rdma = config
            .rdma_listen
            .as_ref()
            .map(|address| bind_rdma(address).map_err(|it| rdma_error(config, it)));
        let rdma = rdma.transpose()?;
        let unix = config.unix_listen.as_deref().map(bind_unix).transpose()?;
        Ok(Self { tcp, unix, is_unix_first: false, rdma, channels: Vec::new() })
    }

    pub fn addresses(&self) -> io::Result<(SocketAddr, Option<SocketAddr>)> {
        Ok((self.tcp.local_addr()?, self.rdma.as_ref().map(rdma::Listener::address)))
    }

    pub fn unix_path(&self) -> Option<SocketPath> {
        self.unix.as_ref().map(|unix| unix.path)
    }

    /// The fabric of the thread with the next route number, if there is an RDMA listener.
    pub fn next_fabric(&mut self, config: &ServerConfig) -> Result<Option<Fabric>, Cause> {
        let Some(listener) = &self.rdma else { return Ok(None) };
        let mut fabric = Fabric::new(SIZING).map_err(|it| rdma_error(config, it))?;
        listener.prepare(&mut fabric).map_err(|it| rdma_error(config, it))?;
        self.channels.push(fabric.channel());
        Ok(Some(fabric))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let unix = self.unix.iter().map(|it| it.socket.as_raw_fd());
        self.rdma.iter().map(|it| it.as_fd().as_raw_fd()).chain([self.tcp.as_raw_fd()]).chain(unix)
    }

    /// The next socket. It gives `WouldBlock` only if neither listener has one.
    pub fn accept(&mut self) -> io::Result<Accepted> {
        let mut turns = [Self::accept_tcp, Self::accept_unix];
        turns.rotate_left(self.is_unix_first.into());
        self.is_unix_first = !self.is_unix_first;
        match turns[0](self) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => turns[1](self),
            accepted => accepted,
        }
    }

    fn accept_tcp(&self) -> io::Result<Accepted> {
        let (stream, from) = self.tcp.accept()?;
        stream.set_nodelay(true)?;
        Ok((stream.into(), Origin::Network(from)))
    }

    fn accept_unix(&self) -> io::Result<Accepted> {
        let (stream, _) = self.unix.as_ref().ok_or(ErrorKind::WouldBlock)?.socket.accept()?;
        let peer = getsockopt(&stream, PeerCredentials)?;
        Ok((stream.into(), Origin::Process { id: peer.pid(), user: peer.uid() }))
    }

    pub fn is_rdma_down(&self) -> bool {
        self.rdma.as_ref().is_some_and(|it| !it.is_listening())
    }

    /// The next RDMA request, for the thread that it names to accept.
    pub fn next_rdma_request(&mut self) -> Option<(Route, Incoming)> {
        let (number, incoming) = self.rdma.as_mut()?.next_request(&self.channels)?;
        Some((Route::numbered(number), incoming))
    }
}

/// The kernel gives out the lowest free number, so all below this one are taken.
pub fn takes_a_reserved_descriptor(stream: &OwnedFd) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    stream.as_raw_fd() as u64 + DESCRIPTORS_RESERVED >= limit
}

pub fn bind_tcp(
    address: &str,
    flag: &'static str,
    config: &ServerConfig,
) -> Result<TcpListener, Cause> {
    let failed = |error| Cause::Listen(address.into(), error, flag);
    let candidates: Vec<_> = address.to_socket_addrs().map_err(failed)?.collect();
    if candidates.iter().any(|it| !it.ip().to_canonical().is_loopback()) {
        config.check_guarded(flag, address)?;
    }
    let listener = TcpListener::bind(&candidates[..]).map_err(failed)?;
    rustix::net::listen(&listener, BACKLOG).map_err(|error| failed(error.into()))?;
    listener.set_nonblocking(true).map_err(failed)?;
    Ok(listener)
}

fn bind_unix(path: &Path) -> Result<UnixListener, Cause> {
    let path = SocketPath::new(path)
        .map_err(|cause| Cause::Config(format!("--unix-listen {path:?}: {cause}")))?;
    UnixListener::bind(path, BACKLOG).map_err(|error| Cause::ListenUnix(path.into(), error))
}

fn bind_rdma(address: &str) -> io::Result<rdma::Listener> {
    rdma::Listener::bind(address.to_socket_addrs()?.next().ok_or(ErrorKind::NotFound)?)
}

fn rdma_error(config: &ServerConfig, error: io::Error) -> Cause {
    Cause::ListenRdma(config.rdma_listen.clone().unwrap_or_default(), error)
}

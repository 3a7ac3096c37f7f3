//! Where a server's connections come in.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::ServerConfig;
use super::error::Cause;
use crate::model::limits::{DESCRIPTORS_RESERVED, RDMA_STREAMS_MAX};
use crate::rdma::{self, Channel, Fabric, Incoming, Sizing};
use crate::wire::Route;

/// After a restart every client comes back at once. The kernel may allow less.
const BACKLOG: i32 = 4096;
const SIZING: Sizing = Sizing { streams_max: RDMA_STREAMS_MAX, spare_buffers: 96 };

pub struct Listeners {
    tcp: TcpListener,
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
        Ok(Self { tcp, rdma: rdma.transpose()?, channels: Vec::new() })
    }

    pub fn addresses(&self) -> io::Result<(SocketAddr, Option<SocketAddr>)> {
        Ok((self.tcp.local_addr()?, self.rdma.as_ref().map(rdma::Listener::address)))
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
        self.rdma.iter().map(|it| it.as_fd().as_raw_fd()).chain([self.tcp.as_raw_fd()])
    }

    pub fn accept_tcp(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, from) = self.tcp.accept()?;
        stream.set_nodelay(true)?;
        Ok((stream, from))
    }

    /// The next RDMA request, for the thread that it names to accept.
    pub fn next_rdma_request(&mut self) -> Option<(Route, Incoming)> {
        let (number, incoming) = self.rdma.as_mut()?.next_request(&self.channels)?;
        Some((Route::numbered(number), incoming))
    }
}

/// The kernel gives out the lowest free number, so all below this one are taken.
pub fn takes_a_reserved_descriptor(stream: &TcpStream) -> bool {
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

fn bind_rdma(address: &str) -> io::Result<rdma::Listener> {
    rdma::Listener::bind(address.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?)
}

fn rdma_error(config: &ServerConfig, error: io::Error) -> Cause {
    Cause::ListenRdma(config.rdma_listen.clone().unwrap_or_default(), error)
}

//! Takes connection requests, for the threads that they name to accept.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Fabric;
use super::framing::Terms;
use super::verbs::{Channel, Context, Event, Id};

const BACKLOG: i32 = 1024;

/// A request. Dropping it rejects it.
#[derive(Debug)]
pub struct Incoming {
    pub(super) id: Id,
    pub(super) terms: Terms,
}

/// See the module.
pub struct Listener {
    /// None once its device has gone.
    id: Option<Id>,
    channel: Arc<Channel>,
    address: SocketAddr,
}

impl Listener {
    /// Listens on the address of an RDMA device, or on all of them.
    pub fn bind(mut address: SocketAddr) -> io::Result<Self> {
        let channel = Channel::new()?;
        let (id, port) =
            Id::listen(&channel, address, BACKLOG).map_err(|error| match error.raw_os_error() {
                Some(libc::ENODEV | libc::EADDRNOTAVAIL) => io::Error::other(
                    "no RDMA device has that address; `rdma link` names their interfaces",
                ),
                _ => error,
            })?;
        address.set_port(port);
        Ok(Self { id: Some(id), channel, address })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sets `fabric` up for the devices that requests may come from, so that a shortage of
    /// locked memory shows at the start.
    pub fn prepare(&self, fabric: &mut Fabric) -> io::Result<()> {
        let devices = match self.id.as_ref().and_then(Id::device) {
            Some(device) => vec![device],
            None => Context::all().into_iter().map(|context| (context, 1)).collect(),
        };
        devices
            .into_iter()
            .try_for_each(|(context, port)| fabric.open_device(context, port).map(drop))
    }

    /// The next request that names one of `channels` by its index, with that index. Its events go
    /// to that channel from now on.
    pub fn next_request(&mut self, channels: &[Arc<Channel>]) -> Option<(usize, Incoming)> {
        loop {
            match self.channel.next_event()?.1 {
                Event::Request(mut id, private_data) => {
                    let Some(terms) = Terms::parse(&private_data) else { continue };
                    let route = usize::from(terms.route.get());
                    if channels.get(route).is_some_and(|channel| id.migrate(channel).is_ok()) {
                        return Some((route, Incoming { id, terms }));
                    }
                }
                Event::DeviceRemoved => {
                    let address = self.address;
                    tracing::error!(%address, "the RDMA device has gone; restart once it is back");
                    self.id = None;
                }
                _ => {}
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

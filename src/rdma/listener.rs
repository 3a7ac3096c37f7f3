//! Takes connection requests, for the threads that they name to accept.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Fabric;
use super::framing::Terms;
use super::verbs::{Channel, Devices, Event, Id};
use crate::model::Origin;

/// Requests in the kernel, and again those that wait for their thread. Further ones are rejected.
const BACKLOG: i32 = 1024;

/// A request. Dropping it rejects it.
#[derive(Debug)]
pub struct Incoming {
    pub(super) id: Id,
    pub(super) terms: Terms,
    _waiting: Arc<()>,
}

impl Incoming {
    pub fn origin(&self) -> Option<Origin> {
        self.id.peer().map(Origin::Network)
    }
}

pub struct Listener {
    /// None once its device has gone.
    id: Option<Id>,
    channel: Arc<Channel>,
    address: SocketAddr,
    /// Counts the requests that no thread has taken yet.
    waiting: Arc<()>,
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
        Ok(Self { id: Some(id), channel, address, waiting: Arc::default() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sets `fabric` up for the devices that requests may come from, so that a shortage of
    /// locked memory shows at the start.
    pub fn prepare(&self, fabric: &mut Fabric) -> io::Result<()> {
        if let Some((context, port)) = self.id.as_ref().and_then(Id::device) {
            return fabric.open_device(context, port).map(drop);
        }
        let (mut any_works, mut outcome) = (false, Ok(()));
        for context in Devices::list().contexts() {
            match fabric.open_device(context, 1) {
                Ok(_) => any_works = true,
                Err(error) if error.kind() == io::ErrorKind::Unsupported => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        if any_works { Ok(()) } else { outcome }
    }

    /// The next request that names one of `channels` by its index, with that index. Its events go
    /// to that channel from now on.
    pub fn next_request(&mut self, channels: &[Arc<Channel>]) -> Option<(usize, Incoming)> {
        loop {
            match self.channel.next_event()?.1 {
                Event::Request(mut id, private_data) => {
                    let Some(terms) = Terms::parse(&private_data) else { continue };
                    let route = usize::from(terms.route.get());
                    if Arc::strong_count(&self.waiting) <= BACKLOG as usize
                        && channels.get(route).is_some_and(|channel| id.migrate(channel).is_ok())
                    {
                        return Some((
                            route,
                            Incoming { id, terms, _waiting: self.waiting.clone() },
                        ));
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

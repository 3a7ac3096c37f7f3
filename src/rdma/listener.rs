//! Takes connection requests, for the threads that they name to accept, and reads its devices' events.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Fabric;
use super::framing::Terms;
use super::tuning::Tuning;
use super::verbs::{Channel, Context, Devices, Event, Events, Id, Note};
use super::wakers::Wakers;
use crate::model::Origin;

/// Requests in the kernel, and again those that wait for their thread. Further ones are rejected.
const BACKLOG: i32 = 1024;
const REBIND_INTERVAL: Duration = Duration::from_millis(200);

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
    /// Or when to try again, while no device has its address.
    id: Result<Id, Instant>,
    has_listened: bool,
    channel: Arc<Channel>,
    address: SocketAddr,
    tuning: Tuning,
    /// Of each device that a request may have come from.
    events: Vec<Events>,
    wakers: Wakers,
    /// Counts the requests that no thread has taken yet.
    waiting: Arc<()>,
}

impl Listener {
    /// Listens on the address of an RDMA device, or on all of them.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let (tuning, channel, wakers) =
            (Tuning::from_environment()?, Channel::new()?, Wakers::new()?);
        wakers.watch(&*channel)?;
        let (id, events, waiting) = (Err(Instant::now()), Vec::new(), Arc::default());
        let mut listener =
            Self { id, has_listened: false, channel, address, tuning, events, wakers, waiting };
        listener.listen().map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => io::Error::other(
                "no RDMA device has that address; `rdma link` names their interfaces",
            ),
            _ => error,
        })?;
        Ok(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn is_listening(&self) -> bool {
        self.id.is_ok()
    }

    /// Sets `fabric` up for the devices that requests may come from, so that a shortage of
    /// locked memory shows at the start.
    pub fn prepare(&self, fabric: &mut Fabric) -> io::Result<()> {
        if let Some(port) = self.id.as_ref().ok().and_then(Id::device) {
            return fabric.pool_for(port).map(drop);
        }
        let (mut any_works, mut outcome) = (false, Ok(()));
        for context in Devices::list().contexts() {
            match fabric.pool_for((context, 1)) {
                Ok(_) => any_works = true,
                Err(error) if error.kind() == io::ErrorKind::Unsupported => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        if any_works { Ok(()) } else { outcome }
    }

    /// The next request that names one of `channels` by its index, with that index. Its events go
    /// to that channel from now on. Call it whenever the descriptor is readable.
    pub fn next_request(&mut self, channels: &[Arc<Channel>]) -> Option<(usize, Incoming)> {
        let gone = Vec::from_iter(self.events.iter().filter(|it| !it.read()).map(|it| it.context));
        for context in gone {
            self.forget(context);
            // One that listens on all addresses hears of a removal in no other way.
            if self.events.is_empty() && self.id.is_ok() {
                self.lose_address();
            }
        }
        if self.id.as_ref().is_err_and(|&due| due <= Instant::now()) {
            self.listen_again();
        }
        loop {
            match self.channel.next_event()?.1 {
                Event::Request(mut id, private_data) => {
                    let Some(terms) = Terms::parse(&private_data) else { continue };
                    let route = usize::from(terms.route.get());
                    if Arc::strong_count(&self.waiting) <= BACKLOG as usize
                        && id.device().is_some_and(|(context, _)| self.watch(context).is_ok())
                        && channels.get(route).is_some_and(|channel| id.migrate(channel).is_ok())
                    {
                        let _waiting = self.waiting.clone();
                        return Some((route, Incoming { id, terms, _waiting }));
                    }
                }
                event @ (Event::DeviceRemoved | Event::AddressMoved) => {
                    let device = self.lose_address();
                    if let (Event::DeviceRemoved, Some(context)) = (event, device) {
                        self.forget(context);
                    }
                    self.listen_again();
                }
                _ => {}
            }
        }
    }

    /// Says which device it was on.
    fn lose_address(&mut self) -> Option<Context> {
        let address = self.address;
        tracing::error!(%address, "the RDMA listener has lost its device; waiting for one with that address");
        let lost = std::mem::replace(&mut self.id, Err(Instant::now()));
        Some(lost.ok()?.device()?.0)
    }

    fn listen(&mut self) -> io::Result<()> {
        let (id, port) =
            Id::listen(&self.channel, self.address, BACKLOG, self.tuning.type_of_service)?;
        match id.device() {
            Some((context, _)) => self.watch(context)?,
            None => Devices::list().contexts().try_for_each(|context| self.watch(context))?,
        }
        if self.events.is_empty() && self.has_listened {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        self.has_listened = true;
        self.address.set_port(port);
        self.id = Ok(id);
        Ok(())
    }

    /// It also fails while connections on the old device still have the port.
    fn listen_again(&mut self) {
        Devices::close_removed();
        match self.listen() {
            Ok(()) => tracing::info!(address = %self.address, "listening for RDMA again"),
            Err(_) => self.id = Err(Instant::now() + REBIND_INTERVAL),
        }
        self.wakers.set_alarm(self.id.as_ref().err().copied());
    }

    fn watch(&mut self, context: Context) -> io::Result<()> {
        if self.events.iter().all(|it| it.context != context) {
            let events = Events::of(context)?;
            self.wakers.watch(&events)?;
            self.events.push(events);
        }
        Ok(())
    }

    /// Every thread is to let go of the device, whose removal may be waiting for that.
    fn forget(&mut self, context: Context) {
        context.subject().announce(Note::Failed("the RDMA device has failed or gone"));
        self.events
            .extract_if(.., |it| it.context == context)
            .for_each(|it| self.wakers.unwatch(&it));
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakers.as_fd()
    }
}

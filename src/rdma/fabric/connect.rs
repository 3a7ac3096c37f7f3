//! Making and accepting streams.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::{Fabric, Open, Stage, Stream, StreamKey, watch};
use crate::rdma::Incoming;
use crate::rdma::credits::Credits;
use crate::rdma::device::Device;
use crate::rdma::framing::Terms;
use crate::rdma::verbs::{Context, Event, Id, QueuePair};

impl Fabric {
    /// Starts connecting to a server's thread with this route number.
    pub fn connect(&mut self, address: SocketAddr, route: usize) -> io::Result<StreamKey> {
        let id = Id::resolve(&self.channel, address)?;
        self.by_id.insert(id.key(), self.streams.vacant_key());
        Ok(self.streams.insert(Stream::Resolving(id, route)))
    }

    /// Accepts a request that a listener has sent to this fabric's channel. The stream is ended
    /// if it has sent nothing by `deadline`.
    pub fn accept(&mut self, incoming: Incoming, deadline: Instant) -> io::Result<StreamKey> {
        let id = incoming.id.key();
        // A queue pair for each abandoned request would keep the live ones waiting until they
        // were abandoned too.
        self.read_events();
        if self.abandoned.remove(&id) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let (key, mut open) = (self.streams.vacant_key(), self.open(incoming.id)?);
        let ours = self.devices[open.device].queues.limits.message_bytes;
        open.queue_pair
            .id
            .accept(Terms::new(incoming.terms.route.get().into(), ours).as_bytes())?;
        // Its first message may arrive before the event that says it is established.
        open.message_bytes = ours.min(incoming.terms.message_bytes.get().into());
        self.devices[open.device].streams.insert(open.queue_pair.number, key);
        self.by_id.insert(id, key);
        self.deadlines.insert(key, deadline);
        Ok(self.streams.insert(Stream::Open(open)))
    }

    /// Sets a device up unless it is already, and returns its index.
    pub(in crate::rdma) fn open_device(&mut self, context: Context, port: u8) -> io::Result<usize> {
        let mut usable = self.devices.iter().filter(|(_, device)| !device.broken);
        if let Some((index, _)) = usable.find(|(_, device)| device.context == context) {
            return Ok(index);
        }
        let device = Device::open(context, port, self.sizing)?;
        watch(&self.epoll, &device.queues)?;
        Ok(self.devices.insert(device))
    }

    pub(super) fn handle_event(&mut self, key: StreamKey, event: Event) {
        let outcome = match (event, &mut self.streams[key]) {
            (Event::AddressResolved, Stream::Resolving(id, _)) => id.resolve_route(),
            (Event::RouteResolved, Stream::Resolving(..)) => self.request(key),
            (Event::Established(private_data), Stream::Open(open))
                if open.message_bytes == 0 && open.owned =>
            {
                let ours = self.devices[open.device].queues.limits.message_bytes;
                let terms = Terms::parse(&private_data)
                    .ok_or_else(|| io::Error::other("the peer is no Heirlock server"));
                terms.map(|terms| {
                    open.message_bytes = ours.min(terms.message_bytes.get().into());
                    self.established.push(key);
                })
            }
            (Event::DeviceRemoved, stream) => {
                if let Stream::Open(open) = stream {
                    self.devices[open.device].broken = true;
                }
                Err(io::Error::other("the RDMA device has gone"))
            }
            (Event::Ended(cause), _) => Err(io::Error::other(cause)),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            self.shut_down(key, &error.to_string());
        }
    }

    /// Asks the server for the connection, now that the way to it is known.
    fn request(&mut self, key: StreamKey) -> io::Result<()> {
        let Stream::Resolving(id, route) =
            std::mem::replace(&mut self.streams[key], Stream::Failed)
        else {
            unreachable!("the caller has matched it")
        };
        // If this fails the id is gone, and its address may come to mean another.
        let id_key = id.key();
        self.by_id.remove(&id_key);
        let open = self.open(id)?;
        let device = &mut self.devices[open.device];
        open.queue_pair
            .id
            .connect(Terms::new(route, device.queues.limits.message_bytes).as_bytes())?;
        device.streams.insert(open.queue_pair.number, key);
        self.by_id.insert(id_key, key);
        self.streams[key] = Stream::Open(open);
        Ok(())
    }

    fn open(&mut self, id: Id) -> io::Result<Open> {
        let (context, port) =
            id.device().ok_or_else(|| io::Error::other("no RDMA device leads there"))?;
        let index = self.open_device(context, port)?;
        let device = &mut self.devices[index];
        device.make_room()?;
        let queue_pair = QueuePair::new(id, &device.queues, device.send_depth())?;
        Ok(Open {
            queue_pair,
            device: index,
            credits: Credits::new(),
            message_bytes: 0,
            stage: Stage::Flowing,
            owned: true,
            is_faulty: false,
        })
    }
}

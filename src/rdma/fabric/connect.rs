//! Making and accepting streams.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::{Fabric, Open, Stage, Stream, StreamKey};
use crate::rdma::Incoming;
use crate::rdma::credits::{Credits, WINDOW_MIN};
use crate::rdma::framing::Terms;
use crate::rdma::pool::Pool;
use crate::rdma::verbs::{Addressee, Context, Devices, Event, Id, Limits, QueuePair};

impl Fabric {
    /// Starts connecting to a server's thread with this route number.
    pub fn connect(&mut self, address: SocketAddr, route: usize) -> io::Result<StreamKey> {
        self.give_up_removed_devices();
        let id = Id::resolve(&self.channel, address, self.tuning.type_of_service)?;
        self.by_id.insert(id.key(), self.streams.vacant_key());
        Ok(self.streams.insert(Stream::Resolving(id, route)))
    }

    /// Accepts a request that a listener has sent to this fabric's channel. The stream is ended
    /// if it has sent nothing by `deadline`.
    pub fn accept(&mut self, incoming: Incoming, deadline: Instant) -> io::Result<StreamKey> {
        // A queue pair for each abandoned request would keep the live ones waiting until they
        // were abandoned too.
        self.read_events();
        if self.abandoned.remove(&incoming.id.key()) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let (key, theirs) = (self.streams.insert(Stream::Failed), incoming.terms);
        self.deadlines.insert(key, deadline);
        let accepted = self.open(key, incoming.id).and_then(|(open, ours)| {
            open.queue_pair.id.accept(Terms::new(theirs.route.get().into(), ours).as_bytes())?;
            // Its first message may arrive before the event that says it is established.
            open.message_bytes = ours.min(theirs.message_bytes.get().into());
            tracing::debug!(path = ?open.queue_pair.path(), inline = open.queue_pair.inline_bytes, "accepted an RDMA connection");
            Ok(key)
        });
        self.has_accepted |= accepted.is_ok();
        accepted.map_err(|error| {
            self.close(key, &[]);
            // The kernel says no more than this of a request that was withdrawn a moment ago.
            let is_withdrawn = self.has_accepted && error.kind() == io::ErrorKind::InvalidInput;
            if is_withdrawn { io::ErrorKind::ConnectionAborted.into() } else { error }
        })
    }

    /// The index of a pool with room for a stream. Each new one doubles the room on its port.
    pub(in crate::rdma) fn pool_for(&mut self, port: (Context, u8)) -> io::Result<usize> {
        let on_port = || self.pools.iter().filter(|(_, pool)| pool.port == port && !pool.broken);
        if let Some((index, _)) = on_port().find(|(_, pool)| !pool.is_full()) {
            return Ok(index);
        }
        let room: usize = on_port().map(|(_, pool)| pool.plan.streams).sum();
        if room >= self.sizing.streams_max {
            return Err(io::Error::other(format!(
                "one thread can have only {room} RDMA connections on this device"
            )));
        }
        self.give_up_removed_devices();

        let streams = room.max(self.sizing.streams_first).min(self.sizing.streams_max - room);
        let limits = self.tuning.lower(Limits::of(port.0, port.1)?);
        let mut pool = Pool::open(port, limits, streams, self.sizing)?;
        self.wakers.watch(&pool.queues)?;
        let addressee = Addressee::Pool(self.pools.vacant_key());
        let subjects = pool.queues.subjects().into_iter().chain([port.0.subject()]);
        pool.subscriptions.extend(subjects.map(|it| self.inbox.subscribe(it, addressee)));
        Ok(self.pools.insert(pool))
    }

    /// A thread with no connection on a device is not told when that goes.
    fn give_up_removed_devices(&mut self) {
        let devices = Devices::list();
        for (_, pool) in &mut self.pools {
            pool.broken |= devices.lacks(pool.port.0);
        }
    }

    pub(super) fn handle_event(&mut self, key: StreamKey, event: Event) {
        let outcome = match (event, &mut self.streams[key]) {
            _ if self.finished.contains(&key) => Ok(()),
            (Event::AddressResolved, Stream::Resolving(id, _)) => id.resolve_route(),
            (Event::RouteResolved, Stream::Resolving(..)) => self.request(key),
            (Event::Established(private_data), Stream::Open(open))
                if open.message_bytes == 0 && open.owned =>
            {
                let ours = self.pools[open.pool].queues.limits.message_bytes;
                let terms = Terms::parse(&private_data)
                    .ok_or_else(|| io::Error::other("the peer is no Heirlock server"));
                terms.map(|terms| {
                    open.message_bytes = ours.min(terms.message_bytes.get().into());
                    self.established.push(key);
                })
            }
            (Event::DeviceRemoved, stream) => {
                if let Stream::Open(open) = stream {
                    self.pools[open.pool].broken = true;
                }
                Err(io::Error::other("the RDMA device has gone"))
            }
            (Event::AddressMoved, _) => {
                Err(io::Error::other("its address has moved to another RDMA port"))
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
        self.by_id.remove(&id.key());
        let (open, message_bytes) = self.open(key, id)?;
        open.queue_pair.id.connect(Terms::new(route, message_bytes).as_bytes())
    }

    /// Gives a stream its queue pair, ready to receive, and says how long a message it takes.
    fn open(&mut self, key: StreamKey, id: Id) -> io::Result<(&mut Open, usize)> {
        let port = id.device().ok_or_else(|| io::Error::other("no RDMA device leads there"))?;
        let index = self.pool_for(port)?;
        let pool = &mut self.pools[index];
        pool.make_room()?;
        let mut queue_pair =
            QueuePair::new(id, &mut pool.queues, pool.plan.send_depth, pool.plan.window_max)?;
        if let Err(error) = pool.top_up(&mut queue_pair, WINDOW_MIN) {
            pool.dismiss(queue_pair, 0);
            return Err(error);
        }
        pool.streams.insert(queue_pair.number, key);
        self.by_id.insert(queue_pair.id.key(), key);
        self.streams[key] = Stream::Open(Open {
            subscription: self.inbox.subscribe(queue_pair.subject(), Addressee::Stream(key)),
            queue_pair,
            pool: index,
            credits: Credits::new(pool.plan.window_max),
            message_bytes: 0,
            stage: Stage::Flowing,
            owned: true,
            is_faulty: false,
        });
        let Stream::Open(open) = &mut self.streams[key] else {
            unreachable!("it was just put there")
        };
        Ok((open, pool.queues.limits.message_bytes))
    }
}

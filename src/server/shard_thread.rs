//! A shard on its core: the loop that joins a transport to the rules.

use std::io;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use super::Io;
use super::control::ToControl;
use super::error::{Cause, StartError};
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::endpoint::{Endpoint, Outbox};
use crate::mail::ToShard;
use crate::model::Time;
use crate::rdma::{Fabric, Incoming};
use crate::shard::Shard;
use crate::transport::{Dual, Epoll, Transport, Uring};

/// News and connections share a queue, so a shard hears of a session before it meets it.
pub enum Delivery {
    News(ToShard),
    /// A connection, and what has been read from it so far.
    Tcp(TcpStream, Vec<u8>),
    Rdma(Incoming),
}

pub struct ShardThread {
    pub index: usize,
    pub shard: Shard,
    pub spin: Duration,
    pub fabric: Option<Fabric>,
    pub control: Mailbox<ToControl>,
}

impl ShardThread {
    pub fn spawn(
        self,
        core: usize,
        io: Io,
        threads: &mut Threads,
    ) -> Result<Mailbox<Delivery>, StartError> {
        let (mailbox, inbox) = Mailbox::new()?;
        // Dropped without a word once the thread is set up.
        let (complaint, complaints) = mpsc::channel();
        let name = format!("shard-{}", self.index);
        threads.spawn(&name, Some(mailbox.doorbell.clone()), move |stop| {
            let cause = if !core_affinity::set_for_current(core_affinity::CoreId { id: core }) {
                Cause::Pin(core)
            } else if io == Io::Epoll {
                match Epoll::new(&inbox.doorbell) {
                    Ok(epoll) => return self.run(epoll, &inbox, stop, complaint),
                    Err(error) => Cause::System(error),
                }
            } else {
                match Uring::new(&inbox.doorbell) {
                    Ok(uring) => return self.run(uring, &inbox, stop, complaint),
                    Err(error) => Cause::Uring(error),
                }
            };
            complaint.send(cause).map_err(io::Error::other)
        })?;
        complaints.recv().map_or(Ok(mailbox), |cause| Err(cause.into()))
    }

    fn run(
        self,
        sockets: impl Transport,
        inbox: &Inbox<Delivery>,
        stop: &Stop,
        complaint: mpsc::Sender<Cause>,
    ) -> io::Result<()> {
        drop(complaint);
        let Self { index, mut shard, spin, fabric, control } = self;
        let mut transport = Dual::new(sockets, fabric)?;
        let mut out = Outbox::default();
        let (mut has_work, mut spin_until, mut now) = (true, Time(0), Time(0));
        loop {
            let stay_awake = has_work || now < spin_until;
            let has_input = transport.wait(stay_awake.then_some(Duration::ZERO))?;
            now = Time::now();
            if !has_input && !has_work {
                continue;
            }
            shard.set_time(now);
            let requests = shard.requests();
            if transport.receive(&mut shard, &mut out) {
                if stop.is_due() {
                    return Ok(());
                }
                for delivery in inbox.receiver.try_iter() {
                    deliver(delivery, &mut shard, &mut transport, &mut out);
                }
            }
            has_work = shard.work(&mut out);
            transport.send(&mut shard, &mut out).expect("the event loop has failed");
            control.send(
                std::iter::from_fn(|| shard.poll_mail()).map(|it| ToControl::Report(index, it)),
            );
            // Probes and news do not count, or an idle cluster would keep the core spinning.
            if shard.requests() != requests {
                now = Time::now();
                spin_until = now + spin;
            }
        }
    }
}

fn deliver(
    delivery: Delivery,
    shard: &mut Shard,
    transport: &mut Dual<impl Transport>,
    out: &mut Outbox,
) {
    match delivery {
        Delivery::News(news) => shard.handle_mail(news, out),
        Delivery::Rdma(incoming) => _ = transport.accept(incoming, out),
        // If it cannot be adopted it is dropped, and its client tries again.
        Delivery::Tcp(stream, opening) => {
            if let Ok(peer) = transport.adopt(stream, out) {
                shard.handle_bytes(peer, &opening, out);
            }
        }
    }
}

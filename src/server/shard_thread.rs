//! A shard on its core: the loop that joins a transport to the rules.

use std::io;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use super::Io;
use super::control::ToControl;
use super::error::{Cause, StartError};
use super::stopwatch::Stopwatch;
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::lobby::{Handshakes, Lobby};
use crate::model::{ClusterId, Epoch, Time};
use crate::rdma::{Fabric, Incoming};
use crate::roster::mail::ToShard;
use crate::shard::{Shard, ShardConfig};
use crate::transport::{Dual, Endpoint, Epoll, Outbox, PeerId, Transport, Uring};
use crate::wire::operator::ShardRow;

const DELIVERIES_PER_TURN: usize = 64;

/// News and connections share a queue, so a shard hears of a session before it meets it.
pub enum Delivery {
    /// Forget everything, and serve this epoch. A standby's shards have an empty one.
    Term(Term),
    News(ToShard),
    /// A connection that has been let in, what it has sent, and what is still to be sent to it.
    Tcp {
        stream: TcpStream,
        opening: Vec<u8>,
        unsent: Vec<u8>,
    },
    /// A connection that has yet to say a word. It cannot be moved, so it comes here at once.
    Rdma(Incoming),
    Examine(mpsc::Sender<ShardVitals>),
}

pub struct ShardVitals {
    pub row: ShardRow,
    pub lobby: Handshakes,
}

/// A shard behind the lobby for its RDMA connections.
struct Guarded {
    lobby: Lobby,
    shard: Shard,
}

impl Endpoint for Guarded {
    #[inline]
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if !self.lobby.has(peer) {
            self.shard.handle_bytes(peer, bytes, out);
        } else if let Some(admitted) = self.lobby.hear(peer, bytes, out) {
            self.shard.handle_bytes(peer, &admitted.opening, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if !self.lobby.handle_closed(peer) {
            self.shard.handle_closed(peer);
        }
    }
}

#[derive(Clone, Default)]
pub struct Term {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub first_token: u64,
    pub opening: Vec<ToShard>,
}

pub struct ShardThread {
    pub config: ShardConfig,
    pub spin: Duration,
    pub fabric: Option<Fabric>,
    pub control: Mailbox<ToControl>,
    pub lobby: Lobby,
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
        let name = format!("shard-{}", self.config.index);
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
        let Self { config, spin, fabric, control, lobby } = self;
        // Made here, so that its memory comes from this thread's arena and this core's node.
        let mut guarded = Guarded { lobby, shard: Shard::new(config, Vec::new(), Time::now()) };
        let mut transport = Dual::new(sockets, fabric)?;
        let mut out = Outbox::default();
        let mut stopwatch = Stopwatch::if_debugging(config.index);
        let (mut has_work, mut has_mail, mut spin_until) = (true, false, Time(0));
        loop {
            stopwatch.iter_mut().for_each(Stopwatch::lap);
            // The clock is read before the wait, so that a request does not wait for it.
            let mut now = Time::now();
            let deadline = guarded.lobby.deadline();
            has_work |= now >= deadline;
            let stay_awake = has_work || now < spin_until;
            let timeout = match stay_awake {
                true => Some(Duration::ZERO),
                false => (deadline != Time::NEVER).then(|| deadline - now),
            };
            if !transport.wait(timeout)? && !has_work {
                continue;
            }
            if !stay_awake {
                now = Time::now();
            }
            guarded.shard.set_time(now);
            let requests = guarded.shard.requests();
            has_mail |= transport.receive(&mut guarded, &mut out);
            if has_mail {
                if stop.is_due() {
                    return Ok(());
                }
                has_mail = guarded.deliver(inbox, &mut transport, &mut out);
            }
            guarded.lobby.handle_time(now, &mut out);
            has_work = guarded.shard.work(&mut out) || has_mail;
            transport.send(&mut guarded, &mut out)?;
            has_work |= !out.is_empty();
            let shard = &mut guarded.shard;
            let epoch = shard.config().epoch;
            let reports = std::iter::from_fn(|| shard.poll_mail());
            control.send(reports.map(|it| ToControl::Report(epoch, config.index, it)));
            // Probes and news do not count, or an idle cluster would keep the core spinning.
            if shard.requests() > requests {
                let end = Time::now();
                shard.note_busy(end - now);
                spin_until = end + spin;
            }
        }
    }
}

impl Guarded {
    /// Takes a turn's worth of mail, and says whether there may be more.
    fn deliver(
        &mut self,
        inbox: &Inbox<Delivery>,
        transport: &mut Dual<impl Transport>,
        out: &mut Outbox,
    ) -> bool {
        let Self { lobby, shard } = self;
        for _ in 0..DELIVERIES_PER_TURN {
            match inbox.receiver.try_recv() {
                Ok(Delivery::Term(Term { cluster, epoch, first_token, opening })) => {
                    out.abort_all();
                    lobby.clear();
                    let config = ShardConfig { cluster, epoch, first_token, ..shard.config() };
                    *shard = Shard::new(config, opening, Time::now());
                }
                Ok(Delivery::News(news)) => shard.handle_mail(news, out),
                // If it cannot be adopted it is dropped, and its client tries again.
                Ok(Delivery::Tcp { stream, opening, unsent }) => {
                    if let Ok(peer) = transport.adopt(stream, out) {
                        out.to(peer).extend(unsent);
                        shard.handle_bytes(peer, &opening, out);
                    }
                }
                // Making a queue pair takes a turn by itself.
                Ok(Delivery::Rdma(incoming)) => {
                    if let Some(peer) = transport.accept(incoming, out) {
                        lobby.enter(peer, None, Time::now(), out);
                    }
                    break;
                }
                Ok(Delivery::Examine(reply)) => {
                    let _ = reply.send(ShardVitals { row: shard.row(), lobby: lobby.handshakes() });
                }
                Err(_) => return false,
            }
        }
        true
    }
}

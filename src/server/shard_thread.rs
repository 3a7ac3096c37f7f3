//! A shard on its core: the loop that gives it sockets and mail.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::time::Duration;

use super::Io;
use super::error::{Cause, StartError};
use super::stopwatch::Stopwatch;
use super::threads::{ControlMail, Inbox, Mailbox, Stop, Threads};
use crate::dispatch::{Handover, Handshakes, ShardCore, ShardStats, SpaceId, ToShard};
use crate::model::Time;
use crate::rdma::{Fabric, Incoming};
use crate::replica::saved::Piece;
use crate::shard::ShardConfig;
use crate::transport::{Dual, Epoll, Outbox, Transport, Uring};
use crate::wire::Hello;

const DELIVERIES_PER_TURN: usize = 64;

/// News and connections share a queue, so a shard hears of a session before it meets it.
pub enum Delivery {
    Mail(SpaceId, ToShard),
    Socket(SpaceId, OwnedFd, Handover),
    /// A connection that has yet to say a word. It cannot be moved, so it comes here at once.
    Rdma(Incoming),
    /// One that is being made to the active server, and what to say there.
    Uplink(OwnedFd, Hello),
    /// End the term, and send all of its locks.
    Save(SpaceId, mpsc::SyncSender<Piece>),
    /// And whether that is for a scrape of the metrics.
    Examine(mpsc::Sender<ShardStats>, bool),
}

pub struct ShardThread {
    pub config: ShardConfig,
    pub spin: Duration,
    pub fabric: Option<Fabric>,
    pub control: Mailbox<ControlMail>,
    pub handshakes: Handshakes,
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
        let Self { config, spin, fabric, control, handshakes } = self;
        // Made here, so that its memory comes from this thread's arena and this core's node.
        let mut core = ShardCore::new(config, handshakes, Time::now());
        let mut transport = Dual::new(sockets, fabric)?;
        let mut out = Outbox::default();
        let mut stopwatch = Stopwatch::if_debugging(config.index);
        let (mut has_work, mut has_mail, mut spin_until) = (true, false, Time(0));
        loop {
            stopwatch.iter_mut().for_each(Stopwatch::lap);
            // The clock is read before the wait, so that a request does not wait for it.
            let mut now = Time::now();
            let deadline = core.deadline();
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
            core.start_turn(now);
            has_mail |= transport.receive(&mut core, &mut out);
            if has_mail {
                if stop.is_due() {
                    return Ok(());
                }
                has_mail = deliver(&mut core, inbox, &mut transport, &mut out);
            }
            has_work = core.finish_turn(&mut out) || has_mail;
            transport.send(&mut core, &mut out)?;
            has_work |= !out.is_empty();
            control.send(
                std::iter::from_fn(|| core.poll()).map(|(id, it)| ControlMail::Space(id, it)),
            );
            // Probes and news do not count, or an idle cluster would keep the core spinning.
            if core.is_busy() {
                let end = Time::now();
                core.note_busy(end - now);
                spin_until = end + spin;
            }
        }
    }
}

/// Takes a turn's worth of mail, and says whether there may be more.
fn deliver(
    core: &mut ShardCore,
    inbox: &Inbox<Delivery>,
    transport: &mut Dual<impl Transport>,
    out: &mut Outbox,
) -> bool {
    for _ in 0..DELIVERIES_PER_TURN {
        match inbox.receiver.try_recv() {
            Ok(Delivery::Mail(space, mail)) => core.handle_mail(space, mail, out),
            // If it cannot be adopted it is dropped, and its client tries again.
            Ok(Delivery::Socket(space, stream, handover)) => {
                if let Ok(peer) = transport.adopt(stream, out) {
                    core.take_over(space, peer, handover, out);
                }
            }
            // Making a queue pair takes a turn by itself.
            Ok(Delivery::Rdma(incoming)) => {
                let from = incoming.origin();
                if let Some(peer) = transport.accept(incoming, out) {
                    core.connect(peer, from, out);
                }
                break;
            }
            Ok(Delivery::Uplink(stream, hello)) => {
                if let Ok(peer) = transport.adopt(stream, out) {
                    core.follow(peer, hello, out);
                }
            }
            Ok(Delivery::Save(space, pieces)) => {
                core.save(space, |piece| _ = pieces.send(piece), out)
            }
            Ok(Delivery::Examine(reply, is_scrape)) => _ = reply.send(core.stats(is_scrape, out)),
            Err(_) => return false,
        }
    }
    true
}

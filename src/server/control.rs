//! The control thread: it accepts connections, and gives its core sockets and mail.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use rustix::net::{SendFlags, send};

use super::listeners::{Listeners, takes_a_reserved_descriptor};
use super::record_writer::{Errand, RecordWriter};
use super::shard_thread::Delivery;
use super::table_file::Unsaved;
use super::threads::{ControlMail, Inbox, Mailbox, Stop, Threads};
use crate::dispatch::{ControlCore, FromControl, WARNING_INTERVAL};
use crate::model::Time;
use crate::rdma::Fabric;
use crate::transport::{Dual, Epoll, Outbox, Transport};
use crate::wire::{Hello, Route};

/// Reports taken in one turn, so that a million marks do not hold up heartbeats.
const MAIL_PER_TURN: usize = 64;
/// Connections accepted in one turn, so that a storm of them does not either.
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub struct ControlThread {
    core: ControlCore,
    transport: Dual<Epoll>,
    out: Outbox,
    listeners: Listeners,
    /// When to accept again though the listener has not rung.
    accept_at: Time,
    quiet_until: Time,
    inbox: Inbox<ControlMail>,
    shards: Vec<Mailbox<Delivery>>,
    writer: Box<dyn RecordWriter>,
    /// Dropped once every space has stopped.
    stopped: Option<mpsc::Sender<Unsaved>>,
}

impl ControlThread {
    pub fn new(
        listeners: Listeners,
        fabric: Option<Fabric>,
        inbox: Inbox<ControlMail>,
        shards: Vec<Mailbox<Delivery>>,
        writer: Box<dyn RecordWriter>,
        core: ControlCore,
        stopped: mpsc::Sender<Unsaved>,
    ) -> io::Result<Self> {
        let mut transport = Dual::new(Epoll::new(&inbox.doorbell)?, fabric)?;
        listeners.descriptors().try_for_each(|descriptor| transport.ring_on(descriptor))?;
        Ok(Self {
            core,
            transport,
            out: Outbox::default(),
            listeners,
            accept_at: Time::NEVER,
            quiet_until: Time(0),
            inbox,
            shards,
            writer,
            stopped: Some(stopped),
        })
    }

    pub fn spawn(mut self, threads: &mut Threads) -> io::Result<()> {
        threads.spawn("control", Some(self.inbox.doorbell.clone()), move |stop: &Stop| {
            // Before any client, who would otherwise find a standby.
            while self.finish_turn()? {}
            while !stop.is_due() {
                self.receive()?;
                self.finish_turn()?;
            }
            Ok(())
        })
    }

    fn receive(&mut self) -> io::Result<()> {
        let deadline = self.core.deadline().min(self.accept_at);
        let deadline = if self.out.is_empty() { deadline } else { Time(0) };
        self.transport.wait((deadline != Time::NEVER).then(|| deadline - Time::now()))?;
        if self.transport.receive(&mut self.core, &mut self.out) || self.accept_at <= Time::now() {
            self.accept();
        }
        Ok(())
    }

    /// Says whether there may be more mail.
    fn finish_turn(&mut self) -> io::Result<bool> {
        let mut has_more = false;
        for (count, mail) in (1..).zip(self.inbox.receiver.try_iter().take(MAIL_PER_TURN)) {
            let (now, out) = (Time::now(), &mut self.out);
            match mail {
                ControlMail::Space(space, mail) => self.core.handle_mail(space, mail, now, out),
                ControlMail::Server(mail) => self.core.handle_server_mail(mail, now, out),
            }
            has_more = count == MAIL_PER_TURN;
        }
        if has_more {
            self.inbox.doorbell.ring();
        }
        self.core.finish_turn(Time::now(), &mut self.out);
        let mut has_news = false;
        while let Some((id, output)) = self.core.poll() {
            match output {
                FromControl::ToWriter(mail) => self.writer.send(Errand::Order(id, mail)),
                FromControl::ToEveryShard(mail) => {
                    self.shards.iter().for_each(|it| it.queue(Delivery::Mail(id, mail.clone())));
                    has_news = true;
                }
                FromControl::Dial(active, thread, hello) => {
                    if let Err(error) = self.dial(active, thread, hello) {
                        tracing::debug!(%error, %active, "cannot connect to the active server");
                    }
                }
                FromControl::Stopped(unsaved) => {
                    let unsaved = unsaved.map(|(space, stamp)| Unsaved { id, space, stamp });
                    self.stopped.iter().zip(unsaved).for_each(|(to, it)| _ = to.send(it));
                }
                FromControl::HandOver(peer, shard, handover) => {
                    match self.transport.sockets.hand_over(peer)? {
                        Some(stream) => {
                            self.shards[shard].send([Delivery::Socket(id, stream, handover)])
                        }
                        // It asked for the control thread when it connected, and cannot be moved.
                        None => {
                            self.out.encrypt(peer, handover.tunnel);
                            self.out.to(peer).extend(handover.unsent);
                            self.out.close(peer);
                        }
                    }
                }
            }
        }
        self.shards.iter().filter(|_| has_news).for_each(|shard| shard.doorbell.ring());
        while let Some((ticket, query)) = self.core.poll_question() {
            self.writer.send(Errand::Question(ticket, query));
        }
        self.stopped.take_if(|_| self.core.has_stopped());
        self.transport.send(&mut self.core, &mut self.out).map(|()| has_more)
    }

    /// The hello goes out once the connection is made, as any output does when there is room.
    fn dial(&mut self, active: SocketAddr, thread: Route, hello: Hello) -> io::Result<()> {
        let stream = mio::net::TcpStream::connect(active)?;
        stream.set_nodelay(true)?;
        match thread {
            Route::Shard(shard) => {
                self.shards[shard].send([Delivery::Uplink(stream.into(), hello)])
            }
            Route::Control => {
                let peer = self.transport.adopt(stream, &mut self.out)?;
                self.core.follow(peer, hello, &mut self.out);
            }
        }
        Ok(())
    }

    fn accept(&mut self) {
        let now = Time::now();
        self.accept_at = now;
        // Setting a queue pair up takes far longer than accepting a socket.
        if let Some((route, incoming)) = self.listeners.next_rdma_request() {
            let from = incoming.origin();
            if let Route::Shard(shard) = route {
                self.shards[shard].send([Delivery::Rdma(incoming)]);
            } else if let Some(peer) = self.transport.accept(incoming, &mut self.out) {
                self.core.connect(peer, from, now, &mut self.out);
            }
            // So there is one to a turn, and the next turn follows at once.
            self.inbox.doorbell.ring();
        }
        self.core.is_rdma_down = self.listeners.is_rdma_down();
        for _ in 0..ACCEPTS_PER_TURN {
            let admitted = self.listeners.accept().and_then(|(stream, from)| {
                if takes_a_reserved_descriptor(&stream) {
                    self.complain("there is no descriptor to spare", now);
                    // A new socket has room for it, so this does not block.
                    let _ = send(&stream, &self.core.refuse(&mut self.out), SendFlags::NOSIGNAL);
                } else {
                    let peer = self.transport.adopt(stream, &mut self.out)?;
                    self.core.connect(peer, Some(from), now, &mut self.out);
                }
                Ok(())
            });
            match admitted {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.accept_at = Time::NEVER;
                }
                Err(error) => {
                    self.complain(error, now);
                    return self.accept_at = now + ACCEPT_RETRY;
                }
            }
        }
    }

    fn complain(&mut self, cause: impl std::fmt::Display, now: Time) {
        if now >= self.quiet_until {
            self.quiet_until = now + WARNING_INTERVAL;
            tracing::error!(%cause, "cannot accept connections; raise `ulimit -n`");
        }
    }
}

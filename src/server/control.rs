//! The control thread: it accepts connections and drives the roster.

use std::io::{self, ErrorKind};
use std::sync::mpsc;
use std::time::Duration;

use super::listeners::Listeners;
use super::shard_thread::Delivery;
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::endpoint::Outbox;
use crate::mail::ToRoster;
use crate::model::Time;
use crate::rdma::Fabric;
use crate::record::Record;
use crate::roster::{Porter, Roster};
use crate::transport::{Dual, Epoll, Transport};
use crate::wire::Route;

/// Connections accepted in one turn, so that a storm of them does not hold up heartbeats.
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub enum ToControl {
    Report(usize, ToRoster),
    Written(Result<(), String>),
}

pub struct Control {
    porter: Porter,
    transport: Dual<Epoll>,
    out: Outbox,
    listeners: Listeners,
    /// When to accept again though the listener has not rung.
    accept_at: Time,
    accept_failing: bool,
    inbox: Inbox<ToControl>,
    shards: Vec<Mailbox<Delivery>>,
    records: mpsc::Sender<Record>,
}

impl Control {
    pub fn new(
        roster: Roster,
        listeners: Listeners,
        fabric: Option<Fabric>,
        inbox: Inbox<ToControl>,
        shards: Vec<Mailbox<Delivery>>,
        records: mpsc::Sender<Record>,
    ) -> io::Result<Self> {
        let mut transport = Dual::new(Epoll::new(&inbox.doorbell)?, fabric)?;
        listeners.descriptors().try_for_each(|descriptor| transport.ring_on(descriptor))?;
        Ok(Self {
            porter: Porter::new(roster, shards.len()),
            transport,
            out: Outbox::default(),
            listeners,
            accept_at: Time::NEVER,
            accept_failing: false,
            inbox,
            shards,
            records,
        })
    }

    pub fn spawn(mut self, threads: &mut Threads) -> io::Result<()> {
        threads.spawn("control", Some(self.inbox.doorbell.clone()), move |stop: &Stop| {
            while !stop.is_due() {
                self.turn()?;
            }
            Ok(())
        })
    }

    fn turn(&mut self) -> io::Result<()> {
        let deadline = self.porter.deadline().min(self.accept_at);
        let deadline = if self.out.is_empty() { deadline } else { Time(0) };
        self.transport.wait((deadline != Time::NEVER).then(|| deadline - Time::now()))?;
        if self.transport.receive(&mut self.porter, &mut self.out) || self.accept_at <= Time::now()
        {
            self.accept();
        }
        let roster = &mut self.porter.roster;
        for message in self.inbox.receiver.try_iter() {
            match message {
                ToControl::Report(shard, report) => {
                    roster.handle_mail(shard, report, &mut self.out)
                }
                ToControl::Written(outcome) => roster.handle_written(outcome),
            }
        }
        self.porter.handle_time(Time::now(), &mut self.out);

        if let Some(record) = self.porter.roster.poll_write() {
            self.records.send(record).map_err(io::Error::other)?;
        }
        let news: Vec<_> = std::iter::from_fn(|| self.porter.roster.poll_mail()).collect();
        for shard in &self.shards {
            shard.send(news.iter().cloned().map(Delivery::News));
        }
        while let Some((peer, shard, opening)) = self.porter.poll_handover() {
            match self.transport.tcp.hand_over(peer)? {
                Some(stream) => self.shards[shard].send([Delivery::Tcp(stream, opening)]),
                // It asked for the control thread when it connected, and cannot be moved.
                None => self.out.close(peer),
            }
        }
        self.transport.send(&mut self.porter, &mut self.out)
    }

    fn accept(&mut self) {
        let now = Time::now();
        self.accept_at = now;
        // Setting a queue pair up takes far longer than accepting a socket.
        if let Some((route, incoming)) = self.listeners.next_rdma_request() {
            match route {
                Route::Shard(shard) => self.shards[shard].send([Delivery::Rdma(incoming)]),
                Route::Control => {
                    let peer = self.transport.accept(incoming, &mut self.out);
                    peer.into_iter()
                        .for_each(|it| self.porter.handle_accepted(it, now, &mut self.out));
                }
            }
            // So there is one to a turn, and the next turn follows at once.
            self.inbox.doorbell.ring();
        }
        for _ in 0..ACCEPTS_PER_TURN {
            let accepted = self.listeners.accept_tcp();
            match accepted.and_then(|stream| self.transport.adopt(stream, &mut self.out)) {
                Ok(peer) => self.porter.handle_accepted(peer, now, &mut self.out),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    (self.accept_at, self.accept_failing) = (Time::NEVER, false);
                    return;
                }
                Err(error) => {
                    if !std::mem::replace(&mut self.accept_failing, true) {
                        tracing::error!(%error, "cannot accept connections; check `ulimit -n`");
                    }
                    self.accept_at = now + ACCEPT_RETRY;
                    return;
                }
            }
        }
    }
}

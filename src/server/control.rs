//! The control thread: it accepts connections and drives the roster.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::keeper::{Keeper, ToKeeper};
use super::listeners::Listeners;
use super::shard_thread::{Delivery, Term};
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::endpoint::Outbox;
use crate::mail::ToRoster;
use crate::model::{Epoch, Time};
use crate::rdma::Fabric;
use crate::record::Record;
use crate::roster::{Porter, Start};
use crate::transport::{Dual, Epoll, Transport};
use crate::wire::{Redirect, Route};

/// Connections accepted in one turn, so that a storm of them does not hold up heartbeats.
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub enum ToControl {
    /// From the shard with this index.
    Report(Epoch, usize, ToRoster),
    /// Be the active server until this time. The record of the new epoch is durable.
    Elected(Box<Start>, Time),
    Renewed(Time),
    StandBy(Redirect),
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
    /// The one that the shards serve, or zero.
    epoch: Epoch,
    keeper: Keeper,
}

impl Control {
    pub fn new(
        listeners: Listeners,
        fabric: Option<Fabric>,
        inbox: Inbox<ToControl>,
        shards: Vec<Mailbox<Delivery>>,
        keeper: Keeper,
    ) -> io::Result<Self> {
        let mut transport = Dual::new(Epoll::new(&inbox.doorbell)?, fabric)?;
        listeners.descriptors().try_for_each(|descriptor| transport.ring_on(descriptor))?;
        Ok(Self {
            porter: Porter::new(shards.len()),
            transport,
            out: Outbox::default(),
            listeners,
            accept_at: Time::NEVER,
            accept_failing: false,
            inbox,
            shards,
            epoch: 0,
            keeper,
        })
    }

    pub fn spawn(mut self, threads: &mut Threads) -> io::Result<()> {
        threads.spawn("control", Some(self.inbox.doorbell.clone()), move |stop: &Stop| {
            // Before any visitor, who would otherwise find a standby.
            self.read_inbox();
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
        self.read_inbox();
        self.porter.handle_time(Time::now(), &mut self.out);

        match &mut self.porter.roster {
            Some(roster) => {
                if let Some(record) = roster.poll_write() {
                    (self.keeper)(ToKeeper::Write(record));
                }
                let news: Vec<_> = std::iter::from_fn(|| roster.poll_mail()).collect();
                for shard in &self.shards {
                    shard.send(news.iter().cloned().map(Delivery::News));
                }
            }
            None if self.epoch != 0 => {
                (self.keeper)(ToKeeper::Resign(self.epoch));
                self.start_term(Term::default());
            }
            None => {}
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

    fn read_inbox(&mut self) {
        while let Ok(message) = self.inbox.receiver.try_recv() {
            match (message, &mut self.porter.roster) {
                (ToControl::Report(epoch, shard, report), Some(roster)) if epoch == self.epoch => {
                    roster.handle_mail(shard, report, &mut self.out);
                }
                (ToControl::Written(outcome), Some(roster)) => roster.handle_written(outcome),
                // From a term that is over.
                (ToControl::Report(..) | ToControl::Written(_), _) => {}
                (ToControl::Elected(start, ends), _) => {
                    let (&Record { cluster, epoch, .. }, first_token) =
                        (start.record(), start.first_token());
                    tracing::info!(epoch, "this is the active server");
                    let (roster, opening) = start.finish(Time::now());
                    self.porter.take_office(roster, ends);
                    self.start_term(Term { cluster, epoch, first_token, opening });
                }
                (ToControl::Renewed(ends), _) => self.porter.term_ends = ends,
                (ToControl::StandBy(redirect), _) => self.porter.stand_by(redirect, &mut self.out),
            }
        }
    }

    fn start_term(&mut self, term: Term) {
        self.epoch = term.epoch;
        self.shards.iter().for_each(|shard| shard.send([Delivery::Term(term.clone())]));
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

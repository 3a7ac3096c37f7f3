//! The control thread: it accepts connections and drives the roster.

use std::io::{self, ErrorKind, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use super::keeper::{Keeper, ToKeeper};
use super::listeners::{Listeners, takes_a_reserved_descriptor};
use super::shard_thread::{Delivery, Term};
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::lobby::{Handshakes, Lobby, WARNING_INTERVAL};
use crate::model::{Epoch, Time};
use crate::rdma::Fabric;
use crate::record::Record;
use crate::roster::mail::ToRoster;
use crate::roster::{Porter, Start, Vitals};
use crate::transport::{Dual, Epoll, Outbox, Transport};
use crate::wire::{Fault, Message, Redirect, Rejection, Route};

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
    Examine(mpsc::Sender<ControlVitals>),
}

pub struct ControlVitals {
    /// None on a standby.
    pub roster: Option<Vitals>,
    pub is_cut_off: bool,
    pub lobby: Handshakes,
    pub refused: u64,
}

pub struct Control {
    porter: Porter,
    transport: Dual<Epoll>,
    out: Outbox,
    listeners: Listeners,
    /// When to accept again though the listener has not rung.
    accept_at: Time,
    /// Connections that there was no descriptor for.
    refused: u64,
    quiet_until: Time,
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
        lobby: Lobby,
    ) -> io::Result<Self> {
        let mut transport = Dual::new(Epoll::new(&inbox.doorbell)?, fabric)?;
        listeners.descriptors().try_for_each(|descriptor| transport.ring_on(descriptor))?;
        Ok(Self {
            porter: Porter::new(shards.len(), lobby),
            transport,
            out: Outbox::default(),
            listeners,
            accept_at: Time::NEVER,
            refused: 0,
            quiet_until: Time(0),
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
                Some(stream) => {
                    let unsent = std::mem::take(self.out.unsent(peer));
                    self.shards[shard].send([Delivery::Tcp { stream, opening, unsent }]);
                }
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
                (ToControl::Examine(reply), _) => _ = reply.send(self.vitals()),
                (ToControl::Renewed(ends), _) => self.porter.term_ends = ends,
                (ToControl::StandBy(redirect), _) => self.porter.stand_by(redirect, &mut self.out),
            }
        }
    }

    fn vitals(&self) -> ControlVitals {
        let roster = self.porter.roster.as_ref().map(|roster| roster.vitals());
        let is_cut_off = roster.is_none() && self.porter.redirect().is_cut_off;
        ControlVitals {
            roster,
            is_cut_off,
            lobby: self.porter.lobby.handshakes(),
            refused: self.refused,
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
                        .for_each(|it| self.porter.lobby.enter(it, None, now, &mut self.out));
                }
            }
            // So there is one to a turn, and the next turn follows at once.
            self.inbox.doorbell.ring();
        }
        for _ in 0..ACCEPTS_PER_TURN {
            let admitted = self.listeners.accept_tcp().and_then(|(stream, from)| {
                if takes_a_reserved_descriptor(&stream) {
                    self.refuse(stream, now);
                } else {
                    let peer = self.transport.adopt(stream, &mut self.out)?;
                    self.porter.lobby.enter(peer, Some(from), now, &mut self.out);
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

    /// If a dawdler can make way, the client hears nothing and so tries again.
    fn refuse(&mut self, mut stream: TcpStream, now: Time) {
        self.refused += 1;
        self.complain("there is no descriptor to spare", now);
        if !self.porter.lobby.make_room(&mut self.out) {
            let mut rejection = Vec::new();
            Rejection::from(Fault::Limit).encode(&mut rejection);
            // A new socket has room for it, so this does not block.
            let _ = stream.write(&rejection);
        }
    }

    fn complain(&mut self, cause: impl std::fmt::Display, now: Time) {
        if now >= self.quiet_until {
            self.quiet_until = now + WARNING_INTERVAL;
            tracing::error!(%cause, "cannot accept connections; raise `ulimit -n`");
        }
    }
}

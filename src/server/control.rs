//! The control thread: it accepts connections and drives the roster.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::Duration;

use super::shard_thread::Delivery;
use super::threads::{Inbox, Mailbox, Stop, Threads};
use crate::endpoint::Outbox;
use crate::mail::ToRoster;
use crate::model::Time;
use crate::record::Record;
use crate::roster::{Porter, Roster};
use crate::transport::{Epoll, Transport};

/// Connections accepted in one turn, so that a storm of them does not hold up heartbeats.
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// After a restart every client comes back at once. The kernel may allow less.
const BACKLOG: i32 = 4096;

pub enum ToControl {
    Report(usize, ToRoster),
    Written(Result<(), String>),
}

pub struct Control {
    porter: Porter,
    transport: Epoll,
    out: Outbox,
    listener: TcpListener,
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
        listener: TcpListener,
        inbox: Inbox<ToControl>,
        shards: Vec<Mailbox<Delivery>>,
        records: mpsc::Sender<Record>,
    ) -> io::Result<Self> {
        let transport = Epoll::new(&inbox.doorbell)?;
        rustix::net::listen(&listener, BACKLOG)?;
        listener.set_nonblocking(true)?;
        transport.ring_on(listener.as_raw_fd())?;
        Ok(Self {
            porter: Porter::new(roster, shards.len()),
            transport,
            out: Outbox::default(),
            listener,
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
        self.shards.iter().for_each(|shard| shard.send(news.iter().cloned().map(Delivery::News)));
        while let Some((peer, shard, opening)) = self.porter.poll_handover() {
            self.shards[shard]
                .send([Delivery::Connection(self.transport.hand_over(peer)?, opening)]);
        }
        self.transport.send(&mut self.porter, &mut self.out)
    }

    fn accept(&mut self) {
        let now = Time::now();
        self.accept_at = now;
        for _ in 0..ACCEPTS_PER_TURN {
            let accepted = self.listener.accept().and_then(|(stream, _)| {
                stream.set_nodelay(true)?;
                self.transport.adopt(stream, &mut self.out)
            });
            match accepted {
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

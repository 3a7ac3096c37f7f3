//! The server process: the real porter, roster and shards, each as a thread that the world runs.

use std::collections::VecDeque;
use std::time::Duration;

use heirlock::internals::endpoint::{Endpoint, Outbox, PeerId};
use heirlock::internals::mail::{ToRoster, ToShard};
use heirlock::internals::model::Time;
use heirlock::internals::record::Record;
use heirlock::internals::roster::{Porter, RosterConfig, Start};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::wire::operator::Query;
use heirlock::internals::wire::{Hello, Message, Role, Route, ShardReply, split_frame};
use slab::Slab;

use super::clock::{Clock, Schedule};
use super::net::{LinkId, Segment, Way};
use super::{Step, World};

/// One of the server's threads. Its connections have the same route.
pub type Thread = Route;

/// Where the record is kept.
pub struct Disk {
    /// What a starting server would read.
    pub record: Record,
    /// Writes report an error. In an erratic world, some land all the same.
    pub failing: bool,
    /// No write ends before this time.
    pub stalled_until: Time,
}

enum Mail {
    News(ToShard),
    Connection(LinkId, Vec<u8>),
    Report(usize, ToRoster),
    Written(Result<(), String>),
}

struct ThreadState {
    out: Outbox,
    /// None is an operator, who is there for one question.
    peers: Slab<Option<LinkId>>,
    /// In order, each with when it arrives.
    mail: VecDeque<(Time, Mail)>,
    schedule: Schedule,
}

pub struct Server {
    clock: Clock,
    porter: Porter,
    shards: Vec<Shard>,
    /// By route number.
    threads: Vec<ThreadState>,
    writing: Option<Record>,
}

impl Server {
    fn parts(&mut self, thread: Thread) -> (&mut dyn Endpoint, &mut ThreadState) {
        let endpoint: &mut dyn Endpoint = match thread {
            Route::Control => &mut self.porter,
            Route::Shard(shard) => &mut self.shards[shard],
        };
        (endpoint, &mut self.threads[thread.number()])
    }

    fn adopt(&mut self, thread: Thread, link: Option<LinkId>, now: Time) -> PeerId {
        let state = &mut self.threads[thread.number()];
        let peer = PeerId(state.peers.insert(link));
        state.out.reset(peer);
        if thread == Route::Control {
            self.porter.handle_accepted(peer, self.clock.read(now), &mut state.out);
        }
        peer
    }
}

impl<Alarm> World<Alarm> {
    /// Starts the server from the record, unless one runs or the record cannot be written.
    pub fn start_server(&mut self) {
        if self.server.is_some() || self.disk.failing {
            return;
        }
        let super::Setup { shards, period, scope, full_period, tokens_ahead, .. } = self.setup;
        self.note(format_args!("the server starts with {shards} shards"));
        let config =
            RosterConfig { shards, recovery_period: period, full_period, tokens_ahead, io: "sim" };
        let record = Record::from_bytes(&self.disk.record.to_bytes()).expect("a whole record");
        let start =
            Start::new(config, record, self.setup.wall_nanos + self.now.0).expect("room to count");
        self.disk.record = start.record().clone();
        let (Record { cluster, epoch, .. }, first_token) =
            (self.disk.record.clone(), start.first_token());
        let clock = Clock::draw(self.setup.drift_ppm, &mut self.random);
        let now = clock.read(self.now);
        let (roster, opening) = start.finish(now);
        let shard = |index| {
            let (locks_max, seed) = (usize::MAX, self.random.u64(..));
            let config =
                ShardConfig { index, shards, cluster, epoch, first_token, scope, locks_max, seed };
            Shard::new(config, opening.clone(), now)
        };
        let thread = |_| ThreadState {
            out: Outbox::default(),
            peers: Slab::new(),
            mail: VecDeque::new(),
            schedule: Schedule::IDLE,
        };
        self.servers_started += 1;
        self.server = Some(Server {
            clock,
            porter: Porter::new(roster, shards),
            shards: (0..shards).map(shard).collect(),
            threads: (0..=shards).map(thread).collect(),
            writing: None,
        });
        self.threads().for_each(|thread| self.wake_thread(thread, self.now));
    }

    /// Kills the server. If `silent`, as in a power cut, its clients' connections stay open.
    pub fn crash_server(&mut self, silent: bool) {
        let Some(server) = self.server.take() else { return };
        self.note(format_args!("the server crashes"));
        if let Some(record) = server.writing.filter(|_| self.setup.erratic && self.random.bool()) {
            self.disk.record = record;
        }
        for thread in server.threads {
            let moving = thread.mail.into_iter().filter_map(|(_, mail)| match mail {
                Mail::Connection(link, _) => Some(link),
                _ => None,
            });
            for link in thread.peers.into_iter().filter_map(|(_, link)| link).chain(moving) {
                self.links[link].owner = None;
                self.sever(link, Way::Down, !silent);
            }
        }
    }

    /// The running server's threads.
    pub fn threads(&self) -> impl Iterator<Item = Thread> + use<Alarm> {
        (0..self.server.as_ref().map_or(0, |server| server.threads.len())).map(Route::numbered)
    }

    /// The running server's shards.
    pub fn shards(&self) -> &[Shard] {
        self.server.as_ref().map_or(&[], |server| &server.shards)
    }

    /// Stops one of the server's threads for a while.
    pub fn pause_thread(&mut self, thread: Thread, duration: Duration) {
        self.note(format_args!("the server's {thread:?} pauses for {duration:?}"));
        self.server().threads[thread.number()].schedule.paused_until = self.now + duration;
        self.wake_thread(thread, self.now);
    }

    /// Puts an operator's order to a thread at this instant, if it runs, and says whether it did.
    pub fn order(&mut self, thread: Thread, query: Query) -> bool {
        let now = self.now;
        let runs =
            |server: &&mut Server| server.threads[thread.number()].schedule.paused_until <= now;
        let Some(server) = self.server.as_mut().filter(runs) else { return false };
        let mut bytes = Vec::new();
        Hello { route: thread, role: Role::Operator }.encode(&mut bytes);
        query.encode(&mut bytes);
        let peer = server.adopt(thread, None, now);
        let (endpoint, state) = server.parts(thread);
        endpoint.handle_bytes(peer, &bytes, &mut state.out);
        endpoint.handle_closed(peer);
        self.drop_peer(thread, peer);
        self.note(format_args!("the operator says {query:?}"));
        self.wake_thread(thread, now);
        true
    }

    pub(super) fn accept(&mut self, link: LinkId) {
        match &mut self.server {
            Some(server) => {
                let peer = server.adopt(Route::Control, Some(link), self.now);
                self.links[link].owner = Some((Route::Control, peer));
            }
            None => self.shut(link, Way::Down),
        }
    }

    pub(super) fn wake_owner(&mut self, link: LinkId) {
        if let Some((thread, _)) = self.links[link].owner {
            self.wake_thread(thread, self.now);
        }
    }

    pub(super) fn run_thread(&mut self, thread: Thread) {
        let now = self.now;
        let state = self.server.as_mut().and_then(|server| server.threads.get_mut(thread.number()));
        let Some(schedule) = state.map(|it| &mut it.schedule) else { return };
        if !schedule.take_wake(now) {
            return;
        }
        if schedule.paused_until > now {
            return self.wake_thread(thread, now);
        }
        self.read_connections(thread);
        self.read_mail(thread);
        let next_turn = match thread {
            Route::Control => self.finish_control_turn(),
            Route::Shard(shard) => self.finish_shard_turn(shard),
        };
        self.write_connections(thread);
        let mail = self.server().threads[thread.number()].mail.front().map(|&(due, _)| due);
        self.wake_thread(thread, next_turn.min(mail.unwrap_or(Time::NEVER)));
    }

    pub(super) fn finish_write(&mut self, server: u64) {
        if server != self.servers_started || self.server.is_none() {
            return;
        }
        if self.disk.stalled_until > self.now {
            return self.schedule(self.disk.stalled_until, Step::Written(server));
        }
        let record = self.server().writing.take().expect("a write was under way");
        if !self.disk.failing || self.setup.erratic && self.random.u8(..4) == 0 {
            self.trace.add_record(self.now, &record);
            self.disk.record = record;
        }
        let outcome =
            if self.disk.failing { Err("no space left on device".into()) } else { Ok(()) };
        self.post(Route::Control, Mail::Written(outcome));
    }

    fn read_connections(&mut self, thread: Thread) {
        for key in 0..self.server().threads[thread.number()].peers.capacity() {
            let peer = PeerId(key);
            while let state = &self.server().threads[thread.number()]
                && let Some(&Some(link)) =
                    state.peers.get(key).filter(|_| !state.out.is_closing(peer))
                && let Some(segment) = self.receive(link, Way::Up)
            {
                let (endpoint, state) = self.server().parts(thread);
                match segment {
                    Segment::Bytes(bytes) => endpoint.handle_bytes(peer, &bytes, &mut state.out),
                    Segment::End => {
                        endpoint.handle_closed(peer);
                        self.drop_peer(thread, peer);
                        self.shut(link, Way::Down);
                    }
                }
            }
        }
    }

    fn read_mail(&mut self, thread: Thread) {
        let now = self.now;
        while self.server().threads[thread.number()]
            .mail
            .front()
            .is_some_and(|&(due, _)| due <= now)
        {
            let server = self.server();
            let state = &mut server.threads[thread.number()];
            match (state.mail.pop_front().expect("just seen").1, thread) {
                (Mail::News(news), Route::Shard(shard)) => {
                    server.shards[shard].handle_mail(news.clone(), &mut state.out);
                    self.trace.add_news(now, shard, &news);
                }
                (Mail::Connection(link, opening), _) => {
                    let peer = server.adopt(thread, Some(link), now);
                    let (endpoint, state) = server.parts(thread);
                    endpoint.handle_bytes(peer, &opening, &mut state.out);
                    self.links[link].owner = Some((thread, peer));
                    self.wake_thread(thread, now);
                }
                (Mail::Report(shard, report), _) => {
                    server.porter.roster.handle_mail(shard, report, &mut state.out)
                }
                (Mail::Written(outcome), _) => server.porter.roster.handle_written(outcome),
                (Mail::News(_), Route::Control) => unreachable!("news is for shards"),
            }
        }
    }

    fn finish_control_turn(&mut self) -> Time {
        let now = self.now;
        let server = self.server();
        server.porter.handle_time(server.clock.read(now), &mut server.threads[0].out);
        if let Some(record) = server.porter.roster.poll_write() {
            server.writing = Some(record);
            let end = now + self.delay(self.setup.write_time);
            self.schedule(end, Step::Written(self.servers_started));
        }
        while let Some(news) = self.server().porter.roster.poll_mail() {
            self.threads().skip(1).for_each(|shard| self.post(shard, Mail::News(news.clone())));
        }
        while let Some((peer, shard, opening)) = self.server().porter.poll_handover() {
            let link =
                self.drop_peer(Route::Control, peer).expect("an operator goes straight there");
            self.post(Route::Shard(shard), Mail::Connection(link, opening));
        }
        let server = self.server();
        server.clock.when(server.porter.deadline())
    }

    fn finish_shard_turn(&mut self, index: usize) -> Time {
        // Putting the sweep off stands in for a table too large to sweep at once.
        let is_put_off = self.setup.erratic && self.random.u8(..4) == 0;
        let server = self.server();
        let has_work = is_put_off || server.shards[index].work(&mut server.threads[index + 1].out);
        while let Some(report) = self.server().shards[index].poll_mail() {
            self.post(Route::Control, Mail::Report(index, report));
        }
        if has_work { self.now + self.delay(self.setup.lag) } else { Time::NEVER }
    }

    fn write_connections(&mut self, thread: Thread) {
        while let state = &mut self.server().threads[thread.number()]
            && let Some(peer) = state.out.next_touched()
        {
            let Some(&Some(link)) = state.peers.get(peer.0) else { continue };
            let (bytes, is_closing) =
                (std::mem::take(state.out.unsent(peer)), state.out.is_closing(peer));
            let mut unread = &bytes[..];
            while let Some((frame, body)) = split_frame(&mut unread) {
                if let Ok(ShardReply::Granted(grant)) = ShardReply::decode(frame, body) {
                    self.grants_sent
                        .push((self.links[link].session.expect("it has joined"), grant));
                }
            }
            if !bytes.is_empty() {
                self.send(link, Way::Down, bytes);
            }
            if is_closing {
                self.drop_peer(thread, peer);
                self.shut(link, Way::Down);
            }
        }
    }

    fn drop_peer(&mut self, thread: Thread, peer: PeerId) -> Option<LinkId> {
        let state = &mut self.server().threads[thread.number()];
        state.out.reset(peer);
        let link = state.peers.remove(peer.0)?;
        self.links[link].owner = None;
        Some(link)
    }

    fn post(&mut self, thread: Thread, mail: Mail) {
        let due = self.now + self.delay(self.setup.lag);
        let queue = &mut self.server().threads[thread.number()].mail;
        let due = queue.back().map_or(due, |&(earlier, _)| earlier.max(due));
        queue.push_back((due, mail));
        self.wake_thread(thread, due);
    }

    fn wake_thread(&mut self, thread: Thread, time: Time) {
        let now = self.now;
        if let Some(time) = self.server().threads[thread.number()].schedule.wake(time, now) {
            self.schedule(time, Step::Thread(thread));
        }
    }

    fn server(&mut self) -> &mut Server {
        self.server.as_mut().expect("the server runs")
    }
}

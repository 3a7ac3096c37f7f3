//! One turn of one of a server's threads.

use heirlock::internals::dispatch::{FromControl, SpaceId, ToControl, ToShard, ToWriter};
use heirlock::internals::model::{Epoch, Time};
use heirlock::internals::transport::PeerId;
use heirlock::internals::wire::operator::Answer;
use heirlock::internals::wire::{Message, Opcode, Ranged, Route, ShardReply, split_frame};

use super::net::{Dialer, LinkId, Segment, Way};
use super::server::{Host, Mail, Server, Thread};
use super::{Step, World};
use crate::rig::decode_all;

impl<Alarm> World<Alarm> {
    pub(super) fn accept(&mut self, link: LinkId) {
        let is_admitted = self.is_admitted(link);
        match self.servers[self.links[link].host].as_mut().filter(|_| is_admitted) {
            Some(server) => {
                let peer = server.connect(Route::Control, Some(link), self.now);
                self.links[link].owner = Some((Route::Control, peer));
            }
            None => self.shut(link, Way::Down),
        }
    }

    pub(super) fn wake_owner(&mut self, link: LinkId) {
        if let Some((thread, _)) = self.links[link].owner {
            self.wake_thread(self.links[link].host, thread, self.now);
        }
    }

    pub(super) fn run_thread(&mut self, host: Host, thread: Thread) {
        let now = self.now;
        let state =
            self.servers[host].as_mut().and_then(|server| server.threads.get_mut(thread.number()));
        let Some(schedule) = state.map(|it| &mut it.schedule) else { return };
        if !schedule.take_wake(now) {
            return;
        }
        if schedule.paused_until > now {
            return self.wake_thread(host, thread, now);
        }
        if let (Route::Shard(shard), server) = (thread, self.server(host)) {
            server.shards[shard].start_turn(server.clock.read(now));
        }
        self.read_connections(host, thread);
        self.read_mail(host, thread);
        let next_turn = match thread {
            Route::Control => self.finish_control_turn(host),
            Route::Shard(shard) => self.finish_shard_turn(host, shard),
        };
        self.write_connections(host, thread);
        let mail = self.server(host).threads[thread.number()].mail.front().map(|&(due, _)| due);
        self.wake_thread(host, thread, next_turn.min(mail.unwrap_or(Time::NEVER)));
        self.exit_if_stopped(host);
    }

    pub(super) fn finish_write(&mut self, host: Host, epoch: Epoch) {
        if self.servers[host].as_ref().is_none_or(|server| server.epoch != epoch) {
            return;
        }
        if self.disk.stalled_until > self.now {
            return self.schedule(self.disk.stalled_until, Step::Written(host, epoch));
        }
        let record = self.server(host).writing.take().expect("a write was under way");
        let fails = self.disk.failing || self.is_cut_off(host) || !self.may_write(epoch);
        if record.restored {
            return self.finish_disproved(host, epoch, record, fails);
        }
        if !fails || self.may_write(epoch) && self.setup.erratic && self.random.u8(..4) == 0 {
            self.trace.add_record(self.now, &record);
            self.disk.record = record;
        }
        let outcome = if fails { Err("the write has failed".into()) } else { Ok(()) };
        self.post(host, Mail::Control(ToControl::Written(outcome)));
    }

    fn read_connections(&mut self, host: Host, thread: Thread) {
        for key in 0..self.server(host).threads[thread.number()].peers.capacity() {
            let peer = PeerId(key);
            while let state = &self.server(host).threads[thread.number()]
                && let Some(&Some(link)) =
                    state.peers.get(key).filter(|_| !state.out.is_closing(peer))
                && let way = self.way_to(link, host, thread, peer)
                && let Some(segment) = self.receive(link, way)
            {
                let (endpoint, state) = self.server(host).parts(thread);
                match segment {
                    Segment::Bytes(bytes) => endpoint.handle_bytes(peer, &bytes, &mut state.out),
                    Segment::End => {
                        endpoint.handle_closed(peer);
                        self.drop_peer(host, thread, peer);
                        self.shut(link, way.back());
                    }
                }
            }
        }
    }

    fn read_mail(&mut self, host: Host, thread: Thread) {
        let now = self.now;
        while self.server(host).threads[thread.number()]
            .mail
            .front()
            .is_some_and(|&(due, _)| due <= now)
        {
            let server = self.server(host);
            let state = &mut server.threads[thread.number()];
            match state.mail.pop_front().expect("just seen").1 {
                Mail::Control(mail) => {
                    server.control.handle_mail(
                        SpaceId::DEFAULT,
                        mail,
                        server.clock.read(now),
                        &mut state.out,
                    );
                }
                Mail::Shard(shard, mail) => {
                    server.shards[shard].handle_mail(
                        SpaceId::DEFAULT,
                        mail.clone(),
                        &mut state.out,
                    );
                    if let ToShard::News(news) = mail {
                        self.trace.add_news(now, shard, &news);
                    }
                }
                Mail::Connection(shard, link, handover) => {
                    let peer = state.adopt(Some(link));
                    server.shards[shard].take_over(
                        SpaceId::DEFAULT,
                        peer,
                        handover,
                        &mut state.out,
                    );
                    self.links[link].owner = Some((thread, peer));
                    self.wake_thread(host, thread, now);
                }
                Mail::Uplink(_, active, hello) => self.dial(host, thread, active, hello),
                Mail::Save(shard) => self.save_shard(host, shard),
            }
        }
    }

    fn finish_control_turn(&mut self, host: Host) -> Time {
        let now = self.now;
        let server = self.server(host);
        server.control.finish_turn(server.clock.read(now), &mut server.threads[0].out);
        while let Some((_, output)) = self.server(host).control.poll() {
            let server = self.server(host);
            match output {
                FromControl::ToWriter(ToWriter::Write(record)) if record.epoch == server.epoch => {
                    let epoch = server.writing.insert(record).epoch;
                    let end = now + self.delay(self.setup.write_time);
                    self.schedule(end, Step::Written(host, epoch));
                }
                FromControl::ToWriter(ToWriter::Disproved(epoch, record))
                    if epoch == server.epoch =>
                {
                    self.write_disproved(host, epoch, record);
                }
                FromControl::ToWriter(ToWriter::TakeOver(life, table)) => {
                    server.replica = Some((life, table));
                    self.note(format_args!("server {host} tries to take over"));
                    self.consult_etcd_soon(host);
                }
                // The writer finishes that write first.
                FromControl::ToWriter(_)
                    if server.writing.as_ref().is_some_and(|it| it.restored) => {}
                FromControl::ToWriter(ToWriter::Resign(epoch)) if epoch == server.epoch => {
                    server.leave_term();
                    self.note(format_args!("server {host} steps down"));
                }
                // From a term that is over.
                FromControl::ToWriter(_) => {}
                FromControl::ToEveryShard(mail) => (0..server.shards.len())
                    .for_each(|shard| self.post(host, Mail::Shard(shard, mail.clone()))),
                FromControl::Dial(active, Route::Control, hello) => {
                    self.dial(host, Route::Control, active.port().into(), hello);
                }
                FromControl::Dial(active, Route::Shard(shard), hello) => {
                    self.post(host, Mail::Uplink(shard, active.port().into(), hello));
                }
                FromControl::Stopped(unsaved) => self.handle_stopped(host, unsaved.map(|it| it.1)),
                FromControl::HandOver(peer, shard, handover) => {
                    let link = self.drop_peer(host, Route::Control, peer);
                    let link = link.expect("an operator goes straight there");
                    self.post(host, Mail::Connection(shard, link, handover));
                }
            }
        }
        let server = self.server(host);
        server.clock.when(server.control.deadline())
    }

    fn finish_shard_turn(&mut self, host: Host, index: usize) -> Time {
        // Putting the sweep off stands in for a table too large to sweep at once.
        let is_put_off = self.setup.erratic && self.random.u8(..4) == 0;
        let Server { shards, threads, .. } = self.server(host);
        let has_work = is_put_off || shards[index].finish_turn(&mut threads[index + 1].out);
        while let Some((_, report)) = self.server(host).shards[index].poll() {
            self.post(host, Mail::Control(report));
        }
        if has_work {
            return self.now + self.delay(self.setup.lag);
        }
        let server = self.server(host);
        server.clock.when(server.shards[index].deadline())
    }

    fn write_connections(&mut self, host: Host, thread: Thread) {
        while let state = &mut self.server(host).threads[thread.number()]
            && let Some(peer) = state.out.next_touched()
        {
            let Some(&Some(link)) = state.peers.get(peer.0) else {
                self.answer_operator(host, thread, peer);
                continue;
            };
            let (bytes, is_closing) =
                (std::mem::take(state.out.unsent(peer)), state.out.is_closing(peer));
            let way = self.way_to(link, host, thread, peer).back();
            let (mut unread, mut kept) = (&bytes[..], Vec::with_capacity(bytes.len()));
            if let Dialer::Standby(..) = self.links[link].dialer {
                kept.extend_from_slice(std::mem::take(&mut unread));
            }
            while let (before, Some((frame, body))) = (unread, split_frame(&mut unread)) {
                if !self.setup.drops_receipts || frame.opcode() != Ok(Opcode::Recorded) {
                    kept.extend_from_slice(&before[..before.len() - unread.len()]);
                }
                self.watch_witness(frame, body);
                let Ok(Ranged { extent, message: ShardReply::Granted(mut grant), .. }) =
                    Ranged::decode(frame, body)
                else {
                    continue;
                };
                grant.range = extent;
                self.note_grant(link, grant);
                // What a deposed server grants is judged by what its clients come to believe.
                if let Route::Shard(shard) = thread
                    && self.server(host).shards[shard].shard().epoch() == self.disk.record.epoch
                {
                    self.grants_sent
                        .push((self.links[link].session.expect("it has joined"), grant));
                }
            }
            if !kept.is_empty() {
                self.send(link, way, kept);
            }
            if is_closing {
                self.drop_peer(host, thread, peer);
                self.shut(link, way);
            }
        }
    }

    /// An operator leaves once it has its answer.
    fn answer_operator(&mut self, host: Host, thread: Thread, peer: PeerId) {
        let (endpoint, state) = self.server(host).parts(thread);
        let Some(&order) = state.orders.get(&peer.0) else { return };
        let bytes = std::mem::take(state.out.unsent(peer));
        let end = decode_all(&bytes).into_iter().find(|it| !matches!(it, Answer::Row(_)));
        if end.is_some() || state.out.is_closing(peer) {
            state.orders.remove(&peer.0);
            endpoint.handle_closed(peer);
            self.drop_peer(host, thread, peer);
        }
        if let Some(Answer::End(_)) = end {
            self.note(format_args!("the operator's {order:?} is confirmed"));
            self.orders_confirmed.push((order, bytes));
        }
    }

    pub(super) fn drop_peer(&mut self, host: Host, thread: Thread, peer: PeerId) -> Option<LinkId> {
        let state = &mut self.server(host).threads[thread.number()];
        state.out.reset(peer);
        let link = state.peers.remove(peer.0)?;
        self.let_go(link, self.way_to(link, host, thread, peer));
        Some(link)
    }

    pub(super) fn post(&mut self, host: Host, mail: Mail) {
        let thread = match mail {
            Mail::Control(_) => Route::Control,
            Mail::Shard(shard, _)
            | Mail::Connection(shard, ..)
            | Mail::Uplink(shard, ..)
            | Mail::Save(shard) => Route::Shard(shard),
        };
        let due = self.now + self.delay(self.setup.lag);
        let queue = &mut self.server(host).threads[thread.number()].mail;
        let due = queue.back().map_or(due, |&(earlier, _)| earlier.max(due));
        queue.push_back((due, mail));
        self.wake_thread(host, thread, due);
    }

    pub(super) fn wake_thread(&mut self, host: Host, thread: Thread, time: Time) {
        let now = self.now;
        if let Some(time) = self.server(host).threads[thread.number()].schedule.wake(time, now) {
            self.schedule(time, Step::Thread(host, thread));
        }
    }
}

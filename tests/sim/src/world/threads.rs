//! One turn of one of a server's threads.

use heirlock::internals::model::{Epoch, Time};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::transport::PeerId;
use heirlock::internals::wire::{Message, Route, ShardReply, split_frame};

use super::net::{LinkId, Segment, Way};
use super::server::{Host, Mail, Thread};
use super::{Step, World};

impl<Alarm> World<Alarm> {
    pub(super) fn accept(&mut self, link: LinkId) {
        match &mut self.servers[self.links[link].host] {
            Some(server) => {
                let peer = server.adopt(Route::Control, Some(link), self.now);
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
        self.read_connections(host, thread);
        self.read_mail(host, thread);
        let next_turn = match thread {
            Route::Control => self.finish_control_turn(host),
            Route::Shard(shard) => self.finish_shard_turn(host, shard),
        };
        self.write_connections(host, thread);
        let mail = self.server(host).threads[thread.number()].mail.front().map(|&(due, _)| due);
        self.wake_thread(host, thread, next_turn.min(mail.unwrap_or(Time::NEVER)));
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
        if !fails || self.may_write(epoch) && self.setup.erratic && self.random.u8(..4) == 0 {
            self.trace.add_record(self.now, &record);
            self.disk.record = record;
        }
        let outcome = if fails { Err("the write has failed".into()) } else { Ok(()) };
        self.post(host, Route::Control, Mail::Written(epoch, outcome));
    }

    fn read_connections(&mut self, host: Host, thread: Thread) {
        for key in 0..self.server(host).threads[thread.number()].peers.capacity() {
            let peer = PeerId(key);
            while let state = &self.server(host).threads[thread.number()]
                && let Some(&Some(link)) =
                    state.peers.get(key).filter(|_| !state.out.is_closing(peer))
                && let Some(segment) = self.receive(link, Way::Up)
            {
                let (endpoint, state) = self.server(host).parts(thread);
                match segment {
                    Segment::Bytes(bytes) => endpoint.handle_bytes(peer, &bytes, &mut state.out),
                    Segment::End => {
                        endpoint.handle_closed(peer);
                        self.drop_peer(host, thread, peer);
                        self.shut(link, Way::Down);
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
                    self.wake_thread(host, thread, now);
                }
                (Mail::Term(config, opening), _) => {
                    state.out.abort_all();
                    server.shards[config.index] =
                        Shard::new(config, opening, server.clock.read(now));
                }
                (mail, _) => match (mail, &mut server.porter.roster) {
                    (Mail::Report(epoch, shard, report), Some(roster)) if epoch == server.epoch => {
                        roster.handle_mail(shard, report, &mut state.out);
                    }
                    (Mail::Written(epoch, outcome), Some(roster)) if epoch == server.epoch => {
                        roster.handle_written(outcome)
                    }
                    // From a term that is over.
                    _ => {}
                },
            }
        }
    }

    fn finish_control_turn(&mut self, host: Host) -> Time {
        let now = self.now;
        let server = self.server(host);
        server.porter.handle_time(server.clock.read(now), &mut server.threads[0].out);
        if let Some(roster) = &mut server.porter.roster {
            let (write, news) =
                (roster.poll_write(), Vec::from_iter(std::iter::from_fn(|| roster.poll_mail())));
            let (epoch, shards) = (server.epoch, server.shards.len());
            if write.is_some() {
                server.writing = write;
                let end = now + self.delay(self.setup.write_time);
                self.schedule(end, Step::Written(host, epoch));
            }
            for news in news {
                (0..shards)
                    .for_each(|it| self.post(host, Route::Shard(it), Mail::News(news.clone())));
            }
        } else if server.epoch != 0 {
            self.note(format_args!("server {host} steps down"));
            self.start_term(host, Vec::new(), |config| ShardConfig { epoch: 0, ..config });
        }
        while let Some((peer, shard, opening)) = self.server(host).porter.poll_handover() {
            let link = self
                .drop_peer(host, Route::Control, peer)
                .expect("an operator goes straight there");
            self.post(host, Route::Shard(shard), Mail::Connection(link, opening));
        }
        let server = self.server(host);
        server.clock.when(server.porter.deadline())
    }

    fn finish_shard_turn(&mut self, host: Host, index: usize) -> Time {
        // Putting the sweep off stands in for a table too large to sweep at once.
        let is_put_off = self.setup.erratic && self.random.u8(..4) == 0;
        let server = self.server(host);
        let has_work = is_put_off || server.shards[index].work(&mut server.threads[index + 1].out);
        while let Some(report) = self.server(host).shards[index].poll_mail() {
            let epoch = self.server(host).shards[index].config().epoch;
            self.post(host, Route::Control, Mail::Report(epoch, index, report));
        }
        if has_work { self.now + self.delay(self.setup.lag) } else { Time::NEVER }
    }

    fn write_connections(&mut self, host: Host, thread: Thread) {
        while let state = &mut self.server(host).threads[thread.number()]
            && let Some(peer) = state.out.next_touched()
        {
            let Some(&Some(link)) = state.peers.get(peer.0) else { continue };
            let (bytes, is_closing) =
                (std::mem::take(state.out.unsent(peer)), state.out.is_closing(peer));
            let mut unread = &bytes[..];
            while let Some((frame, body)) = split_frame(&mut unread) {
                // What a deposed server grants is judged by what its clients come to believe.
                if let Ok(ShardReply::Granted(grant)) = ShardReply::decode(frame, body)
                    && let Route::Shard(shard) = thread
                    && self.server(host).shards[shard].config().epoch == self.disk.record.epoch
                {
                    self.grants_sent
                        .push((self.links[link].session.expect("it has joined"), grant));
                }
            }
            if !bytes.is_empty() {
                self.send(link, Way::Down, bytes);
            }
            if is_closing {
                self.drop_peer(host, thread, peer);
                self.shut(link, Way::Down);
            }
        }
    }

    pub(super) fn drop_peer(&mut self, host: Host, thread: Thread, peer: PeerId) -> Option<LinkId> {
        let state = &mut self.server(host).threads[thread.number()];
        state.out.reset(peer);
        let link = state.peers.remove(peer.0)?;
        self.links[link].owner = None;
        Some(link)
    }

    pub(super) fn post(&mut self, host: Host, thread: Thread, mail: Mail) {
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

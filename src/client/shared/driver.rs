//! The thread that renews the lease, runs the timers, and moves whatever bytes the callers leave.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::session::Session;
use super::shards::Visit;
use crate::client::Error;
use crate::client::core::{Common, Line, Part, Phase};
use crate::client::net::Network;
use crate::model::Time;
use crate::wire::Route;

pub fn run(session: &Session, network: Network) {
    let mut driver = Driver { session, network, woken: Vec::new() };
    // A waker is the application's code and may panic. Nobody must wait for a dead driver.
    let outcome = catch_unwind(AssertUnwindSafe(|| driver.drive()));
    if !matches!(outcome, Ok(Ok(()))) {
        let error = outcome.ok().and_then(Result::err).map_or(Error::Lost, Error::from);
        session.caches.standing.end(error);
        driver.turn();
        for waker in driver.woken {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
    }
}

struct Driver<'a> {
    session: &'a Session,
    network: Network,
    woken: Vec<Waker>,
}

impl Driver<'_> {
    fn drive(&mut self) -> io::Result<()> {
        loop {
            self.session.alarm.start_turn();
            let deadline = self.turn();
            self.woken.reverse();
            while let Some(waker) = self.woken.pop() {
                waker.wake();
            }
            let Some(deadline) = deadline else { return Ok(()) };
            let timeout = self.session.alarm.fall_asleep(deadline) - Time::now();
            let may_sleep = !timeout.is_zero() && self.network.prepare_to_sleep();
            self.network.wait(if may_sleep { timeout } else { Duration::ZERO })?;
        }
    }

    /// Says when the next is due, unless the session has ended.
    fn turn(&mut self) -> Option<Time> {
        let (shards, common) = (&self.session.shards, &mut *self.session.lock_common());
        self.read(common);
        // An end that another thread declares during the turn is left to the next.
        let has_ended = common.session.standing().is(Phase::Ended);
        common.turn(Time::now(), &mut Visit { shards, woken: &mut self.woken });
        self.network.run_errands(&mut common.session);
        let new_count = common.wants_resharding(shards.count());
        if let Some(count) = new_count {
            let keep_alive = || self.network.keep_alive(&mut common.session);
            shards.reshard(count, keep_alive, &mut self.woken);
            self.network.truncate(Line::from(Route::Shard(count)).number());
        }
        let deadline = self.write(common);
        self.woken.append(common.woken());
        let is_ending = common.session.standing().is(Phase::Ended);
        (!has_ended).then_some(if new_count.is_some() || is_ending { Time(0) } else { deadline })
    }

    fn read(&mut self, common: &mut Common) {
        common.session.links().into_iter().for_each(|(line, link)| self.network.read(line, link));
        for index in 0..self.session.shards.count() {
            let shard = &mut *self.session.shards.lock(index);
            let (is_led, (link, socket)) = (shard.lead.is_taken, shard.link());
            // The leader may have been stopped, and the session must not go deaf with it.
            socket.filter(|_| is_led && link.wants_input()).map(|socket| socket.receive(link));
            self.network.read(Route::Shard(index).into(), link);
        }
    }

    fn write(&mut self, common: &mut Common) -> Time {
        let mut deadline = Time::NEVER;
        for (line, link) in common.session.links() {
            self.network.write(line, link);
        }
        for index in 0..self.session.shards.count() {
            let (line, shard) = (Route::Shard(index).into(), &mut *self.session.shards.lock(index));
            let link = shard.link().0;
            self.network.write(line, link);
            let has_unread = self.network.has_input(line) && link.wants_input();
            let socket = self.network.socket(line);
            if socket.map(Arc::as_ptr) != shard.socket.as_ref().map(Arc::as_ptr) {
                shard.replace_socket(socket.cloned(), &mut self.woken);
            }
            shard.take_woken(&mut self.woken);
            deadline = deadline.min(if has_unread { Time(0) } else { shard.cache.deadline() });
        }
        let has_unread =
            common.session.links().iter().any(|&(line, _)| self.network.has_input(line));
        if has_unread { Time(0) } else { deadline.min(common.deadline()) }
    }
}

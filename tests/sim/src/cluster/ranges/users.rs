//! A node whose users take guards on ranges and whose hooks flush them, as with `Client`.

use heirlock::internals::client::core::{Chore, LocalRequest};
use heirlock::internals::model::Time;
use heirlock::{ByteRange, Mode, Notice};

use super::places;
use crate::checks::{Checked, Invariant};
use crate::cluster::stripe::{lock_id, number};
use crate::cluster::{Cluster, Message, NodeIndex};
use crate::scenario::{BYTES, PLACES_MAX};
use crate::tally::Path;
use crate::world::{Asking, Guard, Shared, Wait};

#[derive(Default)]
struct User {
    guard: Option<Guard>,
    /// Beside a guard, it is an upgrade.
    asking: Option<Asking>,
}

pub struct Users {
    all: Vec<User>,
    /// Hooks that have been called and have not finished.
    chores: Vec<Chore>,
    /// Releases and downgrades that are to be confirmed.
    errands: Vec<Wait>,
    /// By place: a guard may have cached what it read.
    read: [bool; PLACES_MAX],
}

impl Users {
    pub fn new(count: usize) -> Self {
        let all = (0..count).map(|_| User::default()).collect();
        Self { all, chores: Vec::new(), errands: Vec::new(), read: Default::default() }
    }

    pub fn are_busy(&self) -> bool {
        self.all.iter().any(|user| user.asking.is_some()) || !self.errands.is_empty()
    }

    fn guards(&self) -> impl Iterator<Item = &Guard> {
        self.all.iter().filter_map(|user| user.guard.as_ref())
    }
}

impl Cluster {
    pub(super) fn cache_of(&mut self, index: NodeIndex) -> &mut Shared {
        let client = self.life(index).client;
        self.world.shared(client)
    }

    pub(super) fn take_notices(&mut self, index: NodeIndex) {
        loop {
            match self.cache_of(index).common.take_notice() {
                Ok(Ok(Notice::NodeFailed { session, .. })) => self.note_failure(index, session),
                Ok(Ok(_)) => {}
                Ok(Err(_)) => return,
                Err(ticket) => return ticket.discard(),
            }
        }
    }

    pub(super) fn act_as_range_user(&mut self, index: NodeIndex, is_busy: bool) -> Checked {
        let count = self.writer(index).users.all.len();
        let (number, choice) = (self.world.random.usize(..count), self.world.random.u8(..12));
        let mut user = std::mem::take(&mut self.writer(index).users.all[number]);
        match (user.guard.take(), user.asking.take()) {
            (guard, Some(asking)) if is_busy && choice == 0 => {
                self.cache_of(index).withdraw(asking);
                user.guard = guard;
            }
            (guard, Some(asking)) => user = User { guard, asking: Some(asking) },
            (Some(guard), None) if is_busy => user = self.change_guard(index, guard, choice)?,
            (Some(guard), None) => self.cache_of(index).drop_guard(guard),
            (None, None) if is_busy && choice == 0 => {
                let lock = self.draw_range(index).0;
                let errand = self.cache_of(index).clean(lock);
                self.writer(index).users.errands.push(errand);
            }
            (None, None) if is_busy => {
                let ((lock, range), mode) = (self.draw_range(index), self.draw_mode());
                let request =
                    LocalRequest { range, is_exact: choice < 6, ..LocalRequest::new(lock, mode) };
                user.asking = Some(self.ask_for_guard(index, request, choice == 1));
            }
            (None, None) => {
                let audit = self.writer(index).audits.first().copied();
                let request =
                    audit.map(|lock| LocalRequest::new(lock_id(lock), Mode::ProtectedRead));
                user.asking = request.map(|request| self.cache_of(index).ask(request));
            }
        }
        self.writer(index).users.all[number] = user;
        Ok(())
    }

    fn ask_for_guard(&mut self, index: NodeIndex, request: LocalRequest, is_timed: bool) -> Asking {
        let (client, timeout) = (self.life(index).client, self.world.delay(self.scenario.lease));
        let deadline = if is_timed { self.world.time_at(client) + timeout } else { Time::NEVER };
        let request = LocalRequest { nowait: self.world.random.u8(..8) == 0, deadline, ..request };
        self.say(index, format_args!("asks: {request:?}"));
        self.cache_of(index).ask(request)
    }

    fn change_guard(
        &mut self,
        index: NodeIndex,
        mut guard: Guard,
        choice: u8,
    ) -> Result<User, crate::Violation> {
        let (mode, mut asking, range) = (self.draw_mode(), None, guard.range);
        self.say(index, format_args!("does {choice} with {mode} to {guard:?}"));
        let (is_weaker, is_stronger) = (guard.mode.covers(mode), mode.covers(guard.mode));
        let may_split = range.len() > 1 && self.writer(index).knows_ranges;
        let shared = self.cache_of(index);
        let mut errand = None;
        match choice {
            0 if is_weaker => shared.downgrade(&mut guard, mode),
            1 if is_weaker => errand = Some(shared.downgrade_confirmed(&mut guard, mode)),
            // It waits while it holds, so it may be part of a cycle, and must give up in the end.
            0..3 if is_stronger && !is_weaker => {
                let request = LocalRequest {
                    range,
                    held: Some(guard.mode),
                    ..LocalRequest::new(guard.lock, mode)
                };
                asking = Some(self.ask_for_guard(index, request, true));
            }
            3 if may_split => {
                let rest =
                    shared.split_off(&mut guard, range.start() + range.len().min(BYTES as u64) / 2);
                errand = Some(shared.release(rest));
            }
            4 => self.repair(index, &guard)?,
            5 => {
                let errand = shared.release(guard);
                self.writer(index).users.errands.push(errand);
                return Ok(User::default());
            }
            _ => {
                shared.drop_guard(guard);
                return Ok(User::default());
            }
        }
        self.writer(index).users.errands.extend(errand);
        Ok(User { guard: Some(guard), asking })
    }

    /// Writes every byte anew, and has that stored before it says so.
    fn repair(&mut self, index: NodeIndex, guard: &Guard) -> Checked {
        let client = self.life(index).client;
        if guard.mode.is_dirty() && self.world.is_valid(client) {
            places(guard.lock, guard.range)
                .try_for_each(|it| self.write_byte(index, it, guard.token))?;
            self.flush_bytes(index, guard.lock, guard.range, guard.token)?;
            let _ =
                self.cache_of(index).with_cache(guard.lock, |cache| cache.settle(guard.share()));
        }
        Ok(())
    }

    pub(super) fn poll_users(&mut self, index: NodeIndex) -> Checked {
        self.collect_claimed_ranges(index);
        self.writer(index).users.errands.retain_mut(|errand| errand.poll().is_none());
        for number in 0..self.writer(index).users.all.len() {
            let mut user = std::mem::take(&mut self.writer(index).users.all[number]);
            if let Some(answer) = user.asking.as_mut().and_then(|it| self.cache_of(index).poll(it))
            {
                user.asking = None;
                match (answer, &mut user.guard) {
                    (Ok(upgraded), Some(guard)) => {
                        self.cache_of(index).finish_upgrade(guard, upgraded)
                    }
                    (Ok(guard), none) => self.use_range_guard(index, none.insert(guard))?,
                    (Err(_), _) => {}
                }
            }
            self.writer(index).users.all[number] = user;
        }
        Ok(())
    }

    fn use_range_guard(
        &mut self,
        index: NodeIndex,
        guard @ &Guard { lock, range, mode, token, .. }: &Guard,
    ) -> Checked {
        self.say(index, format_args!("has {guard:?}"));
        let client = self.life(index).client;
        if !mode.covers(Mode::ProtectedRead) || !self.world.is_valid(client) {
            return Ok(());
        }
        let flags = |cache: &mut heirlock::internals::client::core::Cache| {
            (cache.unrecovered(guard.share()), cache.is_suspect(guard.share()))
        };
        let (unrecovered, is_suspect) = self.cache_of(index).with_cache(lock, flags);
        let (terms, writes) = (self.cache_of(index).caches.terms, self.world.random.u8(..4) > 0);
        let writer = self.writer(index);
        writer.flagged[places(lock, range)].fill(is_suspect);
        unrecovered.iter().for_each(|&marked| writer.flagged[places(lock, marked)].fill(true));
        if !guard.needs_repair && writer.flagged[places(lock, range)].contains(&true) {
            return Invariant::Freshness.broken(format!("{guard:?} is not told of a mark"));
        }
        let is_outdated = |place: usize| writer.dirty[place].is_some_and(|it| it.1 != token);
        if places(lock, range).any(is_outdated) {
            return Invariant::Hooks
                .broken(format!("{guard:?} meets writes of another token (G6)"));
        }
        writer.users.read[places(lock, range)].fill(terms.has_invalidate_hook);
        if range.is_whole() {
            writer.audits.remove(&number(lock));
        }
        for place in places(lock, range) {
            self.read_byte(index, place, token)?;
            if writes && mode.is_dirty() {
                self.write_byte(index, place, token)?;
            }
        }
        Ok(())
    }

    pub(super) fn start_hooks(&mut self, index: NodeIndex) -> Checked {
        while let Some(chore) = self.cache_of(index).next_chore() {
            self.say(index, format_args!("starts {chore:?}"));
            let (range, undoes): (ByteRange, fn(Mode) -> bool) = match chore {
                Chore::Flush(flush) => (flush.range, Mode::is_dirty),
                Chore::Invalidate(it) => (it.range, |mode| mode.covers(Mode::ProtectedRead)),
            };
            let users = &mut self.writer(index).users;
            let on_lock = || users.guards().filter(|guard| guard.lock == chore.lock());
            if on_lock().any(|guard| guard.range.overlaps(range) && undoes(guard.mode)) {
                return Invariant::Hooks.broken(format!("{chore:?} runs beside a guard"));
            }
            let is_partial = on_lock().any(|guard| !guard.range.overlaps(range));
            users.chores.push(chore);
            if is_partial {
                self.tally.reach(Path::PartFlushed);
            }
            let delay = self.io_delay();
            self.remind(index, delay, Message::Wake);
        }
        Ok(())
    }

    pub(super) fn finish_hook(&mut self, index: NodeIndex) -> Checked {
        let chore = self.writer(index).users.chores.remove(0);
        let has_succeeded = match chore {
            _ if self.is_wild() && self.world.random.u8(..16) == 0 => false,
            Chore::Flush(it) => self.flush_bytes(index, it.lock, it.range, it.token)?,
            Chore::Invalidate(it) => {
                self.writer(index).users.read[places(it.lock, it.range)].fill(false);
                true
            }
        };
        self.cache_of(index).finish_chore(chore, has_succeeded.then_some(()).ok_or("it failed"));
        Ok(())
    }

    /// Guards fit each other and stand on holds, and so does whatever has been cached.
    pub(super) fn check_users(
        &mut self,
        index: NodeIndex,
        held: &[Option<Mode>; PLACES_MAX],
    ) -> Checked {
        let users = &self.writer(index).users;
        let covers = |place: usize, mode| held[place].is_some_and(|it| it.covers(mode));
        for (position, guard) in users.guards().enumerate() {
            let clashes = |it: &Guard| {
                it.lock == guard.lock && it.range.overlaps(guard.range) && !it.mode.fits(guard.mode)
            };
            if users.guards().take(position).any(clashes)
                || !places(guard.lock, guard.range).all(|it| covers(it, guard.mode))
            {
                return Invariant::Exclusion.broken(format!("{guard:?} has no right to its bytes"));
            }
        }
        match (0..PLACES_MAX)
            .find(|&place| users.read[place] && !covers(place, Mode::ProtectedRead))
        {
            Some(place) => {
                Invariant::Hooks.broken(format!("byte {place} has gone and is still cached"))
            }
            None => Ok(()),
        }
    }
}

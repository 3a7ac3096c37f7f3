//! Checks what a node's users and hooks see. That the holds exclude other sessions' is checked for
//! every kind of node alike, so here it is enough that they cover what is done under them.

use heirlock::internals::client::core::{Chore, InheritedHold, Part};
use heirlock::{Error, Grant, Mode, SessionId};

use super::super::stripe::lock_id;
use super::super::{Cluster, NodeIndex};
use super::number;
use crate::checks::{Checked, Invariant};
use crate::tally::Path;
use crate::world::Guard;

/// How things stood when a lock's local queue formed, since its users may share one grant.
#[derive(Clone, Copy, Default)]
pub struct Outset {
    /// How many of the grants that the session has been sent are too old to serve them.
    stale_grants: usize,
    value_floor: u64,
}

impl Cluster {
    pub(super) fn observe_request(&mut self, index: NodeIndex, lock: usize) {
        let (id, value_floor) = (lock_id(lock), self.values.floor(lock));
        let (host, shared) = self.host_and_shared(index);
        if host.users.iter().flat_map(|it| &it.asking).all(|it| it.request.lock != id) {
            let hold = shared.lane(id).entry(id, None).hold;
            let may_be_stale = hold.is_none_or(|hold| hold.mode.fits(Mode::ProtectedWrite));
            let stale_grants = if may_be_stale { shared.grants.len() } else { 0 };
            host.outsets[lock] = Outset { stale_grants, value_floor };
        }
    }

    /// For a new guard, or one that has been upgraded from `held`.
    pub(super) fn observe_guard(
        &mut self,
        index: NodeIndex,
        user: usize,
        held: Option<Mode>,
    ) -> Checked {
        let Guard { lock: id, mode, token, needs_repair, seat, .. } = *self.guard(index, user);
        let (lock, flag) = (number(id), if needs_repair { ", flagged" } else { "" });
        self.tell(
            index,
            format_args!("user {user} has lock {lock} in {mode}, token {token}{flag}"),
        );
        if seat.is_some() {
            self.tally.reach(Path::Cell);
        }
        // A writer that has kept its guard knows that nobody came between the two tokens.
        let stripe = &mut self.life(index).stripes[lock];
        if held.is_some_and(Mode::is_dirty) {
            stripe.written_under = Some(token);
        }
        let rereads = mode.covers(Mode::ProtectedRead) && stripe.written_under != Some(token);
        if rereads && stripe.dirty.is_some() {
            return Invariant::Data.broken(format!("a new token drops the writes on lock {lock}"));
        }

        let is_gentle = self.scenario.gentle;
        let (host, shared) = self.host_and_shared(index);
        let Outset { stale_grants, value_floor } = host.outsets[lock];
        let agrees = |grant: &Grant| {
            let flags_agree = needs_repair == (grant.unrecovered || grant.suspect)
                || !needs_repair && host.has_settled[lock];
            (grant.lock, grant.inherited_from) == (id, None) && flags_agree
        };
        if !shared.grants[stale_grants..].iter().rev().any(agrees) {
            return Invariant::Freshness.broken(format!("no fresh grant says so of lock {lock}"));
        }
        if is_gentle && needs_repair && !mode.fits(Mode::ProtectedWrite) {
            return Invariant::Data
                .broken(format!("lock {lock} is flagged though nothing is lost"));
        }
        if !self.is_valid(index) {
            return Ok(());
        }
        let value = self.shared(index).with_cache(id, |cache| cache.value(id));
        let holder = (self.session(index), token, mode);
        self.values.check(lock, holder, value, value_floor)?;
        if self.values.floor(lock) > 0 {
            self.tally.reach(Path::ValuePassed);
        }
        self.tokens.check_guard(lock, holder)
    }

    pub(super) fn observe_heir(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        lock: usize,
        InheritedHold { mode, token, unverified }: InheritedHold,
    ) -> Checked {
        let holder @ (session, ..) = (self.session(index), token, mode);
        self.observe_inheritance(session, from, lock, unverified);
        if self.is_valid(index) { self.tokens.check_guard(lock, holder) } else { Ok(()) }
    }

    pub(super) fn observe_chore(&mut self, index: NodeIndex, chore: Chore) -> Checked {
        let (lock, is_valid) = (number(chore.lock()), self.is_valid(index));
        let is_clean = self.life(index).stripes[lock].is_clean();
        let host = self.host(index);
        let is_first = host.hooks.running[lock].is_none();
        let has_guard =
            host.users.iter().flat_map(|it| &it.guard).any(|it| it.lock == chore.lock());
        let is_in_order = match chore {
            Chore::Flush(flush) => {
                if flush.keep == Some(flush.mode) {
                    self.tally.reach(Path::OutdatedWrites);
                } else if has_guard {
                    self.tally.reach(Path::PartialGiveWay);
                }
                flush.mode.is_dirty()
            }
            Chore::Invalidate(_) => is_clean,
        };
        if is_valid && is_first && is_in_order {
            return Ok(());
        }
        Invariant::Hooks.broken(format!("{chore:?} is out of turn"))
    }

    /// After each of a node's turns.
    pub(super) fn observe_host(&mut self, index: NodeIndex) -> Checked {
        let (host, shared) = self.host_and_shared(index);
        if shared.standing().has_halted() {
            return Ok(());
        }
        let shards = shared.caches().len();
        if std::mem::replace(&mut host.shards, shards) != shards
            && host.users.iter().any(|user| user.guard.is_some())
        {
            self.tally.reach(Path::Resharded);
        }
        (0..self.scenario.locks).try_for_each(|lock| self.check_lock(index, lock))?;
        self.check_sleepers(index)
    }

    fn check_lock(&mut self, index: NodeIndex, lock: usize) -> Checked {
        let life = self.nodes[index].life.as_ref().expect("it has just had a turn");
        let (host, stripe) = (life.host.as_ref().expect("it has a cache"), &life.stripes[lock]);
        let (client, id) = (life.client, lock_id(lock));
        let hold = self.world.held(client, id, None);
        let covers = |mode| hold.is_some_and(|hold| hold.covers(mode));
        let guards = host.users.iter().flat_map(|it| &it.guard).filter(|it| it.lock == id);
        for (position, &Guard { mode, .. }) in guards.clone().enumerate() {
            if !covers(mode) || guards.clone().take(position).any(|it| !it.mode.fits(mode)) {
                let guards = Vec::from_iter(guards.map(|it| it.mode));
                return Invariant::Exclusion
                    .broken(format!("on lock {lock}, {client} has {guards:?} under {hold:?}"));
            }
            let barred = host.hooks.running[lock].map(|(chore, _)| match chore {
                Chore::Flush(_) => Mode::ProtectedWrite,
                Chore::Invalidate(_) => Mode::ProtectedRead,
            });
            if barred.is_some_and(|barred| mode.covers(barred)) {
                return Invariant::Hooks
                    .broken(format!("on lock {lock}, a hook of {client} runs beside {mode}"));
            }
        }
        if (stripe.dirty.is_some() || stripe.mirrored) && !covers(Mode::ProtectedWrite) {
            return Invariant::Hooks.broken(format!("{client} has let lock {lock} go unflushed"));
        }
        let has_page = stripe.page.is_some() && host.spec.terms.has_invalidate_hook;
        if has_page && !covers(Mode::ProtectedRead) {
            return Invariant::Hooks.broken(format!("{client} has let lock {lock} go with a page"));
        }
        Ok(())
    }

    /// Once the driver sleeps, no future may that has its answer.
    fn check_sleepers(&mut self, index: NodeIndex) -> Checked {
        let client = self.life(index).client;
        let now = self.world.time_at(client);
        let (host, shared) = self.host_and_shared(index);
        for (number, user) in host.users.iter().enumerate().filter(|_| !shared.is_due()) {
            let sleeper = user.asking.as_ref().filter(|it| !it.wait.is_woken());
            let is_overdue = sleeper.map(|it| it.request).is_some_and(|it| {
                let is_asking_server = shared.lane(it.lock).entry(it.lock, None).pending.is_some();
                it.deadline <= now || it.nowait && !is_asking_server
            });
            let watched = user.watch.as_ref().filter(|it| !it.is_woken()).and(user.guard.as_ref());
            let is_recalled = watched.is_some_and(|guard: &Guard| {
                shared.caches()[guard.lock.shard(host.shards)].is_recalled(guard.share())
            });
            if is_overdue || is_recalled {
                return Invariant::Liveness.broken(format!("user {number} of {client} sleeps on"));
            }
        }
        Ok(())
    }

    pub(super) fn observe_end(&mut self, index: NodeIndex, end: &Error) -> Checked {
        self.tell(index, format_args!("has ended: {end}"));
        let is_clean = self.life(index).stripes.iter().all(|it| it.dirty.is_none());
        let (host, shared) = self.host_and_shared(index);
        if !host.futures().all(|is_woken| is_woken) {
            return Invariant::Liveness.broken("a future sleeps on after its session".into());
        }
        let is_empty = host.users.iter().all(|user| user.guard.is_none())
            && shared.caches().iter().all(Part::is_drained);
        if matches!(end, Error::Closed) && !(is_clean && is_empty) {
            return Invariant::Liveness.broken("a clean close has left something".into());
        }
        Ok(())
    }
}

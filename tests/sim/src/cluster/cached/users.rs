//! Local users. Each has one guard at most, so none waits for itself.

use heirlock::internals::client::core::LocalRequest;
use heirlock::internals::model::Time;
use heirlock::{Error, Mode, Refusal};

use super::super::stripe::lock_id;
use super::super::workload::MODES;
use super::super::{Cluster, NodeIndex, Phase, protocol_error};
use super::errands::Errand;
use super::number;
use crate::checks::{Acknowledged, Checked, Invariant};
use crate::scenario::pick;
use crate::tally::Path;
use crate::world::{Asking, Guard, Wait};

#[derive(Default)]
pub struct User {
    pub guard: Option<Guard>,
    /// For a guard, or with one, for an upgrade.
    pub asking: Option<Asking>,
    /// For its guard's recall.
    pub watch: Option<Wait>,
    /// It has started the stripe's step, and keeps its guard as it is until that is over.
    is_busy: bool,
    /// It is to drop its guard as soon as it can.
    is_finished: bool,
    /// It tends to come back for the same.
    last: Option<(usize, Mode)>,
}

impl Cluster {
    pub(in crate::cluster) fn act_as_users(&mut self, index: NodeIndex) -> Checked {
        let users = self.host(index).users.len();
        if self.phase != Phase::Busy || self.life(index).leaving {
            return (0..users).try_for_each(|user| self.wind_down(index, user));
        }
        self.open_mirror(index);
        for _ in 0..self.world.random.usize(1..=users) {
            let user = self.world.random.usize(..users);
            self.act_as_user(index, user)?;
        }
        Ok(())
    }

    fn act_as_user(&mut self, index: NodeIndex, user: usize) -> Checked {
        let random = &mut self.world.random;
        let (choice, lock) = (random.u8(..100), random.usize(..self.scenario.locks));
        let (mode, is_wild) = (pick(random, &MODES), self.is_wild());
        let &mut User { ref guard, ref asking, is_busy, last, .. } = self.user(index, user);
        let (held, is_asking) = (guard.as_ref().map(|it| it.mode), asking.is_some());
        match (choice, held) {
            (0..3, _) => self.start_errand(index, Errand::Confirm, |it| it.clean(lock_id(lock))),
            (3..5, _) => self.flush_unasked(index, lock),
            (5..8, _) => self.drop_an_errand(index),
            (8, _) if is_wild => self.claim_early(index),
            (9..25, _) if is_asking => self.withdraw(index, user),
            _ if is_asking || is_busy => {}
            (_, None) => {
                let (lock, mode) = last.filter(|_| choice > 50).unwrap_or((lock, mode));
                self.ask_as_user(index, user, lock, mode);
            }
            (..30, Some(_)) => return self.use_guard(index, user),
            (30..60, Some(held)) if mode != held && mode.covers(held) => {
                let lock = number(self.guard(index, user).lock);
                self.ask_as_user(index, user, lock, mode);
            }
            (30..60, Some(held)) => {
                let weaker = self.world.random.choice(Mode::ALL).filter(|&it| held.covers(it));
                self.downgrade(index, user, weaker.unwrap_or(held), choice < 42);
            }
            (60..75, Some(_)) => self.watch(index, user),
            (75..83, Some(_)) => {
                self.tell(index, format_args!("user {user} releases"));
                let guard = self.take_guard(index, user).expect("it has one");
                self.start_errand(index, Errand::Confirm, |shared| shared.release(guard));
            }
            (_, Some(_)) => self.drop_guard(index, user),
        }
        Ok(())
    }

    /// A user that watches keeps its guard until it is recalled, or stands in the way of another
    /// here, of which no recall tells.
    fn wind_down(&mut self, index: NodeIndex, user: usize) -> Checked {
        let life = self.life(index);
        let audit = life.stripes.iter().position(|it| it.audit).filter(|_| !life.leaving);
        let host = self.host(index);
        let has_waiters = host.users.iter().any(|it| it.asking.is_some());
        let User { guard, asking, watch, is_busy, .. } = &host.users[user];
        match (guard.as_ref().map(|it| (number(it.lock), it.mode, it.token)), audit) {
            _ if asking.is_some() || *is_busy => {}
            (Some((lock, Mode::Exclusive, token)), Some(due)) if lock == due => {
                if self.prepare_step(index, user) {
                    self.audit_stripe(index, lock, token)?;
                }
            }
            (Some(_), None) if watch.is_some() && !has_waiters => {}
            (Some(_), _) => self.drop_guard(index, user),
            (None, Some(lock)) if user == 0 => self.ask_as_user(index, 0, lock, Mode::Exclusive),
            (None, _) => {}
        }
        Ok(())
    }

    fn ask_as_user(&mut self, index: NodeIndex, user: usize, lock: usize, mode: Mode) {
        let choice = if self.phase == Phase::Busy { self.world.random.u8(..8) } else { u8::MAX };
        let (client, timeout) = (self.life(index).client, self.world.delay(self.scenario.lease));
        let request = LocalRequest {
            held: self.user(index, user).guard.as_ref().map(|guard| guard.mode),
            nowait: choice == 0,
            deadline: if choice == 1 { self.world.time_at(client) + timeout } else { Time::NEVER },
            ..LocalRequest::new(lock_id(lock), mode)
        };
        let how = ["nowait", "with a timeout"].get(usize::from(choice)).unwrap_or(&"");
        self.tell(index, format_args!("user {user} asks for lock {lock} in {mode} {how}"));
        self.observe_request(index, lock);
        let asking = self.shared(index).ask(request);
        let user = self.user(index, user);
        (user.asking, user.last) = (Some(asking), Some((lock, mode)));
    }

    pub(super) fn poll_user(&mut self, index: NodeIndex, number: usize) -> Checked {
        let (host, shared) = self.host_and_shared(index);
        let user = &mut host.users[number];
        if user.watch.as_mut().and_then(Wait::poll).is_some() {
            (user.watch, user.is_finished) = (None, true);
        }
        let Some(answer) = user.asking.as_mut().and_then(|it| shared.poll(it)) else {
            return Ok(());
        };
        let request = user.asking.take().expect("it was polled").request;
        match (answer, &mut user.guard) {
            (Ok(upgraded), Some(guard)) => shared.finish_upgrade(guard, upgraded),
            (Ok(guard), None) => user.guard = Some(guard),
            (Err(error), _) => return self.handle_refusal(index, number, &request, error),
        }
        self.observe_guard(index, number, request.held)?;
        if self.phase != Phase::Busy || self.life(index).leaving || self.life(index).ended {
            return Ok(());
        }
        match self.world.random.u8(..8) {
            0 => return Ok(()),
            1 => self.watch(index, number),
            2 | 3 => {}
            _ => self.user(index, number).is_finished = true,
        }
        self.use_guard(index, number)
    }

    fn handle_refusal(
        &mut self,
        index: NodeIndex,
        user: usize,
        request: &LocalRequest,
        error: Error,
    ) -> Checked {
        self.tell(index, format_args!("user {user} is refused: {error}"));
        let client = self.life(index).client;
        let has_cause = match error {
            Error::Refused(Refusal::WouldBlock) => request.nowait,
            Error::Refused(Refusal::Timeout) => request.deadline <= self.world.time_at(client),
            Error::Refused(Refusal::Deadlock) => {
                self.tally.reach(Path::Deadlock);
                self.user(index, user).is_finished = true;
                request.held.is_some()
            }
            Error::Refused(_) => false,
            Error::Protocol(_) => return protocol_error(error),
            _ => self.shared(index).standing().check_open().is_err(),
        };
        if has_cause { Ok(()) } else { Invariant::Protocol.broken(format!("{request:?}: {error}")) }
    }

    /// Whether a user may start its stripe's next step. If so, it counts as having done so.
    fn prepare_step(&mut self, index: NodeIndex, user: usize) -> bool {
        let Guard { lock, needs_repair, .. } = *self.guard(index, user);
        if !self.is_valid(index) || self.life(index).stripes[number(lock)].step.is_some() {
            return false;
        }
        let unrecovered =
            self.shared(index).with_cache(lock, |it| !it.unrecovered(whole(lock)).is_empty());
        let stripe = &mut self.life(index).stripes[number(lock)];
        (stripe.unrecovered, stripe.suspect) = (unrecovered, needs_repair);
        self.user(index, user).is_busy = true;
        true
    }

    fn use_guard(&mut self, index: NodeIndex, user: usize) -> Checked {
        let Guard { lock: id, mode, token, needs_repair, .. } = *self.guard(index, user);
        let (lock, choice) = (number(id), self.world.random.u8(..8));
        if !mode.covers(Mode::ProtectedRead) || !self.prepare_step(index, user) {
            return Ok(());
        }
        if mode.is_dirty() && choice % 2 == 0 {
            let session = self.session(index);
            let value = self.values.next(lock, session, token);
            self.tell(index, format_args!("user {user} sets value {}", value[0]));
            let set = self.shared(index).with_cache(id, |cache| cache.set_value(id, value));
            set.or_else(protocol_error)?;
        }
        if mode.is_dirty() && choice < 6 {
            self.write(index, lock, token);
            return Ok(());
        }
        // With the hook a page stays until that drops it, and otherwise while its token does.
        let keeps_pages = self.host(index).spec.terms.has_invalidate_hook;
        let stripe = &self.life(index).stripes[lock];
        match stripe.page.filter(|&(its, _)| (keeps_pages || its == token) && !needs_repair) {
            Some((_, found)) if stripe.dirty.is_none() => {
                Acknowledged::check(lock, found, self.acknowledged.floor(lock))
            }
            _ => self.read(index, lock, token),
        }
    }

    /// The writer that has repaired a stripe still has its guard.
    pub(in crate::cluster) fn settle(&mut self, index: NodeIndex, lock: usize) {
        let (host, shared) = self.host_and_shared(index);
        let id = lock_id(lock);
        host.has_settled[lock] |= shared.with_cache(id, |cache| cache.settle(whole(id))).is_ok();
    }

    fn downgrade(&mut self, index: NodeIndex, user: usize, mode: Mode, is_confirmed: bool) {
        let how = if is_confirmed { ", to be confirmed" } else { "" };
        self.tell(index, format_args!("user {user} downgrades to {mode}{how}"));
        let (host, shared) = self.host_and_shared(index);
        let guard = host.users[user].guard.as_mut().expect("it has one");
        if is_confirmed {
            host.errands.push((Errand::Confirm, shared.downgrade_confirmed(guard, mode)));
        } else {
            shared.downgrade(guard, mode);
        }
    }

    fn watch(&mut self, index: NodeIndex, user: usize) {
        self.tell(index, format_args!("user {user} watches"));
        let (host, shared) = self.host_and_shared(index);
        let User { guard, watch, .. } = &mut host.users[user];
        let older = watch.replace(shared.watch(guard.as_mut().expect("it has one")));
        older.into_iter().for_each(Wait::discard);
    }

    pub(super) fn withdraw(&mut self, index: NodeIndex, user: usize) {
        let Some(asking) = self.user(index, user).asking.take() else { return };
        self.tell(index, format_args!("user {user} drops its future"));
        if asking.wait.is_woken() {
            self.tally.reach(Path::AnswerDropped);
        }
        self.shared(index).withdraw(asking);
    }

    pub(super) fn drop_finished_guards(&mut self, index: NodeIndex) {
        for user in 0..self.host(index).users.len() {
            let Some(lock) = self.user(index, user).guard.as_ref().map(|it| it.lock) else {
                continue;
            };
            let has_step = self.life(index).stripes[number(lock)].step.is_some();
            let it = self.user(index, user);
            it.is_busy &= has_step;
            if it.is_finished && !it.is_busy && it.asking.is_none() {
                self.drop_guard(index, user);
            }
        }
    }

    pub(super) fn drop_guard(&mut self, index: NodeIndex, user: usize) {
        if let Some(guard) = self.take_guard(index, user) {
            self.tell(index, format_args!("user {user} drops its guard"));
            self.shared(index).drop_guard(guard);
        }
    }

    fn take_guard(&mut self, index: NodeIndex, user: usize) -> Option<Guard> {
        let user = self.user(index, user);
        user.watch.take().into_iter().for_each(Wait::discard);
        user.is_finished = false;
        user.guard.take()
    }

    fn user(&mut self, index: NodeIndex, user: usize) -> &mut User {
        &mut self.host(index).users[user]
    }

    pub(super) fn guard(&mut self, index: NodeIndex, user: usize) -> &Guard {
        self.user(index, user).guard.as_ref().expect("it has one")
    }
}

/// For the questions to which the mode makes no difference.
fn whole(lock: heirlock::LockId) -> heirlock::internals::client::core::Share {
    LocalRequest::new(lock, Mode::Exclusive).share()
}

//! Chooses steps at random, with a bias towards those that lead somewhere.

use fastrand::Rng;
use heirlock::internals::roster::mail::RecoveryState;
use heirlock::internals::wire::{Ask, Lowering, ShardRequest};
use heirlock::{Backup, LockId, Mode, NodeId, SessionId, Token};

use crate::driver::Driver;
use crate::model::Life;

/// When the shard gets to sweep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// After every step.
    Eager,
    /// Now and then, so that news piles up and requests meet locks that have not heard it.
    Withheld,
    /// Likewise, and in a table so large that news arrives in the middle of a pass.
    Padded,
    /// Now and then, among so many nodes and locks that lists grow, shrink and move.
    Crowded,
}

pub struct Player<'a> {
    driver: &'a mut Driver,
    random: Rng,
    nodes: NodeId,
    locks: u64,
    /// The mode of most requests, if there is one.
    favourite: Option<Mode>,
}

impl<'a> Player<'a> {
    pub fn new(driver: &'a mut Driver, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self { driver, nodes: random.u32(2..=5), locks: random.u64(1..=4), favourite: None, random }
    }

    pub fn play(&mut self, pace: Pace, steps: usize) {
        if pace == Pace::Padded {
            self.driver.pad();
        }
        if pace == Pace::Crowded {
            (self.nodes, self.locks) = (40, self.random.u64(1..=12));
            (0..100).for_each(|_| _ = self.join());
            self.favourite = Some(self.mode());
        }
        let standby_step = self.random.usize(..4 * steps);
        for step in 0..steps {
            self.step();
            if step == standby_step {
                self.driver.work(true);
                self.driver.link_standby();
            }
            if self.one_in(200) {
                self.driver.check_succession(self.random.usize(1..=3));
            }
            if pace == Pace::Eager || self.one_in(8) {
                self.driver.work(pace != Pace::Padded);
            }
        }
        self.wind_up();
    }

    fn step(&mut self) -> Option<()> {
        match self.random.u8(..100) {
            0..30 => self.acquire()?,
            30..50 => self.lower()?,
            50..54 => self.cancel()?,
            54..68 => self.claim()?,
            68..78 => self.join()?,
            78..79 => {
                let (session, backup) = (self.live()?, self.backup());
                self.driver.set_backup(session, backup);
            }
            79..83 => {
                let session = self.live()?;
                self.driver.freeze(session);
            }
            83..92 => {
                let session = self.random.choice(self.driver.frozen.keys())?;
                self.driver.end(*session);
            }
            92..99 => self.advance_recovery()?,
            _ => {
                let lock = self.lock();
                self.driver.clear_marks(lock);
            }
        }
        Some(())
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn lock(&mut self) -> LockId {
        self.random.u64(..self.locks).into()
    }

    fn mode(&mut self) -> Mode {
        self.favourite.filter(|_| !self.one_in(6)).unwrap_or(Mode::ALL[self.random.usize(..6)])
    }

    fn backup(&mut self) -> Backup {
        match self.random.u8(..8) {
            0 => Backup::None,
            1 => Backup::WriteThrough,
            _ => Backup::Node(self.random.u32(1..=self.nodes)),
        }
    }

    fn sessions(&self, wanted: impl Fn(Life) -> bool) -> Vec<SessionId> {
        let sessions = self.driver.model.world.sessions.iter();
        let ids = sessions.filter(|(_, session)| wanted(session.life)).map(|(&id, _)| id);
        ids.filter(|&id| Some(id) != self.driver.padder()).collect()
    }

    fn live(&mut self) -> Option<SessionId> {
        self.random.choice(self.sessions(|life| life == Life::Live))
    }

    fn live_session_of(&self, node: NodeId) -> Option<SessionId> {
        let live = self.sessions(|life| life == Life::Live);
        live.into_iter().find(|id| self.driver.model.world.sessions[id].node == node)
    }

    fn recoveries(&self) -> Vec<RecoveryState> {
        let world = &self.driver.model.world;
        world.sessions.keys().filter_map(|&session| world.recovery(session)).collect()
    }

    /// A node may return while its last life is frozen. The roster prevents that, but B3 has a
    /// rule for it.
    fn join(&mut self) -> Option<()> {
        let (node, backup) = (self.random.u32(1..=self.nodes), self.backup());
        self.live_session_of(node).is_none().then(|| _ = self.driver.join(node, backup))
    }

    fn acquire(&mut self) -> Option<()> {
        let (session, lock) = (self.live()?, self.lock());
        let state = self.driver.model.locks.get(&lock);
        let waits = state.is_some_and(|it| it.queue.iter().any(|&(waiter, _)| waiter == session));
        if waits && !self.one_in(50) {
            return None;
        }
        let ask = Ask {
            mode: if self.one_in(4) { Mode::Exclusive } else { self.mode() },
            nowait: self.one_in(6),
            want_value: self.random.bool(),
            tell_queued: self.random.bool(),
        };
        self.driver.request(session, ShardRequest::Acquire(lock, ask));
        Some(())
    }

    fn lower(&mut self) -> Option<()> {
        let lock = self.lock();
        let hold = self.random.choice(&self.driver.model.locks.get(&lock)?.holds)?;
        let (mut session, mut token) = (hold.session, hold.token);
        if self.driver.model.session(session).life != Life::Live || self.one_in(20) {
            session = self.live()?;
        } else if self.one_in(10) {
            token = Token::new(token.get().saturating_sub(self.random.u64(1..4)));
        }
        let value = [self.random.u8(..); 32];
        let lowering = Lowering {
            lock,
            token,
            keep: self.random.bool().then(|| self.mode()),
            settled: self.one_in(3),
            confirm: self.random.bool(),
            value: self.random.bool().then_some(&value),
        };
        self.driver.request(session, ShardRequest::Lower(lowering));
        Some(())
    }

    fn cancel(&mut self) -> Option<()> {
        let lock = self.lock();
        let claim = self.random.choice(&self.driver.model.locks.get(&lock)?.claims).copied();
        let (session, from) = match claim.filter(|_| self.random.bool()) {
            Some((session, from)) => (session, Some(from)),
            None => (self.live()?, None),
        };
        self.driver.request(session, ShardRequest::Cancel(lock, from));
        Some(())
    }

    fn claim(&mut self) -> Option<()> {
        let lock = self.lock();
        let state = self.driver.model.locks.get(&lock)?;
        let from = match self.random.u8(..6) {
            0 => self.random.choice(self.sessions(|_| true))?,
            1 => self.random.choice(&state.holds)?.session,
            _ => *self.random.choice(state.failed_holds.keys())?,
        };
        let backup = self.driver.model.session(from).backup.node().filter(|_| !self.one_in(10));
        let session = backup.and_then(|node| self.live_session_of(node)).or_else(|| self.live())?;
        if self.driver.model.locks[&lock].claims.contains(&(session, from)) && !self.one_in(20) {
            return None;
        }
        let (mode, tell_queued) = (self.mode(), self.random.bool());
        self.driver.request(session, ShardRequest::Claim { lock, from, mode, tell_queued });
        Some(())
    }

    fn advance_recovery(&mut self) -> Option<()> {
        let mut recovery = self.random.choice(self.recoveries())?;
        if self.may_forget(recovery) {
            self.driver.forget(recovery.session);
            return Some(());
        }
        if self.one_in(3) && !self.driver.model.world.lingering.contains(&recovery.session) {
            self.driver.linger(recovery.session);
            return Some(());
        }
        // If one reprieve ends and the next begins before the sweep comes by, a lock may sit out
        // both. That is safe, and is what happens anyway when the two overlap.
        if recovery.reprieve && self.driver.has_frozen_heir(recovery.session) {
            return None;
        }
        match self.random.u8(..6) {
            // With `--full-period`, `done` closes nothing.
            0 => recovery.done = recovery.backup.is_some(),
            1 => recovery.open = false,
            2 => recovery.reprieve = false,
            choice => {
                recovery.done |= choice == 3 && recovery.backup.is_some();
                (recovery.open, recovery.reprieve) = (false, false);
            }
        }
        self.driver.revise(recovery);
        Some(())
    }

    fn may_forget(&self, RecoveryState { session, open, reprieve, .. }: RecoveryState) -> bool {
        let is_finished = self.driver.marks.get(&session).is_some_and(|summary| summary.finished);
        // A claim that waits for an earlier life is looked at again only when that life ends.
        let mut claims = self.driver.model.locks.values().flat_map(|lock| &lock.claims);
        is_finished && !open && !reprieve && claims.all(|&(_, from)| from != session)
    }

    /// Everyone leaves, and the operator clears up.
    fn wind_up(&mut self) {
        for session in self.sessions(|life| life == Life::Live) {
            self.driver.freeze(session);
        }
        self.driver.work(true);
        for session in self.sessions(|life| life == Life::Frozen) {
            self.driver.end(session);
        }
        for recovery in self.recoveries() {
            self.driver.revise(RecoveryState { open: false, reprieve: false, ..recovery });
        }
        (0..self.locks).for_each(|lock| self.driver.clear_marks(lock.into()));
        self.driver.work(true);
        for recovery in self.recoveries() {
            assert!(self.may_forget(recovery), "{recovery:?} never finishes");
            self.driver.forget(recovery.session);
        }
        self.driver.work(true);
        self.driver.assert_nothing_is_left();
    }
}

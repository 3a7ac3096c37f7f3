//! The rules of granting (G1 to G8) and of recovery (B1 to B7), as plainly as they can be put.
//!
//! News changes every lock at once, and every question is answered by a search. The one freedom
//! left to the shard is *when* a lock's queue runs after news, so that is the caller's to say.

use std::collections::{BTreeMap, BTreeSet};

use heirlock::internals::record::{Mark, MarkKind};
use heirlock::internals::roster::mail::{FreezeReport, Load, MarkSummary, RecoveryState};
use heirlock::internals::shard::RecoveryScope;
use heirlock::internals::wire::{Lowering, ShardRequest};
use heirlock::{Backup, LockId, NodeId, SessionId};

use crate::lock::{Lock, Reply, Said};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    Live,
    Frozen,
    Failed(RecoveryState),
    /// It left no orphan, or its recovery is forgotten.
    Gone,
}

#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub node: NodeId,
    pub backup: Backup,
    pub life: Life,
}

/// Everything that is not one lock's own.
#[derive(Default)]
pub struct World {
    pub scope: RecoveryScope,
    pub sessions: BTreeMap<SessionId, Session>,
    /// The failures whose provisional marks are recorded.
    pub lingering: BTreeSet<SessionId>,
    /// The model's tokens only name holds. The driver pairs them with the shard's.
    pub tokens: u64,
    pub said: Vec<Said>,
    /// The rare paths taken.
    pub reached: Vec<&'static str>,
}

impl World {
    pub fn recovery(&self, session: SessionId) -> Option<RecoveryState> {
        match self.sessions[&session].life {
            Life::Failed(recovery) => Some(recovery),
            _ => None,
        }
    }

    pub fn holds_everything_back(&self) -> bool {
        let is_open = |&session| self.recovery(session).is_some_and(|it| it.open);
        self.scope == RecoveryScope::Shard && self.sessions.keys().any(is_open)
    }
}

/// The sender broke the protocol, and loses its connection.
pub struct Breach;

#[derive(Default)]
pub struct Model {
    pub world: World,
    pub locks: BTreeMap<LockId, Lock>,
}

impl Model {
    pub fn request(&mut self, session: SessionId, request: ShardRequest) -> Result<(), Breach> {
        let (ShardRequest::Acquire(id, _)
        | ShardRequest::Lower(Lowering { lock: id, .. })
        | ShardRequest::Cancel(id, _)
        | ShardRequest::Claim { lock: id, .. }) = request
        else {
            unreachable!("reconnecting is not modelled");
        };
        self.on_lock(id, |lock, world| {
            match request {
                ShardRequest::Acquire(_, ask) => lock.acquire(world, session, ask)?,
                ShardRequest::Lower(lowering) => lock.lower(world, session, lowering),
                ShardRequest::Cancel(_, from) => lock.cancel(world, session, from),
                ShardRequest::Claim { from, tell_queued, .. } => {
                    lock.claim(world, session, from, tell_queued)?;
                }
                _ => unreachable!(),
            }
            Ok(())
        })?;
        if let ShardRequest::Lower(Lowering { token, confirm: true, .. }) = request {
            self.world.said.push(((session, id, None), Reply::Confirmed(token)));
        }
        Ok(())
    }

    pub fn clear_marks(&mut self, id: LockId) {
        self.on_lock(id, |lock, world| {
            if lock.is_marked() {
                world.reached.push("operator clears a mark");
            }
            lock.clear_marks();
        });
    }

    fn on_lock<R>(&mut self, id: LockId, act: impl FnOnce(&mut Lock, &mut World) -> R) -> R {
        let lock = self.locks.entry(id).or_insert_with(|| Lock::new(id));
        let said = self.world.said.len();
        lock.serve(&mut self.world);
        if self.world.said.len() > said {
            self.world.reached.push("request meets a lock before the sweep");
        }
        let result = act(lock, &mut self.world);
        lock.serve(&mut self.world);
        result
    }

    pub fn serve_all(&mut self) {
        self.locks.values_mut().for_each(|lock| lock.serve(&mut self.world));
    }

    pub fn session(&mut self, session: SessionId) -> &mut Session {
        self.world.sessions.get_mut(&session).unwrap()
    }

    pub fn freeze(&mut self, session: SessionId) {
        self.session(session).life = Life::Frozen;
        self.locks.values_mut().for_each(|lock| lock.drop_requests(session));
    }

    /// Ends a frozen session, changes a recovery, or forgets one.
    pub fn set_life(&mut self, session: SessionId, life: Life) {
        self.session(session).life = life;
        for lock in self.locks.values_mut() {
            lock.drop_holds(&mut self.world, session);
            if let Life::Failed(recovery) = life {
                lock.follow(&mut self.world, recovery);
            }
        }
    }

    pub fn frozen(&self, session: SessionId) -> FreezeReport {
        let mut frozen = FreezeReport::default();
        for lock in self.locks.values() {
            for hold in lock.holds.iter().filter(|hold| hold.session == session) {
                match hold.from {
                    None => frozen.dirty |= hold.mode.is_dirty(),
                    Some(from) if lock.failed_holds[&from].marked => {
                        frozen.inherited_from.push(from)
                    }
                    Some(_) => {}
                }
            }
        }
        frozen.inherited_from.sort();
        frozen.inherited_from.dedup();
        frozen
    }

    pub fn summary(
        &self,
        RecoveryState { session, open, reprieve, .. }: RecoveryState,
    ) -> MarkSummary {
        let recorded = !open || self.world.lingering.contains(&session);
        let mut summary = MarkSummary {
            unclaimed: false,
            heirless: !open,
            recorded,
            finished: !open && !reprieve,
        };
        for lock in self.locks.values() {
            if let Some(failed) = lock.failed_holds.get(&session).filter(|failed| failed.marked) {
                summary.finished = false;
                summary.heirless &= lock.holds.iter().all(|hold| hold.from != Some(session));
                summary.unclaimed |= open && failed.is_unclaimed();
                summary.recorded &= failed.recorded.is_some();
            }
        }
        summary
    }

    pub fn marks_to_record(&self) -> BTreeMap<Mark, MarkKind> {
        let marks = self.locks.iter().flat_map(|(&lock, state)| {
            let failed_holds = state.failed_holds.iter();
            failed_holds.filter_map(move |(&from, it)| {
                Some((Mark { from, lock, range: heirlock::ByteRange::WHOLE }, it.recorded?))
            })
        });
        marks.collect()
    }

    /// How many of its holds a request waits for (S2).
    pub fn owed_by(&self, session: SessionId) -> u64 {
        let holds = self.locks.values().flat_map(|lock| &lock.holds);
        holds.filter(|hold| hold.session == session && !hold.awaited.is_empty()).count() as u64
    }

    pub fn load(&self) -> Load {
        Load {
            locks: self.locks.values().filter(|lock| lock.exists()).count(),
            waiters: self.locks.values().map(|lock| lock.queue.len() + lock.claims.len()).sum(),
            marks: self.locks.values().filter(|lock| lock.is_marked()).count(),
        }
    }
}

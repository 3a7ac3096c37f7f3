//! A model node as a backup: it seals, claims, gives its verdict, flushes and settles.

use heirlock::internals::model::Time;
use heirlock::internals::wire::Verdict;
use heirlock::{Mode, Refusal, Release, SessionId, Token};

use super::stripe::lock_id;
use super::{Cluster, Fenced, Life, Message, NodeIndex, StoreRequest};
use crate::checks::Version;
use crate::scenario::LOCKS_MAX;
use crate::tally::Path;

/// What one life of a backup is doing about one session.
#[derive(Default)]
pub struct Duty {
    /// By lock: the copy that it has claimed for, and has not finished with.
    pub claimed: [Option<Version>; LOCKS_MAX],
    /// It has been told of the failure.
    told: bool,
}

impl Duty {
    pub fn is_active(&self) -> bool {
        self.told || self.claimed.iter().any(Option::is_some)
    }
}

impl Life {
    /// An early claim does not count: its session may never fail.
    pub fn has_claims(&self) -> bool {
        self.duties.values().any(|it| it.told && it.claimed.iter().any(Option::is_some))
    }
}

impl Cluster {
    pub(super) fn schedule_recovery(&mut self, index: NodeIndex, failed: SessionId) {
        let dawdles = self.is_wild() && self.world.random.u8(..3) == 0;
        let delay =
            self.world.delay(if dawdles { 4 * self.scenario.lease } else { self.scenario.io_time });
        self.remind(index, delay, Message::Recover(failed));
    }

    /// Claims on a hunch that one of the sessions that it backs has died.
    pub(super) fn claim_early(&mut self, index: NodeIndex) {
        let unsealed = self.nodes[index].copies.iter().rfind(|(_, copies)| !copies.sealed);
        if let Some((&session, copies)) = unsealed
            && copies.versions.iter().any(Option::is_some)
        {
            self.tally.reach(Path::EarlyClaim);
            self.claim_copies(index, session, false);
        }
    }

    pub(super) fn claim_copies(&mut self, index: NodeIndex, failed: SessionId, told: bool) {
        let copies = self.nodes[index].copies.get_mut(&failed).map(|copies| {
            copies.sealed = true;
            copies.versions
        });
        self.life(index).duties.entry(failed).or_default().told |= told;
        let mut locks = Vec::new();
        for (lock, copy) in copies.into_iter().flatten().enumerate().filter(|(_, it)| it.is_some())
        {
            let claimed = &mut self.duty(index, failed).claimed[lock];
            if claimed.is_none() {
                *claimed = copy;
                locks.push(lock_id(lock));
            }
        }
        let verdict =
            told.then_some(if copies.is_some() { Verdict::Done } else { Verdict::GiveUp });
        if told {
            self.observe_verdict(failed);
        }
        if self.has_cache(index) {
            return self.start_claims(index, failed, locks, verdict);
        }
        let machine = self.machine(index);
        for lock in locks {
            // PW, since it cannot know whether there were CR readers beside the writer.
            let request = Mode::ProtectedWrite.into();
            machine.request(lock, Some(failed), request, || Time::NEVER).expect("open");
        }
        if let Some(verdict) = verdict {
            machine.conclude(failed, verdict).expect("open");
        }
    }

    pub(super) fn flush_copy(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        lock: usize,
        token: Token,
    ) {
        // Now and then it cannot reach the store, and lets go with its copy unflushed.
        if self.is_wild() && self.world.random.u8(..8) == 0 {
            return self.handle_copy_flushed(index, failed, lock, Err(Fenced));
        }
        let write = self.duty(index, failed).claimed[lock];
        self.ask_store(index, StoreRequest { lock, token, write, inherited_from: Some(failed) });
    }

    pub(super) fn handle_copy_flushed(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        lock: usize,
        result: Result<Version, Fenced>,
    ) {
        let mut how = Release::new().inherited_from(failed);
        if result.is_ok() {
            self.drop_copy(index, failed, lock);
            how = how.settled();
        }
        self.duty(index, failed).claimed[lock] = None;
        if self.has_cache(index) {
            return self.leave_claim(index, failed, lock_id(lock), result.is_ok());
        }
        self.machine(index).lower(lock_id(lock), None, how).expect("it holds what it flushed");
    }

    pub(super) fn handle_claim_refused(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        lock: usize,
        reason: Refusal,
    ) {
        self.duty(index, failed).claimed[lock] = None;
        if reason == Refusal::TooLate {
            self.tally.reach(Path::TooLate);
        }
        if matches!(reason, Refusal::NotHeld | Refusal::TooLate) {
            self.drop_copy(index, failed, lock);
        }
    }

    fn drop_copy(&mut self, index: NodeIndex, failed: SessionId, lock: usize) {
        self.nodes[index].copies.entry(failed).and_modify(|copies| copies.versions[lock] = None);
    }

    pub(super) fn duty(&mut self, index: NodeIndex, failed: SessionId) -> &mut Duty {
        self.life(index).duties.get_mut(&failed).expect("it has claimed")
    }
}

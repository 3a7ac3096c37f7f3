//! Claims come in batches, which are worked through in slices, since one may have millions of locks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Common;
use crate::client::Error;
use crate::client::core::cache::Outcome;
use crate::client::core::{Cache, ClaimKey, Lanes, Ticket};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{ByteRange, LockId, Refusal, SessionId};

pub type BatchId = u64;

struct Batch {
    from: SessionId,
    locks: Vec<(LockId, ByteRange)>,
    /// It uses the claims on this many of `locks`, except where it has noted a refusal.
    asked: usize,
    outcomes: Vec<Outcome>,
    /// A refusal among them that leaves its claim undecided.
    undecided: Option<Refusal>,
    stage: Stage,
}

enum Stage {
    Unanswered(Ticket),
    Answered,
    Withdrawn,
}

#[derive(Default)]
pub struct Batches {
    by_id: BTreeMap<BatchId, Batch>,
    last_id: BatchId,
    /// Those that can take a step.
    runnable: VecDeque<BatchId>,
    /// Those that wait for the answer to one claim.
    parked: BTreeSet<(SessionId, LockId, BatchId)>,
    /// No new one can start, and the others have been refused.
    are_refused: bool,
}

impl Batches {
    pub fn have_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    /// What has left a claim undecided, among the outcomes that the application has yet to see.
    pub fn undecided(&self, from: SessionId) -> Option<Refusal> {
        self.by_id.values().filter(|batch| batch.from == from).find_map(|batch| batch.undecided)
    }

    pub fn unpark(&mut self, from: SessionId, lock: LockId) {
        let waiting = (from, lock, 0)..=(from, lock, BatchId::MAX);
        while let Some(&parked @ (.., id)) = self.parked.range(waiting.clone()).next() {
            self.parked.remove(&parked);
            self.runnable.push_back(id);
        }
    }
}

impl Common {
    /// Starts a batch. It must be collected or withdrawn.
    pub fn claim(
        &mut self,
        from: SessionId,
        locks: Vec<(LockId, ByteRange)>,
    ) -> Result<(BatchId, Ticket), Error> {
        self.session.standing().check_open()?;
        locks.iter().try_for_each(|(_, range)| range.check())?;
        let (id, ticket) = (self.batches.last_id + 1, Ticket::new());
        let (outcomes, stage) = (Vec::new(), Stage::Unanswered(ticket.clone()));
        let batch = Batch { from, locks, asked: 0, outcomes, undecided: None, stage };
        self.batches.last_id = id;
        self.batches.by_id.insert(id, batch);
        self.batches.runnable.push_back(id);
        self.session.count_batch(from, true);
        Ok((id, ticket))
    }

    /// Takes an answered batch. Each of its inherited holds must be left again.
    pub fn collect_claims(
        &mut self,
        id: BatchId,
    ) -> Result<impl Iterator<Item = (ClaimKey, Outcome)> + use<>, Error> {
        self.session.standing().check_alive()?;
        let batch = self.batches.by_id.remove(&id).expect("a batch is collected once");
        let key = move |(lock, range)| ClaimKey { from: batch.from, lock, range };
        Ok(batch.locks.into_iter().map(key).zip(batch.outcomes))
    }

    /// Undoes a batch, unless it has been collected.
    pub fn withdraw_claims(&mut self, id: BatchId) {
        let Some(batch) = self.batches.by_id.get_mut(&id) else { return };
        if let Some(&(lock, _)) = batch.locks.get(batch.outcomes.len()) {
            self.batches.parked.remove(&(batch.from, lock, id));
        }
        self.batches.runnable.push_back(id);
        batch.undecided = None;
        if let Stage::Unanswered(_) = std::mem::replace(&mut batch.stage, Stage::Withdrawn) {
            self.session.retract_done(batch.from, Refusal::Cancelled);
            self.session.count_batch(batch.from, false);
        }
    }

    pub(super) fn refuse_claims(&mut self, error: &Error) {
        if std::mem::replace(&mut self.batches.are_refused, true) {
            return;
        }
        for id in Vec::from_iter(self.batches.by_id.keys().copied()) {
            if let Stage::Unanswered(ticket) = &self.batches.by_id[&id].stage {
                ticket.answer(Err(error.clone()), &mut self.session.woken);
                self.withdraw_claims(id);
            }
        }
    }

    pub(super) fn work_on_claims(&mut self, caches: &mut impl Lanes<Part = Cache>) {
        let mut budget = DRIVER_SLICE;
        while budget > 0
            && let Some(id) = self.batches.runnable.pop_front()
        {
            let Some(mut batch) = self.batches.by_id.remove(&id) else { continue };
            while budget > 0 && self.step_batch(id, &mut batch, caches) {
                budget -= 1;
            }
            if budget == 0 {
                self.batches.runnable.push_back(id);
            }
            if !matches!(batch.stage, Stage::Withdrawn) || batch.asked > 0 {
                self.batches.by_id.insert(id, batch);
            }
        }
    }

    /// Says whether there was a step to take.
    fn step_batch(
        &mut self,
        id: BatchId,
        batch: &mut Batch,
        caches: &mut impl Lanes<Part = Cache>,
    ) -> bool {
        let from = batch.from;
        let key_of = |(lock, range)| ClaimKey { from, lock, range };
        match &batch.stage {
            Stage::Unanswered(_) if batch.asked < batch.locks.len() => {
                let key @ ClaimKey { lock, .. } = key_of(batch.locks[batch.asked]);
                caches.with_lock(lock, |cache| cache.use_claim(key));
                batch.asked += 1;
            }
            Stage::Unanswered(_) if batch.outcomes.len() < batch.asked => {
                let key @ ClaimKey { lock, .. } = key_of(batch.locks[batch.outcomes.len()]);
                let Some(outcome) = caches.with_lock(lock, |it| it.claim_outcome(key)) else {
                    self.batches.parked.insert((from, lock, id));
                    return false;
                };
                batch.outcomes.push(outcome);
                if outcome.is_err() {
                    caches.with_lock(lock, |cache| cache.leave_claim(key));
                }
                if let Err(reason @ (Refusal::Limit | Refusal::Overlap)) = outcome {
                    batch.undecided = Some(reason);
                    self.session.retract_done(from, reason);
                }
            }
            Stage::Unanswered(ticket) => {
                ticket.answer(Ok(()), &mut self.session.woken);
                batch.stage = Stage::Answered;
                self.session.count_batch(from, false);
            }
            Stage::Withdrawn if batch.asked > 0 => {
                batch.asked -= 1;
                let key @ ClaimKey { lock, .. } = key_of(batch.locks[batch.asked]);
                if batch.outcomes.get(batch.asked).is_none_or(Result::is_ok) {
                    caches.with_lock(lock, |cache| cache.leave_claim(key));
                }
            }
            Stage::Answered | Stage::Withdrawn => return false,
        }
        true
    }
}

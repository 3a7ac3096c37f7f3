//! Claims come in batches, which the driver works through in slices, since one may have millions
//! of locks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::claims::Outcome;
use super::{State, Ticket};
use crate::client::Error;
use crate::model::limits::DRIVER_SLICE;
use crate::model::{LockId, Refusal, SessionId};

struct Batch {
    from: SessionId,
    locks: Vec<LockId>,
    /// It uses the claims on this many of `locks`, except where it has noted a refusal.
    asked: usize,
    outcomes: Vec<Outcome>,
    met_limit: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unanswered,
    Answered,
    Withdrawn,
}

#[derive(Default)]
pub struct Batches {
    by_ticket: BTreeMap<Ticket, Batch>,
    /// An index, so that finishing one of many batches need not look at the others.
    unanswered: BTreeSet<(SessionId, Ticket)>,
    /// Those that can take a step.
    runnable: VecDeque<Ticket>,
    /// Those that wait for the answer to one claim.
    parked: BTreeSet<(SessionId, LockId, Ticket)>,
}

impl Batches {
    #[inline]
    pub fn have_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    pub fn are_unanswered(&self, from: SessionId) -> bool {
        self.unanswered.range((from, Ticket(0))..).next().is_some_and(|it| it.0 == from)
    }

    /// Whether there is a `Limit` among the outcomes that the application has yet to see.
    pub fn have_met_limit(&self, from: SessionId) -> bool {
        let mut limited = self.by_ticket.values().filter(|batch| batch.met_limit);
        limited.any(|batch| batch.from == from && batch.stage != Stage::Withdrawn)
    }

    pub fn unpark(&mut self, from: SessionId, lock: LockId) {
        let waiting = (from, lock, Ticket(0))..=(from, lock, Ticket(u64::MAX));
        while let Some(&parked @ (.., ticket)) = self.parked.range(waiting.clone()).next() {
            self.parked.remove(&parked);
            self.runnable.push_back(ticket);
        }
    }
}

impl State {
    /// Starts a batch. It must be collected or withdrawn.
    pub fn claim(&mut self, from: SessionId, locks: Vec<LockId>) -> Ticket {
        if let Err(error) = self.check_open() {
            return self.tickets.issue_answered(Err(error));
        }
        let ticket = self.tickets.issue();
        let (outcomes, stage) = (Vec::new(), Stage::Unanswered);
        let batch = Batch { from, locks, asked: 0, outcomes, met_limit: false, stage };
        self.batches.by_ticket.insert(ticket, batch);
        self.batches.unanswered.insert((from, ticket));
        self.batches.runnable.push_back(ticket);
        ticket
    }

    /// Takes an answered batch. Each of its inherited holds must be left again.
    pub fn collect_claims(
        &mut self,
        ticket: Ticket,
    ) -> Result<impl Iterator<Item = (LockId, Outcome)> + use<>, Error> {
        self.check_alive()?;
        let batch = self.batches.by_ticket.remove(&ticket).expect("a batch is collected once");
        Ok(batch.locks.into_iter().zip(batch.outcomes))
    }

    /// Undoes a batch, unless it has been collected.
    pub fn withdraw_claims(&mut self, ticket: Ticket) {
        let Some(batch) = self.batches.by_ticket.get_mut(&ticket) else { return };
        let from = batch.from;
        batch.stage = Stage::Withdrawn;
        if let Some(&lock) = batch.locks.get(batch.outcomes.len()) {
            self.batches.parked.remove(&(from, lock, ticket));
        }
        self.batches.runnable.push_back(ticket);
        if self.batches.unanswered.remove(&(from, ticket)) {
            self.retract_done(from, Refusal::Cancelled);
            self.send_verdicts(from);
        }
    }

    pub(super) fn refuse_claims(&mut self) {
        while let Some(&(_, ticket)) = self.batches.unanswered.first() {
            self.tickets.answer(ticket, Err(Error::Closed));
            self.withdraw_claims(ticket);
        }
    }

    pub(super) fn work_on_claims(&mut self) {
        // More would only pile up in front of the answers.
        let mut budget = DRIVER_SLICE.saturating_sub(self.commands.len());
        while budget > 0
            && let Some(ticket) = self.batches.runnable.pop_front()
        {
            let Some(mut batch) = self.batches.by_ticket.remove(&ticket) else { continue };
            while budget > 0 && self.step_batch(ticket, &mut batch) {
                budget -= 1;
            }
            if budget == 0 {
                self.batches.runnable.push_back(ticket);
            }
            if batch.stage != Stage::Withdrawn || batch.asked > 0 {
                self.batches.by_ticket.insert(ticket, batch);
            }
        }
    }

    /// Says whether there was a step to take.
    fn step_batch(&mut self, ticket: Ticket, batch: &mut Batch) -> bool {
        let from = batch.from;
        match batch.stage {
            Stage::Unanswered if batch.asked < batch.locks.len() => {
                self.use_claim(from, batch.locks[batch.asked]);
                batch.asked += 1;
            }
            Stage::Unanswered if batch.outcomes.len() < batch.asked => {
                let lock = batch.locks[batch.outcomes.len()];
                let Some(outcome) = self.claims.outcome(from, lock) else {
                    self.batches.parked.insert((from, lock, ticket));
                    return false;
                };
                batch.outcomes.push(outcome);
                if outcome.is_err() {
                    self.leave_claim(from, lock);
                }
                if matches!(outcome, Err(Refusal::Limit)) {
                    batch.met_limit = true;
                    self.retract_done(from, Refusal::Limit);
                }
            }
            Stage::Unanswered => {
                batch.stage = Stage::Answered;
                self.tickets.answer(ticket, Ok(()));
                self.batches.unanswered.remove(&(from, ticket));
                self.send_verdicts(from);
            }
            Stage::Withdrawn if batch.asked > 0 => {
                batch.asked -= 1;
                if batch.outcomes.get(batch.asked).is_none_or(Result::is_ok) {
                    self.leave_claim(from, batch.locks[batch.asked]);
                }
            }
            Stage::Answered | Stage::Withdrawn => return false,
        }
        true
    }
}

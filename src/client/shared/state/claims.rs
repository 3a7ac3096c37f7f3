//! A backup's claims and inherited holds. They come in batches, which the driver works through in
//! slices, since one may have millions of locks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Command, Notice, State, Ticket};
use crate::client::{Error, Release, Request};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{Grant, LockId, Mode, Refusal, SessionId, Token};
use crate::table::Table;

/// What a restarted server grants, not knowing the failed session's mode. EX would be too late
/// wherever that session held PW beside a CR holder (R3).
const BLIND_MODE: Mode = Mode::ProtectedWrite;

/// The terms of an inherited hold.
#[derive(Clone, Copy)]
pub struct Bequest {
    pub mode: Mode,
    pub token: Token,
    pub unverified: bool,
}

type Outcome = Result<Bequest, Refusal>;

#[derive(Clone, Copy)]
struct Claim {
    outcome: Option<Outcome>,
    /// Batches and guards. Without any, an unanswered claim has been cancelled.
    users: u32,
    recalled: bool,
    settled: bool,
}

struct Batch {
    from: SessionId,
    locks: Vec<LockId>,
    /// It uses the claims on this many of `locks`, except where it has noted a refusal.
    asked: usize,
    outcomes: Vec<Outcome>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unanswered,
    Answered,
    Withdrawn,
}

pub struct Claims {
    seed: u64,
    by_session: BTreeMap<SessionId, Table<Claim>>,
    batches: BTreeMap<Ticket, Batch>,
    unanswered_batches: BTreeSet<(SessionId, Ticket)>,
    /// Batches with a `Limit` among their outcomes, which the application has yet to see.
    limited_batches: BTreeSet<(SessionId, Ticket)>,
    /// Batches that can take a step.
    runnable: VecDeque<Ticket>,
    /// Batches that wait for the answer to one claim.
    parked: BTreeSet<(SessionId, LockId, Ticket)>,
}

impl Claims {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            by_session: BTreeMap::new(),
            batches: BTreeMap::new(),
            unanswered_batches: BTreeSet::new(),
            limited_batches: BTreeSet::new(),
            runnable: VecDeque::new(),
            parked: BTreeSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    pub fn are_unanswered(&self, from: SessionId) -> bool {
        has_batch(&self.unanswered_batches, from)
    }

    pub fn have_met_limit(&self, from: SessionId) -> bool {
        has_batch(&self.limited_batches, from)
    }

    fn get(&mut self, from: SessionId, lock: LockId) -> &mut Claim {
        let table = self.by_session.get_mut(&from).expect("a claim stays while it is in use");
        let position = table.find(lock).expect("a claim stays while it is in use");
        &mut table[position]
    }

    fn remove(&mut self, from: SessionId, lock: LockId) {
        let table = self.by_session.get_mut(&from).expect("the caller saw it");
        table.remove(table.find(lock).expect("the caller saw it"));
        if table.is_empty() {
            self.by_session.remove(&from);
        }
    }

    fn answer(&mut self, from: SessionId, lock: LockId, outcome: Outcome) {
        self.get(from, lock).outcome = Some(outcome);
        let waiting = (from, lock, Ticket(0))..=(from, lock, Ticket(u64::MAX));
        while let Some(&parked @ (.., ticket)) = self.parked.range(waiting.clone()).next() {
            self.parked.remove(&parked);
            self.runnable.push_back(ticket);
        }
    }
}

fn has_batch(batches: &BTreeSet<(SessionId, Ticket)>, from: SessionId) -> bool {
    batches.range((from, Ticket(0))..).next().is_some_and(|&(session, _)| session == from)
}

impl State {
    /// Starts a batch. It must be collected or withdrawn.
    pub fn claim(&mut self, from: SessionId, locks: Vec<LockId>) -> Ticket {
        if let Err(error) = self.check_open() {
            return self.tickets.issue_answered(Err(error));
        }
        let ticket = self.tickets.issue();
        let batch = Batch { from, locks, asked: 0, outcomes: Vec::new(), stage: Stage::Unanswered };
        self.claims.batches.insert(ticket, batch);
        self.claims.unanswered_batches.insert((from, ticket));
        self.claims.runnable.push_back(ticket);
        ticket
    }

    /// Takes an answered batch. Each of its bequests must leave again.
    pub fn collect_claims(
        &mut self,
        ticket: Ticket,
    ) -> Result<impl Iterator<Item = (LockId, Outcome)> + use<>, Error> {
        self.check_alive()?;
        let batch = self.claims.batches.remove(&ticket).expect("a batch is collected once");
        self.claims.limited_batches.remove(&(batch.from, ticket));
        Ok(batch.locks.into_iter().zip(batch.outcomes))
    }

    /// Undoes a batch, unless it has been collected.
    pub fn withdraw_claims(&mut self, ticket: Ticket) {
        let Some(batch) = self.claims.batches.get_mut(&ticket) else { return };
        let from = batch.from;
        batch.stage = Stage::Withdrawn;
        if let Some(&lock) = batch.locks.get(batch.outcomes.len()) {
            self.claims.parked.remove(&(from, lock, ticket));
        }
        self.claims.runnable.push_back(ticket);
        self.claims.limited_batches.remove(&(from, ticket));
        if self.claims.unanswered_batches.remove(&(from, ticket)) {
            self.retract_done(from, Refusal::Cancelled);
            self.send_verdicts(from);
        }
    }

    pub(super) fn refuse_claims(&mut self) {
        while let Some(&(_, ticket)) = self.claims.unanswered_batches.first() {
            self.tickets.answer(ticket, Err(Error::Closed));
            self.withdraw_claims(ticket);
        }
    }

    pub(super) fn work_on_claims(&mut self) {
        // More would only pile up in front of the answers.
        let mut budget = DRIVER_SLICE.saturating_sub(self.commands.len());
        while budget > 0
            && let Some(ticket) = self.claims.runnable.pop_front()
        {
            let Some(mut batch) = self.claims.batches.remove(&ticket) else { continue };
            while budget > 0 && self.step_batch(ticket, &mut batch) {
                budget -= 1;
            }
            if budget == 0 {
                self.claims.runnable.push_back(ticket);
            }
            if batch.stage != Stage::Withdrawn || batch.asked > 0 {
                self.claims.batches.insert(ticket, batch);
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
                let Some(outcome) = self.claims.get(from, lock).outcome else {
                    self.claims.parked.insert((from, lock, ticket));
                    return false;
                };
                batch.outcomes.push(outcome);
                if outcome.is_err() {
                    self.leave_claim(from, lock);
                }
                if matches!(outcome, Err(Refusal::Limit)) {
                    self.claims.limited_batches.insert((from, ticket));
                    self.retract_done(from, Refusal::Limit);
                }
            }
            Stage::Unanswered => {
                batch.stage = Stage::Answered;
                self.tickets.answer(ticket, Ok(()));
                self.claims.unanswered_batches.remove(&(from, ticket));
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

    fn use_claim(&mut self, from: SessionId, lock: LockId) {
        let seed = self.claims.seed;
        let table = self.claims.by_session.entry(from).or_insert_with(|| Table::new(seed));
        match table.find(lock) {
            Some(position) => table[position].users += 1,
            None => {
                let claim = Claim { outcome: None, users: 1, recalled: false, settled: false };
                table.insert(lock, claim);
                self.send_claim(from, lock);
            }
        }
    }

    fn send_claim(&mut self, from: SessionId, lock: LockId) {
        self.commands.push_back(Command::Request(lock, Some(from), Request::new(BLIND_MODE)));
    }

    pub(super) fn handle_claim_granted(&mut self, from: SessionId, grant: &Grant) {
        let Grant { lock, mode, token, unverified, .. } = *grant;
        self.claims.answer(from, lock, Ok(Bequest { mode, token, unverified }));
    }

    pub(super) fn handle_claim_refused(&mut self, from: SessionId, lock: LockId, reason: Refusal) {
        if self.claims.get(from, lock).users == 0 {
            self.claims.remove(from, lock);
        } else if reason == Refusal::Cancelled {
            // It was claimed anew while the cancel was under way.
            self.send_claim(from, lock);
        } else {
            self.claims.answer(from, lock, Err(reason));
        }
    }

    pub(super) fn handle_claim_recall(&mut self, from: SessionId, lock: LockId) {
        if !std::mem::replace(&mut self.claims.get(from, lock).recalled, true) {
            self.notify(Notice::InheritedRecalled { session: from, lock });
        }
    }

    pub fn is_claim_recalled(&mut self, from: SessionId, lock: LockId) -> bool {
        self.check_open().is_err() || self.claims.get(from, lock).recalled
    }

    pub fn settle_claim(&mut self, from: SessionId, lock: LockId) -> Ticket {
        if let Err(error) = self.check_alive() {
            return self.tickets.issue_answered(Err(error));
        }
        let ticket = self.tickets.issue();
        let claim = self.claims.get(from, lock);
        claim.settled = true;
        if claim.users > 1 {
            self.tickets.answer(ticket, Ok(()));
        }
        self.leave_claim_with(from, lock, Release::new().confirm(ticket.0));
        ticket
    }

    pub fn leave_claim(&mut self, from: SessionId, lock: LockId) {
        if !self.has_halted() {
            self.leave_claim_with(from, lock, Release::new());
        }
    }

    fn leave_claim_with(&mut self, from: SessionId, lock: LockId, how: Release) {
        let claim = self.claims.get(from, lock);
        claim.users -= 1;
        if claim.users > 0 {
            return;
        }
        match claim.outcome {
            // It stays until the refusal comes, so that a new claim cannot cross the old.
            None => return self.commands.push_back(Command::Cancel(lock, Some(from))),
            Some(Ok(_)) => {
                let how = if claim.settled { how.settled() } else { how };
                self.commands.push_back(Command::Lower(lock, None, how.inherited_from(from)));
            }
            Some(Err(_)) => {}
        }
        self.claims.remove(from, lock);
    }
}

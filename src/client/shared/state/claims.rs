//! A backup's claims and inherited holds, each shared by the batches and guards that name it.

use std::collections::BTreeMap;

use super::{Command, Notice, State, Ticket};
use crate::client::{Release, Request};
use crate::model::{Grant, LockId, Mode, Refusal, SessionId, Token};
use crate::table::Table;

/// What a restarted server grants, not knowing the failed session's mode. EX would be too late
/// wherever that session held PW beside a CR holder (R3).
const BLIND_MODE: Mode = Mode::ProtectedWrite;

#[derive(Clone, Copy)]
pub struct InheritedHold {
    pub mode: Mode,
    pub token: Token,
    pub unverified: bool,
}

pub type Outcome = Result<InheritedHold, Refusal>;

#[derive(Clone, Copy)]
struct Claim {
    outcome: Option<Outcome>,
    /// Batches and guards. Without any, an unanswered claim has been cancelled.
    users: u32,
    recalled: bool,
    settled: bool,
}

pub struct Claims {
    seed: u64,
    by_session: BTreeMap<SessionId, Table<Claim>>,
}

impl Claims {
    pub fn new(seed: u64) -> Self {
        Self { seed, by_session: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty()
    }

    pub fn outcome(&mut self, from: SessionId, lock: LockId) -> Option<Outcome> {
        self.get(from, lock).outcome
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
}

impl State {
    pub(super) fn use_claim(&mut self, from: SessionId, lock: LockId) {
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
        self.answer_claim(from, lock, Ok(InheritedHold { mode, token, unverified }));
    }

    pub(super) fn handle_claim_refused(&mut self, from: SessionId, lock: LockId, reason: Refusal) {
        if self.claims.get(from, lock).users == 0 {
            self.claims.remove(from, lock);
        } else if reason == Refusal::Cancelled {
            // It was claimed anew while the cancel was under way.
            self.send_claim(from, lock);
        } else {
            self.answer_claim(from, lock, Err(reason));
        }
    }

    fn answer_claim(&mut self, from: SessionId, lock: LockId, outcome: Outcome) {
        self.claims.get(from, lock).outcome = Some(outcome);
        self.batches.unpark(from, lock);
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

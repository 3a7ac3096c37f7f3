//! Carries out the duties that the mirror library's [`Copies`](heirlock::mirror::Copies) gives a backup.

use std::collections::{BTreeMap, BTreeSet};

use heirlock::internals::model::Time;
use heirlock::internals::wire::Verdict;
use heirlock::mirror::Duty;
use heirlock::{LockId, Mode, Refusal, Release, SessionId, Token};

use super::mirror::Data;
use super::stripe::{lock_id, number};
use super::{Cluster, Life, Message, NodeIndex, StoreRequest};
use crate::tally::Path;

/// What one life of a backup is doing about others.
#[derive(Default)]
pub struct Heir {
    /// The failures that it has been told of, with their namings.
    told: BTreeMap<SessionId, Option<u64>>,
    /// Those that it has yet to act on, and whether the session has left the members since.
    unhandled: BTreeMap<SessionId, bool>,
    verdicts: BTreeMap<SessionId, Verdict>,
    /// Every claim that it has made.
    pub claims: BTreeSet<(SessionId, usize)>,
    /// Those that the library has asked for, and has not finished with.
    owed: BTreeSet<(SessionId, usize)>,
    /// Those made on a hunch, with their tokens once they are granted.
    early: BTreeMap<(SessionId, usize), Option<Token>>,
}

impl Life {
    /// An early claim does not count: its session may never fail.
    pub fn has_claims(&self) -> bool {
        !self.heir.owed.is_empty() || self.heir.early.values().any(Option::is_some)
    }
}

impl Cluster {
    pub(super) fn handle_failure(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        naming: Option<u64>,
    ) {
        self.life(index).heir.told.insert(failed, naming);
        self.schedule_recovery(index, failed);
    }

    pub(super) fn schedule_recovery(&mut self, index: NodeIndex, failed: SessionId) {
        let dawdles = self.is_wild() && self.world.random.u8(..3) == 0;
        let delay =
            self.world.delay(if dawdles { 4 * self.scenario.lease } else { self.scenario.io_time });
        self.life(index).heir.unhandled.entry(failed).or_default();
        self.remind(index, delay, Message::Recover(failed));
    }

    pub(super) fn recover(&mut self, index: NodeIndex, failed: SessionId) {
        let heir = &mut self.life(index).heir;
        let (naming, has_left) = (heir.told[&failed], heir.unhandled.remove(&failed));
        let copies = &mut self.nodes[index].copies;
        let had_copies = copies.primaries().any(|it| it == failed);
        copies.failed(failed, naming);
        if has_left == Some(true) {
            copies.left(failed);
        }
        let duty = copies.poll();
        if had_copies && matches!(duty, Some(Duty::GiveUp(_))) {
            self.tally.reach(Path::OtherNaming);
        }
        duty.into_iter().for_each(|duty| self.do_duty(index, duty));
    }

    /// The library is told in the order of the notices, however late the node acts on them.
    pub(super) fn handle_member_left(&mut self, index: NodeIndex, session: SessionId) {
        match self.life(index).heir.unhandled.get_mut(&session) {
            Some(has_left) => *has_left = true,
            None => self.nodes[index].copies.left(session),
        }
    }

    pub(super) fn handle_members(&mut self, index: NodeIndex, members: &[heirlock::Member]) {
        if self.life(index).heir.unhandled.is_empty() {
            self.nodes[index].copies.retain(members);
        }
    }

    /// Claims on a hunch that one of the sessions that it backs has died. The library does not.
    pub(super) fn claim_early(&mut self, index: NodeIndex) {
        let Some(session) = self.nodes[index].copies.primaries().last() else { return };
        let key = (session, self.world.random.usize(..self.scenario.locks));
        let heir = &mut self.life(index).heir;
        if !heir.told.contains_key(&session) && heir.claims.insert(key) {
            heir.early.insert(key, None);
            self.tally.reach(Path::EarlyClaim);
            self.send_claims(index, session, vec![lock_id(key.1)]);
        }
    }

    pub(super) fn run_duties(&mut self, index: NodeIndex) {
        while let Some(duty) = self.nodes[index].copies.poll() {
            self.do_duty(index, duty);
        }
    }

    fn do_duty(&mut self, index: NodeIndex, duty: Duty<Data>) {
        self.world.note(format_args!("node {} is to {duty:?}", index + 1));
        match duty {
            Duty::Claim(failed, locks) => self.claim(index, failed, locks),
            Duty::Done(failed) => self.conclude(index, failed, Verdict::Done),
            Duty::GiveUp(failed) => self.conclude(index, failed, Verdict::GiveUp),
            // Now and then it cannot reach the store, and lets go with its copy unflushed.
            Duty::Store(failed, lock, ..) if self.is_wild() && self.world.random.u8(..8) == 0 => {
                self.nodes[index].copies.stored(failed, lock, false);
            }
            Duty::Store(failed, lock, token, Data(version)) => {
                let (lock, write, inherited_from) = (number(lock), Some(version), Some(failed));
                self.ask_store(index, StoreRequest { lock, token, write, inherited_from });
            }
            Duty::Settle(failed, lock) => self.release_claim(index, failed, lock, true),
            Duty::Release(failed, lock) => self.release_claim(index, failed, lock, false),
            Duty::ReportLoss(..) => self.tally.reach(Path::TooLate),
        }
    }

    fn claim(&mut self, index: NodeIndex, failed: SessionId, locks: Vec<LockId>) {
        // A session that is closing can claim nothing, and leaves the copies to the next.
        if self.life(index).host.as_ref().is_some_and(|host| host.is_closing) {
            return;
        }
        let mut fresh = Vec::new();
        for lock in locks {
            let (heir, key) = (&mut self.life(index).heir, (failed, number(lock)));
            heir.claims.insert(key);
            heir.owed.insert(key);
            match heir.early.remove(&key) {
                Some(Some(token)) => self.handle_claimed(index, failed, lock, Ok(token)),
                Some(None) => {}
                None => fresh.push(lock),
            }
        }
        self.send_claims(index, failed, fresh);
    }

    fn send_claims(&mut self, index: NodeIndex, failed: SessionId, locks: Vec<LockId>) {
        if self.has_cache(index) {
            return self.start_claims(index, failed, locks);
        }
        for lock in locks {
            // PW, since it cannot know whether there were CR readers beside the writer.
            let request = Mode::ProtectedWrite.into();
            self.machine(index).request(lock, Some(failed), request, || Time::NEVER).expect("open");
        }
    }

    pub(super) fn handle_claimed(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        lock: LockId,
        outcome: Result<Token, Refusal>,
    ) {
        let (heir, key) = (&mut self.life(index).heir, (failed, number(lock)));
        if heir.early.remove(&key).is_some() {
            heir.early.extend(outcome.ok().map(|token| (key, Some(token))));
            return self.release_early_claims(index, failed);
        }
        if outcome.is_err() {
            heir.owed.remove(&key);
        }
        self.nodes[index].copies.claimed(failed, lock, outcome);
    }

    fn conclude(&mut self, index: NodeIndex, failed: SessionId, verdict: Verdict) {
        self.observe_verdict(failed);
        self.life(index).heir.verdicts.insert(failed, verdict);
        if self.has_cache(index) {
            self.start_verdict(index, failed, verdict);
        } else {
            self.machine(index).conclude(failed, verdict).expect("open");
        }
        self.release_early_claims(index, failed);
    }

    /// The library has no copy for these, so its verdict holds for them too.
    fn release_early_claims(&mut self, index: NodeIndex, failed: SessionId) {
        let heir = &mut self.life(index).heir;
        let Some(&verdict) = heir.verdicts.get(&failed) else { return };
        let granted = heir.early.iter().filter(|(key, token)| key.0 == failed && token.is_some());
        for lock in Vec::from_iter(granted.map(|(key, _)| key.1)) {
            self.life(index).heir.early.remove(&(failed, lock));
            self.release_claim(index, failed, lock_id(lock), verdict == Verdict::Done);
        }
    }

    fn release_claim(
        &mut self,
        index: NodeIndex,
        failed: SessionId,
        lock: LockId,
        is_settled: bool,
    ) {
        self.life(index).heir.owed.remove(&(failed, number(lock)));
        if self.has_cache(index) {
            return self.leave_claim(index, failed, lock, is_settled);
        }
        let how = Release::new().inherited_from(failed);
        let how = if is_settled { how.settled().confirm(0) } else { how };
        self.machine(index).lower(lock, None, how).expect("it holds what it has claimed");
    }
}

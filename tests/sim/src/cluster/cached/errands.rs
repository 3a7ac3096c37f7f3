//! What a node waits for besides guards: its session, its backup, and its claims as a backup.

use heirlock::internals::client::core::{BatchId, Common};
use heirlock::internals::wire::Verdict;
use heirlock::{Backup, Error, LockId, Notice, Refusal, SessionId};

use super::super::{Cluster, NodeIndex, protocol_error};
use super::number;
use crate::checks::{Checked, Violation};
use crate::tally::Path;
use crate::world::{Shared, Wait};

pub enum Errand {
    Join,
    Listen,
    SetBackup(Backup),
    Claims(Batch),
    Verdict(SessionId),
    Close,
    /// Nothing follows from its answer.
    Confirm,
}

pub struct Batch {
    from: SessionId,
    id: Option<BatchId>,
    /// Those that it is to flush. Without any it only shares another batch's claims.
    duties: Vec<LockId>,
}

impl Errand {
    /// An early claim need not: its session may never fail.
    pub fn must_end(&self) -> bool {
        !matches!(self, Self::Listen | Self::Claims(_))
    }
}

impl Cluster {
    pub(super) fn start_errand(
        &mut self,
        index: NodeIndex,
        errand: Errand,
        start: impl FnOnce(&mut Shared) -> Wait,
    ) {
        let (host, shared) = self.host_and_shared(index);
        host.errands.push((errand, start(shared)));
    }

    /// Says how the session has ended, once it has heard.
    pub(super) fn poll_errands(&mut self, index: NodeIndex) -> Result<Option<Error>, Violation> {
        let mut position = 0;
        while let Some((_, wait)) = self.host(index).errands.get_mut(position) {
            let Some(answer) = wait.poll() else {
                position += 1;
                continue;
            };
            match (self.host(index).errands.remove(position).0, answer) {
                (Errand::Join | Errand::Listen, answer) => {
                    let client = self.life(index).client;
                    let identity = self.world.session(client).identity().filter(|_| answer.is_ok());
                    self.life(index).session = identity.map(|(_, session)| session);
                    if let Some(end) = self.read_notices(index) {
                        return Ok(Some(end));
                    }
                }
                _ if self.life(index).ended => {}
                (errand, answer) => self.finish_errand(index, errand, answer)?,
            }
        }
        Ok(None)
    }

    fn read_notices(&mut self, index: NodeIndex) -> Option<Error> {
        loop {
            let notice = match self.shared(index).with_common(Common::take_notice) {
                Ok(Ok(notice)) => notice,
                Ok(Err(end)) => return Some(end),
                Err(ticket) => {
                    self.host(index).errands.push((Errand::Listen, Wait::new(Ok(ticket))));
                    return None;
                }
            };
            self.tell(index, format_args!("notice: {notice:?}"));
            match notice {
                Notice::NodeFailed { session, .. } => self.schedule_recovery(index, session),
                Notice::KnowledgeLost { .. } => self.tally.reach(Path::KnowledgeLost),
                Notice::Resumed => self.tally.reach(Path::Resumed),
                _ => {}
            }
        }
    }

    fn finish_errand(
        &mut self,
        index: NodeIndex,
        errand: Errand,
        answer: Result<(), Error>,
    ) -> Checked {
        match (errand, answer) {
            (Errand::SetBackup(backup), Ok(())) => self.handle_backup_set(index, backup),
            (Errand::Claims(batch), Ok(())) => return self.collect_claims(index, batch),
            (Errand::Claims(batch), Err(_)) => self.withdraw_claims(index, batch),
            (Errand::Verdict(failed), Err(Error::Refused(Refusal::Cancelled))) => {
                self.schedule_recovery(index, failed);
            }
            (errand, Err(Error::FlushFailed { .. })) => {
                self.tally.reach(Path::FlushFailed);
                if matches!(errand, Errand::Close) {
                    self.start_closing(index);
                }
            }
            (_, Err(error @ Error::BackupPending)) => return protocol_error(error),
            _ => {}
        }
        Ok(())
    }

    pub(in crate::cluster) fn drop_an_errand(&mut self, index: NodeIndex) {
        let count = self.host(index).errands.len();
        let (position, is_wild) = (self.world.random.usize(..count), self.is_wild());
        let errands = &mut self.host(index).errands;
        if matches!(
            (&errands[position].0, is_wild),
            (Errand::Confirm, _) | (Errand::Claims(_), true)
        ) {
            let (errand, wait) = errands.remove(position);
            wait.discard();
            if let Errand::Claims(batch) = errand {
                self.withdraw_claims(index, batch);
            }
        }
    }

    pub(super) fn start_closing(&mut self, index: NodeIndex) {
        self.tell(index, format_args!("closes"));
        self.host(index).is_closing = true;
        self.start_errand(index, Errand::Close, |it| Wait::new(Ok(it.with_common(Common::close))));
    }

    pub(in crate::cluster) fn start_backup_change(&mut self, index: NodeIndex, backup: Backup) {
        let start = |it: &mut Shared| Wait::new(it.with_common(|it| it.set_backup(backup)));
        self.start_errand(index, Errand::SetBackup(backup), start);
    }

    pub(in crate::cluster) fn start_claims(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        locks: Vec<LockId>,
        verdict: Option<Verdict>,
    ) {
        if self.is_wild() && self.world.random.u8(..4) == 0 {
            self.start_batch(index, from, locks.clone(), Vec::new());
        }
        let has_started = self.start_batch(index, from, locks.clone(), locks);
        if let Some(verdict) = verdict.filter(|_| has_started) {
            let start =
                |it: &mut Shared| Wait::new(it.with_common(|it| it.conclude(from, verdict)));
            self.start_errand(index, Errand::Verdict(from), start);
        }
        if self.is_wild() && self.world.random.u8(..4) == 0 {
            let delay = self.world.delay(4 * self.scenario.setup.latency);
            self.remind(index, delay, super::Message::DropErrand);
        }
    }

    fn start_batch(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        locks: Vec<LockId>,
        duties: Vec<LockId>,
    ) -> bool {
        let (host, shared) = self.host_and_shared(index);
        let started = shared.with_common(|common| common.claim(from, locks));
        let id = started.as_ref().ok().map(|&(id, _)| id);
        let wait = Wait::new(started.map(|(_, ticket)| ticket));
        host.errands.push((Errand::Claims(Batch { from, id, duties }), wait));
        id.is_some()
    }

    fn collect_claims(&mut self, index: NodeIndex, batch: Batch) -> Checked {
        let (from, id) = (batch.from, batch.id.expect("it has been answered"));
        let Ok(outcomes) = self.shared(index).with_common(|it| it.collect_claims(id)) else {
            self.withdraw_claims(index, batch);
            return Ok(());
        };
        for (lock, outcome) in outcomes {
            match (outcome, batch.duties.contains(&lock)) {
                (Ok(hold), true) => {
                    self.observe_heir(index, from, number(lock), hold)?;
                    self.flush_copy(index, from, number(lock), hold.token);
                }
                (Ok(_), false) => self.leave_claim(index, from, lock, false),
                (Err(reason), true) => self.handle_claim_refused(index, from, number(lock), reason),
                (Err(_), false) => {}
            }
        }
        Ok(())
    }

    fn withdraw_claims(&mut self, index: NodeIndex, Batch { from, id, duties }: Batch) {
        self.tell(index, format_args!("withdraws its claims on session {from}"));
        if let Some(id) = id {
            self.tally.reach(Path::BatchWithdrawn);
            self.shared(index).with_common(|common| common.withdraw_claims(id));
        }
        duties.into_iter().for_each(|lock| self.duty(index, from).claimed[number(lock)] = None);
    }

    pub(in crate::cluster) fn leave_claim(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        lock: LockId,
        is_settled: bool,
    ) {
        let shared = self.shared(index);
        let is_held = shared.lane(lock).entry(lock, Some(from)).hold.is_some();
        assert!(is_held || shared.standing().has_halted(), "a hold has gone from under its heir");
        if is_settled {
            let ticket = shared.with_cache(lock, |cache| cache.settle_claim(from, lock));
            self.host(index).errands.push((Errand::Confirm, Wait::new(ticket)));
        } else {
            shared.with_cache(lock, |cache| cache.leave_claim(from, lock));
        }
    }
}

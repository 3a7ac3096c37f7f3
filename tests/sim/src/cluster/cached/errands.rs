//! What a node waits for besides guards: its session, its backup, and its claims as a backup.

use heirlock::internals::client::core::ClaimKey;
use heirlock::internals::client::core::{BatchId, Common};
use heirlock::internals::wire::Verdict;
use heirlock::{Backup, ByteRange, Error, LockId, Notice, Refusal, SessionId};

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
    Settle(SessionId, LockId),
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
                    if let (Some((_, session)), None) = (identity, self.life(index).session) {
                        self.handle_ready(index, session);
                        let _ = self.shared(index).with_common(|it| it.session.watch_members());
                    }
                    if let Some(end) = self.read_notices(index)? {
                        return Ok(Some(end));
                    }
                }
                _ if self.life(index).ended => {}
                (errand, answer) => self.finish_errand(index, errand, answer)?,
            }
        }
        Ok(None)
    }

    fn read_notices(&mut self, index: NodeIndex) -> Result<Option<Error>, Violation> {
        loop {
            let notice = match self.shared(index).with_common(Common::take_notice) {
                Ok(Ok(notice)) => notice,
                Ok(Err(end)) => return Ok(Some(end)),
                Err(ticket) => {
                    self.host(index).errands.push((Errand::Listen, Wait::new(Ok(ticket))));
                    return Ok(None);
                }
            };
            self.tell(index, format_args!("notice: {notice:?}"));
            match notice {
                Notice::NodeFailed { session, naming, .. } => {
                    self.handle_failure(index, session, naming)
                }
                Notice::InheritedRecalled { session, lock, .. } => {
                    self.nodes[index].copies.recalled(session, lock)
                }
                Notice::MemberJoined { node, session, .. } => {
                    self.life(index).members.check_joined(node, session)?
                }
                Notice::MemberLeft { node, session, .. } => {
                    self.handle_member_left(index, session);
                    self.life(index).members.check_left(node, session)?;
                }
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
            (Errand::Settle(failed, lock), Ok(())) => {
                self.nodes[index].copies.settled(failed, lock)
            }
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

    pub(in crate::cluster) fn start_backup_change(
        &mut self,
        index: NodeIndex,
        backup: Backup,
        naming: Option<u64>,
    ) {
        let start = |it: &mut Shared| Wait::new(it.with_common(|it| it.set_backup(backup, naming)));
        self.start_errand(index, Errand::SetBackup(backup), start);
    }

    pub(in crate::cluster) fn start_claims(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        locks: Vec<LockId>,
    ) {
        if self.is_wild() && self.world.random.u8(..4) == 0 {
            self.start_batch(index, from, locks.clone(), Vec::new());
        }
        self.start_batch(index, from, locks.clone(), locks);
        if self.is_wild() && self.world.random.u8(..4) == 0 {
            let delay = self.world.delay(4 * self.scenario.setup.latency);
            self.remind(index, delay, super::Message::DropErrand);
        }
    }

    pub(in crate::cluster) fn start_verdict(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        verdict: Verdict,
    ) {
        let start = |it: &mut Shared| Wait::new(it.with_common(|it| it.conclude(from, verdict)));
        self.start_errand(index, Errand::Verdict(from), start);
    }

    fn start_batch(
        &mut self,
        index: NodeIndex,
        from: SessionId,
        locks: Vec<LockId>,
        duties: Vec<LockId>,
    ) {
        let (host, shared) = self.host_and_shared(index);
        let locks = locks.into_iter().map(|lock| (lock, ByteRange::WHOLE));
        let started = shared.with_common(|common| common.claim(from, locks.collect()));
        let id = started.as_ref().ok().map(|&(id, _)| id);
        let wait = Wait::new(started.map(|(_, ticket)| ticket));
        host.errands.push((Errand::Claims(Batch { from, id, duties }), wait));
    }

    fn collect_claims(&mut self, index: NodeIndex, batch: Batch) -> Checked {
        let (from, id) = (batch.from, batch.id.expect("it has been answered"));
        let Ok(outcomes) = self.shared(index).with_common(|it| it.collect_claims(id)) else {
            self.withdraw_claims(index, batch);
            return Ok(());
        };
        for (ClaimKey { lock, .. }, outcome) in outcomes {
            match (outcome, batch.duties.contains(&lock)) {
                (Ok(hold), true) => {
                    self.observe_heir(index, from, number(lock), hold)?;
                    self.handle_claimed(index, from, lock, Ok(hold.token));
                }
                (Ok(_), false) => self.leave_claim(index, from, lock, false),
                (Err(reason), true) => self.handle_claimed(index, from, lock, Err(reason)),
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
        duties
            .into_iter()
            .for_each(|lock| self.handle_claimed(index, from, lock, Err(Refusal::Cancelled)));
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
        let key = ClaimKey { from, lock, range: ByteRange::WHOLE };
        if is_settled {
            let ticket = shared.with_cache(lock, |cache| cache.settle_claim(key));
            self.host(index).errands.push((Errand::Settle(from, lock), Wait::new(ticket)));
        } else {
            shared.with_cache(lock, |cache| cache.leave_claim(key));
        }
    }
}

//! Shows the checkers what happens, and counts the paths reached.

use std::time::Duration;

use heirlock::internals::client::core::Phase;
use heirlock::internals::model::{RESTORE_NODE, Time};
use heirlock::internals::record::MarkKind;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::{Error, Event, Grant, Mode, Refusal, SessionId};

use super::stripe::lock_id;
use super::{Cluster, NodeIndex};
use crate::checks::{Beliefs, Checked, Invariant};
use crate::tally::Path;
use crate::world::{Setup, Succession};

/// For the roster's ticks, and its pause after a write that has failed.
const RECORDING_SLACK: Duration = Duration::from_millis(80);

impl Cluster {
    pub(super) fn observe_event(&mut self, index: NodeIndex, event: &Event) -> Checked {
        let path = match event {
            Event::Granted { grant, .. } => return self.observe_grant(index, grant),
            Event::Refused { reason: Refusal::Deadlock, .. } => Path::Deadlock,
            Event::KnowledgeLost { .. } => Path::KnowledgeLost,
            Event::Resumed => Path::Resumed,
            _ => return Ok(()),
        };
        self.tally.reach(path);
        Ok(())
    }

    fn observe_grant(&mut self, index: NodeIndex, grant: &Grant) -> Checked {
        let (session, lock) = (self.session(index), grant.lock.get() as usize);
        if let Some(from) = grant.inherited_from {
            self.observe_inheritance(session, from, lock, grant.unverified);
        }
        let paths = [(grant.unrecovered, Path::Unrecovered), (grant.suspect, Path::Suspect)];
        paths
            .into_iter()
            .filter(|(reached, _)| *reached)
            .for_each(|(_, path)| self.tally.reach(path));
        let held = self.life(index).beliefs.ordinary[lock];
        let is_repeat =
            grant.inherited_from.is_none() && held.is_some_and(|it| it.covers(grant.mode));
        // These need not wait for an heir, or for a mark in doubt to be decided (R4).
        let may_meet_a_mark = is_repeat || grant.mode.fits(Mode::ProtectedWrite);
        if self.scenario.gentle && (grant.suspect || grant.unrecovered && !may_meet_a_mark) {
            return Invariant::Data
                .broken(format!("lock {lock} is flagged though nothing is lost"));
        }
        self.tokens.check(session, grant, is_repeat)?;
        self.observe_beliefs(index)
    }

    pub(super) fn observe_inheritance(
        &mut self,
        heir: SessionId,
        from: SessionId,
        lock: usize,
        is_blind: bool,
    ) {
        self.tally.reach(Path::Inherited);
        if is_blind {
            self.tally.reach(Path::BlindClaim);
        }
        if self.heirs.insert((lock, from), heir).is_some_and(|earlier| earlier != heir) {
            self.tally.reach(Path::Reinherited);
        }
    }

    pub(super) fn observe_beliefs(&mut self, index: NodeIndex) -> Checked {
        let life = self.nodes[index].life.as_mut().expect("it has just had a turn");
        let Some(session) = life.session else { return Ok(()) };
        let (client, standing) = (life.client, self.world.session(life.client).standing());
        // Once the session has ended its ledger is empty, which says nothing of what it left.
        if standing.is(Phase::Ended) && !matches!(standing.error(), Error::Closed) {
            return Ok(());
        }
        let mode = |lock, from| self.world.held(client, lock_id(lock), from);
        let claimed = life.heir.claims.iter().map(|&(from, lock)| (lock, from));
        let beliefs = Beliefs {
            ordinary: std::array::from_fn(|lock| mode(lock, None)),
            inherited: claimed
                .filter_map(|(lock, from)| Some((lock, from, mode(lock, Some(from))?)))
                .collect(),
        };
        // Time alone brings no conflict, since it only ends trust.
        let valid_until = standing.valid_until();
        let mut is_news = life.valid_until.replace(valid_until) != Some(valid_until);
        if beliefs != life.beliefs {
            is_news = true;
            self.backup_first.note_beliefs(session, &beliefs);
            life.beliefs = beliefs;
        }
        if self.world.is_valid(client) {
            // A deposed server may renew it for as long as its term lasts.
            let span = self.scenario.lease + self.scenario.setup.etcd_lease.unwrap_or_default();
            self.orders.check_renewed(session, span, self.world.now)?;
        }
        if !is_news {
            return Ok(());
        }
        let valid = self.lives().filter(|life| self.world.is_valid(life.client));
        Beliefs::check_together(valid.filter_map(|life| Some((life.session?, &life.beliefs))))
    }

    /// Looks at what the server has just done.
    pub fn observe_server(&mut self) -> Checked {
        let epoch = self.world.disk.record.epoch;
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.observe_succession();
        }
        let is_in_grace = self.world.shards().any(|it| it.epoch() == epoch && it.is_in_grace());
        if is_in_grace && self.world.succession != Succession::Cold {
            return Invariant::Succession.broken(format!("epoch {epoch} has a grace"));
        }
        self.observe_restores()?;
        if self.world.has_two_active_servers() {
            self.tally.reach(Path::TwoServers);
        }
        let (record, now) = (&self.world.disk.record, self.world.now);
        let Setup { write_time, lag, provisional_delay, .. } = self.scenario.setup;
        let patience = provisional_delay + RECORDING_SLACK + 3 * write_time + 10 * lag;
        let is_calm = self.world.is_calm();
        self.knowledge.check(record, self.world.last_cold_epoch, is_calm, patience, now)?;
        for (order, answer) in self.world.orders_confirmed.drain(..) {
            if let Query::Acknowledge { session } = order {
                self.knowledge.note_acknowledged(session.0);
            }
            self.orders.check(order, &answer, record, now)?;
        }
        // Without a backup nothing was promised, and the report is all that there is (R4).
        let reported = record.recoveries.iter().filter(|it| it.lost && it.backup.is_none());
        let reported = reported
            .filter(|it| it.node != RESTORE_NODE && self.restores.is_after_last(it.session));
        reported.for_each(|recovery| self.acknowledged.excuse_session(recovery.session));
        if let Some(period) = self.scenario.setup.period {
            let silent_from = self.world.last_heard + self.scenario.lease / 3;
            self.periods.check(record, period, self.world.now, silent_from)?;
        }
        for (session, grant) in std::mem::take(&mut self.world.grants_sent) {
            self.check_claim_after_restore(&grant)?;
            self.disks.check_backup_first(&grant, record)?;
            self.backup_first.check(session, &grant, record, self.world.now)?;
            if record
                .recoveries
                .iter()
                .any(|it| Some(it.session) == grant.inherited_from && !it.open)
            {
                self.tally.reach(Path::LateClaim);
            }
        }
        if self.is_record_old() {
            self.forget_the_record();
        }
        Ok(())
    }

    pub(super) fn observe_crash(&mut self, index: NodeIndex) {
        let life = self.nodes[index].life.as_ref().expect("only a living node crashes");
        // A restarted server knows of an inherited hold only if it was restated in time.
        if self.world.is_valid(life.client) && !life.has_seen_restart {
            let period = self.scenario.setup.period.map(|period| period.mul_f64(0.99));
            let period_end = period.map_or(Time::NEVER, |period| self.world.now + period);
            self.backup_first.note_heir_crashed(&life.beliefs, period_end);
        }
    }

    pub(super) fn observe_verdict(&mut self, failed: SessionId) {
        self.backup_first.end_reprieves(Some(failed));
        self.periods.note_decision(failed);
    }

    /// With a table, nothing is excused that would not be without the restart.
    fn observe_succession(&mut self) {
        self.tally.reach(match self.world.succession {
            Succession::Cold => return self.observe_restart(),
            Succession::Saved => Path::SavedTable,
            Succession::Standby => Path::StandbyTable,
        });
        if self.world.disk.record.recoveries.iter().any(|it| it.open) {
            self.tally.reach(Path::TableInRecovery);
        }
    }

    pub(super) fn observe_restart(&mut self) {
        if self.lives().any(|life| self.disks.holds_a_part(life.session)) {
            self.tally.reach(Path::RangeRestated);
        }
        for (mark, kind) in self.world.disk.record.marks.iter().flat_map(|page| page.iter()) {
            self.tally.reach(match kind {
                _ if !mark.range.is_whole() => Path::RangeMark,
                MarkKind::Provisional => Path::ProvisionalMark,
                MarkKind::Firm => Path::FirmMark,
            });
        }
        if self.lives().flat_map(|life| life.beliefs.ordinary).any(|hold| hold.is_some()) {
            self.tally.reach(Path::Restated);
        }
        let lives = self.nodes.iter_mut().filter_map(|node| node.life.as_mut());
        lives.for_each(|life| life.has_seen_restart = true);
        self.backup_first.end_reprieves(None);
    }

    pub fn close_recovery(&mut self, failed: SessionId) {
        self.observe_verdict(failed);
        self.world.order(Route::Control, Query::CloseRecovery { session: Text(failed) });
    }

    /// The operator takes a loss on board, so grants need no longer warn of it.
    pub fn acknowledge_loss(&mut self, failed: SessionId) {
        if self.world.order(Route::Control, Query::Acknowledge { session: Text(failed) }) {
            self.acknowledged.excuse_session(failed);
            self.excuse_if_restore(failed);
        }
    }

    pub fn clear_marks(&mut self, lock: usize) {
        let shards = self.world.shards().count();
        let query = Query::ClearMarks { lock: Text(lock_id(lock)) };
        if shards > 0 && self.world.order(Route::Shard(lock_id(lock).shard(shards)), query) {
            self.acknowledged.excuse_lock(lock, self.last_version);
        }
    }
}

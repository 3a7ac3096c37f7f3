//! An operator who restores the record, and what must follow (R8).
//!
//! A forgotten restore is safe only once a client has proved it. So the operator forgets only when
//! some node can, and that node gets there first. So exclusion and the data are checked throughout.

use heirlock::internals::model::RESTORE_NODE;
use heirlock::internals::record::Record;
use heirlock::{Backup, Grant, SessionId};

use super::{Cluster, Life, Phase};
use crate::checks::{Checked, Invariant};
use crate::faults::FaultStep;
use crate::tally::Path;
use crate::world::Way;

#[derive(Default)]
pub struct Restores {
    copies: Vec<Record>,
    forgotten: usize,
    /// If the witness has nothing to show but its backup: that backup.
    witness_backup: Option<Backup>,
    /// Every session from before the last restore has a lower id.
    boundary: u64,
}

impl Restores {
    pub fn is_after_last(&self, session: SessionId) -> bool {
        session.get() >= self.boundary
    }
}

impl Life {
    fn confirmed_backup(&self) -> Option<Backup> {
        self.mirroring.as_ref()?.confirmed
    }
}

impl Cluster {
    pub fn copy_record(&mut self) {
        self.restores.copies.push(self.world.disk.record.clone());
    }

    pub fn restore(&mut self, is_declared: bool) {
        if self.phase != Phase::Busy || self.world.witness.is_some() {
            return;
        }
        let copy = self.world.random.choice(&self.restores.copies).expect("one was made").clone();
        let (is_lost, silent) = (copy != self.world.disk.record, self.world.random.bool());
        self.observe_restart();
        let latest = self.world.put_back(copy, silent);
        self.forget_the_record();
        self.restores.boundary = self.restores.boundary.max(latest.next_session);
        // The clock is right, as G6 asks.
        let highest = latest.epoch.max(latest.next_session).max(latest.token_limit);
        self.world.wall_floor = self.world.wall_floor.max(highest);
        if is_declared || !is_lost || !self.choose_witness() {
            self.world.declare_restored();
            self.tally.reach(Path::Restored);
            self.strain_the_wait();
        } else {
            self.restores.forgotten += 1;
            self.step_after(6 * self.scenario.lease, FaultStep::RememberRestore);
        }
        self.start_server_soon();
    }

    /// Now and then a node does not hear that it is lost, and the server crashes in the wait.
    fn strain_the_wait(&mut self) {
        let clients = Vec::from_iter(self.lives().map(|life| life.client));
        if let Some(client) = self.world.random.choice(clients).filter(|_| self.world.random.bool())
        {
            self.world.partition(client, Way::Up, true);
            self.step_after(self.scenario.lease, FaultStep::Heal(client, Way::Up));
            let delay = self.world.delay(self.scenario.lease);
            self.step_after(delay, FaultStep::CrashServer);
        }
    }

    fn choose_witness(&mut self) -> bool {
        let index = self.world.random.usize(..self.nodes.len());
        let Some(life @ &Life { client, session: Some(session), .. }) =
            self.nodes[index].life.as_ref()
        else {
            return false;
        };
        let seen = self.world.session(client).witnessed().expect("it has joined");
        let copy = &self.world.disk.record;
        let recorded = copy.sessions.iter().find(|it| it.session == session).map(|it| it.backup);
        let confirmed = life.confirmed_backup();
        let has_other_backup = confirmed.zip(recorded).is_some_and(|(own, its)| own != its);
        let has_seen_more = seen > (copy.epoch, copy.writes) || session.get() >= copy.next_session;
        self.restores.witness_backup = confirmed.filter(|_| !has_seen_more);
        if has_seen_more || has_other_backup {
            self.world.admit_only(client);
        }
        self.world.witness.is_some()
    }

    pub fn remember_restore(&mut self) {
        if self.world.witness.is_some() && !self.world.disk.record.restored {
            self.world.put_back(self.world.disk.record.clone(), false);
            self.world.declare_restored();
            self.start_server_soon();
        }
    }

    /// A server must notice a forgotten restore before it answers the witness, and imagine none.
    pub fn observe_restores(&mut self) -> Checked {
        if self.world.disproofs > self.restores.forgotten {
            return Invariant::Restore.broken("the latest record was taken for an old copy".into());
        }
        if self.world.disproofs > 0 {
            self.tally.reach(Path::Disproved);
        }
        let mut open = self.world.disk.record.recoveries.iter().filter(|it| it.open);
        if !self.is_record_old() && open.any(|it| !self.restores.is_after_last(it.session)) {
            return Invariant::Restore.broken("a recovery has outlived a restore".into());
        }
        let Some(witness) = &self.world.witness else { return Ok(()) };
        let is_missed = match self.restores.witness_backup {
            None => witness.was_renewed || witness.was_dismissed,
            backup @ Some(_)
                if self
                    .lives()
                    .any(|it| (it.client, it.confirmed_backup()) == (witness.client, backup)) =>
            {
                witness.was_renewed
            }
            // It has no proof any more.
            Some(_) => {
                self.remember_restore();
                false
            }
        };
        if is_missed {
            return Invariant::Restore.broken("a client has not proved the record old".into());
        }
        Ok(())
    }

    /// Whether the record is an old copy that no server has yet dealt with as one.
    pub(super) fn is_record_old(&self) -> bool {
        self.world.witness.is_some() || self.world.disk.record.restored
    }

    /// For the checkers that follow the record from one write to the next.
    pub(super) fn forget_the_record(&mut self) {
        (self.periods, self.knowledge, self.orders) = Default::default();
    }

    pub(super) fn check_claim_after_restore(&self, grant: &Grant) -> Checked {
        match grant.inherited_from.filter(|&from| !self.restores.is_after_last(from)) {
            Some(from) => {
                Invariant::Restore.broken(format!("a claim on {from} outlived a restore"))
            }
            None => Ok(()),
        }
    }

    /// To acknowledge a restore is to take on board whatever was lost before it.
    pub(super) fn excuse_if_restore(&mut self, failed: SessionId) {
        let recoveries = &self.world.disk.record.recoveries;
        if recoveries.iter().any(|it| (it.session, it.node) == (failed, RESTORE_NODE)) {
            self.acknowledged.excuse_sessions_before(failed);
        }
    }
}

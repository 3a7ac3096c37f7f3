//! One run: faults, then calm, then an audit, then everyone leaves. The last three are the
//! liveness check.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use heirlock::internals::roster::mail::Load;

use crate::checks::{Checked, Invariant};
use crate::cluster::{Alarm, Cluster, Message, Phase};
use crate::scenario::Scenario;
use crate::tally::Tally;
use crate::world::{Happened, Trace, World};

/// Each phase after the faults must be over within this many leases.
const PATIENCE_LEASES: u32 = 60;
const STEPS_AT_AN_INSTANT_MAX: u32 = 100_000;

pub struct Outcome {
    /// The first invariant that it broke, if any.
    pub result: Checked,
    pub tally: Tally,
    /// Its story, if that was asked for.
    pub trace: String,
}

/// Runs a scenario. The same one always runs the same way, with or without a trace.
pub fn simulate(scenario: Scenario, with_trace: bool) -> Outcome {
    let (setup, record) = (scenario.setup.clone(), scenario.record.clone());
    let mut world =
        World::new(setup, record, Rng::with_seed(!scenario.seed), Trace::new(with_trace));
    world.note(format_args!("{scenario:?}"));
    let mut cluster = Cluster::new(scenario, world);
    let result = catch_unwind(AssertUnwindSafe(|| cluster.run()))
        .unwrap_or_else(|_| Invariant::Protocol.broken("something panicked".into()));
    Outcome { result, trace: cluster.world.trace.text().into(), tally: cluster.tally }
}

impl Cluster {
    fn run(&mut self) -> Checked {
        self.schedule_fault();
        self.run_for(self.scenario.fault_time)?;

        self.set_phase(Phase::Quiet);
        self.run_until("every request is answered", |it| it.is_whole() && !it.has_requests())?;
        // An eviction or a lease may be about to run out; then that life's audit ends with it.
        self.start_audit(0);
        self.run_until("the audit is over", |it| it.is_whole() && !it.has_requests())?;

        self.set_phase(Phase::Leaving);
        (0..self.nodes.len()).for_each(|index| self.leave(index));
        self.run_until("everyone has closed", |it| {
            it.nodes.iter().all(|node| node.life.is_none())
        })?;
        self.run_until("the tables and the record are empty", |it| {
            (0..it.scenario.locks).for_each(|lock| it.clear_marks(lock));
            let record = &it.world.disk.record;
            let mut shards = it.world.shards();
            record.sessions.is_empty()
                && record.recoveries.is_empty()
                && shards.all(|shard| shard.load() == Load::default() && shard.members() == 0)
        })
    }

    fn set_phase(&mut self, phase: Phase) {
        self.world.note(format_args!("the nodes are now {phase:?}"));
        self.phase = phase;
    }

    /// Whether every node has a session that it trusts, the record has no other, and each knows that.
    fn is_whole(&self) -> bool {
        let trusted = self
            .lives()
            .filter(|life| self.world.is_valid(life.client))
            .filter_map(|life| life.session);
        let recorded = &self.world.disk.record.sessions;
        let both = trusted.filter(|&session| recorded.iter().any(|it| it.session == session));
        let members = || recorded.iter().map(|it| (it.node, it.session));
        recorded.len() == self.nodes.len()
            && both.count() == self.nodes.len()
            && self.lives().all(|life| life.writer.is_some() || life.members.is(members()))
    }

    fn run_until(&mut self, goal: &str, mut is_reached: impl FnMut(&mut Self) -> bool) -> Checked {
        for half_leases in 0..2 * PATIENCE_LEASES {
            if is_reached(self) {
                return Ok(());
            }
            self.run_for(self.scenario.lease / 2)?;
            // Only a period that would otherwise never end is closed by hand.
            let crate::world::Setup { period, full_period, .. } = self.scenario.setup;
            let is_endless = period.is_none() && full_period || self.phase == Phase::Leaving;
            self.operate(is_endless && half_leases % 4 == 3);
        }
        Invariant::Liveness.broken(format!("it never came about that {goal}"))
    }

    fn run_for(&mut self, duration: Duration) -> Checked {
        let limit = self.world.now + duration;
        let (mut instant, mut steps) = (self.world.now, 0);
        while let Some(happened) = self.world.step(limit) {
            steps = if self.world.now == instant { steps + 1 } else { 0 };
            instant = self.world.now;
            if steps > STEPS_AT_AN_INSTANT_MAX {
                return Invariant::Liveness.broken("something spins while no time passes".into());
            }
            match happened {
                Happened::Inside => {
                    self.observe_server()?;
                    self.ambush_server();
                }
                Happened::Turn(client) => {
                    self.turn(client)?;
                    self.observe_restores()?;
                }
                Happened::Alarm(Alarm::Start(index)) => self.start(index),
                Happened::Alarm(Alarm::Message(index, client, message)) => {
                    self.deliver(index, client, message)
                }
                Happened::Alarm(Alarm::Call(index, from, call)) => {
                    if let Some(client) = self.nodes[index].life.as_ref().map(|life| life.client) {
                        self.deliver(index, client, Message::Call(from, call));
                    }
                }
                Happened::Alarm(Alarm::Store(index, client, request)) => {
                    self.serve_store(index, client, request)
                }
                Happened::Alarm(Alarm::Write(write)) => _ = self.store_byte(write),
                Happened::Alarm(Alarm::Fault) => {
                    self.cause_fault();
                    self.observe_server()?;
                }
                Happened::Alarm(Alarm::FaultStep(step)) => {
                    self.continue_fault(step);
                    self.observe_server()?;
                }
            }
        }
        Ok(())
    }
}

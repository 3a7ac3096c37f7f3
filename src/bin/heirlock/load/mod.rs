//! The load generator. It uses the public client only, so it measures what a user would get.

mod failover;
mod gaps;
mod handoff;
mod held;
mod keys;
mod meter;
mod pairs;
mod sessions;
mod totals;
mod tpcc;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::{Backup, Config};

pub use failover::Failover;
pub use gaps::Gaps;
use held::HeldLocks;
use keys::KeySpace;
pub use keys::Spread;
pub use meter::Interval;
use meter::Meter;
use pairs::Pairs;
use sessions::Sessions;
pub use totals::{Failovers, Totals};
pub use tpcc::pattern::{CLIENTS, LOCKS_PER_WAREHOUSE, WAREHOUSES};

/// How often the workers' intervals are gathered. Any oftener would disturb them.
const GATHER_EVERY: Duration = Duration::from_millis(100);

pub struct Plan {
    /// The terms of every session.
    pub config: Config,
    pub scenario: Scenario,
    pub threads: usize,
    pub connections: usize,
    /// Requests in flight on each connection; in an open loop, at most.
    pub depth: usize,
    /// Pairs to start each second, whatever the answers. None for a closed loop.
    pub rate: Option<f64>,
    pub spread: Spread,
    /// The share of requests that are for PR and not EX.
    pub shared: f64,
    pub duration: Duration,
    /// Other locks, or ranges around the gaps, which are held throughout.
    pub held: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scenario {
    Pairs,
    /// Two sessions pass one lock to and fro.
    Handoff,
    /// Pairs, while a node fails again and again.
    Failover(Failover),
    /// Transactions over this many warehouses.
    Tpcc(u64),
}

/// Is told how a run is going.
pub trait Observer {
    fn holding(&mut self, locks: u64);
    fn measuring(&mut self, elapsed: Duration, so_far: &Totals);
    fn interval(&mut self, interval: &Interval) -> Result<()>;
}

/// Measures until the plan's time is up or `stop` is set, and leaves nothing on the server.
pub fn run(plan: &Plan, stop: &AtomicBool, observer: &mut impl Observer) -> Result<Totals> {
    // A generator that is killed must leave no marks.
    let config = plan.config.clone().backup(Backup::WriteThrough);
    let mut held_locks = HeldLocks::take(&config, plan.held, plan.spread.gaps(), |held| {
        observer.holding(held);
        !stop.load(Ordering::Relaxed)
    })?;
    let keys = KeySpace::new(plan.spread, plan.shared);
    let mut groups = Sessions::join(&config, plan.connections)?.split(plan.threads);
    let was_stopped = stop.load(Ordering::Relaxed);

    let (started, (sender, intervals)) = (Instant::now(), mpsc::channel());
    let mut totals = Totals::default();
    thread::scope(|scope| {
        let spawn = |(index, sessions)| {
            let (meter, keys) = (Meter::new(started, plan.duration, stop, sender.clone()), &keys);
            scope.spawn(move || {
                let outcome = work(plan, index, sessions, keys, meter);
                outcome.inspect_err(|_| stop.store(true, Ordering::Relaxed))
            })
        };
        let workers: Vec<_> = groups.drain(..).enumerate().map(spawn).collect();
        let mut has_ended = false;
        while !has_ended {
            thread::sleep(GATHER_EVERY);
            has_ended = workers.iter().all(|worker| worker.is_finished());
            let gathered = intervals.try_iter().try_for_each(|interval| {
                totals.add(&interval);
                observer.interval(&interval)
            });
            gathered
                .and_then(|()| held_locks.renew())
                .inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
            observer.measuring(started.elapsed(), &totals);
        }
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker has panicked"))
    })?;

    held_locks.release()?;
    ensure!(!was_stopped, "interrupted before anything was measured");
    Ok(totals)
}

fn work(
    plan: &Plan,
    index: usize,
    mut sessions: Sessions,
    keys: &KeySpace,
    mut meter: Meter<'_>,
) -> Result<()> {
    let rate = plan.rate.map(|rate| rate * sessions.len() as f64 / plan.connections as f64);
    if plan.scenario == Scenario::Handoff {
        handoff::run(&mut sessions, &mut meter)?;
    } else if let Scenario::Tpcc(warehouses) = plan.scenario {
        tpcc::run(&mut sessions, keys, warehouses, &mut meter)?;
    } else {
        let mut pairs = Pairs::new(&mut sessions, keys, plan.depth, rate);
        if let (Scenario::Failover(failover), 0) = (plan.scenario, index) {
            failover::run(&plan.config, failover, &mut meter, |meter| pairs.turn(meter))?;
        }
        while meter.goes_on() {
            pairs.turn(&mut meter)?;
        }
        meter.interval.unsent = pairs.unsent(meter.read_clock());
    }
    meter.finish();
    sessions.close()
}

//! The load generator. It uses the public client only, so it measures what a user would get.

mod ballast;
mod failover;
mod handoff;
mod keys;
mod meter;
mod pairs;
mod sessions;
mod tally;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::{Backup, Config};

use ballast::Ballast;
pub use failover::Failover;
use keys::Keys;
pub use keys::Spread;
pub use meter::Interval;
use meter::Meter;
use pairs::Pairs;
use sessions::Sessions;
pub use tally::{Failovers, Tally};

/// How often the workers' intervals are gathered. Any oftener would disturb them.
const GATHERING: Duration = Duration::from_millis(100);

/// What to measure.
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
    /// Other locks, which are held throughout.
    pub held: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scenario {
    Pairs,
    /// Two sessions pass one lock to and fro.
    Handoff,
    /// Pairs, while a node fails again and again.
    Failover(Failover),
}

/// Who wants to know how a run is going.
pub trait Observer {
    fn holding(&mut self, locks: u64);
    fn measuring(&mut self, elapsed: Duration, so_far: &Tally);
    fn interval(&mut self, interval: &Interval) -> Result<()>;
}

/// Measures until the plan's time is up or `stop` is set, and leaves nothing on the server.
pub fn run(plan: &Plan, stop: &AtomicBool, observer: &mut impl Observer) -> Result<Tally> {
    // A generator that is killed must leave no marks.
    let config = plan.config.clone().backup(Backup::WriteThrough);
    let mut ballast = Ballast::take(&config, plan.held, |held| {
        observer.holding(held);
        !stop.load(Ordering::Relaxed)
    })?;
    let keys = Keys::new(plan.spread, plan.shared);
    let mut crews = Sessions::join(&config, plan.connections)?.split(plan.threads);
    let was_stopped = stop.load(Ordering::Relaxed);

    let (started, (sender, intervals)) = (Instant::now(), mpsc::channel());
    let mut tally = Tally::default();
    thread::scope(|scope| {
        let spawn = |(index, sessions)| {
            let (meter, keys) = (Meter::new(started, plan.duration, stop, sender.clone()), &keys);
            scope.spawn(move || {
                let outcome = work(plan, index, sessions, keys, meter);
                outcome.inspect_err(|_| stop.store(true, Ordering::Relaxed))
            })
        };
        let workers: Vec<_> = crews.drain(..).enumerate().map(spawn).collect();
        let mut has_ended = false;
        while !has_ended {
            thread::sleep(GATHERING);
            has_ended = workers.iter().all(|worker| worker.is_finished());
            let gathered = intervals.try_iter().try_for_each(|interval| {
                tally.add(&interval);
                observer.interval(&interval)
            });
            gathered
                .and_then(|()| ballast.renew())
                .inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
            observer.measuring(started.elapsed(), &tally);
        }
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker has panicked"))
    })?;

    ballast.release()?;
    ensure!(!was_stopped, "interrupted before anything was measured");
    Ok(tally)
}

fn work(
    plan: &Plan,
    index: usize,
    mut sessions: Sessions,
    keys: &Keys,
    mut meter: Meter<'_>,
) -> Result<()> {
    let rate = plan.rate.map(|rate| rate * sessions.len() as f64 / plan.connections as f64);
    if plan.scenario == Scenario::Handoff {
        handoff::run(&mut sessions, &mut meter)?;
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

//! The generator for fresh locks in several spaces at once. Each tenant has an equal share of its
//! turns, however many connections it has.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::internals::model::SpaceName;
use heirlock::internals::wire::Features;
use socket2::SockAddr;

use crate::dialect::{Heirlock, Step};
use crate::drive::{Line, Outcome, Shape};
use crate::pipe::PATIENCE;
use crate::session::Control;

#[derive(Clone)]
pub struct Space {
    pub name: SpaceName,
    /// Its active server.
    pub address: SockAddr,
}

struct Tenant {
    lines: Vec<Line<Heirlock>>,
    shape: Shape,
    pairs: u64,
    outcome: Outcome,
}

/// A closed loop for each. Latencies are kept for a single request in flight.
pub fn run(loads: &[(&Space, Shape)], time: Duration) -> Result<Vec<Outcome>> {
    let tenants = loads.iter().map(|&(space, shape)| Tenant::open(space, shape));
    let (mut tenants, mut random) = (tenants.collect::<Result<Vec<_>>>()?, fastrand::Rng::new());
    let started = Instant::now();
    for turn in 0.. {
        let elapsed = started.elapsed();
        let is_on = elapsed < time;
        if !is_on && tenants.iter().flat_map(|it| &it.lines).all(|it| it.in_flight.is_empty()) {
            break;
        }
        ensure!(elapsed < time + PATIENCE, "it does not answer");
        tenants.iter_mut().try_for_each(|it| it.take_turn(turn, is_on, started, &mut random))?;
    }
    let rate = |pairs| pairs as f64 / time.as_secs_f64();
    Ok(tenants
        .into_iter()
        .map(|it| Outcome { pairs_per_second: rate(it.pairs), ..it.outcome })
        .collect())
}

impl Tenant {
    fn open(space: &Space, shape: Shape) -> Result<Self> {
        let open = |_| {
            let (control, shard) = Control::join_in(space.name, &space.address, Features::empty())?;
            Line::over((Heirlock(control), shard))
        };
        let lines = (0..shape.0).map(open).collect::<Result<_>>()?;
        Ok(Self { lines, shape, pairs: 0, outcome: Outcome::new() })
    }

    fn take_turn(
        &mut self,
        turn: usize,
        is_on: bool,
        started: Instant,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let line = &mut self.lines[turn % self.shape.0];
        let (has_input, now) = (line.read()?, started.elapsed().as_nanos() as u64);
        while has_input && let Some((step, since)) = line.next_reply()? {
            if self.shape == (1, 1) {
                self.outcome.latencies.record(now - since)?;
            }
            match step {
                Step::Acquire(id, token) => line.ask(Step::Release(id, token), now),
                Step::Release(..) => self.pairs += u64::from(is_on),
            }
        }
        while is_on && line.in_flight.len() < self.shape.1 {
            line.ask(Step::Acquire(random.u128(..), 0), now);
        }
        line.write(now)
    }
}

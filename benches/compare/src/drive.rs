//! The generator for fresh locks, which drives every system that has a [`Dialect`] in the same way.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use socket2::{SockAddr, Socket};

use crate::dialect::{Dialect, Step};
use crate::pipe::{PATIENCE, Pipe};

/// Connections, and requests in flight on each.
pub type Shape = (usize, usize);

#[derive(Clone, Copy)]
pub struct Load {
    pub shape: Shape,
    pub time: Duration,
    /// Pairs to start each second; none for a closed loop.
    pub rate: Option<f64>,
}

impl Load {
    pub fn closed(shape: Shape, time: Duration) -> Self {
        Self { shape, time, rate: None }
    }
}

pub struct Outcome {
    pub pairs_per_second: f64,
    /// In nanoseconds. Kept only for a single request in flight, or for an open loop's acquires.
    pub latencies: Histogram<u64>,
}

impl Outcome {
    pub fn new() -> Self {
        Self {
            pairs_per_second: 0.0,
            latencies: Histogram::new(3).expect("the precision is valid"),
        }
    }

    pub fn microseconds(&self, quantile: f64) -> f64 {
        self.latencies.value_at_quantile(quantile) as f64 / 1e3
    }
}

/// Acquires fresh ids and releases each when it is granted. It polls and never sleeps.
pub fn run<D: Dialect>(address: &SockAddr, load: Load) -> Result<Outcome> {
    let ((connections, depth), time) = (load.shape, load.time.as_nanos() as u64);
    let lines = (0..connections).map(|_| Line::<D>::open(address));
    let mut lines = lines.collect::<Result<Vec<_>>>()?;
    let (mut outcome, mut random) = (Outcome::new(), fastrand::Rng::new());
    // A release has no schedule to fall behind, so it would dilute an open loop's figures.
    let is_timed = |step: Step| match load.rate {
        Some(_) => matches!(step, Step::Acquire(..)),
        None => load.shape == (1, 1),
    };
    let (mut begun, mut ended, mut ended_in_time) = (0_u64, 0, 0);
    let (started, mut now) = (Instant::now(), 0);
    while now < time || ended < begun {
        for line in &mut lines {
            let has_input = line.read()?;
            now = started.elapsed().as_nanos() as u64;
            while has_input && let Some((step, since)) = line.next_reply()? {
                if is_timed(step) {
                    outcome.latencies.record(now - since)?;
                }
                match step {
                    Step::Acquire(id, token) => line.ask(Step::Release(id, token), now),
                    Step::Release(..) => ended += 1,
                }
            }
            if now < time {
                ended_in_time = ended;
                while line.in_flight.len() < depth
                    && let due = load.rate.map_or(now, |rate| (begun as f64 * 1e9 / rate) as u64)
                    && due <= now
                {
                    line.ask(Step::Acquire(random.u128(..), 0), due);
                    begun += 1;
                }
            }
            line.write(now)?;
        }
        ensure!(Duration::from_nanos(now) < load.time + PATIENCE, "it does not answer");
    }
    outcome.pairs_per_second = ended_in_time as f64 / load.time.as_secs_f64();
    Ok(outcome)
}

/// One connection, whose replies come in the order of its requests.
pub struct Line<D> {
    dialect: D,
    pipe: Pipe,
    /// Each with the time from which its latency counts.
    pub in_flight: VecDeque<(Step, u64)>,
}

impl<D: Dialect> Line<D> {
    fn open(address: &SockAddr) -> Result<Self> {
        Self::over(D::open(address)?)
    }

    pub fn over((mut dialect, socket): (D, Socket)) -> Result<Self> {
        let pipe = Pipe::new(socket)?.through(dialect.take_tunnel());
        Ok(Self { dialect, pipe, in_flight: VecDeque::new() })
    }

    #[inline]
    pub fn ask(&mut self, step: Step, since: u64) {
        self.dialect.encode(step, &mut self.pipe.output);
        self.in_flight.push_back((step, since));
    }

    pub fn write(&mut self, now: u64) -> Result<()> {
        self.dialect.end_batch(&mut self.pipe.output);
        self.pipe.write()?;
        self.dialect.renew(now)
    }

    pub fn read(&mut self) -> Result<bool> {
        Ok(!self.in_flight.is_empty() && self.pipe.read()?)
    }

    /// The request that the next reply answers, now with its token.
    #[inline]
    pub fn next_reply(&mut self) -> Result<Option<(Step, u64)>> {
        let Some(&(step, since)) = self.in_flight.front() else { return Ok(None) };
        let Some(token) = self.pipe.take(|input| self.dialect.decode(step, input))? else {
            return Ok(None);
        };
        self.in_flight.pop_front();
        Ok(Some((
            if let Step::Acquire(id, _) = step { Step::Acquire(id, token) } else { step },
            since,
        )))
    }
}

/// A session that holds locks, so that the table is large.
pub struct Holder<D> {
    line: Line<D>,
    held: Vec<(u128, u64)>,
    started: Instant,
}

impl<D: Dialect> Holder<D> {
    const WINDOW: usize = 8192;

    pub fn open(address: &SockAddr) -> Result<Self> {
        Ok(Self { line: Line::open(address)?, held: Vec::new(), started: Instant::now() })
    }

    /// Takes fresh locks, or releases random ones, until it has `count`.
    pub fn hold(&mut self, count: usize) -> Result<()> {
        let mut unasked = count.abs_diff(self.held.len());
        let grows = count > self.held.len();
        while unasked > 0 || !self.line.in_flight.is_empty() {
            while unasked > 0 && self.line.in_flight.len() < Self::WINDOW {
                unasked -= 1;
                if grows {
                    self.line.ask(Step::Acquire(fastrand::u128(..), 0), 0);
                } else {
                    let (id, token) = self.held.swap_remove(fastrand::usize(..self.held.len()));
                    self.line.ask(Step::Release(id, token), 0);
                }
            }
            self.renew()?;
            self.line.read()?;
            while let Some((step, _)) = self.line.next_reply()? {
                if let Step::Acquire(id, token) = step {
                    self.held.push((id, token));
                }
            }
        }
        Ok(())
    }

    pub fn renew(&mut self) -> Result<()> {
        self.line.write(self.started.elapsed().as_nanos() as u64)
    }
}

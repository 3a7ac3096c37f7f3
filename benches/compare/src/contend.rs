//! The generator for locks that are not fresh: a closed loop of 4×64 over numbered locks. A request
//! may have to wait, so replies are matched by lock and not by order.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use heirlock::Mode;
use heirlock::internals::wire::ShardReply;
use socket2::SockAddr;

use crate::crowd::numbered_lock;
use crate::drive::Shape;
use crate::pipe::PATIENCE;
use crate::session::{Session, acquire, release};

pub const SHAPE: Shape = (4, 64);
const DRAWS: usize = 1 << 20;

/// What each connection asks for. It is drawn beforehand, so that drawing is not measured.
pub struct Demand {
    mode: Mode,
    locks: usize,
    draws: [Vec<u32>; SHAPE.0],
}

impl Demand {
    /// PR, uniformly. Each connection has its own part of the locks, so that a request finds just
    /// the holders that were there before.
    pub fn readers(locks: usize) -> Self {
        let part = locks / SHAPE.0;
        assert!(part > SHAPE.1, "a connection needs a lock that it is not using");
        Self::draw(Mode::ProtectedRead, locks, |line| line * part + fastrand::usize(..part))
    }

    /// EX, by Zipf's law. The connections contend for the hot locks.
    pub fn zipf_writers(locks: usize, exponent: f64) -> Self {
        let mut total = 0.0;
        let sums = Vec::from_iter((1..=locks).map(|rank| {
            total += (rank as f64).powf(-exponent);
            total
        }));
        Self::draw(Mode::Exclusive, locks, |_| {
            let point = fastrand::f64() * total;
            sums.partition_point(|&sum| sum < point)
        })
    }

    fn draw(mode: Mode, locks: usize, draw: impl Fn(usize) -> usize) -> Self {
        let draws = std::array::from_fn(|line| (0..DRAWS).map(|_| draw(line) as u32).collect());
        Self { mode, locks, draws }
    }
}

pub struct Tally {
    pub pairs_per_second: f64,
    pub recalls_per_pair: f64,
}

struct Line<'a> {
    session: Session,
    draws: &'a [u32],
    drawn: usize,
    /// A bit for each lock that is in a pair.
    in_use: Vec<u64>,
    in_flight: usize,
}

impl Line<'_> {
    /// The word and the bit of a lock.
    #[inline]
    fn bit(&mut self, number: u64) -> (&mut u64, u64) {
        (&mut self.in_use[number as usize / 64], 1 << (number % 64))
    }

    /// A session has one request to a lock, so it passes over those that it is using.
    #[inline]
    fn begin(&mut self, mode: Mode) {
        loop {
            self.drawn += 1;
            let number = self.draws[self.drawn % DRAWS];
            let (word, bit) = self.bit(number.into());
            if *word & bit == 0 {
                *word |= bit;
                self.in_flight += 1;
                return self.session.ask(acquire(numbered_lock(number as usize), mode));
            }
        }
    }
}

/// Releases each lock when it is granted. A pair counts when that is confirmed.
pub fn run(address: &SockAddr, demand: &Demand, time: Duration) -> Result<Tally> {
    let lines = demand.draws.iter().map(|draws| {
        let (drawn, in_use) = (fastrand::usize(..DRAWS), vec![0; demand.locks.div_ceil(64)]);
        Ok(Line { session: Session::open(address)?, draws, drawn, in_use, in_flight: 0 })
    });
    let mut lines = lines.collect::<Result<Vec<_>>>()?;
    let (mut ended, mut ended_in_time, mut recalls) = (0_u64, 0, 0_u64);
    let (started, mut now) = (Instant::now(), Duration::ZERO);
    while now < time || lines.iter().any(|line| line.in_flight > 0) {
        for line in &mut lines {
            line.session.pipe.read()?;
            now = started.elapsed();
            while let Some(reply) = line.session.next_reply()? {
                match reply {
                    ShardReply::Granted(grant) if grant.mode == demand.mode => {
                        line.session.ask(release(grant.lock, grant.token, true));
                    }
                    ShardReply::Confirmed(lock, _) => {
                        let (word, bit) = line.bit(lock.halves().1);
                        ensure!(*word & bit != 0, "{lock} was not asked for");
                        *word &= !bit;
                        line.in_flight -= 1;
                        ended += 1;
                    }
                    // The release is on its way already.
                    ShardReply::Recall(..) if demand.mode == Mode::Exclusive => recalls += 1,
                    _ => bail!("a wrong reply: {reply:?}"),
                }
            }
            if now < time {
                ended_in_time = ended;
                (line.in_flight..SHAPE.1).for_each(|_| line.begin(demand.mode));
            }
            line.session.pipe.write()?;
            line.session.control.renew(now.as_nanos() as u64)?;
        }
        ensure!(now < time + PATIENCE, "it does not answer");
    }
    Ok(Tally {
        pairs_per_second: ended_in_time as f64 / time.as_secs_f64(),
        recalls_per_pair: recalls as f64 / ended as f64,
    })
}

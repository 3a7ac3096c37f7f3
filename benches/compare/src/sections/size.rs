//! Throughput and memory with many locks held.

use anyhow::Result;

use crate::Args;
use crate::dialect::{Dialect, Heirlock, Redis};
use crate::drive::{Ballast, Load};
use crate::rounds::Target::{AtLeast, AtMost};
use crate::rounds::{Samples, brief, heading, interleave, row, targets};
use crate::server::{Server, System};

const SIZES: [usize; 2] = [1_000_000, 10_000_000];
/// Churn replaces a random quarter of the locks this often.
const CHURNS: usize = 8;

struct Laden<D> {
    ballast: Ballast<D>,
    server: Server,
    held: usize,
    /// Resident bytes before the ballast was taken.
    idle: f64,
}

impl<D: Dialect> Laden<D> {
    fn start(system: System, held: usize) -> Result<Self> {
        let server = Server::start(system)?;
        let mut ballast = server.during(|| Ballast::open(server.address))?;
        let idle = server.resident_bytes()?;
        server.during(|| ballast.hold(held))?;
        Ok(Self { ballast, server, held, idle })
    }

    fn rate(&mut self, load: Load) -> Result<f64> {
        self.ballast.renew()?;
        Ok(self.server.measure(load)?.pairs_per_second)
    }

    /// Holds each number of locks in turn, and then gives the resident bytes for each at first.
    fn bytes_after(&mut self, counts: &[usize]) -> Result<f64> {
        self.server.during(|| counts.iter().try_for_each(|&count| self.ballast.hold(count)))?;
        Ok((self.server.resident_bytes()? - self.idle) / self.held as f64)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let ours = SIZES.map(|held| Laden::<Heirlock>::start(System::Heirlock, held));
    let theirs = SIZES.map(|held| Laden::<Redis<false>>::start(System::Redis, held));
    let mut ours = ours.into_iter().collect::<Result<Vec<_>>>()?;
    let mut theirs = theirs.into_iter().collect::<Result<Vec<_>>>()?;
    let load = Load::closed((4, 64), args.time);
    let rates = interleave(args.rounds, || {
        ours.iter_mut()
            .map(|it| it.rate(load))
            .chain(theirs.iter_mut().map(|it| it.rate(load)))
            .collect()
    })?;

    heading(&[
        "locks held",
        "Heirlock, 4×64 pairs/s",
        "Redis",
        "Heirlock, bytes per lock",
        "after churn",
        "after release",
        "Redis",
    ]);
    let mut most = 0_f64;
    for (index, held) in SIZES.into_iter().enumerate() {
        let [fresh, churned] = [
            ours[index].bytes_after(&[])?,
            ours[index].bytes_after(&[held / 4 * 3, held].repeat(CHURNS))?,
        ];
        let bytes =
            [fresh, churned, ours[index].bytes_after(&[0])?, theirs[index].bytes_after(&[])?];
        let rates = [&rates[index], &rates[2 + index]].map(Samples::to_string);
        row(&brief(held as f64), rates.into_iter().chain(bytes.map(brief)));
        most = most.max(fresh).max(churned);
    }
    targets([
        ("4×64 with 1 M held ÷ Redis with as many", rates[0].over(&rates[2]), AtLeast(4.0)),
        ("4×64 with 10 M held ÷ with 1 M", rates[1].over(&rates[0]), AtLeast(0.7)),
        ("bytes per held lock, at most", Samples(vec![most]), AtMost(64.0)),
    ]);
    Ok(())
}

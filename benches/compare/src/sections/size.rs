//! Throughput and memory with many locks held.

use anyhow::Result;

use crate::Args;
use crate::dialect::{Dialect, Heirlock, Redis};
use crate::drive::{Holder, Load};
use crate::rounds::{Samples, brief, heading, interleave, row};
use crate::server::{Server, System};

const SIZES: [usize; 2] = [1_000_000, 10_000_000];
/// Churn replaces a random quarter of the locks this often.
const CHURNS: usize = 8;

struct Laden<D> {
    holder: Holder<D>,
    server: Server,
    held: usize,
    /// Resident bytes before the locks were taken.
    idle: f64,
}

impl<D: Dialect> Laden<D> {
    fn start(system: System, held: usize) -> Result<Self> {
        let server = Server::start(system)?;
        let mut holder = server.during(|| Holder::open(&server.socket))?;
        let idle = server.resident_bytes()?;
        server.during(|| holder.hold(held))?;
        Ok(Self { holder, server, held, idle })
    }

    fn rate(&mut self, load: Load) -> Result<f64> {
        self.holder.renew()?;
        Ok(self.server.measure(load)?.pairs_per_second)
    }

    /// Holds each number of locks in turn, and then gives the resident bytes for each at first.
    fn bytes_after(&mut self, counts: &[usize]) -> Result<f64> {
        self.server.during(|| counts.iter().try_for_each(|&count| self.holder.hold(count)))?;
        Ok((self.server.resident_bytes()? - self.idle) / self.held as f64)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let floor = Server::start(System::Floor)?;
    let ours = SIZES.into_iter().map(|held| Laden::<Heirlock>::start(System::Heirlock, held));
    let mut ours = ours.collect::<Result<Vec<_>>>()?;
    let peers = args.peers(&[System::Redis, System::Valkey]).into_iter();
    let theirs = peers.flat_map(|peer| SIZES.map(|held| Laden::<Redis<false>>::start(peer, held)));
    let mut theirs = theirs.collect::<Result<Vec<_>>>()?;
    let load = Load::closed((4, 64), args.time);
    let rates = interleave(args.rounds, || {
        [floor.measure(load).map(|it| it.pairs_per_second)]
            .into_iter()
            .chain(ours.iter_mut().map(|it| it.rate(load)))
            .chain(theirs.iter_mut().map(|it| it.rate(load)))
            .collect()
    })?;

    heading(&[
        "system",
        "locks held",
        "4×64 pairs/s",
        "÷ the floor",
        "bytes a lock",
        "after churn",
        "after release",
    ]);
    let print = |server: &Server, held: usize, rate: &Samples, bytes: [Option<f64>; 3]| {
        let speed = [brief(held as f64), rate.to_string(), rate.over(&rates[0]).to_string()];
        let bytes = bytes.map(|it| it.map(brief).unwrap_or_default());
        row(server.system.name(), speed.into_iter().chain(bytes));
    };
    for (laden, rate) in ours.iter_mut().zip(&rates[1..]) {
        let churn = [laden.held / 4 * 3, laden.held].repeat(CHURNS);
        let bytes = [laden.bytes_after(&[])?, laden.bytes_after(&churn)?, laden.bytes_after(&[0])?];
        print(&laden.server, laden.held, rate, bytes.map(Some));
    }
    for (laden, rate) in theirs.iter_mut().zip(&rates[1 + SIZES.len()..]) {
        let bytes = laden.bytes_after(&[])?;
        print(&laden.server, laden.held, rate, [Some(bytes), None, None]);
    }
    Ok(())
}

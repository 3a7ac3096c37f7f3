//! Throughput on locks that others hold or want, against that on fresh ones.

use anyhow::Result;

use crate::Args;
use crate::contend::{self, Demand, SHAPE};
use crate::crowd::Crowd;
use crate::drive::Load;
use crate::rounds::{interleave, measures};
use crate::server::{Server, System};

/// Holders, and the locks that they share. Each crowd is compared with 2 holders of as many locks.
const CROWDS: [(usize, usize); 4] = [(2, 10_000), (64, 10_000), (2, 500), (4000, 500)];
const ZIPF_LOCKS: usize = 1_000_000;
const ZIPF_EXPONENT: f64 = 0.99;

pub fn run(args: &Args) -> Result<()> {
    let server = Server::start(System::Heirlock)?;
    let writers = Demand::zipf_writers(ZIPF_LOCKS, ZIPF_EXPONENT);
    let crowds = CROWDS
        .map(|(holders, locks)| Ok((Crowd::sharing(holders, locks)?, Demand::readers(locks))));
    let mut crowds = crowds.into_iter().collect::<Result<Vec<_>>>()?;
    let figures = interleave(args.rounds, || {
        let zipf = server.during(|| contend::run(&server.socket, &writers, args.time))?;
        let fresh = server.measure(Load::closed(SHAPE, args.time))?;
        let mut figures =
            vec![zipf.pairs_per_second, zipf.recalls_per_pair, fresh.pairs_per_second];
        for (crowd, readers) in &mut crowds {
            let tally = crowd.during(|it, _| contend::run(&it.socket, readers, args.time))?;
            figures.push(tally.pairs_per_second);
        }
        Ok(figures)
    })?;
    crowds.iter_mut().try_for_each(|(crowd, _)| crowd.check())?;
    let [zipf, recalls, fresh, two, many, two_of_few, most] = &figures[..] else { unreachable!() };
    measures([
        ("fresh EX, pairs/s", fresh),
        ("PR beside 2 holders, over 10,000 locks ÷ fresh EX", &two.over(fresh)),
        ("PR beside 64 ÷ beside 2, over 10,000 locks", &many.over(two)),
        ("PR beside 4,000 ÷ beside 2, over 500 locks", &most.over(two_of_few)),
        ("Zipf EX over 1 M locks ÷ fresh EX", &zipf.over(fresh)),
        ("recalls for each of those pairs", recalls),
    ]);
    Ok(())
}

//! Round trips and throughput, by connections × requests in flight on each.

use anyhow::Result;

use crate::drive::{Load, Shape};
use crate::rounds::Target::{AtLeast, AtMost};
use crate::rounds::{Samples, heading, interleave, row, targets};
use crate::server::{Server, System};
use crate::{Args, chart};

const SHAPES: [Shape; 4] = [(1, 1), (64, 1), (4, 64), (4, 512)];

pub fn run(args: &Args) -> Result<()> {
    let systems =
        [&[System::Floor, System::Heirlock, System::HeirlockAsleep][..], &System::PEERS].concat();
    let servers = systems.iter().map(|&it| Server::start(it)).collect::<Result<Vec<_>>>()?;
    let measure = |shape| {
        interleave(args.rounds, || {
            let outcomes =
                servers.iter().map(|server| server.measure(Load::closed(shape, args.time)));
            let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
            let rates = outcomes.iter().map(|it| it.pairs_per_second);
            Ok(rates.chain(outcomes.iter().map(|it| it.microseconds(0.5))).collect())
        })
    };
    let mut rates = SHAPES.map(measure).into_iter().collect::<Result<Vec<_>>>()?;
    let round_trips = rates[0].split_off(systems.len());

    heading(&["system", "1×1 p50, µs", "64×1 pairs/s", "4×64 pairs/s", "4×512 pairs/s"]);
    for (index, system) in systems.iter().enumerate() {
        row(system.name(), [&round_trips, &rates[1], &rates[2], &rates[3]].map(|it| &it[index]));
    }
    let [floor, ours, redis] = [0, 1, 3];
    let over_floor = |figures: &[Samples]| figures[ours].over(&figures[floor]);
    let over_peers = |figures: &[Samples]| {
        let peers = figures[redis..systems.len()].iter();
        figures[ours]
            .over(peers.max_by(|a, b| a.median().total_cmp(&b.median())).expect("there are peers"))
    };
    targets([
        ("4×64, the floor ÷ Redis", rates[2][floor].over(&rates[2][redis]), AtLeast(6.0)),
        ("1×1 p50 ÷ the floor", over_floor(&round_trips), AtMost(1.15)),
        ("1×1 p50 ÷ Redis", round_trips[ours].over(&round_trips[redis]), AtMost(0.4)),
        ("64×1 ÷ the floor", over_floor(&rates[1]), AtLeast(0.9)),
        ("4×64 ÷ the floor", over_floor(&rates[2]), AtLeast(0.8)),
        ("4×64 ÷ the fastest peer", over_peers(&rates[2]), AtLeast(5.0)),
        ("4×512 ÷ the fastest peer", over_peers(&rates[3]), AtLeast(12.0)),
    ]);

    let Some(directory) = &args.charts else { return Ok(()) };
    let medians = |(index, &system)| {
        (system, rates.iter().map(|it: &Vec<Samples>| it[index as usize].median()).collect())
    };
    let bars: Vec<_> = (0_u8..).zip(&systems).map(medians).collect();
    let names = SHAPES.map(|(connections, depth)| format!("{connections}×{depth}"));
    chart::throughput(&directory.join("throughput.svg"), &names, &bars)
}

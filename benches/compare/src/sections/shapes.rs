//! Round trips and throughput, by connections × requests in flight on each.

use anyhow::Result;

use crate::drive::{Load, Shape};
use crate::rounds::{Samples, heading, interleave, row};
use crate::server::{Server, System};
use crate::{Args, chart};

const OURS: [System; 3] = [System::Floor, System::Heirlock, System::HeirlockAsleep];
const PEERS: [System; 5] =
    [System::Redis, System::RedisSafe, System::Valkey, System::Postgres, System::Etcd];
const SHAPES: [Shape; 4] = [(1, 1), (64, 1), (4, 64), (4, 512)];

pub fn run(args: &Args) -> Result<()> {
    let systems = [&OURS[..], &args.peers(&PEERS)].concat();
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

    let columns = [&round_trips, &rates[1], &rates[2], &rates[3]];
    heading(&["system", "1×1 p50, µs", "64×1 pairs/s", "4×64 pairs/s", "4×512 pairs/s"]);
    for (index, system) in systems.iter().enumerate() {
        row(system.name(), columns.map(|it| &it[index]));
    }
    let [floor, ours] = [0, 1];
    heading(&["ratio", "1×1 p50", "64×1", "4×64", "4×512"]);
    row("Heirlock ÷ the floor", columns.map(|it| it[ours].over(&it[floor])));
    if systems.len() > OURS.len() {
        for (name, index) in [("Heirlock", ours), ("the floor", floor)] {
            let ratios = rates[1..].iter().map(|it| it[index].over(fastest_peer(it)).to_string());
            row(&format!("{name} ÷ the fastest peer"), [String::new()].into_iter().chain(ratios));
        }
    }

    let Some(directory) = &args.charts else { return Ok(()) };
    let medians = |(index, &system)| {
        (system, rates.iter().map(|it: &Vec<Samples>| it[index as usize].median()).collect())
    };
    let bars: Vec<_> = (0_u8..).zip(&systems).map(medians).collect();
    let names = SHAPES.map(|(connections, depth)| format!("{connections}×{depth}"));
    chart::throughput(&directory.join("throughput.svg"), &names, &bars)
}

fn fastest_peer(rates: &[Samples]) -> &Samples {
    let peers = rates[OURS.len()..].iter();
    peers.max_by(|a, b| a.median().total_cmp(&b.median())).expect("there are peers")
}

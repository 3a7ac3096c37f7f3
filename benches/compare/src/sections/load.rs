//! Latency in an open loop, at rates up to what each system keeps up with.

use anyhow::Result;

use crate::drive::Load;
use crate::rounds::{brief, heading, interleave, row};
use crate::server::{Server, System};
use crate::{Args, chart};

const OURS: [System; 3] = [System::Floor, System::Heirlock, System::HeirlockAsleep];
const PEERS: [System; 3] = [System::Redis, System::Valkey, System::Postgres];
const RATES: [f64; 7] = [3e3, 1e4, 3e4, 1e5, 3e5, 1e6, 3e6];
const SHAPE: (usize, usize) = (4, 512);
/// A system that completes less than this share of the rate is not given a higher one.
const KEEPING_UP: f64 = 0.95;

pub fn run(args: &Args) -> Result<()> {
    let systems = [&OURS[..], &args.peers(&PEERS)].concat();
    let mut servers = systems.iter().map(|&it| Server::start(it)).collect::<Result<Vec<_>>>()?;
    let mut lines = Vec::from_iter(systems.iter().map(|&system| (system, Vec::new())));
    let names = systems.iter().map(|it| it.name());
    heading(&Vec::from_iter(["pairs/s: p50 and p99, µs"].into_iter().chain(names)));
    for rate in RATES {
        let load = Load { shape: SHAPE, time: args.time, rate: Some(rate) };
        let figures = interleave(args.rounds, || {
            let outcomes =
                servers.iter().map(|server| server.measure(load)).collect::<Result<Vec<_>>>()?;
            Ok(outcomes
                .iter()
                .flat_map(|it| [it.pairs_per_second, it.microseconds(0.5), it.microseconds(0.99)])
                .collect())
        })?;
        let mut cells = vec!["cannot keep up".to_string(); systems.len()];
        let mut figures = figures.chunks(3).map(|it| [0, 1, 2].map(|index| it[index].median()));
        servers.retain(|server| {
            let [achieved, p50, p99] = figures.next().expect("three for each server");
            let column =
                systems.iter().position(|&it| it == server.system).expect("it is one of them");
            let keeps_up = achieved >= KEEPING_UP * rate;
            if keeps_up {
                cells[column] = format!("{}, {}", brief(p50), brief(p99));
                lines[column].1.push((rate, p99));
            }
            keeps_up
        });
        row(&brief(rate), cells);
    }
    args.charts
        .iter()
        .try_for_each(|directory| chart::latency(&directory.join("latency.svg"), &lines))
}

//! How soon a killed server grants again when its clients have a million holds to restate.
//!
//! The server runs one shard on core 0, and the clients take turns on core 1. The time runs from
//! the new server's `listening on` to its first grant, so it includes reconnecting.

use std::time::{Duration, Instant};

use heirlock::{Config, Connection, Event, LockId, Mode};
use heirlock_harness::Server;
use rustix::process::Signal;

const HOLDS: u64 = 1_000_000;
const CLIENTS: u64 = 4;
const ROUNDS: u64 = 7;
const FLAGS: &str = "--shards 1 --cores 0";

fn await_grants(connections: &mut [Connection], mut count: u64) {
    let give_up_at = Instant::now() + Duration::from_secs(60);
    while count > 0 {
        assert!(Instant::now() < give_up_at, "{count} grants never came");
        for connection in &mut *connections {
            connection.poll(Some(Duration::ZERO)).unwrap();
            while let Some(event) = connection.next_event() {
                assert!(!matches!(event, Event::Lost(_) | Event::Refused { .. }), "{event:?}");
                count -= u64::from(matches!(event, Event::Granted { .. }));
            }
        }
    }
}

fn main() {
    let mut server = Server::start(FLAGS);
    assert!(
        core_affinity::set_for_current(core_affinity::CoreId { id: 1 }),
        "this needs two cores"
    );
    let connect = |_| Connection::connect(Config::new(&server.url)).unwrap();
    let mut connections: Vec<_> = (0..CLIENTS).map(connect).collect();
    for number in 0..HOLDS {
        connections[(number % CLIENTS) as usize].acquire(number.into(), Mode::Exclusive).unwrap();
    }
    await_grants(&mut connections, HOLDS);

    let mut times = Vec::new();
    for round in 0..ROUNDS {
        server.process.end_with(Signal::KILL);
        server.restart(FLAGS);
        let started = Instant::now();
        connections[0].acquire(LockId::pair(1, round), Mode::Exclusive).unwrap();
        await_grants(&mut connections, 1);
        times.push(started.elapsed());
        assert_eq!(server.rows("status")[0]["locks"], HOLDS + round + 1);
    }
    times.sort();
    let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
    println!(
        "{HOLDS} holds restated, granting again after {median:.0?} ({least:.0?} to {most:.0?})"
    );
}

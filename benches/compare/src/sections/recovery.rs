//! Hand-offs and failovers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::{Backup, Config, Connection, Error, Event, LockId, Mode, Release};

use super::{await_event, figure};
use crate::Args;
use crate::dialect::Heirlock;
use crate::drive::Load;
use crate::rounds::Target::AtMost;
use crate::rounds::{heading, interleave, row, targets};
use crate::server::{Server, System};

const ORPHANS: u64 = 1_000_000;
const IN_FLIGHT: u64 = 4096;

pub fn run(args: &Args) -> Result<()> {
    let (floor, server) = (Server::start(System::Floor)?, Server::start(System::Heirlock)?);
    let bench = |flags| server.bench(&format!("{flags} --duration {}us", args.time.as_micros()));
    let figures = interleave(args.rounds, || {
        let round_trip = floor.measure(Load::closed((1, 1), args.time))?.microseconds(0.5);
        let handoff =
            server.during(|| Heirlock::hand_off(server.address, args.time))?.microseconds(0.5);
        let by_library = figure(&bench("--handoff")?, "/p50_us")?;
        let small = bench("--failover 10000")?;
        // A closed loop sends nothing during a stall, so its p99 could miss one.
        let paced = bench("--failover 10000 --rate 300000")?;
        let [first, last] = server.during(|| inherit(&server))?;
        Ok(vec![
            round_trip,
            handoff,
            by_library,
            figure(&small, "/failover/calm_p99_us")?,
            figure(&small, "/failover/recovering_p99_us")?,
            figure(&paced, "/failover/calm_p99_us")?,
            figure(&paced, "/failover/recovering_p99_us")?,
            first.as_secs_f64() * 1e3,
            last.as_secs_f64(),
        ])
    })?;
    let [round_trip, handoff, by_library, calm, recovering, paced, behind, first, last] =
        &figures[..]
    else {
        unreachable!()
    };
    heading(&["µs", "median (range)"]);
    row("the floor's round trip", [round_trip]);
    row("a hand-off", [handoff]);
    row("the same between two `Connection`s", [by_library]);
    row("p99 at 4×64", [calm]);
    row("the same during a recovery of 10,000 orphans", [recovering]);
    row("p99 at 300 k pairs/s, open loop", [paced]);
    row("the same during that recovery", [behind]);
    targets([
        ("a hand-off ÷ the floor's round trip", handoff.over(round_trip), AtMost(2.5)),
        ("p99 during that recovery ÷ before it", recovering.over(calm), AtMost(2.0)),
        ("ms from a failure's being durable to the heir's first grant", first.clone(), AtMost(2.0)),
        ("seconds to 1 M orphans claimed", last.clone(), AtMost(1.0)),
    ]);
    Ok(())
}

/// The time to the first and the last inherited grant. It starts at the last look at the state
/// directory that did not find the failure recorded, and the backup claims only once it is told.
fn inherit(server: &Server) -> Result<[Duration; 2]> {
    let config = Config::new(server.address.to_string());
    let mut backup = Connection::connect(config.clone().lease(Duration::from_secs(60)))?;
    let mut node =
        Connection::connect(config.backup(Backup::Node(backup.node().expect("it has joined"))))?;
    let session = node.session().expect("it has joined");
    for_each_lock(&mut node, |it, lock| it.acquire(lock, Mode::Exclusive))?;

    let (before, mut undurable_at) = (server.record()?, Instant::now());
    node.abandon();
    node.flush();
    while let looked_at = Instant::now()
        && server.record()? == before
    {
        ensure!(backup.is_valid(), "the failure was not recorded");
        undurable_at = looked_at;
    }
    await_event(&mut backup, |event| matches!(event, Event::NodeFailed { .. }))?;
    let first = for_each_lock(&mut backup, |it, lock| it.claim(session, lock, Mode::Exclusive))?;
    let times = [first - undurable_at, undurable_at.elapsed()];

    backup.done(session)?;
    let settled = Release::new().inherited_from(session).settled().confirm(0);
    for_each_lock(&mut backup, |it, lock| it.release(lock, settled))?;
    backup.close()?;
    await_event(&mut backup, |event| matches!(event, Event::Closed))?;
    Ok(times)
}

/// Returns when the first answer came.
fn for_each_lock(
    connection: &mut Connection,
    ask: impl Fn(&mut Connection, LockId) -> Result<(), Error>,
) -> Result<Instant> {
    let (mut asked, mut first) = (0, None);
    for answered in 0..ORPHANS {
        while asked < ORPHANS.min(answered + IN_FLIGHT) {
            ask(connection, asked.into())?;
            asked += 1;
            if asked % 256 == 0 {
                connection.flush();
            }
        }
        await_event(connection, |event| {
            matches!(event, Event::Granted { .. } | Event::Released { .. })
        })?;
        first.get_or_insert_with(Instant::now);
    }
    Ok(first.expect("there are orphans"))
}

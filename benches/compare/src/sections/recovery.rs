//! Hand-offs and recoveries.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::internals::wire::ShardReply;
use heirlock::{Backup, Config, Connection, Error, Event, LockId, Mode, Release};

use super::{await_event, figure};
use crate::Args;
use crate::drive::{Load, Outcome};
use crate::rounds::{interleave, measures};
use crate::server::{Server, System};
use crate::session::{Session, acquire, release};

const ORPHANS: u64 = 1_000_000;
const IN_FLIGHT: u64 = 4096;

pub fn run(args: &Args) -> Result<()> {
    let (floor, server) = (Server::start(System::Floor)?, Server::start(System::Heirlock)?);
    let bench = |flags| server.bench(&format!("{flags} --duration {}us", args.time.as_micros()));
    let figures = interleave(args.rounds, || {
        let round_trip = floor.measure(Load::closed((1, 1), args.time))?.microseconds(0.5);
        let handoff = server.during(|| hand_off(&server, args.time))?.microseconds(0.5);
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
    measures([
        ("µs for a hand-off", handoff),
        ("a hand-off ÷ the floor's round trip", &handoff.over(round_trip)),
        ("µs for a hand-off between two `Connection`s", by_library),
        ("p99 in µs at 4×64", calm),
        ("the same during a recovery of 10,000 orphans ÷ before it", &recovering.over(calm)),
        ("p99 in µs at 300 k pairs/s, open loop", paced),
        ("the same during that recovery ÷ before it", &behind.over(paced)),
        ("ms from a failure's being durable to the first of 1 M orphans claimed", first),
        ("seconds to the last", last),
    ]);
    Ok(())
}

/// Passes one lock between two sessions, timing each request to its grant.
fn hand_off(server: &Server, time: Duration) -> Result<Outcome> {
    let (mut holder, mut rival) = (Session::open(&server.socket)?, Session::open(&server.socket)?);
    let (lock, mut outcome) = (LockId::new(fastrand::u128(..)), Outcome::new());
    let (started, mut held) = (Instant::now(), None);
    while let asked_at = Instant::now()
        && asked_at - started < time
    {
        rival.send(acquire(lock, Mode::Exclusive))?;
        if let Some(token) = held {
            holder.expect(ShardReply::Recall(lock, None, Mode::Exclusive))?;
            holder.send(release(lock, token, false))?;
        }
        let token = rival.await_grant(lock, Mode::Exclusive)?;
        outcome.latencies.record(asked_at.elapsed().as_nanos() as u64)?;
        ensure!(held.replace(token) < held, "a token has not risen");
        std::mem::swap(&mut holder, &mut rival);
    }
    Ok(outcome)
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

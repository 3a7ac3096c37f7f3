//! How soon a failed writer's lock reaches its waiter, beside few shared locks and beside many.

use std::time::{Duration, Instant};

use anyhow::Result;
use heirlock::{Backup, Config, Connection, Event, LockId, Mode, Release, Request};

use super::await_event;
use crate::Args;
use crate::crowd::Crowd;
use crate::rounds::{Samples, heading, interleave, row};
use crate::server::Server;
use crate::session::LEASE;

const HOLDERS: usize = 2;
const SHARED_LOCKS: [usize; 2] = [1000, 2_500_000];
/// The fewest failures for one figure, however long they take.
const FAILURES_MIN: usize = 3;

pub fn run(args: &Args) -> Result<()> {
    let crowds = SHARED_LOCKS.into_iter().map(|locks| Crowd::sharing(HOLDERS, locks));
    let mut crowds = crowds.collect::<Result<Vec<_>>>()?;
    let figures = interleave(args.rounds, || {
        let mut figures = Vec::new();
        for has_backup in [false, true] {
            for crowd in &mut crowds {
                figures.push(crowd.during(|server, _| median(server, has_backup, args.time))?);
            }
        }
        Ok(figures)
    })?;
    crowds.iter_mut().try_for_each(Crowd::check)?;
    heading(&["the failed writer", "ms beside 1,000 shared locks", "beside 2.5 M ÷ beside 1,000"]);
    for (name, pair) in ["writes through", "has a backup"].into_iter().zip(figures.chunks(2)) {
        row(name, [&pair[0], &pair[1].over(&pair[0])]);
    }
    Ok(())
}

fn median(server: &Server, has_backup: bool, time: Duration) -> Result<f64> {
    let (started, mut milliseconds) = (Instant::now(), Samples::default());
    while milliseconds.0.len() < FAILURES_MIN || started.elapsed() < time {
        milliseconds.0.push(hand_over(server, has_backup)?.as_secs_f64() * 1e3);
    }
    Ok(milliseconds.median())
}

/// From the writer's `abandon` to the waiter's grant. A backup claims and settles in between.
fn hand_over(server: &Server, has_backup: bool) -> Result<Duration> {
    let config = Config::new(server.address.to_string()).lease(LEASE).backup(Backup::WriteThrough);
    let mut waiter = Connection::connect(config.clone())?;
    let mut backup = has_backup.then(|| Connection::connect(config.clone())).transpose()?;
    let node = backup.as_ref().and_then(Connection::node);
    let mut writer =
        Connection::connect(config.backup(node.map_or(Backup::WriteThrough, Backup::Node)))?;
    let (lock, session) =
        (LockId::new(fastrand::u128(..)), writer.session().expect("it has joined"));
    let is_whole =
        |event: &Event| matches!(event, Event::Granted { grant, .. } if !grant.unrecovered);
    writer.acquire(lock, Mode::Exclusive)?;
    await_event(&mut writer, is_whole)?;
    waiter.acquire(lock, Request::new(Mode::Exclusive).tell_queued())?;
    await_event(&mut waiter, |event| matches!(event, Event::Queued { .. }))?;

    let failed_at = Instant::now();
    writer.abandon();
    writer.flush();
    if let Some(backup) = &mut backup {
        await_event(backup, |event| matches!(event, Event::NodeFailed { .. }))?;
        backup.claim(session, lock, Mode::Exclusive)?;
        await_event(backup, is_whole)?;
        backup.done(session)?;
        backup.release(lock, Release::new().inherited_from(session).settled())?;
        backup.flush();
    }
    await_event(&mut waiter, is_whole)?;
    let time = failed_at.elapsed();

    for mut connection in backup.into_iter().chain([waiter]) {
        connection.close()?;
        await_event(&mut connection, |event| matches!(event, Event::Closed))?;
    }
    Ok(time)
}

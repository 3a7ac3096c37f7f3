//! Two servers on etcd: how soon granting resumes after a crash, and what etcd costs otherwise.

use std::time::{Duration, Instant};

use anyhow::Result;
use heirlock::{Config, Connection, Event, LockId, Mode};
use rustix::process::Signal;

use super::await_event;
use crate::Args;
use crate::drive::Load;
use crate::rounds::{interleave, measures};
use crate::server::{Server, System};

const ETCD_LEASE: Duration = Duration::from_secs(2);
const HELD: u64 = 10_000;

pub fn run(args: &Args) -> Result<()> {
    let etcd = Server::start(System::Etcd)?;
    let (url, lease) = (etcd.http_url(), format!("{}s", ETCD_LEASE.as_secs()));
    let start = |prefix: &str| {
        let flags = ["--etcd", &url, "--etcd-lease", &lease, "--etcd-prefix", prefix];
        Server::start_running(System::Heirlock, &flags)
    };
    let on_file = Server::start(System::Heirlock)?;
    let load = Load::closed((4, 64), args.time);
    let figures = etcd.during(|| {
        interleave(args.rounds, || {
            let prefix = format!("/{}", fastrand::u64(..));
            let crash = gap(&[start(&prefix)?, start(&prefix)?])?;
            let on_etcd =
                start(&format!("/{}", fastrand::u64(..)))?.measure(load)?.pairs_per_second;
            let milliseconds = |gap: Duration| gap.as_secs_f64() * 1e3;
            let steady = on_etcd / on_file.measure(load)?.pairs_per_second;
            Ok(vec![milliseconds(crash) - milliseconds(ETCD_LEASE), steady])
        })
    })?;
    let names =
        ["ms from a crash to the next grant, beyond etcd's lease", "4×64 on etcd ÷ on a file"];
    measures(names.into_iter().zip(&figures));
    Ok(())
}

/// From killing the active server until the standby grants, to a client with locks to restate.
fn gap([active, standby]: &[Server; 2]) -> Result<Duration> {
    let mut connection =
        Connection::connect(Config::new(format!("{},{}", active.address, standby.address)))?;
    let is_grant = |event: &Event| matches!(event, Event::Granted { .. });
    (0..HELD).try_for_each(|lock| connection.acquire(lock.into(), Mode::Exclusive))?;
    (0..HELD).try_for_each(|_| await_event(&mut connection, is_grant))?;
    // So that the signal comes at any point between two renewals.
    std::thread::sleep(ETCD_LEASE.mul_f64(fastrand::f64() / 4.0));

    let signalled_at = Instant::now();
    active.process.signal(Signal::KILL);
    active.await_exit()?;
    connection.acquire(LockId::pair(1, 0), Mode::Exclusive)?;
    await_event(&mut connection, is_grant)?;
    Ok(signalled_at.elapsed())
}

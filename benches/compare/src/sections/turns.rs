//! A shard's longest turn in CPU time, system calls included, as its debug log gives it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heirlock::{Backup, Config, Connection, Event, LockId, Mode, Release, Request};

use super::await_event;
use crate::Args;
use crate::dialect::Heirlock;
use crate::drive::Holder;
use crate::rounds::{heading, interleave, row};
use crate::server::{Server, System};

type Ordeal = fn(&Server) -> Result<()>;

const ORDEALS: [(&str, Ordeal); 4] = [
    ("growing to 10 M locks", |server| {
        server.during(|| Holder::<Heirlock>::open(&server.socket)?.hold(10_000_000))
    }),
    ("failing a session with 1 M", |server| {
        server.bench("--failover 1000000 --duration 1ms").map(drop)
    }),
    ("serving a queue of 1,000", |server| server.during(|| serve_queues(server))),
    ("listing 1 M", |server| server.during(|| list(server, 1_000_000))),
];

pub fn run(args: &Args) -> Result<()> {
    let figures =
        interleave(args.rounds, || ORDEALS.iter().map(|&(_, it)| longest_turn(it)).collect())?;
    heading(&["ordeal", "longest turn, ms"]);
    ORDEALS.iter().zip(&figures).for_each(|(&(name, _), figure)| row(name, [figure]));
    Ok(())
}

/// Over a fresh server's whole life, so setting the ordeal up counts too.
fn longest_turn(ordeal: Ordeal) -> Result<f64> {
    let server =
        Server::start_with(System::Heirlock, &["--log-level", "debug", "--log-format", "json"])?;
    ordeal(&server)?;
    // The log has a thread of its own.
    server.idle(Duration::from_millis(100));
    let log = server.process.read_stderr();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let longest = lines.filter_map(|line| line["cpu_us"].as_u64()).max();
    Ok(longest.context("no turn was logged")? as f64 / 1e3)
}

fn list(server: &Server, locks: usize) -> Result<()> {
    let mut holder = Holder::<Heirlock>::open(&server.socket)?;
    holder.hold(locks)?;
    let mut listing = server.command("locks").stdout(Stdio::piped()).spawn()?;
    let rows = BufReader::new(listing.stdout.take().expect("it is piped")).lines().count();
    ensure!(listing.wait()?.success() && rows == locks, "{rows} of {locks} locks were listed");
    Ok(())
}

/// 1,000 readers who are granted all at once, and then 1,000 writers who go one by one.
fn serve_queues(server: &Server) -> Result<()> {
    let config = Config::new(server.address.to_string())
        .lease(Duration::from_secs(60))
        .backup(Backup::WriteThrough);
    let sessions = (0..=1000).map(|_| Connection::connect(config.clone()));
    let mut sessions = sessions.collect::<Result<Vec<_>, _>>()?;
    let lock = LockId::new(1);
    for mode in [Mode::ProtectedRead, Mode::Exclusive] {
        for (index, session) in sessions.iter_mut().enumerate() {
            session.acquire(
                lock,
                Request::new(if index == 0 { Mode::Exclusive } else { mode }).tell_queued(),
            )?;
            await_event(session, |event| {
                matches!(event, Event::Granted { .. } | Event::Queued { .. })
            })?;
        }
        for session in &mut sessions {
            if session.held(lock).is_none() {
                await_event(session, |event| matches!(event, Event::Granted { .. }))?;
            }
            session.release(lock, Release::new())?;
            session.flush();
        }
    }
    Ok(())
}

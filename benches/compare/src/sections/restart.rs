//! How soon a killed server grants again, when the library's `Connection`s have 1 M holds to restate.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use heirlock::{Config, Connection, Event, LockId, Mode};
use rustix::process::Signal;

use crate::Args;
use crate::rounds::{heading, interleave, measures, row};
use crate::server::{Server, System};
use crate::session;

/// The library's default.
const LEASE: Duration = Duration::from_secs(3);
/// For taking the locks, and again for the grace.
const PATIENCE: Duration = Duration::from_secs(180);
/// Sessions that join or take their locks at one time, before the restart.
const NEWCOMERS: usize = 16;

struct Case {
    name: &'static str,
    sessions: usize,
    locks: usize,
    are_shared: bool,
}

const CASES: [Case; 3] = [
    Case { name: "4, with 250,000 locks each", sessions: 4, locks: 250_000, are_shared: false },
    Case { name: "2,000, with 500 each", sessions: 2000, locks: 500, are_shared: false },
    Case { name: "2,000 that share 500", sessions: 2000, locks: 500, are_shared: true },
];

pub fn run(args: &Args) -> Result<()> {
    let figures = interleave(args.rounds, || {
        let figures = CASES.iter().map(|case| restart(case).context(case.name));
        Ok(figures.collect::<Result<Vec<_>>>()?.concat())
    })?;
    let cases: Vec<_> = figures.chunks(3).collect();
    heading(&["sessions", "ms until it grants again", "sessions lost", "connections made"]);
    for (case, figures) in CASES.iter().zip(&cases) {
        row(case.name, [figures[0].to_string(), figures[1].counts(), figures[2].counts()]);
    }
    measures([("the grace with 500 shared ÷ with 500 each", &cases[2][0].over(&cases[1][0]))]);
    Ok(())
}

/// Clients that take turns on one thread.
#[derive(Default)]
struct Clients {
    live: Vec<Connection>,
    lost: usize,
    grants: usize,
}

impl Clients {
    fn poll(&mut self) -> Result<()> {
        let mut index = 0;
        'clients: while let Some(connection) = self.live.get_mut(index) {
            connection.poll(Some(Duration::ZERO))?;
            while let Some(event) = connection.next_event() {
                match event {
                    Event::Granted { .. } => self.grants += 1,
                    Event::Refused { .. } => bail!("{event:?}"),
                    Event::Lost(_) => {
                        self.lost += 1;
                        self.live.swap_remove(index);
                        continue 'clients;
                    }
                    _ => {}
                }
            }
            index += 1;
        }
        Ok(())
    }

    fn poll_until(&mut self, deadline: Instant, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_done(self) {
            ensure!(Instant::now() < deadline, "no end in {PATIENCE:?}; {} lost", self.lost);
            self.poll()?;
        }
        Ok(())
    }
}

/// Milliseconds from the new server's `listening on` to its first grant, the sessions that were
/// lost, and the connections that were made.
fn restart(case: &Case) -> Result<[f64; 3]> {
    let mut server = Server::start(System::Heirlock)?;
    server.process.signal(Signal::CONT);
    let (config, mut clients) = (Config::new(server.address.to_string()), Clients::default());
    let deadline = Instant::now() + PATIENCE;
    for number in 0..case.sessions {
        let mut connection = Connection::start(config.clone().lease(LEASE))?;
        let owner = if case.are_shared { 0 } else { number as u64 };
        for lock in 0..case.locks as u64 {
            connection.acquire(LockId::pair(owner, lock), Mode::ProtectedRead)?;
        }
        clients.live.push(connection);
        if (number + 1) % NEWCOMERS == 0 || number + 1 == case.sessions {
            clients
                .poll_until(deadline, |it| it.lost > 0 || it.grants == (number + 1) * case.locks)?;
            ensure!(clients.lost == 0, "a session was lost before the restart");
        }
    }
    // It has nothing to restate and a long lease, so it is there to see the grace end.
    let mut witness = Connection::connect(config.lease(session::LEASE))?;

    server.process.signal(Signal::KILL);
    server.restart()?;
    let (started, accepted) = (Instant::now(), connections_accepted()?);
    witness.acquire(LockId::pair(u64::MAX, 0), Mode::Exclusive)?;
    clients.live.push(witness);
    clients.poll_until(started + PATIENCE, |it| it.grants > case.sessions * case.locks)?;
    let (grace, ended_at) = (started.elapsed(), Instant::now());

    // Each session's fate is known once it is lost, or has renewed its lease since the grace.
    clients.poll_until(started + PATIENCE, |clients| {
        let since = ended_at.elapsed();
        clients.live.iter().all(|it| it.is_valid() && it.lease_left() + since > LEASE)
    })?;
    let connections = connections_accepted()? - accepted;
    let survivors = case.sessions - clients.lost;
    let locks = 1 + case.locks * if case.are_shared { survivors.min(1) } else { survivors };
    let status = server.ask("status")?;
    ensure!(status["locks"] == locks, "{locks} locks should have been restated: {status}");
    Ok([grace.as_secs_f64() * 1e3, clients.lost as f64, connections])
}

/// By every TCP listener of the host, since neither the server nor the library counts them.
fn connections_accepted() -> Result<f64> {
    let table = fs::read_to_string("/proc/net/snmp")?;
    let mut lines = table.lines().filter(|line| line.starts_with("Tcp:")).map(|it| it.split(' '));
    let (names, counts) = lines.next().zip(lines.next()).context("no counters for TCP")?;
    let (_, count) = names.zip(counts).find(|it| it.0 == "PassiveOpens").context("no count")?;
    Ok(count.parse()?)
}

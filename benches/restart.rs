//! How soon a killed server grants again when its clients have a million holds to restate.
//!
//! The server runs one shard on core 0, and the clients take turns on core 1. The time runs from
//! the new server's `listening on` to its first grant, so it includes reconnecting.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use heirlock::{Config, Connection, Event, LockId, Mode};

const HOLDS: u64 = 1_000_000;
const CLIENTS: u64 = 4;
const ROUNDS: u64 = 7;

struct Server(Child);

impl Server {
    fn start(listen: &str, state_dir: &Path) -> (Self, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_heirlock"));
        command.args(["serve", "--cores", "0", "--listen", listen, "--state-dir"]).arg(state_dir);
        let mut server =
            Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let line = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (server, line.strip_prefix("listening on ").unwrap().into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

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
    let state_dir = tempfile::tempdir().unwrap();
    let (mut server, url) = Server::start("127.0.0.1:0", state_dir.path());
    assert!(
        core_affinity::set_for_current(core_affinity::CoreId { id: 1 }),
        "this needs two cores"
    );
    let connect = |_| Connection::connect(Config::new(&url)).unwrap();
    let mut connections: Vec<_> = (0..CLIENTS).map(connect).collect();
    for number in 0..HOLDS {
        connections[(number % CLIENTS) as usize].acquire(number.into(), Mode::Exclusive).unwrap();
    }
    await_grants(&mut connections, HOLDS);

    let mut times = Vec::new();
    for round in 0..ROUNDS {
        drop(server);
        (server, _) = Server::start(&url, state_dir.path());
        let started = Instant::now();
        connections[0].acquire(LockId::pair(1, round), Mode::Exclusive).unwrap();
        await_grants(&mut connections, 1);
        times.push(started.elapsed());

        let status = Command::new(env!("CARGO_BIN_EXE_heirlock"))
            .args(["status", "--json", "--server", &url])
            .output();
        let status: serde_json::Value = serde_json::from_slice(&status.unwrap().stdout).unwrap();
        assert_eq!(status["locks"], HOLDS + round + 1);
    }
    times.sort();
    let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
    println!(
        "{HOLDS} holds restated, granting again after {median:.0?} ({least:.0?} to {most:.0?})"
    );
}

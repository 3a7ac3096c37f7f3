//! What spaces cost each other, and what spreading them over servers gains.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use heirlock::{Config, Connection, Event, LockId, Mode, Release};
use heirlock_harness::{Process, wait_for};
use rustix::process::Signal;
use serde_json::Value;

use super::await_event;
use crate::Args;
use crate::drive::Shape;
use crate::rounds::{brief, heading, interleave, measures, row};
use crate::server::{Server, System};
use crate::share::Share;
use crate::tenants::{self, Space};

const IDLE_SPACES: usize = 255;
const BUSY: Shape = (4, 64);
const FLOOD: Shape = (64, 256);
const SPREAD_SPACES: usize = 6;
/// Three of them leave room on the servers' core, and on the generator's.
const SHARE: f64 = 0.15;
/// For servers that are stopped between measurements.
const LONG_ETCD_LEASE: &str = "--etcd-lease 10m";
const ETCD_LEASE: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_millis(1);

pub fn run(args: &Args) -> Result<()> {
    let etcd = Server::start(System::Etcd)?;
    etcd.during(|| {
        beside_idle_ones(args, &etcd)?;
        beside_a_flood(args)?;
        on_three_servers(args, &etcd)?;
        beside_a_death(args, &etcd)
    })
}

fn beside_idle_ones(args: &Args, etcd: &Server) -> Result<()> {
    let ([alone], [crowded]) = (start(etcd, LONG_ETCD_LEASE)?, start(etcd, LONG_ETCD_LEASE)?);
    let spaces = [create(&alone, "busy")?, create(&crowded, "busy")?];
    let before = crowded.resident_bytes()?;
    (0..IDLE_SPACES).try_for_each(|it| create(&crowded, &format!("idle-{it}")).map(drop))?;
    let each = (crowded.resident_bytes()? - before) / IDLE_SPACES as f64;
    crowded.process.signal(Signal::STOP);
    let rate = |(server, space): (&Server, _)| server.during(|| total_rate(&[(space, BUSY)], args));
    let figures = interleave(args.rounds, || {
        [&alone, &crowded].into_iter().zip(&spaces).map(rate).collect()
    })?;
    measures([("4×64 in one space, beside 255 idle ones ÷ alone", &figures[1].over(&figures[0]))]);
    row("KiB for an idle space", [brief(each / 1024.0)]);
    Ok(())
}

fn beside_a_flood(args: &Args) -> Result<()> {
    let server = Server::start_running(System::Heirlock, &[])?;
    let (busy, other) = (create(&server, "busy")?, create(&server, "other")?);
    let figures = interleave(args.rounds, || {
        let mut figures = Vec::new();
        for flooded in [None, Some(&other), Some(&busy)] {
            let measure = |shape| {
                let loads = [(&busy, shape)].into_iter().chain(flooded.map(|it| (it, FLOOD)));
                tenants::run(&Vec::from_iter(loads), args.time).map(|mut it| it.swap_remove(0))
            };
            figures.extend([measure(BUSY)?.pairs_per_second, measure((1, 1))?.microseconds(0.99)]);
        }
        Ok(figures)
    })?;
    heading(&["a flood of 64×256", "4×64 pairs/s", "÷ with none", "1×1 p99, µs"]);
    for (name, own) in
        ["none", "in another space", "in the same space"].iter().zip(figures.chunks(2))
    {
        row(name, [&own[0], &own[0].over(&figures[0]), &own[1]]);
    }
    Ok(())
}

fn on_three_servers(args: &Args, etcd: &Server) -> Result<()> {
    // A shard that spins would spend its share on that.
    let flags = format!("{LONG_ETCD_LEASE} --spin 0");
    let (one, three) = (start::<1>(etcd, &flags)?, start::<3>(etcd, &flags)?);
    let spaces = [spread(&one[0])?, spread(&three[0])?];
    let shares = one.iter().chain(&three).map(|it| Share::impose(it.process.id(), SHARE));
    let _shares = match shares.collect::<Result<Vec<_>, _>>() {
        Ok(shares) => shares,
        Err(error) => {
            eprintln!("leaving out three servers ÷ one, which needs a cgroup's CPU quota: {error}");
            return Ok(());
        }
    };
    let rate = |all: &Vec<_>| total_rate(&Vec::from_iter(all.iter().map(|it| (it, BUSY))), args);
    let figures = interleave(args.rounds, || spaces.iter().map(rate).collect())?;
    measures([
        ("pairs/s in six spaces, on one server with 15% of a core", &figures[0]),
        ("on three such servers", &figures[1]),
        ("three ÷ one", &figures[1].over(&figures[0])),
    ]);
    Ok(())
}

fn beside_a_death(args: &Args, etcd: &Server) -> Result<()> {
    let flags = format!("--etcd-lease {}s --spin 0 --replicate", ETCD_LEASE.as_secs());
    let figures = interleave(args.rounds, || longest_pauses(&start(etcd, &flags)?))?;
    heading(&["while a server is killed", "longest pause in grants, ms"]);
    let names = ["other servers' spaces", "those whose standby it was", "its own"];
    names.iter().zip(&figures).for_each(|(name, figure)| row(name, [figure]));
    Ok(())
}

/// In the spaces that have nothing on the dead server, their standby, and their active one.
fn longest_pauses(servers: &[Server; 3]) -> Result<Vec<f64>> {
    spread(&servers[0])?;
    let rows = wait_for("standbys in step", || {
        let rows = Process::run(&mut servers[0].command("space list")).succeeds().rows();
        let named = rows.as_array()?.iter().filter(|it| it["space"] != "default");
        named.map(|it| (it["in_step"] == true).then(|| it.clone())).collect::<Option<Vec<_>>>()
    });
    let kind = |row: &Value, dead: &Server| {
        let has = |field| row[field] == format!("tcp://{}", dead.address);
        usize::from(has("standby")) + 2 * usize::from(has("server"))
    };
    let has_each = |dead: &&Server| (0..3).all(|it| rows.iter().any(|row| kind(row, dead) == it));
    let dead = servers.iter().find(has_each).context("the standbys are not spread")?;
    let urls = servers.each_ref().map(|it| it.address.to_string()).join(",");
    let connect = |row: &Value| {
        Connection::connect(Config::new(&urls).space(row["space"].as_str().unwrap_or_default()))
    };
    let connections = rows.iter().map(connect).collect::<Result<Vec<_>, _>>()?;
    // Until its lease has ended too, and its spaces have new standbys.
    let until = Instant::now() + 2 * ETCD_LEASE;
    thread::scope(|scope| {
        let probes =
            connections.into_iter().map(|it| scope.spawn(move || longest_pause(it, until)));
        let (probes, mut longest) = (Vec::from_iter(probes), vec![0.0_f64; 3]);
        thread::sleep(ETCD_LEASE.mul_f64(0.1 + fastrand::f64() / 4.0));
        dead.process.signal(Signal::KILL);
        for (row, probe) in rows.iter().zip(probes) {
            let (pause, kind) = (probe.join().expect("it does not panic")?, kind(row, dead));
            longest[kind] = longest[kind].max(pause.as_secs_f64() * 1e3);
        }
        Ok(longest)
    })
}

fn longest_pause(mut connection: Connection, until: Instant) -> Result<Duration> {
    let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
    while last < until {
        let lock = LockId::new(fastrand::u128(..));
        connection.acquire(lock, Mode::Exclusive)?;
        await_event(&mut connection, |event| matches!(event, Event::Granted { .. }))?;
        (longest, last) = (longest.max(last.elapsed()), Instant::now());
        connection.release(lock, Release::new())?;
        thread::sleep(PROBE_INTERVAL);
    }
    Ok(longest)
}

/// A cluster of its own.
fn start<const N: usize>(etcd: &Server, flags: &str) -> Result<[Server; N]> {
    let flags = format!("--etcd {} --etcd-prefix /{} {flags}", etcd.http_url(), fastrand::u64(..));
    let start = |_| Server::start_running(System::Heirlock, &Vec::from_iter(flags.split(' ')));
    let servers = (0..N).map(start).collect::<Result<Vec<_>>>()?;
    Ok(servers.try_into().ok().expect("there are that many"))
}

fn spread(through: &Server) -> Result<Vec<Space>> {
    (0..SPREAD_SPACES).map(|it| create(through, &format!("space-{it}"))).collect()
}

fn create(through: &Server, name: &str) -> Result<Space> {
    let row = through.ask(&format!("space create {name}"))?;
    let address = row["server"].as_str().and_then(|it| it.strip_prefix("tcp://"));
    let address: SocketAddr = address.with_context(|| format!("no server in {row}"))?.parse()?;
    Ok(Space { name: name.parse().map_err(|error| anyhow!("{error}"))?, address: address.into() })
}

fn total_rate(loads: &[(&Space, Shape)], args: &Args) -> Result<f64> {
    Ok(tenants::run(loads, args.time)?.iter().map(|it| it.pairs_per_second).sum())
}

//! Which of a real server's cache lines change under load on one shard, and which under load on
//! the other. A line in both would bounce between their cores.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use heirlock::{Config, Connection, Event, LockId, Mode, Release};

use super::await_event;
use crate::rounds::{heading, row};
use crate::server::{Server, System};

/// Two lines, since some processors fetch them in pairs.
const LINE_BYTES: usize = 128;
const BATCHES: usize = 2000;

pub fn run() -> Result<()> {
    let server = Server::start_with(System::Heirlock, &["--shards", "2"])?;
    let config = Config::new(server.address.to_string()).lease(Duration::from_secs(60));
    let mut connection = server.during(|| Ok(Connection::connect(config)?))?;
    let mut changed_by = |shard: Option<usize>| {
        let before = snapshot(&server)?;
        match shard {
            Some(shard) => server.during(|| load(&mut connection, shard))?,
            None => server.idle(Duration::from_millis(200)),
        }
        let after = snapshot(&server)?;
        let changed = after.into_iter().filter(|(address, line)| before.get(address) != Some(line));
        anyhow::Ok(changed.map(|(address, _)| address).collect::<BTreeSet<_>>())
    };
    // The first load has the buffers grow.
    let [_, _, idle, first, second] =
        [Some(0), Some(1), None, Some(0), Some(1)].map(&mut changed_by);
    let (idle, first, second) = (idle?, first?, second?);
    heading(&[
        "128-byte lines changed",
        "with no load",
        "also by load on shard 0",
        "on shard 1",
        "by both",
    ]);
    let (first, second) = (&first - &idle, &second - &idle);
    row("two shards", [idle.len(), first.len(), second.len(), first.intersection(&second).count()]);
    Ok(())
}

fn load(connection: &mut Connection, shard: usize) -> Result<()> {
    let mut locks = std::iter::repeat_with(|| LockId::new(fastrand::u128(..)))
        .filter(|it| it.shard(2) == shard);
    for _ in 0..BATCHES {
        let batch: Vec<_> = locks.by_ref().take(64).collect();
        batch.iter().try_for_each(|&lock| connection.acquire(lock, Mode::Exclusive))?;
        for &lock in &batch {
            await_event(connection, |event| matches!(event, Event::Granted { .. }))?;
            connection.release(lock, Release::new())?;
        }
    }
    // Releases that were left unread would count towards the next spell, and could mask a line.
    let last = locks.next().expect("it is endless");
    connection.acquire(last, Mode::Exclusive)?;
    await_event(connection, |event| matches!(event, Event::Granted { .. }))?;
    connection.release(last, Release::new().confirm(0))?;
    await_event(connection, |event| matches!(event, Event::Released { .. }))
}

/// The lines of its private, writable memory, by address.
fn snapshot(server: &Server) -> Result<BTreeMap<u64, Vec<u8>>> {
    let memory = File::open(format!("/proc/{}/mem", server.process.id()))?;
    let mut lines = BTreeMap::new();
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.process.id()))?;
    for mapping in maps.lines().filter_map(|line| Some(line.split_once(" rw-p ")?.0)) {
        let (start, end) = mapping.split_once('-').context("an unreadable mapping")?;
        let (start, end) = (u64::from_str_radix(start, 16)?, u64::from_str_radix(end, 16)?);
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start)?;
        lines.extend((start..).step_by(LINE_BYTES).zip(bytes.chunks(LINE_BYTES).map(Vec::from)));
    }
    Ok(lines)
}

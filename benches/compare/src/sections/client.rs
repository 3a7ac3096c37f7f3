//! What the client library adds to the wire: `Connection`, and the shared `Client` with its cache.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::{Client, LockId, Mode};
use tokio::task::JoinSet;

use super::figure;
use crate::drive::{Load, Outcome};
use crate::rounds::{heading, interleave, measures, row};
use crate::server::{Server, System};
use crate::{Args, GENERATOR_CORE, SERVER_CORE};

const CACHED_LOCKS: u64 = 1000;
const TASKS: usize = 256;
const SPIN: Duration = Duration::from_micros(200);

pub fn run(args: &Args) -> Result<()> {
    let (server, time) = (Server::start(System::Heirlock)?, args.time);
    let with_client = |spin, measure: fn(&Client, Duration) -> Result<f64>| {
        server.during(|| {
            let client = Client::builder(server.address.to_string()).spin(spin).connect()?;
            let figure = measure(&client, time)?;
            client.close().wait()?;
            Ok(figure)
        })
    };
    let figures = interleave(args.rounds, || {
        let bench = format!("--connections 1 --depth {TASKS} --duration {}us", time.as_micros());
        Ok(vec![
            server.measure(Load::closed((1, 1), time))?.microseconds(0.5),
            with_client(Duration::ZERO, blocking)?,
            with_client(SPIN, blocking)?,
            server.measure(Load::closed((1, TASKS), time))?.pairs_per_second,
            figure(&server.bench(&bench)?, "/pairs_per_sec")?,
            with_client(Duration::ZERO, tasks)?,
            with_client(Duration::ZERO, |client, time| cached(client, time, &[GENERATOR_CORE]))?,
            with_client(Duration::ZERO, |it, time| {
                cached(it, time, &[GENERATOR_CORE, SERVER_CORE])
            })?,
            bare_words(time)?,
        ])
    })?;
    let [trip, blocked, spinning, raw, connection, tasks, one, two, words] = &figures[..] else {
        unreachable!()
    };
    heading(&["one request at a time", "p50, µs", "÷ the wire's round trip"]);
    row("`lock().wait()`", [blocked, &blocked.over(trip)]);
    row("the same with a spin", [spinning, &spinning.over(trip)]);
    heading(&["256 in flight", "pairs/s", "÷ a raw connection"]);
    row("one `Connection` (`heirlock bench`)", [connection, &connection.over(raw)]);
    row("256 Tokio tasks on one `Client`", [tasks, &tasks.over(raw)]);
    measures([
        ("ns to take and drop a cached lock", one),
        ("that ÷ taking and dropping one atomic word in a table", &one.over(words)),
        ("cached locks a second, 2 threads on different locks ÷ 1 thread", &one.over(two)),
    ]);
    Ok(())
}

fn fresh() -> LockId {
    LockId::new(fastrand::u128(..))
}

/// The median time of the call, in microseconds. Each lock is released before the next.
fn blocking(client: &Client, time: Duration) -> Result<f64> {
    let (mut outcome, started) = (Outcome::new(), Instant::now());
    while started.elapsed() < time {
        let (lock, asked) = (fresh(), Instant::now());
        let guard = client.lock(lock, Mode::Exclusive).wait()?;
        outcome.latencies.record(asked.elapsed().as_nanos() as u64)?;
        guard.release().wait()?;
    }
    Ok(outcome.microseconds(0.5))
}

/// The tasks and the client's own thread share the generator's core.
fn tasks(client: &Client, time: Duration) -> Result<f64> {
    let started = Instant::now();
    let task = |client: Client| async move {
        let mut pairs = 0_u64;
        while !pairs.is_multiple_of(16) || started.elapsed() < time {
            client.lock(fresh(), Mode::Exclusive).await?.release().await?;
            pairs += 1;
        }
        anyhow::Ok(pairs)
    };
    let counts = tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        (0..TASKS).map(|_| task(client.clone())).collect::<JoinSet<_>>().join_all().await
    });
    Ok(counts.into_iter().sum::<Result<u64>>()? as f64 / started.elapsed().as_secs_f64())
}

/// Nanoseconds a lock, over all threads. Each has a core, and goes round locks of its own.
fn cached(client: &Client, time: Duration, cores: &[usize]) -> Result<f64> {
    let start = Barrier::new(cores.len());
    let on_core = |id: usize| {
        ensure!(core_affinity::set_for_current(core_affinity::CoreId { id }), "no core {id}");
        let take = |number| {
            let lock = black_box(LockId::pair(id as u64, number));
            drop(client.lock(lock, Mode::Exclusive).wait()?);
            Ok(())
        };
        let warmed = (0..CACHED_LOCKS).try_for_each(take);
        start.wait();
        warmed.and_then(|()| rate_of(time, take))
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(cores.iter().map(|&id| scope.spawn(move || on_core(id))));
        Ok(1e9 / threads.into_iter().map(|it| it.join().unwrap()).sum::<Result<f64>>()?)
    })
}

/// The least that a lock in a table can cost: a multiplication, a swap and a subtraction.
fn bare_words(time: Duration) -> Result<f64> {
    let table = black_box(Vec::from_iter((0..1 << 11).map(|_| AtomicU64::new(0))));
    let rate = rate_of(time, |number| {
        let word = &table[(black_box(number).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53) as usize];
        ensure!(word.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok());
        word.fetch_sub(1, Ordering::Release);
        Ok(())
    });
    Ok(1e9 / rate?)
}

/// Calls a second.
fn rate_of(time: Duration, take: impl Fn(u64) -> Result<()>) -> Result<f64> {
    let (started, mut passes) = (Instant::now(), 0);
    while started.elapsed() < time {
        (0..CACHED_LOCKS).try_for_each(&take)?;
        passes += 1;
    }
    Ok((passes * CACHED_LOCKS) as f64 / started.elapsed().as_secs_f64())
}

//! What the client library adds: `Connection`, and the shared `Client` with its cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use heirlock::{Client, LockId, Mode};
use tokio::task::JoinSet;

use super::figure;
use crate::Args;
use crate::drive::Load;
use crate::rounds::{heading, interleave, measures, row};
use crate::server::{Server, System};

const CACHED_LOCKS: u64 = 1000;
const TASKS: usize = 4 * 64;

pub fn run(args: &Args) -> Result<()> {
    let server = Server::start(System::Heirlock)?;
    let redis = args.peers(&[System::Redis]).pop().map(Server::start).transpose()?;
    let with_client = |measure: fn(&Client, Duration) -> Result<f64>| {
        server.during(|| {
            let client = Client::connect(server.address.to_string())?;
            let figure = measure(&client, args.time)?;
            client.close().wait()?;
            Ok(figure)
        })
    };
    let figures = interleave(args.rounds, || {
        let mut figures = vec![
            figure(
                &server.bench(&format!("--duration {}us", args.time.as_micros()))?,
                "/pairs_per_sec",
            )?,
            with_client(uncached)?,
            with_client(cached)?,
        ];
        if let Some(redis) = &redis {
            figures.push(redis.measure(Load::closed((4, 64), args.time))?.pairs_per_second);
        }
        Ok(figures)
    })?;
    let [connection, shared, cached, redis @ ..] = &figures[..] else { unreachable!() };
    heading(&["256 in flight", "pairs/s", "÷ Redis with no library"][..2 + redis.len()]);
    for (name, rates) in [
        ("4 `Connection`s (`heirlock bench`)", connection),
        ("256 Tokio tasks on one `Client`", shared),
    ] {
        row(name, [rates.clone()].into_iter().chain(redis.iter().map(|it| rates.over(it))));
    }
    measures([("ns to lock and unlock a cached lock", cached)]);
    Ok(())
}

/// The tasks and the client's own thread share the generator's core.
fn uncached(client: &Client, time: Duration) -> Result<f64> {
    let started = Instant::now();
    let task = |client: Client| async move {
        let mut pairs = 0_u64;
        while !pairs.is_multiple_of(16) || started.elapsed() < time {
            client.lock(LockId::new(fastrand::u128(..)), Mode::Exclusive).await?.release().await?;
            pairs += 1;
        }
        anyhow::Ok(pairs)
    };
    let counts = tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        (0..TASKS).map(|_| task(client.clone())).collect::<JoinSet<_>>().join_all().await
    });
    Ok(counts.into_iter().sum::<Result<u64>>()? as f64 / started.elapsed().as_secs_f64())
}

fn cached(client: &Client, time: Duration) -> Result<f64> {
    let pass = || {
        (0..CACHED_LOCKS).try_for_each(|lock| client.lock(lock, Mode::Exclusive).wait().map(drop))
    };
    pass()?;
    let (started, mut passes) = (Instant::now(), 0);
    while started.elapsed() < time {
        pass()?;
        passes += 1;
    }
    Ok(started.elapsed().as_nanos() as f64 / (passes * CACHED_LOCKS) as f64)
}

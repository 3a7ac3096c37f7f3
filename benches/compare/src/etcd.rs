//! etcd speaks gRPC, so it is driven through its client library: a task per request in flight.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use etcd_client::{Client, LockClient, LockOptions};
use tokio::task::JoinSet;

use crate::drive::{Load, Outcome};

const LEASE_SECONDS: i64 = 600;

/// A closed loop of `Lock` and `Unlock`. A deep one takes long to get going, so it counts every
/// pair, over the time until the last has ended.
pub fn run(address: SocketAddr, load: Load) -> Result<Outcome> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut sessions = Vec::new();
        for _ in 0..load.shape.0 {
            let mut client = Client::connect([address.to_string()], None).await?;
            sessions.push((client.lease_grant(LEASE_SECONDS, None).await?.id(), client));
        }
        let (started, mut tasks) = (Instant::now(), JoinSet::new());
        for (lease, client) in &sessions {
            for _ in 0..load.shape.1 {
                tasks.spawn(pairs(client.lock_client(), *lease, started + load.time));
            }
        }
        let mut outcome = Outcome::new();
        for latencies in tasks.join_all().await {
            latencies?.iter().try_for_each(|it| outcome.latencies.record(it.as_nanos() as u64))?;
        }
        outcome.pairs_per_second =
            outcome.latencies.len() as f64 / 2.0 / started.elapsed().as_secs_f64();
        Ok(outcome)
    })
}

async fn pairs(mut client: LockClient, lease: i64, until: Instant) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    while let asked_at = Instant::now()
        && asked_at < until
    {
        let options = LockOptions::new().with_lease(lease);
        let held = client.lock(fastrand::u128(..).to_le_bytes(), Some(options)).await?;
        let granted_at = Instant::now();
        client.unlock(held.key()).await?;
        latencies.extend([granted_at - asked_at, granted_at.elapsed()]);
    }
    Ok(latencies)
}

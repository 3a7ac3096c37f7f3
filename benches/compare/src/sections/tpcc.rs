//! Transactions on TPC-C's lock pattern, beside PostgreSQL's advisory locks.

use std::time::{Duration, Instant};

use anyhow::Result;
use heirlock::{Client, LockId};
use tokio::task::JoinSet;

use crate::Args;
use crate::rounds::{heading, interleave, row};
use crate::server::{Server, System};
use crate::tpcc::pattern::{self, CLIENTS, WAREHOUSES};
use crate::tpcc::{self, Heirlock, Postgres, Terminal, WARM_UP};

pub fn run(args: &Args) -> Result<()> {
    let (ours, time) = (Server::start(System::Heirlock)?, args.time);
    let peer = args.peers(&[System::Postgres]).pop().map(Server::start).transpose()?;
    let figures = interleave(args.rounds, || {
        let mut rates =
            vec![ours.during(|| lock_all(&ours, time))?, rate::<Heirlock>(&ours, time)?];
        if let Some(peer) = &peer {
            rates.extend([
                rate::<Postgres<false>>(peer, time)?,
                rate::<Postgres<true>>(peer, time)?,
            ]);
        }
        Ok(rates)
    })?;
    let (ours, theirs) = figures.split_at(2);
    heading(&["system", "transactions/s", "÷ PostgreSQL", "÷ PostgreSQL with an array"]);
    for (name, rate) in [("Heirlock", &ours[1]), ("Heirlock, through `Client::lock_all`", &ours[0])]
    {
        let ratios = [0, 1].map(|it| theirs.get(it).map(|it| rate.over(it).to_string()));
        row(name, [rate.to_string()].into_iter().chain(ratios.map(Option::unwrap_or_default)));
    }
    for (name, rate) in ["PostgreSQL", "PostgreSQL with an array"].into_iter().zip(theirs) {
        row(name, [rate.to_string(), String::new(), String::new()]);
    }
    Ok(())
}

fn rate<T: Terminal>(server: &Server, time: Duration) -> Result<f64> {
    server.during(|| tpcc::run::<T>(&server.socket, time))
}

/// A task for each `Client`. They and the clients' own threads share the generator's core.
fn lock_all(server: &Server, time: Duration) -> Result<f64> {
    let connect = |_| Client::builder(server.address.to_string()).cache_capacity(0).connect();
    let clients = (0..CLIENTS).map(connect).collect::<Result<Vec<_>, _>>()?;
    let started = Instant::now();
    let task = |client: Client| async move {
        let (mut random, mut locks, mut ended) = (fastrand::Rng::new(), Vec::new(), 0_u64);
        while started.elapsed() < WARM_UP + time {
            pattern::draw(WAREHOUSES, &mut random, &mut locks);
            let wanted = locks.iter().map(|&(number, mode)| (LockId::pair(0, number), mode));
            drop(client.lock_all(wanted).await?);
            ended += u64::from((WARM_UP..WARM_UP + time).contains(&started.elapsed()));
        }
        client.close().await?;
        anyhow::Ok(ended)
    };
    let counts = tokio::runtime::Builder::new_current_thread()
        .build()?
        .block_on(async { clients.into_iter().map(task).collect::<JoinSet<_>>().join_all().await });
    Ok(counts.into_iter().sum::<Result<u64>>()? as f64 / time.as_secs_f64())
}

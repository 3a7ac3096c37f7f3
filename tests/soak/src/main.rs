//! A soak test on real processes. It knows the product only by its command line and by NBD.

mod cluster;
mod fault;
mod ledger;
mod nbd;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, ensure};
use clap::Parser;
use fastrand::Rng;
use heirlock_soak::wait::Waiter;

use cluster::{Cluster, NODES};
use fault::Fault;
use workload::{VOLUME_BYTES, Workload};

/// Through each node. It is more than can have been in flight, and leaves stripes dirty.
const WRITES_PER_PHASE: u64 = 20;
const INTERRUPTED: u8 = 130;

/// Writes through three cache nodes while they and the lock server are killed, stopped and
/// restarted. Fails if a read misses an acknowledged write, or a request gets an error.
#[derive(Parser)]
#[command(name = "scripts/soak", bin_name = "scripts/soak")]
struct Args {
    /// Decides the faults and the requests, but not their timing [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// How many faults to inflict
    #[arg(long, value_name = "N", default_value_t = 200)]
    faults: u32,

    /// The nodes' lease. Outages last up to three; a busy machine needs a longer one
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = lease)]
    lease: Duration,

    /// The program to test [default: the `heirlock` beside this program]
    #[arg(long, value_name = "FILE")]
    heirlock: Option<PathBuf>,
}

fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let waiter = Waiter::catching_signals()?;
    let directory = tempfile::Builder::new().prefix("heirlock-soak-").tempdir()?;
    println!("seed {seed}, {} faults, in {}", args.faults, directory.path().display());
    match soak(&args, Rng::with_seed(seed), directory.path(), &waiter) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(_) if waiter.is_interrupted() => Ok(INTERRUPTED.into()),
        Err(error) => {
            eprintln!("FAILED with seed {seed}: {error:#}");
            eprintln!("the logs and the volume are in {}", directory.keep().display());
            Ok(ExitCode::FAILURE)
        }
    }
}

fn soak(args: &Args, mut rng: Rng, directory: &Path, waiter: &Waiter) -> anyhow::Result<()> {
    let began = Instant::now();
    let program = args.heirlock.clone().unwrap_or(env::current_exe()?.with_file_name("heirlock"));
    let mut cluster = Cluster::start(&program, directory, VOLUME_BYTES, args.lease)
        .with_context(|| format!("starting {}", program.display()))?;
    let workload = Workload::new(cluster.nbd_addresses, waiter.clone());
    let clients = workload.start_clients(&mut rng);
    let tally = || {
        let (writes, reads) = (workload.writes().iter().sum::<u64>(), workload.reads());
        format!("{}s, {writes} writes, {reads} reads", began.elapsed().as_secs())
    };

    for number in 1..=args.faults {
        workload.await_writes(WRITES_PER_PHASE)?;
        cluster.await_health(waiter)?;
        let fault = Fault::draw(&mut rng, args.lease);
        println!("fault {number}/{} ({}): {fault}", args.faults, tally());
        fault.inflict(&mut cluster, waiter)?;
        // Until every node has written again, the server may still show the health of before.
        workload.await_writes(WRITES_PER_PHASE)?;
        cluster.await_health(waiter)?;
        workload.sweep(rng.usize(..NODES))?;
    }

    workload.stop_clients(&clients)?;
    (0..NODES).try_for_each(|node| workload.sweep(node))?;
    cluster.nodes.iter_mut().try_for_each(|node| node.terminate(waiter))?;
    workload.check_image(&fs::read(&cluster.volume)?).context("in the store's file")?;
    println!("passed ({}): no acknowledged write was lost", tally());
    Ok(())
}

fn lease(text: &str) -> anyhow::Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    // The longest fault must end well within the clients' patience.
    ensure!((50..=5000).contains(&lease.as_millis()), "it must be from 50ms to 5s");
    Ok(lease)
}

//! A failover drill: real servers on a real etcd, with every process on a host of its own.

mod cache;
mod check;
mod client;
mod cluster;
mod etcd;
mod fault;
mod history;
mod load;
mod network;
mod run;
mod sandbox;
mod servers;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use heirlock_soak::wait::Waiter;

const INTERRUPTED: u8 = 130;

/// Kills, stops and partitions two lock servers and their etcd under load. Fails if holds
/// conflict, a token goes back, a client is lost without cause, or granting does not resume.
#[derive(Parser)]
#[command(name = "scripts/drill", bin_name = "scripts/drill")]
struct Args {
    /// Decides the faults and the requests, but not their timing [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// How many faults to inflict. The first eight are one of each kind
    #[arg(long, value_name = "N", default_value_t = 100)]
    faults: usize,

    /// The program to test, with the etcd feature [default: the `heirlock` beside this program]
    #[arg(long, env = "HEIRLOCK_BINARY", value_name = "FILE")]
    heirlock: Option<PathBuf>,

    #[command(subcommand)]
    part: Option<Part>,
}

/// What this program starts itself as.
#[derive(Subcommand)]
enum Part {
    #[command(hide = true)]
    Sandboxed { seed: u64, faults: usize, heirlock: PathBuf },
    #[command(hide = true)]
    Client { index: usize, seed: u64, servers: String },
}

fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    match args.part {
        None => return supervise(args),
        Some(Part::Sandboxed { seed, faults, heirlock }) => {
            if let Err(error) =
                sandbox::settle_in().and_then(|()| run::run(seed, faults, &heirlock))
            {
                eprintln!("{error:#}");
                return Ok(ExitCode::FAILURE);
            }
        }
        Some(Part::Client { index, seed, servers }) => client::run(index, seed, &servers)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn supervise(args: Args) -> anyhow::Result<ExitCode> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let program = args.heirlock.unwrap_or(env::current_exe()?.with_file_name("heirlock"));
    let program = program.canonicalize().with_context(|| program.display().to_string())?;
    let waiter = Waiter::catching_signals()?;
    let directory = tempfile::Builder::new().prefix("heirlock-drill-").tempdir()?;
    println!("seed {seed}, {} faults, in {}", args.faults, directory.path().display());

    let mut command = sandbox::command(directory.path())?;
    command.arg("sandboxed").arg(seed.to_string()).arg(args.faults.to_string()).arg(program);
    if sandbox::run(command, &waiter)?.success() {
        Ok(ExitCode::SUCCESS)
    } else if waiter.is_interrupted() {
        Ok(INTERRUPTED.into())
    } else {
        eprintln!("FAILED with seed {seed}");
        eprintln!("the logs and the histories are in {}", directory.keep().display());
        Ok(ExitCode::FAILURE)
    }
}

//! Runs real processes under seeded faults, and checks what their clients saw.
//!
//! The program starts itself again in a sandbox, where a scenario runs and any panic fails it.

mod daemon;
mod drill;
mod network;
mod sandbox;
mod scenario;
mod soak;
mod spaces;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use fastrand::Rng;
use heirlock_harness::Binary;

const INTERRUPTED: u8 = 130;

/// Runs real processes under faults. A failed run keeps its logs, and says where.
#[derive(Parser)]
#[command(name = "scripts/faults", bin_name = "scripts/faults")]
struct Args {
    /// Decides the faults and the requests, but not their timing [default: a random one]
    #[arg(long, global = true, value_name = "N")]
    seed: Option<u64>,

    /// How many faults to inflict [default: 200 in the soak, 100 in the others]
    #[arg(long, global = true, value_name = "N")]
    faults: Option<usize>,

    /// The program to test [default: the `heirlock` beside this program]
    #[arg(long, global = true, env = "HEIRLOCK_BINARY", value_name = "FILE")]
    heirlock: Option<PathBuf>,

    /// This is the sandbox, and is to work in that directory
    #[arg(long, hide = true)]
    sandboxed: Option<PathBuf>,

    #[command(subcommand)]
    part: Part,
}

#[derive(Subcommand)]
enum Part {
    /// Writes through three cache nodes while they, the store and the lock server are killed, stopped
    /// and cut off. Fails on a wrong byte, or on an error unless both copies of some write were lost
    Soak(soak::Options),

    /// Kills, stops and partitions two lock servers and their etcd under load. Fails if holds
    /// conflict, a token goes back, a client is lost without cause, or granting does not resume
    Drill(drill::Options),

    /// Moves five spaces between three servers, and drains, kills and stops those. Fails as the drill
    /// does, in any space, or if a planned move needs a grace, or a fault moves another's space
    Spaces(spaces::Options),

    #[command(hide = true)]
    DrillClient(drill::client::Options),
}

fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    if let Part::DrillClient(options) = args.part {
        return drill::client::run(options).map(|()| ExitCode::SUCCESS);
    }
    let binary = args.heirlock.map_or_else(Binary::built, Binary::at);
    let Some(directory) = args.sandboxed else { return supervise(args.seed) };
    sandbox::settle_in(&directory);
    let rng = Rng::with_seed(args.seed.expect("the supervisor names one"));
    match args.part {
        Part::Soak(options) => soak::run(&binary, rng, args.faults.unwrap_or(200), options),
        Part::Drill(options) => drill::run(&binary, rng, args.faults.unwrap_or(100), options),
        Part::Spaces(options) => spaces::run(&binary, rng, args.faults.unwrap_or(100), options),
        Part::DrillClient(_) => unreachable!(),
    }
    Ok(ExitCode::SUCCESS)
}

fn supervise(given_seed: Option<u64>) -> anyhow::Result<ExitCode> {
    let seed = given_seed.unwrap_or_else(|| fastrand::u32(..).into());
    let directory = tempfile::Builder::new().prefix("heirlock-faults-").tempdir()?;
    println!("seed {seed}, in {}", directory.path().display());

    let mut command = sandbox::command()?;
    command.arg("--sandboxed").arg(directory.path()).args(env::args_os().skip(1));
    command.args(given_seed.is_none().then(|| format!("--seed={seed}")));
    Ok(match sandbox::run(command)? {
        None => INTERRUPTED.into(),
        Some(status) if status.success() => ExitCode::SUCCESS,
        Some(_) => {
            eprintln!("FAILED with seed {seed}; its files are in {}", directory.keep().display());
            ExitCode::FAILURE
        }
    })
}

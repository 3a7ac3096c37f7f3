//! Measures Heirlock beside its floor and its peers. `docs/performance.md` has the method.

mod chart;
mod dialect;
mod drive;
mod etcd;
mod floor;
mod rounds;
mod sections;
mod server;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SERVER_CORE: usize = 0;
const GENERATOR_CORE: usize = 1;

/// Starts each system on core 0 and drives it from core 1, in interleaved rounds. Prints medians
/// with their range, and each target with its ratio.
#[derive(Parser)]
#[command(name = "scripts/compare")]
struct Args {
    /// What to measure [default: everything]
    sections: Vec<Section>,

    /// How often to measure each figure
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// For how long each time
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    time: Duration,

    /// Draw the charts in this directory
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,

    /// Be the echo server, on this port
    #[arg(long, hide = true)]
    floor: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Round trips and throughput, by connections × requests in flight
    Shapes,
    /// Latency at fixed rates
    Load,
    /// Throughput and memory with 1 M and 10 M locks held
    Size,
    /// Hand-offs and failovers
    Recovery,
    /// A shard's longest turn
    Turns,
    /// The client library
    Client,
    /// Cache lines that two shards both change
    Sharing,
    /// What scraping the metrics costs
    Metrics,
    /// Standby servers on etcd
    Failover,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(port) = args.floor {
        return floor::serve(port);
    }
    let core = core_affinity::CoreId { id: GENERATOR_CORE };
    ensure!(core_affinity::set_for_current(core), "this needs cores 0 and 1");
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;

    let is_wanted =
        |section: &&Section| args.sections.is_empty() || args.sections.contains(section);
    Section::value_variants().iter().filter(is_wanted).try_for_each(|section| match section {
        Section::Shapes => sections::shapes::run(&args),
        Section::Load => sections::load::run(&args),
        Section::Size => sections::size::run(&args),
        Section::Recovery => sections::recovery::run(&args),
        Section::Turns => sections::turns::run(&args),
        Section::Client => sections::client::run(&args),
        Section::Metrics => sections::metrics::run(&args),
        Section::Failover => sections::failover::run(&args),
        Section::Sharing => sections::sharing::run(),
    })
}

//! Measures Heirlock beside its floor and its peers. `docs/performance.md` has the method.

mod chart;
mod contend;
mod crowd;
mod dialect;
mod drive;
mod etcd;
mod floor;
#[path = "../../../src/bin/heirlock/load/gaps.rs"]
mod gaps;
mod pipe;
mod rounds;
mod sections;
mod server;
mod session;
mod share;
mod tenants;
mod tpcc;
mod writers;

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use heirlock_harness::Binary;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::server::{BINARY, System, VALKEY};

const SERVER_CORE: usize = 0;
const GENERATOR_CORE: usize = 1;

/// Starts each system on core 0 and drives it from core 1, in interleaved rounds. Prints medians
/// with their range, as Markdown tables.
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

    /// The binary to measure [default: this checkout's]
    #[arg(long, value_name = "PATH")]
    heirlock: Option<PathBuf>,

    /// Where `cache` keeps its volumes, which must be on a disk
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    disk: PathBuf,

    /// Leave out Redis, Valkey, PostgreSQL and etcd as peers
    #[arg(long)]
    no_peers: bool,

    /// How many locks are held in `succession`
    #[arg(long, hide = true, default_value_t = 1_000_000)]
    held: u64,

    /// Be the echo server, on this address or Unix socket
    #[arg(long, hide = true)]
    floor: Option<String>,
}

impl Args {
    /// Those of a section's peers that are to be measured.
    fn peers(&self, peers: &[System]) -> Vec<System> {
        let path = env::var_os("PATH").unwrap_or_default();
        let has_valkey = env::split_paths(&path).any(|directory| directory.join(VALKEY).is_file());
        let is_wanted = |&peer: &System| !self.no_peers && (peer != System::Valkey || has_valkey);
        peers.iter().copied().filter(is_wanted).collect()
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Round trips and throughput, by connections × requests in flight
    Shapes,
    /// Round trips and throughput on a Unix socket
    Unix,
    /// Round trips and throughput with TLS
    Encryption,
    /// Latency at fixed rates
    Load,
    /// Throughput and memory with 1 M and 10 M locks held
    Size,
    /// Throughput on shared and contended locks
    Shared,
    /// Memory for shared locks
    Memory,
    /// Throughput and memory on byte ranges, and writers of one file
    Ranges,
    /// Transactions on TPC-C's lock pattern
    Tpcc,
    /// A hand-off's cost, by the length of the queue
    Queue,
    /// Hand-offs and recoveries
    Recovery,
    /// A failed writer's hand-over beside many shared locks
    Failure,
    /// The grace after a restart
    Restart,
    /// A shard's longest turn
    Turns,
    /// The client library
    Client,
    /// Cache lines that two shards both change
    CacheLines,
    /// What scraping the metrics costs
    Metrics,
    /// A crash with a standby on etcd
    Failover,
    /// Passing the table on, and what --replicate costs
    Succession,
    /// Spaces beside each other, and spread over three servers
    Spaces,
    /// The cache node under fio, beside qemu-nbd
    Cache,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(place) = &args.floor {
        return floor::serve(place);
    }
    if let Some(path) = &args.heirlock {
        ensure!(path.is_file(), "--heirlock: there is no file {}", path.display());
        BINARY.get_or_init(|| Binary::at(path));
    }
    let core = core_affinity::CoreId { id: GENERATOR_CORE };
    ensure!(core_affinity::set_for_current(core), "this needs cores 0 and 1");
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;

    let is_wanted =
        |section: &&Section| args.sections.is_empty() || args.sections.contains(section);
    Section::value_variants().iter().filter(is_wanted).try_for_each(|section| match section {
        Section::Shapes => sections::shapes::run(&args),
        Section::Unix => sections::unix::run(&args),
        Section::Encryption => sections::encryption::run(&args),
        Section::Load => sections::load::run(&args),
        Section::Size => sections::size::run(&args),
        Section::Shared => sections::shared::run(&args),
        Section::Memory => sections::memory::run(),
        Section::Ranges => sections::ranges::run(&args),
        Section::Tpcc => sections::tpcc::run(&args),
        Section::Queue => sections::queue::run(&args),
        Section::Recovery => sections::recovery::run(&args),
        Section::Failure => sections::failure::run(&args),
        Section::Restart => sections::restart::run(&args),
        Section::Turns => sections::turns::run(&args),
        Section::Client => sections::client::run(&args),
        Section::Metrics => sections::metrics::run(&args),
        Section::Failover => sections::failover::run(&args),
        Section::Succession => sections::succession::run(&args),
        Section::Spaces => sections::spaces::run(&args),
        Section::Cache => sections::cache::run(&args),
        Section::CacheLines => sections::cache_lines::run(),
    })
}

//! `heirlock bench`: how many locks a server grants and releases, and how fast.

mod progress;
mod report;

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::builder::RangedU64ValueParser;
use heirlock::internals::model::limits::{
    LOCKS_PER_SESSION_MAX, RANGES_PER_LOCK_MAX, SESSIONS_MAX,
};
use heirlock::{Error, LockId};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::options::{Shared, duration};
use crate::load::{self, Failover, Gaps, Plan, Scenario, Spread};
use progress::Progress;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Workload {
    /// Pairs on whole locks
    Locks,
    /// Pairs on ranges of one lock, between those that --held takes
    Ranges,
    /// Transactions with TPC-C's lock pattern, one at a time on each session
    Tpcc,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to ask for
    #[arg(long, value_name = "NAME", default_value = "locks")]
    workload: Workload,

    /// Warehouses of --workload tpcc, with 121 locks each [default: 1200]
    #[arg(long, value_name = "N", value_parser = up_to::<u64>(1 << 20))]
    warehouses: Option<u64>,

    /// Sessions [default: 4, or 64 with --workload tpcc]
    #[arg(long, value_name = "N", value_parser = up_to::<usize>(SESSIONS_MAX))]
    connections: Option<usize>,

    /// Requests in flight on each session; with --rate, at most [default: 64]
    #[arg(long, value_name = "N", value_parser = up_to::<usize>(65_536))]
    depth: Option<usize>,

    /// Threads that share the sessions. Each keeps a core busy
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to::<usize>(256))]
    threads: usize,

    /// How long to measure
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = some_time)]
    duration: Duration,

    /// Start this many pairs a second, and time each from when it was due [default: closed loop]
    #[arg(long, value_name = "N", value_parser = within(0.001..=1e9))]
    rate: Option<f64>,

    /// Draw from this many locks [default: a fresh random id for each pair]
    #[arg(long, value_name = "N", value_parser = up_to::<u64>(1 << 30))]
    keys: Option<u64>,

    /// Draw the keys by Zipf's law with this exponent, such as 0.99 [default: uniformly]
    #[arg(long, value_name = "EXPONENT", requires = "keys", value_parser = within(0.0..=10.0))]
    zipf: Option<f64>,

    /// The share of requests that are for PR and not EX
    #[arg(long, value_name = "PERCENT", default_value_t = 0.0, value_parser = within(0.0..=100.0))]
    shared: f64,

    /// Other locks, taken first and kept throughout; with --workload ranges, ranges of its lock
    #[arg(long, value_name = "N", default_value_t = 0)]
    held: u64,

    /// Instead of pairs, have two sessions pass one lock to and fro
    #[arg(long, conflicts_with_all = ["connections", "depth", "threads", "rate", "keys", "shared", "failover"])]
    handoff: bool,

    /// Meanwhile, have a node with this many locks fail again and again, and its backup inherit
    #[arg(long, value_name = "LOCKS", value_parser = up_to::<u64>(LOCKS_PER_SESSION_MAX))]
    failover: Option<u64>,

    /// Claims that the backup has in flight
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to::<u64>(65_536))]
    claim_depth: u64,

    /// The lease of each measuring session
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration)]
    lease: Duration,

    /// Write the latencies here, as an HdrHistogram interval log in nanoseconds
    #[arg(long, value_name = "FILE")]
    hdr_log: Option<PathBuf>,
}

fn up_to<T: TryFrom<u64> + Clone + Send + Sync>(most: usize) -> RangedU64ValueParser<T> {
    (1..=most as u64).into()
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or(format!("use a number from {} to {}", range.start(), range.end()))
    }
}

fn some_time(text: &str) -> Result<Duration, String> {
    let time = duration(text)?;
    if time.is_zero() { Err("nothing can be measured in no time; try 5s".into()) } else { Ok(time) }
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let plan = args.plan(shared)?;
    let interrupted = interruption()?;
    let totals =
        load::run(&plan, &interrupted, &mut Progress::new(&plan, args.hdr_log.as_deref())?)?;
    let text =
        if shared.json { report::json(&plan, &totals) } else { report::table(&plan, &totals) };
    writeln!(io::stdout(), "{text}")?;
    if let Some(first) = totals.first_error {
        bail!("{} errors spoil these figures; the first: {first}", totals.errors);
    }
    ensure!(totals.pairs > 0, "interrupted before a pair was completed");
    Ok(())
}

impl Args {
    fn plan(&self, shared: &Shared) -> Result<Plan, Error> {
        let Self { threads, duration, rate, held, .. } = *self;
        self.check_workload()?;
        let (connections, depth) = match self.workload {
            _ if self.handoff => (2, 1),
            Workload::Tpcc => (self.connections.unwrap_or(load::CLIENTS), 1),
            _ => (self.connections.unwrap_or(4), self.depth.unwrap_or(64)),
        };
        let ranges = held.saturating_add(connections as u64 * depth as u64);
        if self.workload == Workload::Ranges && ranges > RANGES_PER_LOCK_MAX as u64 {
            return Err(Error::Config(format!(
                "a lock has at most {RANGES_PER_LOCK_MAX} ranges; lower --held, or the requests in flight"
            )));
        }
        if threads > connections {
            return Err(Error::Config("each thread needs a session; raise --connections".into()));
        }
        if self.keys.is_some_and(|keys| keys < depth as u64) {
            return Err(Error::Config(
                "a session has one request per lock; lower --depth to --keys".into(),
            ));
        }
        let warehouses = self.warehouses.unwrap_or(load::WAREHOUSES);
        let scenario = match self.failover {
            Some(orphans) => Scenario::Failover(Failover { orphans, depth: self.claim_depth }),
            None if self.handoff => Scenario::Handoff,
            None if self.workload == Workload::Tpcc => Scenario::Tpcc(warehouses),
            None => Scenario::Pairs,
        };
        let spread = match (self.keys, self.zipf) {
            (None, _) => match self.workload {
                Workload::Locks => Spread::Fresh,
                Workload::Ranges => {
                    Spread::Ranges(Gaps::new(LockId::new(fastrand::u128(..)), held))
                }
                Workload::Tpcc => Spread::Uniform(warehouses * load::LOCKS_PER_WAREHOUSE),
            },
            (Some(keys), None) => Spread::Uniform(keys),
            (Some(keys), Some(exponent)) => Spread::Zipf(keys, exponent),
        };
        let (config, shared) = (shared.config()?.lease(self.lease), self.shared / 100.0);
        Ok(Plan {
            config,
            scenario,
            threads,
            connections,
            depth,
            rate,
            spread,
            shared,
            duration,
            held,
        })
    }

    /// Refuses a flag that the workload would ignore.
    fn check_workload(&self) -> Result<(), Error> {
        let (is_locks, is_tpcc) =
            (self.workload == Workload::Locks, self.workload == Workload::Tpcc);
        let flags = [
            ("--warehouses", self.warehouses.is_some() && !is_tpcc, "tpcc"),
            ("--keys", self.keys.is_some() && !is_locks, "locks"),
            ("--handoff", self.handoff && !is_locks, "locks"),
            ("--failover", self.failover.is_some() && !is_locks, "locks"),
            ("--depth", self.depth.is_some() && is_tpcc, "locks or ranges"),
            ("--rate", self.rate.is_some() && is_tpcc, "locks or ranges"),
            ("--shared", self.shared > 0.0 && is_tpcc, "locks or ranges"),
        ];
        flags.iter().find(|(_, is_misplaced, _)| *is_misplaced).map_or(Ok(()), |(flag, _, home)| {
            Err(Error::Config(format!("{flag} is only for --workload {home}")))
        })
    }
}

/// The first signal ends the run early and cleanly; a second one kills.
fn interruption() -> io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&interrupted))?;
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    Ok(interrupted)
}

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
use heirlock::Error;
use heirlock::internals::model::limits::{LOCKS_PER_SESSION_MAX, SESSIONS_MAX};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::options::{Shared, duration};
use crate::load::{self, Failover, Plan, Scenario, Spread};
use progress::Progress;

#[derive(clap::Args)]
pub struct Args {
    /// Sessions
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = up_to::<usize>(SESSIONS_MAX))]
    connections: usize,

    /// Requests in flight on each session; with --rate, at most
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to::<usize>(65_536))]
    depth: usize,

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

    /// Other locks, taken first and kept throughout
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
        let (connections, depth) =
            if self.handoff { (2, 1) } else { (self.connections, self.depth) };
        if threads > connections {
            return Err(Error::Config("each thread needs a session; raise --connections".into()));
        }
        if self.keys.is_some_and(|keys| keys < depth as u64) {
            return Err(Error::Config(
                "a session has one request per lock; lower --depth to --keys".into(),
            ));
        }
        let scenario = match self.failover {
            Some(orphans) => Scenario::Failover(Failover { orphans, depth: self.claim_depth }),
            None if self.handoff => Scenario::Handoff,
            None => Scenario::Pairs,
        };
        let spread = match (self.keys, self.zipf) {
            (None, _) => Spread::Fresh,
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

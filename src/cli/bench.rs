//! `heirlock bench`: how many locks a server grants and releases, and how fast.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::builder::RangedU64ValueParser;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::options::{Shared, duration};
use crate::load::{self, Plan, Tally};

#[derive(clap::Args)]
pub struct Args {
    /// Sessions
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = up_to(4096))]
    connections: usize,

    /// Requests in flight on each session
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(65_536))]
    depth: usize,

    /// How long to measure
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = some_time)]
    duration: Duration,

    /// Other locks, taken first and kept throughout
    #[arg(long, value_name = "N", default_value_t = 0)]
    held: u64,

    /// The lease of each measuring session
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration)]
    lease: Duration,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn some_time(text: &str) -> Result<Duration, String> {
    let time = duration(text)?;
    if time.is_zero() { Err("nothing can be measured in no time; try 5s".into()) } else { Ok(time) }
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let Args { connections, depth, duration, held, lease } = args;
    let plan = Plan { servers: &shared.server, connections, depth, duration, held, lease };
    let interrupted = interruption()?;
    let tally = load::run(&plan, &interrupted)?;
    let text = if shared.json { to_json(&plan, &tally) } else { to_table(&plan, &tally) };
    writeln!(io::stdout(), "{text}")?;
    if let Some(first) = tally.first_error() {
        bail!("{} errors spoil these figures; the first: {first}", tally.errors());
    }
    ensure!(tally.pairs > 0, "no pair was completed; measure for longer");
    Ok(())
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

fn to_json(plan: &Plan<'_>, tally: &Tally) -> String {
    let object = json!({
        "connections": plan.connections,
        "depth": plan.depth,
        "held": plan.held,
        "seconds": tally.elapsed.as_secs_f64(),
        "pairs": tally.pairs,
        "pairs_per_sec": tally.pairs_per_second(),
        "p50_us": tally.latency_microseconds(0.5),
        "p99_us": tally.latency_microseconds(0.99),
        "p999_us": tally.latency_microseconds(0.999),
        "max_us": tally.latency_microseconds(1.0),
        "errors": tally.errors(),
    });
    object.to_string()
}

fn to_table(plan: &Plan<'_>, tally: &Tally) -> String {
    let Plan { connections, depth, held, .. } = plan;
    let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(|it| tally.latency_microseconds(it));
    format!(
        "load     {connections} connections × {depth} in flight, {held} other locks held\n\
         pairs    {} a second ({} in {:.2?})\n\
         latency  p50 {p50:.1} µs, p99 {p99:.1} µs, p99.9 {p999:.1} µs, max {max:.1} µs\n\
         errors   {}",
        tally.pairs_per_second(),
        tally.pairs,
        tally.elapsed,
        tally.errors(),
    )
}

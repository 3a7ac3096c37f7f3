//! Runs seeds until a count or a time is reached, or replays one with its trace.

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use heirlock_sim::{Scenario, Tally, Violation, simulate};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Heirlock's deterministic simulator.
#[derive(Parser)]
#[command(name = "simulate")]
struct Args {
    /// Replay this seed and print its trace
    #[arg(long, conflicts_with_all = ["time", "seeds", "from"])]
    seed: Option<u64>,
    /// Stop after this long [default: 1m, or no limit with --seeds]
    #[arg(long, value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Stop after this many seeds
    #[arg(long)]
    seeds: Option<u64>,
    /// The first seed [default: a random one]
    #[arg(long)]
    from: Option<u64>,
    /// Have the nodes write overlapping ranges
    #[arg(long)]
    ranges: bool,
    /// How many seeds to run at once [default: one per core]
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
}

impl Args {
    fn scenario(&self, seed: u64) -> Scenario {
        if self.ranges { Scenario::draw(seed).with_ranges() } else { Scenario::draw(seed) }
    }
}

struct Progress {
    tally: Tally,
    failure: Option<(u64, Violation)>,
    reported_at: Instant,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let failure = match args.seed {
        Some(seed) => {
            let outcome = simulate(args.scenario(seed), true);
            print!("{}", outcome.trace);
            outcome.result.err().map(|violation| (seed, violation))
        }
        None => search(&args),
    };
    let Some((seed, violation)) = failure else { return ExitCode::SUCCESS };
    let ranges = if args.ranges { " --ranges" } else { "" };
    println!(
        "seed {seed} breaks {violation}\nreplay it with: scripts/simulate{ranges} --seed {seed}"
    );
    ExitCode::FAILURE
}

fn search(args: &Args) -> Option<(u64, Violation)> {
    let first = args.from.unwrap_or_else(|| fastrand::u64(..1 << 48));
    let count = args.seeds.unwrap_or(u64::MAX);
    let default_time = args.seeds.map_or(Duration::from_secs(60), |_| Duration::MAX);
    let time = args.time.unwrap_or(default_time);
    let threads = args.threads.or(std::thread::available_parallelism().ok()).map_or(1, Into::into);
    let (started, taken) = (Instant::now(), AtomicU64::new(0));
    let progress =
        Mutex::new(Progress { tally: Tally::default(), failure: None, reported_at: started });
    let work = || {
        while let index = taken.fetch_add(1, Ordering::Relaxed)
            && index < count
            && started.elapsed() < time
        {
            let seed = first.wrapping_add(index);
            let outcome = simulate(args.scenario(seed), false);
            let progress = &mut *progress.lock().expect("a run's panic is caught");
            progress.tally.add(&outcome.tally);
            progress.failure =
                progress.failure.take().or(outcome.result.err().map(|it| (seed, it)));
            if progress.failure.is_some() {
                break;
            }
            if progress.reported_at.elapsed() >= PROGRESS_INTERVAL {
                progress.reported_at = Instant::now();
                let (seconds, runs) = (started.elapsed().as_secs(), progress.tally.runs);
                eprintln!("{seconds:>6} s: {runs} seeds clean");
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let Progress { tally, failure, .. } = progress.into_inner().expect("a run's panic is caught");
    let took = started.elapsed();
    println!("{} seeds from {first} in {took:.0?}. Runs in which:\n{tally}", tally.runs);
    failure
}

mod sample;
mod terminal;
mod view;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use heirlock::Error;

use super::options::{self, Shared};
use sample::Sampler;

/// Each sample costs every shard a little.
const INTERVAL_MIN: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The time between samples, over which the rates are taken
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = options::duration)]
    interval: Duration,

    /// Print this many samples and exit [default: 1, unless it fills a terminal]
    #[arg(long, value_name = "N")]
    count: Option<usize>,
}

pub fn run(shared: Shared, Args { interval, count }: Args) -> anyhow::Result<()> {
    if interval < INTERVAL_MIN {
        return Err(Error::Config(format!("--interval must be at least {INTERVAL_MIN:?}")).into());
    }
    if count.is_none() && !shared.json && io::stdout().is_terminal() {
        return terminal::watch(shared, interval);
    }
    let mut sampler = Sampler::new(&shared);
    // The first rates are counted from this one.
    sampler.take()?;
    for _ in 0..count.unwrap_or(1) {
        std::thread::sleep(interval);
        let sample = sampler.take()?;
        let text = match shared.json {
            true => serde_json::to_string(&sample)?,
            false => view::lines(&sample, usize::MAX, usize::MAX)
                .iter()
                .map(|it| format!("{}\n", it.text))
                .collect(),
        };
        writeln!(io::stdout(), "{text}")?;
    }
    Ok(())
}

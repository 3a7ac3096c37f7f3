//! What `bench` shows and writes while it runs.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::load::{Interval, Observer, Plan, Totals};

/// The bar shows only if standard error is a terminal.
pub struct Progress {
    bar: ProgressBar,
    held: u64,
    things: &'static str,
    duration: Duration,
    log: Option<File>,
    has_logged: bool,
}

impl Progress {
    pub fn new(plan: &Plan, log: Option<&Path>) -> Result<Self> {
        let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
        let style = ProgressStyle::with_template("{bar:30} {percent:>3} % {wide_msg}")?;
        Ok(Self {
            log: log.map(create).transpose()?,
            has_logged: false,
            bar: ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear),
            held: plan.held,
            things: super::report::things_held(plan),
            duration: plan.duration,
        })
    }

    fn show(&self, done: f64, message: String) {
        self.bar.set_position((1000.0 * done) as u64);
        self.bar.set_message(message);
    }
}

impl Observer for Progress {
    fn holding(&mut self, locks: u64) {
        self.show(locks as f64 / self.held as f64, format!("taking {} {}", self.held, self.things));
    }

    fn measuring(&mut self, elapsed: Duration, so_far: &Totals) {
        let message = match so_far.pairs {
            0 => "measuring".into(),
            _ => format!("p99 {:.1} µs", so_far.latencies.microseconds(0.99)),
        };
        self.show(elapsed.div_duration_f64(self.duration), message);
    }

    fn interval(&mut self, interval: &Interval) -> Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        let (mut lines, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut builder = IntervalLogWriterBuilder::new();
        if !std::mem::replace(&mut self.has_logged, true) {
            let started = SystemTime::now() - interval.end;
            builder
                .add_comment("Latencies in nanoseconds")
                .with_start_time(started)
                .with_base_time(started);
        }
        let mut writer = builder.begin_log_with(&mut lines, &mut serializer)?;
        let length = interval.end - interval.start;
        writer.write_histogram(&interval.latencies.0, interval.start, length, None)?;
        log.write_all(&lines).context("cannot write the --hdr-log")
    }
}

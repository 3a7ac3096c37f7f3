//! Logs, on standard error.

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Lines that may wait for a slow standard error. Later ones are dropped, since a log that
/// blocked the control thread would cost sessions their leases.
const LINES_QUEUED_MAX: usize = 8192;

#[derive(clap::Args)]
#[group(id = "logging")]
pub struct Args {
    /// How log lines are written
    #[arg(long, env = "HEIRLOCK_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: Format,

    /// The least that is logged: error, warn, info or debug
    #[arg(long, env = "HEIRLOCK_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Starts logging. Dropping the result writes out what is still queued.
pub fn start(args: &Args) -> WorkerGuard {
    let queue =
        NonBlockingBuilder::default().buffered_lines_limit(LINES_QUEUED_MAX).thread_name("log");
    let (writer, guard) = queue.finish(std::io::stderr());
    let logs = tracing_subscriber::fmt()
        .with_writer(writer)
        .with_target(false)
        .with_max_level(args.log_level);
    match args.log_format {
        Format::Text => logs.init(),
        Format::Json => logs.json().flatten_event(true).init(),
    }
    guard
}

//! Logs, on standard error.

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Lines that may wait for a slow standard error. Later ones are dropped, since a log that
/// blocked the control thread would cost sessions their leases.
const LINES_QUEUED_MAX: usize = 8192;

/// Starts logging. Dropping the result writes out what is still queued.
pub fn start() -> WorkerGuard {
    let queue =
        NonBlockingBuilder::default().buffered_lines_limit(LINES_QUEUED_MAX).thread_name("log");
    let (writer, guard) = queue.finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(writer).with_target(false).init();
    guard
}

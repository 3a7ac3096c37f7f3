//! The client's log, as lines that Python fetches.

use std::fmt;
use std::sync::OnceLock;

use futures_channel::mpsc::{UnboundedSender, unbounded};
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::local::Local;
use crate::operation::Operation;

/// Further lines are dropped until Python has fetched some.
const LINES_MAX: usize = 1024;

/// One for each process in a line of forks. A list takes no mutex, which a fork could leave locked.
struct Sink {
    lines: Local<UnboundedSender<(u8, String)>>,
    child: OnceLock<Box<Sink>>,
}

static FIRST: OnceLock<Box<Sink>> = OnceLock::new();

/// The [feed](Operation::feed) of `logging` levels and lines, unless this process has it already.
#[pyfunction]
pub fn open_log() -> Option<Operation> {
    let mut place = &FIRST;
    while let Some(sink) = place.get() {
        if sink.lines.get().is_ok() {
            return None;
        }
        place = &sink.child;
    }
    let (sender, receiver) = unbounded();
    place.set(Box::new(Sink { lines: Local::new(sender), child: OnceLock::new() })).ok()?;
    // A forked child has it already.
    let _ = tracing::subscriber::set_global_default(Log);
    Some(Operation::feed(receiver))
}

struct Log;

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let mut words = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => words.insert(0, format!("{value:?}")),
            name => words.push(format!("{name}={value:?}")),
        });
        let mut sinks = std::iter::successors(FIRST.get(), |sink| sink.child.get());
        let lines = sinks.find_map(|sink| sink.lines.get().ok());
        if let Some(lines) = lines.filter(|lines| lines.len() < LINES_MAX) {
            let _ = lines.unbounded_send((level, words.join(" ")));
        }
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

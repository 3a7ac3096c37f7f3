//! What is measured. Each section starts its own servers and prints its own tables.

pub mod cache;
pub mod cache_lines;
pub mod client;
pub mod encryption;
pub mod failover;
pub mod failure;
pub mod load;
pub mod memory;
pub mod metrics;
pub mod queue;
pub mod ranges;
pub mod recovery;
pub mod restart;
pub mod shapes;
pub mod shared;
pub mod size;
pub mod spaces;
pub mod succession;
pub mod tpcc;
pub mod turns;
pub mod unix;

use anyhow::{Context, Result};
use heirlock::{Connection, Event};

/// A number in a report of `heirlock bench`.
fn figure(report: &serde_json::Value, pointer: &str) -> Result<f64> {
    report
        .pointer(pointer)
        .and_then(|it| it.as_f64())
        .with_context(|| format!("no {pointer} in {report}"))
}

fn await_event(connection: &mut Connection, is_awaited: fn(&Event) -> bool) -> Result<()> {
    loop {
        match connection.next_event() {
            Some(event) if is_awaited(&event) => return Ok(()),
            Some(event @ (Event::Lost(_) | Event::Refused { .. })) => anyhow::bail!("{event:?}"),
            Some(_) => {}
            None => connection.poll(None)?,
        }
    }
}

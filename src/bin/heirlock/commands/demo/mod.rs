//! `heirlock demo`: real processes on loopback, a real SIGKILL, and a check of the bytes.

mod cluster;
mod disk;
mod timeline;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::options::Shared;
use crate::reference::STRIPE_BYTES;
use cluster::Cluster;
use disk::Disk;
use timeline::Timeline;

const LEASE: Duration = Duration::from_secs(1);
const OLD: u8 = 0x11;
const NEW: u8 = 0xab;

#[derive(Debug, PartialEq, Eq)]
struct Ending {
    /// What C read; none for an I/O error.
    read: Option<Vec<u8>>,
    stored: Vec<u8>,
}

pub fn run(shared: &Shared) -> Result<()> {
    let interrupt = cluster::Interrupt::watch()?;
    let [old, new] = [OLD, NEW].map(|byte| vec![byte; STRIPE_BYTES]);
    let runs = [
        (
            true,
            "Node A caches a write and mirrors it to its backup, B. Then A is killed, and C reads.",
            Ending { read: Some(new.clone()), stored: new },
            "C read what A had written, though it had never reached the store before A died.",
        ),
        (
            false,
            "The same again, but B does not claim, as with a lock server that has no such thing.",
            Ending { read: None, stored: old },
            "A's write is lost. An ordinary lock server would have let C read the old data in \
             silence; here the lock is marked, so C got an error.",
        ),
    ];
    let mut out = std::io::stdout();
    for (claims, setting, expected, conclusion) in runs {
        if !shared.json {
            writeln!(out, "{setting}\n")?;
        }
        let timeline = Timeline::default();
        let ending = run_once(claims, &timeline, &interrupt);
        let as_expected = ending.as_ref().is_ok_and(|ending| *ending == expected);
        if shared.json {
            timeline.print_json(claims, &mut out)?;
            let check = json!({"event": "check", "claims": claims, "passed": as_expected});
            writeln!(out, "{check}")?;
        } else {
            timeline.print(&mut out)?;
        }
        interrupt.check()?;
        ending?;
        ensure!(as_expected, "the check failed: the bytes are not what they should be");
        if !shared.json {
            writeln!(out, "\nChecked: {conclusion}\n")?;
        }
    }
    Ok(())
}

fn run_once(claims: bool, timeline: &Timeline, interrupt: &cluster::Interrupt) -> Result<Ending> {
    let mut cluster = Cluster::new(timeline, interrupt)?;
    std::fs::write(cluster.volume(), [OLD; STRIPE_BYTES])?;
    // A backup that claims needs no period to end; one that does not is waited for in vain.
    cluster.start_server(if claims { "unlimited" } else { "1s" })?;
    cluster.start_store()?;
    let b = cluster.start_node("B", 2, LEASE * 10, if claims { "" } else { "--no-claim" })?;
    let a = cluster.start_node("A", 1, LEASE, &format!("--backup 2@{}", b.mirror))?;
    let c = cluster.start_node("C", 3, LEASE * 10, "")?;
    cluster.await_condition("A to mirror", || Ok(timeline.has("A", "mirroring")))?;
    let mut reader = Disk::connect(&c.nbd)?;

    timeline.start();
    Disk::connect(&a.nbd)?.write(&[NEW; STRIPE_BYTES])?;
    let stored = std::fs::read(cluster.volume())?;
    timeline.add(
        "A",
        format!("acknowledged {}; the store still has {}", describe(&[NEW]), describe(&stored)),
    );
    ensure!(stored[0] == OLD, "the write reached the store early, so this run shows nothing");
    cluster.kill("A")?;
    timeline.add("A", "killed with SIGKILL".into());

    reader.start_read(STRIPE_BYTES)?;
    cluster.await_condition("C to queue", || cluster.has_waiter())?;
    timeline.add("C", "wants to read; its request is queued".into());
    let read = reader.finish_read(STRIPE_BYTES)?;
    let outcome = read.as_ref().map_or("an I/O error".into(), |bytes| describe(bytes));
    timeline.add("C", format!("granted; its read returns {outcome}"));
    let stored = std::fs::read(cluster.volume())?;
    timeline.add("store", format!("has {}", describe(&stored)));
    // Each log arrives at its own pace.
    let last_lines = [
        ("server", "node A: recovery closed"),
        if claims { ("B", "flushed the copy") } else { ("C", "the stripe is unrecovered") },
    ];
    cluster.await_condition("the logs", || {
        Ok(last_lines.iter().all(|(who, start)| timeline.has(who, start)))
    })?;
    Ok(Ending { read, stored })
}

fn describe(bytes: &[u8]) -> String {
    match bytes.first().filter(|&first| bytes.iter().all(|byte| byte == first)) {
        Some(&NEW) => format!("the new data ({NEW:#04x})"),
        Some(&OLD) => format!("the old data ({OLD:#04x})"),
        _ => "something else".into(),
    }
}

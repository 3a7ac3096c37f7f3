//! What shared locks take in memory, and how much of it comes back.

use std::time::Duration;

use anyhow::Result;

use crate::crowd::Crowd;
use crate::rounds::{brief, heading, row};
use crate::server::System;

const LOCKS: usize = 1_000_000;
const HOLDERS: [usize; 3] = [1, 2, 8];
/// For a server that gives memory back in its spare time.
const REST: Duration = Duration::from_secs(1);

pub fn run() -> Result<()> {
    heading(&["holders of 1 M locks", "bytes a lock", "÷ with 1", "kept after release ÷ peak"]);
    let mut alone = None;
    for holders in HOLDERS {
        let mut crowd = Crowd::start(System::Heirlock, holders)?;
        let idle = crowd.server.resident_bytes()?;
        crowd.share(LOCKS)?;
        let peak = crowd.server.resident_bytes()? - idle;
        crowd.release()?;
        crowd.server.idle(REST);
        let kept = crowd.server.resident_bytes()? - idle;
        let figures = [peak / LOCKS as f64, peak / *alone.get_or_insert(peak), kept / peak];
        row(&holders.to_string(), figures.map(brief));
    }
    Ok(())
}

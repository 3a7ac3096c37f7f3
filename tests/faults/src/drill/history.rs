//! What the clients and the drill record: one JSON value to a line, on one clock.

use std::fs::File;
use std::io::{self, Write};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Nanoseconds since the machine started, which are the same in every network namespace.
pub type Time = u64;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    Pr,
    Ex,
}

/// A client's history is a list of these. It claims no more than the client believed: a hold is
/// stamped after its grant and before its release.
pub type Entry = (Time, Event);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Joined {
        session: u64,
    },
    Trusted {
        until: Time,
    },
    Granted {
        lock: u32,
        mode: Mode,
        token: u64,
        asked: Time,
    },
    Released {
        lock: u32,
    },
    /// A hold is gone or has changed, though its session lives.
    Vanished {
        lock: u32,
    },
    /// The server has said so, or has called a grant `suspect`.
    KnowledgeLost,
    Jeopardy,
    Resumed,
    Lost {
        cause: String,
    },
}

/// One fault. It answers for all that happens until the next is struck.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Episode {
    pub name: String,
    pub struck: Time,
    /// None if the run ended first.
    pub cured: Option<Time>,
    /// The clients that could not reach the active server.
    pub cut_off: Vec<usize>,
    pub no_quorum: bool,
    /// With `--replicate`, for each election: whether the record named a standby as in step.
    pub takeovers: Vec<bool>,
    /// Of the recovery of the node that failed in it.
    pub blind: bool,
    pub lost_knowledge: bool,
}

impl Episode {
    /// Only then may a server have forgotten anything.
    pub fn has_cold_takeover(&self) -> bool {
        self.takeovers.contains(&false)
    }
}

pub fn file_of(space: &str, client: usize) -> String {
    format!("{space}-{client}.history")
}

/// Unbuffered, so that a process that is killed has told everything.
pub fn append(mut file: &File, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    file.write_all(&line)
}

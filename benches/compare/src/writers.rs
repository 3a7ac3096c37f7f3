//! Writers that lock a file piece by piece, each through a `Client` of its own.

use std::collections::HashSet;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use heirlock::{Client, Guard, LockId, Mode};

use crate::server::Server;

const PIECE_BYTES: u64 = 4096;
const FILE_PIECES: u64 = (1 << 30) / PIECE_BYTES;
const STRIDED_WRITERS: u64 = 4;
/// A strided file has a piece for each such part of the time to measure.
const TIME_A_PIECE: Duration = Duration::from_micros(20);

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each has a thread.
    Free,
    /// One thread writes the file in order, so that none can get ahead of the others.
    InTurn,
}

struct Writer {
    client: Client,
    file: LockId,
    is_exact: bool,
}

impl Writer {
    fn lock(&self, piece: u64) -> Result<Guard> {
        let range = piece * PIECE_BYTES..(piece + 1) * PIECE_BYTES;
        let request = self.client.lock(self.file, Mode::Exclusive).range(range);
        Ok(if self.is_exact { request.exact() } else { request }.wait()?)
    }
}

/// The most requests that any makes, as each writes its own part of 1 GiB in order.
pub fn most_requests(server: &Server, count: u64) -> Result<f64> {
    let (before, part) = (answers(server)?, FILE_PIECES / count);
    let grants = with_writers(server, count, false, |writers| {
        together(writers, |index, writer| {
            // Each grant has a token of its own.
            let mut tokens = HashSet::new();
            for piece in index * part..(index + 1) * part {
                let guard = writer.lock(piece)?;
                tokens.insert(guard.token());
                // They share a core, and would otherwise write one after the other.
                thread::yield_now();
            }
            Ok(tokens.len() as u64)
        })
    })?;
    // A request that led to no guard could be anybody's.
    let unseen = (answers(server)? - before).checked_sub(grants.iter().sum());
    let unseen = unseen.context("the server counts fewer grants than there were tokens")?;
    Ok((grants.into_iter().max().unwrap_or(0) + unseen) as f64)
}

/// Pieces a second, until the last writer has ended. Each writes every fourth piece.
pub fn strided(server: &Server, pace: Pace, is_exact: bool, time: Duration) -> Result<f64> {
    let stripes = (time.div_duration_f64(TIME_A_PIECE) as u64 / STRIDED_WRITERS).max(1);
    let write =
        |stripe, index, writer: &Writer| writer.lock(stripe * STRIDED_WRITERS + index).map(drop);
    with_writers(server, STRIDED_WRITERS, is_exact, |writers| {
        let started = Instant::now();
        match pace {
            Pace::Free => {
                together(writers, |index, it| (0..stripes).try_for_each(|n| write(n, index, it)))?;
            }
            Pace::InTurn => (0..stripes).try_for_each(|stripe| {
                (0..).zip(writers).try_for_each(|(index, writer)| write(stripe, index, writer))
            })?,
        }
        Ok((stripes * STRIDED_WRITERS) as f64 / started.elapsed().as_secs_f64())
    })
}

/// New sessions, on a new file.
fn with_writers<T>(
    server: &Server,
    count: u64,
    is_exact: bool,
    measure: impl FnOnce(&[Writer]) -> Result<T>,
) -> Result<T> {
    let file = LockId::new(fastrand::u128(..));
    let join =
        |_| Ok(Writer { client: Client::connect(server.address.to_string())?, file, is_exact });
    let writers = (0..count).map(join).collect::<Result<Vec<_>>>()?;
    let figure = measure(&writers)?;
    writers.iter().try_for_each(|writer| writer.client.close().wait())?;
    Ok(figure)
}

/// On a thread each, from the same instant.
fn together<T: Send>(
    writers: &[Writer],
    write: impl Fn(u64, &Writer) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (start, write) = (&Barrier::new(writers.len()), &write);
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..).zip(writers).map(|(index, writer)| {
            scope.spawn(move || {
                start.wait();
                write(index, writer)
            })
        }));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// The grants and refusals that the shard has counted.
fn answers(server: &Server) -> Result<u64> {
    let top = server.ask("top --count 1 --interval 100ms")?;
    let count =
        |name| top["shards"][0][name].as_u64().with_context(|| format!("no {name} in {top}"));
    Ok(count("grants")? + count("refusals")?)
}

//! A transaction as one prepared statement, which takes its advisory locks in order. Its commit
//! releases them.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use heirlock::Mode;
use socket2::SockAddr;

use super::pattern::{self, WAREHOUSES};
use super::{Terminal, send};
use crate::dialect::{self, Dialect};
use crate::pipe::{PATIENCE, Pipe};

/// The statements for so many transactions are prepared and planned before the measurement.
const REHEARSED: usize = 5000;
const BINARY_FORMAT: &[u8] = b"\0\x01\0\x01";
const INT8_TYPE: u32 = 20;
/// A shared lock's key has its bits inverted.
const OVER_AN_ARRAY: &str = "SELECT count(CASE WHEN key < 0 THEN pg_advisory_xact_lock_shared(~key) \
    ELSE pg_advisory_xact_lock(key) END) FROM unnest($1::int8[]) key";

/// Without `ARRAY`, each sequence of modes has a statement of its own, which only calls the functions.
pub struct Postgres<const ARRAY: bool> {
    pipe: Pipe,
    locks: Vec<(u64, Mode)>,
    /// In order. Each is a one, and then a bit for each lock that is shared.
    prepared: Vec<u32>,
}

impl<const ARRAY: bool> Terminal for Postgres<ARRAY> {
    fn open(address: &SockAddr) -> Result<Self> {
        let pipe = Pipe::new(dialect::Postgres::open(address)?.1)?;
        let (mut this, mut random) =
            (Self { pipe, locks: Vec::new(), prepared: Vec::new() }, Rng::new());
        this.message(b'Q', &[b"SET plan_cache_mode = force_generic_plan\0"]);
        this.finish()?;
        for _ in 0..REHEARSED {
            pattern::draw(WAREHOUSES, &mut random, &mut this.locks);
            if this.prepared.binary_search(&this.modes()).is_err() {
                this.execute();
                this.finish()?;
            }
        }
        Ok(this)
    }

    fn pipe(&mut self) -> &mut Pipe {
        &mut self.pipe
    }

    fn begin(&mut self, random: &mut Rng) -> Result<()> {
        pattern::draw(WAREHOUSES, random, &mut self.locks);
        self.execute();
        Ok(())
    }

    fn take_replies(&mut self) -> Result<bool> {
        let count = (self.locks.len() as u32).to_be_bytes();
        let is_last = |input: &mut &[u8]| match split_message(input) {
            None => Ok(None),
            // Parsed, bound, complete.
            Some((b'1' | b'2' | b'C', _)) => Ok(Some(false)),
            Some((b'D', row)) if row.ends_with(&count) => Ok(Some(false)),
            // Committed.
            Some((b'Z', b"I")) => Ok(Some(true)),
            Some((kind, body)) => bail!("a wrong reply: {}{}", kind as char, body.escape_ascii()),
        };
        loop {
            match self.pipe.take(is_last)? {
                Some(false) => {}
                outcome => return Ok(outcome.is_some()),
            }
        }
    }
}

impl<const ARRAY: bool> Postgres<ARRAY> {
    /// Which statement takes these locks.
    fn modes(&self) -> u32 {
        let bits = self.locks.iter().filter(|_| !ARRAY).map(|lock| lock.1 != Mode::Exclusive);
        bits.fold(1, |bits, is_shared| bits << 1 | u32::from(is_shared))
    }

    fn statement(&self) -> String {
        if ARRAY {
            return OVER_AN_ARRAY.into();
        }
        let calls = Vec::from_iter((1..).zip(&self.locks).map(|(parameter, (_, mode))| {
            let suffix = if *mode == Mode::Exclusive { "" } else { "_shared" };
            format!("pg_advisory_xact_lock{suffix}(${parameter}::int8)")
        }));
        format!("SELECT num_nonnulls({})", calls.join(", "))
    }

    fn parameters(&self) -> Vec<u8> {
        let (count, mut bytes) = (self.locks.len() as u32, Vec::with_capacity(512));
        bytes.extend(if ARRAY { 1 } else { count as u16 }.to_be_bytes());
        if ARRAY {
            // Its size; one dimension, no nulls, its type; its length, its first index.
            let head = [20 + 12 * count, 1, 0, INT8_TYPE, count, 1];
            bytes.extend(head.map(u32::to_be_bytes).as_flattened());
        }
        for &(number, mode) in &self.locks {
            let key = if ARRAY && mode != Mode::Exclusive { !number } else { number };
            bytes.extend(8_u32.to_be_bytes());
            bytes.extend(key.to_be_bytes());
        }
        bytes
    }

    fn execute(&mut self) {
        let modes = self.modes();
        let name = format!("{modes:x}\0");
        if let Err(place) = self.prepared.binary_search(&modes) {
            self.prepared.insert(place, modes);
            self.message(b'P', &[name.as_bytes(), self.statement().as_bytes(), &[0; 3]]);
        }
        let values = self.parameters();
        self.message(b'B', &[b"\0", name.as_bytes(), BINARY_FORMAT, &values, BINARY_FORMAT]);
        self.message(b'E', &[&[0; 5]]);
        self.message(b'S', &[]);
    }

    fn message(&mut self, kind: u8, parts: &[&[u8]]) {
        let length = 4 + parts.iter().map(|part| part.len() as u32).sum::<u32>();
        self.pipe.output.push(kind);
        self.pipe.output.extend(length.to_be_bytes());
        parts.iter().for_each(|part| self.pipe.output.extend_from_slice(part));
    }

    /// Sends what is unsent, and spins until it is answered.
    fn finish(&mut self) -> Result<()> {
        send(&mut self.pipe)?;
        let since = Instant::now();
        while !(self.pipe.read()? && self.take_replies()?) {
            ensure!(since.elapsed() < PATIENCE, "it does not answer");
        }
        Ok(())
    }
}

/// Its kind and its body.
fn split_message<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&kind, rest) = input.split_first()?;
    let message;
    (message, *input) = rest.split_at_checked(u32::from_be_bytes(*rest.first_chunk()?) as usize)?;
    Some((kind, message.get(4..)?))
}

//! Session-level advisory locks, through prepared statements in a pipeline. A batch has one `Sync`,
//! which spares PostgreSQL a commit and a write for each statement.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use socket2::{SockAddr, Socket};

use super::{Dialect, Step, take_exactly};
use crate::pipe::connect;

const SYNC: &[u8] = b"S\0\0\0\x04";
const EXECUTE: &[u8] = b"E\0\0\0\x09\0\0\0\0\0";
const READY: &[u8] = b"Z\0\0\0\x05I";
/// Bound; one row of one empty column, or of `t`; complete.
const LOCKED: &[u8] = b"2\0\0\0\x04D\0\0\0\x0a\0\x01\0\0\0\0C\0\0\0\x0dSELECT 1\0";
const UNLOCKED: &[u8] = b"2\0\0\0\x04D\0\0\0\x0b\0\x01\0\0\0\x01tC\0\0\0\x0dSELECT 1\0";

pub struct Postgres;

impl Dialect for Postgres {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        let mut stream = connect(address)?;
        let sized = |body: &[u8]| [&(4 + body.len() as u32).to_be_bytes(), body].concat();
        let parse = |name, function| {
            [&b"P"[..], &sized(format!("{name}\0SELECT {function}($1::int8)\0\0\0").as_bytes())]
                .concat()
        };
        let prepare =
            [parse('a', "pg_advisory_lock"), parse('r', "pg_advisory_unlock"), SYNC.into()];
        for request in [sized(b"\0\x03\0\0user\0compare\0database\0postgres\0\0"), prepare.concat()]
        {
            stream.write_all(&request)?;
            let mut reply = Vec::new();
            while !reply.ends_with(READY) {
                let count = (&stream).take(1).read_to_end(&mut reply)?;
                ensure!(count > 0, "a wrong reply: {}", reply.escape_ascii());
            }
        }
        Ok((Self, stream))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        let (statement, id) = match step {
            Step::Acquire(id, _) => (b"a", id),
            Step::Release(id, _) => (b"r", id),
        };
        // One binary parameter of eight bytes.
        let (bind, parameter) = (b"B\0\0\0\x1b\0", b"\0\0\x01\0\x01\0\x01\0\0\0\x08");
        for part in [&bind[..], statement, parameter, &(id as u64).to_be_bytes(), b"\0\0", EXECUTE]
        {
            output.extend_from_slice(part);
        }
    }

    fn end_batch(&self, output: &mut Vec<u8>) {
        // Otherwise it is the rest of a batch that was written in part.
        if output.ends_with(EXECUTE) {
            output.extend_from_slice(SYNC);
        }
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        // The end of the batch before.
        if input.starts_with(b"Z") && take_exactly(input, READY)?.is_none() {
            return Ok(None);
        }
        take_exactly(input, if let Step::Acquire(..) = step { LOCKED } else { UNLOCKED })
    }
}

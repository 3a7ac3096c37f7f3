//! `SET NX PX`, and `DEL` or a script that first checks the owner.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use socket2::{SockAddr, Socket};

use super::{Dialect, Step, take_exactly};
use crate::pipe::connect;

const SAFE_RELEASE: &str =
    "if redis.call('get',KEYS[1])==ARGV[1] then return redis.call('del',KEYS[1]) else return 0 end";

pub struct Redis<const SAFE: bool> {
    /// The release, up to its key.
    release: Vec<u8>,
}

impl<const SAFE: bool> Redis<SAFE> {
    pub(super) fn greet(stream: &mut (impl Read + Write)) -> Result<Self> {
        stream.write_all(format!("SCRIPT LOAD \"{SAFE_RELEASE}\"\r\n").as_bytes())?;
        let mut digest = [0; b"$40\r\n\r\n".len() + 40];
        stream.read_exact(&mut digest)?;
        ensure!(digest.starts_with(b"$40"), "a wrong reply: {}", digest.escape_ascii());
        let release = match SAFE {
            true => [&b"*5\r\n$7\r\nEVALSHA\r\n"[..], &digest, b"$1\r\n1\r\n$16\r\n"].concat(),
            false => b"*2\r\n$3\r\nDEL\r\n$16\r\n".into(),
        };
        Ok(Self { release })
    }
}

impl<const SAFE: bool> Dialect for Redis<SAFE> {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        let mut stream = connect(address)?;
        Ok((Self::greet(&mut stream)?, stream))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        let (head, id, tail): (&[u8], _, &[u8]) = match step {
            Step::Acquire(id, _) => (
                b"*6\r\n$3\r\nSET\r\n$16\r\n",
                id,
                // An hour, so that a holder stays. The owner is a small number, which Redis shares.
                b"\r\n$1\r\n7\r\n$2\r\nNX\r\n$2\r\nPX\r\n$7\r\n3600000\r\n",
            ),
            Step::Release(id, _) => {
                (&self.release, id, if SAFE { b"\r\n$1\r\n7\r\n" } else { b"\r\n" })
            }
        };
        for part in [head, &id.to_le_bytes(), tail] {
            output.extend_from_slice(part);
        }
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        take_exactly(input, if let Step::Acquire(..) = step { b"+OK\r\n" } else { b":1\r\n" })
    }
}

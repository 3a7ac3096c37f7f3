//! What the active server and a standby say to each other (R7).

use std::time::Duration;

use super::{Fault, Frame, Message, Opcode, split_frame};
use crate::model::Address;
use crate::model::limits::{ADVERTISED_MAX, STREAM_BYTES_MAX};

/// From a standby.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StandbyWord {
    /// To control, first of all: where clients would find it.
    Offer(Vec<Address>),
    /// To control, in answer to each beat.
    Beat,
    /// To a shard: it has dealt with so many bytes since the welcome.
    Applied(u64),
}

impl Message<'_> for StandbyWord {
    fn encode(&self, output: &mut Vec<u8>) {
        match self {
            Self::Offer(addresses) => {
                Frame::new(Opcode::Offer).write_with(Address::join(addresses).as_bytes(), output);
            }
            Self::Beat => Frame::new(Opcode::Beat).write(output),
            Self::Applied(bytes) => Frame::new(Opcode::Applied).with_word(*bytes).write(output),
        }
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        Ok(match frame.opcode()? {
            Opcode::Offer => {
                let mut addresses = Address::split(&String::from_utf8_lossy(body));
                addresses.truncate(ADVERTISED_MAX);
                Self::Offer(addresses)
            }
            Opcode::Beat => Self::Beat,
            Opcode::Applied => Self::Applied(frame.word.get()),
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}

/// From the active server's control thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActiveWord {
    /// It lives, waits this long for an answer, and has written the record so many times.
    Beat(Duration, u64),
    /// Connect to each shard, and keep what it sends.
    Follow,
    /// Take over now.
    Yield,
}

impl Message<'_> for ActiveWord {
    fn encode(&self, output: &mut Vec<u8>) {
        match self {
            Self::Beat(patience, writes) => Frame::new(Opcode::Beat)
                .with_word(patience.as_micros() as u64)
                .with_id((*writes).into()),
            Self::Follow => Frame::new(Opcode::Follow),
            Self::Yield => Frame::new(Opcode::Yield),
        }
        .write(output);
    }

    fn decode(frame: &Frame, _: &[u8]) -> Result<Self, Fault> {
        Ok(match frame.opcode()? {
            Opcode::Beat => {
                Self::Beat(Duration::from_micros(frame.word.get()), frame.id.get() as u64)
            }
            Opcode::Follow => Self::Follow,
            Opcode::Yield => Self::Yield,
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}

/// From a shard: changes that count together or not at all, since a hold is replaced in two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Changes<'a> {
    /// Whole frames, each a [`Change`](super::change::Change).
    pub frames: &'a [u8],
    /// With these, the shard has described all of its locks.
    pub is_whole: bool,
}

impl<'a> Changes<'a> {
    /// The frames follow the header, as they may not fit a body.
    pub fn encode(self, output: &mut Vec<u8>) {
        let header = Frame::new(Opcode::Changes).with_detail(self.is_whole.into());
        header.with_word(self.frames.len() as u64).write(output);
        output.extend_from_slice(self.frames);
    }

    /// Takes the first off `bytes`, if all of it is there.
    pub fn split(bytes: &mut &'a [u8]) -> Result<Option<Self>, Fault> {
        let mut rest = *bytes;
        let Some((header, _)) = split_frame(&mut rest) else { return Ok(None) };
        if header.opcode()? != Opcode::Changes {
            return Err(Fault::OutOfOrder);
        }
        if header.word.get() > STREAM_BYTES_MAX {
            return Err(Fault::Oversized);
        }
        let Some(frames) = rest.split_off(..header.word.get() as usize) else { return Ok(None) };
        *bytes = rest;
        Ok(Some(Self { frames, is_whole: header.detail.get() & 1 == 1 }))
    }
}

//! What [`Features::RANGES`](super::Features::RANGES) adds: any frame about a lock can be about some
//! of its bytes. It then has the top bit of its opcode set, and the range at the end of its body.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::Flags;
use super::{Fault, Frame, Message, PlainRequest};
use crate::model::{ByteRange, LockId};

const RANGED: u8 = 0x80;

/// A frame without a range is about the whole lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranged<M> {
    /// What a request requires, and so what its answer is known by.
    pub range: ByteRange,
    /// What a request desires, or a grant gives. For any other it is `range`.
    pub extent: ByteRange,
    pub message: M,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Bounds([U64; 2]);

impl Bounds {
    #[inline]
    fn of(range: ByteRange) -> Self {
        Self([range.start.into(), range.end.into()])
    }

    #[inline]
    fn range(self) -> Option<ByteRange> {
        Some(ByteRange::new(self.0[0].get(), self.0[1].get())).filter(|it| !it.is_empty())
    }

    #[inline]
    fn take_last(body: &mut &[u8]) -> Result<ByteRange, Fault> {
        let bounds;
        (*body, bounds) = Self::read_from_suffix(body).or(Err(Fault::Malformed))?;
        bounds.range().ok_or(Fault::Malformed)
    }
}

impl Frame {
    /// Whether `bytes` start with a frame that has a range.
    #[inline]
    pub fn starts_ranged(bytes: &[u8]) -> bool {
        bytes.first().is_some_and(|opcode| opcode & RANGED != 0)
    }

    #[inline]
    pub fn is_ranged(&self) -> bool {
        self.opcode & RANGED != 0
    }
}

impl<'a, M: Message<'a>> Ranged<M> {
    #[inline]
    pub fn new(range: ByteRange, message: M) -> Self {
        Self { range, extent: range, message }
    }

    /// Writes the range even if it is the whole lock.
    #[inline(always)]
    pub fn encode_in_full(&self, output: &mut Vec<u8>) {
        let (start, has_extent) = (output.len(), self.extent != self.range);
        self.message.encode(output);
        if has_extent {
            output.extend_from_slice(Bounds::of(self.extent).as_bytes());
        }
        output.extend_from_slice(Bounds::of(self.range).as_bytes());
        let (frame, body) = Frame::mut_from_prefix(&mut output[start..]).expect("it was written");
        let flags = frame.flags() | Flags::EXTENT.when(has_extent);
        frame.restamp(frame.opcode | RANGED, flags, body.len());
    }
}

impl<'a, M: Message<'a>> Message<'a> for Ranged<M> {
    #[inline(always)]
    fn encode(&self, output: &mut Vec<u8>) {
        match self.range.is_whole() && self.extent.is_whole() {
            true => self.message.encode(output),
            false => self.encode_in_full(output),
        }
    }

    #[inline(always)]
    fn decode(frame: &Frame, mut body: &'a [u8]) -> Result<Self, Fault> {
        let (mut frame, mut ranges) = (*frame, [ByteRange::WHOLE; 2]);
        if frame.is_ranged() {
            let (opcode, flags) = (frame.opcode & !RANGED, frame.flags());
            frame.restamp(opcode, flags - Flags::EXTENT, 0);
            frame.opcode()?;
            ranges = [Bounds::take_last(&mut body)?; 2];
            if flags.contains(Flags::EXTENT) {
                ranges[1] = Bounds::take_last(&mut body)?;
            }
        }
        Ok(Self { range: ranges[0], extent: ranges[1], message: M::decode(&frame, body)? })
    }
}

/// A frame with a range and no other body, read in place. Nearly all traffic on ranges is such.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RangeFrame(Frame, Bounds);

impl RangeFrame {
    /// Those that `bytes` would be, if they all had that shape.
    #[inline]
    pub fn all_in(bytes: &[u8]) -> &[Self] {
        <[Self]>::ref_from_prefix(bytes).expect("any bytes are some frames").0
    }

    #[inline]
    pub fn lock(&self) -> LockId {
        self.0.lock()
    }

    #[inline]
    pub fn start(&self) -> u64 {
        self.1.0[0].get()
    }

    #[inline(always)]
    pub fn decode(&self) -> Option<(ByteRange, PlainRequest)> {
        Some((self.1.range()?, PlainRequest::decode_as(&self.0, RANGED, size_of::<Bounds>())?))
    }
}

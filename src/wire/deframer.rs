//! Finds the frames in a server's input, however the stream was cut.

use zerocopy::FromBytes;

use super::{Fault, Frame};
use crate::model::limits::REQUEST_BODY_BYTES_MAX;

/// Keeps the unfinished frame at the end of one read until the next.
#[derive(Default)]
pub struct Deframer {
    partial: Vec<u8>,
}

impl Deframer {
    /// Passes the whole frames in `bytes` to `handle` in batches, in place where it can.
    #[inline]
    pub fn feed(
        &mut self,
        bytes: &[u8],
        mut handle: impl FnMut(Batch<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.feed_with(bytes, |bytes| handle(Batch::take(bytes)))
    }

    /// Passes `take` bytes that start with a whole frame, from which it takes one or more.
    #[inline]
    pub fn feed_with(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(&mut &[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        while !self.partial.is_empty() {
            let missing = first_frame_bytes(&self.partial)? - self.partial.len();
            if missing == 0 {
                take(&mut &self.partial[..])?;
                self.partial.clear();
            } else if bytes.is_empty() {
                return Ok(());
            } else {
                let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
                self.partial.extend_from_slice(taken);
                bytes = rest;
            }
        }
        while first_frame_bytes(bytes)? <= bytes.len() {
            take(&mut bytes)?;
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }
}

/// The size of the frame that `bytes` starts, as far as they tell.
#[inline]
pub fn first_frame_bytes(bytes: &[u8]) -> Result<usize, Fault> {
    match Frame::ref_from_prefix(bytes) {
        Ok((frame, _)) if frame.body_bytes() > REQUEST_BODY_BYTES_MAX => Err(Fault::Oversized),
        Ok((frame, _)) => Ok(Frame::BYTES + frame.body_bytes()),
        Err(_) => Ok(Frame::BYTES),
    }
}

/// Whole frames that lie side by side, because none but the last has a body.
#[derive(Clone)]
pub struct Batch<'a> {
    pub frames: &'a [Frame],
    last_body: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Enough for their cache misses to overlap.
    pub const FRAMES_MAX: usize = 64;

    /// Takes the batch that `bytes` start with.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Self {
        let (frames, _) = <[Frame]>::ref_from_prefix(bytes).expect("any bytes are some frames");
        let frames = &frames[..frames.len().min(Self::FRAMES_MAX)];
        let bare = frames.iter().take_while(|frame| frame.body_bytes() == 0).count();
        *bytes = &bytes[bare * Frame::BYTES..];
        match frames.get(bare).and_then(|_| bytes.split_off(..first_frame_bytes(bytes).ok()?)) {
            Some(last) => Self { frames: &frames[..=bare], last_body: &last[Frame::BYTES..] },
            None => Self { frames: &frames[..bare], last_body: &[] },
        }
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = (&'a Frame, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let frame = self.frames.split_off_first()?;
        Some((frame, if self.frames.is_empty() { self.last_body } else { &[] }))
    }
}

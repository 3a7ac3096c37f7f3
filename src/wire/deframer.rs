//! Finds the frames in a server's input, however the stream was cut.

use zerocopy::FromBytes;

use super::{Fault, Frame, split_frame};
use crate::model::limits::REQUEST_BODY_BYTES_MAX;

/// Keeps the unfinished frame at the end of one read until the next.
#[derive(Default)]
pub struct Deframer {
    partial: Vec<u8>,
}

impl Deframer {
    /// Frames per batch: enough for their cache misses to overlap.
    const BATCH_FRAMES: usize = 32;

    /// Passes the whole frames in `bytes` to `handle` in batches, in place where it can.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        mut handle: impl FnMut(Batch<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        while !self.partial.is_empty() {
            let missing = first_frame_bytes(&self.partial)? - self.partial.len();
            if missing == 0 {
                handle(Batch(&self.partial))?;
                self.partial.clear();
            } else if bytes.is_empty() {
                return Ok(());
            } else {
                let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
                self.partial.extend_from_slice(taken);
                bytes = rest;
            }
        }
        loop {
            let batch = whole_frames(bytes);
            if batch.is_empty() {
                first_frame_bytes(bytes)?;
                self.partial.extend_from_slice(bytes);
                return Ok(());
            }
            handle(Batch(batch))?;
            bytes = &bytes[batch.len()..];
        }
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

#[inline]
fn whole_frames(bytes: &[u8]) -> &[u8] {
    let mut end = 0;
    for _ in 0..Deframer::BATCH_FRAMES {
        match first_frame_bytes(&bytes[end..]) {
            Ok(size) if end + size <= bytes.len() => end += size,
            _ => break,
        }
    }
    &bytes[..end]
}

/// Some whole frames, each with its body.
#[derive(Clone)]
pub struct Batch<'a>(&'a [u8]);

impl<'a> Iterator for Batch<'a> {
    type Item = (&'a Frame, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        split_frame(&mut self.0)
    }
}

//! Moving a stream's bytes, within its credits.

use zerocopy::{FromBytes, IntoBytes};

use super::{Fabric, Open, Stage, Stream, StreamEvent, StreamKey};
use crate::rdma::framing::Header;
use crate::rdma::verbs::{Completion, Work};

impl Fabric {
    /// Sends as much of `bytes` as it can in one post, and says how much. While the stream is
    /// `paused`, the peer gets no credits for further data.
    pub fn write(&mut self, key: StreamKey, bytes: &[u8], paused: bool) -> usize {
        self.send(key, bytes, paused, false)
    }

    pub(super) fn send(
        &mut self,
        key: StreamKey,
        bytes: &[u8],
        paused: bool,
        signal: bool,
    ) -> usize {
        let Stream::Open(Open {
            stage: Stage::Flowing,
            message_bytes: size @ 1..,
            queue_pair,
            device,
            credits,
            ..
        }) = &mut self.streams[key]
        else {
            return 0;
        };
        let device = &mut self.devices[*device];
        let mut rest = bytes;
        while queue_pair.has_room(&device.queues) {
            let length = if credits.may_send_data() {
                rest.len().min(*size - size_of::<Header>())
            } else {
                0
            };
            if length == 0 && !credits.owes_credits(paused) {
                break;
            }
            let mut buffer = None;
            if size_of::<Header>() + length > queue_pair.inline_bytes {
                // Without one it has others out, whose completion will make it writable.
                buffer = device.borrow_send_buffer(queue_pair.buffers_lent());
                if buffer.is_none() {
                    break;
                }
            }
            let payload;
            (payload, rest) = rest.split_at(length);
            let header = credits.send(!rest.is_empty(), paused);
            queue_pair.stage(&mut device.queues, [header.as_bytes(), payload], buffer);
        }
        if let Err(error) = queue_pair.post(&mut device.queues, signal) {
            self.shut_down(key, &error.to_string());
        }
        bytes.len() - rest.len()
    }

    pub(super) fn complete(
        &mut self,
        index: usize,
        completion: Completion,
        report: &mut impl FnMut(StreamKey, StreamEvent<'_>),
    ) {
        let device = &mut self.devices[index];
        // A queue pair that was destroyed early may have left completions behind.
        let key = device.streams.get(&completion.queue_pair).copied();
        let open = match key.map(|key| &mut self.streams[key]) {
            Some(Stream::Open(open)) => Some(open),
            _ => None,
        };
        let outcome = match (completion.work, key.zip(open)) {
            (Work::Received(buffer, length), stream) => {
                let outcome = stream.map_or(Ok(()), |(key, open)| {
                    let message = &device.queues.bytes(&buffer)[..length?];
                    let (header, payload) =
                        Header::read_from_prefix(message).map_err(|_| "a message is too short")?;
                    let counted = open.credits.receive(header, &mut device.spare_receives);
                    counted.map_err(|_| "a message came without a credit")?;
                    if open.owned && !open.is_faulty && !payload.is_empty() {
                        if matches!(open.stage, Stage::Flowing) {
                            self.deadlines.remove(&key);
                        }
                        report(key, StreamEvent::Bytes(payload));
                    }
                    Ok(())
                });
                device.queues.receive_into(buffer);
                outcome
            }
            (Work::Sent(count, outcome), Some((_, open))) => {
                let mut lent = open.queue_pair.buffers_lent();
                open.queue_pair
                    .complete(count, |buffer| device.return_send_buffer(buffer, &mut lent));
                outcome
            }
            (Work::Sent(..), None) => Ok(()),
        };
        let Some(key) = key else { return };
        let Stream::Open(open) = &mut self.streams[key] else { return };
        match outcome {
            Ok(()) if open.owned => report(key, StreamEvent::Writable),
            Ok(()) => {}
            Err(cause) => {
                // What follows a gap in the stream must not be read as if it came next.
                open.is_faulty = true;
                self.shut_down(key, cause);
            }
        }
        self.continue_ending(key, false);
    }
}

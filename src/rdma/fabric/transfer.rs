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
            pool,
            credits,
            ..
        }) = &mut self.streams[key]
        else {
            return 0;
        };
        let pool = &mut self.pools[*pool];
        let mut rest = bytes;
        while queue_pair.has_room(&pool.queues) {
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
                buffer = pool.borrow_send_buffer(queue_pair.buffers_lent());
                if buffer.is_none() {
                    break;
                }
            }
            let payload;
            (payload, rest) = rest.split_at(length);
            let header = credits.send(!rest.is_empty(), paused);
            queue_pair.stage(&mut pool.queues, [header.as_bytes(), payload], buffer);
        }
        if let Err(error) = queue_pair.post(&mut pool.queues, signal) {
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
        let pool = &mut self.pools[index];
        // A queue pair that has been destroyed may have left completions behind.
        let Some(&key) = pool.streams.get(&completion.queue_pair) else {
            if let Work::Received(Some(buffer), _) = completion.work {
                pool.return_receive_buffer(buffer);
            }
            return;
        };
        let Stream::Open(open) = &mut self.streams[key] else {
            unreachable!("it has a queue pair")
        };
        let outcome = match completion.work {
            Work::Received(buffer, length) => {
                let buffer = buffer.unwrap_or_else(|| open.queue_pair.take_received());
                let outcome = length.and_then(|length| {
                    let message = &pool.queues.bytes(&buffer)[..length];
                    let (header, payload) =
                        Header::read_from_prefix(message).map_err(|_| "a message is too short")?;
                    let counted = open.credits.receive(header, &mut pool.spare_receives);
                    counted.map_err(|_| "a message came without a credit")?;
                    if open.owned && !open.is_faulty && !payload.is_empty() {
                        if open.stage == Stage::Flowing {
                            self.deadlines.remove(&key);
                        }
                        report(key, StreamEvent::Bytes(payload));
                    }
                    Ok(())
                });
                pool.return_receive_buffer(buffer);
                outcome.and_then(|()| match open.stage {
                    Stage::Draining => Ok(()),
                    _ => pool
                        .top_up(&mut open.queue_pair, open.credits.window())
                        .or(Err("cannot post a receive")),
                })
            }
            Work::Sent(count, outcome) => {
                let mut lent = open.queue_pair.buffers_lent();
                open.queue_pair
                    .complete(count, |buffer| pool.return_send_buffer(buffer, &mut lent));
                outcome
            }
        };
        match outcome {
            Ok(()) if open.owned => report(key, StreamEvent::Writable),
            Ok(()) if open.stage == Stage::Lingering && open.queue_pair.is_drained() => {
                self.shut_down(key, "closed")
            }
            Ok(()) => {}
            Err(cause) => {
                // What follows a gap in the stream must not be read as if it came next.
                open.is_faulty = true;
                self.shut_down(key, cause);
            }
        }
    }
}

//! A connection's output on its way out.

use super::{Outbox, PeerId, READ_BYTES};
use crate::model::limits::{OUTPUT_BYTES_MAX, OUTPUT_BYTES_PAUSE};

/// The bytes being sent. They stay in place until all are out, while the outbox gathers the next.
#[derive(Default)]
pub struct Sending {
    bytes: Vec<u8>,
    sent: usize,
}

impl Sending {
    /// What to send next. Once the last batch is out, it takes the next from the outbox.
    pub fn next(&mut self, peer: PeerId, out: &mut Outbox) -> &[u8] {
        if self.bytes.is_empty() {
            out.take_unsent(peer, &mut self.bytes);
        }
        &self.bytes[self.sent..]
    }

    pub fn advance(&mut self, count: usize, out: &Outbox) {
        self.sent += count;
        if self.sent == self.bytes.len() {
            self.bytes.clear();
            self.bytes.shrink_to(out.bytes_kept());
            self.sent = 0;
        }
    }

    /// Whether to stop reading from the peer until it has read more itself, or has had its turn.
    pub fn is_backed_up(&self, peer: PeerId, out: &mut Outbox) -> bool {
        self.backlog(peer, out) > OUTPUT_BYTES_PAUSE || out.unread(peer).len() >= READ_BYTES
    }

    /// Whether to drop the peer. A session loses nothing by it: what is due is sent again.
    pub fn is_overflowing(&self, peer: PeerId, out: &mut Outbox) -> bool {
        self.backlog(peer, out) > OUTPUT_BYTES_MAX
    }

    pub fn backlog(&self, peer: PeerId, out: &mut Outbox) -> usize {
        self.bytes.len() - self.sent + out.unsent(peer).len() + out.withheld(peer)
    }
}

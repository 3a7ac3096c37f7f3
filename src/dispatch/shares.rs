//! A transport is fair to connections. So that a space cannot take more of a thread by having more of
//! them, its input beyond a share is put off, which soon stops their being read (T3).

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::Time;
use crate::model::limits::SPACE_SHARE_BYTES;
use crate::transport::{Outbox, PeerId};

use super::SpaceId;

/// For so long after two spaces have had input, each gets only its share of a turn.
const RIVALRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Rivalry {
    /// The last space to have had input, and when.
    last: Option<(SpaceId, Time)>,
    ends: Time,
    pub is_on: bool,
}

impl Rivalry {
    #[inline]
    pub fn note_input(&mut self, space: SpaceId, now: Time) {
        if self
            .last
            .replace((space, now))
            .is_some_and(|(other, at)| other != space && now - at < RIVALRY)
        {
            self.ends = now + RIVALRY;
        }
        self.is_on = now < self.ends;
    }
}

/// One space's.
#[derive(Default)]
pub struct Share {
    /// In this turn.
    pub used_bytes: usize,
    /// Connections whose input has been put off, in turn. An entry may outlive its connection.
    waiting: VecDeque<PeerId>,
}

impl Share {
    /// Says whether the input is to be handled now. If not, it has been put off.
    #[inline]
    pub fn admits(
        &mut self,
        peer: PeerId,
        bytes: &[u8],
        has_rival: bool,
        out: &mut Outbox,
    ) -> bool {
        let is_spent = has_rival && self.used_bytes >= SPACE_SHARE_BYTES;
        if self.waiting.is_empty() && !is_spent {
            self.used_bytes += bytes.len();
            return true;
        }
        self.waiting.extend(out.unread(peer).is_empty().then_some(peer));
        out.unread(peer).extend(bytes);
        false
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The next input that was put off, while the share lasts.
    #[inline(never)]
    pub fn resume(
        &mut self,
        is_own: impl Fn(PeerId) -> bool,
        out: &mut Outbox,
    ) -> Option<(PeerId, Vec<u8>)> {
        while self.used_bytes < SPACE_SHARE_BYTES {
            let peer = self.waiting.pop_front()?;
            let unread = out.unread(peer);
            if is_own(peer) && !unread.is_empty() {
                let front = unread.as_slices().0;
                let bytes = front[..front.len().min(SPACE_SHARE_BYTES)].to_vec();
                unread.drain(..bytes.len());
                match unread.is_empty() {
                    true => *unread = VecDeque::new(),
                    false => self.waiting.push_back(peer),
                }
                self.used_bytes += bytes.len();
                // So that the transport reads it again.
                out.to(peer);
                return Some((peer, bytes));
            }
        }
        None
    }
}

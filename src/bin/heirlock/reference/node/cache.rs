//! What a session has read or written, as far as there is room. None of it is needed for a flush.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use heirlock::Token;
use heirlock::mirror::Writes;

use crate::reference::Stripe;
use crate::reference::patch::Patch;

/// What a stripe counts for beside its bytes.
const ENTRY_BYTES: usize = 128;

struct Entry {
    /// The hold under which it was read or written. Under another, it may be out of date.
    token: Token,
    patch: Patch,
    /// It has been read since it was last passed over.
    is_used: bool,
}

#[derive(Default)]
pub struct Cache {
    entries: HashMap<Stripe, Entry>,
    oldest_first: VecDeque<Stripe>,
    pub bytes: usize,
}

impl Cache {
    pub fn read(
        &mut self,
        stripe: Stripe,
        token: Token,
        range: Range<usize>,
    ) -> Option<Vec<Bytes>> {
        let entry = self.entries.get_mut(&stripe).filter(|it| it.token == token)?;
        entry.patch.read(range).inspect(|_| entry.is_used = true)
    }

    /// Lays a patch over the stripe, and then drops stripes until it is within `room`.
    pub fn add(&mut self, stripe: Stripe, token: Token, patch: Patch, room: usize) {
        let entry = self.entries.entry(stripe).or_insert_with(|| {
            self.oldest_first.push_back(stripe);
            self.bytes += ENTRY_BYTES;
            Entry { token, patch: Patch::default(), is_used: false }
        });
        self.bytes -= entry.patch.bytes();
        match std::mem::replace(&mut entry.token, token) == token {
            true => entry.patch.absorb(patch),
            false => entry.patch = patch,
        }
        self.bytes += entry.patch.bytes();
        while self.bytes > room {
            let stripe = self.oldest_first.pop_front().expect("the bytes are some stripe's");
            let entry = self.entries.get_mut(&stripe).expect("each is listed once");
            if std::mem::take(&mut entry.is_used) {
                self.oldest_first.push_back(stripe);
            } else {
                self.bytes -= ENTRY_BYTES + entry.patch.bytes();
                self.entries.remove(&stripe);
            }
        }
    }
}

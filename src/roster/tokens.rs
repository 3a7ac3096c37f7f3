//! The range of fencing tokens that the record reserves for this epoch's shards (G6).

use crate::model::limits::TOKENS_AHEAD_MAX;

/// Tokens have 63 bits, so that languages without unsigned numbers can compare them.
pub const TOKEN_END: u64 = 1 << 63;

pub struct Reservation {
    first: u64,
    limit: u64,
}

impl Reservation {
    pub fn new(first: u64, limit: u64) -> Self {
        Self { first, limit }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Makes room for a shard that has got as far as `next`, and says whether the limit rose.
    ///
    /// The reserve grows with use. A large one at the start would carry a server that restarts
    /// in a loop ahead of the clock, which is all that orders tokens after a lost record.
    pub fn extend_beyond(&mut self, next: u64, ahead_min: u64) -> bool {
        let Self { first, limit } = *self;
        assert!((first..=limit).contains(&next), "token {next} is outside {first}..{limit}");
        let earned = (next - first).saturating_mul(16);
        let wanted = (next + earned.saturating_add(ahead_min).min(TOKENS_AHEAD_MAX)).min(TOKEN_END);
        if wanted == TOKEN_END && limit == TOKEN_END {
            tracing::error!("the fencing tokens are about to run out; then nothing is granted");
        }
        self.limit = limit.max(wanted);
        self.limit > limit
    }
}

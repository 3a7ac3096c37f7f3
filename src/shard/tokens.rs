//! A shard's supply of fencing tokens (G6).
//!
//! A lock stays on one shard for a whole epoch, so all shards count through the same reserved
//! range without ever meeting.

use crate::model::Token;
use crate::model::limits::TOKENS_AHEAD_MAX;

pub struct Tokens {
    first: u64,
    next: u64,
    /// The first token that is not durably reserved.
    limit: u64,
    /// Where to ask for more; never, while a request is out.
    low_mark: u64,
}

impl Tokens {
    pub fn new(first: u64, limit: u64) -> Self {
        let mut tokens = Self { first, next: first, limit: first, low_mark: u64::MAX };
        tokens.extend_to(limit);
        tokens
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.next >= self.limit
    }

    /// The token that [`take`](Self::take) will give.
    #[inline]
    pub fn peek(&self) -> Option<Token> {
        (!self.is_exhausted()).then_some(Token::new(self.next))
    }

    #[inline]
    pub fn take(&mut self) -> Token {
        assert!(!self.is_exhausted(), "an unreserved token could be repeated after a restart");
        self.next += 1;
        Token::new(self.next - 1)
    }

    pub fn taken(&self) -> u64 {
        self.next - self.first
    }

    /// Whether this shard or an earlier server can have granted `token`.
    pub fn is_spent(&self, token: Token) -> bool {
        token.get() < self.next
    }

    pub fn extend_to(&mut self, limit: u64) {
        assert!(limit >= self.limit, "the reservation shrinks from {} to {limit}", self.limit);
        self.limit = limit;
        // A busier shard may have pushed the limit far ahead. Asking from too far below it would
        // not raise it, so there would be no answer, and this shard asks only once.
        self.low_mark = limit - (limit - self.next).min(TOKENS_AHEAD_MAX) / 2;
    }

    /// The next token, once, when half of the reservation is used.
    #[inline]
    pub fn poll_low(&mut self) -> Option<u64> {
        (self.next >= self.low_mark).then(|| {
            self.low_mark = u64::MAX;
            self.next
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_far_behind_the_others_asks_only_when_that_would_raise_the_limit() {
        let limit = 10 * TOKENS_AHEAD_MAX;
        let mut tokens = Tokens::new(0, limit);
        tokens.next = limit - TOKENS_AHEAD_MAX;
        assert_eq!(tokens.poll_low(), None);
        tokens.next = limit - TOKENS_AHEAD_MAX / 2;
        assert_eq!(tokens.poll_low(), Some(tokens.next));
    }
}

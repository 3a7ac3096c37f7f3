//! The terms of a [`Connection`](super::Connection)'s requests and releases.

use std::time::Duration;

use crate::model::{ByteRange, Mode, SessionId, Token, Value};
use crate::wire::Ask;

/// How to ask for a lock. A bare [`Mode`] converts to a request that waits.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request {
    pub(super) ask: Ask,
    pub(super) range: ByteRange,
    pub(super) desired: Option<ByteRange>,
    pub(super) timeout: Option<Duration>,
    pub(super) context: u64,
}

impl Request {
    /// Asks for `mode` and waits as long as it takes.
    pub const fn new(mode: Mode) -> Self {
        let (ask, range) = (Ask::new(mode), ByteRange::WHOLE);
        Self { ask, range, desired: None, timeout: None, context: 0 }
    }

    /// Requires only these bytes of the lock. A claim inherits what the failed session had of them.
    pub fn range(self, range: impl Into<ByteRange>) -> Self {
        Self { range: range.into(), ..self }
    }

    /// Takes as much of this around the required [`range`](Self::range) as is free, which recalls
    /// nobody. No effect on a claim.
    pub fn desired(self, desired: impl Into<ByteRange>) -> Self {
        Self { desired: Some(desired.into()), ..self }
    }

    /// Is refused with `WouldBlock` rather than queued. The blockers are still recalled, so that
    /// a lock that is merely cached comes free for a retry. No effect on a claim.
    pub const fn nowait(mut self) -> Self {
        self.ask.nowait = true;
        self
    }

    /// Has the grant carry the lock's value block. No effect on a claim.
    pub const fn with_value(mut self) -> Self {
        self.ask.want_value = true;
        self
    }

    /// Has [`Event::Queued`](super::Event::Queued) sent if the request must wait.
    pub const fn tell_queued(mut self) -> Self {
        self.ask.tell_queued = true;
        self
    }

    /// Is refused with `Timeout` if it has not been granted after this long.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// A number of the caller's, which the answer repeats.
    pub const fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }
}

impl From<Mode> for Request {
    fn from(mode: Mode) -> Self {
        Self::new(mode)
    }
}

/// How to release or downgrade a hold.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Release {
    pub(super) range: ByteRange,
    pub(super) inherited_from: Option<SessionId>,
    pub(super) settled: bool,
    pub(super) value: Option<Value>,
    pub(super) confirm: Option<u64>,
}

impl Default for Release {
    fn default() -> Self {
        Self::new()
    }
}

impl Release {
    /// Of the ordinary hold, with no answer.
    pub const fn new() -> Self {
        let range = ByteRange::WHOLE;
        Self { range, inherited_from: None, settled: false, value: None, confirm: None }
    }

    /// Of only what is held within these bytes.
    pub fn range(self, range: impl Into<ByteRange>) -> Self {
        Self { range: range.into(), ..self }
    }

    /// Of the hold inherited from this session instead.
    pub const fn inherited_from(self, session: SessionId) -> Self {
        Self { inherited_from: Some(session), ..self }
    }

    /// Vouches that storage is whole for this lock. From an heir it clears that failure's mark;
    /// from an ordinary holder, every mark. Only a PW or EX holder is believed.
    pub const fn settled(self) -> Self {
        Self { settled: true, ..self }
    }

    /// Writes the value block. Only a PW or EX holder of the whole lock can.
    pub const fn value(self, value: Value) -> Self {
        Self { value: Some(value), ..self }
    }

    /// Asks for a `Released` or `Downgraded` event, which repeats `context`.
    pub const fn confirm(self, context: u64) -> Self {
        Self { confirm: Some(context), ..self }
    }
}

/// A hold that a session believes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Held {
    pub mode: Mode,
    pub token: Token,
}

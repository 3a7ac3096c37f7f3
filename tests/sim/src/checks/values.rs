//! A guard's value block is invalid, or as new as its mode promises (G7).

use heirlock::{Mode, SessionId, Token, Value};

use super::{Checked, Invariant};
use crate::scenario::LOCKS_MAX;

/// By lock. Values are numbered as they are set, from 1.
#[derive(Default)]
pub struct Values {
    /// The last, with the session and the token under which it was set.
    latest: [(u64, Option<(SessionId, Token)>); LOCKS_MAX],
    /// The last that is known to have reached the server, since another session has found it.
    published: [u64; LOCKS_MAX],
}

impl Values {
    pub fn next(&mut self, lock: usize, session: SessionId, token: Token) -> Value {
        let number = self.latest[lock].0 + 1;
        self.latest[lock] = (number, Some((session, token)));
        let mut value = Value::default();
        value[..8].copy_from_slice(&number.to_le_bytes());
        value
    }

    /// The oldest that a request which starts now may find.
    pub fn floor(&self, lock: usize) -> u64 {
        self.published[lock]
    }

    /// Checks what a valid guard finds, given the floor as it was asked for.
    pub fn check(
        &mut self,
        lock: usize,
        (session, token, mode): (SessionId, Token, Mode),
        found: Option<Value>,
        floor: u64,
    ) -> Checked {
        let (latest, setter) = self.latest[lock];
        let found = found.map(|it| u64::from_le_bytes(*it.first_chunk().expect("it is longer")));
        let is_right = match (found, mode.fits(Mode::ProtectedWrite)) {
            (Some(found), false) => found == latest,
            (None, false) => setter != Some((session, token)),
            (found, true) => found.is_none_or(|found| found >= floor),
        };
        if !is_right {
            return Invariant::Freshness.broken(format!(
                "on lock {lock}, session {session} finds value {found:?} in {mode}; the last is {latest}"
            ));
        }
        if found == Some(latest) && setter.is_some_and(|(setter, _)| setter != session) {
            self.published[lock] = latest;
        }
        Ok(())
    }
}

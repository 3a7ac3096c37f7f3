//! No two clients believe in conflicting valid holds, and tokens only rise.

use heirlock::{Grant, Mode, SessionId, Token};

use super::{Checked, Invariant};
use crate::scenario::LOCKS_MAX;

/// The holds that one session believes in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Beliefs {
    /// By lock.
    pub ordinary: [Option<Mode>; LOCKS_MAX],
    /// A lock, the failed session and the mode.
    pub inherited: Vec<(usize, SessionId, Mode)>,
}

impl Beliefs {
    fn holds(&self) -> impl Iterator<Item = (usize, Mode)> {
        let ordinary = (0..LOCKS_MAX).filter_map(|lock| Some((lock, self.ordinary[lock]?)));
        ordinary.chain(self.inherited.iter().map(|&(lock, _, mode)| (lock, mode)))
    }

    /// Checks the beliefs of all sessions whose lease is valid at one instant.
    pub fn check_together<'a>(valid: impl Iterator<Item = (SessionId, &'a Self)>) -> Checked {
        let mut seen: [[Option<SessionId>; 6]; LOCKS_MAX] = Default::default();
        for (session, beliefs) in valid {
            for (lock, mode) in beliefs.holds() {
                for other_mode in Mode::ALL.into_iter().filter(|other| !other.fits(mode)) {
                    if let Some(other) = seen[lock][other_mode as usize] {
                        return Invariant::Exclusion.broken(format!(
                            "on lock {lock}, session {session} trusts {mode} while {other} trusts {other_mode}"
                        ));
                    }
                }
                seen[lock][mode as usize] = Some(session);
            }
        }
        Ok(())
    }
}

/// By lock and mode: the highest token granted, and to whom.
type Highest = [[Option<(Token, SessionId)>; 6]; LOCKS_MAX];

#[derive(Default)]
pub struct Tokens {
    all: Highest,
    ordinary: Highest,
}

impl Tokens {
    /// Guards that are served from one hold share its token.
    pub fn check_guard(
        &mut self,
        lock: usize,
        (session, token, mode): (SessionId, Token, Mode),
    ) -> Checked {
        let highest = &mut self.all[lock];
        let rivals = Mode::ALL.into_iter().filter(|it| !it.fits(mode));
        let mut rivals = rivals.filter_map(|it| highest[it as usize]);
        if let Some((its, holder)) = rivals.find(|&it| it.0 >= token && it != (token, session)) {
            return Invariant::Tokens.broken(format!(
                "on lock {lock}, a guard of session {session} got token {token} after {holder} got {its}"
            ));
        }
        highest[mode as usize] = highest[mode as usize].max(Some((token, session)));
        Ok(())
    }

    /// Clients may hear of grants that stand together in any order, so a token is compared with
    /// those that it conflicts with, and with its session's earlier ordinary holds.
    pub fn check(&mut self, session: SessionId, grant: &Grant, is_repeat: bool) -> Checked {
        let (lock, is_ordinary) = (grant.lock.get() as usize, grant.inherited_from.is_none());
        for mode in Mode::ALL.into_iter().filter(|_| !is_repeat) {
            let any = self.all[lock][mode as usize]
                .filter(|it| it.0 == grant.token || it.0 > grant.token && !mode.fits(grant.mode));
            let own = self.ordinary[lock][mode as usize]
                .filter(|it| is_ordinary && it.1 == session && it.0 > grant.token);
            if let Some((token, holder)) = any.or(own) {
                return Invariant::Tokens.broken(format!(
                    "on lock {lock}, session {session} got token {} after {holder} got {token}",
                    grant.token
                ));
            }
        }
        let entry = Some((grant.token, session));
        for (table, entry) in
            [(&mut self.all, entry), (&mut self.ordinary, entry.filter(|_| is_ordinary))]
        {
            let highest = &mut table[lock][grant.mode as usize];
            *highest = entry.max(*highest);
        }
        Ok(())
    }
}

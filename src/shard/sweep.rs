//! Brings every lock up to date with the news, a slice per turn.

use super::Shard;
use super::locks::Entry;
use crate::transport::Outbox;

/// The work of one slice, in units of looking at one entry: some tens of microseconds.
const SLICE_COST: usize = 4096;
const VISIT_COST: usize = 64;

/// Numbers the walks over the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pass(u64);

#[derive(Default)]
pub struct Sweep {
    finished: Pass,
    /// The last pass that is due.
    wanted: Pass,
    /// While a pass is under way, the positions below this one are still to do.
    cursor: Option<usize>,
}

impl Sweep {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.finished < self.wanted
    }

    /// Asks for a pass that starts from now, and names it. One pass serves any number of requests.
    pub fn request(&mut self) -> Pass {
        self.wanted = Pass(self.finished.0 + 1 + u64::from(self.cursor.is_some()));
        self.wanted
    }

    /// The pass after which all news so far has taken effect.
    pub fn horizon(&self) -> Pass {
        self.wanted
    }

    pub fn has_finished(&self, pass: Pass) -> bool {
        pass <= self.finished
    }
}

impl Shard {
    pub(super) fn sweep_slice(&mut self, out: &mut Outbox) {
        let mut cursor = self.sweep.cursor.unwrap_or(usize::MAX).min(self.locks.len());
        let mut cost = 0;
        while cursor > 0 && cost < SLICE_COST {
            cursor -= 1;
            match self.locks.table[cursor] {
                // Only its holder's end or reconnect is news to such a lock, inherited or not.
                Entry::Sole(hold, _) if !self.members.is_void(hold.owner) => cost += 1,
                _ => {
                    cost += self.visit(self.locks.table.id_at(cursor), out, |visit| {
                        VISIT_COST + 4 * (visit.lock.holds.len() + visit.lock.waiters.len())
                    });
                }
            }
        }
        self.sweep.cursor = Some(cursor).filter(|&cursor| cursor > 0);
        if cursor == 0 {
            self.sweep.finished.0 += 1;
        }
    }
}

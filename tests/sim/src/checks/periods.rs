//! No recovery period runs out while no server hears from anyone (B1).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use heirlock::SessionId;
use heirlock::internals::model::Time;
use heirlock::internals::record::Record;

use super::{Checked, Invariant};

/// Periods run by the tick, and clocks drift.
const SLACK: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Periods {
    /// Since when each has been open in the record.
    open: BTreeMap<SessionId, Time>,
    /// Those that a verdict or an operator may close early.
    decided: BTreeSet<SessionId>,
}

impl Periods {
    pub fn note_decision(&mut self, failed: SessionId) {
        self.decided.insert(failed);
    }

    /// No period can have run beyond `silent_from`.
    pub fn check(
        &mut self,
        record: &Record,
        period: Duration,
        now: Time,
        silent_from: Time,
    ) -> Checked {
        let open = || record.recoveries.iter().filter(|it| it.open).map(|it| it.session);
        if self.open.is_empty() && open().next().is_none() {
            return Ok(());
        }
        open().for_each(|failed| _ = self.open.entry(failed).or_insert(now));
        let is_closed = |failed: &SessionId| open().all(|it| it != *failed);
        for failed in Vec::from_iter(self.open.keys().copied().filter(is_closed)) {
            let since = self.open.remove(&failed).expect("it was just listed");
            if !self.decided.contains(&failed) && silent_from + SLACK < since + period {
                return Invariant::Periods.broken(format!("that of {failed} ran out in silence"));
            }
        }
        Ok(())
    }
}

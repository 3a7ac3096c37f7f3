//! What the roster counts for the metrics. No rule reads it.

use std::time::Duration;

use super::Roster;
use crate::model::Time;
use crate::wire::operator::Status;

/// Counts since the epoch began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub joins: u64,
    pub failures: u64,
    /// Failures that have opened a recovery period.
    pub recoveries: u64,
    /// Recovery periods that have ended without the backup's `done`.
    pub recoveries_undone: u64,
    /// Writes of the record, failed ones too.
    pub writes: u64,
    pub failed_writes: u64,
}

#[derive(Clone, Debug)]
pub struct Stats {
    /// As `heirlock status` has it, but with the shards' loads out of date.
    pub status: Status,
    pub totals: Totals,
    /// Live sessions without a control connection.
    pub disconnected: usize,
    /// Live sessions whose backup has no session.
    pub backups_absent: usize,
    /// How long a change has waited to become durable.
    pub write_lag: Duration,
}

impl Roster {
    pub fn stats(&self) -> Stats {
        let absent = self.sessions.iter().filter(|it| it.is_live() && it.peer.is_none());
        let since = self.journal.awaiting_since();
        Stats {
            status: self.status(),
            totals: self.totals,
            disconnected: absent.count(),
            backups_absent: self.sessions.iter().filter(|it| self.lacks_its_backup(it)).count(),
            write_lag: if since == Time::NEVER { Duration::ZERO } else { self.clock.now() - since },
        }
    }
}

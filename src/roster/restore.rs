//! What follows a restore: every recorded session fails, all others are outwaited, and every grant
//! is suspect until an operator acknowledges that (R8).

use std::time::Duration;

use super::journal::Effect;
use super::mail::News;
use super::{Exhausted, Roster};
use crate::model::{RESTORE_NODE, SessionId};
use crate::record::{Record, RecoveryEntry};

/// Leaves an old copy with no session and no backup, and with lost knowledge of all that it missed.
/// Call it once the session ids have jumped above those that it missed.
pub fn void_sessions(record: &mut Record) -> Result<(), Exhausted> {
    let lost = |session, node| RecoveryEntry {
        session,
        node,
        backup: None,
        open: false,
        done: false,
        lost: true,
        fragile: false,
        complete: false,
    };
    // This restore stands for an earlier one too.
    record.recoveries.retain(|it| it.node != RESTORE_NODE);
    for it in &mut record.recoveries {
        let is_lost = it.lost || !it.complete;
        *it = RecoveryEntry { lost: is_lost, complete: it.complete, ..lost(it.session, it.node) };
    }
    record.recoveries.extend(record.sessions.drain(..).map(|it| lost(it.session, it.node)));
    (record.labels, record.namings) = Default::default();
    let restore = lost(SessionId::new(record.next_session), RESTORE_NODE);
    record.recoveries.push(RecoveryEntry { complete: true, ..restore });
    record.recoveries.sort_by_key(|it| it.session);
    record.next_session = record.next_session.checked_add(1).ok_or(Exhausted)?;
    (record.restored, record.owes_wait) = (false, true);
    Ok(())
}

impl Roster {
    pub(super) fn restore_wait_left(&self) -> Option<Duration> {
        self.restore_wait_ends.map(|ends| ends - self.clock.now())
    }

    pub(super) fn end_restore_wait_if_due(&mut self) {
        if self.restore_wait_ends.take_if(|ends| *ends <= self.clock.now()).is_some() {
            tracing::info!("every lease from before the restore has run out");
            self.journal.change();
            self.journal.then(Effect::Tell(News::RestoreWaitOver));
        }
    }

    /// Whether a session is from before a restore that no operator has acknowledged.
    pub(super) fn predates_restore(&self, session: SessionId) -> bool {
        self.recoveries.range(session..).any(|(_, it)| it.node == RESTORE_NODE && it.lost)
    }
}

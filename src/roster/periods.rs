//! When recovery periods and reprieves run: only while a backup could use them (B1).

use std::time::Duration;

use super::Roster;
use super::recovery::{Period, Recovery};
use super::session::Session;
use crate::model::{NodeId, Time};

/// A session keeps its pace if it is heard in each such fraction of its lease. That is two of the
/// library's heartbeats.
const PACE_DIVISOR: u32 = 3;
/// The longest that periods run on after a close.
const PARTING_MAX: Duration = Duration::from_secs(1);

/// Whether the sessions can reach the server. Its times are on the real clock.
#[derive(Default)]
pub struct Hearing {
    is_spoken_to: bool,
    /// When a live session was last heard. None from when the next word is overdue.
    last: Option<Time>,
    /// Periods run until then on the word of a session that has closed.
    parting_ends: Time,
    /// When the last survey was asked for.
    surveyed: Option<Time>,
}

impl Hearing {
    pub fn note_word(&mut self) {
        self.is_spoken_to = true;
    }

    /// Dates what was said in this turn.
    pub fn finish_turn(&mut self, now: Time) {
        if std::mem::take(&mut self.is_spoken_to) {
            self.last = Some(now);
        }
    }

    pub fn note_survey(&mut self, heard: bool, asked: Time) {
        self.last = self.last.max(self.surveyed.replace(asked).filter(|_| heard));
    }

    /// What the next survey says was heard may be of any age.
    pub fn skip_survey(&mut self) {
        self.surveyed = None;
    }
}

impl Session {
    fn pace(&self) -> Duration {
        self.entry.lease / PACE_DIVISOR
    }
}

impl Roster {
    /// Sessions that come and go, as `run --nowait` does, would otherwise never see a period end.
    pub(super) fn note_parting(&mut self, lease: Duration) {
        if self.recoveries.values().any(Recovery::is_timed) {
            self.hearing.parting_ends = self.clock.real() + PARTING_MAX.min(lease / PACE_DIVISOR);
        }
    }

    /// Takes `elapsed` off the periods that run, and starts those that can start.
    pub(super) fn run_periods(&mut self, elapsed: Duration) {
        let is_heard = self.listen() || self.clock.real() < self.hearing.parting_ends;
        let timed = self.recoveries.values().filter(|it| it.is_timed());
        for (session, backup) in timed.map(|it| (it.session, it.backup)).collect::<Vec<_>>() {
            let runs = is_heard && !backup.is_some_and(|it| self.waits_for_the_record(it));
            let recovery = self.recoveries.get_mut(&session).expect("it was just listed");
            for period in recovery.open.iter_mut().chain(&mut recovery.reprieve) {
                match (*period, self.config.recovery_period) {
                    (Period::Left(left), _) if runs => {
                        *period = Period::Left(left.saturating_sub(elapsed));
                    }
                    (Period::After(version), Some(length))
                        if self.shards_in_grace == 0 && self.journal.is_durable(version) =>
                    {
                        *period = Period::Left(length);
                    }
                    _ => {}
                }
            }
            if [recovery.open, recovery.reprieve].contains(&Period::OVER) {
                self.revise(session, Recovery::end_spent_periods);
            }
        }
    }

    /// Says whether the next word is not yet overdue. The quickest session sets the pace, or one
    /// long lease would hide a cut that fails all the others. A session that was already overdue
    /// when another was heard has troubles of its own, and comes last.
    fn listen(&mut self) -> bool {
        let Some(last) = self.hearing.last else { return false };
        let (silence, now) = (self.clock.real() - last, self.clock.now());
        let was_overdue = |it: &Session| it.lease_left(now) + silence + it.pace() < it.entry.lease;
        let live = self.sessions.iter().filter(|it| it.is_live());
        let quickest = live.min_by_key(|it| (was_overdue(it), it.pace()));
        self.hearing.last = quickest.is_some_and(|it| silence <= it.pace()).then_some(last);
        self.hearing.last.is_some()
    }

    /// A join waits for its own write, and for the end of the node's earlier session. A claim
    /// may wait for tokens.
    fn waits_for_the_record(&self, backup: NodeId) -> bool {
        let lacks_tokens = !self.journal.is_durable(self.tokens_version);
        self.sessions.of_node(backup).is_some_and(|it| !it.is_live() || lacks_tokens)
    }
}

//! Evicts sessions that heartbeat but hold others up: by leaving a recall unanswered (S2), or by
//! never finishing their restatement (R2). Only the shards can tell, so they are surveyed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Roster;
use super::ending::Cause;
use super::mail::{News, Progress};
use super::recovery::Recovery;
use super::session::Session;
use crate::model::{SessionId, Time};

/// However short its lease, a session gets this long to connect to the shards and restate.
const RESTATING_PATIENCE_MIN: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Watch {
    pub restating: bool,
    /// How far it has restated, and since when. None until it is back.
    restated: Option<(u64, Time)>,
    /// While it owes a recall: how many releases it has made, and since when.
    owing: Option<(u64, Time)>,
}

impl Watch {
    /// Whether it is from the record and has not come back.
    pub fn is_absent(&self) -> bool {
        self.restating && self.restated.is_none()
    }

    pub fn note_return(&mut self, now: Time) {
        self.restated.get_or_insert((0, now));
    }
}

/// The answers so far, summed over the shards.
pub struct Survey {
    pub asked: Time,
    /// The same on the real clock.
    really_asked: Time,
    awaited: usize,
    heard: bool,
    totals: BTreeMap<SessionId, Progress>,
}

/// For how long `count` has not moved.
fn standstill(last: &mut (u64, Time), count: u64, now: Time) -> Duration {
    if count != last.0 {
        *last = (count, now);
    }
    now - last.1
}

impl Session {
    fn is_watched(&self) -> bool {
        let has_duties = self.watch.restating || self.entry.recall_timeout.is_some();
        has_duties && self.is_live() && self.evicted.is_none()
    }

    fn judge(&mut self, progress: Progress, now: Time) {
        let watch = &mut self.watch;
        // A table that was handed over speaks for its locks, but not for its being alive.
        watch.restating = progress.restating || watch.is_absent();
        let patience = self.entry.lease.max(RESTATING_PATIENCE_MIN);
        let restated = watch.restated.as_mut().filter(|_| progress.restating);
        let stood_still = restated.map(|last| standstill(last, progress.restated, now));
        if stood_still.is_some_and(|it| it > patience) && !progress.is_unread {
            return self.evict(Cause::RestatingStalled);
        }
        if !progress.owes_recall {
            watch.owing = None;
            return;
        }
        let last = watch.owing.get_or_insert((progress.releases, now));
        let unanswered = standstill(last, progress.releases, now);
        if self.entry.recall_timeout.is_some_and(|timeout| unanswered > timeout)
            && !progress.is_unread
        {
            self.evict(Cause::RecallUnanswered);
        }
    }
}

impl Roster {
    pub(super) fn start_survey(&mut self) {
        if self.survey.is_some() {
            return;
        }
        let watched = self.sessions.iter().filter(|session| session.is_watched());
        let watched: Vec<_> = watched.map(|session| session.entry.session).collect();
        // While a period runs, even an empty survey shows whether the shards keep up and hear anyone.
        if !watched.is_empty() || self.recoveries.values().any(Recovery::is_timed) {
            self.survey = Some(Survey {
                asked: self.clock.now(),
                really_asked: self.clock.real(),
                awaited: self.config.shards,
                heard: false,
                totals: BTreeMap::new(),
            });
            self.news.push_back(News::Survey(watched));
        } else {
            self.hearing.skip_survey();
        }
    }

    pub(super) fn handle_surveyed(&mut self, answers: Vec<Progress>, heard: bool) {
        let survey = self.survey.as_mut().expect("shards answer only what was asked");
        for answer in answers {
            let add = |total: &mut Progress| {
                total.owes_recall |= answer.owes_recall;
                total.releases += answer.releases;
                total.restating |= answer.restating;
                total.restated += answer.restated;
                total.is_unread |= answer.is_unread;
            };
            survey.totals.entry(answer.session).and_modify(add).or_insert(answer);
        }
        survey.heard |= heard;
        survey.awaited -= 1;
        let Some(survey) = self.survey.take_if(|survey| survey.awaited == 0) else { return };
        self.hearing.note_survey(survey.heard, survey.really_asked);
        let now = self.clock.serving();
        for (id, total) in survey.totals {
            if let Some(session) = self.sessions.get_mut(id).filter(|it| it.is_watched()) {
                session.judge(total, now);
            }
        }
    }
}

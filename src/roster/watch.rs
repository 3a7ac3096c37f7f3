//! Evicts sessions that heartbeat but hold others up: by leaving a recall unanswered (S2), by having
//! no working connection to a shard (S7), or by never finishing their restatement (R2). Only the
//! shards can tell, so they are surveyed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Roster;
use super::arrears::Arrears;
use super::ending::Cause;
use super::mail::{News, Progress};
use super::recovery::Recovery;
use super::session::Session;
use crate::model::limits::{DOUBT_PATIENCES, PATIENCE_MIN};
use crate::model::{SessionId, Time};

#[derive(Default)]
pub struct Watch {
    pub restating: bool,
    /// How far it has restated, and since when. None until it is back.
    restated: Option<(u64, Time)>,
    /// While a shard doubts its connection: how far it has restated anywhere, and since when.
    doubted: Option<(u64, Time)>,
    arrears: Arrears,
    judged: Option<Time>,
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
    fn may_be_evicted(&self) -> bool {
        self.is_live() && self.evicted.is_none()
    }

    fn is_watched(&self) -> bool {
        let Watch { restating, doubted, .. } = self.watch;
        let has_duties = restating || doubted.is_some() || self.entry.recall_timeout.is_some();
        has_duties && self.may_be_evicted()
    }

    fn judge(&mut self, progress: Progress, now: Time) {
        let watch = &mut self.watch;
        // A table that was handed over speaks for its locks, but not for its being alive.
        watch.restating = progress.restating || watch.is_absent();
        let restated = watch.restated.as_mut().filter(|_| progress.restating);
        let stood_still = restated.map(|last| standstill(last, progress.restated, now));
        // One that is not back has heard no recall, and has the time that R5 gives it.
        if watch.is_absent() {
            watch.arrears.excuse(now);
        }
        let is_in_doubt = progress.is_in_doubt && !watch.is_absent();
        watch.doubted = watch.doubted.or(Some((progress.advances, now))).filter(|_| is_in_doubt);
        let elapsed = now - watch.judged.replace(now).unwrap_or(now);
        // A client may give up a connection because the shard is behind with it.
        if let Some((_, since)) = watch.doubted.as_mut().filter(|_| progress.is_unread) {
            *since = now.min(*since + elapsed);
        }
        let doubted = watch.doubted.as_mut().map(|last| standstill(last, progress.advances, now));
        // Only a session with a timeout is in every survey. Of another, one shard may speak alone.
        let is_overdue = |timeout| watch.arrears.update(progress.owed, now) > timeout;
        let is_overdue = self.entry.recall_timeout.is_some_and(is_overdue);
        if progress.is_unread {
            return;
        }
        let patience = self.entry.lease.max(PATIENCE_MIN);
        if stood_still.is_some_and(|it| it > patience) {
            self.evict(Cause::RestatingStalled);
        } else if let Some(shard) = progress.blocks_at
            && doubted.is_some_and(|it| it > DOUBT_PATIENCES * patience)
        {
            self.evict(Cause::CutOff(shard));
        } else if is_overdue {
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
        let is_wanted = std::mem::take(&mut self.is_survey_wanted) || !watched.is_empty();
        if is_wanted || self.recoveries.values().any(Recovery::is_timed) {
            self.survey = Some(Survey {
                asked: self.clock.now(),
                really_asked: self.clock.real(),
                awaited: self.config.shards,
                heard: false,
                totals: BTreeMap::new(),
            });
            self.news.push_back(News::Survey(watched, self.clock.serving()));
        } else {
            self.hearing.skip_survey();
        }
    }

    pub(super) fn handle_surveyed(&mut self, answers: Vec<Progress>, heard: bool) {
        let survey = self.survey.as_mut().expect("shards answer only what was asked");
        for answer in answers {
            let add = |total: &mut Progress| {
                total.owed.add(answer.owed);
                total.is_in_doubt |= answer.is_in_doubt;
                total.blocks_at = total.blocks_at.or(answer.blocks_at);
                total.advances += answer.advances;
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
            if let Some(session) = self.sessions.get_mut(id).filter(|it| it.may_be_evicted()) {
                session.judge(total, now);
            }
        }
    }
}

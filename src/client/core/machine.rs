//! A session and its lanes, for one thread.

use super::lane::{Answer, leaves_claim_undecided};
use super::{Lane, Lanes, Line, Link, Part, Phase, Resumption, Session, reshard};
use crate::client::{Error, Event, Held, Release, Request};
use crate::model::{Backup, ByteRange, LockId, Mode, ModeSet, SessionId, Time, Token};
use crate::wire::{Route, Verdict};

impl<P: Part> Lanes for Vec<P> {
    type Part = P;

    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn with<R>(&mut self, shard: usize, act: impl FnOnce(&mut P) -> R) -> R {
        act(&mut self[shard])
    }
}

/// A driver repeats these steps:
/// 1. give each [`link`](Self::link) its connection, and write its output;
/// 2. wait for input or the [`deadline`](Self::deadline);
/// 3. hand the links their input, and call [`handle_time`](Self::handle_time);
/// 4. take each [`next_event`](Self::next_event), making requests as it goes.
///
/// A shard's frames take effect only in step 4, so what the machine believes is always what its
/// host has been told.
pub struct Machine {
    pub session: Session,
    lanes: Vec<Lane>,
    /// The lane whose input is being read.
    reading: usize,
    has_reported_end: bool,
}

impl Machine {
    /// `seed` keys its tables, and is to be random.
    pub fn new(session: Session, seed: u64) -> Self {
        let lanes = vec![session.first_lane(seed)];
        let mut machine = Self { session, lanes, reading: 0, has_reported_end: false };
        machine.turn();
        machine
    }

    /// Goes on with a session whose last process has ended. `holds` must overstate nothing (S4).
    pub fn resume(
        session: Session,
        seed: u64,
        resumption: &Resumption,
        holds: impl IntoIterator<Item = (LockId, Mode, Token)>,
    ) -> Self {
        let mut machine = Self::new(session.resuming(resumption), seed);
        let lane = &mut machine.lanes[0];
        lane.seen = Token::new(resumption.seen);
        holds.into_iter().for_each(|(lock, mode, token)| lane.resume_hold(lock, mode, token));
        machine
    }

    pub fn resumption(&self) -> Option<Resumption> {
        self.session.resumption(self.lanes.iter().map(|lane| lane.seen).max()?)
    }

    /// Whether every shard has confirmed the restatement on its present connection.
    pub fn has_restated(&self) -> bool {
        self.phase() == Phase::Open && self.lanes.iter().all(Lane::is_in_step)
    }

    /// The modes for which requests wait behind the ordinary hold on a whole lock (G4).
    pub fn awaited(&self, lock: LockId) -> ModeSet {
        let entry = self.lanes[lock.shard(self.lanes.len())].entry(lock, None);
        entry.hold.map_or(ModeSet::EMPTY, |hold| hold.awaited)
    }

    /// The lines that may have a connection.
    pub fn lines(&self) -> impl ExactSizeIterator<Item = Line> + use<> {
        (0..self.lanes.len() + 2).map(Line::numbered)
    }

    pub fn link(&mut self, line: Line) -> &mut Link {
        match line {
            Line::Lookout => &mut self.session.lookout.link,
            Line::Session(Route::Control) => &mut self.session.control,
            Line::Session(Route::Shard(shard)) => &mut self.lanes[shard].link,
        }
    }

    pub fn deadline(&self) -> Time {
        match self.phase() {
            Phase::Ended => Time::NEVER,
            _ => self.lanes.iter().map(Lane::deadline).fold(self.session.deadline(), Time::min),
        }
    }

    /// While the locks are dealt out anew, `keep_alive` is to drive the session's own two links.
    pub fn handle_time(&mut self, now: Time, mut keep_alive: impl FnMut(&mut Session)) {
        self.session.turn(now, &mut self.lanes);
        while let shards = self.session.shards()
            && shards != self.lanes.len()
        {
            self.lanes = reshard(&mut self.lanes, shards, || keep_alive(&mut self.session));
            self.reading = 0;
            self.turn();
        }
    }

    fn turn(&mut self) {
        self.session.turn(Time(0), &mut self.lanes);
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.session.standing().phase()
    }

    /// Until when the session's holds may be trusted (S1).
    pub fn valid_until(&self) -> Time {
        self.session.standing().valid_until()
    }

    /// The error with which the session has ended, unless it has closed.
    pub fn failure(&self) -> Option<Error> {
        let error = (self.phase() == Phase::Ended).then(|| self.session.standing().error());
        error.filter(|error| !matches!(error, Error::Closed))
    }

    /// The next answer or notice. There is none before `Ready`, unless joining fails.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.next_event_noting(|_| {})
    }

    /// The same, and names each lock whose [`awaited`](Self::awaited) modes change with no recall.
    #[inline(always)]
    pub fn next_event_noting(&mut self, mut note: impl FnMut(LockId)) -> Option<Event> {
        loop {
            let phase = self.phase();
            if phase != Phase::Joining && !self.session.events.is_empty() {
                return self.session.events.pop_front();
            }
            if !self.session.reads_answers() {
                return self.last_event();
            }
            let lane = self.lane_with_answers()?;
            let answer = lane.next_answer();
            if lane.calls {
                self.turn();
            }
            match answer {
                // The hold is as good as released.
                Some(Answer::Event(Event::Recall { .. })) if phase != Phase::Open => {}
                Some(Answer::Event(event)) => return Some(event),
                Some(Answer::Awaited(lock, _)) => note(lock),
                _ => {}
            }
        }
    }

    /// Whether [`next_event`](Self::next_event) has anything to look at.
    pub fn has_events(&self) -> bool {
        self.phase() != Phase::Joining && !self.session.events.is_empty()
            || self.session.reads_answers() && self.lanes.iter().any(Lane::has_answers)
            || self.phase() == Phase::Ended && !self.has_reported_end
    }

    #[cold]
    fn last_event(&mut self) -> Option<Event> {
        let is_due =
            self.phase() == Phase::Ended && !std::mem::replace(&mut self.has_reported_end, true);
        is_due.then(|| self.failure().map_or(Event::Closed, Event::Lost))
    }

    /// Stays with one until its input is used up.
    #[inline]
    fn lane_with_answers(&mut self) -> Option<&mut Lane> {
        if !self.lanes[self.reading].has_answers() {
            let mut turn = (self.reading..self.lanes.len()).chain(0..self.reading);
            self.reading = turn.find(|&shard| self.lanes[shard].has_answers())?;
        }
        Some(&mut self.lanes[self.reading])
    }

    #[inline(always)]
    fn lane_of(&mut self, lock: LockId) -> &mut Lane {
        let shard = lock.shard(self.lanes.len());
        &mut self.lanes[shard]
    }

    #[inline]
    fn check_open(&self) -> Result<(), Error> {
        if self.phase() <= Phase::Open { Ok(()) } else { Err(Error::Closed) }
    }

    /// The ordinary hold on a lock, or the one inherited from a session.
    pub fn held(&self, lock: LockId, from: Option<SessionId>) -> Option<Held> {
        let mut runs = self.lanes[lock.shard(self.lanes.len())].held(lock, from, ByteRange::WHOLE);
        runs.next().filter(|(range, _)| range.is_whole()).map(|(_, held)| held)
    }

    pub fn held_ranges(&self, lock: LockId, from: Option<SessionId>) -> Vec<(ByteRange, Held)> {
        self.lanes[lock.shard(self.lanes.len())].held(lock, from, ByteRange::WHOLE).collect()
    }

    /// Asks for a lock, or with `from` claims that session's hold on it.
    #[inline(always)]
    pub fn request(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        request: Request,
        now: impl FnOnce() -> Time,
    ) -> Result<(), Error> {
        self.check_open()?;
        self.lane_of(lock).request(lock, from, request, now)
    }

    /// Downgrades a hold to `keep`, or releases it.
    #[inline(always)]
    pub fn lower(&mut self, lock: LockId, keep: Option<Mode>, how: Release) -> Result<(), Error> {
        self.check_open()?;
        let lane = self.lane_of(lock);
        keep.map(|_| lane.check_room_to_downgrade()).transpose()?;
        lane.lower(lock, keep, how, None)
    }

    /// Withdraws a request or a claim. Says whether there was one; if so it is refused.
    pub fn cancel(&mut self, lock: LockId, from: Option<SessionId>) -> bool {
        self.cancel_range(lock, from, ByteRange::WHOLE)
    }

    /// The same for each that overlaps `range`.
    pub fn cancel_range(
        &mut self,
        lock: LockId,
        from: Option<SessionId>,
        range: ByteRange,
    ) -> bool {
        let lane = self.lane_of(lock);
        let had_one = lane.cancel_within(lock, from, range);
        if !lane.link.is_up() {
            self.turn();
        }
        had_one
    }

    pub fn set_backup(&mut self, backup: Backup) -> Result<(), Error> {
        self.open_session()?.set_backup(backup, None, None)
    }

    pub fn open_session(&mut self) -> Result<&mut Session, Error> {
        self.check_open().map(|()| &mut self.session)
    }

    pub fn name_lock(&mut self, name: &str) -> LockId {
        let lock = name.into();
        self.lane_of(lock).name_lock(lock, name);
        lock
    }

    pub fn inspect(&mut self, lock: LockId) -> Result<(), Error> {
        self.check_open()?;
        self.lane_of(lock).inspect(lock, None)
    }

    pub fn conclude(&mut self, failed: SessionId, verdict: Verdict) -> Result<(), Error> {
        self.check_open()?;
        self.session.conclude(failed, verdict, None);
        // With its link down a claim ends at once, and the host may not have read of that yet (B4).
        let unread = self.session.events.iter().find_map(|event| match *event {
            Event::Refused { inherited_from, reason, .. } if inherited_from == Some(failed) => {
                leaves_claim_undecided(reason).then_some(reason)
            }
            _ => None,
        });
        if let Some(reason) = unread {
            self.session.retract_done(failed, reason);
        }
        self.turn();
        Ok(())
    }

    /// Withdraws every request, releases every hold, and ends the session cleanly (S6).
    pub fn close(&mut self) -> Result<(), Error> {
        self.check_open()?;
        self.session.close();
        self.turn();
        Ok(())
    }

    pub fn abandon(&mut self) {
        self.session.abandon();
        self.turn();
    }
}

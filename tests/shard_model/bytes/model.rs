//! An array of plain locks, and one queue. It is slow, and each rule is a line or two.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use heirlock::{ByteRange, Mode, Refusal, SessionId, Token};

/// The last stands for all from there on.
pub const BYTES: usize = 10;

pub const RARE_PATHS: [&str; 12] = [
    "repeated",
    "tokens are joined",
    "passes a waiter",
    "deadlock",
    "across",
    "grows",
    "grows over its own",
    "keeps a stronger mode",
    "unrecovered",
    "claim is granted in part",
    "claim is late in part",
    "whole claim is late",
];

pub fn range(start: usize, end: usize) -> ByteRange {
    ByteRange::new(start as u64, if end == BYTES { u64::MAX } else { end as u64 })
}

pub fn bytes_of(range: ByteRange) -> Range<usize> {
    range.start() as usize..range.end().min(BYTES as u64) as usize
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub session: SessionId,
    pub range: ByteRange,
    pub desired: ByteRange,
    pub mode: Mode,
}

/// By byte: the mode granted, or none if that came too late, and whether it is unrecovered.
type Granted = [Option<(Option<Mode>, bool)>; BYTES];

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub session: SessionId,
    pub range: ByteRange,
    pub token: Option<Token>,
    pub outcome: Result<Granted, Refusal>,
}

#[derive(Clone, Copy)]
struct Failed {
    marked: bool,
    is_firm: bool,
    /// Its mode, and whether it has been claimed.
    orphan: Option<(Mode, bool)>,
    heir: Option<(SessionId, Mode, Token)>,
}

#[derive(Default)]
struct Byte {
    holds: BTreeMap<SessionId, (Mode, Token)>,
    failed: BTreeMap<SessionId, Failed>,
}

impl Byte {
    fn mode_of(&self, session: SessionId) -> Option<Mode> {
        self.holds.get(&session).map(|hold| hold.0)
    }

    fn covers(&self, session: SessionId, mode: Mode) -> bool {
        self.mode_of(session).is_some_and(|held| held.covers(mode))
    }

    fn admits(&self, session: SessionId, mode: Mode) -> bool {
        let others = self.holds.iter().filter(|it| *it.0 != session).map(|it| it.1.0);
        others.chain(self.failed.values().filter_map(|it| Some(it.heir?.1))).all(|it| it.fits(mode))
    }
}

#[derive(Default)]
pub struct Model {
    bytes: [Byte; BYTES],
    pub queue: Vec<Request>,
    /// Whether each is open.
    pub failures: BTreeMap<SessionId, bool>,
    /// Its own are far above the shard's, until they are adopted.
    fresh_tokens: u64,
    highest: [Option<Token>; BYTES],
    pub answers: Vec<Answer>,
    pub reached: BTreeSet<&'static str>,
}

const FRESH: u64 = 1 << 50;

impl Model {
    fn within(&self, range: ByteRange) -> impl Iterator<Item = &Byte> {
        self.bytes[bytes_of(range)].iter()
    }

    fn is_held_back(&self, byte: &Byte) -> bool {
        byte.failed.keys().any(|from| self.failures[from])
    }

    fn take_token(&mut self) -> Token {
        self.fresh_tokens += 1;
        Token::new(FRESH + self.fresh_tokens)
    }

    fn refuse(&mut self, session: SessionId, range: ByteRange, reason: Refusal) {
        self.answers.push(Answer { session, range, token: None, outcome: Err(reason) });
    }

    pub fn has_request(&self, session: SessionId, range: ByteRange) -> bool {
        self.queue.iter().any(|it| it.session == session && it.range.overlaps(range))
    }

    fn is_across(&self, Request { session, range, mode, .. }: Request) -> bool {
        let mut held = self.within(range).filter_map(|byte| byte.mode_of(session));
        held.any(|held| !held.covers(mode) && !mode.covers(held))
    }

    /// Whether the session of `holder` blocks `other` on a byte that both want.
    fn blocks(&self, holder: &Request, other: &Request) -> bool {
        let both = holder.range.intersection(other.range);
        let blocks =
            |byte: &Byte| byte.mode_of(holder.session).is_some_and(|it| !it.fits(other.mode));
        !both.is_empty() && self.within(both).any(blocks)
    }

    fn may_go(&self, Request { session, range, mode, .. }: Request, ahead: &[Request]) -> bool {
        let is_free = |it: &Byte| {
            it.covers(session, mode) || it.admits(session, mode) && !self.is_held_back(it)
        };
        let is_ahead = |it: &Request| it.range.overlaps(range) && it.mode != Mode::Null;
        self.within(range).all(is_free) && (mode == Mode::Null || !ahead.iter().any(is_ahead))
    }

    pub fn acquire(
        &mut self,
        request @ Request { session, range, mode, .. }: Request,
        nowait: bool,
    ) {
        let tokens = BTreeSet::from_iter(
            self.within(range).filter_map(|it| Some(it.holds.get(&session)?.1)),
        );
        let place =
            self.queue.iter().position(|it| self.blocks(&request, it)).unwrap_or(self.queue.len());
        if self.is_across(request) {
            self.reached.insert("across");
            self.refuse(session, range, Refusal::Deadlock);
        } else if self.within(range).all(|byte| byte.covers(session, mode)) {
            let repeated = tokens.first().copied().filter(|_| tokens.len() == 1);
            self.reached.insert(if repeated.is_some() { "repeated" } else { "tokens are joined" });
            self.grant(Request { desired: range, ..request }, repeated);
        } else if self.may_go(request, &self.queue[..place]) {
            self.grant(request, None);
        } else if nowait {
            self.refuse(session, range, Refusal::WouldBlock);
        } else if self.queue[place..].iter().any(|it| self.blocks(it, &request)) {
            self.reached.insert("deadlock");
            self.refuse(session, range, Refusal::Deadlock);
        } else {
            self.reached.extend((place < self.queue.len()).then_some("passes a waiter"));
            self.queue.insert(place, request);
        }
    }

    fn grant(
        &mut self,
        Request { session, range, desired, mode }: Request,
        repeated: Option<Token>,
    ) {
        let is_free = |&index: &usize| {
            let (byte, alone) = (&self.bytes[index], self::range(index, index + 1));
            let gives_way = |held: Mode| held != mode && mode.covers(held) && !held.is_dirty();
            byte.failed.is_empty()
                && byte.admits(session, mode)
                && byte.mode_of(session).is_none_or(gives_way)
                && !self.queue.iter().any(|it| it.range.overlaps(alone))
        };
        let (required, desired) = (bytes_of(range), bytes_of(desired));
        let start = (desired.start..required.start)
            .rev()
            .take_while(is_free)
            .last()
            .unwrap_or(required.start);
        let end = (required.end..desired.end)
            .take_while(is_free)
            .last()
            .map_or(required.end, |it| it + 1);
        let (token, mut granted) = (repeated.unwrap_or_else(|| self.take_token()), [None; BYTES]);
        for (index, byte) in self.bytes.iter_mut().enumerate().take(end).skip(start) {
            let held = byte.mode_of(session);
            let kept = held.filter(|held| held.covers(mode));
            if kept.is_none() && mode != Mode::Null {
                let lapses = |it: &&mut Failed| !it.heir.is_some_and(|heir| heir.1.is_dirty());
                byte.failed.values_mut().filter(lapses).for_each(|failed| failed.orphan = None);
            }
            byte.holds.insert(session, (kept.unwrap_or(mode), token));
            let marked = byte.failed.values().any(|failed| failed.marked);
            granted[index] = Some((byte.mode_of(session), marked));
            let grows = !required.contains(&index);
            let paths = [
                (grows, "grows"),
                (grows && held.is_some(), "grows over its own"),
                (kept.is_some_and(|it| it != mode) && repeated.is_none(), "keeps a stronger mode"),
                (marked, "unrecovered"),
            ];
            self.reached.extend(paths.iter().filter(|it| it.0).map(|it| it.1));
        }
        self.answers.push(Answer { session, range, token: Some(token), outcome: Ok(granted) });
    }

    pub fn cancel(&mut self, session: SessionId, range: ByteRange) {
        self.queue.retain(|it| (it.session, it.range) != (session, range));
        self.refuse(session, range, Refusal::Cancelled);
    }

    pub fn tokens_within(&self, range: ByteRange) -> Vec<(SessionId, Token)> {
        let holds =
            self.within(range).flat_map(|byte| byte.holds.iter().map(|(&who, it)| (who, it.1)));
        let heirs =
            self.within(range).flat_map(|byte| byte.failed.values().filter_map(|it| it.heir));
        holds.chain(heirs.map(|(who, _, token)| (who, token))).collect()
    }

    pub fn lower(
        &mut self,
        session: SessionId,
        range: ByteRange,
        token: Token,
        keep: Option<Mode>,
        settled: bool,
    ) {
        let is_named = |mode: Mode, its| its == token && keep.is_none_or(|keep| mode.covers(keep));
        for byte in &mut self.bytes[bytes_of(range)] {
            if let Some(&(mode, _)) = byte.holds.get(&session).filter(|it| is_named(it.0, it.1)) {
                byte.holds.remove(&session);
                byte.holds.extend(keep.map(|keep| (session, (keep, token))));
                byte.failed.values_mut().for_each(|it| it.marked &= !(settled && mode.is_dirty()));
            }
            for failed in byte.failed.values_mut() {
                let Some((_, mode, _)) = failed.heir.filter(|it| is_named(it.1, it.2)) else {
                    continue;
                };
                failed.heir = keep.map(|keep| (session, keep, token));
                if settled && mode.is_dirty() {
                    (failed.marked, failed.orphan) = (false, None);
                } else if keep == Some(Mode::ProtectedWrite) {
                    failed.orphan.iter_mut().for_each(|orphan| orphan.0 = Mode::ProtectedWrite);
                }
            }
        }
        for request in self.queue.clone() {
            if self.is_across(request) {
                self.queue.retain(|it| (it.session, it.range) != (request.session, request.range));
                self.refuse(request.session, request.range, Refusal::Deadlock);
            }
        }
    }

    pub fn freeze(&mut self, session: SessionId) {
        self.queue.retain(|it| it.session != session);
    }

    pub fn fail(&mut self, session: SessionId) {
        self.failures.insert(session, true);
        for byte in &mut self.bytes {
            if let Some((mode, _)) = byte.holds.remove(&session).filter(|it| it.0.is_dirty()) {
                let orphan = Some((mode, false));
                byte.failed
                    .insert(session, Failed { marked: true, is_firm: false, orphan, heir: None });
            }
        }
    }

    pub fn close(&mut self, from: SessionId, done: bool) {
        self.failures.insert(from, false);
        for failed in self.bytes.iter_mut().filter_map(|byte| byte.failed.get_mut(&from)) {
            failed.marked &= !(done && failed.orphan.take_if(|orphan| done && !orphan.1).is_some());
        }
    }

    pub fn claim(&mut self, session: SessionId, from: SessionId, range: ByteRange) {
        let nobody = SessionId::new(0);
        let mode_for = |byte: &Byte| {
            let failed = byte.failed.get(&from)?;
            let orphan = failed.orphan.map(|it| it.0).filter(|&mode| byte.admits(nobody, mode));
            let mode = failed.heir.map(|heir| heir.1).or(orphan);
            (mode.is_some() || failed.marked).then_some(mode)
        };
        let modes =
            Vec::from_iter(bytes_of(range).filter_map(|it| Some((it, mode_for(&self.bytes[it])?))));
        let is_late = modes.iter().any(|it| it.1.is_none());
        let held = Vec::from_iter(modes.iter().filter(|it| it.1.is_some()).map(|it| it.0));
        if held.is_empty() || is_late && range.is_whole() {
            self.reached.extend((!held.is_empty()).then_some("whole claim is late"));
            for index in held {
                let failed = self.bytes[index].failed.get_mut(&from).unwrap();
                failed.marked |= failed.heir.is_none();
                failed.orphan.iter_mut().for_each(|orphan| orphan.1 = true);
            }
            return self.refuse(
                session,
                range,
                if is_late { Refusal::TooLate } else { Refusal::NotHeld },
            );
        }
        let tokens = BTreeSet::from_iter(
            held.iter().map(|&it| self.bytes[it].failed[&from].heir.map(|it| it.2)),
        );
        let repeated = tokens.first().copied().flatten().filter(|_| tokens.len() == 1);
        let (token, mut granted) = (repeated.unwrap_or_else(|| self.take_token()), [None; BYTES]);
        self.reached.extend(is_late.then_some("claim is late in part"));
        self.reached
            .extend((modes.len() < bytes_of(range).len()).then_some("claim is granted in part"));
        for (index, mode) in modes {
            let all = &mut self.bytes[index].failed;
            let has_other_mark = all.iter().any(|(&other, it)| other != from && it.marked);
            granted[index] = Some((mode, mode.is_none() || has_other_mark));
            let (Some(mode), Some(failed)) = (mode, all.get_mut(&from)) else { continue };
            if failed.heir.replace((session, mode, token)).is_none() {
                (failed.marked, failed.orphan) = (true, Some((mode, true)));
            }
        }
        self.answers.push(Answer { session, range, token: Some(token), outcome: Ok(granted) });
    }

    /// A grant in the middle of a sweep stops at bytes that the sweep has yet to reach (X3).
    pub fn grow_no_further_than(&mut self, heard: &[Answer]) {
        for request in &mut self.queue {
            let answer =
                heard.iter().find(|it| (it.session, it.range) == (request.session, request.range));
            let Some(Answer { outcome: Ok(granted), .. }) = answer else { continue };
            let (first, last) = (
                granted.iter().position(Option::is_some),
                granted.iter().rposition(Option::is_some),
            );
            request.desired =
                request.desired.intersection(range(first.unwrap(), last.unwrap() + 1));
        }
    }

    pub fn serve(&mut self) {
        self.tidy();
        while let Some(index) =
            (0..self.queue.len()).find(|&it| self.may_go(self.queue[it], &self.queue[..it]))
        {
            let request = self.queue.remove(index);
            self.grant(request, None);
        }
        self.tidy();
    }

    fn tidy(&mut self) {
        for byte in &mut self.bytes {
            byte.failed.retain(|from, it| {
                let is_open = self.failures[from];
                let is_pending = it.heir.is_some() || is_open && it.orphan.is_some_and(|it| !it.1);
                it.is_firm = it.marked && (it.is_firm || !is_pending);
                it.marked || it.heir.is_some() || is_open
            });
        }
    }

    /// Takes the shard's token for each new grant, and checks that those rise for each byte (G6).
    pub fn adopt_tokens(
        &mut self,
        expected: &mut [Answer],
        real: &[(SessionId, ByteRange, Token)],
    ) {
        for answer in expected.iter_mut().filter(|it| it.token > Some(Token::new(FRESH))) {
            let real = real.iter().find(|it| (it.0, it.1) == (answer.session, answer.range));
            let (Some(&(.., real)), Some(own)) = (real, answer.token) else { continue };
            answer.token = Some(real);
            for (byte, highest) in self.bytes.iter_mut().zip(&mut self.highest) {
                let heirs =
                    byte.failed.values_mut().filter_map(|it| Some(&mut it.heir.as_mut()?.2));
                for token in byte
                    .holds
                    .values_mut()
                    .map(|it| &mut it.1)
                    .chain(heirs)
                    .filter(|it| **it == own)
                {
                    *token = real;
                    assert!(highest.replace(real) < Some(real), "token {real} does not rise");
                }
            }
        }
    }

    pub fn mode_of(&self, byte: usize, holder: SessionId, from: Option<SessionId>) -> Option<Mode> {
        match from {
            None => self.bytes[byte].mode_of(holder),
            Some(from) => Some(self.bytes[byte].failed.get(&from)?.heir?.1),
        }
    }

    pub fn awaited(
        &self,
        live: &[SessionId],
    ) -> BTreeMap<(usize, SessionId, Option<SessionId>), Vec<Mode>> {
        let mut awaited = BTreeMap::new();
        for (index, byte) in self.bytes.iter().enumerate().filter(|it| !self.is_held_back(it.1)) {
            let holds = byte.holds.iter().map(|(&who, hold)| (who, None, hold.0));
            let heirs = byte
                .failed
                .iter()
                .filter_map(|(&from, it)| Some((it.heir?.0, Some(from), it.heir?.1)));
            for (holder, from, held) in holds.chain(heirs).filter(|it| live.contains(&it.0)) {
                let waits = |mode: &Mode| {
                    let mut queue =
                        self.queue.iter().filter(|it| bytes_of(it.range).contains(&index));
                    queue.any(|it| {
                        it.mode == *mode
                            && !held.fits(*mode)
                            && (it.session, from) != (holder, None)
                    })
                };
                let modes = Vec::from_iter(Mode::ALL.into_iter().filter(waits));
                awaited.extend((!modes.is_empty()).then_some(((index, holder, from), modes)));
            }
        }
        awaited
    }

    pub fn firm_marks(&self) -> [Vec<SessionId>; BYTES] {
        self.bytes
            .each_ref()
            .map(|it| it.failed.iter().filter(|it| it.1.is_firm).map(|it| *it.0).collect())
    }
}

//! Does each step to a real shard and to the model, and compares what they say.

use std::collections::BTreeMap;
use std::time::Duration;

use heirlock::internals::model::Time;
use heirlock::internals::record::{Mark, MarkKind};
use heirlock::internals::roster::mail::{
    FreezeReport, Joined, Load, MarkChange, MarkSummary, News, Progress, RecoveryState, Report,
    Term,
};
use heirlock::internals::shard::{RecoveryScope, Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::internals::wire::{
    Ask, Fault, Features, Hello, Message, Rejection, Role, Route, ShardReply, ShardRequest,
    split_frame,
};
use heirlock::{Backup, Grant, LockId, Mode, NodeId, SessionId, Token};

use crate::lock::{Reply, Said, hears_of_waits};
use crate::model::{Life, Model, Session};
use crate::standby::{Standby, check_succession};

const OPERATOR: PeerId = PeerId(0);
const FIRST_TOKEN: u64 = 1_000_000;
/// More locks than one slice of the sweep visits.
const PADDING: usize = 80;

pub struct Driver {
    pub model: Model,
    /// What the shard has reported of each frozen session.
    pub frozen: BTreeMap<SessionId, FreezeReport>,
    /// What it last reported of each recovery.
    pub marks: BTreeMap<SessionId, MarkSummary>,
    pub steps: Vec<String>,
    /// What it has reported for the record.
    recorded: BTreeMap<Mark, MarkKind>,
    shard: Shard,
    out: Outbox,
    standby: Option<Standby>,
    /// The session whose locks only fill the table.
    padder: Option<SessionId>,
    /// There has been news since the sweep last ran to its end.
    is_behind: bool,
    is_mid_pass: bool,
    real_tokens: BTreeMap<Token, Token>,
    highest_tokens: BTreeMap<LockId, Token>,
}

fn peer_of(session: SessionId) -> PeerId {
    PeerId(session.get() as usize)
}

pub fn joined(session: SessionId, node: NodeId, backup: Backup) -> Joined {
    let (lease, has_recall_timeout) = (Duration::from_secs(1), node % 2 == 1);
    Joined { session, node, key: 7, backup, lease, has_recall_timeout }
}

impl Driver {
    pub fn new(scope: RecoveryScope, seed: u64) -> Self {
        let config = ShardConfig { index: 0, shards: 1, scope, quota: Default::default(), seed };
        let (first_token, token_limit) = (FIRST_TOKEN, 1 << 40);
        let term = Term { cluster: 1, epoch: 1, first_token, token_limit, ..Term::default() };
        let mut driver = Self {
            model: Model::default(),
            frozen: BTreeMap::new(),
            marks: BTreeMap::new(),
            steps: Vec::new(),
            recorded: BTreeMap::new(),
            shard: Shard::new(config, term, Time(0)),
            out: Outbox::default(),
            standby: None,
            padder: None,
            is_behind: false,
            is_mid_pass: false,
            real_tokens: BTreeMap::new(),
            highest_tokens: BTreeMap::new(),
        };
        driver.model.world.scope = scope;
        driver.connect(OPERATOR, Role::Operator);
        driver
    }

    /// Fills the bottom of the table with locks that every session shares. The sweep walks down,
    /// so after a session's end it does the model's locks in its first slice and is then still
    /// under way.
    pub fn pad(&mut self) {
        let padder = self.join(NodeId::MAX, Backup::WriteThrough);
        self.take_padding(padder);
        self.padder = Some(padder);
    }

    fn take_padding(&mut self, session: SessionId) {
        for number in 0..PADDING as u64 {
            let request = ShardRequest::Acquire(LockId::pair(1, number), Ask::new(Mode::Null));
            self.send(peer_of(session), request);
        }
        self.out.unsent(peer_of(session)).clear();
    }

    pub fn padder(&self) -> Option<SessionId> {
        self.padder
    }

    fn connect(&mut self, peer: PeerId, role: Role) {
        self.out.reset(peer);
        let mut hello = Hello::new(Route::Shard(0), role);
        hello.features.set(Features::AWAITED, hears_of_waits(SessionId::new(peer.0 as u64)));
        self.send(peer, hello);
        assert!(!self.out.is_closing(peer));
        self.out.unsent(peer).clear();
    }

    fn send<'a>(&mut self, peer: PeerId, message: impl Message<'a>) {
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        self.shard.handle_bytes(peer, &bytes, &mut self.out);
        // The model replies at once.
        self.out.stop_withholding();
    }

    pub fn link_standby(&mut self) {
        self.standby = Some(Standby::link(&mut self.shard, &mut self.out));
    }

    pub fn check_succession(&mut self, shards: usize) {
        self.work(true);
        check_succession(&self.shard, &self.model.world, shards);
    }

    fn turn(&mut self) -> bool {
        let has_more = self.shard.work(&mut self.out);
        self.out.stop_withholding();
        if self.standby.as_mut().is_some_and(|it| it.follow(&mut self.shard, &mut self.out)) {
            self.model.world.reached.push("standby is in step");
        }
        has_more
    }

    fn tell(&mut self, news: News) {
        self.steps.push(format!("{news:?}"));
        self.shard.handle_news(news, &mut self.out);
        self.is_behind = true;
    }

    pub fn join(&mut self, node: NodeId, backup: Backup) -> SessionId {
        let session = SessionId::new(self.model.world.sessions.len() as u64 + 1);
        self.model.world.sessions.insert(session, Session { node, backup, life: Life::Live });
        self.tell(News::Joined(joined(session, node, backup)));
        let role =
            Role::Attach { session, node, key: 7, cluster: 1, epoch: 1, seen: Token::new(0) };
        self.connect(peer_of(session), role);
        // While the whole shard is held back they would queue, unknown to the model.
        if self.padder.is_some() && !self.model.world.holds_everything_back() {
            self.take_padding(session);
        }
        session
    }

    pub fn set_backup(&mut self, session: SessionId, backup: Backup) {
        self.model.session(session).backup = backup;
        self.tell(News::BackupChanged(session, backup));
    }

    pub fn freeze(&mut self, session: SessionId) {
        self.model.freeze(session);
        self.tell(News::Freeze(session));
    }

    /// Ends a frozen session as the roster would.
    pub fn end(&mut self, session: SessionId) {
        let FreezeReport { dirty, inherited_from, .. } = self.frozen.remove(&session).unwrap();
        for from in inherited_from {
            let recovery = self.model.world.recovery(from).expect("its marks keep it remembered");
            self.revise(RecoveryState { reprieve: true, ..recovery });
        }
        let Session { node, backup, .. } = *self.model.session(session);
        if dirty && backup != Backup::WriteThrough {
            let (backup, open) = (backup.node(), backup.node().is_some());
            let (reprieve, done, lost) = Default::default();
            self.revise(RecoveryState { session, node, backup, open, reprieve, done, lost });
        } else {
            self.model.world.reached.extend(dirty.then_some("write-through failure"));
            self.model.set_life(session, Life::Gone);
            self.tell(News::Gone(session));
        }
    }

    pub fn revise(&mut self, recovery: RecoveryState) {
        self.model.set_life(recovery.session, Life::Failed(recovery));
        self.tell(News::Recovery(recovery));
    }

    pub fn linger(&mut self, session: SessionId) {
        self.model.world.lingering.insert(session);
        self.tell(News::Lingers(session));
    }

    pub fn forget(&mut self, session: SessionId) {
        self.marks.remove(&session);
        self.model.set_life(session, Life::Gone);
        self.tell(News::Forget(session));
    }

    pub fn clear_marks(&mut self, lock: LockId) {
        self.steps.push(format!("clear the marks of {lock}"));
        self.model.clear_marks(lock);
        self.send(OPERATOR, Query::ClearMarks { lock: Text(lock) });
        assert!(self.out.unsent(OPERATOR).is_empty(), "the answer waits for the record");
        self.shard.handle_news(News::Cleared(0), &mut self.out);
        assert!(!std::mem::take(self.out.unsent(OPERATOR)).is_empty());
        self.compare();
    }

    /// Any token in `request` is one of the model's.
    pub fn request(&mut self, session: SessionId, mut request: ShardRequest) {
        self.steps.push(format!("{session}: {request:?}"));
        let is_breach = self.model.request(session, request).is_err();
        if let ShardRequest::Lower(lowering) = &mut request {
            lowering.token = self.real(lowering.token);
        }
        self.send(peer_of(session), request);
        assert_eq!(self.out.is_closing(peer_of(session)), is_breach, "a breach, and only that");
        if is_breach {
            let mut rejection = Vec::new();
            Rejection::from(Fault::OutOfOrder).encode(&mut rejection);
            let unsent = self.out.unsent(peer_of(session));
            assert!(unsent.ends_with(&rejection));
            unsent.truncate(unsent.len() - rejection.len());
        }
        self.compare();
        if is_breach {
            self.freeze(session);
        }
    }

    /// Lets the sweep reach the model's locks, and if `to_the_end` lets it finish.
    pub fn work(&mut self, to_the_end: bool) {
        let to_the_end = to_the_end || self.is_mid_pass;
        self.steps.push(format!("work (to the end: {to_the_end})"));
        self.model.serve_all();
        self.is_mid_pass = self.turn();
        while to_the_end && self.is_mid_pass {
            self.is_mid_pass = self.turn();
        }
        self.model.world.reached.extend(self.is_mid_pass.then_some("pass is left half done"));
        self.is_behind = self.is_mid_pass;
        self.compare();
        if !self.is_behind {
            let live = self.model.world.sessions.iter().filter(|(_, it)| it.life == Life::Live);
            let survey = News::Survey(live.map(|(&id, _)| id).collect(), Time(0));
            self.shard.handle_news(survey, &mut self.out);
            self.turn();
        }
        self.compare_reports();
    }

    fn real(&self, token: Token) -> Token {
        self.real_tokens.get(&token).copied().unwrap_or(token)
    }

    fn compare(&mut self) {
        let mut heard = self.read_replies();
        let mut expected = std::mem::take(&mut self.model.world.said);
        // A frozen session has lost its connection.
        expected.retain(|&((session, ..), _)| self.model.session(session).life == Life::Live);
        self.pair_tokens(&expected, &heard);
        for (_, reply) in &mut expected {
            if let Reply::Granted { token, .. } | Reply::Confirmed(token) = reply {
                *token = self.real(*token);
            }
        }
        // Stable, so the order within a topic counts.
        heard.sort_by_key(|&(topic, _)| topic);
        expected.sort_by_key(|&(topic, _)| topic);
        assert_eq!(heard, expected, "the shard (left) and the model (right) reply differently");
        if !self.is_behind {
            let mut load = self.model.load();
            load.locks += self.padder.map_or(0, |_| PADDING);
            assert_eq!(self.shard.load(), load);
        }
    }

    /// Learns the shard's token for each new grant of the model, and checks G6.
    fn pair_tokens(&mut self, expected: &[Said], heard: &[Said]) {
        let grant = |&(topic, reply): &Said| match reply {
            Reply::Granted { token, .. } => Some((topic, token)),
            _ => None,
        };
        let mut heard: Vec<_> = heard.iter().filter_map(grant).collect();
        for (topic @ (_, lock, _), token) in expected.iter().filter_map(grant) {
            let Some(index) = heard.iter().position(|&(about, _)| about == topic) else { return };
            let (_, real) = heard.remove(index);
            self.real_tokens.entry(token).or_insert_with(|| {
                let earlier = self.highest_tokens.insert(lock, real);
                assert!(earlier < Some(real), "token {real} of {lock} does not rise");
                real
            });
        }
    }

    fn read_replies(&mut self) -> Vec<Said> {
        let mut heard = Vec::new();
        while let Some(peer) = self.out.next_touched() {
            let bytes = std::mem::take(self.out.unsent(peer));
            let mut unread = &bytes[..];
            while let Some((frame, body)) = split_frame(&mut unread) {
                let (from, reply) = match ShardReply::decode(frame, body).unwrap() {
                    ShardReply::Granted(grant) => {
                        let Grant { mode, token, unrecovered, value, .. } = grant;
                        assert!(!grant.suspect && !grant.unverified, "there was no restart");
                        (grant.inherited_from, Reply::Granted { mode, token, unrecovered, value })
                    }
                    ShardReply::Refused(_, from, refusal) => (from, Reply::Refused(refusal)),
                    ShardReply::Queued(_, from) => (from, Reply::Queued),
                    ShardReply::Recall(_, from, wanted) => (from, Reply::Recall(wanted)),
                    ShardReply::Hint(_, from, wanted) => (from, Reply::Hint(wanted)),
                    ShardReply::Awaited(_, from, modes) => (from, Reply::Awaited(modes)),
                    ShardReply::Confirmed(_, token) => (None, Reply::Confirmed(token)),
                    other => panic!("nobody asked for {other:?}"),
                };
                heard.push(((SessionId::new(peer.0 as u64), frame.lock(), from), reply));
            }
        }
        heard
    }

    fn compare_reports(&mut self) {
        while let Some(report) = self.shard.poll_report() {
            match report {
                Report::Frozen(session, mut frozen) => {
                    frozen.inherited_from.sort();
                    assert_eq!(frozen, self.model.frozen(session), "of session {session}");
                    self.frozen.insert(session, frozen);
                }
                Report::Marks(session, summary) => _ = self.marks.insert(session, summary),
                Report::MarkChanges(changes) => {
                    for MarkChange { mark, old, new } in changes {
                        assert_eq!(self.recorded.remove(&mark), old, "{mark:?}");
                        self.recorded.extend(new.map(|kind| (mark, kind)));
                    }
                }
                Report::Surveyed(answers, _) => {
                    for Progress { session, owed, .. } in answers {
                        assert_eq!(owed.count, self.model.owed_by(session), "by {session}");
                        let is_timed = self.model.session(session).node % 2 == 1;
                        assert_eq!(owed.oldest.is_some(), is_timed && owed.count > 0);
                    }
                }
                _ => {}
            }
        }
        if !self.is_behind {
            assert_eq!(self.recorded, self.model.marks_to_record());
        }
        for (&id, session) in self.model.world.sessions.iter().filter(|_| !self.is_behind) {
            match session.life {
                Life::Frozen => assert!(self.frozen.contains_key(&id), "{id} is unreported"),
                Life::Failed(recovery) if !self.has_frozen_heir(id) => {
                    assert_eq!(self.marks.get(&id), Some(&self.model.summary(recovery)), "of {id}");
                }
                _ => {}
            }
        }
    }

    /// The shard keeps back such a session's summary until the heir has ended.
    pub fn has_frozen_heir(&self, session: SessionId) -> bool {
        self.frozen.values().any(|frozen| frozen.inherited_from.contains(&session))
    }

    pub fn assert_nothing_is_left(&mut self) {
        if let Some(padder) = self.padder {
            self.freeze(padder);
            self.work(true);
            self.end(padder);
            self.padder = None;
            self.work(true);
        }
        assert_eq!((self.shard.load(), self.shard.members()), (Load::default(), 0));
    }
}

//! Holds a shard's ranges against a model that has one plain lock for each byte (X1).

mod model;

use std::collections::BTreeMap;

use fastrand::Rng;
use heirlock::internals::model::Time;
use heirlock::internals::record::MarkKind;
use heirlock::internals::roster::mail::{MarkChange, News, RecoveryState, Report, Term};
use heirlock::internals::shard::{RecoveryScope, Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::{
    Ask, Features, Hello, Lowering, Message, Ranged, Role, Route, ShardReply, ShardRequest,
    split_frame,
};
use heirlock::{Backup, ByteRange, LockId, Mode, SessionId, Token};

use crate::driver::joined;
use crate::standby::Standby;
use model::{Answer, BYTES, Model, Request, bytes_of};

const LOCK: LockId = LockId::new(7);
/// It is everyone's backup, and never fails.
const HEIR: SessionId = SessionId::new(1);
const STEPS: usize = 150;

struct Player {
    random: Rng,
    model: Model,
    shard: Shard,
    out: Outbox,
    standby: Option<Standby>,
    live: Vec<SessionId>,
    sessions: u64,
    /// In this step.
    has_swept: bool,
    /// By byte, holder and failed session: the modes that the holder has been told are awaited.
    awaited: BTreeMap<(usize, SessionId, Option<SessionId>), Vec<Mode>>,
    /// By byte: the failures whose marks the shard has reported for the record.
    recorded: [Vec<SessionId>; BYTES],
}

impl Player {
    fn new(seed: u64) -> Self {
        let (scope, quota) = (RecoveryScope::Held, Default::default());
        let config = ShardConfig { index: 0, shards: 1, scope, quota, seed };
        let term =
            Term { cluster: 1, epoch: 1, first_token: 1, token_limit: 1 << 40, ..Term::default() };
        let mut player = Self {
            random: Rng::with_seed(seed),
            model: Model::default(),
            shard: Shard::new(config, term, Time(0)),
            out: Outbox::default(),
            standby: None,
            live: Vec::new(),
            sessions: 0,
            has_swept: false,
            awaited: BTreeMap::new(),
            recorded: Default::default(),
        };
        (0..4).for_each(|_| player.join());
        player
    }

    fn join(&mut self) {
        self.sessions += 1;
        let (session, node) = (SessionId::new(self.sessions), self.sessions as u32);
        self.tell(News::Joined(joined(session, node, Backup::Node(1))));
        let role =
            Role::Attach { session, node, key: 7, cluster: 1, epoch: 1, seen: Token::new(0) };
        let features = Features::AWAITED | Features::RANGES;
        self.out.reset(PeerId(node as usize));
        self.send(session, Hello { features, ..Hello::new(Route::Shard(0), role) });
        self.out.unsent(PeerId(node as usize)).clear();
        self.live.push(session);
    }

    fn tell(&mut self, news: News) {
        self.has_swept |= !matches!(news, News::Joined(_));
        self.shard.handle_news(news, &mut self.out);
    }

    fn send<'a>(&mut self, session: SessionId, message: impl Message<'a>) {
        let (mut bytes, peer) = (Vec::new(), PeerId(session.get() as usize));
        message.encode(&mut bytes);
        self.shard.handle_bytes(peer, &bytes, &mut self.out);
        self.out.stop_withholding();
        assert!(!self.out.is_closing(peer), "the shard has found fault");
    }

    fn range(&mut self) -> ByteRange {
        let start = self.random.usize(..BYTES);
        let longest = if self.random.u8(..6) == 0 { BYTES } else { 3 };
        model::range(start, (start + self.random.usize(1..=longest)).min(BYTES))
    }

    fn mode(&mut self) -> Mode {
        let usual = [Mode::Exclusive, Mode::ProtectedRead];
        let modes = if self.random.bool() { &Mode::ALL[..] } else { &usual };
        *self.random.choice(modes).unwrap()
    }

    fn step(&mut self) {
        let (session, range, mode) =
            (*self.random.choice(&self.live).unwrap(), self.range(), self.mode());
        let failure = self.random.choice(self.model.failures.keys().copied().collect::<Vec<_>>());
        match (self.random.u8(..20), failure) {
            (0..8, _) if !self.model.has_request(session, range) => {
                let desired =
                    if self.random.u8(..3) == 0 { range.hull(self.range()) } else { range };
                let ask = Ask { nowait: self.random.u8(..5) == 0, ..Ask::new(mode) };
                self.model.acquire(Request { session, range, desired, mode }, ask.nowait);
                let message = ShardRequest::Acquire(LOCK, ask);
                self.send(session, InFull(Ranged { range, extent: desired, message }));
            }
            (8, _) => {
                let Some(Request { session, range, .. }) =
                    self.random.choice(self.model.queue.clone())
                else {
                    return;
                };
                self.model.cancel(session, range);
                self.send(session, InFull(Ranged::new(range, ShardRequest::Cancel(LOCK, None))));
            }
            (9..15, _) => {
                let Some((session, token)) = self.random.choice(self.model.tokens_within(range))
                else {
                    return;
                };
                let (keep, settled) =
                    (Some(mode).filter(|_| self.random.u8(..3) == 0), self.random.bool());
                self.model.lower(session, range, token, keep, settled);
                let lowering =
                    Lowering { lock: LOCK, token, keep, settled, confirm: false, value: None };
                self.send(session, InFull(Ranged::new(range, ShardRequest::Lower(lowering))));
            }
            (15, _) if session != HEIR => {
                self.live.retain(|&it| it != session);
                self.model.freeze(session);
                self.tell(News::Freeze(session));
                self.settle();
                self.model.fail(session);
                self.revise(session, true, false);
                self.join();
            }
            (16 | 17, Some(from)) => {
                let range = if self.random.u8(..4) == 0 { ByteRange::WHOLE } else { range };
                self.model.claim(HEIR, from, range);
                let claim = ShardRequest::Claim { lock: LOCK, from, mode, tell_queued: false };
                self.send(HEIR, InFull(Ranged::new(range, claim)));
            }
            (18, Some(from)) if self.model.failures[&from] => {
                let done = self.random.bool();
                self.model.close(from, done);
                self.revise(from, false, done);
            }
            (19, _) if self.standby.is_none() => {
                self.standby = Some(Standby::link(&mut self.shard, &mut self.out));
            }
            _ => {}
        }
    }

    fn revise(&mut self, session: SessionId, open: bool, done: bool) {
        let (node, backup, reprieve, lost) = (session.get() as u32, Some(1), false, false);
        self.tell(News::Recovery(RecoveryState {
            session,
            node,
            backup,
            open,
            reprieve,
            done,
            lost,
        }));
    }

    /// Lets the shard finish, and compares all that it has said with the model.
    fn settle(&mut self) {
        let mut has_more = true;
        while has_more {
            has_more = self.shard.work(&mut self.out);
            self.out.stop_withholding();
            self.standby.iter_mut().for_each(|it| _ = it.follow(&mut self.shard, &mut self.out));
        }
        let mut heard = self.read_answers();
        if std::mem::take(&mut self.has_swept) {
            self.model.grow_no_further_than(&heard);
        }
        self.model.serve();
        let mut expected = std::mem::take(&mut self.model.answers);
        // The sweep goes up the bytes, so requests that do not overlap may be granted in another order.
        let tokens =
            Vec::from_iter(heard.iter().filter_map(|it| Some((it.session, it.range, it.token?))));
        self.model.adopt_tokens(&mut expected, &tokens);
        [&mut heard, &mut expected]
            .into_iter()
            .for_each(|it| it.sort_by_key(|it| (it.session, it.range)));
        assert_eq!(heard, expected, "the shard (left) and the model answer differently");
        self.awaited.retain(|&(byte, holder, from), modes| {
            let held = self.model.mode_of(byte, holder, from);
            modes.retain(|&mode| held.is_some_and(|held| !held.fits(mode)));
            modes.sort_by_key(|&mode| mode as u8);
            modes.dedup();
            !modes.is_empty() && self.live.contains(&holder)
        });
        assert_eq!(self.awaited, self.model.awaited(&self.live), "holders have other recalls");
        while let Some(report) = self.shard.poll_report() {
            let Report::MarkChanges(changes) = report else { continue };
            for MarkChange { mark, old, new } in changes {
                for marks in &mut self.recorded[bytes_of(mark.range)] {
                    assert_eq!(marks.contains(&mark.from), old == Some(MarkKind::Firm));
                    marks.retain(|&it| it != mark.from);
                    marks.extend(new.map(|_| mark.from));
                    marks.sort();
                }
            }
        }
        assert_eq!(self.recorded, self.model.firm_marks());
    }

    fn read_answers(&mut self) -> Vec<Answer> {
        let mut answers = Vec::new();
        for &session in &self.live {
            let bytes = std::mem::take(self.out.unsent(PeerId(session.get() as usize)));
            let (mut unread, mut extents) = (&bytes[..], [None; BYTES]);
            while let Some((frame, body)) = split_frame(&mut unread) {
                let Ranged { range, extent, message } = Ranged::decode(frame, body).unwrap();
                let mut revise = |from, change: &dyn Fn(&mut Vec<Mode>)| {
                    bytes_of(range).for_each(|it| {
                        change(self.awaited.entry((it, session, from)).or_default())
                    });
                };
                match message {
                    ShardReply::Extent(_, mode, marked) => {
                        extents[bytes_of(range)].fill(Some((mode, marked)))
                    }
                    ShardReply::Granted(grant) => {
                        let mut bytes = std::mem::take(&mut extents);
                        if bytes == [None; BYTES] {
                            bytes[bytes_of(extent)]
                                .fill(Some((Some(grant.mode), grant.unrecovered)));
                        }
                        answers.push(Answer {
                            session,
                            range,
                            token: Some(grant.token),
                            outcome: Ok(bytes),
                        });
                    }
                    ShardReply::Refused(_, _, reason) => {
                        answers.push(Answer { session, range, token: None, outcome: Err(reason) });
                    }
                    ShardReply::Recall(_, from, mode) => revise(from, &|modes| modes.push(mode)),
                    ShardReply::Awaited(_, from, left) => {
                        revise(from, &|it| it.retain(|&it| left.contains(it)))
                    }
                    ShardReply::Hint(..) => {}
                    other => panic!("nobody asked for {other:?}"),
                }
            }
        }
        answers
    }
}

/// Keeps the lock in its form with ranges, even for a request for all of it.
struct InFull<'a>(Ranged<ShardRequest<'a>>);

impl<'a> Message<'a> for InFull<'a> {
    fn encode(&self, output: &mut Vec<u8>) {
        self.0.encode_in_full(output);
    }

    fn decode(
        frame: &heirlock::internals::wire::Frame,
        body: &'a [u8],
    ) -> Result<Self, heirlock::internals::wire::Fault> {
        Ranged::decode(frame, body).map(Self)
    }
}

#[test]
fn a_shard_with_ranges_agrees_with_a_lock_for_each_byte() {
    let replayed = crate::setting("HEIRLOCK_SEED");
    let all = 0..crate::setting("HEIRLOCK_SEEDS").unwrap_or(0).max(300);
    let mut reached = std::collections::BTreeSet::new();
    for seed in replayed.map_or(all, |seed| seed..seed + 1) {
        println!("HEIRLOCK_SEED={seed}");
        let mut player = Player::new(seed);
        for _ in 0..STEPS {
            player.step();
            player.settle();
        }
        reached.extend(player.model.reached);
    }
    for path in model::RARE_PATHS {
        assert!(replayed.is_some() || reached.contains(path), "no history reached {path:?}");
    }
}

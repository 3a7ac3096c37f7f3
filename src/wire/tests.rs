//! Holds the codec to `docs/protocol.md`, whose vectors are read from the page itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use zerocopy::{IntoBytes, TryFromBytes};

use super::change::{Caveats, Change, Holding, MemberNumber, Remains, Waiting};
use super::operator::{Answer, Query, Text};
use super::standby::{ActiveWord, Changes, StandbyWord};
use super::*;
use crate::model::limits::REQUEST_BODY_BYTES_MAX;
use crate::model::{
    Backup, ByteRange, Grant, Label, LockId, Member, Mode, Party, Refusal, SessionId, Token, Value,
};

const PAGE: &str = include_str!("../../docs/protocol.md");

const LOCK: LockId = LockId::pair(7, 9);
const TOKEN: Token = Token::new(1000);
const SESSION: SessionId = SessionId::new(500);
const FAILED: SessionId = SessionId::new(400);
const RECEIPT: Receipt = Receipt { writes: 9, seal: 0x5ea1 };
const VALUE: Value = [0xab; 32];
const GRANT: Grant = Grant {
    lock: LOCK,
    range: ByteRange::WHOLE,
    mode: Mode::Exclusive,
    token: TOKEN,
    inherited_from: None,
    unrecovered: false,
    unverified: false,
    suspect: false,
    value: None,
};

/// The lines of the page's code block in this language.
fn block(language: &str) -> impl Iterator<Item = &'static str> {
    let (_, rest) = PAGE.split_once(&format!("```{language}\n")).expect("the page has the block");
    rest.lines().take_while(|&line| line != "```")
}

fn vectors() -> BTreeMap<&'static str, Vec<u8>> {
    let mut vectors = BTreeMap::new();
    let mut name = "";
    for line in block("vectors") {
        if let Some(heading) = line.strip_prefix("# ") {
            name = heading.split_once(':').expect("a name ends with a colon").0;
            assert_eq!(vectors.insert(name, Vec::new()), None, "{name} is there twice");
        } else {
            let bytes = hex::decode(line.replace(' ', "")).expect(name);
            vectors.get_mut(name).expect("a name comes first").extend(bytes);
        }
    }
    vectors
}

/// The vectors that have not been checked yet.
struct Unchecked<'a>(BTreeMap<&'static str, &'a [u8]>);

impl<'a> Unchecked<'a> {
    fn check<M: Message<'a> + Debug + PartialEq>(&mut self, name: &str, message: M) {
        let mut bytes = self.0.remove(name).unwrap_or_else(|| panic!("no vector is named {name}"));
        let mut encoded = Vec::new();
        message.encode(&mut encoded);
        assert_eq!(hex::encode(encoded), hex::encode(bytes), "{name}");
        let (frame, body) = split_frame(&mut bytes).expect(name);
        assert_eq!(M::decode(frame, body), Ok(message), "{name}");
    }

    fn check_handshake(&mut self) {
        let (key, cluster, epoch, lease) = (0xfeed, 0xc1, 77, Duration::from_secs(3));
        let recall_timeout = Some(Duration::from_secs(10));
        let join = Role::Join { node: 1, key, backup: Backup::Node(2), lease, recall_timeout };
        let attach = Role::Attach { session: SESSION, node: 1, key, cluster, epoch, seen: TOKEN };
        self.check("join", Hello::new(Route::Control, join));
        let (features, label) = (Features::MEMBERS, Label::of("a", 7, "b"));
        self.check("join-label", Hello { features, label, ..Hello::new(Route::Control, join) });
        self.check("attach", Hello::new(Route::Shard(1), attach));
        self.check("operator", Hello::new(Route::Control, Role::Operator));
        let steward = Hello::new(Route::Control, Role::Steward { may_order: false });
        self.check("steward-space", steward.within("blue".parse().unwrap()));
        self.check("lookout", Hello::new(Route::Control, Role::Lookout { node: 1, cluster }));
        self.check("challenge", Credential::Challenge(&[1; 40]));
        self.check("proof", Credential::Proof(&[2; 32]));
        let features = Features::empty();
        let welcome = Welcome { cluster, epoch, shards: 2, session: SESSION, node: 1, features };
        self.check("welcome", welcome);
        let (features, seen) = (Features::HISTORY, Token::new(0));
        let role = Role::Attach { session: SESSION, node: 1, key, cluster, epoch, seen };
        self.check(
            "attach-history",
            Hello { features, receipt: RECEIPT, ..Hello::new(Route::Control, role) },
        );
        self.check("welcome-history", Welcome { features, ..welcome });
        let active = crate::model::Address::split("tcp://10.0.0.1:7420");
        self.check("redirect", Redirect { epoch, active, ..Redirect::default() });
        self.check("rejection", Rejection { patience: lease, ..Fault::NodeInUse.into() });
        let trouble = Some(Unready::Alarm);
        self.check("redirect-reasons", Redirect { epoch, active: Vec::new(), cluster, trouble });
        self.check("rejection-cluster", Rejection { cluster, ..Fault::OtherCluster.into() });
    }

    fn check_control(&mut self) {
        use {ControlReply::*, ControlRequest::*};
        self.check("heartbeat", Heartbeat(5));
        self.check("set-backup", SetBackup(Backup::WriteThrough, 0));
        self.check("done", Conclude(FAILED, Verdict::Done));
        self.check("give-up", Conclude(FAILED, Verdict::GiveUp));
        self.check("close", Close);
        self.check("abandon", Abandon);
        self.check("has-backup", HasBackup(Backup::Node(2)));

        let not_failed = Err(Refusal::NotFailed);
        self.check("renewed", Renewed(5));
        self.check("not-renewed", NotRenewed { is_own_verdict: false });
        self.check("backup-set", BackupSet(Backup::Node(2)));
        self.check("concluded", Concluded(FAILED, Verdict::Done, Ok(())));
        self.check("concluded-refused", Concluded(FAILED, Verdict::GiveUp, not_failed));
        self.check("closed", Closed);
        self.check("failed", Failed);
        self.check("node-failed", NodeFailed(FAILED, 3, 0));
        self.check("name-backup", SetBackup(Backup::Node(2), 4));
        self.check("node-failed-naming", NodeFailed(FAILED, 3, 4));
        self.check("knowledge-lost", KnowledgeLost(FAILED, 3));
        self.check("recorded", Recorded(RECEIPT));
        self.check("standby", Standby(crate::model::Address::split("tcp://10.0.0.2:7420")));
    }

    fn check_shard_requests(&mut self) {
        use ShardRequest::*;
        let (lock, token, mode) = (LOCK, TOKEN, Mode::Exclusive);
        let nowait = Ask { nowait: true, want_value: true, ..Ask::new(Mode::ProtectedRead) };
        self.check("acquire", Acquire(lock, Ask::new(mode)));
        self.check("acquire-nowait", Acquire(lock, nowait));

        let release =
            Lowering { lock, token, keep: None, settled: false, confirm: false, value: None };
        let (keep, value) = (Some(Mode::ConcurrentRead), Some(&VALUE));
        let downgrade = Lowering { keep, settled: true, confirm: true, value, ..release };
        self.check("release", Lower(release));
        self.check("downgrade", Lower(downgrade));
        self.check("cancel", Cancel(lock, None));
        self.check("cancel-claim", Cancel(lock, Some(FAILED)));
        self.check("claim", Claim { lock, from: FAILED, mode, tell_queued: true });

        let asking = Restatement {
            lock,
            mode: Mode::ProtectedRead,
            token,
            inherited_from: None,
            settled: false,
            ask: Some(Ask::new(mode)),
        };
        let inherited = Restatement {
            mode: Mode::ProtectedWrite,
            inherited_from: Some(FAILED),
            settled: true,
            ask: None,
            ..asking
        };
        self.check("restate-asking", Restate(asking));
        self.check("restate-inherited", Restate(inherited));
        self.check("unsettled", Unsettled(FAILED));
        self.check("restated", Restated);
        self.check("ping", Ping);
    }

    fn check_shard_replies(&mut self) {
        use ShardReply::*;
        let plain = GRANT;
        let mode = Mode::ProtectedRead;
        let valued = Grant { mode, unrecovered: true, suspect: true, value: Some(VALUE), ..plain };
        let claimed = Grant { inherited_from: Some(FAILED), unverified: true, ..plain };
        self.check("granted", Granted(plain));
        self.check("granted-value", Granted(valued));
        self.check("granted-claim", Granted(claimed));
        self.check("refused", Refused(LOCK, None, Refusal::WouldBlock));
        self.check("refused-claim", Refused(LOCK, Some(FAILED), Refusal::TooLate));
        self.check("queued", Queued(LOCK, None));
        self.check("recall", Recall(LOCK, Some(FAILED), mode));
        self.check("hint", Hint(LOCK, None, mode));
        self.check("awaited", Awaited(LOCK, None, [mode, Mode::Exclusive].into_iter().collect()));
        self.check("confirmed", Confirmed(LOCK, TOKEN));
        self.check("ready", Ready);
        self.check("pong", Pong);
    }

    fn check_operator(&mut self) {
        self.check("query", Query::Lock { lock: Text(LOCK) });
        self.check("row", Answer::Row(br#"{"node":1}"#));
        self.check("end", Answer::End(Some(64)));
        self.check("end-error", Answer::Error(b"no"));
    }

    fn check_members(&mut self) {
        let (node, session, backup) = (1, SESSION, Backup::Node(2));
        let member = Member {
            node,
            session,
            backup,
            naming: 3,
            is_being_recovered: true,
            label: "a[7]@b".into(),
            published: b"hi".into(),
        };
        self.check("publish", MemberRequest::Publish(b"hi"));
        self.check("list", MemberRequest::List { watch: true });
        self.check("present", MemberNews::Member { member, is_back: true });
        self.check("left", MemberNews::Left(FAILED, 3));
        self.check("listed", MemberNews::Listed);
        self.check("backup-session", MemberNews::BackupSession(2, None));

        let party = Party {
            node,
            session,
            mode: Mode::Exclusive,
            range: ByteRange::WHOLE,
            inherited_from: Some(FAILED),
        };
        self.check("name", LockRemark::Name("disk"));
        self.check("inspect", LockRemark::Inspect(LOCK));
        self.check("party", Inspection::Waiter(party));
        self.check("inspected", Inspection::End { holders: 2, waiters: 3 });
    }

    fn check_ranges(&mut self) {
        let (page, rest) = (ByteRange::new(4096, 8192), ByteRange::from(4096..));
        let message = ShardRequest::Acquire(LOCK, Ask::new(Mode::Exclusive));
        self.check("acquire-range", Ranged { range: page, extent: ByteRange::WHOLE, message });
        let (keep, settled, confirm, value) = Default::default();
        let release = Lowering { lock: LOCK, token: TOKEN, keep, settled, confirm, value };
        self.check("release-range", Ranged::new(rest, ShardRequest::Lower(release)));
        let extent = |mode| Ranged::new(page, ShardReply::Extent(LOCK, mode, true));
        self.check("extent", extent(Some(Mode::ProtectedWrite)));
        self.check("extent-too-late", extent(None));
        let message = ShardReply::Granted(Grant { inherited_from: Some(FAILED), ..GRANT });
        self.check("granted-range", Ranged { range: rest, extent: page, message });
    }

    fn check_standby(&mut self) {
        self.check(
            "offer",
            StandbyWord::Offer(crate::model::Address::split("tcp://10.0.0.2:7420")),
        );
        self.check("beat", ActiveWord::Beat(Duration::from_millis(200), 9));
        self.check("beat-back", StandbyWord::Beat);
        self.check("follow", ActiveWord::Follow);
        self.check("yield", ActiveWord::Yield);
        self.check("applied", StandbyWord::Applied(64));

        let (changes, mut encoded) = (Changes { frames: &[], is_whole: true }, Vec::new());
        let mut bytes = self.0.remove("changes").unwrap();
        changes.encode(&mut encoded);
        assert_eq!(encoded, bytes);
        assert_eq!(Changes::split(&mut bytes), Ok(Some(changes)));
    }

    fn check_changes(&mut self) {
        use Change::*;
        let [from, member, behind] = [1, 2, 3].map(|it| MemberNumber::new(it).unwrap());
        let mode = Mode::Exclusive;
        let holding = Holding { token: TOKEN, member, mode };
        let (orphan, heir) = (Some((mode, true)), Some(holding));
        self.check("member", Member(from, FAILED, Caveats::REPRIEVE));
        self.check("hold", Hold(LOCK, holding));
        self.check("no-hold", NoHold(LOCK, member));
        self.check(
            "waiter",
            Waiter(LOCK, Waiting { member, mode, want_value: true }, Some(behind)),
        );
        self.check("no-waiter", NoWaiter(LOCK, member));
        self.check("no-waiters", NoWaiters(LOCK));
        let remains = Remains { from, marked: true, orphan, heir, reprieved: false };
        self.check("remnant", Remnant(LOCK, remains));
        self.check("no-remnant", NoRemnant(LOCK, from));
        self.check("value", Value(LOCK, Some(&VALUE)));
    }
}

#[test]
fn every_vector_encodes_and_decodes() {
    let vectors = vectors();
    let mut unchecked = Unchecked(vectors.iter().map(|(&name, it)| (name, &it[..])).collect());
    unchecked.check_handshake();
    unchecked.check_control();
    unchecked.check_shard_requests();
    unchecked.check_shard_replies();
    unchecked.check_ranges();
    unchecked.check_operator();
    unchecked.check_members();
    unchecked.check_standby();
    unchecked.check_changes();
    assert!(unchecked.0.is_empty(), "not checked: {:?}", unchecked.0.keys());
}

#[test]
fn the_page_has_every_opcode_fault_and_refusal() {
    let assert_row = |row: String| assert!(PAGE.contains(&row), "no row starts with {row}");
    let with_vector: BTreeSet<_> = vectors().values().map(|bytes| bytes[0] & 0x7f).collect();
    for number in 0..=u8::MAX {
        if let Ok(opcode) = Opcode::try_read_from_bytes(&[number]) {
            assert_row(format!("| `{number:#04x}` | `{opcode:?}` |"));
            assert!(with_vector.contains(&number), "{opcode:?} has no vector");
        }
        if let Ok(fault) = Fault::try_read_from_bytes(u16::from(number).as_bytes()) {
            assert_row(format!("| {number} | `{fault:?}` |"));
        }
    }
    for refusal in Refusal::ALL {
        assert_row(format!("| {} | `{refusal}` |", refusal as u16));
    }
}

#[test]
fn text_gives_the_documented_ids_and_shards() {
    assert_ne!(block("shards").count(), 0);
    for line in block("shards") {
        let words: Vec<_> = line.split_whitespace().collect();
        let lock = LockId::from(words[0]);
        assert_eq!(format!("{:032x}", lock.get()), words[1], "{line}");
        assert_eq!([1, 2, 3, 8, 256].map(|n| lock.shard(n).to_string()), words[2..], "{line}");
    }
}

#[test]
fn a_later_clients_hello_is_understood() {
    let plain = vectors().remove("join").unwrap();
    let mut later = plain.clone();
    later[Frame::BYTES] = 2; // The version.
    later[Frame::BYTES + 11] = 0xff; // Unassigned feature bits.
    later[4] += 8; // The body's length.
    later.extend([0xee; 8]);
    let [plain, later] = [plain, later].map(|bytes| {
        let (frame, body) = split_frame(&mut &bytes[..]).unwrap();
        Hello::decode(frame, body).unwrap()
    });
    assert_eq!(later, plain);
}

fn frame_with_body(body_bytes: usize) -> Vec<u8> {
    let body: Vec<_> = (0..body_bytes).map(|index| index as u8).collect();
    let mut bytes = Vec::new();
    Frame::new(Opcode::Query).write_with(&body, &mut bytes);
    bytes
}

/// The frames that a deframer finds in these reads, and how it ends.
fn deframe<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, Result<(), Fault>) {
    let (mut deframer, mut frames) = (Deframer::default(), Vec::new());
    let outcome = reads.into_iter().try_for_each(|read| {
        deframer.feed(read, |batch| {
            frames.extend(batch.map(|(frame, body)| [frame.as_bytes(), body].concat()));
            Ok(())
        })
    });
    (frames, outcome)
}

/// Cuts `stream` in two at every byte, into reads of every size, and at random.
fn assert_however_cut(stream: &[u8], frames: Vec<Vec<u8>>, outcome: Result<(), Fault>) {
    let expected = (frames, outcome);
    for at in 1..=stream.len() {
        assert_eq!(deframe([&stream[..at], &stream[at..]]), expected, "cut at {at}");
        assert_eq!(deframe(stream.chunks(at)), expected, "reads of {at}");
    }
    for seed in 0..200 {
        let (mut random, mut rest) = (fastrand::Rng::with_seed(seed), stream);
        let reads = std::iter::from_fn(|| {
            let count = random.usize(..100).min(rest.len());
            (!rest.is_empty()).then(|| rest.split_off(..count).unwrap())
        });
        assert_eq!(deframe(reads), expected, "seed {seed}");
    }
}

#[test]
fn a_stream_gives_the_same_frames_however_it_is_cut() {
    // More than one batch, with the largest frame among them, and an unfinished one at the end.
    let mut frames: Vec<_> = vectors().into_values().collect();
    frames.insert(5, frame_with_body(REQUEST_BODY_BYTES_MAX));
    let stream = [&frames.concat(), &frame_with_body(8)[..Frame::BYTES + 7]].concat();
    assert_however_cut(&stream, frames, Ok(()));
}

#[test]
fn an_oversized_frame_is_refused_from_its_header_on() {
    let (good, oversized) = (frame_with_body(3), frame_with_body(REQUEST_BODY_BYTES_MAX + 1));
    for arrived in [Frame::BYTES, oversized.len()] {
        let stream = [&good, &oversized[..arrived]].concat();
        assert_however_cut(&stream, vec![good.clone()], Err(Fault::Oversized));
    }
}

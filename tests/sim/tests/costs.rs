//! What locks and news cost a shard, in bytes and in turns, and what it does when memory is short.

use heirlock::internals::wire::{
    Ask, ControlRequest, Lowering, Restatement, Route, ShardReply, ShardRequest,
};
use heirlock::{Backup, Grant, LockId, Mode, NodeId, Refusal, SessionId};
use heirlock_sim::rig::{Line, Rig, Setup};

const PR: Mode = Mode::ProtectedRead;
const EX: Mode = Mode::Exclusive;

#[derive(Clone, Copy)]
struct Node {
    session: SessionId,
    control: Line,
    line: Line,
}

fn join(rig: &mut Rig, node: NodeId) -> Node {
    join_with(rig, node, Backup::None)
}

fn join_with(rig: &mut Rig, node: NodeId, backup: Backup) -> Node {
    let (session, control) = rig.join(node, backup, None);
    let line = rig.attach(Route::Shard(0), session, node.into());
    rig.ask(line, ShardRequest::Restated);
    Node { session, control, line }
}

fn acquire(rig: &mut Rig, node: Node, lock: u64, mode: Mode) -> Vec<ShardReply> {
    let ask = Ask { want_value: true, ..Ask::new(mode) };
    rig.ask(node.line, ShardRequest::Acquire(lock.into(), ask))
}

fn take(rig: &mut Rig, node: Node, lock: u64, mode: Mode) -> Grant {
    let replies = acquire(rig, node, lock, mode);
    let [ShardReply::Granted(grant)] = replies[..] else { panic!("{replies:?}") };
    grant
}

fn release(Grant { lock, token, .. }: Grant) -> Lowering<'static> {
    Lowering { lock, token, keep: None, settled: false, confirm: false, value: None }
}

fn bytes(rig: &Rig) -> usize {
    rig.shard(0).bytes_in_use()
}

#[test]
fn memory_follows_the_holds_up_and_down() {
    const LOCKS: u64 = 1000;
    let mut rig = Rig::new(Setup::default());
    let (mut holds, mut bytes_a_lock) = (Vec::new(), Vec::new());
    for node in 1..=40 {
        let node = join(&mut rig, node);
        holds.extend((0..LOCKS).map(|lock| (node, take(&mut rig, node, lock, PR))));
        bytes_a_lock.push(bytes(&rig) / LOCKS as usize);
    }
    assert_eq!([1, 2, 8].map(|holders| bytes_a_lock[holders - 1]), [48, 88, 196]);

    fastrand::Rng::with_seed(1).shuffle(&mut holds);
    while let Some((node, grant)) = holds.pop() {
        rig.send(node.line, ShardRequest::Lower(release(grant)));
        assert!(bytes(&rig) <= 80 * holds.len(), "with {} holds", holds.len());
    }
}

#[test]
fn a_failure_takes_as_many_turns_beside_many_locks_as_beside_few() {
    let turns = [10, 30_000].map(|others| {
        let mut rig = Rig::new(Setup::default());
        let [writer, waiter, first, second] = [1, 2, 3, 4].map(|node| join(&mut rig, node));
        // At the bottom of the table, where a walk over all of it would come last.
        take(&mut rig, writer, 0, EX);
        assert_eq!(acquire(&mut rig, waiter, 0, EX), []);
        for lock in 1..=others {
            take(&mut rig, first, lock, PR);
            take(&mut rig, second, lock, PR);
        }
        rig.send(writer.control, ControlRequest::Abandon);
        (1..).find(|_| {
            rig.turn();
            !rig.read::<ShardReply>(waiter.line).is_empty()
        })
    });
    assert_eq!(turns[0], turns[1]);
}

#[test]
fn a_waiter_is_served_before_the_rest_of_what_a_failed_session_held() {
    let mut rig = Rig::new(Setup::default());
    let [holder, waiter] = [1, 2].map(|node| join(&mut rig, node));
    (0..10_000).for_each(|lock| _ = take(&mut rig, holder, lock, PR));
    assert_eq!(acquire(&mut rig, waiter, 0, EX), []);
    rig.send(holder.control, ControlRequest::Abandon);
    while rig.read::<ShardReply>(waiter.line).is_empty() {
        rig.turn();
    }
    assert!(rig.shard(0).load().locks > 9000);
    rig.turns(200);
    assert_eq!(rig.shard(0).load().locks, 1);
}

#[test]
fn short_of_memory_it_refuses_whatever_needs_more_and_keeps_what_is_held() {
    let mut rig = Rig::new(Setup { bytes_max: 100 * 48, ..Setup::default() });
    let [holder, other] = [1, 2].map(|node| join(&mut rig, node));
    let mut holds = Vec::from_iter((0..99).map(|lock| take(&mut rig, holder, lock, PR)));
    let written = take(&mut rig, holder, 99, EX);
    for (lock, mode) in [(100, EX), (0, PR), (0, EX)] {
        let refusal = ShardReply::Refused(LockId::from(lock), None, Refusal::Limit);
        assert_eq!(acquire(&mut rig, other, lock, mode), [refusal]);
    }
    assert_eq!(rig.read::<ShardReply>(holder.line), [ShardReply::Recall(0.into(), None, EX)]);
    let downgrade = Lowering { keep: Some(PR), value: Some(&[1; 32]), ..release(written) };
    rig.send(holder.line, ShardRequest::Lower(downgrade));
    holds.push(take(&mut rig, holder, 99, PR));
    assert_eq!((holds[99].token, holds[99].value, bytes(&rig)), (written.token, None, 100 * 48));

    rig.setup.bytes_max /= 2;
    rig.crash();
    let [holder, other] = [(holder, 1), (other, 2)]
        .map(|(it, key)| Node { line: rig.attach(Route::Shard(0), it.session, key), ..it });
    for &Grant { lock, mode, token, .. } in &holds {
        let (inherited_from, settled, ask) = Default::default();
        let said = Restatement { lock, mode, token, inherited_from, settled, ask };
        rig.send(holder.line, ShardRequest::Restate(said));
    }
    [holder, other].into_iter().for_each(|it| _ = rig.ask(it.line, ShardRequest::Restated));
    assert_eq!(rig.shard(0).load().locks, 100);
    for grant in holds.split_off(49) {
        rig.send(holder.line, ShardRequest::Lower(release(grant)));
    }
    take(&mut rig, other, 100, EX);
}

const LIMIT: usize = 200 * 48;

/// Takes locks from 0 up until one is refused.
fn fill(rig: &mut Rig, nodes: &[Node], mode: Mode) -> Vec<(Node, Grant)> {
    let asks = (0..).flat_map(|lock| nodes.iter().map(move |&node| (node, lock)));
    let grant = |(node, lock)| match acquire(rig, node, lock, mode)[..] {
        [ShardReply::Granted(grant)] => Some((node, grant)),
        _ => None,
    };
    asks.map_while(grant).collect()
}

#[test]
fn downgrades_on_a_full_shard_stay_within_its_memory() {
    for holders in [2, 3, 8, 12] {
        let mut rig = Rig::new(Setup { bytes_max: LIMIT, ..Setup::default() });
        let nodes = Vec::from_iter((1..=holders).map(|node| join(&mut rig, node)));
        let modes = [PR, Mode::ConcurrentRead, Mode::Null].into_iter().cycle();
        for ((node, grant), keep) in fill(&mut rig, &nodes, PR).into_iter().zip(modes) {
            rig.send(
                node.line,
                ShardRequest::Lower(Lowering { keep: Some(keep), ..release(grant) }),
            );
        }
        assert!(bytes(&rig) <= LIMIT + 300, "{} bytes with {holders} holders", bytes(&rig));
    }
}

#[test]
fn a_recovery_on_a_full_shard_takes_no_more_memory() {
    let mut rig = Rig::new(Setup { bytes_max: LIMIT, ..Setup::default() });
    let writer = join_with(&mut rig, 1, Backup::Node(2));
    let heir = join(&mut rig, 2);
    let holds = fill(&mut rig, &[writer], EX);
    rig.send(writer.control, ControlRequest::Abandon);
    rig.turns(5);
    for (number, (_, Grant { lock, .. })) in holds.into_iter().enumerate() {
        let claim =
            ShardRequest::Claim { lock, from: writer.session, mode: EX, tell_queued: false };
        let [ShardReply::Granted(grant)] = rig.ask(heir.line, claim)[..] else { panic!() };
        let (keep, settled) = ([EX, PR][number % 2], number % 4 == 1);
        rig.send(
            heir.line,
            ShardRequest::Lower(Lowering { keep: Some(keep), settled, ..release(grant) }),
        );
    }
    assert_eq!(bytes(&rig), LIMIT);
    rig.send(heir.control, ControlRequest::Abandon);
    for _ in 0..100 {
        rig.turn();
        assert!(bytes(&rig) <= LIMIT);
    }
}

#[test]
fn a_shard_that_is_full_of_marks_can_be_repaired() {
    let mut rig = Rig::new(Setup { bytes_max: LIMIT, ..Setup::default() });
    let [writer, repairer] = [1, 2].map(|node| join(&mut rig, node));
    fill(&mut rig, &[writer], EX);
    rig.send(writer.control, ControlRequest::Abandon);
    rig.turns(10);
    let grant = take(&mut rig, repairer, 0, EX);
    assert_eq!((grant.unrecovered, bytes(&rig)), (true, LIMIT));
    rig.send(repairer.line, ShardRequest::Lower(Lowering { settled: true, ..release(grant) }));
    take(&mut rig, repairer, 1000, EX);
}

#[test]
fn requests_in_the_grace_leave_the_memory_to_the_holds_that_are_yet_to_come_back() {
    let mut rig = Rig::new(Setup { bytes_max: LIMIT, ..Setup::default() });
    let [_absent, early] = [1, 2].map(|node| join(&mut rig, node));
    rig.crash();
    let early = Node { line: rig.attach(Route::Shard(0), early.session, 2), ..early };
    let refusals = (0..100).flat_map(|lock| acquire(&mut rig, early, lock, EX)).count();
    assert!(refusals < 100 && bytes(&rig) < LIMIT / 6, "{refusals}, {} bytes", bytes(&rig));
}

#[test]
fn claims_that_come_early_stay_near_the_limit_and_can_be_repeated() {
    for is_restarted in [false, true] {
        let mut rig = Rig::new(Setup { bytes_max: LIMIT, ..Setup::default() });
        let mut writer = join_with(&mut rig, 1, Backup::Node(2));
        let mut heir = join(&mut rig, 2);
        let locks = fill(&mut rig, &[writer], EX).len();
        if is_restarted {
            rig.crash();
            writer.control = rig.attach(Route::Control, writer.session, 1);
            heir.line = rig.attach(Route::Shard(0), heir.session, 2);
            rig.ask(heir.line, ShardRequest::Restated);
        }
        let from = writer.session;
        let claim = |lock| ShardRequest::Claim { lock, from, mode: EX, tell_queued: false };
        let refused = Vec::from_iter((0..locks as u64).map(LockId::from).filter(|&lock| {
            rig.ask(heir.line, claim(lock))
                == [ShardReply::Refused(lock, Some(from), Refusal::Limit)]
        }));
        assert!(refused.len() < locks && bytes(&rig) < LIMIT + LIMIT / 6, "{} bytes", bytes(&rig));

        rig.send(writer.control, ControlRequest::Abandon);
        rig.turns(5);
        refused.into_iter().for_each(|lock| rig.send(heir.line, claim(lock)));
        let replies = rig.read::<ShardReply>(heir.line);
        assert!(replies.iter().all(|reply| matches!(reply, ShardReply::Granted(_))));
        assert_eq!((replies.len(), bytes(&rig)), (locks, LIMIT));
    }
}

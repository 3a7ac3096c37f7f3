//! Particular lies, and crashes and stalls at the worst moment.

use heirlock::internals::model::limits::{ANSWERS_OWED_MAX, FAILURES_PER_KEY_MAX, SESSIONS_MAX};
use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Features, Hello, Lowering, Receipt, Restatement, Role,
    Route, ShardReply, ShardRequest, Verdict,
};
use heirlock::{Backup, LockId, Mode, NodeId, Refusal, SessionId, Token};
use heirlock_sim::rig::{CLUSTER, Line, Rig, Setup};

const LOCK: LockId = LockId::new(1);
const ACQUIRE: ShardRequest = ShardRequest::Acquire(LOCK, Ask::new(Mode::Exclusive));

fn attach(rig: &mut Rig, session: SessionId, node: NodeId) -> Line {
    rig.attach(Route::Shard(0), session, node.into())
}

fn claim(lock: LockId, from: SessionId) -> ShardRequest<'static> {
    ShardRequest::Claim { lock, from, mode: Mode::Exclusive, tell_queued: true }
}

fn restate_inherited(from: SessionId, token: Token) -> ShardRequest<'static> {
    let (mode, inherited_from) = (Mode::Exclusive, Some(from));
    let (lock, settled, ask) = (LOCK, false, None);
    ShardRequest::Restate(Restatement { lock, mode, token, inherited_from, settled, ask })
}

fn release(token: Token) -> ShardRequest<'static> {
    let (keep, settled, confirm, value) = Default::default();
    ShardRequest::Lower(Lowering { lock: LOCK, token, keep, settled, confirm, value })
}

fn token_of(replies: &[ShardReply]) -> Token {
    let [ShardReply::Granted(grant)] = replies else { panic!("{replies:?}") };
    grant.token
}

fn fail_holding_the_lock(rig: &mut Rig, primary: SessionId, control: Line) {
    let line = attach(rig, primary, 1);
    rig.send(line, ACQUIRE);
    rig.send(control, ControlRequest::Abandon);
    rig.turns(5);
}

#[test]
fn inheriting_from_a_session_that_is_yet_to_join_does_that_session_no_harm() {
    let mut rig = Rig::new(Setup::default());
    let (liar, _) = rig.join(1, Backup::None, None);
    rig.crash();
    let (unborn, token) = (SessionId::new(rig.record.next_session), Token::new(0));
    let lies = attach(&mut rig, liar, 1);
    rig.send(lies, restate_inherited(unborn, token));
    rig.send(lies, ShardRequest::Restated);

    assert_eq!(rig.join(2, Backup::None, None).0, unborn);
    rig.send(lies, release(token));
    rig.turns(3);
    let line = attach(&mut rig, unborn, 2);
    token_of(&rig.ask(line, ACQUIRE));
}

#[test]
fn a_mark_left_by_an_heir_that_closes_during_the_grace_outlasts_a_crash() {
    let mut rig = Rig::new(Setup::default());
    let (primary, primary_control) = rig.join(1, Backup::Node(2), None);
    let (heir, control) = rig.join(2, Backup::None, None);
    // It never returns, so the next server's grace lasts.
    rig.join(3, Backup::WriteThrough, None);
    fail_holding_the_lock(&mut rig, primary, primary_control);
    let line = attach(&mut rig, heir, 2);
    let token = token_of(&rig.ask(line, claim(LOCK, primary)));
    rig.send(control, ControlRequest::Conclude(primary, Verdict::Done));
    rig.turns(5);

    rig.crash();
    let (control, line) = (rig.attach(Route::Control, heir, 2), attach(&mut rig, heir, 2));
    for request in [restate_inherited(primary, token), ShardRequest::Restated, release(token)] {
        rig.send(line, request);
    }
    rig.send(control, ControlRequest::Close);
    rig.turns(5);
    assert!(rig.read(control).contains(&ControlReply::Closed));

    rig.crash();
    assert_eq!((rig.shard(0).load().marks, rig.record.recoveries[0].lost), (1, false));
}

#[test]
fn waiting_claims_do_not_grow_the_table_past_its_limit() {
    let mut rig = Rig::new(Setup { locks_max: 1, ..Setup::default() });
    let (session, _) = rig.join(1, Backup::Node(1), None);
    let line = attach(&mut rig, session, 1);
    token_of(&rig.ask(line, ACQUIRE));

    let (from, other) = (Some(session), LockId::new(2));
    let refused = ShardReply::Refused(other, from, Refusal::Limit);
    assert_eq!(rig.ask(line, claim(other, session)), [refused]);
    assert_eq!(rig.ask(line, claim(LOCK, session)), [ShardReply::Queued(LOCK, from)]);
}

#[test]
fn a_stalled_shard_does_not_use_up_a_recall_timeout() {
    let mut rig = Rig::new(Setup::default());
    let (holder, control) = rig.join(1, Backup::None, Some(std::time::Duration::from_millis(200)));
    let (waiter, _) = rig.join(2, Backup::None, None);
    for (session, node) in [(holder, 1), (waiter, 2)] {
        let line = attach(&mut rig, session, node);
        rig.send(line, ACQUIRE);
    }
    let mut heartbeat_after = |turns, stalled| {
        rig.shards_are_stalled = stalled;
        rig.turns(turns);
        rig.send(control, ControlRequest::Heartbeat(1));
        rig.read::<ControlReply>(control)
    };
    heartbeat_after(3, false);
    heartbeat_after(100, true);
    assert_eq!(heartbeat_after(3, false), [ControlReply::Renewed(1)]);
    assert_eq!(heartbeat_after(20, false), [ControlReply::NotRenewed { is_own_verdict: false }]);
}

#[test]
fn a_session_is_not_evicted_while_the_shard_has_yet_to_read_what_it_sent() {
    for is_restating in [false, true] {
        let mut rig = Rig::new(Setup::default());
        let timeout = (!is_restating).then_some(std::time::Duration::from_millis(200));
        let (holder, _) = rig.join(1, Backup::None, timeout);
        if is_restating {
            rig.crash();
        }
        let (waiter, waiters_control) = rig.join(2, Backup::None, None);
        let [line, _] = [(holder, 1), (waiter, 2)].map(|(session, node)| {
            let line = attach(&mut rig, session, node);
            rig.send(line, ACQUIRE);
            line
        });
        let control = rig.attach(Route::Control, holder, 1);
        let mut heartbeat_after = |turns, behind| {
            rig.set_behind(line, behind);
            rig.send(waiters_control, ControlRequest::Heartbeat(1));
            rig.turns(turns);
            rig.send(control, ControlRequest::Heartbeat(1));
            rig.read::<ControlReply>(control)
        };
        // Half a lease each time.
        for _ in 0..4 {
            assert_eq!(heartbeat_after(3000, true), [ControlReply::Renewed(1)]);
        }
        assert_eq!(heartbeat_after(3, false), [ControlReply::NotRenewed { is_own_verdict: false }]);
    }
}

/// Node 1 has failed holding the lock, with node 2 as its backup, and the server has restarted.
fn blind_recovery(setup: Setup) -> (Rig, [SessionId; 3]) {
    let mut rig = Rig::new(setup);
    let (primary, control) = rig.join(1, Backup::Node(2), None);
    let [heir, other] = [2, 3].map(|node| rig.join(node, Backup::None, None).0);
    fail_holding_the_lock(&mut rig, primary, control);
    rig.crash();
    (rig, [primary, heir, other])
}

#[test]
fn only_the_backup_can_restate_an_inheritance() {
    let (mut rig, [primary, heir, other]) = blind_recovery(Setup::default());
    let (lies, truth) = (attach(&mut rig, other, 3), attach(&mut rig, heir, 2));
    [lies, truth]
        .into_iter()
        .for_each(|line| rig.send(line, restate_inherited(primary, Token::new(0))));
    assert!(rig.is_closed(lies) && !rig.is_closed(truth));
}

#[test]
fn blind_claims_overfill_the_table_only_so_far() {
    let (mut rig, [primary, heir, other]) =
        blind_recovery(Setup { locks_max: 1, ..Setup::default() });
    let [_, line] = [(other, 3), (heir, 2)].map(|(session, node)| {
        let line = attach(&mut rig, session, node);
        rig.ask(line, ShardRequest::Restated);
        line
    });
    let is_granted = |lock: &u128| {
        matches!(rig.ask(line, claim(LockId::new(*lock), primary))[..], [ShardReply::Granted(_)])
    };
    assert_eq!((0..10_000).take_while(is_granted).count(), 2 + SESSIONS_MAX);
}

#[test]
fn connecting_again_does_not_raise_the_limit_on_unanswered_requests() {
    let mut rig = Rig::new(Setup::default());
    let (session, first) = rig.join(1, Backup::None, None);
    rig.disk_is_failing = true;
    let change = ControlRequest::SetBackup(Backup::WriteThrough, 0);
    (0..ANSWERS_OWED_MAX).for_each(|_| rig.send(first, change));
    assert!(!rig.is_closed(first));
    let second = rig.attach(Route::Control, session, 1);
    rig.send(second, change);
    assert!(rig.is_closed(second));
}

#[test]
fn a_node_that_fails_over_and_over_shuts_out_only_itself() {
    let mut rig = Rig::new(Setup::default());
    rig.join(2, Backup::None, None);
    let (primary, control) = rig.join(1, Backup::None, None);
    fail_holding_the_lock(&mut rig, primary, control);
    let failure = rig.record.recoveries[0];
    for _ in 1..FAILURES_PER_KEY_MAX {
        let mut copy = failure;
        copy.session = SessionId::new(rig.record.next_session);
        rig.record.next_session += 1;
        rig.record.recoveries.push(copy);
    }
    rig.crash();
    let (backup, lease) = (Backup::None, std::time::Duration::from_secs(1));
    for (node, is_refused) in [(1, true), (3, false)] {
        let line = rig
            .open(Route::Control, Role::Join { node, key: 9, backup, lease, recall_timeout: None });
        assert_eq!(rig.is_closed(line), is_refused);
    }
}

#[test]
fn only_a_receipt_that_a_server_has_sealed_proves_the_record_old() {
    let mut rig = Rig::new(Setup::default());
    let (session, _) = rig.join(1, Backup::None, None);
    let (epoch, copy) = (rig.record.epoch, rig.record.clone());
    let show = |rig: &mut Rig, epoch, receipt| {
        let (line, seen) = (rig.dial(), Token::new(0));
        let role = Role::Attach { session, node: 1, key: 1, cluster: CLUSTER, epoch, seen };
        rig.send(
            line,
            Hello { features: Features::HISTORY, receipt, ..Hello::new(Route::Control, role) },
        );
        rig.read::<ControlReply>(line)
    };
    rig.join(2, Backup::None, None);
    let [ControlReply::Recorded(receipt)] = show(&mut rig, epoch, Receipt::NONE)[..] else {
        panic!("no receipt")
    };
    rig.record = copy;
    rig.crash();

    show(&mut rig, epoch, Receipt { writes: receipt.writes + 1, ..receipt });
    show(&mut rig, epoch, Receipt { seal: receipt.seal ^ 1, ..receipt });
    (1..=2).for_each(|later| _ = show(&mut rig, epoch + later, receipt));
    assert!(!rig.record.restored);
    show(&mut rig, epoch, receipt);
    assert!(rig.record.restored);
}

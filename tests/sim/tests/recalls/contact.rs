//! A session whose heartbeats arrive, and whose connection to a shard may not work (S7).

use heirlock::{Grant, LockId};
use heirlock_sim::script::EX;

use crate::{LEASE, Node, Stage};

const LOCK: LockId = LockId::new(0);

/// The first node holds so many locks, and does not probe. The second is to be its rival.
fn holding(shards: usize, locks: u64) -> (Stage, Node, Node, Vec<Grant>) {
    let mut stage = Stage::new(shards);
    let (a, b) = (stage.join(), stage.join());
    let holds = Vec::from_iter((0..locks).map(|lock| stage.take(a, lock, EX)));
    stage.clients[a].probes = false;
    (stage, a, b, holds)
}

/// For how many leases the second node waits while the first does `act` twice in each, up to ten.
fn leases_waited(act: impl Fn(&mut Stage, Node, &[Grant])) -> Option<usize> {
    let (mut stage, a, b, holds) = holding(1, 20);
    stage.ask(b, LOCK, EX);
    let halves = (1..=20).find(|_| {
        act(&mut stage, a, &holds);
        stage.wait(LEASE / 2);
        stage.is_granted(b)
    });
    halves.map(|halves| halves / 2)
}

#[test]
fn one_that_says_nothing_fails() {
    assert_eq!(leases_waited(|_, _, _| {}), Some(4));
}

#[test]
fn one_that_attaches_and_only_pings_fails() {
    let waited = leases_waited(|stage, a, _| {
        if !std::mem::replace(&mut stage.clients[a].probes, true) {
            stage.attach(a, 0);
        }
    });
    assert_eq!(waited, Some(4));
}

#[test]
fn one_that_restates_the_same_part_over_and_over_fails() {
    let waited = leases_waited(|stage, a, holds| {
        stage.attach(a, 0);
        holds[10..].iter().for_each(|&hold| stage.restate(a, hold));
    });
    assert_eq!(waited, Some(4));
}

#[test]
fn one_that_restates_everything_and_never_keeps_a_connection_fails() {
    assert_eq!(leases_waited(|stage, a, holds| stage.reconnect(a, 0, holds)), Some(4));
}

#[test]
fn one_that_probes_may_keep_a_lock_for_any_time() {
    assert_eq!(leases_waited(|stage, a, _| stage.clients[a].probes = true), None);
}

#[test]
fn one_that_is_quiet_but_comes_back_when_hung_up_on_lives() {
    let waited = leases_waited(|stage, a, holds| {
        if stage.rig.is_closed(stage.clients[a].lines[0]) {
            stage.reconnect(a, 0, holds);
        }
    });
    assert_eq!(waited, None);
}

#[test]
fn it_fails_only_when_a_request_waits_however_briefly() {
    let (mut stage, a, b, _) = holding(1, 1);
    stage.rig.hang_up(stage.clients[a].lines[0]);
    stage.poll(b, LOCK, EX);
    for is_evicted in [false, true] {
        stage.wait(10 * LEASE);
        assert!(!stage.is_evicted(a));
        stage.ask(b, LOCK, EX);
        stage.wait(5);
        stage.cancel(b, LOCK);
        assert_eq!(stage.is_evicted(a), is_evicted);
    }
}

#[test]
fn a_slow_restatement_may_take_any_time_and_start_over() {
    let (mut stage, a, b, holds) = holding(1, 12);
    stage.ask(b, LOCK, EX);
    for count in [10, 12] {
        stage.attach(a, 0);
        for &hold in holds.iter().rev().take(count) {
            stage.wait(LEASE * 3 / 2);
            stage.restate(a, hold);
        }
    }
    assert!(!stage.is_evicted(a));
    stage.lower(a, holds[0], None);
    assert!(stage.is_granted(b));
}

#[test]
fn a_shard_may_wait_its_turn_while_the_session_restates_to_another() {
    let (mut stage, a, b, holds) = holding(2, 30);
    let other = 1 - LOCK.shard(2);
    stage.rig.hang_up(stage.clients[a].lines[LOCK.shard(2)]);
    stage.ask(b, LOCK, EX);
    stage.attach(a, other);
    for &hold in holds.iter().filter(|hold| hold.lock.shard(2) == other) {
        stage.wait(LEASE);
        stage.restate(a, hold);
    }
    assert!(stage.turns > 8 * LEASE && !stage.is_evicted(a));
    stage.wait(3 * LEASE);
    assert!(stage.is_evicted(a));
}

#[test]
fn the_stalls_and_backlogs_of_the_server_are_not_charged() {
    for is_stalled in [true, false] {
        let (mut stage, a, b, _) = holding(1, 1);
        let line = stage.clients[a].lines[0];
        stage.ask(b, LOCK, EX);
        stage.wait(LEASE / 2);
        for (is_troubled, turns) in [(true, 10 * LEASE), (false, LEASE)] {
            stage.rig.shards_are_stalled = is_troubled && is_stalled;
            stage.rig.set_behind(line, is_troubled && !is_stalled);
            stage.wait(turns);
            assert!(!stage.is_evicted(a));
            assert_eq!(stage.rig.is_closed(line), !is_troubled);
        }
        stage.wait(2 * LEASE);
        assert!(stage.is_evicted(a));
    }
}

//! The recall timeout (S2).

use heirlock::LockId;
use heirlock::internals::wire::Features;
use heirlock::internals::wire::ShardReply::Granted;
use heirlock_sim::script::{EX, PR};

use crate::{Stage, TIMEOUT, TURN};

const LOCK: LockId = LockId::new(0);

#[test]
fn it_runs_only_while_a_request_waits() {
    for features in [Features::AWAITED, Features::empty()] {
        let mut stage = Stage::new(1);
        let (a, b) = (stage.join_with(features, Some(TURN * TIMEOUT as u32)), stage.join());
        stage.take(a, LOCK, EX);
        for _ in 0..3 {
            stage.poll(b, LOCK, EX);
            stage.wait(2 * TIMEOUT);
            stage.ask(b, LOCK, EX);
            stage.wait(TIMEOUT - 5);
            stage.cancel(b, LOCK);
        }
        stage.ask(b, LOCK, EX);
        stage.wait(TIMEOUT - 5);
        assert!(!stage.is_evicted(a));
        stage.wait(10);
        assert!(stage.is_evicted(a));
    }
}

#[test]
fn its_own_upgrade_does_not_keep_it_running() {
    let mut stage = Stage::new(1);
    let (a, b, c) = (stage.join_timed(), stage.join(), stage.join());
    [a, b].into_iter().for_each(|node| _ = stage.take(node, LOCK, PR));
    [a, c].into_iter().for_each(|node| stage.ask(node, LOCK, EX));
    stage.cancel(c, LOCK);
    stage.wait(3 * TIMEOUT);
    assert!(!stage.is_evicted(a));
}

#[test]
fn answers_to_later_recalls_do_not_make_up_for_one_that_is_passed_over() {
    let mut stage = Stage::new(2);
    let (a, b) = (stage.join_timed(), stage.join());
    let holds = Vec::from_iter((0..20u64).map(|lock| stage.take(a, lock, EX)));
    stage.ask(b, LOCK, EX);
    for &hold in &holds[1..] {
        stage.wait(2);
        stage.ask(b, hold.lock, EX);
        stage.wait(2);
        stage.lower(a, hold, None);
    }
    assert!(stage.is_evicted(a));
}

#[test]
fn converting_to_and_fro_does_not_restart_it() {
    let mut stage = Stage::new(1);
    let (a, b) = (stage.join_timed(), stage.join());
    let mut hold = stage.take(a, LOCK, EX);
    stage.ask(b, LOCK, EX);
    for _ in 0..6 {
        stage.wait(TIMEOUT / 5);
        stage.lower(a, hold, Some(PR));
        stage.heard(a);
        stage.ask(a, LOCK, EX);
        let Granted(grant) = stage.heard(a)[0] else { panic!("an upgrade goes first") };
        hold = grant;
    }
    assert!(stage.is_evicted(a));
}

#[test]
fn a_backlog_may_be_worked_off_in_any_order_but_not_left() {
    for (seed, leaves_one) in (0..4).zip([false, true, false, true]) {
        let mut stage = Stage::new(3);
        let (a, b) = (stage.join_timed(), stage.join());
        let mut holds = Vec::from_iter((0..20u64).map(|lock| stage.take(a, lock, EX)));
        for hold in &holds {
            stage.ask(b, hold.lock, EX);
            stage.wait(1);
        }
        if seed > 1 {
            fastrand::Rng::with_seed(seed).shuffle(&mut holds);
        }
        for &hold in holds[usize::from(leaves_one)..].iter().rev() {
            stage.lower(a, hold, None);
            stage.wait(TIMEOUT - 5);
        }
        assert!(!stage.is_evicted(a));
        stage.wait(10);
        assert_eq!(stage.is_evicted(a), leaves_one);
    }
}

#[test]
fn a_session_that_always_owes_a_few_and_answers_in_order_lives() {
    let mut stage = Stage::new(2);
    let (a, b) = (stage.join_timed(), stage.join());
    let holds = Vec::from_iter((0..30u64).map(|lock| stage.take(a, lock, EX)));
    holds[..3].iter().for_each(|hold| stage.ask(b, hold.lock, EX));
    for (&oldest, newest) in holds.iter().zip(&holds[3..]) {
        stage.wait(TIMEOUT - 5);
        stage.ask(b, newest.lock, EX);
        stage.lower(a, oldest, None);
    }
    assert!(!stage.is_evicted(a));
}

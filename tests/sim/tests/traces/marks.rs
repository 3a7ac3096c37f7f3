//! What the record keeps of marks and of an operator's orders (R1, R4).

use std::time::Duration;

use heirlock::Backup;
use heirlock::internals::record::MarkKind::{self, Firm, Provisional};
use heirlock::internals::wire::Route;
use heirlock::internals::wire::Verdict::{Done, GiveUp};
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::{Release, Request};
use heirlock_sim::script::*;

/// Long enough for provisional marks to be recorded.
const A_WHILE: Duration = Duration::from_millis(300);

fn recorded(script: &Script) -> Vec<(u128, MarkKind)> {
    let marks = script.world.disk.record.marks.iter().flat_map(|page| page.iter());
    let mut marks = Vec::from_iter(marks.map(|(mark, kind)| (mark.lock.get(), kind)));
    marks.sort_by_key(|&(lock, _)| lock);
    marks
}

/// Of locks 1 to 4, these say `unrecovered`, and none says `suspect`.
#[track_caller]
fn assert_unrecovered(script: &mut Script, asker: Life, marked: &[u64]) {
    for lock in 1..=4 {
        script.ask(asker, lock, PR);
        let flag = if marked.contains(&lock) { " unrecovered" } else { "" };
        script.hears(asker, &[&format!("granted {lock} pr{flag}")]);
        script.release(asker, lock);
    }
}

/// The trio, a while after the primary has failed with locks 1 to 3. The backup writes through.
fn lingering(script: &mut Script) -> [Life; 3] {
    let lives @ [p, b, _] = script.trio();
    script.act(b, |it| it.set_backup(Backup::WriteThrough)).unwrap();
    (2..=3).for_each(|lock| script.take(p, lock, EX));
    script.fail(p);
    script.wait(A_WHILE);
    script.hears(b, &["backup set", "node 1 failed"]);
    assert_eq!(recorded(script), [1, 2, 3].map(|lock| (lock, Provisional)));
    lives
}

fn stall_disk(script: &mut Script) {
    script.world.disk.stalled_until = script.world.now + LEASE / 20;
}

#[test]
fn exactly_the_marked_locks_say_so_after_any_restart_until_they_are_repaired() {
    let (mut script, [p, c]) = story(Script::nodes);
    [(1, EX), (2, PR), (3, PW)].into_iter().for_each(|(lock, mode)| script.take(p, lock, mode));
    script.fail(p);
    for shards in [2, 5, 1] {
        script.world.setup.shards = shards;
        script.restart();
        assert_unrecovered(&mut script, c, &[1, 3]);
    }
    for (lock, left) in [(1, &[3][..]), (3, &[])] {
        script.ask(c, lock, EX);
        script.lower(c, lock, None, Release::new().settled());
        script.take_heard(c.client);
        script.restart();
        assert_unrecovered(&mut script, c, left);
    }
    assert_eq!(script.world.disk.record.recoveries, []);
}

#[test]
fn a_prompt_recovery_writes_no_mark() {
    let (mut script, [p, b, _]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    script.settle(b, p, 1);
    script.wait(A_WHILE);
    assert_eq!(script.world.disk.record.marks, []);
}

#[test]
fn a_loaded_mark_gives_no_right_to_claim() {
    let (mut script, [p, b, c]) = story(lingering);
    script.wait(PERIOD);
    assert_eq!(recorded(&script), [1, 2, 3].map(|lock| (lock, Firm)));
    script.restart();
    script.claim(b, p, 1);
    script.claim(b, p, 4);
    script.conclude(b, p, Done);
    script.hears(b, &["node 1 failed", "refused 1 too-late", "refused 4 not-held", "done"]);
    assert_unrecovered(&mut script, c, &[1, 2, 3]);
}

#[test]
fn a_recovery_that_closes_without_done_after_a_restart_loses_no_knowledge() {
    let (mut script, [p, b, c]) = story(lingering);
    script.restart();
    script.claim(b, p, 2);
    script.settle(b, p, 2);
    script.conclude(b, p, GiveUp);
    for _ in 0..2 {
        assert_unrecovered(&mut script, c, &[1, 3]);
        script.restart();
    }
}

#[test]
fn done_after_a_restart_clears_the_provisional_marks_and_not_the_firm() {
    let (mut script, [p, b, c]) = story(lingering);
    script.inherit(b, p, 1);
    script.release_unsettled(b, p, 1);
    script.act(b, |it| it.close()).unwrap();
    script.wait(A_WHILE);
    script.restart();
    let b = script.join(node(2));
    script.conclude(b, p, Done);
    assert_unrecovered(&mut script, c, &[1]);
}

#[test]
fn a_failed_heirs_lock_can_be_claimed_again_after_a_restart_while_the_recovery_is_open() {
    let (mut script, [p, b, c]) = story(lingering);
    script.inherit(b, p, 1);
    script.fail(b);
    script.restart();
    let b = script.join(node(2));
    script.claim(b, p, 1);
    script.hears(b, &["node 1 failed", "granted 1 ex inherited unverified"]);
    script.conclude(b, p, Done);
    script.settle(b, p, 1);
    assert_unrecovered(&mut script, c, &[]);
}

#[test]
fn an_heir_that_dies_with_the_server_leaves_exactly_its_locks_marked() {
    let (mut script, [p, b, c]) = story(lingering);
    (1..=2).for_each(|lock| script.inherit(b, p, lock));
    script.conclude(b, p, Done);
    script.settle(b, p, 2);
    script.crash(b);
    script.restart();
    script.wait(LEASE);
    for _ in 0..2 {
        assert_unrecovered(&mut script, c, &[1]);
        script.restart();
    }
}

#[test]
fn a_done_that_overtakes_the_report_of_a_blind_claim_does_not_make_the_failure_complete() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.act(b, |it| it.set_backup(Backup::WriteThrough)).unwrap();
    script.hears(b, &["backup set"]);
    script.crash(p);
    script.restart();
    script.wait(LEASE + A_WHILE);
    script.take_heard(b.client);

    let lag = std::mem::replace(&mut script.world.setup.lag, LEASE / 10);
    script.claim(b, p, 1);
    script.hears(b, &["granted 1 ex inherited unverified"]);
    script.conclude(b, p, Done);
    assert!(script.world.disk.record.recoveries[0].done && recorded(&script).is_empty());
    script.world.setup.lag = lag;

    script.crash(b);
    script.restart();
    script.wait(LEASE);
    script.ask(c, 1, PR);
    script.hears(c, &["knowledge of node 1 lost", "granted 1 pr suspect"]);
}

#[test]
fn a_crash_just_after_an_heirs_failure_is_recorded_keeps_its_marks() {
    let (mut script, [p, b, c]) = story(lingering);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    script.crash(b);
    while script.world.disk.record.sessions.len() > 1 {
        script.wait(Duration::from_micros(100));
    }
    assert_eq!(recorded(&script), [(1, Provisional)]);
    for _ in 0..2 {
        script.restart();
        assert_unrecovered(&mut script, c, &[1]);
    }
}

#[test]
fn a_mark_that_was_settled_just_before_a_crash_does_not_come_back() {
    let (mut script, [p, b, c]) = story(lingering);
    (1..=2).for_each(|lock| script.inherit(b, p, lock));
    script.conclude(b, p, Done);
    stall_disk(&mut script);
    script.settle(b, p, 1);
    assert_eq!(recorded(&script), [(1, Provisional), (2, Provisional)]);
    script.restart();
    assert_eq!(script.load().marks, 1);
    script.settle(b, p, 2);
    assert_unrecovered(&mut script, c, &[]);
}

#[test]
fn a_mark_that_was_left_unsettled_just_before_a_crash_stands() {
    let (mut script, [p, b, c]) = story(lingering);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    stall_disk(&mut script);
    script.release_unsettled(b, p, 1);
    script.restart();
    assert_unrecovered(&mut script, c, &[1]);
}

/// The second writer's failure must not count on a mark that then goes.
#[test]
fn a_mark_in_doubt_does_not_stand_in_for_a_later_failures() {
    let (mut script, [p, b, c]) = story(lingering);
    let writer = script.join(node(4));
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    stall_disk(&mut script);
    script.settle(b, p, 1);
    script.take(writer, 1, EX);
    script.world.pause_client(b.client, LEASE / 2);
    script.restart();
    script.act(writer, |it| it.abandon());
    script.wait(LEASE);
    assert_unrecovered(&mut script, c, &[1]);
}

#[test]
fn an_order_is_confirmed_only_once_it_is_durable() {
    let (mut script, [p, c, d]) = story(Script::nodes);
    (1..=3).for_each(|lock| script.take(p, lock, EX));
    script.fail(p);
    let session = Some(Text(p.session));
    for (route, order, left) in [
        (Route::Control, Query::Evict { node: 3, fenced: false }, &[1, 2, 3][..]),
        (Route::Shard(0), Query::ClearMarks { lock: Text(1.into()) }, &[2, 3]),
        (Route::Shard(0), Query::ClearPage { cursor: None, session, durable: false }, &[]),
    ] {
        script.world.disk.failing = true;
        assert!(script.world.order(route, order));
        script.wait(LEASE / 10);
        assert_eq!(script.world.orders_confirmed, []);
        script.world.disk.failing = false;
        while script.world.orders_confirmed.pop().is_none() {
            script.wait(Duration::from_micros(10));
        }
        script.world.setup.shards = 1;
        script.restart();
        assert_unrecovered(&mut script, c, left);
    }
    script.wait(LEASE);
    assert_eq!(script.take_heard(d.client).last().unwrap(), "lost");
}

#[test]
fn a_settled_release_that_a_grant_overtakes_settles_only_the_bytes_that_it_held() {
    let (mut script, [p, b, c]) = story(lingering);
    script.conclude(b, p, GiveUp);
    script.ask(c, 1, Request::new(EX).range(2..4));
    let now = script.world.time_at(c.client);
    script.act(c, |it| {
        it.request(1.into(), None, Request::new(EX).range(0..8), || now).unwrap();
        it.lower(1.into(), None, Release::new().range(1..5).settled()).unwrap();
    });
    script.take_heard(c.client);
    script.release(c, 1);
    script.take_heard(c.client);
    for byte in 0..6 {
        script.ask(c, 1, Request::new(PR).range(byte..byte + 1));
        let flag = if (2..4).contains(&byte) { "" } else { " unrecovered" };
        script.hears(c, &[&format!("granted 1 {byte}..{} pr{flag}", byte + 1)]);
    }
}

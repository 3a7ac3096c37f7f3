//! G6 and R2 to R5.

use std::time::Duration;

use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::Load;
use heirlock::internals::wire::Verdict::{Done, GiveUp};
use heirlock::{Backup, Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Way};

#[test]
fn r2_holders_keep_locks_and_tokens_and_waiters_are_served_with_any_shard_count() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.lower(a, 1, Some(EX), Release::new().value([1; 32]));
    let token = script.token(a, 1);
    script.ask(b, 1, Request::new(EX).with_value());
    script.hears(a, &["recall 1 for ex"]);
    for shards in [5, 1, 3] {
        script.world.setup.shards = shards;
        script.world.setup.wall_nanos /= 2;
        script.restart();
        // The grace is over as soon as everyone is back, long before a lease.
        script.take(b, 10 + shards as u64, EX);
    }
    assert_eq!(script.token(a, 1), token);
    script.release(a, 1);
    script.hears(b, &["granted 1 ex"]);
    assert!(script.token(b, 1) > token);
}

#[test]
fn r2_nothing_is_granted_while_a_recorded_session_could_still_trust_its_locks() {
    let (mut script, [a, b]) = story(Script::writing_through);
    script.take(a, 1, EX);
    script.world.partition(a.client, Way::Up, true);
    script.restart();
    script.ask(b, 1, EX);
    script.wait(LEASE * 3 / 4);
    script.hears(b, &[]);
    script.wait(LEASE / 4);
    assert!(!script.world.is_valid(a.client));
    script.hears(b, &["granted 1 ex"]);
}

#[test]
fn r2_a_session_that_heartbeats_but_never_restates_is_renewed_no_more() {
    let (mut script, [a, b]) = story(Script::writing_through);
    script.world.crash_server(false);
    script.world.start_server();
    for _ in 0..25_000 {
        script.world.reset(a.client, script.shard_of(1), &[Way::Up, Way::Down]);
        script.wait(Duration::from_micros(100));
    }
    script.take(b, 1, EX);
    assert_eq!(script.take_heard(a.client).last().unwrap(), "lost");
}

#[test]
fn r2_a_client_that_missed_a_grace_is_lost_after_the_next_restart_too() {
    let (mut script, [a, b]) = story(Script::writing_through);
    script.take(a, 1, EX);
    script.world.pause_client(a.client, 3 * LEASE);
    script.restart();
    script.wait(LEASE);
    script.take(b, 1, EX);
    script.release(b, 1);
    script.restart();
    script.wait(2 * LEASE);
    script.hears(a, &["jeopardy", "lost"]);
    assert_eq!(script.load(), Load::default());
}

#[test]
fn r2_a_session_of_another_cluster_is_lost_and_a_wiped_record_takes_no_token_back() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, EX);
    let token = script.token(a, 1);
    for _ in 0..10 {
        script.restart();
    }
    script.take(a, 2, EX);
    let token = token.max(script.token(a, 2));
    script.world.crash_server(false);
    script.wait(LEASE);
    script.world.disk.record = Record { cluster: 2, ..Record::default() };
    script.restart();
    script.hears(a, &["jeopardy", "lost"]);
    let later = script.join(node(1));
    script.take(later, 2, EX);
    assert!(script.token(later, 2) > token && later.session > a.session);
}

#[test]
fn s5_a_node_waits_out_its_earlier_life_however_often_the_server_restarts() {
    let (mut script, [first]) = story(Script::nodes);
    script.crash(first);
    let second = script.world.start_client(node(1));
    for _ in 0..10 {
        script.wait(LEASE / 2);
        script.restart();
    }
    script.wait(LEASE_AND_A_BIT);
    script.joined(second);
}

#[test]
fn g6_order_holds_when_every_counter_starts_just_under_its_limit() {
    let record = Record {
        epoch: u64::MAX - 3,
        token_limit: (1 << 63) - 40,
        next_session: u64::MAX - 2,
        ..Record::default()
    };
    let mut script = Script::with(Setup { tokens_ahead: 4, ..Setup::default() }, record);
    let [a, b] = script.nodes();
    assert!(a.session < b.session);
    let one_too_many = script.world.start_client(node(3));
    assert_eq!(script.take_heard(one_too_many), ["lost: refused: limit"]);
    script.restart();

    let mut tokens = Vec::new();
    script.ask(a, 1, EX);
    while script.take_heard(a.client) == ["granted 1 ex"] {
        tokens.push(script.token(a, 1).get());
        script.release(a, 1);
        script.ask(a, 1, EX);
    }
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later));
    assert_eq!(tokens.last(), Some(&((1 << 63) - 1)));
}

#[test]
fn b1_a_backup_is_told_though_the_server_restarts_first() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.crash(b);
    script.fail(p);
    script.restart();
    script.ask(c, 2, EX);
    let b = script.join(node(2));
    script.claim(b, p, 1);
    script.hears(b, &["node 1 failed", "granted 1 ex inherited unverified"]);
    script.hears(c, &[]);
    script.conclude(b, p, Done);
    script.hears(c, &["granted 2 ex"]);
}

/// The trio, after the server and the primary have died together and the backup has been told.
fn blind_trio(script: &mut Script) -> [Life; 3] {
    let lives @ [p, b, _] = script.trio();
    script.crash(p);
    script.restart();
    script.wait(LEASE);
    script.hears(b, &["node 1 failed"]);
    lives
}

#[test]
fn r3_when_the_server_and_a_node_die_together_the_backup_still_goes_first() {
    let (mut script, [p, b, c]) = story(blind_trio);
    script.ask(c, 1, EX);
    script.claim(b, p, 1);
    script.conclude(b, p, Done);
    script.hears(b, &["granted 1 ex inherited unverified", "recall 1 inherited for ex", "done"]);
    script.settle(b, p, 1);
    script.hears(c, &["granted 1 ex"]);
    assert_eq!(script.world.disk.record.recoveries, []);
}

#[test]
fn r3_a_blind_claim_marks_its_lock() {
    let (mut script, [p, b, c]) = story(blind_trio);
    script.claim(b, p, 1);
    script.conclude(b, p, Done);
    script.fail(b);
    script.ask(c, 1, EX);
    script.wait(PERIOD);
    script.hears(c, &["granted 1 ex unrecovered"]);
}

#[test]
fn r3_a_blind_claim_that_conflicts_with_a_live_hold_is_too_late() {
    let mut script = Script::default();
    let holder = script.join(node(4));
    script.take(holder, 2, PR);
    let [p, b, _] = blind_trio(&mut script);
    script.claim(b, p, 2);
    script.hears(b, &["refused 2 too-late"]);
}

#[test]
fn r4_marks_that_a_restart_takes_are_reported_until_acknowledged() {
    let mut script = Script::default();
    let [p, c] = [1, 3].map(|number| script.join(node(number)));
    script.take(p, 1, EX);
    script.crash(p);
    while script.world.disk.record.recoveries.is_empty() {
        script.wait(Duration::from_micros(100));
    }
    for _ in 0..2 {
        script.restart();
        script.hears(c, &["knowledge of node 1 lost"]);
    }
    // It had no backup, so nobody was promised that its writes would survive.
    script.take(c, 1, EX);
    script.acknowledge(p);
    script.restart();
    script.hears(c, &[]);
}

#[test]
fn r4_a_blind_recovery_without_done_makes_every_grant_suspect() {
    let (mut script, [p, b, c]) = story(blind_trio);
    script.ask(c, 7, EX);
    script.conclude(b, p, GiveUp);
    script.hears(c, &["knowledge of node 1 lost", "granted 7 ex suspect"]);
    script.acknowledge(p);
    script.take(c, 8, EX);
}

#[test]
fn r4_nothing_is_lost_where_the_heir_restates_every_mark() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    script.restart();
    assert_eq!(script.load().marks, 1);
    script.ask(c, 1, EX);
    script.settle(b, p, 1);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn r4_an_heir_that_dies_with_the_server_before_any_mark_is_recorded_is_reported() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.act(b, |it| it.set_backup(Backup::WriteThrough)).unwrap();
    script.hears(b, &["backup set"]);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    script.crash(b);
    script.restart();
    script.ask(c, 1, EX);
    script.wait(LEASE);
    script.hears(c, &["knowledge of node 1 lost", "granted 1 ex suspect"]);
}

#[test]
fn r4_an_unsettled_release_that_the_record_missed_is_reported() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.conclude(b, p, Done);
    script.world.disk.stalled_until = script.world.now + LEASE;
    script.release_unsettled(b, p, 1);
    script.restart();
    script.ask(c, 1, EX);
    script.hears(c, &["granted 1 ex suspect"]);
    script.wait(LEASE);
    script.hears(c, &["knowledge of node 1 lost"]);
}

#[test]
fn r5_a_client_never_goes_back_to_a_lower_epoch() {
    let mut script =
        Script::with(Setup { drops_receipts: true, ..Setup::default() }, Record::default());
    let [a] = script.nodes();
    script.take(a, 1, EX);
    let (record, wall_nanos) = (script.world.disk.record.clone(), script.world.setup.wall_nanos);
    script.world.setup.wall_nanos *= 2;
    script.restart();
    assert_eq!(script.load().locks, 1);

    // To the client this is a deposed server that still answers, and still knows its session.
    // With a receipt, it would prove the record an old copy (R8).
    script.world.crash_server(false);
    (script.world.disk.record, script.world.setup.wall_nanos) = (record, wall_nanos);
    script.restart();
    assert_eq!(script.load().locks, 0);
    script.wait(2 * LEASE);
    script.hears(a, &["jeopardy"]);
}

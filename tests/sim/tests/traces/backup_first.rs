//! B1 to B7.

use std::time::Duration;

use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::Load;
use heirlock::internals::wire::Verdict::{Done, GiveUp};
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::server::RecoveryScope;
use heirlock::{Backup, Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::Setup;

#[test]
fn b2_a_request_that_was_already_waiting_stays_behind_the_backup() {
    let (mut script, [p, b, c]) = story(Script::trio);
    let first_token = script.token(p, 1);
    script.ask(c, 1, EX);
    script.fail(p);
    script.hears(b, &["node 1 failed"]);
    script.inherit(b, p, 1);

    script.wait(PERIOD - Duration::from_millis(300));
    script.hears(b, &[]);
    script.wait(Duration::from_millis(300));
    script.hears(b, &["recall 1 inherited for ex"]);
    script.hears(c, &[]);
    script.settle(b, p, 1);
    script.hears(c, &["granted 1 ex"]);
    assert!(script.token(c, 1) > first_token);
    assert_eq!(script.world.disk.record.recoveries, []);
}

#[test]
fn b2_a_lock_that_the_heir_has_released_waits_for_the_close_while_others_run() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.settle(b, p, 1);
    script.ask(c, 1, EX);
    script.take(c, 2, EX);
    script.conclude(b, p, Done);
    script.hears(b, &["done"]);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn b2_with_shard_scope_and_a_full_period_nothing_is_granted_until_it_ends() {
    let setup = Setup { scope: RecoveryScope::Shard, full_period: true, ..Setup::default() };
    let mut script = Script::with(setup, Record::default());
    let [p, b, c] = script.trio_after_failure();
    script.conclude(b, p, Done);
    (2..10).for_each(|lock| script.ask(c, lock, EX));
    script.wait(PERIOD / 2);
    script.hears(c, &[]);
    script.wait(PERIOD / 2);
    assert_eq!(script.take_heard(c.client).len(), 8);
}

#[test]
fn b2_the_period_starts_only_once_the_backup_can_be_told() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.ask(c, 1, EX);
    script.world.disk.stalled_until = script.world.now + 2 * PERIOD;
    script.crash(p);
    script.wait(2 * PERIOD + PERIOD / 2);
    script.hears(b, &["node 1 failed"]);
    script.hears(c, &[]);
    script.inherit(b, p, 1);
}

#[test]
fn b2_the_period_stands_still_while_the_server_keeps_the_backup_waiting() {
    for disk_stalls in [true, false] {
        let mut script = Script::default();
        let (p1, c) = (script.join(primary(1, 1)), script.join(node(3)));
        script.take(p1, 1, EX);
        script.ask(c, 1, EX);
        script.fail(p1);
        match disk_stalls {
            true => script.world.disk.stalled_until = script.world.now + 2 * PERIOD,
            false => script.world.pause_thread(script.shard_of(1), 2 * PERIOD),
        }
        let p2 = script.world.start_client(primary(1, 1).connect_timeout(3 * PERIOD));
        script.wait(2 * PERIOD + LEASE);
        let p2 = script.joined(p2);
        script.claim(p2, p1, 1);
        script.hears(p2, &["node 1 failed", "granted 1 ex inherited"]);
    }
}

#[test]
fn b4_done_is_refused_if_a_claim_that_it_waited_for_went_unheard() {
    let (mut script, [p, b, _]) = story(Script::trio_after_failure);
    script.world.pause_thread(script.shard_of(1), LEASE / 10);
    script.claim(b, p, 1);
    script.conclude(b, p, Done);
    assert!(script.act(b, |it| it.cancel(1.into(), Some(p.session))));
    script.wait(LEASE / 5);
    script.hears(b, &["refused 1 cancelled", "verdict refused cancelled"]);
    assert!(script.world.disk.record.recoveries[0].open);
}

#[test]
fn b4_done_is_refused_if_the_host_has_yet_to_hear_that_a_claim_has_timed_out() {
    let (mut script, [p, b, _]) = story(Script::trio_after_failure);
    script.world.crash_server(false);
    script.hears(b, &[]);
    let now = script.world.time_at(b.client);
    script.act(b, |it| {
        let claim = Request::new(EX).timeout(Duration::ZERO);
        it.request(1.into(), Some(p.session), claim, || now).unwrap();
        it.handle_time(now, |_| {});
        it.conclude(p.session, Done).unwrap();
    });
    script.hears(b, &["refused 1 timeout", "verdict refused timeout"]);
    script.start();
    assert!(script.world.disk.record.recoveries[0].open);
}

#[test]
fn b3_a_claim_is_granted_in_the_orphans_mode() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.lower(p, 1, Some(PW), Release::new());
    script.take(c, 1, CR);
    script.fail(p);
    script.claim(b, p, 1);
    script.hears(b, &["node 1 failed", "granted 1 pw inherited"]);
}

#[test]
fn b3_a_claim_waits_at_a_shard_that_knows_only_of_an_earlier_life() {
    let (mut script, [p1, b, _]) = story(Script::trio_after_failure);
    let p2 = script.join(primary(1, 2));
    script.take(p2, 2, EX);
    script.crash(p2);
    script.claim(b, p2, 2);
    script.claim(b, p1, 2);
    script.hears(b, &["refused 2 not-held"]);
    script.wait(LEASE_AND_A_BIT);
    let mut heard = script.take_heard(b.client);
    heard.sort();
    assert_eq!(heard, ["granted 2 ex inherited", "node 1 failed"]);
}

#[test]
fn b3_an_inherited_hold_blocks_the_heirs_own_request() {
    let (mut script, [p, b, _]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.ask(b, 1, EX);
    script.conclude(b, p, Done);
    script.hears(b, &["recall 1 inherited for ex", "done"]);
    script.settle(b, p, 1);
    script.hears(b, &["granted 1 ex"]);
}

#[test]
fn b3_only_the_named_backup_is_heard_and_only_after_the_failure() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.conclude(b, p, Done);
    script.hears(b, &["verdict refused not-failed"]);
    script.claim(b, p, 1);
    script.act(p, |it| it.set_backup(Backup::Node(3))).unwrap();
    script.hears(p, &["backup set"]);
    script.hears(b, &["refused 1 not-backup"]);

    script.fail(p);
    script.conclude(b, p, Done);
    script.hears(b, &["verdict refused not-backup"]);
    script.hears(c, &["node 1 failed"]);
    script.inherit(c, p, 1);
}

#[test]
fn b4_a_backup_that_returns_empty_gives_up_and_the_loss_is_not_silent() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.crash(b);
    script.fail(p);
    let b = script.join(node(2));
    script.conclude(b, p, GiveUp);
    script.hears(b, &["node 1 failed", "gave up"]);
    script.ask(c, 1, EX);
    script.hears(c, &["granted 1 ex unrecovered"]);
}

#[test]
fn b4_done_does_not_clear_the_mark_of_a_lock_released_unsettled() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.take(p, 2, EX);
    script.fail(p);
    script.hears(b, &["node 1 failed"]);
    script.inherit(b, p, 1);
    script.release_unsettled(b, p, 1);
    script.conclude(b, p, Done);
    script.ask(c, 1, EX);
    script.hears(c, &["granted 1 ex unrecovered"]);
    script.take(c, 2, EX);
}

#[test]
fn b4_done_waits_for_the_answers_to_claims() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.ask(c, 1, EX);
    script.world.pause_thread(script.shard_of(1), Duration::from_millis(100));
    script.claim(b, p, 1);
    script.conclude(b, p, Done);
    assert!(script.world.disk.record.recoveries[0].open);
    script.wait(Duration::from_millis(100));
    script.hears(b, &["granted 1 ex inherited", "recall 1 inherited for ex", "done"]);
}

#[test]
fn b5_a_late_claim_stands_until_the_lock_is_granted_even_to_the_backup_itself() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.take(p, 2, EX);
    script.fail(p);
    script.wait(PERIOD);
    script.hears(b, &["node 1 failed"]);

    script.ask(b, 1, EX);
    script.release(b, 1);
    script.claim(b, p, 1);
    script.hears(b, &["granted 1 ex unrecovered", "refused 1 too-late"]);

    script.ask(c, 2, NL);
    script.hears(c, &["granted 2 nl unrecovered"]);
    script.inherit(b, p, 2);
}

#[test]
fn b5_no_ordinary_grant_follows_a_close_that_is_not_durable() {
    let mut script = Script::with(Setup { period: None, ..Setup::default() }, Record::default());
    let [p, _, c] = script.trio_after_failure();
    script.ask(c, 1, EX);
    script.wait(10 * PERIOD);
    script.world.disk.failing = true;
    script.order(Query::CloseRecovery { session: Text(p.session) });
    script.wait(PERIOD);
    script.hears(c, &[]);
    script.world.disk.failing = false;
    script.wait(LEASE);
    script.hears(c, &["granted 1 ex unrecovered"]);
}

#[test]
fn b6_an_heir_clears_only_its_own_failures_mark_and_a_repair_clears_all() {
    let mut script = Script::default();
    let loner = script.join(node(9));
    script.take(loner, 1, EX);
    script.fail(loner);
    let [p, b, c] = [primary(1, 2), node(2), node(3)].map(|config| script.join(config));
    script.ask(p, 1, EX);
    script.fail(p);
    script.claim(b, p, 1);
    script.hears(b, &["node 1 failed", "granted 1 ex inherited unrecovered"]);
    script.settle(b, p, 1);
    script.conclude(b, p, Done);

    script.ask(c, 1, PR);
    script.lower(c, 1, None, Release::new().settled());
    script.ask(c, 1, EX);
    script.hears(c, &["granted 1 pr unrecovered", "granted 1 ex unrecovered"]);
    script.lower(c, 1, None, Release::new().settled());
    assert_eq!(script.load(), Load::default());
    assert_eq!(script.world.disk.record.recoveries, []);
}

#[test]
fn b7_a_third_life_claims_what_the_second_had_inherited() {
    let mut script = Script::default();
    let (p1, c) = (script.join(primary(1, 1)), script.join(node(3)));
    script.take(p1, 1, EX);
    script.fail(p1);
    let p2 = script.join(primary(1, 1));
    script.hears(p2, &["node 1 failed"]);
    script.inherit(p2, p1, 1);
    script.conclude(p2, p1, Done);
    script.ask(c, 1, Request::new(EX));
    script.fail(p2);

    script.wait(PERIOD / 2);
    let p3 = script.join(primary(1, 1));
    script.hears(p3, &["node 1 failed"]);
    script.inherit(p3, p1, 1);
    script.settle(p3, p1, 1);
    script.hears(c, &[]);
    assert!(!script.world.disk.record.recoveries[0].open);
    script.conclude(p3, p1, Done);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn b7_an_heir_that_never_returns_holds_others_up_for_one_fresh_period() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.ask(c, 1, EX);
    script.wait(PERIOD / 2);
    script.fail(b);
    script.wait(PERIOD - Duration::from_millis(300));
    script.hears(c, &[]);
    script.wait(Duration::from_millis(300));
    script.hears(c, &["granted 1 ex unrecovered"]);
}

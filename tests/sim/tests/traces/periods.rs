//! When a recovery period runs (B1), and the longest lease (S1).

use std::time::Duration;

use heirlock::internals::record::Record;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::{Backup, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Way};

const LONG_LEASE: Duration = Duration::from_secs(60);
/// What a period may be off by, with leases of [`LEASE`].
const MARGIN: Duration = Duration::from_millis(500);

fn cut(script: &mut Script, lives: &[Life], cut: bool) {
    for life in lives {
        script.world.partition_from(life.client, 0, cut);
    }
}

fn is_open(script: &Script, failed: Life) -> bool {
    script.world.disk.record.recoveries.iter().any(|it| it.session == failed.session && it.open)
}

#[track_caller]
fn assert_closes_after(script: &mut Script, failed: Life, left: Duration) {
    script.wait(left - MARGIN);
    assert!(is_open(script, failed), "it has closed early");
    script.wait(2 * MARGIN);
    assert!(!is_open(script, failed), "it is still open");
}

#[test]
fn a_cut_that_fails_every_session_leaves_the_backup_its_whole_period() {
    let (mut script, lives @ [p, ..]) = story(Script::trio);
    cut(&mut script, &lives, true);
    script.wait(3 * PERIOD);
    assert_eq!(script.world.disk.record.sessions, []);
    let (c, b) = (script.join(node(3)), script.join(node(2)));
    script.ask(c, 1, EX);
    script.hears(b, &["node 1 failed"]);
    script.inherit(b, p, 1);
    assert_closes_after(&mut script, p, PERIOD);
}

#[test]
fn a_long_lease_does_not_hide_a_cut() {
    let (mut script, [p, b, c]) = story(Script::trio);
    let bystander = script.join(node(4).lease(LONG_LEASE));
    cut(&mut script, &[p, b, c, bystander], true);
    script.wait(2 * PERIOD);
    script.join(node(2));
    assert_closes_after(&mut script, p, PERIOD);
}

#[test]
fn a_period_keeps_its_length_between_the_heartbeats_of_a_long_lease() {
    let mut script = Script::default();
    let p = script.join(primary(1, 2));
    script.take(p, 1, EX);
    script.crash(p);
    script.wait(LEASE / 2);
    script.join(node(3).lease(LONG_LEASE));
    assert_closes_after(&mut script, p, LEASE / 2 + PERIOD);
}

#[test]
fn a_probe_counts_as_a_heartbeat_does() {
    let mut script = Script::default();
    let (p, c) = (script.join(primary(1, 2)), script.join(node(3).lease(LONG_LEASE)));
    script.take(p, 1, EX);
    script.world.hold(c.client, Route::Control, Way::Up, true);
    script.fail(p);
    script.wait(LONG_LEASE / 3 + PERIOD);
    assert!(!is_open(&script, p));
}

#[test]
fn a_request_counts_too_and_an_operators_question_does_not() {
    let mut script = Script::default();
    let (p, c) = (script.join(primary(1, 2)), script.join(node(3).lease(LONG_LEASE)));
    script.take(p, 1, EX);
    script.world.hold(c.client, Route::Control, Way::Up, true);
    script.fail(p);
    // That is before the next probe.
    for _ in 0..PERIOD.as_secs() {
        assert!(script.world.order(script.shard_of(1), Query::Lock { lock: Text(1.into()) }));
        script.wait(Duration::from_millis(500));
    }
    script.ask(c, 1, EX);
    assert_closes_after(&mut script, p, PERIOD);
}

#[test]
fn the_period_stands_still_while_the_backups_join_waits_for_the_disk() {
    let (mut script, [p, b, _]) = story(Script::trio);
    script.crash(b);
    script.fail(p);
    script.world.disk.stalled_until = script.world.now + 2 * PERIOD;
    script.world.start_client(node(2));
    script.wait(2 * PERIOD);
    assert_closes_after(&mut script, p, PERIOD);
}

#[test]
fn a_period_and_a_reprieve_wait_while_no_session_is_left() {
    let mut script = Script::default();
    let p1 = script.join(primary(1, 1));
    script.take(p1, 1, EX);
    script.fail(p1);
    script.wait(3 * PERIOD);
    let p2 = script.join(primary(1, 1));
    script.hears(p2, &["node 1 failed"]);
    script.inherit(p2, p1, 1);
    assert_closes_after(&mut script, p1, PERIOD);

    script.fail(p2);
    script.wait(3 * PERIOD);
    let c = script.join(node(3));
    script.ask(c, 1, EX);
    script.wait(PERIOD - MARGIN);
    script.hears(c, &[]);
    script.wait(2 * MARGIN);
    script.hears(c, &["granted 1 ex unrecovered"]);
}

#[test]
fn sessions_that_only_try_and_leave_see_the_period_end() {
    let mut script = Script::default();
    let p = script.join(primary(1, 2));
    script.take(p, 1, EX);
    script.fail(p);
    let refused = (0..20).position(|_| {
        let c = script.join(node(3).lease(LONG_LEASE));
        script.ask(c, 1, Request::new(EX).nowait());
        let heard = script.take_heard(c.client);
        script.act(c, |it| it.close()).unwrap();
        script.wait(PERIOD);
        heard == ["granted 1 ex unrecovered"]
    });
    assert_eq!(refused, Some(8));
}

#[test]
fn a_slow_disk_that_keeps_only_others_waiting_does_not_stretch_the_period() {
    let (mut script, [p, _, c]) = story(Script::trio_after_failure);
    script.world.setup.write_time = Duration::from_millis(50);
    for backup in [Backup::WriteThrough, Backup::None].into_iter().cycle().take(125) {
        // The last one may still be pending, behind the write of the marks.
        _ = script.act(c, |it| it.set_backup(backup));
        script.wait(Duration::from_millis(60));
    }
    assert_closes_after(&mut script, p, MARGIN);
}

#[test]
fn the_period_stands_still_while_a_claim_waits_for_tokens() {
    let mut script = Script::with(Setup { tokens_ahead: 2, ..Setup::default() }, Record::default());
    let [p, b, c] = script.trio_after_failure();
    script.world.disk.stalled_until = script.world.now + 2 * PERIOD;
    (2..100).for_each(|lock| script.ask(c, lock, EX));
    script.claim(b, p, 1);
    script.hears(b, &[]);
    script.wait(2 * PERIOD);
    script.hears(b, &["granted 1 ex inherited"]);
    assert!(is_open(&script, p));
}

#[test]
fn a_lower_max_lease_refuses_joins_and_spares_recorded_sessions() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.world.setup.max_lease = LEASE / 2;
    script.restart();
    let refused = script.world.start_client(node(2));
    script.wait(3 * LEASE);
    let error = "lost: a lease of 1s is above the server's --max-lease; use 500ms or less";
    assert_eq!(script.take_heard(refused), [error]);
    script.hears(a, &[]);
    assert_eq!(script.world.disk.record.sessions[0].lease, LEASE);
    let b = script.join(node(2).lease(LEASE / 2));
    script.ask(b, 1, EX);
    script.hears(a, &["recall 1 for ex"]);
}

//! S1 to S3, S5 to S7 and R1, with the faults that other lock services have had.

use std::time::Duration;

use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::Load;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::operator::Query;
use heirlock::{Event, Release};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Way};

const MILLISECOND: Duration = Duration::from_millis(1);

#[test]
fn a_close_ends_though_a_probe_is_always_under_way() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, EX);
    // Each answer comes after the next probe has gone, as it does for a host that polls seldom.
    script.world.setup.latency = LEASE / 8;
    script.wait(LEASE);
    script.act(a, |it| it.close()).unwrap();
    script.wait(LEASE);
    script.hears(a, &["closed"]);
}

#[test]
fn a_waiter_whose_lease_ends_is_skipped_and_never_told() {
    let (mut script, [a, b, c]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, EX);
    script.ask(c, 1, EX);
    script.world.pause_client(b.client, 2 * LEASE);
    // Not even a failure that is slow to become durable lets it have the lock.
    script.world.disk.stalled_until = script.world.now + 3 * LEASE / 2;
    script.wait(LEASE_AND_A_BIT);
    script.release(a, 1);
    script.hears(c, &["granted 1 ex"]);
    script.wait(LEASE);
    script.hears(b, &["jeopardy", "lost"]);
}

#[test]
fn a_late_renewal_counts_from_when_its_heartbeat_was_sent() {
    let (mut script, [a]) = story(Script::nodes);
    script.world.hold(a.client, Route::Control, Way::Down, true);
    script.wait(LEASE / 6);
    script.world.partition(a.client, Way::Up, true);
    script.wait(LEASE / 8);
    script.world.hold(a.client, Route::Control, Way::Down, false);
    script.wait(LEASE * 6 / 8);
    assert!(script.world.is_valid(a.client));
    script.wait(LEASE / 8);
    assert!(!script.world.is_valid(a.client));
}

#[test]
fn a_grant_that_arrives_in_jeopardy_is_not_reported() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, EX);
    script.world.pause_client(b.client, 2 * LEASE);
    script.release(a, 1);
    script.wait(2 * LEASE);
    script.hears(b, &["jeopardy", "lost"]);
}

#[test]
fn a_paused_holder_reads_invalid_before_it_does_anything_else() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.world.pause_client(a.client, 2 * LEASE);
    script.wait(2 * LEASE - MILLISECOND);
    assert!(!script.world.is_valid(a.client));
    script.hears(a, &["jeopardy", "lost"]);
}

#[test]
fn a_clock_reading_from_before_a_pause_does_not_end_jeopardy() {
    let (mut script, [a]) = story(Script::nodes);
    let before = script.world.time_at(a.client);
    let machine = script.world.machine(a.client);
    machine.session.keep_alive(before + 2 * LEASE);
    machine.handle_time(before, |_| {});
    let events: Vec<_> = std::iter::from_fn(|| machine.next_event()).collect();
    assert!(matches!(events[..], [Event::Jeopardy]), "{events:?}");
}

#[test]
fn behind_a_silent_partition_jeopardy_comes_before_the_lock_is_handed_on() {
    for (seed, ways) in
        (0..24).zip([&[Way::Up][..], &[Way::Down], &[Way::Up, Way::Down]].iter().cycle())
    {
        let mut script =
            Script::with(Setup { drift_ppm: 7500, ..Setup::default() }, Record::default());
        script.world.random.seed(seed);
        script.restart();
        let [a, b] = [1, 2].map(|number| script.join(node(number).lease(60 * LEASE)));
        script.take(a, 1, PR);
        script.ask(b, 1, EX);
        ways.iter().for_each(|&way| script.world.partition(a.client, way, true));
        while script.world.is_valid(a.client) {
            assert!(script.act(b, |it| it.held(1.into(), None)).is_none());
            script.wait(5 * MILLISECOND);
        }
        script.wait(60 * LEASE);
        script.hears(a, &["recall 1 for ex", "jeopardy"]);
        script.hears(b, &["granted 1 ex"]);
    }
}

#[test]
fn a_stall_of_the_server_or_its_disk_evicts_nobody() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.world.disk.stalled_until = script.world.now + 5 * LEASE;
    let late = script.world.start_client(node(2).connect_timeout(20 * LEASE));
    script.wait(6 * LEASE);
    script.hears(a, &[]);
    let late = script.joined(late);

    script.world.threads().for_each(|thread| script.world.pause_thread(thread, 5 * LEASE));
    script.wait(6 * LEASE);
    script.hears(a, &["jeopardy", "resumed"]);
    script.hears(late, &["jeopardy", "resumed"]);
    script.ask(late, 1, EX);
    script.hears(a, &["recall 1 for ex"]);
}

#[test]
fn while_the_record_cannot_be_written_holders_carry_on_and_nothing_else_does() {
    let (mut script, [a, dead, c]) = story(Script::writing_through);
    script.take(dead, 1, EX);
    script.ask(c, 1, EX);
    script.world.disk.failing = true;
    let joiner = script.world.start_client(node(4).connect_timeout(20 * LEASE));
    script.fail(dead);
    script.wait(5 * LEASE);
    assert!(script.take_heard(joiner).is_empty());
    script.hears(c, &[]);
    script.take(a, 2, EX);

    script.world.disk.failing = false;
    script.wait(LEASE);
    script.joined(joiner);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn a_plain_eviction_waits_for_the_lease_and_a_fenced_one_does_not() {
    let (mut script, [a, b, c]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.take(b, 2, PR);
    script.ask(c, 1, EX);
    script.ask(c, 2, EX);
    script.order(Query::Evict { node: 1, fenced: false });
    script.order(Query::Evict { node: 2, fenced: true });
    script.hears(c, &["granted 2 ex"]);
    script.wait(LEASE_AND_A_BIT);
    script.hears(a, &["recall 1 for ex", "jeopardy", "lost"]);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn a_recall_timeout_evicts_a_session_that_releases_only_other_locks() {
    let mut script = Script::default();
    let (a, b) = (script.join(node(1).recall_timeout(LEASE)), script.join(node(2)));
    (1..=5).for_each(|lock| script.take(a, lock, PR));
    script.wait(3 * LEASE);
    script.ask(b, 1, EX);
    for lock in 2..=5 {
        script.wait(LEASE * 3 / 8);
        script.release(a, lock);
    }
    script.hears(a, &["recall 1 for ex"]);
    script.wait(LEASE * 3 / 4);
    script.hears(a, &["jeopardy", "lost"]);
    script.hears(b, &["granted 1 ex"]);
}

#[test]
fn a_holder_fails_if_its_restatement_or_its_recalls_never_get_through() {
    const LOCKS: u64 = 1000;
    for way in [Way::Up, Way::Down] {
        let mut script = Script::with(Setup { shards: 1, ..Setup::default() }, Record::default());
        script.world.trace = heirlock_sim::world::Trace::new(false);
        let [a, b] = script.writing_through();
        script.take_many(a, LOCKS, EX);
        script.world.narrow(a.client, way);
        script.break_link(a, 0);
        script.wait(10 * LEASE);
        // It is in nobody's way.
        script.hears(a, &[]);

        let now = script.world.time_at(b.client);
        script.act(b, |it| {
            (0..LOCKS).for_each(|lock| it.request(lock.into(), None, EX.into(), || now).unwrap());
        });
        script.wait(7 * LEASE);
        script.hears(a, &["jeopardy", "lost"]);
        assert_eq!(script.take_heard(b.client).len() as u64, LOCKS);
    }
}

#[test]
fn a_holder_that_is_waited_for_outlives_broken_connections() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, EX);
    for tenths in 7..20 {
        for _ in 0..3 {
            script.world.reset(a.client, script.shard_of(1), &[]);
            script.wait(LEASE * tenths / 10);
        }
        script.wait(2 * LEASE);
    }
    script.hears(a, &["recall 1 for ex"]);
    script.hears(b, &[]);
}

#[test]
fn a_node_joins_once_its_earlier_life_has_ended_and_not_beside_it() {
    let (mut script, [first]) = story(Script::nodes);
    let rival = script.world.start_client(node(1));
    script.wait(3 * LEASE);
    assert!(script.take_heard(rival)[0].starts_with("lost: node-in-use"));

    script.crash(first);
    let second = script.world.start_client(node(1).connect_timeout(LEASE / 10));
    script.wait(LEASE + LEASE / 5);
    assert!(script.joined(second).session > first.session);
}

#[test]
fn a_join_that_is_called_off_while_it_is_recorded_leaves_no_session() {
    let (mut script, [backup]) = story(Script::nodes);
    script.world.disk.stalled_until = script.world.now + LEASE / 10;
    let joining = script.world.start_client(primary(2, 1));
    assert!(script.take_heard(joining).is_empty());
    script.world.machine(joining).close().unwrap();
    script.wait(LEASE / 5);
    assert_eq!(script.take_heard(joining), ["closed"]);
    script.join(node(2));
    script.wait(2 * LEASE);
    script.hears(backup, &[]);
}

#[test]
fn a_join_that_is_called_off_ends_with_its_attempt() {
    let mut script = Script::default();
    script.world.disk.stalled_until = script.world.now + LEASE;
    let joining = script.world.start_client(node(1));
    assert!(script.take_heard(joining).is_empty());
    script.world.machine(joining).close().unwrap();
    script.wait(LEASE / 5);
    assert_eq!(script.take_heard(joining), ["closed"]);
}

#[test]
fn closing_releases_everything_and_needs_no_recovery() {
    let (mut script, [p, b, c]) = story(Script::trio);
    script.take(c, 2, EX);
    script.ask(p, 2, EX);
    script.ask(c, 1, EX);
    script.act(p, |it| it.close()).unwrap();
    script.hears(p, &["recall 1 for ex", "refused 2 cancelled", "closed"]);
    script.hears(c, &["recall 2 for ex", "granted 1 ex"]);
    script.hears(b, &[]);
}

#[test]
fn closing_waits_for_a_slow_shard_and_survives_a_lost_answer() {
    let (mut script, [p, b, _]) = story(Script::trio);
    script.world.hold(p.client, script.shard_of(1), Way::Up, true);
    script.release(p, 1);
    script.act(p, |it| it.close()).unwrap();
    script.world.hold(p.client, Route::Control, Way::Down, true);
    script.wait(LEASE);
    script.hears(p, &["closed"]);
    script.hears(b, &[]);
    assert_eq!(script.load(), Load::default());
}

#[test]
fn abandoning_is_a_failure_at_once() {
    let (mut script, [p, b, _]) = story(Script::trio);
    script.act(p, |it| it.abandon());
    assert!(!script.world.is_valid(p.client));
    script.hears(p, &["lost"]);
    script.hears(b, &["node 1 failed"]);
}

#[test]
fn a_recall_is_served_in_the_middle_of_a_bulk_release() {
    const LOCKS: u64 = 20_000;
    let mut script = Script::with(Setup { shards: 1, ..Setup::default() }, Record::default());
    script.world.trace = heirlock_sim::world::Trace::new(false);
    let [a, b] = script.nodes();
    script.take_many(a, LOCKS, EX);

    script.act(a, |it| {
        (1..LOCKS / 2).for_each(|lock| it.lower(lock.into(), None, Release::new()).unwrap());
    });
    script.ask(b, 0, EX);
    script.hears(a, &["recall 0 for ex"]);
    script.release(a, 0);
    script.hears(b, &["granted 0 ex"]);
    assert_eq!(script.load().locks as u64, LOCKS / 2 + 1);
}

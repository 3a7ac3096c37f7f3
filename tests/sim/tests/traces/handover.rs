//! R6, through the state directory and through a standby.

use std::time::Duration;

use heirlock::internals::model::limits::HAND_OVER_TIME_MAX;
use heirlock::internals::record::Record;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::Verdict::Done;
use heirlock::{Backup, Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Succession, Way};

const ETCD_LEASE: Duration = Duration::from_millis(200);
const LONG_LEASE: Duration = Duration::from_secs(20);

fn each_way() -> [Script; 3] {
    let on_etcd = |replicate| Setup { etcd_lease: Some(ETCD_LEASE), replicate, ..Setup::default() };
    [Setup::default(), on_etcd(false), on_etcd(true)].map(|it| Script::with(it, Record::default()))
}

/// The next server but one has so many shards.
fn hand_over(script: &mut Script, shards: usize) {
    script.wait(ETCD_LEASE);
    script.stop();
    script.world.setup.shards = shards;
    script.start();
    assert_ne!(script.world.succession, Succession::Cold);
}

/// Has a session that will not be back, so that a grace shows.
fn with_an_absent_session(script: &mut Script) -> Life {
    let absent = script.join(node(9).lease(LONG_LEASE).backup(Backup::WriteThrough));
    script.take(absent, 9, EX);
    script.crash(absent);
    absent
}

#[test]
fn r6_holds_queues_and_values_pass_to_any_number_of_shards() {
    for mut script in each_way() {
        let [a, b, c, d] = script.nodes();
        script.take(a, 1, EX);
        script.lower(a, 1, Some(PR), Release::new().value([7; 32]));
        script.take(b, 1, PR);
        let token = script.token(a, 1);
        script.ask(d, 1, Request::new(EX).with_value());
        script.ask(c, 1, EX);
        script.ask(b, 1, EX);
        // An odd number, so that a fault cannot undo itself.
        for shards in [5, 1, 3, 3, 2] {
            hand_over(&mut script, shards);
        }
        script.hears(a, &["recall 1 for ex"]);
        assert_eq!(script.token(a, 1), token);
        script.release(a, 1);
        script.hears(b, &["recall 1 for ex", "granted 1 ex"]);
        assert!(script.token(b, 1) > token);
        script.release(b, 1);
        script.hears(d, &["granted 1 ex value 7", "recall 1 for ex"]);
        script.hears(c, &[]);
    }
}

#[test]
fn r6_an_absent_session_blocks_only_its_own_locks() {
    for mut script in each_way() {
        let [a] = script.nodes();
        with_an_absent_session(&mut script);
        hand_over(&mut script, 3);
        script.take(a, 1, EX);
        script.ask(a, 9, EX);
        script.wait(LONG_LEASE - LEASE);
        script.hears(a, &[]);
        script.wait(2 * LEASE);
        script.hears(a, &["granted 9 ex"]);
    }
}

#[test]
fn r6_a_session_is_not_evicted_for_a_recall_before_it_is_back() {
    // Without a recall timeout, S7 would evict it after three leases.
    for config in [node(1), node(1).recall_timeout(LEASE / 2)] {
        let setup = Setup { etcd_lease: Some(5 * LEASE), ..Setup::default() };
        let mut script = Script::with(setup, Record::default());
        let (a, b) = (script.join(config), script.join(node(2)));
        script.take(a, 1, EX);
        script.wait(LEASE);
        script.world.pause_client(a.client, 5 * LEASE);
        hand_over(&mut script, 2);
        script.ask(b, 1, EX);
        script.wait(4 * LEASE + LEASE * 4 / 5);
        script.hears(a, &["jeopardy", "resumed", "recall 1 for ex"]);
        script.release(a, 1);
        script.wait(2 * LEASE);
        script.hears(b, &["granted 1 ex"]);
        script.hears(a, &[]);
    }
}

#[test]
fn r6_a_node_that_restarts_waits_out_its_absent_session_and_the_allowance() {
    let setup = Setup { etcd_lease: Some(3 * LEASE), ..Setup::default() };
    let mut script = Script::with(setup, Record::default());
    let [a] = script.writing_through();
    script.wait(LEASE);
    script.crash(a);
    hand_over(&mut script, 2);
    let client = script.world.start_client(node(1).connect_timeout(LEASE / 2));
    script.wait(5 * LEASE);
    script.joined(client);
}

#[test]
fn r6_an_open_recovery_goes_on_with_its_orphans_and_holds_back_nothing_else() {
    for mut script in each_way() {
        let [primary, backup, other] = script.trio_after_failure();
        script.ask(other, 1, PR);
        hand_over(&mut script, 3);
        script.take(other, 2, EX);
        script.hears(backup, &["node 1 failed"]);
        script.claim(backup, primary, 3);
        script.hears(backup, &["refused 3 not-held"]);
        script.inherit(backup, primary, 1);
        hand_over(&mut script, 1);
        script.conclude(backup, primary, Done);
        script.settle(backup, primary, 1);
        script.hears(other, &["granted 1 pr"]);
    }
}

#[test]
fn r6_a_late_claim_still_finds_its_orphan_unless_that_has_lapsed() {
    for mut script in each_way() {
        let [primary, backup, other] = script.trio();
        script.take(primary, 2, EX);
        script.fail(primary);
        script.wait(PERIOD);
        script.ask(other, 2, PR);
        script.hears(other, &["granted 2 pr unrecovered"]);
        script.release(other, 2);
        hand_over(&mut script, 3);
        script.take_heard(backup.client);
        script.inherit(backup, primary, 1);
        script.claim(backup, primary, 2);
        script.hears(backup, &["refused 2 too-late"]);
    }
}

#[test]
fn r6_a_reprieve_goes_on() {
    for mut script in each_way() {
        let [primary, backup, other] = script.trio_after_failure();
        script.inherit(backup, primary, 1);
        script.conclude(backup, primary, Done);
        script.fail(backup);
        hand_over(&mut script, 3);
        script.ask(other, 1, PR);
        script.wait(PERIOD / 2);
        script.hears(other, &[]);
        script.wait(PERIOD);
        script.hears(other, &["granted 1 pr unrecovered"]);
    }
}

#[test]
fn r6_the_table_decides_which_marks_stand_and_the_record_follows_it() {
    let (mut script, [a, b, c]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.take(a, 2, EX);
    script.fail(a);
    script.ask(b, 1, EX);
    script.hears(b, &["granted 1 ex unrecovered"]);
    script.world.disk.failing = true;
    script.lower(b, 1, None, Release::new().settled());
    script.stop();
    script.world.disk.failing = false;
    script.start();
    script.wait(LEASE);
    script.restart();
    script.take(c, 1, EX);
    script.ask(c, 2, EX);
    script.hears(c, &["granted 2 ex unrecovered"]);
}

#[test]
fn r6_a_value_is_void_if_its_writer_has_gone_and_the_shard_had_not_heard() {
    let (mut script, [writer, reader]) = story(Script::writing_through);
    script.take(reader, 1, NL);
    script.take(writer, 1, EX);
    script.lower(writer, 1, Some(EX), Release::new().value([7; 32]));
    script.world.disk.stalled_until = script.world.now + LEASE;
    script.act(writer, |it| it.abandon());
    script.wait(LEASE / 10);
    script.stop();
    // The write lands as the server exits.
    script.world.disk.record.sessions.retain(|it| it.session != writer.session);
    script.world.disk.stalled_until = script.world.now;
    script.start();
    script.ask(reader, 1, Request::new(PR).with_value());
    script.hears(reader, &["granted 1 pr"]);
}

#[test]
fn r6_a_table_that_is_damaged_or_was_used_before_means_a_grace() {
    let damaged: fn(&mut Script) = |script| script.world.damage_saved_tables();
    let used: fn(&mut Script) = |script| {
        script.start();
        script.world.crash_server(false);
    };
    for spoil in [damaged, used] {
        let (mut script, [a]) = story(Script::nodes);
        with_an_absent_session(&mut script);
        script.stop();
        spoil(&mut script);
        script.start();
        script.ask(a, 1, EX);
        script.wait(LONG_LEASE - LEASE);
        script.hears(a, &[]);
        script.wait(2 * LEASE);
        script.hears(a, &["granted 1 ex"]);
    }
}

#[test]
fn r6_a_server_in_its_grace_has_no_table_to_pass_on() {
    for mut script in each_way() {
        let [a, b] = [1, 2].map(|it| script.join(node(it).lease(LONG_LEASE)));
        script.take(a, 1, EX);
        script.world.partition(a.client, Way::Up, true);
        script.world.crash_standby(false);
        script.restart();
        script.wait(LEASE);
        script.ask(b, 1, EX);
        let asked = script.world.now;
        script.stop();
        assert!(script.world.now - asked < HAND_OVER_TIME_MAX + LEASE);
        script.start();
        script.wait(LEASE);
        assert_eq!(script.world.succession, Succession::Cold);
        assert!(!script.take_heard(b.client).contains(&"granted 1 ex".into()));
    }
}

#[test]
fn r6_a_server_with_a_mark_in_doubt_has_no_table_to_pass_on() {
    let (mut script, [primary, backup, other]) = story(Script::trio_after_failure);
    script.wait(LEASE);
    script.restart();
    script.stop();
    script.start();
    script.conclude(backup, primary, Done);
    script.take_heard(other.client);
    script.take(other, 1, PR);
    assert_eq!(script.world.succession, Succession::Cold);
}

#[test]
fn r6_marks_that_only_the_table_has_are_not_lost_in_silence() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.crash(a);
    while script.world.disk.record.recoveries.is_empty() {
        script.wait(Duration::from_micros(10));
    }
    script.world.disk.failing = true;
    script.wait(LEASE / 10);
    script.stop();
    script.world.disk.failing = false;
    script.world.start_server();
    assert_eq!(script.world.succession, Succession::Saved);

    // It writes the record, and dies before a shard has told it of the mark.
    (0..2).for_each(|shard| script.world.pause_thread(Route::Shard(shard), LEASE));
    let writes = script.world.disk.record.writes;
    script.world.start_client(node(3));
    script.wait(LEASE / 10);
    assert!(script.world.disk.record.writes > writes);
    script.restart();
    script.hears(b, &["knowledge of node 1 lost"]);
}

#[test]
fn r8_a_table_proves_an_older_record_old_and_is_not_used_with_a_restored_one() {
    for is_declared in [false, true] {
        let (mut script, [a]) = story(Script::nodes);
        let mut copy = script.world.disk.record.clone();
        let unknown = script.join(node(2));
        script.take(unknown, 1, EX);
        [a, unknown].into_iter().for_each(|life| script.crash(life));
        script.stop();
        if is_declared {
            copy = script.world.disk.record.clone();
            copy.declare_restored();
        }
        script.world.put_back(copy, false);
        script.start();
        assert!(script.world.disk.record.owes_wait);
        assert_eq!(script.load().locks, 0);
    }
}

#[test]
fn t4_a_move_costs_no_lock_and_no_grace_and_the_old_server_stands_by() {
    for mut script in each_way().into_iter().skip(1) {
        let [a, b] = script.nodes();
        with_an_absent_session(&mut script);
        script.take(a, 1, EX);
        let token = script.token(a, 1);
        for lock in [2, 3] {
            script.wait(LEASE);
            let epoch = script.world.disk.record.epoch;
            script.world.move_space(true);
            script.wait(LEASE / 2);
            assert!(script.world.disk.record.epoch > epoch);
            script.take(b, lock, EX);
        }
        assert_eq!(script.token(a, 1), token);
        script.hears(a, &[]);
    }
}

#[test]
fn t4_a_move_to_a_server_that_is_gone_changes_nothing() {
    for mut script in each_way().into_iter().skip(1) {
        let ([a], epoch) = (script.nodes(), script.world.disk.record.epoch);
        script.world.crash_standby(true);
        script.world.move_space(true);
        script.wait(2 * HAND_OVER_TIME_MAX);
        script.take(a, 1, EX);
        assert_eq!(script.world.disk.record.epoch, epoch);
    }
}

//! R8.

use std::time::Duration;

use heirlock::Backup;
use heirlock::internals::model::limits::{LEASE_MAX, PAST_EPOCHS_MAX};
use heirlock::internals::record::Record;
use heirlock::internals::wire::Verdict::Done;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Way};

const MAX_LEASE: Duration = Duration::from_secs(4);
const ETCD_LEASE: Duration = Duration::from_millis(200);

fn with(setup: Setup) -> Script {
    Script::with(Setup { max_lease: MAX_LEASE, ..setup }, Record::default())
}

fn on_a_file() -> Script {
    with(Setup::default())
}

fn on_etcd() -> Script {
    with(Setup { etcd_lease: Some(ETCD_LEASE), ..Setup::default() })
}

fn without_receipts() -> Script {
    with(Setup { drops_receipts: true, ..Setup::default() })
}

fn copy(script: &Script) -> Record {
    script.world.disk.record.clone()
}

fn restore(script: &mut Script, copy: Record, is_declared: bool) {
    script.world.put_back(copy, false);
    if is_declared {
        script.world.declare_restored();
    }
    script.world.start_server();
    script.wait(LEASE / 2);
}

fn acknowledge_all(script: &mut Script) {
    for recovery in copy(script).recoveries {
        script.order(Query::Acknowledge { session: Text(recovery.session) });
    }
}

/// A newcomer, once it has heard of all that is lost.
fn newcomer(script: &mut Script, number: u32) -> Life {
    let client = script.world.start_client(node(number));
    script.wait(LEASE / 10);
    let life = script.joined(client);
    assert!(script.take_heard(client).contains(&"restored".into()));
    life
}

fn is_lost(script: &mut Script, life: Life) -> bool {
    script.take_heard(life.client).last().is_some_and(|it| it == "lost")
}

#[test]
fn r8_a_backup_named_after_the_copy_is_not_forgotten_in_silence() {
    for start in [on_a_file, on_etcd, without_receipts] {
        for is_declared in [true, false] {
            let mut script = start();
            let [writer] = script.writing_through();
            let old = copy(&script);
            script.act(writer, |it| it.set_backup(Backup::Node(2))).unwrap();
            script.hears(writer, &["backup set"]);
            script.take(writer, 1, EX);

            restore(&mut script, old, is_declared);
            script.hears(writer, &["lost"]);
            let reader = newcomer(&mut script, 3);
            script.ask(reader, 1, PR);
            script.wait(MAX_LEASE);
            script.hears(reader, &["granted 1 pr suspect"]);
        }
    }
}

#[test]
fn r8_a_session_that_failed_after_the_copy_does_not_resume() {
    for start in [on_a_file, on_etcd] {
        for is_declared in [true, false] {
            let mut script = start();
            let first = script.join(node(1).backup(Backup::WriteThrough));
            let second = script.join(node(2).lease(MAX_LEASE));
            script.take(first, 1, EX);
            let old = copy(&script);
            script.world.partition(first.client, Way::Down, true);
            // The second gets the lock between two of its heartbeats.
            script.order(Query::Evict { node: 1, fenced: true });
            script.take(second, 1, EX);
            script.world.partition(first.client, Way::Up, true);
            script.wait(LEASE / 10);

            restore(&mut script, old, is_declared);
            script.hears(second, &["lost"]);
            script.wait(LEASE);
            [Way::Up, Way::Down]
                .into_iter()
                .for_each(|way| script.world.partition(first.client, way, false));
            script.wait(LEASE / 2);
            script.hears(first, &["jeopardy", "lost"]);
        }
    }
}

#[test]
fn r8_a_session_that_the_copy_never_knew_is_outwaited_across_restarts_and_a_lower_limit() {
    let mut script = on_a_file();
    let old = copy(&script);
    let unknown = script.join(node(1).lease(MAX_LEASE));
    script.take(unknown, 1, EX);
    script.world.partition(unknown.client, Way::Up, true);
    script.world.setup.max_lease = LEASE;
    restore(&mut script, old, true);
    let other = newcomer(&mut script, 2);
    script.ask(other, 1, EX);
    // Neither an operator nor a restart cuts the wait short, and the newcomer lives on.
    acknowledge_all(&mut script);
    script.restart();
    script.wait(MAX_LEASE - LEASE / 5);
    script.hears(other, &[]);
    script.wait(LEASE / 5);
    assert!(!script.world.is_valid(unknown.client));
    script.hears(other, &["granted 1 ex"]);

    script.restart();
    script.take(other, 2, EX);
    assert_eq!(copy(&script).recoveries, []);
}

#[test]
fn r8_the_wait_ends_on_an_idle_server_and_includes_etcds_allowance() {
    let mut script = on_etcd();
    let old = copy(&script);
    restore(&mut script, old, true);
    script.wait(MAX_LEASE + ETCD_LEASE - LEASE / 2 - LEASE / 20);
    assert!(copy(&script).owes_wait);
    script.wait(LEASE / 10);
    assert!(!copy(&script).owes_wait);
}

#[test]
fn r8_no_claim_or_verdict_is_admitted_and_the_backup_is_not_told_to_discard() {
    let mut script = on_a_file();
    let [failed, backup, _] = script.trio_after_failure();
    let recorded = script.join(primary(4, 2));
    let old = copy(&script);
    let unknown = script.join(primary(5, 2));
    restore(&mut script, old, true);
    assert!(is_lost(&mut script, backup));

    let backup = newcomer(&mut script, 2);
    for pause in [Duration::ZERO, MAX_LEASE] {
        script.wait(pause);
        for from in [failed, recorded, unknown] {
            script.claim(backup, from, 1);
            script.conclude(backup, from, Done);
            script.hears(backup, &["refused 1 not-backup", "verdict refused not-backup"]);
        }
    }
    script.ask(backup, 1, EX);
    script.hears(backup, &["granted 1 ex suspect"]);
}

#[test]
fn r8_the_copys_marks_stay_and_later_failures_are_recovered_as_usual() {
    let mut script = on_a_file();
    let [gone] = script.nodes();
    script.take(gone, 7, EX);
    script.fail(gone);
    let old = copy(&script);
    restore(&mut script, old, true);
    script.wait(MAX_LEASE);

    let backup = newcomer(&mut script, 2);
    let writer = script.join(primary(3, 2));
    script.ask(writer, 1, EX);
    script.fail(writer);
    script.claim(backup, writer, 1);
    script.hears(backup, &["node 3 failed", "granted 1 ex inherited suspect"]);
    acknowledge_all(&mut script);
    script.ask(backup, 7, EX);
    script.hears(backup, &["granted 7 ex unrecovered"]);
}

#[test]
fn r8_without_a_receipt_a_missing_epoch_or_session_is_proof() {
    for has_restarted in [true, false] {
        let mut script = without_receipts();
        let [early] = script.nodes();
        let old = copy(&script);
        if has_restarted {
            script.restart();
        } else {
            script.join(node(2));
        }
        restore(&mut script, old, false);
        assert!(is_lost(&mut script, early));
        assert_eq!(script.world.disproofs, 1);
    }
}

#[test]
fn r8_a_late_witness_needs_a_receipt() {
    for (mut script, disproofs) in [(on_a_file(), 1), (without_receipts(), 0)] {
        script.nodes::<1>();
        let old = copy(&script);
        let late = script.join(node(2));
        script.world.pause_client(late.client, 2 * LEASE_MAX);
        restore(&mut script, old, false);
        script.wait(2 * LEASE_MAX);
        assert!(is_lost(&mut script, late));
        assert_eq!(script.world.disproofs, disproofs);
    }
}

#[test]
fn r8_a_witness_from_before_a_restore_does_not_set_it_off_again() {
    let mut script = on_a_file();
    let old = copy(&script);
    script.restart();
    let [late] = script.nodes();
    script.world.pause_client(late.client, 2 * MAX_LEASE);
    restore(&mut script, old, true);
    let other = newcomer(&mut script, 2);
    acknowledge_all(&mut script);
    script.restart();
    script.wait(2 * MAX_LEASE);
    assert!(is_lost(&mut script, late));
    script.take(other, 1, EX);
}

#[test]
fn r8_a_higher_epoch_is_proof_though_the_clock_has_gone_back() {
    for mut script in [on_a_file(), on_etcd()] {
        let [witness] = script.nodes();
        let (old, wall_nanos) = (copy(&script), script.world.setup.wall_nanos);
        script.world.setup.wall_nanos *= 2;
        script.restart();
        script.wait(LEASE / 2);
        let epoch = copy(&script).epoch;
        script.world.setup.wall_nanos = wall_nanos / 2;
        restore(&mut script, old, false);
        script.hears(witness, &["lost"]);
        assert!(copy(&script).epoch > epoch && script.world.disproofs == 1);
    }
}

#[test]
fn r8_tokens_rise_though_the_clock_is_behind_by_less_than_the_wait() {
    let mut script = on_a_file();
    let old = copy(&script);
    script.wait(2 * MAX_LEASE);
    script.restart();
    let [first] = script.nodes();
    script.take(first, 1, EX);
    let token = script.token(first, 1);
    script.crash(first);
    script.world.setup.wall_nanos -= MAX_LEASE.as_nanos() as u64 / 2;
    restore(&mut script, old, true);
    script.wait(MAX_LEASE);
    let second = newcomer(&mut script, 2);
    script.ask(second, 1, EX);
    assert!(script.token(second, 1) > token);
}

#[test]
fn r8_a_server_that_cannot_record_the_proof_serves_nobody() {
    let mut script = on_a_file();
    let [first] = script.nodes();
    let old = copy(&script);
    let second = script.join(node(2));
    script.world.put_back(old, false);
    script.world.start_server();
    script.world.disk.failing = true;
    script.wait(2 * LEASE);
    script.hears(first, &["jeopardy"]);
    script.hears(second, &["jeopardy"]);
    script.world.disk.failing = false;
    script.wait(LEASE / 2);
    script.hears(first, &["lost"]);
}

#[test]
fn r8_a_client_that_slept_through_more_epochs_than_the_line_has_proves_nothing() {
    let mut script = on_a_file();
    let sleeper = script.join(node(1).lease(MAX_LEASE));
    script.take(sleeper, 1, EX);
    script.world.partition(sleeper.client, Way::Up, true);
    (0..PAST_EPOCHS_MAX + 2).for_each(|_| script.restart());
    assert_eq!(copy(&script).line.len(), PAST_EPOCHS_MAX);
    script.world.partition(sleeper.client, Way::Up, false);
    script.wait(LEASE);
    script.hears(sleeper, &["jeopardy", "resumed"]);
}

#[test]
fn r8_a_change_of_backup_whose_answer_was_lost_proves_nothing() {
    let mut script = on_a_file();
    let [writer] = script.writing_through();
    script.world.partition(writer.client, Way::Down, true);
    script.act(writer, |it| it.set_backup(Backup::Node(2))).unwrap();
    script.hears(writer, &[]);
    assert_eq!(copy(&script).sessions[0].backup, Backup::Node(2));
    script.world.crash_server(false);
    script.world.partition(writer.client, Way::Down, false);
    script.restart();
    script.hears(writer, &["backup set"]);
    script.restart();
    script.take(writer, 1, EX);
}

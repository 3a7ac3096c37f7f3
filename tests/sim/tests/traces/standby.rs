//! R7.

use std::time::Duration;

use heirlock::internals::model::limits::STANDBY_PATIENCE as PATIENCE;
use heirlock::internals::record::Record;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::Verdict::Done;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::{Backup, Release};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Succession};

const ETCD_LEASE: Duration = Duration::from_secs(5);
/// Time for a standby to link, rest and catch up.
const RELINK: Duration = Duration::from_secs(3);

fn in_step() -> Script {
    let setup = Setup { etcd_lease: Some(ETCD_LEASE), replicate: true, ..Setup::default() };
    let mut script = Script::with(setup, Record::default());
    script.wait(RELINK);
    assert!(named(&script).is_some());
    script
}

fn named(script: &Script) -> Option<u64> {
    script.world.disk.record.standby
}

fn epoch(script: &Script) -> u64 {
    script.world.disk.record.epoch
}

#[test]
fn r7_a_node_that_dies_with_the_server_gets_an_ordinary_recovery_on_its_own_locks() {
    for silent in [false, true] {
        let mut script = in_step();
        let [primary, backup, other] = script.trio();
        script.world.crash_client(primary.client, silent);
        script.world.crash_server(silent);
        script.wait(LEASE * 3 / 4);
        assert_eq!(script.world.succession, Succession::Standby);
        script.take(other, 2, EX);
        script.ask(other, 1, PR);
        // The old server may only be cut off, and renewing its lease.
        script.wait(ETCD_LEASE);
        script.hears(backup, &[]);
        script.wait(LEASE);
        script.hears(backup, &["node 1 failed"]);
        script.take(other, 3, EX);
        script.inherit(backup, primary, 1);
        script.conclude(backup, primary, Done);
        script.settle(backup, primary, 1);
        script.hears(other, &["granted 1 pr"]);
    }
}

#[test]
fn r7_a_grant_waits_for_the_standby_or_for_its_removal() {
    let mut script = in_step();
    let [a] = script.nodes();
    script.world.pause_standby(PATIENCE / 2, |_| true);
    script.ask(a, 1, EX);
    script.hears(a, &[]);
    script.wait(PATIENCE / 2);
    script.hears(a, &["granted 1 ex"]);

    let (life, before) = (named(&script), epoch(&script));
    script.world.pause_standby(2 * PATIENCE, |&it| it != Route::Control);
    script.ask(a, 2, EX);
    script.wait(PATIENCE * 3 / 4);
    script.hears(a, &[]);
    script.wait(PATIENCE / 2);
    script.hears(a, &["granted 2 ex"]);
    assert_eq!(named(&script), None);
    script.wait(RELINK);
    assert!(named(&script).is_some_and(|it| Some(it) != life) && epoch(&script) == before);
}

#[test]
fn r7_nothing_is_granted_alone_until_the_removal_is_confirmed() {
    let mut script = in_step();
    let a = script.join(node(1).lease(10 * LEASE));
    script.world.disk.failing = true;
    script.world.crash_standby(false);
    script.ask(a, 1, EX);
    script.wait(LEASE);
    script.hears(a, &[]);
    script.world.disk.failing = false;
    script.wait(LEASE / 10);
    script.hears(a, &["granted 1 ex"]);
}

#[test]
fn r7_when_only_the_link_is_cut_the_server_stays_and_the_standby_cannot_take_over() {
    let mut script = in_step();
    let [a, b] = script.nodes();
    let before = epoch(&script);
    script.world.cut_servers(true);
    script.wait(PATIENCE * 3 / 2);
    script.take(a, 1, EX);
    script.wait(RELINK);
    assert_eq!((named(&script), epoch(&script)), (None, before));
    script.world.crash_server(false);
    script.ask(b, 1, EX);
    script.wait(2 * ETCD_LEASE);
    assert_eq!(script.world.succession, Succession::Cold);
    assert!(!script.take_heard(b.client).contains(&"granted 1 ex".into()));
}

#[test]
fn r7_an_isolated_server_grants_nothing_once_its_standby_has_taken_over() {
    let mut script = in_step();
    let [stayer, leaver] = script.writing_through();
    script.world.partition_from(stayer.client, 1, true);
    script.world.cut_off_from_etcd(10 * ETCD_LEASE);
    script.world.cut_servers(true);
    script.world.partition_from(leaver.client, 0, true);
    script.ask(stayer, 1, EX);
    script.wait(LEASE);
    assert!(script.world.has_two_active_servers() && script.world.is_valid(stayer.client));
    script.take_heard(leaver.client);
    script.take(leaver, 1, EX);
    script.hears(stayer, &[]);
}

#[test]
fn r7_a_standby_that_finds_the_key_vacant_keeps_its_table_though_the_server_still_beats() {
    let mut script = in_step();
    let [a, absent] =
        [1, 2].map(|it| script.join(node(it).backup(Backup::WriteThrough).lease(60 * LEASE)));
    script.crash(absent);
    script.world.cut_off_from_etcd(10 * ETCD_LEASE);
    script.world.depose();
    script.wait(ETCD_LEASE);
    assert_eq!(script.world.succession, Succession::Standby);
    script.take(a, 1, EX);
}

#[test]
fn r7_a_release_that_the_standby_lacks_is_made_up_for() {
    let mut script = in_step();
    let [a, b] = script.nodes();
    script.take(b, 2, NL);
    script.take(a, 1, EX);
    script.take(a, 2, EX);
    script.world.cut_servers(true);
    script.release(a, 1);
    script.lower(a, 2, None, Release::new().value([7; 32]));
    script.world.crash_server(false);
    script.wait(LEASE * 3 / 4);
    script.take(b, 1, EX);
    script.ask(b, 2, heirlock::Request::new(EX).with_value());
    script.hears(b, &["granted 2 ex value 7"]);
}

#[test]
fn r7_a_plain_release_is_confirmed_without_the_standby_and_reaches_it_soon() {
    let mut script = in_step();
    let [a, b] = script.nodes();
    script.take(a, 1, EX);
    script.take(a, 2, EX);
    script.release(a, 1);
    script.wait(PATIENCE / 10);
    script.world.cut_servers(true);
    script.lower(a, 2, None, Release::new().confirm(0));
    script.hears(a, &["released 2"]);
    script.world.crash_server(false);
    script.crash(a);
    script.wait(3 * LEASE + PERIOD);
    script.ask(b, 1, EX);
    script.ask(b, 2, EX);
    script.hears(b, &["granted 1 ex", "granted 2 ex unrecovered"]);
}

#[test]
fn r7_the_record_loses_no_mark_that_the_standby_still_has() {
    let mut script = in_step();
    let [a, b] = script.nodes();
    script.take(a, 1, EX);
    script.fail(a);
    script.world.cut_servers(true);
    assert!(script.world.order(script.shard_of(1), Query::ClearMarks { lock: Text(1.into()) }));
    script.wait(PATIENCE / 2);
    assert_eq!(script.world.orders_confirmed, []);
    script.world.crash_server(false);
    script.wait(LEASE * 3 / 4);
    assert_eq!(script.world.succession, Succession::Standby);
    script.ask(b, 1, EX);
    script.hears(b, &["granted 1 ex unrecovered"]);
}

#[test]
fn r7_after_an_outage_of_etcd_the_standby_takes_over_with_its_table() {
    let mut script = in_step();
    let [a, absent] =
        [1, 2].map(|it| script.join(node(it).backup(Backup::WriteThrough).lease(60 * LEASE)));
    script.crash(absent);
    script.world.disk.stalled_until = script.world.now + 3 * ETCD_LEASE;
    script.wait(4 * ETCD_LEASE);
    assert_eq!(script.world.succession, Succession::Standby);
    script.take(a, 1, EX);
}

#[test]
fn r7_a_standby_catches_up_with_a_large_table_while_it_changes() {
    let mut script = in_step();
    let [a, b] = script.nodes();
    script.world.crash_standby(false);
    script.wait(PATIENCE);
    script.take_many(a, 30_000, EX);
    script.world.start_server();
    let mut released = 0;
    while named(&script).is_none() {
        script.act(a, |it| it.lower(released.into(), None, Release::new())).unwrap();
        script.wait(Duration::from_micros(100));
        released += 1;
    }
    script.hears(a, &[]);
    script.world.crash_server(false);
    script.wait(LEASE * 3 / 4);
    assert_eq!(script.load().locks as u64, 30_000 - released);
    script.take(b, 0, EX);
    script.ask(b, 29_999, EX);
    script.hears(a, &["recall 29999 for ex"]);
}

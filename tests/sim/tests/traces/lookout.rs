//! R5: finding the successor of a server that has gone silent.

use std::time::Duration;

use heirlock::internals::client::core::Line;
use heirlock::internals::record::Record;
use heirlock::internals::wire::Route;
use heirlock::{Config, NodeId};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Way};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const LONG_LEASE: Duration = Duration::from_secs(60);
const BOTH: &[Way] = &[Way::Up, Way::Down];
const KEY: &str = "heirlock1:cluster:d70a8c46002ea728:\
                   000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

/// Server 0 is active, and server 1 is linked to it.
fn pair(setup: Setup) -> Script {
    let mut script = Script::with(Setup { etcd_lease: Some(SECOND), ..setup }, Record::default());
    script.wait(SECOND);
    script
}

fn patient(number: NodeId) -> Config {
    node(number).lease(LONG_LEASE)
}

/// It knows only the active server, and holds the lock with its own number.
fn holder(script: &mut Script, number: NodeId) -> Life {
    let client = script.world.start_client_of(0..1, patient(number), None);
    script.wait(5 * MILLISECOND);
    let life = script.joined(client);
    script.take(life, number.into(), EX);
    life
}

fn await_election(script: &mut Script) {
    let (epoch, limit) = (script.world.disk.record.epoch, script.world.now + 3 * SECOND);
    while script.world.disk.record.epoch == epoch {
        assert!(script.world.now < limit, "nobody is elected");
        script.wait(MILLISECOND);
    }
}

#[track_caller]
fn assert_follows_at_once(script: &mut Script, life: Life) {
    script.wait(2 * MILLISECOND);
    let epoch = script.world.machine(life.client).session.witnessed().map(|it| it.0);
    assert_eq!(epoch, Some(script.world.disk.record.epoch));
}

#[track_caller]
fn assert_survives_a_silent_crash(script: &mut Script, life: Life) {
    script.world.crash_server(true);
    await_election(script);
    assert_follows_at_once(script, life);
    script.take(life, 9, EX);
}

#[test]
fn idle_and_waiting_clients_follow_a_silent_crash_at_once_whatever_their_lease() {
    for (replicate, has_keys) in [(false, false), (false, true), (true, false), (true, true)] {
        let keys = has_keys.then(|| KEY.parse().unwrap());
        let mut script = pair(Setup { replicate, keys, ..Setup::default() });
        let [idle, busy] = [1, 2].map(|number| holder(&mut script, number));
        let token = script.token(idle, 1);
        script.world.crash_server(true);
        script.ask(busy, 3, EX);
        await_election(&mut script);
        assert_follows_at_once(&mut script, idle);
        script.hears(busy, &["granted 3 ex"]);
        script.hears(idle, &[]);
        assert_eq!((script.token(idle, 1), script.load().locks), (token, 3));
    }
}

#[test]
fn a_client_that_knew_one_server_follows_one_takeover_after_another() {
    let mut script = pair(Setup { replicate: true, ..Setup::default() });
    let a = holder(&mut script, 1);
    for _ in 0..3 {
        assert_survives_a_silent_crash(&mut script, a);
        script.release(a, 9);
        script.world.start_server();
        script.wait(2 * SECOND);
    }
}

#[test]
fn a_handshake_with_the_silent_server_is_given_up() {
    let mut script = pair(Setup { replicate: true, ..Setup::default() });
    let a = holder(&mut script, 1);
    script.world.threads().for_each(|it| script.world.pause_thread(it, LONG_LEASE));
    script.world.reset(a.client, Route::Control, BOTH);
    await_election(&mut script);
    assert_follows_at_once(&mut script, a);
}

#[test]
fn a_join_that_has_had_its_welcome_ends_at_the_successor() {
    let mut script = pair(Setup { replicate: true, ..Setup::default() });
    let client = script.world.start_client_of(0..1, patient(1), None);
    while script.world.machine(client).session.identity().is_none() {
        script.wait(Duration::from_micros(10));
    }
    script.world.crash_server(true);
    script.world.partition_from(client, 0, true);
    await_election(&mut script);
    script.wait(2 * MILLISECOND);
    script.joined(client);
}

#[test]
fn a_join_that_has_had_no_welcome_waits_for_one_handshake_at_most() {
    let mut script = pair(Setup { replicate: true, ..Setup::default() });
    script.world.threads().for_each(|it| script.world.pause_thread(it, LONG_LEASE));
    let client = script.world.start_client(patient(1));
    script.wait(2 * SECOND + 10 * MILLISECOND);
    script.joined(client);
}

#[test]
fn a_standby_that_reboots_in_silence_gets_a_new_lookout() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    script.world.crash_standby(true);
    script.world.start_server();
    script.wait(SECOND);
    assert_survives_a_silent_crash(&mut script, a);
}

#[test]
fn a_broken_lookout_is_made_again_and_nothing_else_is() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    let before = script.world.connections_of(a.client);
    script.world.reset(a.client, Line::Lookout, BOTH);
    script.wait(2 * LONG_LEASE);
    assert_eq!(script.world.connections_of(a.client), before + 1);
    script.hears(a, &[]);
    assert_survives_a_silent_crash(&mut script, a);
}

#[test]
fn a_lookout_that_was_down_at_the_election_gets_the_news_when_it_is_made() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    script.world.partition_from(a.client, 1, true);
    script.world.crash_server(true);
    await_election(&mut script);
    script.wait(MILLISECOND);
    script.world.reset(a.client, Line::Lookout, BOTH);
    script.world.partition_from(a.client, 1, false);
    script.wait(10 * MILLISECOND);
    assert_follows_at_once(&mut script, a);
}

#[test]
fn a_standby_that_has_gone_is_not_called_on() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    script.world.crash_standby(false);
    script.wait(SECOND);
    let before = script.world.connections_of(a.client);
    script.wait(LONG_LEASE);
    assert_eq!(script.world.connections_of(a.client), before);
    script.hears(a, &[]);
}

#[test]
fn a_standby_out_of_reach_is_tried_seldom_and_holds_up_no_join() {
    let mut script = pair(Setup::default());
    let client = script.world.start_client(patient(1));
    script.world.partition_from(client, 1, true);
    script.wait(5 * MILLISECOND);
    let a = script.joined(client);
    script.wait(LONG_LEASE);
    let before = script.world.connections_of(client);
    script.wait(LONG_LEASE);
    assert!((1..=12).contains(&(script.world.connections_of(client) - before)));
    script.take(a, 1, EX);
}

#[test]
fn a_lookout_outlasts_the_link_between_the_servers() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    let before = script.world.connections_of(a.client);
    script.world.cut_servers(true);
    script.wait(2 * SECOND);
    assert_eq!(script.world.connections_of(a.client), before);
    assert_survives_a_silent_crash(&mut script, a);
}

#[test]
fn a_client_with_no_lookout_still_knows_the_standby() {
    let mut script = pair(Setup::default());
    let a = holder(&mut script, 1);
    script.world.reset(a.client, Line::Lookout, &[]);
    script.world.crash_server(false);
    await_election(&mut script);
    script.wait(200 * MILLISECOND);
    assert_follows_at_once(&mut script, a);
}

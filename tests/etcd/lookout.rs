//! Finding the successor of a server that says nothing of it (R5).

use heirlock::internals::wire::{Fault, Hello, Redirect, Rejection, Role, Route};
use heirlock_harness::{Etcd, Keyring, Raw, Server};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::raw_session::{Receive, encode};

fn await_standby(active: &Server, state: &str) {
    active.await_status(json!({"standbys": [{"state": state}]}));
}

fn number(text: &Value, radix: u32) -> u128 {
    u128::from_str_radix(text.as_str().unwrap(), radix).unwrap()
}

fn lookout(server: &Server, node: u32, cluster: u128) -> Raw {
    let mut raw = Raw::connect(server);
    raw.send(&encode(Hello::new(Route::Control, Role::Lookout { node, cluster })));
    raw
}

#[test]
fn clients_that_know_only_a_silent_server_keep_their_locks_at_its_successor() {
    for (flags, state) in [("", "cold"), ("--replicate", "in-step")] {
        let etcd = Etcd::start();
        let [active, standby] = [(); 2].map(|()| etcd.server_with_lease("2s", flags));
        await_standby(&active, state);
        let (mut idle, mut busy) = (active.shell("--node 1"), active.shell("--node 2"));
        let grant = idle.acquire("disk", "ex");

        active.process.signal(Signal::STOP);
        standby.await_roles(&["active"]);
        busy.acquire("other", "ex");
        busy.send("acquire disk ex");
        idle.expect_recall("disk", "ex");
        standby.await_rows("locks disk", json!([{"holders": [{"token": grant["token"]}]}]));
    }
}

/// The old server goes on answering heartbeats for minutes, so no timer can move the client.
#[test]
fn a_client_with_a_key_leaves_a_server_that_does_not_know_it_is_deposed() {
    let (etcd, keys) = (Etcd::start(), Keyring::new());
    let (cluster_key, node_key) = (keys.flag("cluster"), keys.derive("node", "--node 1"));
    let active = etcd.server(&cluster_key);
    let mut holder = active.shell(&format!("--node 1 {node_key}"));
    let grant = holder.acquire("disk", "ex");
    let standby = etcd.server(&cluster_key);
    let status = format!("status {cluster_key}");
    active.await_rows(&status, json!([{"standbys": [{"state": "cold"}]}]));

    etcd.control("del /heirlock/active").succeeds();
    standby.process.await_log("this is the active server", 1);
    let held = json!([{"grace": false, "holders": [{"token": grant["token"]}]}]);
    standby.await_rows(&format!("locks disk {cluster_key}"), held);
    holder.acquire("other", "ex");
}

#[test]
fn a_standby_that_loses_the_election_names_the_winner() {
    let etcd = Etcd::start();
    let [active, winner] = [(); 2].map(|()| etcd.server("--replicate"));
    await_standby(&active, "in-step");
    let loser = etcd.server("--replicate");
    active.await_status(json!({"standbys": [{}, {}]}));
    let mut raw = lookout(&loser, 1, number(&active.rows("status")[0]["cluster"], 16));
    let before: Redirect = raw.receive();
    assert_eq!(before.active, [active.url.parse().unwrap()]);

    active.process.signal(Signal::STOP);
    let after: Redirect = raw.receive();
    raw.expect_end();
    assert_eq!(after.active, [winner.url.parse().unwrap()]);
    assert_eq!(u128::from(after.epoch), number(&winner.await_roles(&["active"])["epoch"], 10));
}

#[test]
fn only_a_standby_keeps_lookouts_one_to_a_node_of_its_own_cluster_and_silent() {
    let etcd = Etcd::start();
    let [active, standby] = [(); 2].map(|()| etcd.server(""));
    await_standby(&active, "cold");
    let cluster = number(&active.rows("status")[0]["cluster"], 16);

    let mut foreign = lookout(&standby, 1, !cluster);
    assert_eq!(foreign.receive::<Rejection>().fault, Fault::WrongEpoch);
    foreign.expect_end();

    let [mut astray, mut first, mut second] = [&active, &standby, &standby].map(|server| {
        let mut raw = lookout(server, 1, cluster);
        assert_eq!(raw.receive::<Redirect>().active, [active.url.parse().unwrap()]);
        raw
    });
    astray.expect_end();
    first.expect_end();
    assert_eq!(second.send(b"?").receive::<Rejection>().fault, Fault::OutOfOrder);
    second.expect_end();
    standby.await_roles(&["standby", "active"]);
}

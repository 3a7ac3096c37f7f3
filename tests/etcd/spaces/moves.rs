//! Planned moves cost no lock and no grace.

use heirlock_harness::{Etcd, Process, assert_fits};
use rustix::process::Signal;
use serde_json::json;

use super::{Holder, await_row, end_lease_of, name, row, start};

fn move_balance_and_drain(flags: &str) {
    let etcd = Etcd::start();
    let servers: [_; 3] = start(&etcd, flags);
    let [first, second, third] = &servers;
    let spaces = ["default", "a", "b", "c"];
    spaces[1..].iter().for_each(|it| _ = first.run(&format!("space create {it}")).succeeds());
    let mut holders = spaces.map(|space| Holder::start(first, space));
    let assert_kept = || holders.iter().for_each(|it| it.assert_kept_with_no_grace(first));
    let homes = || spaces.map(|space| row(first, space)["server"].clone());

    for space in spaces {
        let moved = third.rows(&format!("space move {space} {}", name(second)));
        assert_fits(&moved, json!([{"space": space, "server": name(second), "moving_to": null}]));
    }
    assert_kept();
    // `default` at least has left the first.
    first.process.await_log("it is handed over", 1);
    for log in servers.iter().map(|it| it.process.read_stderr()) {
        let is_planned = |line: &str| line.contains("stepping down") || line.contains("a move has");
        assert!(!log.lines().any(|it| it.contains("WARN") && is_planned(it)), "{log}");
    }
    let lines = first.run("space list").succeeds().lines;
    assert!(lines[4].starts_with("default") && lines[4].contains("  all"), "{lines:?}");

    assert_fits(&first.rows("space balance"), json!([{}, {}]));
    assert!(servers.iter().all(|it| homes()[1..].contains(&name(it).into())), "{:?}", homes());
    assert_kept();

    assert_fits(&first.rows(&format!("drain {}", name(second))), json!([{}, {}]));
    assert!(!homes().contains(&name(second).into()), "{:?}", homes());
    first.run(&format!("space move a {}", name(second))).fails(1, "is being drained");
    assert_kept();

    first.run(&format!("drain {} --cancel", name(second))).succeeds();
    first.run(&format!("space move a {}", name(second))).succeeds();
    assert_kept();
    holders.iter_mut().for_each(|it| it.resume(first));
}

#[test]
fn moves_balancing_and_a_drain_pass_the_tables_on() {
    move_balance_and_drain("");
}

#[test]
fn so_they_do_with_standbys_in_step() {
    move_balance_and_drain("--replicate");
}

#[test]
fn a_move_to_a_server_that_does_not_take_it_is_called_off() {
    let etcd = Etcd::start();
    let [active, silent] = start(&etcd, "");
    active.run("space create a").succeeds();
    let before = active.rows(&format!("space move a {}", name(&active)))[0].clone();
    silent.process.signal(Signal::STOP);
    let mut mover = Process::spawn(&mut active.command(&format!("space move a {}", name(&silent))));
    await_row(&active, "a", |it| it["moving_to"] == name(&silent));
    // It serves meanwhile.
    let mut holder = Holder::start(&active, "a");

    end_lease_of(&silent, &etcd);
    let after = await_row(&active, "a", |it| it["moving_to"].is_null());
    assert_fits(&after, json!({"server": name(&active), "epoch": before["epoch"]}));
    assert_eq!(mover.finish().status.code(), Some(1));
    holder.assert_kept_with_no_grace(&active);
    holder.resume(&active);
}

#[test]
fn a_server_that_stops_hands_each_space_to_its_follower() {
    let etcd = Etcd::start();
    let [staying, mut leaving] = start(&etcd, "");
    assert_fits(&staying.rows("space create a"), json!([{"server": name(&leaving)}]));
    let holder = Holder::start(&staying, "a");
    staying.await_rows("status --space a", json!([{"standbys": [{"state": "cold"}]}]));
    leaving.process.end_with(Signal::TERM).succeeds();
    await_row(&staying, "a", |it| it["server"] == name(&staying));
    holder.assert_kept_with_no_grace(&staying);
}

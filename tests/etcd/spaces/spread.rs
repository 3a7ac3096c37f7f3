//! Every server works, and each space has an election of its own.

use heirlock_harness::{Etcd, Server, assert_fits, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Holder, await_row, end_lease_of, name, row, start};

const SPACES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// Each is made through another server. Its client names only the first, and is sent on.
fn spread(servers: &[Server; 3]) -> Vec<Holder> {
    let create = |(index, space): (usize, _)| {
        servers[index % 3].run(&format!("space create {space}")).succeeds();
        Holder::start(&servers[0], space)
    };
    let holders = SPACES.into_iter().enumerate().map(create).collect();
    let homes = SPACES.map(|space| row(&servers[0], space)["server"].clone());
    let counts =
        servers.each_ref().map(|it| homes.iter().filter(|&home| *home == name(it)).count());
    assert_eq!(counts, [2; 3], "{homes:?}");
    holders
}

fn assert_only_its_spaces_move(dead: &Server, before: &[Value], through: &Server) {
    for (space, before) in SPACES.into_iter().zip(before) {
        let after = await_row(through, space, |it| it["server"] != name(dead));
        if before["server"] != name(dead) {
            assert_fits(&after, json!({"server": before["server"], "epoch": before["epoch"]}));
        }
    }
}

#[test]
fn spaces_spread_evenly_and_only_a_killed_servers_move() {
    let etcd = Etcd::start();
    let mut servers = start(&etcd, "");
    let mut holders = spread(&servers);
    let before = SPACES.map(|space| row(&servers[0], space));

    servers[2].process.end_with(Signal::KILL);
    end_lease_of(&servers[2], &etcd);
    assert_only_its_spaces_move(&servers[2], &before, &servers[0]);
    holders.iter_mut().for_each(|it| it.resume(&servers[1]));
}

#[test]
fn with_standbys_in_step_a_killed_servers_spaces_have_no_grace() {
    let etcd = Etcd::start();
    let mut servers = start(&etcd, "--replicate");
    let holders = spread(&servers);
    let before = SPACES.map(|space| await_row(&servers[0], space, |it| it["in_step"] == true));
    servers[2].process.end_with(Signal::KILL);
    assert_only_its_spaces_move(&servers[2], &before, &servers[0]);
    holders.iter().for_each(|it| it.assert_kept_with_no_grace(&servers[1]));
}

#[test]
fn a_server_that_loses_one_spaces_key_stops_serving_that_space_and_no_other() {
    let etcd = Etcd::start();
    let [server] = start(&etcd, "");
    let [mut lost, kept, default] = ["lost", "kept", "default"].map(|space| {
        if space != "default" {
            server.run(&format!("space create {space}")).succeeds();
        }
        Holder::start(&server, space)
    });
    let before = ["kept", "default"].map(|space| row(&server, space));

    // As if another had been elected. This server's lease has minutes to go.
    let key = "/heirlock/directory/active/lost";
    etcd.control(&format!("put {key} 0")).succeeds();
    server.process.await_log("stepping down", 1);
    wait_until("it to stand by", || {
        server.run("status --space lost").stderr.contains("no server is active")
    });
    [kept, default].iter().for_each(|it| it.assert_kept_with_no_grace(&server));
    assert_eq!(["kept", "default"].map(|space| row(&server, space)), before);

    etcd.control(&format!("del {key}")).succeeds();
    lost.resume(&server);
}

#[test]
fn idle_spaces_take_no_lease_and_cause_no_write() {
    let etcd = Etcd::start();
    let servers: [_; 2] = start(&etcd, "");
    let leases = || etcd.control("lease list").succeeds().lines.len();
    let revision =
        || etcd.control("get / --write-out json").rows()[0]["header"]["revision"].clone();
    let before = leases();
    SPACES.iter().for_each(|it| _ = servers[0].run(&format!("space create {it}")).succeeds());
    let settled = revision();
    // Each makes a server read the directory, and so renew its spaces and review their plans.
    servers.iter().cycle().take(8).for_each(|it| _ = it.rows("space list"));
    assert_eq!((leases(), revision()), (before, settled));
}

//! Peers on both transports, and peers that die, stop or are cut off.

use heirlock_harness::{Binary, Listeners, Server, assert_fits, eventually, short_lease, token};
use rustix::process::Signal;
use serde_json::json;

use crate::rig;

#[test]
fn tcp_and_rdma_clients_recall_each_other() {
    let mut server = rig::server("");
    let mut shells = [server.shell(""), rig::tcp_shell(&mut server, "")];
    shells[0].acquire("disk", "ex");
    for _ in 0..2 {
        let [holder, rival] = &mut shells;
        rival.send("acquire disk ex");
        holder.expect_recall("disk", "ex");
        holder.release("disk");
        rival.expect(json!({"event": "granted"}));
        shells.swap(0, 1);
    }
}

#[test]
fn the_backup_on_tcp_goes_first_when_its_primary_on_rdma_is_killed() {
    let mut server = rig::server("--recovery-period unlimited");
    let (mut backup, mut reader) =
        (rig::tcp_shell(&mut server, "--node 2"), server.shell("--node 3"));
    let mut primary = server.shell_with_lease(short_lease(), "--node 1 --backup 2");
    let first = primary.acquire("disk", "ex");
    primary.kill();
    reader.send("acquire disk pr");
    backup.expect_failure_of(&primary);
    server.await_waiters("disk", &[3]);

    let inherited = backup.claim(&primary, "disk");
    backup.send(&format!("done {}", primary.session)).skip_to(json!({"event": "recall"}));
    backup.send("release disk settled");
    let last = reader.expect(json!({"event": "granted", "unrecovered": false}));
    assert!(token(&first) < token(&inherited) && token(&inherited) < token(&last));
}

#[test]
fn a_killed_peer_and_a_stopped_one_fail_and_leave_nothing_behind() {
    let mut server = rig::server("");
    let mut rival = rig::tcp_shell(&mut server, "");
    let idle = rig::resources(server.process.id());
    for (signal, lock) in [(Signal::KILL, "a"), (Signal::STOP, "b")] {
        let mut holder = server.shell_with_lease(short_lease(), "");
        holder.acquire(lock, "ex");
        holder.process.signal(signal);
        assert_fits(&rival.acquire(lock, "ex"), json!({"unrecovered": true}));
        if signal == Signal::STOP {
            holder.process.signal(Signal::CONT);
            holder.skip_to(json!({"event": "jeopardy"}));
            holder.skip_to(json!({"event": "lost"}));
        }
    }
    eventually(|| match rig::resources(server.process.id()) {
        now if now == idle => Ok(()),
        now => Err(format!("{now:?}, not {idle:?}")),
    });
}

#[test]
fn a_partition_ends_in_jeopardy_then_in_loss_or_in_resuming() {
    rig::cable("up");
    let far = (rig::variable("SOFT_ROCE_FAR").parse::<std::net::IpAddr>().unwrap(), 0).into();
    let listeners = Listeners { rdma: Some(far), ..Listeners::fresh() };
    let mut server = Server::start_with(&Binary::built(), listeners, "");
    let mut rival = rig::tcp_shell(&mut server, "");
    let (mut hasty, mut patient) = (server.shell_with_lease(short_lease(), ""), server.shell(""));
    hasty.acquire("a", "ex");
    let kept = patient.acquire("b", "ex");

    rig::cable("cut");
    rival.send("acquire b ex");
    assert_fits(&rival.acquire("a", "ex"), json!({"unrecovered": true}));
    hasty.expect(json!({"event": "jeopardy"}));

    rig::cable("mend");
    hasty.expect(json!({"event": "lost"}));
    patient.expect_recall("b", "ex");
    assert_eq!(patient.acquire("b", "ex"), kept);
    patient.release("b");
    rival.expect(json!({"event": "granted", "lock": "b", "unrecovered": false}));
}

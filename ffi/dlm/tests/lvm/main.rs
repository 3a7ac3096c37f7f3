//! Debian's LVM as two hosts on one disk, in the guest. The first has its one watchdog, which logs
//! that it would reset the host and lets the test go on.

mod host;

use std::fs;

use heirlock_harness::proxy::Proxy;
use heirlock_harness::{Etcd, Process, Server, command, wait_until};
use host::Host;
use rustix::process::Signal;
use serde_json::json;
use tempfile::NamedTempFile;

const LOCKED: &str = "LV locked by other host";

fn is_armed() -> bool {
    fs::read_to_string("/sys/class/watchdog/watchdog0/state").unwrap() == "active\n"
}

/// How many resets the kernel's log has before a line with `text`, or in all.
fn resets_before(text: &str) -> usize {
    let log = Process::run(&mut command("dmesg", "")).succeeds().lines;
    let earlier = log.iter().take_while(|line| !line.contains(text));
    earlier.filter(|line| line.contains("softdog: Triggered")).count()
}

fn resets() -> usize {
    resets_before("\n")
}

/// Makes a group on a new disk, and starts it on both hosts.
fn share(group: &str, a: &Host, b: &Host) {
    let image = NamedTempFile::new().unwrap();
    image.as_file().set_len(64 << 20).unwrap();
    let disk = Process::run(command("losetup", "--find --show").arg(image.path())).succeeds();
    a.lvm(&format!("vgcreate --shared {group} {}", disk.lines[0])).succeeds();
    b.lvm(&format!("vgchange --lockstart {group}")).succeeds();
}

#[test]
fn a_group_is_shared_through_every_restart_and_a_failover() {
    let (etcd, at_first) = (Etcd::start(), resets());
    let [mut active, standby] =
        [(); 2].map(|()| etcd.server_with_lease("8s", "--shards 1 --spin 0"));
    let servers = format!("--server {},{}", active.listeners.tcp, standby.listeners.tcp);
    let mut a = Host::start(&format!("{servers} --node 1"));
    let b = Host::start(&format!("{servers} --node 2 --no-watchdog"));
    share("shared", &a, &b);
    assert!(!is_armed());

    a.lvm("lvcreate --name one --size 4m shared").succeeds();
    assert!(is_armed());
    b.lvm("lvchange --activate sy shared/one").fails(5, LOCKED);
    a.lvm("lvextend --size 8m shared/one").succeeds();
    let size = b.lvm("lvs --noheadings --options size shared/one").succeeds();
    assert_eq!(size.lines[0].trim(), "8.00m");
    a.lvm("lvchange --activate n shared/one").succeeds();
    assert!(!is_armed());
    b.lvm("lvchange --activate sy shared/one").succeeds();
    a.lvm("lvchange --activate sy shared/one").succeeds();
    a.lvm("lvchange --activate ey shared/one").fails(5, LOCKED);
    b.lvm("lvchange --activate n shared/one").succeeds();
    a.lvm("lvchange --activate ey shared/one").succeeds();

    a.lvmlockd.end_with(Signal::KILL);
    b.lvm("lvchange --activate ey shared/one").fails(5, LOCKED);
    a.restart_lvmlockd();
    active.process.end_with(Signal::KILL);
    b.lvm("lvcreate --name two --size 4m shared").succeeds();
    b.lvm("lvchange --activate ey shared/one").fails(5, LOCKED);
    assert_eq!(resets(), at_first);
    a.kill_and_restart_agent();
    assert!(is_armed());
    a.lvm("lvchange --activate n shared/one").succeeds();
    assert!(!is_armed());
    b.lvm("lvchange --activate ey shared/one").succeeds();

    b.lvm("lvremove --force shared/one shared/two").succeeds();
    a.lvm("vgremove shared").fails(5, "not stopped on other hosts");
    b.lvm("vgchange --lockstop shared").succeeds();
    a.lvm("vgremove shared").succeeds();
    standby.await_rows("nodes", json!([{"node": 1}, {"node": 2}]));
    a.agent.end_with(Signal::TERM).succeeds();
    assert!(!is_armed());
}

#[test]
fn a_host_that_is_cut_off_is_reset_before_its_lock_moves() {
    let server = Server::start("--shards 1 --spin 0");
    let path = Proxy::to(server.listeners.tcp);
    let mut a = Host::start(&format!("--server {} --node 1 --lease 12s", path.address));
    let b = Host::start(&format!("--server {} --node 2 --no-watchdog", server.listeners.tcp));
    share("fenced", &a, &b);
    a.lvm("lvcreate --name one --size 4m fenced").succeeds();

    // This is granted at the very moment that the lock moves.
    let uuid = b.lvm("lvs --noheadings --options uuid fenced/one").succeeds().lines.remove(0);
    let lock = format!("dlm/lvm_fenced/{}", uuid.trim());
    let mut witness = server.shell("--node 3");
    witness.send(&format!("acquire {lock} pr"));
    server.await_waiters(&lock, &[3]);
    let at_first = resets();
    path.cut();
    witness.skip_to(json!({"event": "granted"}));
    fs::write("/dev/kmsg", "the lock has moved\n").unwrap();
    assert_eq!(resets_before("the lock has moved"), at_first + 1);

    // The kernel feeds a watchdog when its process dies. An agent with no server adds nothing to that.
    a.kill_and_restart_agent();
    a.agent.await_log("not feeding the watchdog", 1);
    wait_until("a second reset", || resets() > at_first + 1);
    let files = fs::read_dir(format!("/proc/{}/fd", a.agent.id())).unwrap().flatten();
    assert!(files.flat_map(|it| fs::read_link(it.path())).all(|it| !it.ends_with("watchdog")));
    assert!(is_armed());
    b.lvm("lvchange --activate sy fenced/one").succeeds();
}

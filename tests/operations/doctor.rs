//! `heirlock doctor`. `tests/etcd` has its checks of standbys, and `seccomp.rs` that of io_uring.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use heirlock_harness::{Process, Server, own_host, under};
use rustix::process::Signal;

/// The checks that find something, each of which has a remedy.
#[track_caller]
pub fn findings(doctor: &mut Command) -> Vec<String> {
    let outcome = Process::run(doctor.arg("--json"));
    let rows = outcome.rows();
    let found = rows.as_array().unwrap().iter().filter(|it| it["state"] == "finding");
    assert!(found.clone().all(|it| it["remedy"].is_string()), "{rows}");
    let found = Vec::from_iter(found.map(|it| it["check"].as_str().unwrap().into()));
    assert_eq!(outcome.status.code(), Some((!found.is_empty()).into()), "{outcome:?}");
    found
}

#[test]
fn a_sound_cluster_has_no_finding_and_an_absent_backup_or_server_is_one() {
    let mut server = Server::start("");
    let _primary = server.shell("--node 1 --backup 2");
    let lines = server.run("doctor").fails(1, "1 of the checks").lines.join("\n");
    assert!(lines.contains("node 1 names node 2\n") && lines.contains("remedy: start"), "{lines}");
    let _backup = server.shell("--node 2");
    assert_eq!(findings(&mut server.command("doctor")), [""; 0]);

    server.url += &format!(",{}:1", own_host());
    assert_eq!(findings(&mut server.command("doctor")), ["servers"]);
    server.process.end_with(Signal::KILL);
    assert_eq!(findings(&mut server.command("doctor")), ["servers"]);
}

#[test]
fn low_limits_of_the_host_are_found() {
    let mut server = Server::start("");
    let doctor = server.command("doctor");
    assert_eq!(findings(&mut under(&["prlimit", "--nofile=128"], &doctor)), ["descriptors"]);
    server.url += &format!(",rdma://{}:1", own_host());
    // In a namespace of its own even root is held to the limit.
    let wrapper = ["unshare", "--user", "prlimit", "--memlock=65536"];
    let mut found = findings(&mut under(&wrapper, &server.command("doctor")));
    // Some kernels count a ring against that limit too.
    found.retain(|it| it != "io-uring");
    assert_eq!(found, ["servers", "locked-memory"]);
}

#[test]
fn a_path_that_drops_full_packets_is_found() {
    let (mut server, proxy) = (Server::start(""), TcpListener::bind((own_host(), 0)).unwrap());
    let target = server.listeners.tcp;
    server.url = proxy.local_addr().unwrap().to_string();
    let relay = move |mut near: TcpStream| -> io::Result<()> {
        let (mut far, mut packet) = (TcpStream::connect(target)?, [0; 1500]);
        let (mut from, mut to) = (far.try_clone()?, near.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        while let bytes @ 1..1400 = near.read(&mut packet)? {
            far.write_all(&packet[..bytes])?;
        }
        io::copy(&mut near, &mut io::sink()).and(far.shutdown(Shutdown::Both))
    };
    thread::spawn(move || {
        proxy.incoming().flatten().for_each(|it| _ = thread::spawn(move || relay(it)))
    });
    server.run("status").succeeds();
    assert_eq!(findings(&mut server.command("doctor")), ["large-frames"]);
}

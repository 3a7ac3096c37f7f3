//! Cycles of waits, as `deadlocks`, `top` and the metric report them (X8).

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use heirlock::LockId;
use heirlock_harness::{Process, Server, assert_fits, get, heirlock};
use serde_json::json;

use crate::ranges::take;
use crate::server_and_shells;

#[test]
fn a_cycle_across_shards_is_reported_until_it_is_broken() {
    let mut server = Server::start("--metrics-listen 127.0.0.1:0");
    let metrics = server.process.listening_on();
    let has_cycles =
        |count| get(&metrics, "/metrics").1.contains(&format!("\nheirlock_wait_cycles {count}\n"));
    let [left, right] = [0, 1].map(|shard| {
        let mut names = (0..).map(|number| format!("disk/{number}"));
        names.find(|name| LockId::named(name).shard(2) == shard).unwrap()
    });
    let [mut first, mut second, mut bystander] =
        ["--node 1", "--node 2", "--node 3"].map(|it| server.shell(it));
    first.acquire(&left, "ex");
    second.acquire(&right, "pr");
    first.send(&format!("acquire {right} ex"));
    second.send(&format!("acquire {left} ex"));
    server.await_waiters(&left, &[2]);
    bystander.send(&format!("acquire {left} pr"));
    server.await_status(json!({"waiters": 3}));

    let waits = json!([
        {"node": 1, "name": right, "mode": "ex", "blocker_node": 2, "blocker_holds": "pr"},
        {"node": 2, "name": left, "mode": "ex", "blocker_node": 1, "blocker_holds": "ex"},
    ]);
    let mut locks = [left.as_str(), right.as_str()].map(LockId::named);
    locks.sort();
    let cycles = json!([{"waits": waits, "locks": locks.map(|lock| lock.to_string())}]);
    assert_fits(&server.rows("deadlocks"), cycles.clone());
    assert_fits(&server.rows("top --interval 100ms")[0]["cycles"], cycles);
    let screen = server.run("top --interval 100ms").succeeds().lines;
    let table = Vec::from_iter(screen.iter().skip_while(|line| !line.starts_with("CYCLE")));
    assert!(table[1].contains(&right) && table[2].contains(&left), "{screen:#?}");
    assert!(has_cycles(1));

    second.send(&format!("cancel {left}")).skip_to(json!({"reason": "cancelled"}));
    assert_eq!(server.run("deadlocks").succeeds().lines, ["no deadlocks"]);
    assert_eq!(server.rows("top --interval 100ms")[0]["cycles"], json!([]));
    assert!(has_cycles(0));
}

#[test]
fn a_cycle_within_one_lock_names_the_bytes() {
    let (server, [mut first, mut second]) = server_and_shells();
    take(&mut first, "ex", "0..10");
    take(&mut second, "ex", "10..20");
    first.send("acquire file pr range=10..12");
    second.send("acquire file ex range=0..2");
    server.await_status(json!({"waiters": 2}));
    let lines = server.run("deadlocks").succeeds().lines;
    assert_eq!(lines[0], "cycle of 2 sessions");
    assert!(lines[1].contains("has wanted pr on 10..12 of lock file"), "{lines:?}");
    assert!(lines[2].ends_with(&format!("node {} holds ex", first.node)), "{lines:?}");
}

/// A way to `server` that misspells the question, so that it is rejected as by an older release.
fn without_waits(server: &Server) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, target) = (listener.local_addr().unwrap().to_string(), server.listeners.tcp);
    let relay = move |mut near: TcpStream| {
        let mut far = TcpStream::connect(target).unwrap();
        let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = near.read(&mut bytes) {
                if let Some(at) = bytes[..count].windows(5).position(|it| it == b"waits") {
                    bytes[at] = b'b';
                }
                let _ = far.write_all(&bytes[..count]);
            }
            far.shutdown(Shutdown::Both)
        });
    };
    thread::spawn(move || listener.incoming().flatten().for_each(relay));
    url
}

#[test]
fn a_server_that_cannot_say_is_explained_and_top_shows_the_rest() {
    let server = Server::start("");
    let url = without_waits(&server);
    let run = |words| Process::run(&mut heirlock(&format!("--server {url} {words}")));
    run("deadlocks").fails(1, "upgrade it");
    let samples = run("top --json --interval 100ms").succeeds().rows();
    assert_fits(&samples, json!([{"cycles": null, "shards": [{}, {}]}]));
}

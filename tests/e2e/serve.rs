//! Starting and stopping a server.

use std::collections::BTreeMap;
use std::fs;

use heirlock::LockId;
use heirlock_harness::{Listeners, Process, Server, assert_fits, heirlock, wait_until};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

#[test]
fn sigterm_and_sigint_stop_it_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = Server::start("");
        let mut shell = server.shell("");
        shell.acquire("disk", "ex");
        server.process.end_with(signal).succeeds();
    }
}

#[test]
fn a_second_server_on_one_directory_or_port_is_refused() {
    let first = Server::start("");
    Server::attempt(Listeners::fresh(), first.state_dir.path(), "").fails(1, "another server");
    Server::attempt(first.listeners, TempDir::new().unwrap().path(), "").fails(1, "--listen");
    first.shell("").acquire("disk", "ex");
}

#[test]
fn a_damaged_record_is_refused_and_left_untouched() {
    let mut server = Server::start("");
    server.process.end_with(Signal::TERM).succeeds();
    let path = server.state_dir.path().join("record");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;

    for damaged in [&flipped, &whole[..whole.len() - 1], b"", b"something else"] {
        fs::write(&path, damaged).unwrap();
        Server::attempt(Listeners::fresh(), server.state_dir.path(), "").fails(1, "damaged");
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    fs::write(&path, whole).unwrap();
    server.restart("");
}

#[test]
fn a_record_that_cannot_be_written_is_logged_and_holders_carry_on() {
    let mut server = Server::start("");
    let [mut holder, mut changer] = [(); 2].map(|()| server.shell(""));
    // Unlike a permission, this stops root too.
    let obstacle = server.state_dir.path().join("record.new");
    fs::create_dir(&obstacle).unwrap();
    changer.send("backup 9");
    wait_until("the error", || server.rows("status")[0]["record_error"].is_string());
    holder.acquire("disk", "ex");

    fs::remove_dir(obstacle).unwrap();
    changer.expect(json!({"event": "backup-set"}));
    let log = server.process.end_with(Signal::TERM).succeeds().stderr;
    assert!(log.contains("cannot write the record") && log.contains("Is a directory"), "{log}");
}

#[test]
fn a_bad_setting_names_its_remedy() {
    let state_dir = TempDir::new().unwrap();
    for (flags, code, remedy) in [
        ("--shards 0", 2, "use 1 to"),
        ("--recovery-period soon", 2, "or unlimited"),
        ("--recovery-scope all", 2, "held, shard"),
        ("--cores 3-1", 2, "2,4-7"),
        ("--cores 60000", 1, "--cores"),
    ] {
        Server::attempt(Listeners::fresh(), state_dir.path(), flags).fails(code, remedy);
    }
}

#[test]
fn each_shard_is_pinned_to_one_core() {
    let server = Server::start("--shards 3");
    let mut cores = BTreeMap::new();
    for thread in fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        if let Some(name) = field("Name:").filter(|name| name.starts_with("shard-")) {
            let list = field("Cpus_allowed_list:").unwrap();
            cores.insert(name.to_owned(), list.parse::<usize>().expect("a single core"));
        }
    }
    assert_eq!(cores.keys().collect::<Vec<_>>(), ["shard-0", "shard-1", "shard-2"]);
    if std::thread::available_parallelism().unwrap().get() > 1 {
        assert_ne!(cores["shard-0"], cores["shard-1"]);
    }
}

#[test]
fn sequential_strided_and_named_ids_spread_over_the_shards() {
    const LOCKS: u64 = 1200;
    let server = Server::start("--shards 4");
    let patterns: [fn(u64) -> String; 3] =
        [|n| n.to_string(), |n| (n << 12).to_string(), |n| format!("volume/{n}")];
    for pattern in patterns {
        let mut shell = server.shell("");
        for number in 0..LOCKS {
            shell.send(&format!("acquire {} pr", pattern(number)));
        }
        server.await_status(json!({"locks": LOCKS}));
        let rows = server.rows("locks");
        for shard in 0..4 {
            let count = rows.as_array().unwrap().iter().filter(|row| row["shard"] == shard).count();
            assert!((250..350).contains(&count), "{count} on shard {shard}");
        }
        let name = pattern(7);
        let id = LockId::from(name.as_str());
        let expected = json!([{"lock": id.to_string(), "shard": id.shard(4)}]);
        assert_fits(&server.rows(&format!("locks {name}")), expected);
        shell.process.finish().succeeds();
    }
}

#[test]
fn an_rdma_listener_asks_for_insecure_and_for_a_build_that_has_it() {
    let state_dir = TempDir::new().unwrap();
    let listeners = Listeners { rdma: None, ..Listeners::fresh() };
    let attempt = |flags| Server::attempt(listeners, state_dir.path(), flags);
    attempt("--rdma-listen 127.0.0.1:0").fails(2, "--insecure");
    if cfg!(not(feature = "etcd")) {
        attempt("--etcd http://127.0.0.1:1").fails(1, "--features etcd");
    }
    if cfg!(not(feature = "rdma")) {
        attempt("--rdma-listen 127.0.0.1:0 --insecure").fails(1, "--features rdma");
        for command in ["status", "shell"] {
            let mut client = heirlock(&format!("{command} --server rdma://127.0.0.1:1"));
            Process::run(&mut client).fails(1, "--features rdma");
        }
    }
}

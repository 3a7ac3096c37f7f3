//! What each call does, between hosts and within one.

use std::fs;

use heirlock_harness::{Agent, Process, Server, command, heirlock, stand_in};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::{Program, two_hosts};

/// Runs a test with the programs on two hosts, and on one.
fn apart_and_together(test: impl Fn(&mut Program, &mut Program)) {
    let (_server, agents) = two_hosts();
    for (lockspace, second) in [("apart", 1), ("together", 0)] {
        let [mut a, mut b] = [0, second].map(|host| Program::start(&agents[host], ""));
        let create = format!("create {lockspace}");
        test(a.ok(&create), b.ok(&create));
    }
}

#[test]
fn it_has_every_function_of_the_systems_library() {
    let functions = |library: &str| {
        let words = "--dynamic --defined-only --format just-symbols";
        Process::run(command("nm", words).arg(library)).succeeds().lines
    };
    let system = Process::run(&mut command("cc", "-print-file-name=libdlm_lt.so")).succeeds();
    assert_eq!(functions(stand_in().to_str().unwrap()), functions(&system.lines[0]));
}

#[test]
fn a_lock_that_has_been_given_up_is_anothers_at_the_first_try_with_its_value() {
    apart_and_together(|a, b| {
        a.send("lock 0 r nl wait+valblk").hears("ok invalid");
        b.ok("lock 0 r nl wait");
        a.send("lock 0 r ex wait+convert+noqueue+valblk").hears("ok invalid");
        for round in 0..50 {
            let (holder, other) =
                if round % 2 == 0 { (&mut *a, &mut *b) } else { (&mut *b, &mut *a) };
            other.send("lock 0 r pr wait+convert+noqueue").hears("EAGAIN");
            holder
                .send(&format!("lock 0 r nl wait+convert+valblk v{round}"))
                .hears(&format!("ok v{round}"));
            other.send("lock 0 r ex wait+convert+noqueue+valblk").hears(&format!("ok v{round}"));
        }
        a.ok("unlock 0 wait+valblk last");
        b.send("lock 0 r pw wait+convert+valblk").hears("ok last");
        b.ok("lock 0 r cr wait+convert+invalidate");
        a.send("lock 0 r pr wait+valblk").hears("ok invalid");
    });
}

#[test]
fn only_a_request_that_waits_is_announced_to_the_holder() {
    apart_and_together(|a, b| {
        a.ok("lock 0 r ex").hears("done 0 ok");
        assert!(!b.could_lock("r", "pr"));
        // Its answer would come after a callback.
        a.ok("lock 1 r nl wait");
        b.ok("lock 0 r pr");
        a.hears("blocks 0").ok("lock 0 r pr convert").hears("done 0 ok");
        b.hears("done 0 ok").ok("lock 0 r ex convert");
        a.hears("blocks 0").ok("unlock 0").hears("done 0 EUNLOCK");
        b.hears("done 0 ok");
    });
}

#[test]
fn a_request_that_waits_can_be_ended_in_three_ways() {
    apart_and_together(|a, b| {
        a.ok("lock 0 r ex wait");
        b.ok("lock 0 r ex");
        a.hears("blocks 0");
        b.send("unlock 0").hears("EBUSY").send("lock 0 r pr convert").hears("EBUSY");
        b.ok("unlock 0 cancel").hears("done 0 ECANCEL").send("unlock 0").hears("EINVAL");
        b.ok("lock 0 r ex").ok("deadlock 0").hears("done 0 EDEADLK");
        b.ok("lock 0 r ex").ok("unlock 0 force").hears("done 0 EUNLOCK");
        a.ok("unlock 0 wait");
        assert!(a.could_lock("r", "ex"));
    });
}

#[test]
fn a_conversion_that_is_refused_keeps_its_mode() {
    apart_and_together(|a, b| {
        a.ok("lock 0 r pr wait");
        b.ok("lock 0 r pr wait");
        a.send("lock 0 r cw wait+convert+noqueue").hears("EAGAIN").ok("lock 0 r ex convert");
        b.hears("blocks 0").send("lock 0 r ex wait+convert").hears("EDEADLK");
        a.ok("unlock 0 cancel").hears("done 0 ECANCEL");
        b.ok("unlock 0 wait");
        assert!(!b.could_lock("r", "cw") && b.could_lock("r", "pr"));
        a.ok("lock 0 r cw wait+convert+noqueue");
        assert!(b.could_lock("r", "cw") && !b.could_lock("r", "pr"));
    });
}

#[test]
fn a_conversion_between_pr_and_cw_completes_only_when_others_can_join_it() {
    apart_and_together(|a, b| {
        a.ok("lock 0 r pr wait");
        for mode in ["cw", "pr"].repeat(50) {
            a.ok(&format!("lock 0 r {mode} wait+convert"));
            assert!(b.could_lock("r", mode));
        }
    });
}

#[test]
fn what_is_given_up_completes_when_the_server_has_it_and_ahead_of_what_it_still_blocks() {
    let (server, agents) = two_hosts();
    let [mut a, mut neighbour, mut b] = [0, 0, 1].map(|host| Program::on(&agents[host]));
    b.ok("lock 0 r ex wait").ok("lock 1 s ex wait");
    a.ok("lock 0 r ex");
    b.hears("blocks 0");
    a.ok("lock 1 s ex");
    b.hears("blocks 1");
    a.ok("lock 2 t pw wait");
    neighbour.ok("lock 0 t ex");
    a.hears("blocks 2");

    server.process.signal(Signal::STOP);
    a.ok("unlock 0 cancel").ok("unlock 1 force").ok("lock 2 t pr convert");
    // The agent answers this by itself, after whatever else it has said.
    a.ok("purge 0 1");
    server.process.signal(Signal::CONT);
    let mut heard = [(); 4].map(|()| a.0.next_line().unwrap());
    heard.sort_by_key(|line| line.split(' ').nth(1).map(str::to_owned));
    assert_eq!(heard, ["done 0 ECANCEL", "done 1 EUNLOCK", "done 2 ok", "blocks 2"]);
}

#[test]
fn a_hosts_new_readers_wait_behind_another_hosts_writer() {
    let (server, agents) = two_hosts();
    let [mut reader, mut late, mut writer] = [0, 0, 1].map(|host| Program::on(&agents[host]));
    reader.ok("lock 0 r pr wait");
    assert!(!writer.could_lock("r", "ex") && late.could_lock("r", "pr"));
    writer.ok("lock 0 r ex");
    reader.hears("blocks 0");
    assert!(!late.could_lock("r", "pr") && late.could_lock("r", "nl"));
    late.ok("lock 0 r pr");
    server.await_rows("locks dlm/s/r", json!([{"name": "dlm/s/r", "holders": [{"node": 1}]}]));
    reader.ok("unlock 0 wait");
    writer.hears("done 0 ok").hears("blocks 0").ok("unlock 0");
    late.hears("done 0 ok");
}

#[test]
fn lockspaces_are_apart_and_list_their_members() {
    let (server, agents) = two_hosts();
    let cluster = agents[0].directory.path().join("config/dlm/cluster");
    let list = |path: &str| {
        let names = fs::read_dir(cluster.join(path)).unwrap().map(|it| it.unwrap().file_name());
        let mut names = Vec::from_iter(names.map(|it| it.into_string().unwrap()));
        names.sort();
        names
    };
    let name = fs::read_to_string(cluster.join("cluster_name")).unwrap();
    server.await_status(json!({"cluster": name.trim()}));

    let [mut a, mut b, mut other] = [0, 1, 0].map(|host| Program::start(&agents[host], ""));
    a.send("open s").hears("ENOENT").ok("create s excl");
    assert_eq!(list("spaces/s/nodes"), ["1"]);
    other.send("create s excl").hears("EEXIST").ok("lock 0 r ex").hears("done 0 ok");
    assert_eq!(list("spaces"), ["default", "s"]);
    b.ok("create s excl");
    a.ok("lock 0 r ex wait");
    assert_eq!(list("spaces/s/nodes"), ["1", "2"]);
    b.ok("release s 0");
    a.ok("lock 1 q ex wait");
    assert_eq!(list("spaces/s/nodes"), ["1"]);

    other.ok("open s").ok("lock 1 r ex");
    a.hears("blocks 0").send("release s 0").hears("EBUSY").send("release t 1").hears("EINVAL");
    a.ok("release s 1").send("close").hears("EINVAL");
    other.hears("done 1 ENOENT").send("lock 1 r ex wait").hears("ENOENT");
    assert_eq!(list("spaces"), ["default"]);
    server.await_status(json!({"locks": 2}));
}

#[test]
fn what_it_cannot_do_is_an_error() {
    let (_server, [mut agent, _]) = two_hosts();
    let mut program = Program::on(&agent);
    let long = "x".repeat(65);
    for (line, error) in [
        ("lock 0 r ex wait+altpr", "EOPNOTSUPP"),
        ("lock 0 r no wait", "EINVAL"),
        ("lock 0 r ex wait+convert", "EINVAL"),
        (&format!("lock 0 {long} ex wait"), "EINVAL"),
        (&format!("create {long}"), "EINVAL"),
        ("create ..", "EINVAL"),
        ("create a/b", "EINVAL"),
        ("unlock 0 wait", "EINVAL"),
        ("purge 2 0", "EOPNOTSUPP"),
    ] {
        program.send(line).hears(error);
    }
    agent.process.end_with(rustix::process::Signal::TERM).succeeds();
    Program::start(&agent, "").send("create s").hears("ECONNREFUSED");
}

#[test]
fn an_agent_does_not_start_unfenced_or_twice() {
    let (server, directory) = (Server::start(""), TempDir::new().unwrap());
    let attempt = |flags: &str| {
        let mut agent = heirlock(&format!("agent --server {} --node 1 {flags}", server.url));
        Process::run(agent.current_dir(&directory).args(["--agent-dir", "."]))
    };
    attempt("--watchdog missing").fails(2, "--no-watchdog");
    fs::write(directory.path().join("plain"), "").unwrap();
    attempt("--watchdog plain --lease 11s").fails(2, "--lease of 12s");
    attempt("--no-watchdog --lease 61s").fails(2, "out of range");
    attempt("--no-watchdog --space blue").fails(2, "no space");
    assert!(attempt("--watchdog plain").fails(1, "it is no watchdog").lines.is_empty());

    let agent = Agent::start(&server.url, 2, "");
    Process::run(&mut Agent::command(&agent.directory, &agent.flags)).fails(1, "another agent");
    server.await_rows("nodes", json!([{}, {"node": 2, "lease_ms": 60_000, "write_through": true}]));
}

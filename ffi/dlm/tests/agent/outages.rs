//! A server that restarts, and a session that is lost.

use heirlock_harness::proxy::Proxy;
use heirlock_harness::{Agent, Process, Server};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::{Program, two_hosts};

#[test]
fn a_request_that_does_not_queue_waits_out_a_grace_and_gets_the_true_answer() {
    let (mut server, [mut agent, slow]) = two_hosts();
    let (mut asker, mut holder) = (Program::deaf_on(&agent), Program::on(&slow));
    holder.ok("lock 0 taken ex wait");
    asker.ok("lock 0 taken nl wait").ok("lock 1 free nl wait").ok("lock 2 own ex wait");
    slow.process.signal(Signal::STOP);
    server.process.end_with(Signal::KILL);
    agent.process.end_with(Signal::KILL);
    server.restart("--shards 3");
    agent.restart();
    asker.ok("lock 0 taken ex convert+noqueue").ok("lock 1 free ex convert+noqueue");
    // A grant that is only repeated comes even in a grace.
    asker.ok("lock 3 own nl wait");
    server.await_status(json!({"grace": true}));

    slow.process.signal(Signal::CONT);
    server.await_rows("locks dlm/s/free", json!([{"holders": [{"node": 1, "mode": "ex"}]}]));
    let mut heard = Vec::new();
    while heard.len() < 2 {
        asker.send("purge 1 0");
        heard.extend(std::iter::from_fn(|| asker.0.next_line().filter(|line| line != "ok")));
    }
    heard.sort();
    assert_eq!(heard, ["done 0 EAGAIN", "done 1 ok"]);
    assert!(!holder.could_lock("own", "pr"));
}

#[test]
fn a_lost_session_grants_nothing_until_its_locks_are_released_and_is_then_replaced() {
    let (server, [agent, _]) = two_hosts();
    let mut program = Program::on(&agent);
    program.ok("lock 0 used ex wait").ok("lock 1 idle nl wait");
    server.run("evict 1 --fenced").succeeds();
    agent.process.await_log("stop using them", 1);
    program.send("lock 1 idle ex wait+convert").hears("ENOLCK");
    server.await_rows("nodes", json!([{"node": 2}]));
    program.ok("unlock 0 wait").ok("lock 1 idle ex wait+convert+noqueue");
    server.await_rows("locks dlm/s", json!([{"holders": [{"node": 1}]}]));
}

#[test]
fn a_host_that_was_cut_off_with_nothing_in_use_carries_on() {
    let server = Server::start("");
    let proxy = Proxy::to(server.listeners.tcp);
    let agent = Agent::start(&proxy.address.to_string(), 1, "--lease 2s");
    let mut program = Program::on(&agent);
    program.ok("lock 0 r nl wait");
    proxy.cut();
    program.ok("lock 0 r ex convert+noqueue");
    server.await_rows("nodes", json!([]));
    proxy.mend();
    program.hears("done 0 ok");
}

#[test]
fn a_host_joins_no_other_cluster_until_it_has_left_its_lockspaces() {
    let mut server = Server::start("");
    let agent = Agent::start(&server.url, 1, "");
    let mut program = Program::on(&agent);
    server.process.end_with(Signal::KILL);
    server.state_dir = tempfile::TempDir::new().unwrap();
    server.restart("");
    program.send("lock 0 r pr wait").hears("ENOLCK").ok("release s 1");
    server.await_rows("nodes", json!([{"node": 1}]));
    program.ok("create s").ok("lock 0 r pr wait");
}

#[test]
fn an_agent_whose_node_is_taken_says_so_while_it_waits() {
    let server = Server::start("");
    let mut first = Agent::start(&server.url, 1, "");
    let directory = TempDir::new().unwrap();
    let mut second = Process::spawn(&mut Agent::command(&directory, &first.flags));
    second.await_log("this node has another session", 1);
    first.process.end_with(Signal::TERM).succeeds();
    second.listening_on();
}

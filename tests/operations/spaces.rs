//! Spaces at their limits, and servers that know none.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpListener;

use heirlock::internals::model::limits::SPACES_MAX;
use heirlock::internals::wire::operator::Text;
use heirlock::internals::wire::spaces::SpaceQuery;
use heirlock::internals::wire::{
    Fault, Features, Hello, Opcode, Rejection, Role, Route, Welcome, split_frame,
};
use heirlock::{Client, Config, SessionId};
use heirlock_harness::{Process, Raw, Server, heirlock};
use serde_json::{Value, json};

use crate::raw_session::{Receive, encode};

/// It gives every `Hello` this answer.
fn mock_server(answer: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let _ = stream.read(&mut [0]).and_then(|_| stream.write_all(&answer));
            let _ = io::copy(&mut stream, &mut io::sink());
        }
    });
    address
}

#[test]
fn a_server_that_does_not_confirm_the_space_is_refused() {
    let (session, features) = (SessionId::new(7), Features::REASONS);
    let welcome = Welcome { cluster: 1, epoch: 1, shards: 1, session, node: 1, features };
    for answer in [encode(welcome), encode(Rejection::from(Fault::Malformed))] {
        let server = mock_server(answer);
        for (words, status) in [("shell --node 1", 1), ("run disk -- true", 75), ("status", 1)] {
            Process::run(&mut heirlock(&format!("--server {server} --space blue {words}")))
                .fails(status, "a release that has no spaces");
        }
        let error = Client::connect(Config::new(server).node(1).space("blue")).err().unwrap();
        assert!(error.to_string().contains("has no spaces"), "{error}");
    }
}

#[test]
fn a_server_that_knows_no_steward_is_said_to_be_too_old() {
    let server = mock_server(encode(Rejection::from(Fault::Malformed)));
    for words in ["space list", "space create blue", "drain 127.0.0.1:1"] {
        Process::run(&mut heirlock(&format!("--server {server} {words}"))).fails(1, "upgrade it");
    }
}

#[test]
fn a_space_at_its_limit_costs_another_no_lock() {
    let server = Server::start("--shards 1 --max-locks 2");
    server.run("space create blue --max-locks 2").succeeds();
    server.run("space create red --max-locks 2").succeeds();
    let mut shells = ["blue", "default", "red"].map(|it| server.shell(&format!("--space {it}")));
    for shell in &mut shells {
        shell.acquire("a", "ex");
        shell.acquire("b", "ex");
        shell.send("acquire c ex").expect_refusal("c", "limit");
    }
}

/// Without the workers that io_uring starts and ends.
fn threads(server: &Server) -> usize {
    let tasks = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
    let names = tasks.filter_map(|it| fs::read_to_string(it.ok()?.path().join("comm")).ok());
    names.filter(|name| !name.starts_with("iou-")).count()
}

#[test]
fn all_the_spaces_allowed_cost_little_and_one_more_is_refused() {
    let server = Server::start("--spin 0");
    server.await_status(json!({"sessions": 0}));
    let (memory, threads_before) = (server.process.memory_bytes("VmRSS"), threads(&server));
    // On one connection, since a process for each would be slow.
    let mut steward = Raw::connect(&server);
    steward.send(&encode(Hello::new(Route::Control, Role::Steward { may_order: true })));
    steward.receive::<Welcome>();
    for number in 0..SPACES_MAX {
        let space = Text(format!("s{number}").parse().unwrap());
        steward.send(&encode(SpaceQuery::Create { space, settings: Default::default() }));
        let is_row =
            |bytes: Vec<u8>| split_frame(&mut &bytes[..]).unwrap().0.opcode() == Ok(Opcode::Row);
        while is_row(steward.next_frame()) {}
    }
    server.await_rows("space list", Value::Array(vec![json!({}); SPACES_MAX + 1]));
    server.script("--space s255", "acquire disk ex\n").succeeds();
    let each = server.process.memory_bytes("VmRSS").saturating_sub(memory) / SPACES_MAX;
    println!("an idle space takes {each} bytes");
    assert!(each < 1 << 20, "{each}");
    assert_eq!(threads(&server), threads_before);

    server.run("space create another").fails(1, "there are 256 spaces already");
    server.run("space delete s0").succeeds();
    server.run("space create another").succeeds();
}

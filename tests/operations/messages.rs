//! What the commands make of `limit`.

use heirlock::internals::model::limits::OPERATORS_MAX;
use heirlock::internals::wire::{Hello, Role, Route, Welcome};
use heirlock_harness::{Raw, Server};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::raw_session::{Receive, encode};

#[test]
fn a_refused_request_names_the_limits() {
    let server = Server::start("--shards 1 --max-locks 1");
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    let remedy = "limit; the server may be at its --max-memory, --max-locks or --max-waiting; `heirlock status`";
    server.run("run other -- true").fails(75, remedy);
    server.run("bench --duration 100ms --lease 60s").fails(1, remedy);
}

#[test]
fn a_refused_connection_names_the_limits() {
    let server = Server::start("");
    let few = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Pid::from_raw(server.process.id() as i32), Resource::Nofile, few).unwrap();
    server.run("run disk -- true").fails(75, "too many sessions, failures or open files");
    server.run("shell").fails(1, "too many sessions, failures or open files");
    server.run("status").fails(1, "raise the server's `ulimit -n`");
}

#[test]
fn status_does_without_a_shard_that_has_no_room_for_it() {
    let server = Server::start("--shards 2");
    let hello = encode(Hello::new(Route::Shard(1), Role::Operator));
    let mut admitted = Vec::from_iter((0..OPERATORS_MAX).map(|_| Raw::connect(&server)));
    admitted.iter_mut().for_each(|raw| _ = raw.send(&hello).receive::<Welcome>());
    server.await_status(json!({"shards": 2, "usage": [{"shard": 0}]}));
    let text = server.run("status").succeeds().lines.join("\n");
    assert!(text.contains("shard 1          did not answer"), "{text}");
    server.run("top").fails(1, "end some operators' commands");
}

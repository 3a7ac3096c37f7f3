//! Each limit is met with a refusal, and leaves room again.

use std::time::Instant;

use heirlock::internals::model::limits::{
    HANDSHAKES_MAX, OPERATORS_MAX, SESSIONS_MAX, TEMPORARY_SESSIONS_MAX,
};
use heirlock::internals::wire::{Fault, Hello, Role, Route, Welcome};
use heirlock::{Backup, Config, Connection, Event, LockId, Mode, Release, Request};
use heirlock_harness::{LONG_LEASE, Raw, Server, patience};
use serde_json::json;

use crate::exhaustion::allow_all_descriptors;
use crate::raw_session::{Receive, encode};

#[test]
fn locks_in_all_and_per_session() {
    let server = Server::start("--shards 1 --max-locks 3 --max-locks-per-session 2");
    let [mut greedy, mut other] = [(); 2].map(|()| server.shell(""));
    greedy.acquire("a", "pr");
    greedy.acquire("b", "pr");
    other.acquire("c", "pr");
    greedy.send("acquire c pr").expect_refusal("c", "limit");
    other.send("acquire d pr").expect_refusal("d", "limit");
    greedy.acquire("b", "ex");
    greedy.release("a");
    other.acquire("d", "pr");
}

#[test]
fn waiting_requests_in_all_and_per_session() {
    let server = Server::start("--shards 1 --max-waiting 2 --max-waiting-per-session 1");
    let [mut holder, mut first, mut second, mut third] = [(); 4].map(|()| server.shell(""));
    holder.acquire("a", "ex");
    holder.acquire("b", "ex");
    first.send("acquire a ex").send("acquire b ex").expect_refusal("b", "limit");
    second.send("acquire b ex");
    server.await_status(json!({"waiters": 2}));
    third.send("acquire a ex").expect_refusal("a", "limit");
    third.acquire("free", "ex");
    first.send("cancel a").expect_refusal("a", "cancelled");
    third.send("acquire a ex");
    server.await_status(json!({"waiters": 2}));
}

#[test]
fn sessions() {
    allow_all_descriptors();
    let server = Server::start("");
    let mut last = server.shell("");
    let join = |key| {
        let (backup, lease) = (Backup::WriteThrough, LONG_LEASE);
        let node = if key < TEMPORARY_SESSIONS_MAX as u64 { 0 } else { key as u32 };
        let role = Role::Join { node, key, backup, lease, recall_timeout: None };
        let mut raw = Raw::connect(&server);
        raw.send(&encode(Hello::new(Route::Control, role)));
        raw
    };
    let fill = |keys: std::ops::Range<usize>| {
        for keys in Vec::from_iter(keys.map(|key| key as u64)).chunks(512) {
            let mut joining = Vec::from_iter(keys.iter().copied().map(join));
            joining.iter_mut().for_each(|raw| _ = raw.receive::<Welcome>());
        }
    };
    fill(1..TEMPORARY_SESSIONS_MAX);
    server.script("", "").fails(1, "limit");
    fill(TEMPORARY_SESSIONS_MAX..SESSIONS_MAX);
    server.script("--node 1", "").fails(1, "limit");
    last.process.finish().succeeds();
    server.shell("").acquire("room", "ex");
}

#[test]
fn a_thousand_sessions_pass_one_lock_along() {
    allow_all_descriptors();
    let server = Server::start("");
    let (config, lock) = (Config::new(&server.url).lease(LONG_LEASE), LockId::new(1));
    let next_answer = |session: &mut Connection| {
        let give_up_at = Instant::now() + patience();
        loop {
            match session.next_event() {
                Some(Event::Ready { .. } | Event::Recall { .. }) => {}
                Some(answer) => break answer,
                None => session.poll(Some(patience())).unwrap(),
            }
            assert!(Instant::now() < give_up_at, "no answer");
        }
    };
    let sessions = Vec::from_iter((0..1000).map(|_| {
        let mut session = Connection::connect(config.clone()).unwrap();
        session.acquire(lock, Request::new(Mode::Exclusive).tell_queued()).unwrap();
        (next_answer(&mut session), session)
    }));
    server.await_status(json!({"sessions": 1000, "waiters": 999}));
    let mut tokens = Vec::new();
    for (mut answer, mut session) in sessions {
        if let Event::Queued { .. } = answer {
            answer = next_answer(&mut session);
        }
        let Event::Granted { grant, .. } = answer else { panic!("{answer:?}") };
        tokens.push(grant.token);
        session.release(lock, Release::new().confirm(0)).unwrap();
        assert!(matches!(next_answer(&mut session), Event::Released { .. }));
    }
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn operators() {
    let server = Server::start("");
    for route in [Route::Control, Route::Shard(1)] {
        let hello = encode(Hello::new(route, Role::Operator));
        let mut admitted = Vec::from_iter((0..OPERATORS_MAX).map(|_| Raw::connect(&server)));
        admitted.iter_mut().for_each(|raw| _ = raw.send(&hello).receive::<Welcome>());
        Raw::connect(&server).send(&hello).expect_fault(Fault::Limit).expect_end();
        server.shell("").acquire(&format!("{route:?}"), "ex");
    }
}

#[test]
fn unfinished_handshakes_make_way_and_time_out() {
    allow_all_descriptors();
    let server = Server::start("");
    let mut dawdlers = Vec::from_iter((0..HANDSHAKES_MAX + 100).map(|_| Raw::connect(&server)));
    server.shell("").acquire("still", "ex");
    dawdlers.iter_mut().for_each(Raw::expect_end);
}

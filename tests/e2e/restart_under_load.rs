//! The server is killed and restarted while clients fight over locks and keep others.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use heirlock::{Config, Connection, Event, LockId, Mode, Release};
use heirlock_harness::{LONG_LEASE, Server, patience, wait_until};
use rustix::process::Signal;
use serde_json::json;

const CLIENTS: u64 = 3;
const CONTENDED: u64 = 4;
const KEPT_EACH: u64 = 200;
const GRANTS_BETWEEN_RESTARTS: u64 = 200;

#[derive(Default)]
struct Shared {
    /// By contended lock: the last token granted.
    tokens: [AtomicU64; CONTENDED as usize],
    /// By contended lock: whether a client believes that it holds it.
    taken: [AtomicBool; CONTENDED as usize],
    grants: AtomicU64,
    stop: AtomicBool,
}

/// Keeps its own locks, and takes turns at the contended ones, each until it is recalled.
/// Returns its connection and what it keeps, as lock and token.
fn contend(url: &str, client: u64, shared: &Shared) -> (Connection, BTreeSet<(String, String)>) {
    let mut connection = Connection::connect(Config::new(url).lease(LONG_LEASE)).unwrap();
    let own = (0..KEPT_EACH).map(|number| LockId::pair(client + 1, number));
    for lock in own.chain((0..CONTENDED).map(LockId::from)) {
        connection.acquire(lock, Mode::Exclusive).unwrap();
    }
    let (mut kept, started) = (BTreeSet::new(), std::time::Instant::now());
    while !shared.stop.load(SeqCst) || kept.len() < KEPT_EACH as usize {
        assert!(started.elapsed() < 4 * patience());
        connection.poll(Some(std::time::Duration::from_millis(10))).unwrap();
        while let Some(event) = connection.next_event() {
            match event {
                Event::Granted { grant, .. } => match grant.lock.halves() {
                    (0, number) => {
                        assert!(!grant.unrecovered && !grant.suspect, "{grant:?}");
                        assert!(!shared.taken[number as usize].swap(true, SeqCst), "two holders");
                        let earlier =
                            shared.tokens[number as usize].swap(grant.token.get(), SeqCst);
                        assert!(earlier < grant.token.get(), "{grant:?} follows token {earlier}");
                        shared.grants.fetch_add(1, SeqCst);
                    }
                    _ => assert!(kept.insert((grant.lock.to_string(), grant.token.to_string()))),
                },
                Event::Recall { lock, .. } => {
                    shared.taken[lock.get() as usize].store(false, SeqCst);
                    connection.release(lock, Release::new()).unwrap();
                    connection.acquire(lock, Mode::Exclusive).unwrap();
                }
                Event::Ready { .. } => {}
                other => panic!("{other:?}"),
            }
        }
    }
    (connection, kept)
}

#[test]
fn no_hold_is_lost_and_no_token_repeated() {
    let mut server = Server::start("");
    let (url, shared) = (server.url.clone(), Shared::default());
    let await_grants = || {
        let goal = shared.grants.load(SeqCst) + GRANTS_BETWEEN_RESTARTS;
        wait_until("grants", || shared.grants.load(SeqCst) >= goal);
    };
    let (connections, kept): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let (url, shared) = (&url, &shared);
        let spawn = |client| scope.spawn(move || contend(url, client, shared));
        let clients: Vec<_> = (0..CLIENTS).map(spawn).collect();
        server.await_status(json!({"sessions": CLIENTS}));
        for shards in [2, 3, 1, 4, 2] {
            await_grants();
            server.process.end_with(Signal::KILL);
            server.restart(&format!("--shards {shards}"));
        }
        await_grants();
        shared.stop.store(true, SeqCst);
        clients.into_iter().map(|client| client.join().unwrap()).unzip()
    });

    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let rows = server.rows("locks");
    let own = rows.as_array().unwrap().iter().filter(|row| text(&row["lock"]).contains(':'));
    let listed: BTreeSet<_> =
        own.map(|row| (text(&row["lock"]), text(&row["holders"][0]["token"]))).collect();
    assert_eq!(listed, kept.into_iter().flatten().collect());
    assert_eq!(listed.len() as u64, CLIENTS * KEPT_EACH);
    drop(connections);
}

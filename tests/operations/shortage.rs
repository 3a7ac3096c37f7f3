//! A server that is short of memory refuses new locks, and loses none.

use std::ops::Range;
use std::time::Instant;

use heirlock::{Config, Connection, Event, LockId, Mode, Refusal, Release};
use heirlock_harness::{Binary, LONG_LEASE, Listeners, Server, eventually, fits, patience};
use rustix::process::Signal;
use serde_json::json;

const BATCH: u64 = 4096;
/// Beyond what the server has mapped when it is idle.
const ROOM_BYTES: usize = 48 << 20;

fn capped(bytes: usize) -> Binary {
    Binary::built().under(&format!("prlimit --as={bytes}"))
}

/// The locks that are granted. Each of the others must be refused with `limit`.
fn ask(server: &mut Server, session: &mut Connection, numbers: Range<u64>) -> Vec<LockId> {
    let (mut unanswered, mut granted) = (numbers.end - numbers.start, Vec::new());
    numbers.for_each(|it| session.acquire(LockId::pair(0, it), Mode::Exclusive).unwrap());
    let give_up_at = Instant::now() + patience();
    while unanswered > 0 {
        match session.next_event() {
            Some(Event::Granted { grant, .. }) => granted.push(grant.lock),
            Some(Event::Refused { reason, .. }) => assert_eq!(reason, Refusal::Limit),
            Some(Event::Lost(error)) => panic!("{error}"),
            Some(_) => continue,
            None => {
                assert_eq!(server.process.status(), None, "the server has ended");
                assert!(Instant::now() < give_up_at, "no answer");
                session.poll(Some(patience())).unwrap();
                continue;
            }
        }
        unanswered -= 1;
    }
    granted
}

/// Keeps the session going until the server has just its locks.
fn await_locks(server: &Server, session: &mut Connection, locks: usize) {
    eventually(|| {
        while session.poll_timeout().is_zero() {
            while session.next_event().is_some() {}
            session.poll(Some(Default::default())).unwrap();
        }
        session.poll(Some(Default::default())).unwrap();
        let status = server.rows("status");
        let is_there = fits(&status, &json!([{"locks": locks, "grace": false, "sessions": 1}]));
        is_there.then_some(()).ok_or(status.to_string())
    });
}

#[test]
fn under_an_address_space_cap_it_refuses_stays_up_and_restarts_with_every_lock() {
    // The size of the program depends on how it was built.
    let idle = Server::start_with(&capped(4 << 30), Listeners::fresh(), "");
    idle.shell("").acquire("warm", "ex");
    let cap = idle.process.memory_bytes("VmSize") + ROOM_BYTES;
    drop(idle);

    let mut server = Server::start_with(&capped(cap), Listeners::fresh(), "");
    server.client = Binary::built();
    server.process.await_log("the address-space cap", 1);
    let mut session = Connection::connect(Config::new(&server.url).lease(LONG_LEASE)).unwrap();
    let mut batches = (0..).map(|batch| batch * BATCH..(batch + 1) * BATCH);
    let mut held = Vec::new();
    while let granted @ [_, ..] = &ask(&mut server, &mut session, batches.next().unwrap())[..] {
        held.extend_from_slice(granted);
        assert!(held.len() < ROOM_BYTES / 16, "the cap has no effect");
    }
    assert!(held.len() > ROOM_BYTES / 256, "it holds only {}", held.len());
    await_locks(&server, &mut session, held.len());

    for flags in ["", "--shards 1"] {
        server.process.end_with(Signal::KILL);
        server.restart(flags);
        await_locks(&server, &mut session, held.len());
    }

    for lock in held.split_off(held.len() / 2) {
        session.release(lock, Release::new()).unwrap();
    }
    await_locks(&server, &mut session, held.len());
    assert_eq!(ask(&mut server, &mut session, batches.next().unwrap()).len() as u64, BATCH);
    server.process.end_with(Signal::TERM).succeeds();
}

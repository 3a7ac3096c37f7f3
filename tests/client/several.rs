//! `lock_all`.

use std::fmt::Debug;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use heirlock::server::Server;
use heirlock::{ByteRange, Client, Error, Guard, LockAllError, LockId, Mode, Refusal, Request};

use crate::support::*;

const THIRD: LockId = LockId::new(3);
const ALL: [(LockId, Mode); 3] = [(THIRD, EX), (LOCK, EX), (OTHER, EX)];

#[track_caller]
fn refusal<T: Debug>(result: Result<T, LockAllError>) -> Refusal {
    match result {
        Err(LockAllError::Refused(reason)) => reason,
        other => panic!("not a refusal: {other:?}"),
    }
}

/// An uncached client, and a peer that holds the middle one of `ALL`.
fn blocked() -> (Server, Client, Peer) {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(0).connect().unwrap();
    let mut peer = Peer::new(&server);
    peer.ask(OTHER, EX.into()).unwrap();
    (server, client, peer)
}

#[track_caller]
fn assert_nothing_is_left(client: &Client) {
    for (lock, _) in ALL {
        // A grant that has crossed its withdrawal is given back when it arrives.
        sync(client, lock);
        let state = client.inspect(lock).finish().unwrap();
        assert_eq!((&*describe_holds(&state, client.session()), state.waiter_count), ("", 0));
    }
}

#[test]
fn it_gives_a_guard_for_each_lock_in_the_order_asked_for() {
    let server = counting_server();
    let client = client(&server);
    let guards = client.lock_all([(THIRD, PR), (LOCK, EX), (OTHER, CW)]).wait().unwrap();
    let got = Vec::from_iter(guards.iter().map(|it| (it.lock_id(), it.mode())));
    assert_eq!(got, [(THIRD, PR), (LOCK, EX), (OTHER, CW)]);
    drop(guards);
    assert!(client.lock_all(got).poll_once().is_ready());
    assert_eq!(counter(&server, "requests_total"), 3);
    assert!(client.lock_all([(LOCK, EX); 0]).wait().unwrap().is_empty());
}

#[test]
fn the_first_poll_asks_for_all() {
    let (_server, [client]) = server_and_clients();
    let mut all = client.lock_all(ALL);
    let _first = all.poll_once();
    ALL.into_iter().for_each(|(lock, _)| assert_eq!(held(&client, lock), "0.. ex"));
}

#[test]
fn the_ranges_of_one_lock_are_joined() {
    let (_server, [client]) = server_and_clients();
    let wanted = [(OTHER, PR, 5..6), (LOCK, PR, 30..40), (LOCK, CW, 10..20), (OTHER, CR, 0..1)];
    let guards = client.lock_all(wanted).exact().finish().unwrap();
    let got = Vec::from_iter(guards.iter().map(|it| (it.range(), it.mode())));
    assert_eq!(got, [((0..6).into(), PR), ((10..40).into(), PW)]);
    assert_eq!([LOCK, OTHER].map(|lock| held(&client, lock)), ["10..40 pw", "0..6 pr"]);
}

#[test]
fn a_call_that_gives_up_keeps_none() {
    let (_server, client, _peer) = blocked();
    assert_eq!(refusal(client.lock_all(ALL).nowait().wait()), Refusal::WouldBlock);
    assert_nothing_is_left(&client);
    let soon = Duration::from_millis(20);
    assert_eq!(refusal(client.lock_all(ALL).timeout(soon).wait()), Refusal::Timeout);
    assert_nothing_is_left(&client);
    assert_eq!(refusal(client.lock_all(ALL).timeout(soon).finish()), Refusal::Timeout);
    assert_nothing_is_left(&client);
    drop(client.lock_all(ALL).waiting());
    assert_nothing_is_left(&client);

    let empty = client.lock_all([(OTHER, EX, 0..10), (THIRD, EX, 0..10), (THIRD, EX, 5..5)]).wait();
    assert!(matches!(empty, Err(LockAllError::Session(Error::EmptyRange(_)))), "{empty:?}");
    assert_nothing_is_left(&client);
}

#[test]
fn while_it_waits_it_keeps_the_lower_locks_and_not_the_higher() {
    for is_dropped in [false, true] {
        let (_server, client, mut peer) = blocked();
        let mut all = client.lock_all(ALL).waiting();
        while client.inspect(OTHER).finish().unwrap().waiter_count == 0 {
            all = all.waiting();
        }
        assert_eq!(peer.ask(LOCK, Request::new(EX).nowait()).unwrap_err(), Refusal::WouldBlock);
        peer.ask(THIRD, EX.into()).unwrap();
        if is_dropped {
            drop(all);
            assert_nothing_is_left(&client);
        } else {
            [OTHER, THIRD].into_iter().for_each(|lock| peer.release(lock));
            assert_eq!(all.finish().unwrap().len(), 3);
        }
    }
}

#[test]
fn a_marked_lock_makes_an_error_that_carries_every_guard() {
    let (_server, [failing, client]) = server_and_clients();
    drop(failing.lock(OTHER, EX).range(10..20).exact().finish().unwrap());
    failing.abandon().finish();
    let guards = client.lock_all(ALL).wait().unwrap_err().into_guards().unwrap();
    assert_eq!(Vec::from_iter(guards.iter().map(Guard::is_unrecovered)), [false, false, true]);
    guards[2].settle().unwrap();
    drop(guards);
    client.lock_all(ALL).wait().unwrap();
}

#[test]
fn closing_turns_a_waiting_call_away() {
    let (_server, client, _peer) = blocked();
    let (all, closed) = (client.lock_all(ALL).waiting(), client.close());
    assert!(matches!(all.finish(), Err(LockAllError::Session(Error::Closed))));
    closed.finish().unwrap();
}

/// The first two locks are only ever taken whole.
fn random_set(random: &mut Rng) -> Vec<(u64, Mode, ByteRange)> {
    Vec::from_iter((0..random.u8(2..6)).map(|_| {
        let (lock, start) = (random.u64(..6), random.u64(..16));
        let is_whole = lock < 2 || random.u8(..8) == 0;
        let range =
            if is_whole { ByteRange::WHOLE } else { (start..start + random.u64(1..8)).into() };
        (lock, [EX, EX, EX, PR, PR, PW, CW, CR][random.usize(..8)], range)
    }))
}

fn transact(client: &Client, standing: &Mutex<Vec<(LockId, ByteRange, Mode)>>, random: &mut Rng) {
    let set = random_set(random);
    let request = client.lock_all(set.clone());
    let request = if random.bool() { request.exact() } else { request };
    let guards = match random.u8(..10) {
        0 => request.nowait().wait().ok(),
        1 => request.timeout(Duration::from_micros(random.u64(..500))).finish().ok(),
        2..6 => Some(request.timeout(PATIENCE).wait().unwrap()),
        _ => Some(request.finish().unwrap()),
    };
    let Some(guards) = guards else { return };
    let own = Vec::from_iter(guards.iter().map(|it| (it.lock_id(), it.range(), it.mode())));
    for (lock, mode, range) in set {
        assert!(
            own.iter().any(|it| it.0 == lock.into() && it.1.contains(range) && it.2.covers(mode))
        );
    }
    for &(lock, range, mode) in &own {
        let mut all = standing.lock().unwrap();
        assert!(!all.iter().any(|it| it.0 == lock && it.1.overlaps(range) && !it.2.fits(mode)));
        all.push((lock, range, mode));
    }
    std::thread::yield_now();
    for one in own {
        let mut all = standing.lock().unwrap();
        let at = all.iter().position(|&it| it == one).unwrap();
        all.swap_remove(at);
    }
}

#[test]
fn overlapping_sets_never_deadlock() {
    for capacities in [[0, 0, 0], [100, 100, 100], [0, 3, 100]] {
        let server = Server::start(server_config().shards(3)).unwrap();
        let clients = capacities.map(|capacity| {
            let builder = Client::builder(config(&server)).cache_capacity(capacity);
            builder.on_flush(|_| Ok(())).connect().unwrap()
        });
        let standing = Mutex::default();
        std::thread::scope(|scope| {
            for (seed, client) in (0..12).zip(clients.iter().cycle()) {
                let (standing, mut random) = (&standing, Rng::with_seed(seed));
                scope.spawn(move || (0..40).for_each(|_| transact(client, standing, &mut random)));
            }
        });
        clients.iter().for_each(|client| client.close().finish().unwrap());
    }
}

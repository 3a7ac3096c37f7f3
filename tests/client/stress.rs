//! Threads of several sessions doing everything at once, against a model of storage.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use heirlock::{Acquire, Client, Error, Guard, LockError, LockId, Mode, Refusal, Token};

use crate::support::*;

const LOCKS: usize = 4;
const CACHE_CAPACITIES: [usize; 3] = [0, 2, 100];
const THREADS_PER_CLIENT: usize = 3;
const OPERATIONS_PER_THREAD: usize = 3000;

#[derive(Default)]
struct Stripe {
    standing: Vec<Mode>,
    /// The session with unflushed writes.
    dirty_at: Option<usize>,
    /// The last writer's session and token.
    written: Option<(usize, Token)>,
}

#[derive(Default)]
struct Storage([Mutex<Stripe>; LOCKS]);

impl Storage {
    fn stripe(&self, lock: LockId) -> std::sync::MutexGuard<'_, Stripe> {
        self.0[lock.get() as usize].lock().unwrap()
    }

    fn enter(&self, session: usize, guard: &Guard) {
        let (mode, token, mut stripe) = (guard.mode(), guard.token(), self.stripe(guard.lock_id()));
        assert!(stripe.standing.iter().all(|it| it.fits(mode)), "{mode} in {:?}", stripe.standing);
        stripe.standing.push(mode);
        if !mode.fits(PW) {
            assert!(stripe.dirty_at.is_none_or(|it| it == session), "handed on unflushed");
            let rose = |(writer, last)| token > last || token == last && writer == session;
            assert!(stripe.written.is_none_or(rose), "the token fell");
        }
        if mode.is_dirty() {
            (stripe.dirty_at, stripe.written) = (Some(session), Some((session, token)));
        }
    }

    fn exit(&self, lock: LockId, mode: Mode) {
        let standing = &mut self.stripe(lock).standing;
        standing.swap_remove(standing.iter().position(|&it| it == mode).unwrap());
    }
}

fn acquire(client: &Client, random: &mut Rng) -> Option<Guard> {
    pursue(client.lock(random.u64(..LOCKS as u64), Mode::ALL[random.usize(..6)]), random)
}

/// Waits for it in one of the ways that users do, some of which give up.
pub fn pursue(mut request: Acquire, random: &mut Rng) -> Option<Guard> {
    let answer = match random.u8(..10) {
        0 => request.nowait().finish(),
        1 => request.timeout(Duration::from_micros(random.u64(..500))).finish(),
        2 => {
            let Poll::Ready(answer) = request.poll_once() else {
                std::thread::yield_now();
                return None;
            };
            answer
        }
        3..6 => return Some(request.timeout(PATIENCE).wait().unwrap()),
        _ => return Some(request.finish().unwrap()),
    };
    match answer {
        Err(LockError::Refused(Refusal::WouldBlock | Refusal::Timeout)) => None,
        answer => Some(answer.unwrap()),
    }
}

fn work(session: usize, client: &Client, storage: &Storage, mut random: Rng) {
    for _ in 0..OPERATIONS_PER_THREAD {
        let Some(mut guard) = acquire(client, &mut random) else { continue };
        let (lock, held, other) = (guard.lock_id(), guard.mode(), Mode::ALL[random.usize(..6)]);
        storage.enter(session, &guard);
        std::thread::yield_now();
        if random.u8(..3) == 0 && other.covers(held) {
            let upgraded = guard.upgrade(other).finish();
            assert!(matches!(upgraded, Ok(()) | Err(Error::Refused(Refusal::Deadlock))));
            storage.exit(lock, held);
            storage.enter(session, &guard);
        } else if random.u8(..3) == 0 && held.covers(other) {
            storage.exit(lock, held);
            guard.downgrade(other).unwrap();
            storage.enter(session, &guard);
        }
        storage.exit(lock, guard.mode());
        if random.u8(..10) == 0 {
            guard.release().finish().unwrap();
        }
    }
}

#[test]
fn exclusion_flushes_and_tokens_hold_under_contention() {
    let server = server();
    let storage = Arc::new(Storage::default());
    let connect = |(session, capacity)| {
        let storage = storage.clone();
        let builder = Client::builder(config(&server)).cache_capacity(capacity);
        let builder = builder.on_flush(move |flush| {
            storage.stripe(flush.lock).dirty_at.take_if(|it| *it == session);
            Ok(())
        });
        builder.connect().unwrap()
    };
    let clients: Vec<_> = CACHE_CAPACITIES.into_iter().enumerate().map(connect).collect();
    std::thread::scope(|scope| {
        for number in 0..clients.len() * THREADS_PER_CLIENT {
            let session = number % clients.len();
            let (client, storage) = (&clients[session], &storage);
            scope.spawn(move || work(session, client, storage, Rng::with_seed(number as u64)));
        }
    });
    clients.iter().for_each(|client| client.close().finish().unwrap());
    assert!(storage.0.iter().all(|stripe| stripe.lock().unwrap().dirty_at.is_none()));
}

//! Threads of several sessions on overlapping ranges, with write-back caches over a model of storage.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use heirlock::{ByteRange, Client, Error, Flush, Guard, Mode, Refusal, Token};

use crate::support::*;

/// Those that are modelled. A guard that reaches the last goes on to the end.
const BYTES: u64 = 24;
const CACHE_CAPACITIES: [usize; 4] = [0, 4, 100, 100];
const THREADS_PER_CLIENT: usize = 3;
const OPERATIONS_PER_THREAD: usize = 300;

#[derive(Default)]
struct Byte {
    standing: Vec<Mode>,
    /// How often it has been written, which is also what was written last.
    latest: u64,
    stored: u64,
    fence: Option<Token>,
    /// By session: what it has cached, and whether that is unflushed.
    cached: [Option<(u64, bool)>; CACHE_CAPACITIES.len()],
}

impl Byte {
    fn pass_fence(&mut self, token: Token) {
        assert!(self.fence.replace(token) <= Some(token), "the token fell");
    }
}

#[derive(Default)]
struct File(Mutex<[Byte; BYTES as usize]>);

impl File {
    fn each(&self, range: ByteRange, act: impl FnMut(&mut Byte)) {
        let bytes = &mut *self.0.lock().unwrap();
        let [start, end] = [range.start(), range.end()].map(|at| at.min(BYTES) as usize);
        bytes[start..end].iter_mut().for_each(act);
    }

    fn enter(&self, session: usize, guard: &Guard) {
        let mode = guard.mode();
        self.each(guard.range(), |byte| {
            assert!(
                byte.standing.iter().all(|it| it.fits(mode)),
                "{guard:?} in {:?}",
                byte.standing
            );
            byte.standing.push(mode);
            if mode.covers(PR) {
                let (read, _) = *byte.cached[session].get_or_insert((byte.stored, false));
                assert_eq!(read, byte.latest, "{guard:?} has read stale data");
            }
            if mode.is_dirty() {
                assert!(byte.fence <= Some(guard.token()), "{guard:?} is fenced");
                byte.latest += 1;
                byte.cached[session] = Some((byte.latest, true));
            }
        });
    }

    fn exit(&self, range: ByteRange, mode: Mode) {
        self.each(range, |Byte { standing, .. }| {
            standing.swap_remove(standing.iter().position(|&it| it == mode).unwrap());
        });
    }

    fn flush(&self, session: usize, flush: &Flush) {
        self.each(flush.range, |byte| {
            assert!(!byte.standing.iter().any(|it| it.is_dirty()), "{flush:?} under a writer");
            if let Some((data, is_dirty @ true)) = &mut byte.cached[session] {
                (byte.stored, *is_dirty) = (*data, false);
                byte.pass_fence(flush.token);
            }
        });
    }

    fn invalidate(&self, session: usize, range: ByteRange) {
        self.each(range, |byte| {
            assert!(!matches!(byte.cached[session].take(), Some((_, true))), "dropped unflushed");
        });
    }
}

fn acquire(client: &Client, random: &mut Rng) -> Option<Guard> {
    let start = random.u64(..BYTES);
    let end = Some(start + random.u64(1..8)).filter(|&end| end < BYTES).unwrap_or(u64::MAX);
    let request = client.lock(LOCK, Mode::ALL[random.usize(..6)]);
    let request = match random.u8(..20) {
        0 => request,
        1..8 => request.range(start..end).exact(),
        _ => request.range(start..end),
    };
    crate::stress::pursue(request, random)
}

fn change_mode(session: usize, guard: &mut Guard, file: &File, mode: Mode) {
    let (range, held) = (guard.range(), guard.mode());
    if mode.covers(held) {
        // Upgrades of ranges can wait for each other in a cycle that nobody refuses.
        let upgraded = guard.upgrade(mode).timeout(Duration::from_millis(5)).finish();
        assert!(matches!(
            upgraded,
            Ok(()) | Err(Error::Refused(Refusal::Deadlock | Refusal::Timeout))
        ));
        file.exit(range, held);
        file.enter(session, guard);
    } else if held.covers(mode) {
        file.exit(range, held);
        guard.downgrade(mode).unwrap();
        file.enter(session, guard);
    }
}

fn work(session: usize, client: &Client, file: &File, mut random: Rng) {
    for _ in 0..OPERATIONS_PER_THREAD {
        let Some(mut guard) = acquire(client, &mut random) else { continue };
        file.enter(session, &guard);
        std::thread::yield_now();
        let at = Some(guard.range().start() + random.u64(1..12)).filter(|&at| at < BYTES);
        let part = at.and_then(|at| guard.split_off(at).ok());
        for mut guard in part.into_iter().chain([guard]) {
            if random.u8(..4) == 0 {
                change_mode(session, &mut guard, file, Mode::ALL[random.usize(..6)]);
            }
            file.exit(guard.range(), guard.mode());
            if random.u8(..10) == 0 {
                guard.release().finish().unwrap();
            }
        }
    }
}

#[test]
fn every_byte_is_excluded_flushed_and_invalidated_under_contention() {
    let (server, file) = (server(), Arc::new(File::default()));
    let connect = |(session, capacity)| {
        let (flushed, invalidated) = (file.clone(), file.clone());
        let builder = Client::builder(config(&server)).cache_capacity(capacity);
        let builder = builder.on_flush(move |flush| {
            flushed.flush(session, flush);
            Ok(())
        });
        let builder = builder.on_invalidate(move |invalidation| {
            invalidated.invalidate(session, invalidation.range);
            Ok(())
        });
        builder.connect().unwrap()
    };
    let clients: Vec<_> = CACHE_CAPACITIES.into_iter().enumerate().map(connect).collect();
    std::thread::scope(|scope| {
        for number in 0..clients.len() * THREADS_PER_CLIENT {
            let session = number % clients.len();
            let (client, file) = (&clients[session], &file);
            scope.spawn(move || work(session, client, file, Rng::with_seed(number as u64)));
        }
    });
    clients.iter().for_each(|client| client.close().finish().unwrap());
    file.each(ByteRange::WHOLE, |byte| {
        assert!(byte.latest > 0 && byte.stored == byte.latest);
        assert!(byte.cached.iter().all(Option::is_none));
    });
}

//! The table, the codec, the shard and the client's cache, each by itself.

use std::cell::RefCell;
use std::hint::black_box;

use divan::Bencher;
use divan::counter::ItemsCount;
use heirlock::internals::model::Time;
use heirlock::internals::roster::mail::{Joined, Term};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::table::Table;
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::{
    Ask, Hello, Lowering, Message, Role, Route, ShardReply, ShardRequest, split_frame,
};
use heirlock::server::{RecoveryScope, Server};
use heirlock::{Client, LockId, Mode, SessionId, Token};

/// Locks at a time, as in one read from a busy client.
const BATCH: usize = 32;

fn main() {
    divan::main();
}

fn fresh_batch() -> [LockId; BATCH] {
    std::array::from_fn(|_| LockId::new(fastrand::u128(..)))
}

/// An item is a look-up, an insert, another look-up and a removal.
#[divan::bench(args = [1_000, 1_000_000, 10_000_000], sample_count = 10_000, counter = BATCH)]
fn table(bencher: Bencher<'_, '_>, held: u64) {
    let mut table = Table::new(1);
    (0..held).for_each(|number| _ = table.insert(number.into(), [0_u32; 5]));
    bencher.with_inputs(fresh_batch).bench_local_values(|locks| {
        let buckets = locks.map(|lock| table.prefetch_bucket(lock));
        buckets.into_iter().for_each(|bucket| _ = table.prefetch_entry(bucket));
        for lock in locks {
            assert!(table.find(lock).is_none());
            table.insert(lock, [0; 5]);
        }
        locks.into_iter().for_each(|lock| table.remove(table.find(lock).unwrap()));
    });
}

/// An item is a request, encoded and decoded.
#[divan::bench(counter = BATCH)]
fn codec(bencher: Bencher<'_, '_>) {
    let (locks, mut bytes) = (fresh_batch(), Vec::new());
    bencher.bench_local(|| {
        bytes.clear();
        black_box(&locks).iter().for_each(|&lock| acquire(lock).encode(&mut bytes));
        let mut unread = black_box(&bytes[..]);
        while let Some((frame, body)) = split_frame(&mut unread) {
            black_box(ShardRequest::decode(frame, body).unwrap());
        }
    });
}

fn acquire(lock: LockId) -> ShardRequest<'static> {
    ShardRequest::Acquire(lock, Ask::new(Mode::Exclusive))
}

/// A shard with one session, and no socket.
struct Engine {
    shard: Shard,
    out: Outbox,
    input: Vec<u8>,
}

impl Engine {
    const PEER: PeerId = PeerId(0);

    fn new() -> Self {
        let (session, scope, seen) = (SessionId::new(1), RecoveryScope::Held, Token::new(0));
        let config = ShardConfig { index: 0, shards: 1, scope, quota: Default::default(), seed: 1 };
        let (backup, lease, has_recall_timeout) = Default::default();
        let joined = Joined { session, node: 1, key: 0, backup, lease, has_recall_timeout };
        let (token_limit, sessions) = (1 << 62, vec![joined]);
        let term = Term { cluster: 1, epoch: 1, token_limit, sessions, ..Term::default() };
        let shard = Shard::new(config, term, Time(0));
        let mut engine = Self { shard, out: Outbox::default(), input: Vec::new() };
        engine.out.reset(Self::PEER);
        let role = Role::Attach { session, node: 1, key: 0, cluster: 1, epoch: 1, seen };
        Hello::new(Route::Shard(0), role).encode(&mut engine.input);
        ShardRequest::Restated.encode(&mut engine.input);
        engine.turn();
        engine
    }

    fn turn(&mut self) {
        self.out.unsent(Self::PEER).clear();
        self.shard.handle_bytes(Self::PEER, &self.input, &mut self.out);
        self.shard.work(&mut self.out);
        self.input.clear();
    }

    fn run_pairs(&mut self) {
        fresh_batch().into_iter().for_each(|lock| acquire(lock).encode(&mut self.input));
        self.turn();
        let mut replies = &self.out.unsent(Self::PEER)[..];
        while let Some((frame, body)) = split_frame(&mut replies) {
            let Ok(ShardReply::Granted(grant)) = ShardReply::decode(frame, body) else {
                panic!("no grant")
            };
            let (lock, token) = (grant.lock, grant.token);
            ShardRequest::Lower(Lowering {
                lock,
                token,
                keep: None,
                settled: false,
                confirm: true,
                value: None,
            })
            .encode(&mut self.input);
        }
        self.turn();
        assert_eq!((self.out.unsent(Self::PEER).len(), self.shard.load().locks), (32 * BATCH, 0));
    }
}

/// An item is a pair, from bytes to bytes. Each thread has its own shard, and the rate is per thread.
#[divan::bench(threads = [1, 2], sample_size = 20_000, sample_count = 20)]
fn shard(bencher: Bencher<'_, '_>) {
    thread_local!(static ENGINE: RefCell<Engine> = RefCell::new(Engine::new()));
    bencher.counter(ItemsCount::new(BATCH)).bench(|| ENGINE.with_borrow_mut(Engine::run_pairs));
}

/// An item is a lock that the `Client` has cached, taken and dropped.
#[divan::bench(args = [1_000, 60_000])]
fn client_cache(bencher: Bencher<'_, '_>, cached: u64) {
    let server = Server::start_temporary().unwrap();
    let client = Client::connect(server.url()).unwrap();
    let pass =
        || (0..cached).for_each(|lock| drop(client.lock(lock, Mode::Exclusive).wait().unwrap()));
    pass();
    bencher.counter(cached).bench_local(pass);
}

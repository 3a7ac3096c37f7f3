//! In a steady state a server allocates nothing, whatever the requests, and nor does a cached lock.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use heirlock::server::{Io, Server, ServerConfig};
use heirlock::{Client, Config, Connection, Event, LockId, Mode, Release, Request};

static BY_ALL: AtomicUsize = AtomicUsize::new(0);
thread_local!(static BY_THIS_THREAD: Cell<usize> = const { Cell::new(0) });
/// Held by each test, since one would count the other's threads as its server's.
static ALONE: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: it passes every call on. Reallocating goes through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BY_ALL.fetch_add(1, Ordering::Relaxed);
        BY_THIS_THREAD.set(BY_THIS_THREAD.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn await_event(connection: &mut Connection, is_awaited: fn(&Event) -> bool) {
    while connection.is_valid() {
        match connection.next_event() {
            Some(event) if is_awaited(&event) => return,
            Some(_) => {}
            None => connection.poll(None).unwrap(),
        }
    }
    panic!("the server does not answer");
}

/// A fresh lock, a refusal, a queue, a recall, a value block, a shared hold and an upgrade.
fn tour([first, second]: &mut [Connection; 2], lock: LockId) {
    let is_grant = |event: &Event| matches!(event, Event::Granted { .. });
    first.acquire(lock, Mode::Exclusive).unwrap();
    await_event(first, is_grant);
    second.acquire(lock, Request::new(Mode::ProtectedRead).nowait()).unwrap();
    await_event(second, |event| matches!(event, Event::Refused { .. }));
    second.acquire(lock, Request::new(Mode::ProtectedRead).with_value().tell_queued()).unwrap();
    await_event(second, |event| matches!(event, Event::Queued { .. }));
    await_event(first, |event| matches!(event, Event::Recall { .. }));
    first.downgrade(lock, Mode::ProtectedRead, Release::new().value([1; 32])).unwrap();
    first.flush();
    await_event(second, is_grant);
    second.acquire(lock, Request::new(Mode::Exclusive).tell_queued()).unwrap();
    await_event(second, |event| matches!(event, Event::Queued { .. }));
    await_event(first, |event| matches!(event, Event::Recall { .. }));
    first.release(lock, Release::new()).unwrap();
    first.flush();
    await_event(second, is_grant);
    second.release(lock, Release::new().confirm(0)).unwrap();
    await_event(second, |event| matches!(event, Event::Released { .. }));
}

#[test]
fn a_warm_server_allocates_nothing() {
    let _alone = ALONE.lock();
    for io in [Io::Uring, Io::Epoll] {
        let server =
            Server::start(ServerConfig::new().shards(1).io(io).spin(Duration::ZERO)).unwrap();
        let config = Config::new(server.url()).lease(Duration::from_secs(60));
        let mut sessions = [(); 2].map(|()| Connection::connect(config.clone()).unwrap());
        let mut locks = (0..).map(LockId::new);
        let mut count_allocations = || {
            locks.by_ref().take(300).for_each(|lock| tour(&mut sessions, lock));
            BY_ALL.swap(0, Ordering::Relaxed) - BY_THIS_THREAD.take()
        };
        assert!(count_allocations() > 0, "starting a server allocates");
        // A buffer grows once, whenever a probe first shares it with a reply. An allocation that
        // belonged to a request would be in every round.
        let rounds = [(); 4].map(|()| count_allocations());
        assert!(rounds.contains(&0), "{io:?}: {rounds:?}");
    }
}

#[test]
fn a_cached_lock_costs_no_allocation() {
    let (_alone, server) = (ALONE.lock(), Server::start_temporary().unwrap());
    let client = Client::connect(Config::new(server.url()).lease(Duration::from_secs(60))).unwrap();
    drop(client.lock(1, Mode::Exclusive).wait().unwrap());
    assert!(BY_THIS_THREAD.take() > 0, "nothing is counted");
    for mode in [Mode::Exclusive, Mode::ProtectedRead, Mode::Exclusive] {
        drop(client.lock(1, mode).wait().unwrap());
    }
    assert_eq!(BY_THIS_THREAD.get(), 0);
}

//! The futures as futures: on an executor, and dropped half way.

use std::cell::Cell;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use heirlock::{Acquire, Client, FlushCompletion, Guard, Inherited, LockError, Pending, Upgrade};

use crate::support::*;

#[test]
fn everything_can_cross_threads() {
    fn check<T: Send + Sync + Unpin>() {}
    check::<(Client, Guard, Inherited, FlushCompletion, LockError)>();
    check::<(Acquire, Upgrade<'_>, Pending<Guard>, heirlock::ClientBuilder)>();
}

#[test]
fn handles_can_cross_a_caught_panic() {
    fn check<T: UnwindSafe + RefUnwindSafe>() {}
    check::<(Client, Guard, Inherited, FlushCompletion, Acquire, &Upgrade<'_>)>();
}

#[test]
fn a_waker_that_panics_ends_the_session_and_harms_no_other_caller() {
    struct Panic;
    impl Wake for Panic {
        fn wake(self: Arc<Self>) {
            panic!("as the test wants");
        }
    }
    let (_server, [client]) = server_and_clients();
    let (writer, (sender, woken)) = (take(&client, LOCK, EX), channel());
    let wakers: [Waker; 2] = [Arc::new(Panic).into(), Arc::new(Requeue(7, sender)).into()];
    let _readers = wakers.map(|waker| {
        let mut reader = client.lock(LOCK, PR);
        assert!(Pin::new(&mut reader).poll(&mut Context::from_waker(&waker)).is_pending());
        reader
    });
    let end = client.next_notice().waiting();
    drop(writer);
    assert_eq!(woken.try_recv(), Ok(7));
    assert!(matches!(end.finish(), Err(heirlock::Error::Lost)));
}

/// Wakes a task by sending its number.
struct Requeue(usize, Sender<usize>);

impl Wake for Requeue {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

#[test]
fn many_tasks_on_one_thread_exclude_each_other() {
    const TASKS: usize = 200;
    const ROUNDS: usize = 21;
    const LOCKS: usize = 7;
    let (_server, clients) = server_and_clients::<2>();
    let counts: [Cell<usize>; LOCKS] = Default::default();
    let task = async |number: usize| {
        for lock in (number..number + ROUNDS).map(|it| it % LOCKS) {
            let guard = clients[number % 2].lock(lock as u64, EX).await.unwrap();
            // A second holder in between would lose an increment.
            let count = counts[lock].get();
            tokio::task::yield_now().await;
            counts[lock].set(count + 1);
            guard.release().await.unwrap();
        }
    };
    let mut tasks: Vec<_> = (0..TASKS).map(|number| Some(Box::pin(task(number)))).collect();
    let (sender, runnable) = channel();
    (0..TASKS).for_each(|number| sender.send(number).unwrap());
    while tasks.iter().any(Option::is_some) {
        let number = runnable.recv_timeout(PATIENCE).unwrap();
        let waker = Waker::from(Arc::new(Requeue(number, sender.clone())));
        tasks[number].take_if(|it| it.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    }
    assert_eq!(counts.each_ref().map(Cell::get), [TASKS * ROUNDS / LOCKS; LOCKS]);
}

#[test]
fn a_waker_may_use_the_client_when_it_is_woken_or_dropped() {
    struct Owner(Mutex<Option<Guard>>);
    impl Wake for Owner {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().take();
        }
    }
    let (_server, [client]) = server_and_clients();
    let holder = take(&client, LOCK, EX);
    let mut waiter = client.lock(LOCK, EX);
    for lock in [10, 11] {
        let waker = Waker::from(Arc::new(Owner(Mutex::new(Some(take(&client, lock, EX))))));
        assert!(Pin::new(&mut waiter).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    drop(holder);
    drop([10, 11].map(|lock| take(&client, lock, EX)));
}

#[test]
fn an_acquire_dropped_at_any_point_leaves_nothing_held() {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(0).connect().unwrap();
    let mut peer = Peer::new(&server);
    for steps in (0..=4).cycle().take(200) {
        assert!(peer.is_granted_at_once(LOCK, EX));
        let mut acquire = client.lock(LOCK, EX);
        if steps >= 1 {
            acquire = acquire.waiting();
        }
        if steps >= 2 {
            sync(&client, LOCK); // It is queued at the server.
        }
        if steps >= 3 {
            peer.release(LOCK); // The grant is on its way.
        }
        if steps >= 4 {
            sync(&client, LOCK); // The grant has arrived, uncollected.
        }
        drop(acquire);
        if steps < 3 {
            peer.release(LOCK);
        }
        // The second covers a release that the answers to the first gave rise to.
        sync(&client, LOCK);
        sync(&client, LOCK);
    }
    client.close().finish().unwrap();
}

#[test]
fn an_upgrade_dropped_at_any_point_leaves_the_guard_as_it_was() {
    let server = server();
    let (client, mut peer) = (client(&server), Peer::new(&server));
    let mut guard = take(&client, LOCK, PR);
    for steps in (0..=3).cycle().take(200) {
        if !peer.is_granted_at_once(LOCK, PR) {
            peer.await_grant();
        }
        let upgrade = guard.upgrade(EX).waiting();
        if steps >= 1 {
            sync(&client, LOCK);
        }
        if steps >= 2 {
            peer.release(LOCK);
        }
        if steps >= 3 {
            sync(&client, LOCK);
        }
        drop(upgrade);
        if steps < 2 {
            peer.release(LOCK);
        }
        assert_eq!(guard.mode(), PR);
    }
    drop(guard);
    client.close().finish().unwrap();
}

//! What a `Client` does to its process: in a forked child, and to its memory over time.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use heirlock::Mode::{Exclusive as EX, ProtectedRead as PR};
use heirlock::{Backup, Client, Config, Error, LockError, LockId, Notice};
use heirlock_harness::Server;
use rustix::process::{Pid, WaitOptions, waitpid};

/// Held by each test, since one would fork or measure the other's threads.
static ALONE: Mutex<()> = Mutex::new(());

fn config(server: &Server) -> Config {
    Config::new(&server.url).lease(Duration::from_secs(60))
}

fn in_child(test: impl FnOnce()) {
    // SAFETY: the child allocates, which glibc allows, and leaves without running destructors.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        // SAFETY: neither call has a precondition. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(test)).is_err().into())
        }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child has failed");
}

#[test]
fn a_forked_child_gets_errors_and_does_the_parent_no_harm() {
    let _alone = ALONE.lock();
    let server = Server::start("--shards 2");
    let client = Client::builder(config(&server)).on_flush(|_| Ok(())).connect().unwrap();
    let token = [(); 3].map(|()| client.lock(1, EX).wait().unwrap().token())[0];
    let guards = [2, 3].map(|lock| client.lock(lock, PR).wait().unwrap());
    let mut inherited = Some((client.next_notice(), guards, client));
    in_child(|| {
        let (notice, [mut guard, other], client) = inherited.take().unwrap();
        assert!(!guard.is_valid() && !client.is_valid() && guard.is_recalled());
        for lock in [1, 4] {
            assert!(matches!(client.lock(lock, EX).wait(), Err(LockError::Session(Error::Forked))));
        }
        let outcomes = [
            guard.upgrade(EX).wait(),
            guard.downgrade_confirmed(PR).wait(),
            guard.release().wait(),
            notice.timeout(Duration::MAX).wait().map(drop),
            client.clean(1).wait(),
            client.claim(client.session(), 1).wait().map(drop),
            client.set_backup(Backup::Node(9)).wait(),
            client.close().wait(),
            client.abandon().timeout(Duration::MAX).wait(),
        ];
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::Forked))), "{outcomes:?}");
        client.abandon().wait();
        drop((other, client));
        let own = Client::connect(config(&server)).unwrap();
        assert!(own.lock(2, EX).nowait().wait().is_err() && own.lock(5, EX).wait().is_ok());
        own.close().wait().unwrap();
    });
    let (_, guards, client) = inherited.unwrap();
    assert!(guards.iter().all(|guard| guard.is_valid()));
    assert_eq!(client.lock(1, EX).wait().unwrap().token(), token);
    drop((guards, client.lock(5, EX).wait().unwrap()));
    client.close().wait().unwrap();
}

#[test]
fn a_forked_child_starts_no_thread_to_wait_for_its_parents_guards() {
    let _alone = ALONE.lock();
    let server = Server::start("--shards 2");
    let client = Client::connect(config(&server)).unwrap();
    let (_guard, mut client) = (client.lock(1, EX).wait().unwrap(), Some(client));
    in_child(|| {
        drop(client.take());
        assert_eq!(std::fs::read_dir("/proc/self/task").unwrap().count(), 1);
    });
}

fn bytes_allocated() -> usize {
    // SAFETY: it has no precondition.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

#[test]
fn memory_stays_flat_over_ten_times_the_work() {
    let _alone = ALONE.lock();
    let server = Server::start("--shards 2");
    let builder = Client::builder(config(&server).node(1)).cache_capacity(64);
    let client = builder.on_flush(|_| Ok(())).on_invalidate(|_| Ok(())).connect().unwrap();
    let (rival, mut watched) = (Client::connect(config(&server)).unwrap(), Vec::new());
    let mut work = |round: u64| {
        for lock in (0..200).map(|low| LockId::pair(round, low)) {
            (0..3)
                .for_each(|_| drop(client.lock(lock, EX).timeout(Duration::from_secs(600)).wait()));
            watched.push(client.lock(lock, PR).wait().unwrap());
            drop(watched[0].recalled().timeout(Duration::from_secs(600)));
            watched.clear();
            rival.lock(lock, EX).wait().unwrap().release().wait().unwrap();
        }
        let primary = Client::connect(config(&server).backup(Backup::Node(1))).unwrap();
        drop(primary.lock((round, 1000), EX).wait().unwrap());
        primary.abandon().wait();
        let Notice::NodeFailed { session, .. } = client.next_notice().wait().unwrap() else {
            panic!()
        };
        let heir = client.claim(session, (round, 1000)).wait().unwrap();
        heir.release_settled().wait().and_then(|()| client.done(session).wait()).unwrap();
    };
    (0..3).for_each(&mut work);
    let warm = bytes_allocated();
    (3..30).for_each(&mut work);
    // A session that has just ended may not have been freed yet.
    heirlock_harness::eventually(|| match bytes_allocated().saturating_sub(warm) {
        0..32_768 => Ok(()),
        growth => Err(format!("it has grown by {growth} bytes")),
    });
}

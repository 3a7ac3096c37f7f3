//! Which locks stay with the session, and at what cost.

use heirlock::Client;

use crate::support::*;

#[test]
fn an_idle_lock_is_kept_until_it_is_recalled() {
    let (_server, [here, there]) = server_and_clients();
    let token = take(&here, LOCK, EX).token();
    assert!(here.lock(LOCK, EX).poll_once().is_ready());
    assert_eq!(take(&here, LOCK, PR).token(), token);
    drop(take(&there, LOCK, EX));
    assert!(take(&here, LOCK, PR).token() > token);
}

#[test]
fn a_recall_leaves_the_strongest_mode_that_fits() {
    let (_server, [here, there]) = server_and_clients();
    for (lock, (wanted, kept)) in (10_u64..).zip([(CR, PW), (CW, CW), (PR, PR), (PW, CR)]) {
        let token = take(&here, lock, EX).token();
        let _other = take(&there, lock, wanted);
        assert_eq!(take(&here, lock, kept).token(), token, "{wanted}");
    }
}

#[test]
fn the_lock_that_has_been_idle_longest_is_evicted() {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(2).connect().unwrap();
    let token = |lock: u64| take(&client, lock, EX).token();
    let (one, two) = (token(1), token(2));
    assert_eq!(token(1), one);
    token(3);
    assert_eq!(token(1), one);
    assert!(token(2) > two);
}

#[test]
fn with_no_capacity_nothing_is_kept() {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(0).connect().unwrap();
    drop(take(&client, LOCK, EX));
    sync(&client, LOCK);
    assert!(Peer::new(&server).is_granted_at_once(LOCK, EX));
}

#[test]
fn release_gives_the_lock_back_with_its_last_guard() {
    let server = server();
    let (client, mut peer) = (client(&server), Peer::new(&server));
    take(&client, LOCK, EX).release().wait().unwrap();
    assert!(peer.is_granted_at_once(LOCK, EX));

    let (first, second) = (take(&client, OTHER, PR), take(&client, OTHER, PR));
    first.release().wait().unwrap();
    drop(second);
    sync(&client, OTHER);
    assert!(peer.is_granted_at_once(OTHER, EX));
}

/// Any other call kills the whole suite. These two are for a collision with the client's own
/// thread, and for a machine whose precise clock has no vDSO.
#[test]
fn a_cached_lock_takes_no_system_call() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    let (_server, [client]) = server_and_clients();
    drop(client.lock("cached", EX).wait().unwrap());
    let allowed = [libc::SYS_futex, libc::SYS_clock_gettime].map(|call| (call, Vec::new()));
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        allowed.into(),
        SeccompAction::KillProcess,
        SeccompAction::Allow,
        architecture,
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    static TAKEN: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    std::thread::spawn(move || {
        let take = || (0..10_000).filter(|_| client.lock("cached", EX).wait().is_ok()).count();
        take();
        seccompiler::apply_filter(&program).unwrap();
        TAKEN.get_or_init(take);
        // Ending a thread takes system calls.
        loop {
            std::thread::park();
        }
    });
    assert_eq!(*TAKEN.wait(), 10_000);
}

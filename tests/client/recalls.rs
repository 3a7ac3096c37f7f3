//! What a recall does to local users, before and after its waiter has gone.

use std::time::Duration;

use heirlock::server::Server;
use heirlock::{Client, Refusal};

use crate::support::*;

/// The ways in which another session asks for EX and does not stay.
const PASSERS_BY: [fn(&Server); 4] = [
    |server| {
        assert_eq!(refusal(client(server).lock(LOCK, EX).nowait().wait()), Refusal::WouldBlock)
    },
    |server| {
        let other = client(server);
        assert_eq!(refusal(other.lock(LOCK, EX).timeout(Duration::ZERO).wait()), Refusal::Timeout);
        sync(&other, LOCK);
    },
    |server| {
        let other = client(server);
        drop(other.lock(LOCK, EX).waiting());
        sync(&other, LOCK);
    },
    |server| {
        let other = client(server);
        let _waiter = other.lock(LOCK, EX).waiting();
        sync(&other, LOCK);
        other.abandon().wait();
    },
];

#[test]
fn an_old_recall_hides_no_weaker_one() {
    for pass_by in PASSERS_BY {
        let (server, [here, there]) = server_and_clients();
        let mut guard = take(&here, LOCK, EX);
        pass_by(&server);
        guard.recalled().finish();
        guard.downgrade(PR).unwrap();
        drop(take(&there, LOCK, PR));
    }
}

#[test]
fn a_recall_bars_new_users_only_while_someone_waits() {
    for pass_by in PASSERS_BY {
        let (server, [here]) = server_and_clients();
        let first = take(&here, LOCK, PR);
        pass_by(&server);
        first.recalled().finish();
        let second = take(&here, LOCK, PR);

        let mut peer = Peer::new(&server);
        peer.queue(LOCK, EX);
        sync(&here, LOCK);
        let third = here.lock(LOCK, PR).waiting();
        drop((first, second));
        peer.await_grant();
        peer.release(LOCK);
        drop(third.finish().unwrap());
    }
}

#[test]
fn a_wait_for_the_recall_follows_the_guards_mode() {
    let (server, [here]) = server_and_clients();
    let mut guard = take(&here, LOCK, PR);
    let recalled = guard.recalled().waiting();
    guard.upgrade(EX).wait().unwrap();
    Peer::new(&server).queue(LOCK, PR);
    recalled.finish();

    let mut guard = take(&here, OTHER, EX);
    let recalled = guard.recalled();
    guard.downgrade(PR).unwrap();
    drop(take(&client(&server), OTHER, PR));
    drop(recalled.waiting());
}

#[test]
fn a_guard_from_a_cell_is_recalled_and_holds_the_lock_like_any_other() {
    let (server, [here]) = server_and_clients::<1>();
    let cached = |client: &Client| [(); 3].map(|()| take(client, LOCK, PR));
    drop(cached(&here));
    let [first, second, third] = cached(&here);
    let mut peer = Peer::new(&server);
    peer.queue(LOCK, EX);
    third.recalled().finish();
    drop((first, third));
    sync(&here, LOCK);
    assert!(peer.0.held(LOCK).is_none() && second.is_recalled());
    drop(second);
    peer.await_grant();
}

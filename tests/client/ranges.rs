//! Guards on some of a lock's bytes.

mod connection;
mod failures;
mod hooks;
mod stress;
mod traffic;

use std::time::Duration;

use heirlock::{ByteRange, Client, Error, LockError, Mode, Refusal, Request};

use crate::support::*;

#[test]
fn local_users_share_cached_bytes_by_the_mode_table() {
    let (_server, [client]) = server_and_clients();
    let token = take_range(&client, EX, 0..1).token();
    for (first, second) in Mode::ALL.into_iter().flat_map(|it| Mode::ALL.map(|other| (it, other))) {
        let _guard = take_range(&client, first, 10..20);
        let mut overlapping = client.lock(LOCK, second).range(19..30);
        assert_eq!(overlapping.poll_once().is_ready(), first.fits(second), "{first}, {second}");
        drop(overlapping);
        for beside in [0..10, 20..30] {
            let guard = client.lock(LOCK, second).range(beside.clone()).nowait().wait().unwrap();
            assert_eq!(
                (guard.range(), guard.mode(), guard.token()),
                (beside.into(), second, token)
            );
        }
    }
}

#[test]
fn a_user_waits_only_behind_earlier_ones_that_overlap() {
    let (_server, [client]) = server_and_clients();
    let reader = take_range(&client, PR, 0..10);
    let writer = client.lock(LOCK, EX).range(5..20).waiting();
    let late = client.lock(LOCK, PR).range(15..25).waiting();
    drop((take_range(&client, PR, 0..5), take_range(&client, EX, 25..)));
    drop(reader);
    let (writer, late) = (writer.finish().unwrap(), late.waiting());
    drop(writer);
    drop(late.finish().unwrap());
}

#[test]
fn a_guard_across_two_grants_has_one_token() {
    let (_server, [client]) = server_and_clients();
    let [low, high] = [0..10, 10..20].map(|range| take_exact(&client, EX, range).token());
    let across = take_exact(&client, EX, 5..15).token();
    assert!(low < high && high < across);
    let tokens = [0..5, 5..10, 10..15, 15..20].map(|range| take_exact(&client, EX, range).token());
    assert_eq!(tokens, [low, across, across, high]);
}

#[test]
fn a_recall_reaches_only_the_guards_in_its_way() {
    let (server, [client]) = server_and_clients();
    let (wanted, beside) = (take_range(&client, EX, 0..10), take_range(&client, EX, 10..20));
    let mut peer = Peer::new(&server);
    peer.queue_range(LOCK, EX, 5..10);
    wanted.recalled().finish();
    assert!(wanted.is_recalled() && !beside.is_recalled());
    drop(wanted);
    peer.await_grant();
    assert_eq!(held(&client, LOCK), "0..5 ex, 10.. ex");
    assert!(client.lock(LOCK, EX).range(0..5).poll_once().is_ready());
}

#[test]
fn a_part_that_is_split_off_goes_its_own_way() {
    let (server, [client]) = server_and_clients();
    let mut kept = take_exact(&client, EX, 0..40);
    let [released, mut lowered, dropped] = [30, 20, 10].map(|at| kept.split_off(at).unwrap());
    assert_eq!((kept.range(), lowered.range()), ((0..10).into(), (20..30).into()));
    assert_eq!((lowered.mode(), lowered.token()), (EX, kept.token()));

    released.release().finish().unwrap();
    lowered.downgrade_confirmed(PR).finish().unwrap();
    drop(dropped);
    assert_eq!(held(&client, LOCK), "0..20 ex, 20..30 pr");
    let mut peer = Peer::new(&server);
    peer.ask(LOCK, Request::new(PR).range(10..40)).unwrap();
    assert!(!kept.is_recalled() && !lowered.is_recalled());

    let mut raised = lowered.split_off(25).unwrap();
    let upgrade = raised.upgrade(EX).waiting();
    peer.release_range(LOCK, 25..30);
    upgrade.finish().unwrap();
    assert!(raised.token() > lowered.token());
    assert_eq!(held(&client, LOCK), "0..10 ex, 10..25 pr, 25..30 ex");
}

#[test]
fn of_two_upgrades_that_wait_for_each_other_one_is_refused() {
    let (_server, [here, there]) = server_and_clients();
    let (mut first, mut second) = (take_exact(&here, PR, 0..10), take_exact(&there, PR, 5..15));
    let upgrade = first.upgrade(EX).waiting();
    second.recalled().finish();
    assert!(matches!(second.upgrade(EX).finish(), Err(Error::Refused(Refusal::Deadlock))));
    drop(second);
    upgrade.finish().unwrap();
}

#[test]
fn whole_guards_and_ranges_exclude_each_other() {
    let (_server, [client]) = server_and_clients();
    // By the third time, a whole lock comes through a cell.
    let [_, _, whole] = [(); 3].map(|()| take(&client, LOCK, PR));
    drop(take_range(&client, PR, 0..10));
    assert_eq!(whole.range(), ByteRange::WHOLE);
    let part = client.lock(LOCK, EX).range(0..10).waiting();
    drop(whole);
    let part = part.finish().unwrap();
    assert_eq!(refusal(client.lock(LOCK, PR).nowait().wait()), Refusal::WouldBlock);
    let whole = client.lock(LOCK, EX).waiting();
    drop(part);
    let _whole = whole.finish().unwrap();
    assert_eq!(refusal(client.lock(LOCK, PR).range(99..).nowait().wait()), Refusal::WouldBlock);
}

#[test]
fn a_whole_guard_from_a_cell_can_be_split() {
    let (_server, [here, there]) = server_and_clients();
    (0..3).for_each(|_| drop(take(&here, LOCK, EX)));
    let mut head = take(&here, LOCK, EX);
    drop(head.split_off(100).unwrap());
    drop(take_range(&there, EX, 100..200));
    let rival = there.lock(LOCK, EX).waiting();
    head.recalled().finish();
    drop(head);
    drop(rival.finish().unwrap());
    assert_eq!(held(&here, LOCK), "");
}

#[test]
fn a_request_that_gives_up_leaves_nothing_behind() {
    let (server, [client]) = server_and_clients();
    let mut peer = Peer::new(&server);
    peer.ask(LOCK, Request::new(EX).range(10..20)).unwrap();
    let request = || client.lock(LOCK, EX).range(0..11);
    assert_eq!(refusal(request().nowait().wait()), Refusal::WouldBlock);
    assert_eq!(refusal(request().timeout(Duration::from_millis(5)).wait()), Refusal::Timeout);
    sync(&client, LOCK);

    let (dropped, behind) = (request().waiting(), client.lock(LOCK, EX).range(0..5).exact());
    let behind = behind.waiting();
    assert_eq!(client.inspect(LOCK).finish().unwrap().waiter_count, 1);
    drop(dropped);
    let _guard = behind.finish().unwrap();
    peer.release(LOCK);
    assert_eq!(held(&client, LOCK), "0..5 ex");
}

#[test]
fn with_no_capacity_only_the_bytes_in_use_are_held() {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(0).connect().unwrap();
    let (first, second) = (take_range(&client, PR, 0..20), take_range(&client, PR, 10..30));
    assert_eq!(held(&client, LOCK), "0..30 pr");
    drop(first);
    assert_eq!(held(&client, LOCK), "10..30 pr");
    drop(second);
    assert_eq!(held(&client, LOCK), "");
}

#[test]
fn a_cache_keeps_as_many_ranges_as_its_capacity() {
    const CAPACITY: usize = 16;
    for locks in [1, 5] {
        let server = server();
        let client = Client::builder(config(&server)).cache_capacity(CAPACITY).connect().unwrap();
        let in_use = take_exact(&client, EX, 0..1);
        for (lock, at) in (1..=locks).flat_map(|lock: u64| (1..100).map(move |at| (lock, 2 * at))) {
            drop(client.lock(lock, EX).range(at..at + 1).exact().finish().unwrap());
        }
        let count = |lock: u64| client.inspect(lock).finish().unwrap().holder_count;
        let cached = (1..=locks).map(count).sum::<usize>() - 1;
        assert!((1..=CAPACITY).contains(&cached), "{cached} on {locks} locks");
        assert!(held(&client, LOCK).starts_with(&format!("{} ex", in_use.range())));
    }
}

#[test]
fn any_guard_reads_the_value_and_only_a_whole_one_sets_it() {
    let (_server, [here, there]) = server_and_clients();
    let part = take_range(&here, EX, 0..10);
    assert!(
        matches!(part.set_value([1; 32]), Err(Error::NotWhole(range)) if range == part.range())
    );
    drop(part);
    take(&here, LOCK, EX).set_value([2; 32]).unwrap();
    assert_eq!(take_range(&here, PR, 0..10).value(), Some([2; 32]));
    // The holder gives up only these bytes, and the value goes with them.
    assert_eq!(take_range(&there, EX, 50..60).value(), Some([2; 32]));

    take(&here, LOCK, EX).set_value([3; 32]).unwrap();
    let _writer = take_exact(&there, EX, 50..60);
    assert_eq!(take_range(&there, PR, 70..80).value(), Some([3; 32]));
    there.abandon().finish();
    let marked = here.lock(LOCK, PR).range(50..60).finish().unwrap_err().into_guard().unwrap();
    assert_eq!(marked.value(), None);
}

#[test]
fn an_empty_range_is_an_error_that_changes_nothing() {
    let (_server, [client]) = server_and_clients();
    for range in [ByteRange::new(5, 5), ByteRange::new(9, 2), (u64::MAX..).into()] {
        let error = client.lock(LOCK, EX).range(range).wait().unwrap_err();
        assert!(matches!(error, LockError::Session(Error::EmptyRange(it)) if it == range));
    }
    let mut guard = take_exact(&client, EX, 10..20);
    for at in [0, 10, 20, 30] {
        let error = guard.split_off(at).unwrap_err();
        assert!(matches!(error, Error::NotWithin { .. }), "{error}");
        assert!(error.to_string().starts_with(&format!("cannot split 10..20 at {at};")), "{error}");
    }
    assert_eq!((guard.range(), held(&client, LOCK)), ((10..20).into(), "10..20 ex".into()));
}

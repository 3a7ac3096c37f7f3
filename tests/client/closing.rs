//! The three ends of a session: close, abandon and drop.

use std::time::Duration;

use heirlock::{Backup, Client, Error, LockError, Notice};

use crate::support::*;

#[test]
fn close_refuses_requests_waits_for_guards_and_flushes() {
    let server = server();
    let (here, flushes) = Flushes::of(Client::builder(config(&server).node(1)));
    drop(take(&here, OTHER, EX));
    let guard = take(&here, LOCK, EX);
    let (waiter, recalled) = (here.lock(LOCK, EX).waiting(), guard.recalled().waiting());

    let close = here.close();
    for request in [waiter, here.lock(OTHER, PR)] {
        assert!(matches!(request.finish(), Err(LockError::Session(Error::Closed))));
    }
    recalled.finish();
    let (flush, completion) = flushes.next();
    assert_eq!(flush.lock, OTHER);
    completion.succeed();
    assert!(guard.is_valid());
    drop(guard);
    let (_, completion) = flushes.next();
    let close = close.waiting();
    completion.succeed();
    close.finish().unwrap();

    here.close().wait().unwrap();
    assert!(matches!(here.next_notice().wait(), Err(Error::Closed)));
    let next_life = Client::connect(config(&server).node(1)).unwrap();
    drop([LOCK, OTHER].map(|lock| take(&next_life, lock, EX)));
}

#[test]
fn close_withdraws_what_waits_at_the_server() {
    let server = server();
    let primary = Client::connect(config(&server).backup(Backup::Node(2))).unwrap();
    let backup = Client::connect(config(&server).node(2)).unwrap();
    let guard = take(&primary, LOCK, EX);
    let (claim, request) = (backup.claim(primary.session(), LOCK), backup.lock(LOCK, EX).waiting());
    guard.recalled().finish();
    backup.close().finish().unwrap();
    assert!(matches!(claim.finish(), Err(Error::Closed)));
    assert!(matches!(request.finish(), Err(LockError::Session(Error::Closed))));
}

#[test]
fn close_reports_a_flush_that_keeps_failing_and_can_be_resumed() {
    let (server, here, flushes) = Flushes::start();
    drop(take(&here, LOCK, EX));
    let close = here.close();
    (0..5).for_each(|_| flushes.next().1.fail("disk full"));
    assert!(matches!(close.finish(), Err(Error::FlushFailed { lock: LOCK, .. })));
    Peer::new(&server).queue(LOCK, EX);
    let close = here.close();
    flushes.next().1.succeed();
    close.finish().unwrap();
}

#[test]
fn abandon_ends_everything_at_once() {
    let (server, here, flushes) = Flushes::start();
    let guard = take(&here, LOCK, EX);
    let (waiter, notice) = (here.lock(LOCK, EX).waiting(), here.next_notice().waiting());
    let abandon = here.abandon();
    assert!(!guard.is_valid() && guard.is_recalled());
    assert!(matches!(waiter.finish(), Err(LockError::Session(Error::Lost))));
    assert!(matches!(guard.release().finish(), Err(Error::Lost)));
    abandon.finish();
    assert!(matches!(notice.finish(), Err(Error::Lost)));
    assert!(matches!(here.close().finish(), Err(Error::Lost)));
    assert!(flushes.is_empty());
    assert!(matches!(client(&server).lock(LOCK, EX).finish(), Err(LockError::Unrecovered(_))));
}

#[test]
fn dropping_the_last_handle_is_a_failure_once_the_lease_runs_out() {
    let server = server();
    let backup = Client::connect(config(&server).node(2)).unwrap();
    let primary = config(&server).backup(Backup::Node(2)).lease(Duration::from_secs(2));
    let mut guard = take(&Client::connect(primary).unwrap(), LOCK, PR);
    // The guard alone keeps the session going.
    guard.upgrade(EX).finish().unwrap();
    drop(guard);
    assert!(matches!(backup.next_notice().finish(), Ok(Notice::NodeFailed { .. })));
}

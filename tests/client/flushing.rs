//! The flush hook, in both forms.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;

use heirlock::{Client, Error, Refusal};

use crate::support::*;

#[test]
fn a_recall_waits_for_the_guard_and_then_for_the_flush() {
    let (server, here, flushes) = Flushes::start();
    let there = client(&server);
    let writer = take(&here, LOCK, EX);
    let (token, reader) = (writer.token(), there.lock(LOCK, PR).waiting());
    writer.recalled().finish();
    assert!(flushes.is_empty());
    drop(writer);

    let (flush, completion) = flushes.next();
    assert_eq!((flush.lock, flush.token, flush.mode), (LOCK, token, EX));
    assert_eq!(refusal(here.lock(LOCK, PR).nowait().finish()), Refusal::WouldBlock);
    sync(&here, LOCK);
    sync(&there, LOCK);
    let reader = reader.waiting();
    completion.succeed();
    drop(reader.finish().unwrap());

    // What is left of the hold is clean.
    drop(take(&there, LOCK, EX));
    assert!(flushes.is_empty());
}

#[test]
fn a_failed_or_dropped_flush_keeps_the_lock_and_is_retried() {
    let (server, here, flushes) = Flushes::start();
    let there = client(&server);
    drop(take(&here, LOCK, EX));
    let writer = there.lock(LOCK, EX).waiting();
    flushes.next().1.fail("disk full");
    drop(flushes.next());
    let (_, completion) = flushes.next();
    sync(&there, LOCK);
    let writer = writer.waiting();
    std::thread::spawn(|| completion.succeed());
    assert!(writer.finish().is_ok());
}

#[test]
fn a_hook_that_errs_or_panics_is_called_again() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let server = server();
    let builder =
        Client::builder(config(&server)).on_flush(|_| match CALLS.fetch_add(1, Ordering::SeqCst) {
            0 => panic!("this test's hook panics once"),
            1 => Err("disk full".into()),
            _ => Ok(()),
        });
    take(&builder.connect().unwrap(), LOCK, EX).release().finish().unwrap();
    assert_eq!(CALLS.load(Ordering::SeqCst), 3);
}

#[test]
fn release_reports_a_flush_that_keeps_failing_and_goes_on_trying() {
    let (server, here, flushes) = Flushes::start();
    let release = take(&here, LOCK, EX).release();
    (0..5).for_each(|_| flushes.next().1.fail("disk full"));
    let error = release.finish().unwrap_err();
    assert!(matches!(error, Error::FlushFailed { lock: LOCK, .. }));
    assert!(error.to_string().contains("disk full"));
    flushes.next().1.succeed();
    drop(take(&client(&server), LOCK, EX));
}

#[test]
fn deferred_flushes_overlap() {
    let (_server, client, flushes) = Flushes::start();
    let releases: Vec<_> = (0..100_u64).map(|lock| take(&client, lock, EX).release()).collect();
    let in_flight: Vec<_> = releases.iter().map(|_| flushes.next().1).collect();
    in_flight.into_iter().rev().for_each(|completion| completion.succeed());
    releases.into_iter().for_each(|release| release.finish().unwrap());
}

#[test]
fn a_failing_eviction_does_not_shut_local_users_out() {
    let server = server();
    let (client, flushes) = Flushes::of(Client::builder(config(&server)).cache_capacity(0));
    let token = take(&client, LOCK, EX).token();
    let (_, completion) = flushes.next();
    let again = client.lock(LOCK, EX).waiting();
    completion.fail("disk full");
    assert_eq!(again.finish().unwrap().token(), token);
}

#[test]
fn a_stuck_hook_delays_no_heartbeat_and_recalls_then_pass_evictions() {
    let server = server();
    let ((started, starts), (proceed, permits)) = (channel(), channel());
    let permits = Mutex::new(permits);
    let lease = Duration::from_secs(2);
    let builder = Client::builder(config(&server).lease(lease)).cache_capacity(0);
    let builder = builder.on_flush(move |flush| {
        started.send(flush.lock)?;
        Ok(permits.lock().unwrap().recv()?)
    });
    let (client, mut peer) = (builder.connect().unwrap(), Peer::new(&server));
    drop(take(&client, 10, EX));
    assert_eq!(starts.recv_timeout(PATIENCE), Ok(10.into()));
    drop([11.into(), 12.into(), LOCK].map(|lock| take(&client, lock, EX)));
    peer.queue(LOCK, EX);
    sync(&client, LOCK);

    // This timeout is the clock: more than a lease passes with the hook stuck.
    let blocked = client.lock(10, EX).timeout(lease * 3 / 2);
    assert_eq!(refusal(blocked.finish()), Refusal::Timeout);
    sync(&client, LOCK);

    proceed.send(()).unwrap();
    assert_eq!(starts.recv_timeout(PATIENCE), Ok(LOCK));
}

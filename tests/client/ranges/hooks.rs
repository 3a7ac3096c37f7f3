//! Which bytes the hooks are given, and when.

use std::sync::mpsc::channel;

use heirlock::{ByteRange, Client, Error, FlushCompletion, Mode, Refusal, Request, Token};

use crate::support::*;

#[track_caller]
fn expect(
    flushes: &Flushes,
    range: impl Into<ByteRange>,
    token: Token,
    keep: Option<Mode>,
) -> FlushCompletion {
    let (flush, completion) = flushes.next();
    assert_eq!(
        (flush.lock, flush.range, flush.token, flush.keep),
        (LOCK, range.into(), token, keep)
    );
    completion
}

#[test]
fn the_dirty_bytes_that_are_wanted_are_flushed_before_the_rivals_grant() {
    let (server, client, flushes) = Flushes::start();
    let [token, _] = [10..20, 30..50].map(|range| take_range(&client, EX, range).token());
    drop(take_range(&client, PR, 20..30));
    let mut peer = Peer::new(&server);
    peer.queue_range(LOCK, EX, 0..40);
    for range in [10..20, 30..40] {
        let completion = expect(&flushes, range.clone(), token, None);
        assert_eq!(client.inspect(LOCK).finish().unwrap().waiter_count, 1);
        assert!(flushes.is_empty(), "one hook runs at a time for a lock");
        // Other bytes are served meanwhile.
        assert_eq!(
            refusal(client.lock(LOCK, PR).range(range).nowait().wait()),
            Refusal::WouldBlock
        );
        assert_eq!(client.lock(LOCK, PR).range(40..50).nowait().wait().unwrap().token(), token);
        completion.succeed();
    }
    assert!(peer.answer().unwrap().token > token);
    assert_eq!(held(&client, LOCK), "40.. ex");
    assert!(flushes.is_empty());

    peer.queue_range(LOCK, PR, 45..60);
    expect(&flushes, 45..50, token, Some(PR)).succeed();
    peer.await_grant();
    assert_eq!(held(&client, LOCK), "40..45 ex, 45..60 pr, 60.. ex");
}

#[test]
fn the_bytes_that_were_read_are_invalidated_before_the_rivals_grant() {
    let (server, (sender, calls)) = (server(), channel());
    let builder = Client::builder(config(&server)).on_invalidate(move |invalidation| {
        let (go_on, gate) = channel::<()>();
        sender.send((invalidation.range, invalidation.keep, go_on))?;
        Ok(gate.recv()?)
    });
    let (client, mut peer) = (builder.connect().unwrap(), Peer::new(&server));
    drop((take_range(&client, PR, 10..20), take_range(&client, CR, 0..10)));
    peer.queue_range(LOCK, EX, 0..15);
    let (range, keep, go_on) = calls.recv_timeout(PATIENCE).unwrap();
    assert_eq!((range, keep), ((10..15).into(), None));
    assert_eq!(client.inspect(LOCK).finish().unwrap().waiter_count, 1);
    go_on.send(()).unwrap();
    peer.await_grant();
    assert_eq!(held(&client, LOCK), "15.. pr");
    assert!(calls.try_recv().is_err());
}

#[test]
fn writes_are_flushed_before_their_bytes_are_used_under_a_newer_token() {
    let (_server, client, flushes) = Flushes::start();
    let old = take_exact(&client, EX, 0..10).token();
    let across = client.lock(LOCK, EX).range(5..15).exact().waiting();
    let (flush, completion) = flushes.next();
    assert_eq!((flush.range, flush.keep), ((5..10).into(), Some(EX)));
    let across = across.waiting();
    completion.succeed();
    assert!(flush.token > old && across.finish().unwrap().token() == flush.token);
}

#[test]
fn a_grant_that_crosses_its_withdrawal_holds_up_no_later_user() {
    let server = server();
    let client = Client::builder(config(&server)).on_flush(|_| Ok(())).connect().unwrap();
    for start in (0..200).step_by(10) {
        let old = take_exact(&client, PW, start..start + 5).token();
        drop(client.lock(LOCK, EX).range(start..start + 5).exact().poll_once());
        sync(&client, LOCK);
        assert!(take_exact(&client, PW, start..start + 5).token() >= old);
    }
}

#[test]
fn what_was_written_through_a_cell_is_flushed_once_the_lock_has_ranges() {
    let (server, client, flushes) = Flushes::start();
    let [token, ..] = [(); 3].map(|()| take(&client, LOCK, EX).token());
    drop(take_range(&client, PR, 0..10));
    let mut peer = Peer::new(&server);
    peer.queue_range(LOCK, EX, 20..30);
    expect(&flushes, 20..30, token, None).succeed();
    peer.await_grant();
}

#[test]
fn a_failed_flush_keeps_its_bytes_and_no_others() {
    let (server, client, flushes) = Flushes::start();
    let token = take_range(&client, EX, 0..10).token();
    let [mut waiter, mut other] = [(); 2].map(|()| Peer::new(&server));
    waiter.queue_range(LOCK, EX, 0..10);
    expect(&flushes, 0..10, token, None).fail("the disk is full");
    let retry = expect(&flushes, 0..10, token, None);
    other.ask(LOCK, Request::new(EX).range(50..60)).unwrap();
    assert_eq!(held(&client, LOCK), "0..50 ex, 60.. ex");
    retry.succeed();
    waiter.await_grant();
}

#[test]
fn clean_flushes_every_range_and_keeps_it_for_reading() {
    let (_server, client, flushes) = Flushes::start();
    let (low, writer) = (take_exact(&client, EX, 0..10).token(), take_exact(&client, PW, 20..30));
    assert!(matches!(client.clean(LOCK).finish(), Err(Error::Refused(Refusal::WouldBlock))));
    let (high, _reader) = (writer.token(), take_exact(&client, PR, 0..5));
    drop(writer);
    let cleaned = client.clean(LOCK);
    expect(&flushes, 0..10, low, Some(PR)).succeed();
    let (last, cleaned) = (expect(&flushes, 20..30, high, Some(PR)), cleaned.waiting());
    last.succeed();
    cleaned.finish().unwrap();
    assert_eq!(held(&client, LOCK), "0..10 pr, 20..30 pr");
    assert_eq!(take_range(&client, PR, 20..30).token(), high);
}

#[test]
fn close_waits_for_the_guards_and_flushes_the_cached_ranges() {
    let (server, client, flushes) = Flushes::start();
    let (token, guard) = (take_range(&client, EX, 0..10).token(), take_range(&client, EX, 20..30));
    let closed = client.close();
    guard.recalled().finish();
    expect(&flushes, 0..10, token, None).succeed();
    drop(guard);
    let (last, closed) = (expect(&flushes, 20..30, token, None), closed.waiting());
    last.succeed();
    closed.finish().unwrap();
    assert!(!Peer::new(&server).ask(LOCK, Request::new(EX).nowait()).unwrap().unrecovered);
}

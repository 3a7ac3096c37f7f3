//! Ranges with no cache in between.

use heirlock::{ByteRange, Error, Event, Refusal, Release, Request};

use crate::support::*;

fn growing(range: impl Into<ByteRange>) -> Request {
    Request::new(EX).range(range).desired(..)
}

#[test]
fn a_grant_grows_up_to_a_hold_or_the_desired_end() {
    let server = server();
    let [mut holder, mut peer] = [(); 2].map(|()| Peer::new(&server));
    holder.ask(LOCK, Request::new(PR).range(10..20)).unwrap();
    let grant = peer.ask(LOCK, Request::new(EX).range(30..40).desired(0..100)).unwrap();
    assert_eq!(grant.range, (20..100).into());
    peer.release(LOCK);
    let grant = peer.ask(LOCK, Request::new(PR).range(30..40).desired(..)).unwrap();
    assert_eq!(grant.range, ByteRange::WHOLE);
}

#[test]
fn a_grant_never_grows_over_a_waiter_or_a_mark() {
    let (server, [failing]) = server_and_clients();
    drop(take_exact(&failing, EX, 10..20));
    failing.abandon().finish();
    let [mut holder, mut waiter, mut peer] = [(); 3].map(|()| Peer::new(&server));
    assert!(holder.ask(LOCK, Request::new(PR).range(10..20)).unwrap().unrecovered);
    holder.release(LOCK);
    holder.ask(LOCK, Request::new(EX).range(90..100)).unwrap();
    waiter.queue_range(LOCK, EX, 70..100);
    let grant = peer.ask(LOCK, growing(40..50)).unwrap();
    assert_eq!((grant.range, grant.unrecovered), ((20..70).into(), false));
}

#[test]
fn a_session_may_wait_for_several_ranges_that_do_not_overlap() {
    let server = server();
    let [mut holder, mut peer] = [(); 2].map(|()| Peer::new(&server));
    holder.ask(LOCK, EX.into()).unwrap();
    [0..10, 10..20, 20..30].into_iter().for_each(|range| peer.queue_range(LOCK, EX, range));
    let overlapping = peer.0.acquire(LOCK, Request::new(PR).range(29..40));
    assert!(matches!(overlapping, Err(Error::RequestPending(LOCK))));

    assert!(peer.0.cancel_range(LOCK, None, 15..16) && !peer.0.cancel_range(LOCK, None, 30..));
    let Event::Refused { reason, range, .. } = peer.event() else { panic!("not refused") };
    assert_eq!((reason, range), (Refusal::Cancelled, (10..20).into()));
    holder.release_range(LOCK, 5..);
    assert_eq!(peer.answer().unwrap().range, (20..30).into());
    holder.release_range(LOCK, 0..5);
    assert_eq!(peer.answer().unwrap().range, (0..10).into());
    assert_eq!(peer.held(LOCK), "0..10 ex, 20..30 ex");
}

#[test]
fn a_recall_names_the_bytes_that_are_wanted_of_that_holder() {
    let server = server();
    let [mut holder, mut peer] = [(); 2].map(|()| Peer::new(&server));
    holder.ask(LOCK, Request::new(EX).range(0..100)).unwrap();
    peer.queue_range(LOCK, PR, 90..200);
    let recall = loop {
        match holder.0.next_event() {
            Some(event) => break event,
            None => holder.0.poll(None).unwrap(),
        }
    };
    let Event::Recall { wanted: PR, range, .. } = recall else { panic!("{recall:?}") };
    assert_eq!(range, (90..100).into());
    holder.0.downgrade(LOCK, PR, Release::new().range(range)).unwrap();
    holder.0.flush();
    peer.await_grant();
    assert_eq!((holder.held(LOCK), holder.0.held(LOCK)), ("0..90 ex, 90..100 pr".into(), None));
}

#[test]
fn an_empty_range_is_neither_asked_for_nor_released() {
    let server = server();
    let mut peer = Peer::new(&server);
    peer.ask(LOCK, EX.into()).unwrap();
    let asked = peer.0.acquire(OTHER, Request::new(EX).range(5..5));
    let released = peer.0.release(LOCK, Release::new().range(5..5));
    assert!(matches!((asked, released), (Err(Error::EmptyRange(_)), Err(Error::EmptyRange(_)))));
    assert_eq!(peer.held(LOCK), "0.. ex");
}

//! How a hold comes down: the two hooks, a confirmed downgrade, and `clean`.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use heirlock::server::Server;
use heirlock::{Client, ClientBuilder, Error, Mode, Refusal};

use crate::support::*;

/// A hook's name, the mode that is held, and the one that remains.
type Call = (&'static str, Mode, Option<Mode>);

fn hooked(builder: ClientBuilder) -> (Client, Receiver<Call>) {
    let (flushes, calls) = channel();
    let invalidations = flushes.clone();
    let builder = builder
        .on_flush(move |it| Ok(flushes.send(("flush", it.mode, it.keep))?))
        .on_invalidate(move |it| Ok(invalidations.send(("invalidate", it.mode, it.keep))?));
    (builder.connect().unwrap(), calls)
}

fn start() -> (Server, Client, Receiver<Call>) {
    let server = server();
    let (client, calls) = hooked(Client::builder(config(&server)));
    (server, client, calls)
}

fn so_far(calls: &Receiver<Call>) -> Vec<Call> {
    calls.try_iter().collect()
}

#[test]
fn the_hooks_run_before_the_rival_is_granted_and_learn_what_remains() {
    let (server, here, calls) = start();
    let there = client(&server);
    let cases: [(Mode, Mode, &[Call]); 6] = [
        (EX, EX, &[("flush", EX, None), ("invalidate", EX, None)]),
        (EX, PR, &[("flush", EX, Some(PR))]),
        (PW, CW, &[("flush", PW, Some(CW)), ("invalidate", PW, Some(CW))]),
        (PR, PW, &[("invalidate", PR, Some(CR))]),
        (CW, EX, &[]),
        (CR, EX, &[]),
    ];
    for (lock, (held, wanted, expected)) in (10_u64..).zip(cases) {
        // The last of them comes through a cell.
        (0..3).for_each(|_| drop(take(&here, lock, held)));
        drop(take(&there, lock, wanted));
        assert_eq!(so_far(&calls), expected, "{held} for {wanted}");
    }
}

#[test]
fn reads_are_dropped_however_a_lock_goes() {
    let server = server();
    let (client, calls) = hooked(Client::builder(config(&server)).cache_capacity(2));
    take(&client, LOCK, PR).release().wait().unwrap();
    assert_eq!(so_far(&calls), [("invalidate", PR, None)]);
    drop(take(&client, LOCK, PR));
    take(&client, LOCK, CW).release().wait().unwrap();
    assert_eq!(so_far(&calls), [("invalidate", PR, Some(CR))]);
    (0..3_u64).for_each(|lock| drop(take(&client, lock, PR)));
    assert_eq!(calls.recv_timeout(PATIENCE), Ok(("invalidate", PR, None)));
    client.close().wait().unwrap();
    assert_eq!(so_far(&calls), [("invalidate", PR, None); 2]);
}

#[test]
fn a_lock_whose_pages_cannot_be_dropped_is_kept() {
    let server = server();
    let builder = Client::builder(config(&server)).on_invalidate(|_| Err("pinned".into()));
    let client = builder.connect().unwrap();
    let outcome = take(&client, LOCK, PR).release().wait();
    assert!(matches!(outcome, Err(Error::FlushFailed { lock: LOCK, .. })), "{outcome:?}");
    Peer::new(&server).queue(LOCK, EX);
}

#[test]
fn no_guard_meets_a_new_token_before_the_writes_under_the_old_are_flushed() {
    let (_server, client, flushes) = Flushes::start();
    let old = take(&client, LOCK, PW).token();
    let stronger = client.lock(LOCK, EX).waiting();
    let (flush, completion) = flushes.next();
    assert!(flush.token > old && flush.keep == Some(EX));
    let stronger = stronger.waiting();
    completion.succeed();
    assert_eq!(stronger.finish().unwrap().token(), flush.token);

    // A writer that upgrades its own guard is not held up, but whoever comes next is.
    let mut guard = take(&client, OTHER, PW);
    guard.upgrade(EX).wait().unwrap();
    drop(guard);
    let reader = client.lock(OTHER, PR).waiting();
    flushes.next().1.succeed();
    drop(reader.finish().unwrap());
}

#[test]
fn after_a_confirmed_downgrade_the_first_nowait_succeeds() {
    let (server, here, calls) = start();
    let mut guard = take(&here, LOCK, EX);
    guard.set_value([7; 32]).unwrap();
    guard.downgrade_confirmed(PR).wait().unwrap();
    assert_eq!(so_far(&calls), [("flush", EX, Some(PR))]);
    assert_eq!(client(&server).lock(LOCK, PR).nowait().wait().unwrap().value(), Some([7; 32]));
    let refused = guard.downgrade_confirmed(EX).wait();
    assert!(matches!(refused, Err(Error::NotADowngrade { held: PR, wanted: EX })));
}

#[test]
fn a_confirmed_downgrade_stops_at_the_other_guards_and_waits_for_no_waiter() {
    let (server, [here]) = server_and_clients();
    let (mut first, _second) = (take(&here, LOCK, PR), take(&here, LOCK, PR));
    first.downgrade_confirmed(NL).finish().unwrap();
    Peer::new(&server).queue(LOCK, PW);

    let mut peer = Peer::new(&server);
    assert!(peer.is_granted_at_once(OTHER, EX));
    let (first, second) = (here.lock(OTHER, EX).waiting(), here.lock(OTHER, EX).waiting());
    peer.release(OTHER);
    let mut first = first.finish().unwrap();
    first.downgrade_confirmed(PR).finish().unwrap();
    let token = first.token();
    drop(first);
    assert!(second.finish().unwrap().token() > token);
}

#[test]
fn with_the_cache_off_the_server_hears_of_every_downgrade() {
    let server = server();
    let client = Client::builder(config(&server)).cache_capacity(0).connect().unwrap();
    let mut guard = take(&client, LOCK, EX);
    guard.downgrade(PR).unwrap();
    sync(&client, LOCK);
    assert!(Peer::new(&server).is_granted_at_once(LOCK, PR));

    let (_reader, writer) = (take(&client, OTHER, CR), take(&client, OTHER, PW));
    drop(writer);
    sync(&client, OTHER);
    assert!(Peer::new(&server).is_granted_at_once(OTHER, PW));
}

#[test]
fn a_clean_that_is_repeated_still_waits_for_the_server() {
    let (server, [client]) = server_and_clients();
    drop(take(&client, LOCK, EX));
    drop(server);
    for _ in 0..2 {
        let outcome = client.clean(LOCK).timeout(Duration::from_millis(20)).wait();
        assert!(matches!(outcome, Err(Error::Refused(Refusal::Timeout))), "{outcome:?}");
    }
}

#[test]
fn a_failure_does_not_mark_a_lock_that_was_cleaned() {
    let (server, here, calls) = start();
    let writer = take(&here, LOCK, EX);
    let token = writer.token();
    assert!(matches!(here.clean(LOCK).wait(), Err(Error::Refused(Refusal::WouldBlock))));
    drop((writer, take(&here, OTHER, EX), take(&here, 3, EX)));
    for lock in [LOCK, LOCK, 3.into(), 4.into()] {
        here.clean(lock).wait().unwrap();
    }
    assert_eq!(so_far(&calls), [("flush", EX, Some(PR)); 2]);
    assert_eq!(take(&here, LOCK, PR).token(), token);
    let old = take(&here, 3, PR).token();
    assert!(take(&here, 3, EX).token() > old);

    here.abandon().wait();
    let there = client(&server);
    let is_marked = |lock: u64| there.lock(lock, EX).wait().is_err();
    assert_eq!([1, 2, 3].map(is_marked), [false, true, true]);
}

//! Waking, resharding and counting references, under loom.

use std::io::stdin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use loom::alloc::Track;
use loom::sync::Mutex;

use super::alarm::Alarm;
use super::counted::Owner;
use super::lead::Bell;
use super::shards::Shards;
use crate::auth::Nonces;
use crate::client::core::{Cache, CacheTerms, Caches, Entered, LocalRequest, Part, Place, Session};
use crate::client::sync::{model, spawn};
use crate::client::{Config, Error};
use crate::model::{Address, LockId, Mode, Refusal, Time};

/// Of a session that has yet to join, so that each request waits.
fn shards() -> Arc<Shards> {
    let servers = vec![Address::Tcp(([127, 0, 0, 1], 1).into())];
    let session = Session::new(&Config::new(""), servers, 0, Nonces::Random, Time(0));
    let terms = CacheTerms { capacity: 0, has_flush_hook: false, has_invalidate_hook: false };
    let standing = session.standing().clone();
    let caches = Caches::new(terms, standing.clone(), Waker::noop().clone());
    Arc::new(Shards::new(Cache::new(session.first_lane(0), caches.into()), standing))
}

/// For a lock that moves whenever the shards go from one to two or back.
fn request() -> LocalRequest {
    let lock = (0..).map(LockId::new).find(|lock| lock.shard(2) == 1).unwrap();
    LocalRequest::new(lock, Mode::Exclusive)
}

fn enqueue(shards: &Shards) -> Place {
    match shards.lock_for(request().lock).1.cache.enter(&request()).unwrap() {
        Entered::Queued(place) => place,
        Entered::Now(_) => panic!("nothing is held"),
    }
}

/// Answers the request with `Cancelled`.
fn cancel(shards: &Shards, place: &Place) {
    let (_, mut shard) = shards.lock_for(request().lock);
    shard.cache.withdraw(&request(), place);
    let woken = std::mem::take(&mut shard.cache.lane_mut().woken);
    drop(shard);
    woken.into_iter().for_each(Waker::wake);
}

#[test]
fn alarm_has_the_driver_up_in_time_for_each_caller() {
    model(3, || {
        let shared = Arc::new((Alarm::new().unwrap(), [Mutex::new(false), Mutex::new(false)]));
        let callers = [(0, Time(0)), (1, Time(5))].map(|(shard, due)| {
            let shared = shared.clone();
            spawn(move || {
                let (alarm, have_changed) = &*shared;
                *have_changed[shard].lock().unwrap() = true;
                alarm.call(due);
            })
        });
        let (alarm, have_changed) = &*shared;
        loop {
            alarm.start_turn();
            if have_changed.iter().filter(|it| *it.lock().unwrap()).count() == 2 {
                break;
            }
            // Its own deadline would be too late for either.
            if alarm.fall_asleep(Time(9)) > Time(5) {
                alarm.bell.wait(&stdin(), Duration::MAX).unwrap();
            }
        }
        callers.into_iter().for_each(|caller| caller.join().unwrap());
    });
}

#[test]
fn bell_wakes_a_leader_for_its_answer_whatever_else_has_rung_it() {
    model(3, || {
        let (shards, bell) = (shards(), Bell::new().unwrap());
        let (place, waker) = (enqueue(&shards), Waker::from(bell.clone()));
        let (its_place, stray) = (place.clone(), waker.clone());
        let others = [spawn(move || cancel(&shards, &its_place)), spawn(move || stray.wake())];
        let answer = loop {
            match place.poll(&waker) {
                Poll::Ready(answer) => break answer,
                Poll::Pending => bell.sleep(&stdin(), std::time::Duration::MAX).unwrap(),
            };
        };
        assert!(matches!(answer, Err(Error::Refused(Refusal::Cancelled))));
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn shards_give_a_caller_the_cache_that_has_its_lock_while_their_number_changes() {
    model(3, || {
        let shards = shards();
        let driven = shards.clone();
        let driver = spawn(move || {
            [2, 1, 2].into_iter().for_each(|count| driven.reshard(count, || (), &mut Vec::new()));
        });
        let [first, second] = [enqueue(&shards), enqueue(&shards)];
        cancel(&shards, &first);
        driver.join().unwrap();
        assert!(shards.lock(1).cache.lane().entry(request().lock, None).pending.is_some());
        cancel(&shards, &second);
        assert!(shards.lock(0).cache.is_drained() && shards.lock(1).cache.is_drained());
    });
}

/// Loom fails a model that leaks it, or that drops it before a use has happened.
struct Value {
    is_there: Arc<Flag>,
    _leak_check: Track<()>,
}

struct Flag(loom::cell::Cell<bool>);

// SAFETY: loom runs one thread at a time, and checks each access.
#[allow(unsafe_code)]
unsafe impl Sync for Flag {}

impl Drop for Value {
    fn drop(&mut self) {
        assert!(self.is_there.0.replace(false));
    }
}

/// The users have a tally each, or one after the other, or share the last.
#[test]
fn counted_frees_the_value_after_its_last_use_and_not_before() {
    model(2, || {
        let is_there = Arc::new(Flag(true.into()));
        let value = Value { is_there: is_there.clone(), _leak_check: Track::new(()) };
        let owner = Owner::new(value).unwrap();
        let users = [true, false].map(|clones| {
            let (mut reference, is_there) = (owner.lend(), is_there.clone());
            spawn(move || {
                if clones {
                    reference = reference.clone();
                }
                assert!(is_there.0.get());
                drop(reference);
            })
        });
        drop(owner);
        users.into_iter().for_each(|user| user.join().unwrap());
    });
}

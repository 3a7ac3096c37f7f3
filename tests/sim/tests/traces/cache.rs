//! The cache of a `Client`, in orders of events that threads cannot be made to produce on demand.

use std::num::NonZeroU64;

use heirlock::internals::client::core::{CacheTerms, Chore, Common, LocalRequest, Part};
use heirlock::internals::model::limits::{CLIENT_WAITING_MAX, FLUSH_BACKOFF_MIN};
use heirlock::internals::model::{CoarseTime, Time};
use heirlock::internals::record::Record;
use heirlock::internals::wire::{ShardReply, Verdict};
use heirlock::{Error, Refusal, Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::{Setup, Shared, Wait, Way};

/// Node 1 has lock 1 cached in PR, in a cell. Nodes 2 and 3 have no cache.
fn cached_reader() -> (Script, [Life; 3]) {
    let mut script = Script::default();
    let a = script.join_cached(node(1), PLAIN);
    let [b, c] = [2, 3].map(|number| script.join(node(number)));
    (0..2).for_each(|_| script.touch(a, 1, PR));
    script.take_sent(a);
    (script, [a, b, c])
}

#[test]
fn a_deadlock_on_the_librarys_own_upgrade_is_resolved_inside() {
    let (mut script, [a, b, _]) = cached_reader();
    script.take(b, 1, PR);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(b, 1, EX);
    let asking = script.queue(a, wish(1, EX));
    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.hears(b, &["granted 1 ex", "recall 1 for ex"]);
    assert_eq!(script.take_sent(a), ["acquire 1 ex", "cancel", "release 1", "acquire 1 ex"]);
    script.release(b, 1);
    assert_eq!(script.collect(a, asking).mode, EX);
}

#[test]
fn a_deadlock_on_a_lock_that_is_held_back_is_not_asked_for_again() {
    let (mut script, [a, b, c]) = cached_reader();
    script.take(b, 1, PR);
    // The grace lasts for its lease, and nobody is recalled in it.
    script.crash(c);
    script.restart();
    script.ask(b, 1, EX);
    script.take_sent(a);
    let asking = script.queue(a, wish(1, EX));
    assert_eq!(script.take_sent(a), ["acquire 1 ex", "release 1", "acquire 1 ex"]);
    script.wait(LEASE);
    script.hears(b, &["knowledge of node 3 lost", "granted 1 ex", "recall 1 for ex"]);
    script.release(b, 1);
    assert_eq!(script.collect(a, asking).mode, EX);
}

#[test]
fn the_limit_on_waiters_refuses_nothing_that_the_cache_can_grant() {
    let shards = 64;
    let mut script = Script::with(Setup { shards, ..Setup::default() }, Record::default());
    let a = script.join_cached(node(1), PLAIN);
    let other = (2..).find(|&it| script.shard_of(it) == script.shard_of(1)).unwrap();
    script.touch(a, other, EX);
    let _writer = script.guard(a, 1, EX);
    script.user(a, |shared| {
        let mut askings =
            Vec::from_iter((0..=CLIENT_WAITING_MAX / shards).map(|_| shared.ask(wish(1, EX))));
        let answer = shared.poll(&mut askings.pop().unwrap());
        assert!(matches!(answer, Some(Err(Error::Refused(Refusal::Limit)))));
        assert!(shared.poll(askings.last_mut().unwrap()).is_none());
        let mut asking = shared.ask(wish(other, EX));
        assert!(matches!(shared.poll(&mut asking), Some(Ok(_))));
    });
}

#[test]
fn a_recall_cancels_an_upgrade_before_it_releases() {
    let (mut script, [a, b, c]) = cached_reader();
    script.take(c, 1, PR);
    let _asking = script.queue(a, wish(1, EX));
    script.world.hold(a.client, script.shard_of(1), Way::Up, true);
    script.ask(b, 1, EX);
    assert_eq!(script.take_sent(a), ["acquire 1 ex", "cancel"]);
    script.world.hold(a.client, script.shard_of(1), Way::Up, false);
    script.hears(b, &[]);
    assert_eq!(script.take_sent(a), ["release 1", "acquire 1 ex"]);
}

#[test]
fn a_caller_that_runs_before_the_driver_sees_that_the_lease_has_ended() {
    let (mut script, [a, ..]) = cached_reader();
    script.world.crash_server(false);
    script.world.pause_client(a.client, 2 * LEASE);
    script.wait(LEASE);
    let asking = script.queue(a, wish(1, PR));
    script.wait(LEASE);
    assert!(!asking.wait.is_woken());
    script.start();
    assert_eq!(script.collect(a, asking).mode, PR);
    assert!(!script.take_sent(a).contains(&"acquire 1 pr".into()));
}

#[test]
fn the_clock_is_skipped_only_within_a_tick_and_far_from_the_leases_end() {
    let (mut script, [a, ..]) = cached_reader();
    let (now, caches) = (script.world.time_at(a.client), &script.world.shared(a.client).caches);
    let enters = |tick, now: &dyn Fn() -> Time| {
        caches.enter(1.into(), PR, CoarseTime(NonZeroU64::new(tick).unwrap()), now).is_some()
    };
    let end = caches.standing.valid_until();
    assert!(enters(1, &|| now) && enters(1, &|| panic!("the clock was read")));
    assert!(enters(3, &|| Time(end.0 - 1000)) && !enters(3, &|| end));
}

#[test]
fn a_cached_lock_calls_no_driver_and_sends_nothing() {
    let (mut script, [a, ..]) = cached_reader();
    script.user(a, |shared| {
        // The second cannot share the first one's cell.
        let guards = [PR, CR].map(|mode| {
            let mut asking = shared.ask(wish(1, mode));
            shared.poll(&mut asking).unwrap().unwrap()
        });
        assert_eq!(guards.each_ref().map(|guard| guard.seat.is_some()), [true, false]);
        guards.into_iter().for_each(|guard| shared.drop_guard(guard));
        assert!(!shared.is_due());
    });
    assert_eq!(script.take_sent(a), [""; 0]);
}

#[test]
fn done_does_not_vouch_for_a_claim_that_met_a_limit_unseen() {
    for done_comes_first in [true, false] {
        let mut script = Script::default();
        let (failed, b) = (script.join(primary(1, 2)), script.join_cached(node(2), PLAIN));
        let (from, shard) = (failed.session, script.shard_of(1));
        script.fail(failed);
        let done =
            |it: &mut Shared| Wait::new(it.with_common(|it| it.conclude(from, Verdict::Done)));
        script.world.hold(b.client, shard, Way::Up, true);
        let claim = |it: &mut Shared| {
            it.with_common(|it| it.claim(from, vec![(1.into(), heirlock::ByteRange::WHOLE)]))
        };
        let (batch, _) = script.user(b, claim).unwrap();
        let early = done_comes_first.then(|| script.user(b, done));
        script.world.forge(
            b.client,
            shard,
            ShardReply::Refused(1.into(), Some(from), Refusal::Limit),
        );
        script.take_heard(b.client);
        let mut verdict = early.unwrap_or_else(|| script.user(b, done));
        assert!(matches!(verdict.poll(), Some(Err(Error::Refused(Refusal::Limit)))));

        // Once the application has seen the refusal, the verdict is its own to make.
        let outcomes = script.user(b, |it| it.with_common(|it| it.collect_claims(batch))).unwrap();
        assert!(matches!(Vec::from_iter(outcomes)[..], [(_, Err(Refusal::Limit))]));
        assert!(matches!(script.user(b, done).poll(), Some(Ok(()))));
    }
}

#[test]
fn a_cached_cr_hold_says_what_a_fresh_grant_would() {
    let mut script = Script::default();
    let (a, writer) = (script.join_cached(node(1), PLAIN), script.join(node(2)));
    (0..2).for_each(|_| script.touch(a, 1, CR));
    script.take(writer, 1, PW);
    script.lower(writer, 1, Some(PW), Release::new().value([7; 32]));
    let value = |it: &mut Shared| it.with_cache(1.into(), |cache| cache.value(1.into()));
    let guard = script.guard(a, 1, CR);
    assert_eq!((guard.needs_repair, script.user(a, value)), (false, Some([7; 32])));
    script.user(a, |it| it.drop_guard(guard));
    script.fail(writer);
    assert_eq!((script.guard(a, 1, CR).needs_repair, script.user(a, value)), (true, None));
}

#[test]
fn a_lock_is_cleaned_only_if_its_guards_let_it_come_down_to_pr() {
    let (mut script, a) = story(|it| it.join_cached(node(1), FLUSHED));
    script.touch(a, 1, EX);
    for mode in [CW, PW, EX] {
        let guard = script.guard(a, 1, mode);
        let answer = script.user(a, |it| it.clean(1.into())).poll();
        assert!(matches!(answer, Some(Err(Error::Refused(Refusal::WouldBlock)))), "{mode}");
        script.user(a, |it| it.drop_guard(guard));
    }
    let _reader = script.guard(a, 1, PR);
    let mut cleaned = script.user(a, |it| it.clean(1.into()));
    assert!(cleaned.poll().is_none());
    assert!(matches!(script.run_hook(a), Chore::Flush(it) if it.keep == Some(PR)));
    assert!(matches!((cleaned.poll(), script.held(a, 1)), (Some(Ok(())), Some(PR))));
}

#[test]
fn an_old_idle_lock_makes_room() {
    let (mut script, a) = story(|it| it.join_cached(node(1), PLAIN));
    (0..100).for_each(|lock| script.touch(a, lock, EX));
    assert_eq!(script.load().locks, PLAIN.capacity);
    assert_eq!([0, 99].map(|lock| script.held(a, lock)), [None, Some(EX)]);
}

#[test]
fn users_who_waited_for_a_grant_are_served_despite_its_recall_and_no_others() {
    let (mut script, [a, b, c]) = cached_reader();
    script.take(b, 2, EX);
    let [first, second] = [(); 2].map(|()| script.queue(a, wish(2, EX)));
    script.ask(c, 2, EX);
    script.release(b, 2);
    let late = script.queue(a, wish(2, EX));
    for asking in [first, second] {
        script.hears(c, &[]);
        let guard = script.collect(a, asking);
        script.user(a, |it| it.drop_guard(guard));
    }
    script.hears(c, &["granted 2 ex", "recall 2 for ex"]);
    assert!(!late.wait.is_woken());
}

#[test]
fn guards_waiters_timeouts_and_hooks_outlast_a_change_in_the_number_of_shards() {
    let mut script = Script::default();
    let (a, b) = (script.join_cached(node(1), HOOKED), script.join(node(2)));
    [1, 1, 2, 3].into_iter().for_each(|lock| script.touch(a, lock, EX));
    let seated = script.guard(a, 1, EX);
    script.take(b, 4, EX);
    let deadline = script.world.time_at(a.client) + LEASE / 2;
    let mut impatient = script.queue(a, LocalRequest { deadline, ..wish(4, EX) });
    let patient = script.queue(a, wish(4, PR));
    [2, 3].into_iter().for_each(|lock| script.ask(b, lock, Request::new(EX).nowait()));
    let [running, failed] = [(); 2].map(|()| script.user(a, Shared::next_chore).unwrap());
    script.user(a, |it| it.finish_chore(failed, Err("the store is away")));

    script.world.setup.shards = 5;
    script.restart();
    script.wait(LEASE / 2 + FLUSH_BACKOFF_MIN);
    let answer = script.user(a, |it| it.poll(&mut impatient));
    assert!(matches!(answer, Some(Err(Error::Refused(Refusal::Timeout)))));
    script.release(b, 4);
    let reader = script.collect(a, patient);
    script.user(a, |it| it.finish_chore(running, Ok(())));
    (0..3).for_each(|_| _ = script.run_hook(a));
    assert_eq!([1, 2, 3].map(|lock| script.held(a, lock)), [Some(EX), None, None]);

    let mut closed = script.close(a);
    script.user(a, |it| [seated, reader].map(|guard| it.drop_guard(guard)));
    (0..3).for_each(|_| _ = script.run_hook(a));
    assert!(matches!(closed.poll(), Some(Ok(()))));
    assert!(script.user(a, |it| it.caches().iter().all(Part::is_drained)));
}

#[test]
fn a_recall_bars_new_readers_until_its_request_has_gone() {
    let (mut script, [a, b, _]) = cached_reader();
    let _reader = script.guard(a, 1, PR);
    script.ask(b, 1, EX);
    let asking = script.queue(a, wish(1, PR));
    script.cancel(b, 1);
    script.hears(b, &["refused 1 cancelled"]);
    assert_eq!(script.collect(a, asking).mode, PR);
}

#[test]
fn a_marked_lock_is_not_cached() {
    let (mut script, [a, b, c]) = cached_reader();
    script.take(b, 2, EX);
    script.fail(b);
    let guard = script.guard(a, 2, PR);
    assert!(guard.needs_repair);
    script.user(a, |it| it.drop_guard(guard));
    script.ask(c, 2, Request::new(EX).nowait());
    script.hears(c, &["granted 2 ex unrecovered"]);
}

#[test]
fn an_abandoning_session_sleeps_while_a_server_with_other_shards_records_its_failure() {
    let (mut script, [a, ..]) = cached_reader();
    let guard = script.guard(a, 1, PR);
    script.world.crash_server(false);
    let mut ended = Wait::new(Ok(script.user(a, |it| it.with_common(Common::abandon))));
    script.world.setup.shards = 5;
    script.world.start_server();
    script.world.disk.stalled_until = script.world.now + LEASE / 2;
    script.wait(LEASE / 4);
    assert!(ended.poll().is_none() && !script.world.shared(a.client).is_due());
    script.wait(LEASE / 2);
    assert!(matches!(ended.poll(), Some(Ok(()))));
    script.user(a, |it| it.drop_guard(guard));
}

#[test]
fn a_value_goes_to_the_server_when_the_hold_comes_down() {
    let (mut script, [a, b, _]) = cached_reader();
    let guard = script.guard(a, 1, EX);
    script.user(a, |it| it.with_cache(guard.lock, |it| it.set_value(guard.lock, [7; 32]))).unwrap();
    script.user(a, |it| it.drop_guard(guard));
    script.ask(b, 1, Request::new(PR).with_value());
    script.hears(b, &["granted 1 pr value 7"]);
}

#[test]
fn what_is_read_through_a_cell_is_invalidated_though_the_hook_has_run_before() {
    let mut script = Script::with(Setup { shards: 1, ..Setup::default() }, Record::default());
    let a = script.join_cached(node(1), CacheTerms { capacity: 1, ..HOOKED });
    [1, 2].into_iter().for_each(|lock| script.touch(a, lock, PR));
    let eviction = script.user(a, Shared::next_chore).unwrap();
    // A new user calls the eviction off.
    let asking = script.queue(a, wish(1, CR));
    script.user(a, |it| it.finish_chore(eviction, Ok(())));
    let [keeper, reader] = [script.collect(a, asking), script.guard(a, 1, PR)];
    assert!(reader.seat.is_some());
    script.user(a, |it| [reader, keeper].map(|guard| it.drop_guard(guard)));

    let b = script.join(node(2));
    script.ask(b, 1, EX);
    script.hears(b, &[]);
    assert!(matches!(script.run_hook(a), Chore::Invalidate(it) if it.lock == eviction.lock()));
    script.hears(b, &["granted 1 ex"]);
}

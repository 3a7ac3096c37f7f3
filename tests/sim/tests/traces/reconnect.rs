//! S4.

use heirlock::internals::roster::mail::Load;
use heirlock::internals::wire::{Route, Verdict};
use heirlock::{Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::Way;

#[test]
fn a_link_that_breaks_between_a_request_and_its_reply_leaves_exactly_one_hold() {
    for way in [Way::Up, Way::Down] {
        let (mut script, [a]) = story(Script::nodes);
        script.world.hold(a.client, script.shard_of(1), way, true);
        script.ask(a, 1, EX);
        script.break_link(a, 1);
        script.hears(a, &["granted 1 ex"]);
        assert_eq!(script.load().locks, 1);
        script.release(a, 1);
        assert_eq!(script.load(), Load::default());
    }
}

#[test]
fn a_lost_grant_is_repeated_ahead_of_later_waiters_with_its_recall() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, EX);
    script.ask(b, 1, PR);
    script.break_link(a, 1);
    script.hears(a, &["granted 1 ex", "recall 1 for pr"]);
    script.hears(b, &[]);
}

#[test]
fn a_waiter_keeps_its_place() {
    let (mut script, [a, b, c]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, EX);
    script.ask(c, 1, EX);
    script.break_link(b, 1);
    script.hears(b, &[]);
    script.release(a, 1);
    script.hears(b, &["granted 1 ex", "recall 1 for ex"]);
    script.hears(c, &[]);
}

#[test]
fn a_lost_release_frees_the_lock_voids_the_value_and_is_not_taken_for_a_lost_grant() {
    let (mut script, [a, keeper]) = story(Script::nodes);
    script.take(keeper, 1, NL);
    script.take(a, 1, EX);
    script.lower(a, 1, Some(EX), Release::new().value([1; 32]));
    let first = script.token(a, 1);

    script.world.hold(a.client, script.shard_of(1), Way::Up, true);
    script.release(a, 1);
    script.ask(a, 1, Request::new(EX).with_value());
    script.break_link(a, 1);
    script.hears(a, &["granted 1 ex"]);
    assert!(script.token(a, 1) > first);
}

#[test]
fn a_lost_upgrade_is_not_repeated_with_the_value_from_before_the_release_that_it_outdated() {
    let (mut script, [a]) = story(Script::nodes);
    script.take(a, 1, PW);
    script.lower(a, 1, Some(PW), Release::new().value([1; 32]));
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, Request::new(EX).with_value());
    script.lower(a, 1, None, Release::new().value([2; 32]));
    script.break_link(a, 1);
    script.hears(a, &["granted 1 ex"]);
}

#[test]
fn a_lost_settled_and_a_lost_done_are_sent_again() {
    let (mut script, [p, b, c]) = story(Script::trio_after_failure);
    script.inherit(b, p, 1);
    script.ask(c, 1, EX);
    for route in [Route::Control, script.shard_of(1)] {
        script.world.hold(b.client, route, Way::Up, true);
    }
    script.settle(b, p, 1);
    script.conclude(b, p, Verdict::Done);
    // Nobody is told of the break: the probes find it.
    script.wait(2 * LEASE);
    script.hears(b, &["node 1 failed", "done"]);
    script.hears(c, &["granted 1 ex"]);
}

#[test]
fn silent_connections_are_replaced_within_a_lease_and_without_jeopardy() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    let token = script.token(a, 1);
    script.world.threads().for_each(|route| script.world.reset(a.client, route, &[]));
    script.ask(b, 1, EX);
    script.wait(LEASE * 3 / 4);
    script.hears(a, &["recall 1 for ex"]);
    script.wait(5 * LEASE);
    script.hears(a, &[]);
    assert_eq!(script.token(a, 1), token);
}

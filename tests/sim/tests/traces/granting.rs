//! G1 to G8.

use std::time::Duration;

use heirlock::internals::roster::mail::Load;
use heirlock::{Release, Request};
use heirlock_sim::script::*;
use heirlock_sim::world::Way;

#[test]
fn g3_between_cw_and_pr_the_holder_stops_believing_in_cw_first() {
    let (mut script, [a, d]) = story(Script::nodes);
    script.take(a, 1, CW);
    script.ask(d, 1, PR);
    script.hears(a, &["recall 1 for pr"]);

    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, PR);
    script.hears(d, &["granted 1 pr"]);
    assert_eq!(script.act(a, |it| it.held(1.into(), None)).unwrap().mode, CR);

    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.hears(a, &["granted 1 pr"]);
}

#[test]
fn g3_the_second_of_two_upgrades_is_a_deadlock_and_keeps_its_hold() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.take(b, 1, PR);
    script.ask(a, 1, EX);
    script.ask(b, 1, EX);
    script.hears(b, &["recall 1 for ex", "refused 1 deadlock"]);
    script.hears(a, &[]);
    script.release(b, 1);
    script.hears(a, &["granted 1 ex"]);
}

#[test]
fn g4_holders_that_rotate_through_pw_do_not_starve_a_waiter_behind_them() {
    let (mut script, [a, b, c, waiter]) = story(Script::nodes);
    [a, b, c].into_iter().for_each(|holder| script.take(holder, 1, CR));
    script.take(a, 1, PW);
    script.ask(b, 1, PW);
    script.hears(a, &["recall 1 for pw"]);

    // It is never the head, and still every holder is recalled for it.
    script.ask(waiter, 1, EX);
    [a, b, c].into_iter().for_each(|holder| script.hears(holder, &["recall 1 for ex"]));
    script.release(a, 1);
    script.release(c, 1);
    script.hears(b, &["granted 1 pw"]);
    script.release(b, 1);
    script.hears(waiter, &["granted 1 ex"]);
}

#[test]
fn g5_nowait_is_refused_and_still_recalls() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, Request::new(PR).nowait());
    script.hears(b, &["refused 1 would-block"]);
    script.hears(a, &["recall 1 for pr"]);
}

#[test]
fn g5_a_timeout_removes_the_request() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, EX);
    script.ask(b, 1, Request::new(EX).timeout(Duration::from_millis(100)));
    script.wait(Duration::from_millis(80));
    script.hears(b, &[]);
    script.wait(Duration::from_millis(20));
    script.hears(b, &["refused 1 timeout"]);
    assert_eq!(script.load().waiters, 0);
}

#[test]
fn g5_an_acquire_dropped_at_any_point_leaves_nothing_held() {
    for held in [None, Some(Way::Up), Some(Way::Down)] {
        for link_breaks in [false, true] {
            let (mut script, [a, holder]) = story(Script::nodes);
            match held {
                Some(way) => script.world.hold(a.client, script.shard_of(1), way, true),
                None => script.take(holder, 1, EX),
            }
            script.ask(a, 1, EX);
            script.cancel(a, 1);
            match held {
                _ if link_breaks => script.break_link(a, 1),
                Some(way) => script.world.hold(a.client, script.shard_of(1), way, false),
                None => {}
            }
            script.hears(a, &["refused 1 cancelled"]);
            let locks = usize::from(held.is_none());
            let expected = Load { locks, waiters: 0, marks: 0 };
            assert_eq!(script.load(), expected, "{held:?} {link_breaks}");
        }
    }
}

#[test]
fn g5_a_cancelled_upgrade_that_won_the_race_goes_back_to_the_old_mode() {
    let (mut script, [a, b]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, EX);
    script.cancel(a, 1);
    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.hears(a, &["refused 1 cancelled"]);
    script.take(b, 1, PR);
    script.release(a, 1);
    script.take(b, 1, EX);
}

#[test]
fn g7_a_value_is_invalid_until_written_and_after_its_writer_fails() {
    let (mut script, [keeper, writer]) = story(Script::writing_through);
    script.ask(keeper, 1, Request::new(NL).with_value());
    script.hears(keeper, &["granted 1 nl"]);
    script.take(writer, 1, EX);
    script.lower(writer, 1, None, Release::new().value([7; 32]));
    script.ask(writer, 1, Request::new(EX).with_value());
    script.hears(writer, &["granted 1 ex value 7"]);

    script.fail(writer);
    script.ask(keeper, 1, Request::new(PR).with_value());
    script.hears(keeper, &["granted 1 pr"]);
}

#[test]
fn g8_a_release_that_an_upgrade_has_outdated_is_ignored() {
    let (mut script, [a, d]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, EX);
    script.lower(a, 1, None, Release::new().confirm(0));
    script.ask(d, 1, EX);
    script.hears(d, &[]);

    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.hears(a, &["released 1", "granted 1 ex", "recall 1 for ex"]);
    script.release(a, 1);
    script.hears(d, &["granted 1 ex"]);
}

#[test]
fn g8_the_value_of_an_outdated_release_is_written_all_the_same() {
    let (mut script, [a, d]) = story(Script::nodes);
    script.take(d, 1, NL);
    script.take(a, 1, PW);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, EX);
    script.lower(a, 1, None, Release::new().value([5; 32]));
    script.cancel(a, 1);
    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.ask(d, 1, Request::new(PR).with_value());
    script.hears(d, &["granted 1 pr value 5"]);
}

#[test]
fn g8_a_recall_answered_by_an_outdated_release_comes_again() {
    let (mut script, [a, d]) = story(Script::nodes);
    script.take(a, 1, PR);
    script.ask(d, 1, EX);
    script.hears(a, &["recall 1 for ex"]);
    script.world.hold(a.client, script.shard_of(1), Way::Down, true);
    script.ask(a, 1, EX);
    script.release(a, 1);
    script.world.hold(a.client, script.shard_of(1), Way::Down, false);
    script.hears(a, &["granted 1 ex", "recall 1 for ex"]);
}

#[test]
fn g4_a_new_holder_hears_of_each_mode_that_it_blocks() {
    let (mut script, [a, b, c, d]) = story(Script::nodes);
    script.take(a, 1, EX);
    [(b, EX), (c, PR), (d, EX)].into_iter().for_each(|(life, mode)| script.ask(life, 1, mode));
    script.release(a, 1);
    let mut heard = script.take_heard(b.client);
    heard.sort();
    assert_eq!(heard, ["granted 1 ex", "recall 1 for ex", "recall 1 for pr"]);
}

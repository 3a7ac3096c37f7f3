//! Holds a real shard against a plain model of the rules, over seeded random histories.
//!
//! `HEIRLOCK_SEED=17` replays one history, and `HEIRLOCK_SEEDS=100000` runs that many.
#![cfg(feature = "server")]

mod bytes;
mod driver;
mod failures;
mod lock;
mod model;
mod standby;
mod steps;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use heirlock::internals::shard::RecoveryScope;

use driver::Driver;
use steps::{Pace, Player};

const STEPS: usize = 400;

/// Agreement means little unless the histories get this far.
const RARE_PATHS: [&str; 33] = [
    "would-block",
    "deadlock",
    "cancelled",
    "not-backup",
    "not-held",
    "too-late",
    "between PR and CW",
    "upgrade passes a waiter",
    "recall outlasts an upgrade",
    "weaker recall follows",
    "wait ends",
    "wait is held back",
    "recall comes again",
    "outdated token",
    "value is read",
    "failure voids a value",
    "write-through failure",
    "no second mark",
    "unrecovered grant",
    "claim in time",
    "late claim",
    "claim is repeated",
    "claim beside an older mark",
    "claim in a reprieve",
    "claim after an unsettled release",
    "waiting claim is answered",
    "heir is recalled",
    "heir settles",
    "application settles",
    "done clears a mark",
    "operator clears a mark",
    "mark turns firm",
    "standby is in step",
];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

fn check(pace: Pace, histories: u64, also_reaching: &[&str]) {
    let replayed = setting("HEIRLOCK_SEED");
    let all = 0..setting("HEIRLOCK_SEEDS").unwrap_or(0).max(histories);
    let mut reached = BTreeSet::new();
    for seed in replayed.map_or(all, |seed| seed..seed + 1) {
        let scope = if seed % 4 == 3 { RecoveryScope::Shard } else { RecoveryScope::Held };
        let mut driver = Driver::new(scope, seed);
        let play = || Player::new(&mut driver, seed).play(pace, STEPS);
        if catch_unwind(AssertUnwindSafe(play)).is_err() {
            let (steps, locks) = (driver.steps.join("\n"), driver.model.locks);
            panic!("{steps}\nthe model: {locks:?}\n{pace:?}, {scope:?}: HEIRLOCK_SEED={seed}");
        }
        reached.extend(driver.model.world.reached);
    }
    // In a crowd, a failure seldom meets its backup.
    for path in RARE_PATHS.iter().filter(|_| pace != Pace::Crowded).chain(also_reaching) {
        assert!(replayed.is_some() || reached.contains(path), "no history reached {path:?}");
    }
}

#[test]
fn a_shard_that_is_up_to_date_agrees_with_the_model() {
    check(Pace::Eager, 400, &["claim waits for an earlier life"]);
}

#[test]
fn a_shard_that_is_behind_with_the_news_agrees_with_the_model() {
    check(Pace::Withheld, 600, &["request meets a lock before the sweep"]);
}

#[test]
fn a_shard_in_the_middle_of_a_sweep_agrees_with_the_model() {
    check(Pace::Padded, 80, &["pass is left half done"]);
}

#[test]
fn a_shard_with_many_holders_and_waiters_agrees_with_the_model() {
    check(Pace::Crowded, 150, &["dozen holders", "dozen waiters"]);
}

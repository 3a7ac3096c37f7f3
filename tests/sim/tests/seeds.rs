//! The simulator itself: it repeats, it reaches the rare paths, and it notices a broken duty.

use heirlock_sim::{Invariant, Path, Scenario, Tally, simulate};

#[test]
fn a_seed_replays_exactly_with_or_without_its_trace() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| simulate(Scenario::draw(seed), true));
        assert!(first.trace.lines().count() > 100 && first.trace == second.trace, "seed {seed}");
        assert_eq!(simulate(Scenario::draw(seed), false).tally, first.tally, "seed {seed}");
    }
}

#[test]
fn the_first_seeds_are_clean_and_reach_every_path() {
    let mut tally = Tally::default();
    let has_all = |tally: &Tally| {
        Path::ALL.iter().all(|&(path, _)| tally.count(path) > 0 || path.needs_ranges())
    };
    // The rarest path comes about once in several hundred seeds.
    for seed in 0..5000 {
        if seed >= 1000 && has_all(&tally) {
            break;
        }
        let outcome = simulate(Scenario::draw(seed), false);
        assert_eq!(outcome.result, Ok(()), "seed {seed}");
        tally.add(&outcome.tally);
    }
    assert!(has_all(&tally), "{tally}");
}

#[test]
fn the_first_seeds_with_ranges_are_clean_and_reach_their_paths() {
    use Path::*;
    let shared =
        [Inherited, BlindClaim, LateClaim, TooLate, Fenced, SavedTable, StandbyTable, Restored];
    let is_due = |path: &Path| path.needs_ranges() || shared.contains(path);
    let mut tally = Tally::default();
    let has_all =
        |tally: &Tally| Path::ALL.iter().all(|it| !is_due(&it.0) || tally.count(it.0) > 0);
    for seed in 0..3000 {
        if seed >= 100 && has_all(&tally) {
            break;
        }
        let outcome = simulate(Scenario::draw(seed).with_ranges(), false);
        assert_eq!(outcome.result, Ok(()), "seed {seed}");
        tally.add(&outcome.tally);
    }
    assert!(has_all(&tally), "{tally}");
}

fn first_loss_among_lingering_nodes(careless_backups: bool, seeds: u64) -> Option<Invariant> {
    (0..seeds).find_map(|seed| {
        let mut scenario = Scenario::draw(seed).with_lingering_nodes();
        scenario.careless_backups = careless_backups;
        let violation = simulate(scenario, false).result.err()?;
        println!("seed {seed}: {violation:?}");
        Some(violation.invariant)
    })
}

#[test]
fn a_primary_that_outlives_its_failure_loses_nothing() {
    assert_eq!(first_loss_among_lingering_nodes(false, 1000), None);
}

/// It claims v1, accepts v2 from a primary that was only paused, and flushes v1.
#[test]
fn a_backup_that_accepts_copies_after_its_first_claim_loses_data() {
    assert_eq!(first_loss_among_lingering_nodes(true, 5000), Some(Invariant::Data));
}

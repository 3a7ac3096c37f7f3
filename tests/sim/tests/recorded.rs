//! The record at its limits: a million marks, and thousands of temporary nodes' failures (R4).

use std::collections::BTreeSet;
use std::time::Duration;

use heirlock::internals::model::limits::{
    FAILURES_PER_KEY_MAX, MARK_PAGES_PER_WRITE_MAX, MARK_REWRITES_PER_SECOND, RECORDED_MARKS_MAX,
    TEMPORARY_FAILURES_KEPT,
};
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::{Backup, Config, Release};
use heirlock_sim::script::*;
use heirlock_sim::world::Trace;

const WRITE_TIME: Duration = Duration::from_millis(10);

fn quiet() -> Script {
    let mut script = Script::default();
    script.world.trace = Trace::new(false);
    script
}

fn abandon(script: &mut Script, life: Life) {
    script.act(life, |it| it.abandon());
}

/// Waits, and says how many marks were in the pages that were written meanwhile.
fn count_written(script: &mut Script, duration: Duration) -> usize {
    let (until, mut written) = (script.world.now + duration, 0);
    while script.world.now < until {
        let before = script.world.disk.record.marks.clone();
        let before = BTreeSet::from_iter(before.iter().map(|page| page.version));
        script.wait(script.world.setup.write_time);
        let pages = script.world.disk.record.marks.iter();
        let new = pages.filter(|page| !page.marks.is_empty() && !before.contains(&page.version));
        assert!(new.clone().count() <= MARK_PAGES_PER_WRITE_MAX);
        written += new.map(|page| page.marks.len()).sum::<usize>();
    }
    written
}

#[test]
fn marks_up_to_the_cap_are_written_within_a_second_and_beyond_it_knowledge_is_lost() {
    let mut script = quiet();
    let [first, second, third, asker] = script.nodes();
    script.take_many(first, RECORDED_MARKS_MAX as u64, EX);
    let beyond = RECORDED_MARKS_MAX as u64;
    script.take(second, beyond, EX);
    script.take(third, beyond + 1, EX);
    script.world.setup.write_time = WRITE_TIME;
    abandon(&mut script, first);
    count_written(&mut script, Duration::from_secs(1));
    assert!(script.world.disk.record.recoveries[0].complete);

    [second, third].into_iter().for_each(|life| abandon(&mut script, life));
    script.wait(10 * WRITE_TIME);
    // A mark that has been repaired is no longer missing.
    script.ask(asker, beyond + 1, EX);
    script.lower(asker, beyond + 1, None, Release::new().settled());
    script.wait(10 * WRITE_TIME);
    script.restart();
    script.ask(asker, beyond - 1, EX);
    let last = format!("granted {} ex unrecovered", beyond - 1);
    let repaired = format!("granted {} ex unrecovered", beyond + 1);
    script.hears(asker, &[&repaired, "knowledge of node 2 lost", &last]);
    assert_eq!(script.load().marks, RECORDED_MARKS_MAX);
}

#[test]
fn a_crash_between_the_parts_loses_knowledge_and_keeps_the_marks_so_far() {
    let mut script = quiet();
    let [writer, asker] = script.nodes();
    script.take_many(writer, 40_000, EX);
    // So slow that the shards have reported everything long before it is written.
    script.world.setup.write_time = 10 * WRITE_TIME;
    abandon(&mut script, writer);
    let mut written = 0;
    while written < 10_000 {
        script.wait(WRITE_TIME);
        written = script.world.disk.record.marks.iter().map(|page| page.marks.len()).sum();
    }
    script.restart();
    script.hears(asker, &["knowledge of node 1 lost"]);
    assert!(written < 40_000 && script.load().marks == written, "{written}");
}

#[test]
fn repairing_locks_one_by_one_does_not_write_a_page_for_each() {
    let mut script = quiet();
    let [writer, repairer] = script.nodes();
    script.take_many(writer, 10_000, EX);
    script.fail(writer);
    let (started, mut written) = (script.world.now, 0);
    for lock in (0..10_000).step_by(50) {
        script.ask(repairer, lock, EX);
        let settled = Release::new().settled();
        script.act(repairer, |it| it.lower(lock.into(), None, settled)).unwrap();
        written += count_written(&mut script, Duration::from_millis(5));
    }
    let allowed = (script.world.now - started).as_secs_f64() * f64::from(MARK_REWRITES_PER_SECOND);
    assert!(written <= allowed as usize + 4096, "{written}");
    script.wait(Duration::from_secs(2 * 10_000) / MARK_REWRITES_PER_SECOND);
    script.restart();
    assert_eq!(script.load().marks, 9800);
}

#[test]
fn temporary_nodes_may_fail_without_end_and_each_mark_stays() {
    const FAILURES: usize = FAILURES_PER_KEY_MAX + 100;
    let mut script = quiet();
    let [asker] = script.nodes();
    for lock in 0..FAILURES as u64 {
        // Some name a backup that never comes.
        let backup = if lock % 1000 == 7 { Backup::Node(9) } else { Backup::None };
        let life = script.join(Config::new("").lease(LEASE).backup(backup));
        script.take(life, lock, EX);
        abandon(&mut script, life);
        if lock == 2000 {
            script.wait(LEASE);
            script.restart();
        }
    }
    script.wait(PERIOD + LEASE);
    assert_eq!(script.world.disk.record.recoveries.len(), TEMPORARY_FAILURES_KEPT);
    script.restart();
    assert_eq!(script.load().marks, FAILURES);
    for lock in [0, 1, 7, 1007, FAILURES as u64 - 1] {
        script.ask(asker, lock, EX);
        script.hears(asker, &[&format!("granted {lock} ex unrecovered")]);
    }

    for lock in 0..FAILURES as u64 {
        let route = script.shard_of(lock);
        script.world.order(route, Query::ClearMarks { lock: Text(lock.into()) });
        script.wait(Duration::from_micros(100));
    }
    script.wait(LEASE);
    assert_eq!(script.world.disk.record.recoveries, []);
}

#[test]
fn lost_knowledge_outlasts_the_merging_of_its_failure() {
    let mut script = quiet();
    let fail_one = |script: &mut Script, lock| {
        let life = script.join(Config::new("").lease(LEASE));
        script.ask(life, lock, EX);
        abandon(script, life);
    };
    fail_one(&mut script, 0);
    let unseen = script.join(Config::new("").lease(LEASE));
    script.crash(unseen);
    script.restart();
    script.wait(LEASE);
    (1..=TEMPORARY_FAILURES_KEPT as u64).for_each(|lock| fail_one(&mut script, lock));
    script.wait(LEASE);
    let recoveries = &script.world.disk.record.recoveries;
    assert!(recoveries.iter().all(|it| it.session != unseen.session));
    assert_eq!(recoveries.iter().filter(|it| it.lost).count(), 1);
}

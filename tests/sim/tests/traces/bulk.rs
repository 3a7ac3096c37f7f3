//! However much a client has, it does a bounded amount between two looks at its heartbeat, and
//! remembers a bounded amount.

use heirlock::LockId;
use heirlock::internals::client::core::{CacheTerms, Common};
use heirlock::internals::model::limits::{DRIVER_SLICE, UNSETTLED_REVIEW_MIN};
use heirlock::internals::record::Record;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::internals::wire::{Route, Verdict};
use heirlock_sim::script::*;
use heirlock_sim::world::{Happened, Setup, Wait};

const LOCKS: usize = 20 * DRIVER_SLICE;

fn with_shards(shards: usize) -> Script {
    Script::with(Setup { shards, ..Setup::default() }, Record::default())
}

/// A node with all the locks in EX, idle in its cache.
fn hoarder(script: &mut Script) -> Life {
    let a = script.join_cached(node(1), CacheTerms { capacity: LOCKS, ..PLAIN });
    let locks = 0..LOCKS as u64;
    let askings = script.user(a, |it| Vec::from_iter(locks.map(|lock| it.ask(wish(lock, EX)))));
    script.user(a, |shared| {
        for mut asking in askings {
            let guard = shared.poll(&mut asking).unwrap().unwrap();
            shared.drop_guard(guard);
        }
    });
    a
}

fn holds(script: &Script, life: Life) -> usize {
    (0..LOCKS as u64).filter_map(|lock| script.held(life, lock)).count()
}

/// Runs a close that has begun, and says how many locks went in its longest turn.
fn most_released_in_a_turn(script: &mut Script, life: Life) -> usize {
    let (mut left, mut most, limit) = (LOCKS, 0, script.world.now + LEASE);
    loop {
        script.world.flush(life.client);
        let now_left = holds(script, life);
        most = most.max(std::mem::replace(&mut left, now_left) - now_left);
        if left == 0 {
            return most;
        }
        while !matches!(script.world.step(limit).expect("it hangs"), Happened::Turn(_)) {}
    }
}

#[test]
fn a_close_releases_a_slice_in_each_turn() {
    let mut script = with_shards(1);
    let [a] = script.nodes();
    script.take_many(a, LOCKS as u64, EX);
    script.world.machine(a.client).close().unwrap();
    assert!(most_released_in_a_turn(&mut script, a) <= DRIVER_SLICE);
    script.hears(a, &["closed"]);

    let a = hoarder(&mut script);
    let mut closed = Wait::new(Ok(script.world.shared(a.client).with_common(Common::close)));
    assert!(most_released_in_a_turn(&mut script, a) <= DRIVER_SLICE);
    assert_eq!(script.load(), Default::default());
    assert!(matches!(closed.poll(), Some(Ok(()))));
}

#[test]
fn resharding_sees_to_the_heartbeat_after_each_slice_and_passes_over_the_locks_once() {
    for (before, after) in [(1, 64), (3, 1)] {
        let mut script = with_shards(before);
        let a = hoarder(&mut script);
        script.world.shared(a.client).keep_alives = 0;
        script.world.setup.shards = after;
        script.restart();
        // Each lock has an entry in the cache and one in the lane.
        let (slices, keep_alives) =
            (2 * LOCKS / DRIVER_SLICE, script.world.shared(a.client).keep_alives);
        assert!((slices - 2 * before..=slices).contains(&keep_alives), "{keep_alives}");
        assert_eq!((holds(&script, a), script.load().locks), (LOCKS, LOCKS));
        assert!(script.world.is_valid(a.client));
    }
}

#[test]
fn a_restatement_goes_in_slices() {
    let mut script = with_shards(1);
    let a = hoarder(&mut script);
    let all_at_once = script.world.take_largest_write(a.client);
    script.restart();
    assert_eq!(script.load().locks, LOCKS);
    assert!(script.world.take_largest_write(a.client) < all_at_once / 2);
}

#[test]
fn three_silent_servers_leave_time_for_the_fourth() {
    for lease in [LEASE, 60 * LEASE] {
        let mut script = Script::default();
        let client = script.world.start_client_of([7, 8, 9, 0], node(1).lease(lease), None);
        script.wait(5 * LEASE);
        let a = script.joined(client);
        script.take(a, 1, EX);
    }
}

#[test]
fn a_backup_forgets_the_marks_that_it_left_once_they_are_cleared_and_no_others() {
    let mut script = with_shards(1);
    let backup = script.join(node(2));
    for lock in 0..3 * UNSETTLED_REVIEW_MIN as u64 {
        let failed = script.join(primary(1, 2));
        script.take(failed, lock, EX);
        script.act(failed, |it| it.abandon());
        script.take_heard(backup.client);
        script.inherit(backup, failed, lock);
        script.conclude(backup, failed, Verdict::Done);
        script.release_unsettled(backup, failed, lock);
        if lock > 0 {
            let clear = Query::ClearMarks { lock: Text(LockId::from(lock)) };
            assert!(script.world.order(Route::Shard(0), clear));
        }
        script.take_heard(backup.client);
        script.crash(failed);
    }
    let start = script.world.trace.text().len();
    script.break_link(backup, 0);
    script.take_heard(backup.client);
    let declared = Vec::from_iter(script.world.trace.text()[start..].split("Unsettled(").skip(1));
    assert!(declared.len() <= UNSETTLED_REVIEW_MIN, "{}", declared.len());
    let [marked] = &script.world.disk.record.recoveries[..] else { panic!("one has a mark") };
    assert!(declared[0].starts_with(&format!("{:?})", marked.session)));
}

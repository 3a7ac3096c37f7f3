//! A million holds across restarts. It has a process to itself, because it measures memory.

use heirlock::internals::wire::Route;
use heirlock_sim::script::*;
use heirlock_sim::world::Trace;

const LOCKS: usize = 1_000_000;

fn resident_pages() -> usize {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn they_are_restated_in_bounded_memory_though_the_server_dies_again_halfway() {
    let mut script = Script::default();
    script.world.trace = Trace::new(false);
    let [a, b] = script.nodes();
    script.take_many(a, LOCKS as u64, PR);

    let resident = [1, 2, 3, 4].map(|round| {
        script.world.crash_server(false);
        script.world.start_server();
        script.world.pause_thread(Route::Shard(1), LEASE);
        assert!((LOCKS / 3..2 * LOCKS / 3).contains(&script.load().locks));
        script.restart();
        assert_eq!(script.load().locks, LOCKS);
        script.take(b, round, PR);
        resident_pages()
    });
    assert!(resident[3] < resident[0] * 5 / 4, "{resident:?}");
}

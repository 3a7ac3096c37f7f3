// Byte ranges and several locks at once. Played with blocking calls, then through a queue.
#include "harness.h"

#include <pthread.h>
#include <unistd.h>

enum { PR = HEIRLOCK_MODE_PR, EX = HEIRLOCK_MODE_EX, EXACT = HEIRLOCK_LOCK_EXACT };
enum { OURS = 1, THEIRS };

#define END HEIRLOCK_TO_END
#define BYTES(start, end) ((heirlock_range){start, end})

static heirlock_client *ours, *theirs;

static bool is(heirlock_range range, uint64_t start, uint64_t end) { return range.start == start && range.end == end; }

static heirlock_range range_of(const heirlock_guard *guard) {
    heirlock_range range;
    OK(heirlock_guard_range(guard, &range));
    return range;
}

static heirlock_guard *take_exactly(heirlock_client *client, heirlock_range range, heirlock_mode mode) {
    heirlock_guard *guard;
    OK(CALL(heirlock_lock_range, client, lock, range, mode, EXACT, HEIRLOCK_FOREVER, &guard));
    return guard;
}

static heirlock_result try_theirs(heirlock_range range, heirlock_mode mode) {
    heirlock_guard *guard;
    heirlock_result result = CALL(heirlock_lock_range, theirs, lock, range, mode, EXACT, HEIRLOCK_NOWAIT, &guard);
    if (guard) OK(heirlock_guard_release(guard));
    return result;
}

static heirlock_range sole_hold(heirlock_lock_id of) {
    heirlock_lock_state state;
    OK(CALL(heirlock_inspect, theirs, of, &state));
    CHECK(state.holder_count == 1 && state.holders_listed == 1 && state.waiters_listed == 0);
    return state.holders[0].range;
}

// Another lock of this test's own.
static heirlock_lock_id other(uint64_t index) { return heirlock_lock_id_pair(index, lock.low); }

static void free_all(heirlock_guard **guards, int count) {
    while (count--) heirlock_guard_free(guards[count]);
}

static void only_overlapping_ranges_conflict(void) {
    heirlock_guard *low = take_exactly(ours, BYTES(0, 100), EX), *high = take_exactly(theirs, BYTES(100, END), EX);
    CHECK(is(range_of(low), 0, 100) && is(range_of(high), 100, END));
    heirlock_guard *guard;
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_lock_range, ours, lock, BYTES(100, 101), PR, 0, 1, &guard));
    CHECK(!guard);
    OK(CALL(heirlock_guard_release, high));

    operation unwanted = {0}, request = {0};
    OK(heirlock_lock_range_async(theirs, lock, BYTES(99, 200), EX, EXACT, HEIRLOCK_FOREVER, &guard, queue, &request));
    OK(CALL(heirlock_guard_await_recall, low));
    heirlock_lock_state state;
    OK(CALL(heirlock_inspect, theirs, lock, &state));
    CHECK(state.waiter_count == 1 && is(state.waiters[0].range, 99, 200));
    OK(heirlock_lock_range_async(theirs, lock, BYTES(0, 1), EX, EXACT, HEIRLOCK_FOREVER, &high, queue, &unwanted));
    cancel(&unwanted);
    heirlock_guard_free(low);
    OK(await(&request));
    CHECK(!high && is(range_of(guard), 99, 200));
    heirlock_guard_free(guard);

    guard = take(ours, lock, EX);
    CHECK(is(range_of(guard), 0, END));
    heirlock_guard_free(guard);
}

static void a_hold_grows_unless_it_is_exact(void) {
    heirlock_guard *guards[4];
    guards[0] = take_exactly(ours, BYTES(10, 20), EX);
    OK(CALL(heirlock_lock_range, ours, other(1), BYTES(10, 20), EX, 0, HEIRLOCK_FOREVER, &guards[1]));
    OK(CALL(heirlock_lock_all, ours, (&(heirlock_wanted){other(2), {10, 20}, EX}), 1, EXACT, HEIRLOCK_FOREVER, &guards[2]));
    OK(CALL(heirlock_lock_all, ours, (&(heirlock_wanted){other(3), {10, 20}, EX}), 1, 0, HEIRLOCK_FOREVER, &guards[3]));
    for (int index = 0; index < 4; index++) {
        CHECK(is(range_of(guards[index]), 10, 20));
        CHECK(index % 2 ? is(sole_hold(other(index)), 0, END) : is(sole_hold(other(index)), 10, 20));
    }
    free_all(guards, 4);
}

static void a_list_of_holders_says_where_it_stops(void) {
    enum { HOLDS = 101 };
    heirlock_guard *guards[HOLDS];
    for (int index = 0; index < HOLDS; index++) guards[index] = take_exactly(ours, BYTES(2 * index, 2 * index + 1), EX);
    heirlock_lock_state state;
    OK(CALL(heirlock_inspect, theirs, lock, &state));
    CHECK(state.holder_count == HOLDS && state.holders_listed == 100 && state.holders[99].mode == EX);
    free_all(guards, HOLDS);
}

static void the_parts_of_a_guard_go_their_own_ways(void) {
    heirlock_guard *low = take(ours, lock, EX), *middle, *high;
    OK(heirlock_guard_split(low, 100, &middle));
    OK(heirlock_guard_split(middle, 200, &high));
    CHECK(is(range_of(low), 0, 100) && is(range_of(middle), 100, 200) && is(range_of(high), 200, END));
    CHECK(heirlock_guard_token(high) == heirlock_guard_token(low));
    OK(CALL(heirlock_guard_release, middle));
    OK(CALL(heirlock_guard_downgrade_confirmed, high, PR));
    OK(try_theirs(BYTES(100, 200), EX));
    OK(try_theirs(BYTES(100, END), PR));
    OK(CALL(heirlock_guard_upgrade, high, EX, HEIRLOCK_FOREVER));
    EXPECT(HEIRLOCK_WOULD_BLOCK, try_theirs(BYTES(200, 201), PR));
    EXPECT(HEIRLOCK_WOULD_BLOCK, try_theirs(BYTES(99, 100), PR));
    heirlock_guard_free(low);
    heirlock_guard_free(high);
}

// The hooks' ranges go through a pipe, in their order.
static int calls[2];

static int record(void *unused, const heirlock_hold *hold) {
    heirlock_range range;
    CHECK(!unused && hold->lock.low == lock.low);
    OK(heirlock_hook_range(&range));
    CHECK(write(calls[1], &range, sizeof range) == sizeof range);
    return 0;
}

static void record_deferred(void *unused, const heirlock_hold *hold, heirlock_flush *flush) {
    OK(heirlock_flush_finish(flush, record(unused, hold)));
}

static heirlock_range next_call(void) {
    heirlock_range range;
    CHECK(read(calls[0], &range, sizeof range) == sizeof range);
    return range;
}

static void hooks_learn_their_bytes(void) {
    heirlock_options options = options_for(0, 0);
    if (use_queue) options.on_flush_deferred = record_deferred;
    else options.on_flush = record;
    options.on_invalidate = record;
    heirlock_client *client = join_with(&options);
    heirlock_guard *low = take_exactly(client, BYTES(10, 30), EX), *high;
    OK(heirlock_guard_split(low, 20, &high));
    heirlock_guard_free(high);
    OK(heirlock_guard_release(take_exactly(theirs, BYTES(20, 30), PR)));
    CHECK(is(next_call(), 20, 30));
    OK(heirlock_guard_release(take_exactly(theirs, BYTES(20, 30), EX)));
    CHECK(is(next_call(), 20, 30));
    OK(CALL(heirlock_guard_release, low));
    CHECK(is(next_call(), 10, 20) && is(next_call(), 10, 20));
    leave(client);
}

// A session that has failed with 10..20 and 30..40 dirty.
static uint64_t fail_a_writer(heirlock_backup backup) {
    heirlock_client *writer = join(0, backup);
    uint64_t session = heirlock_client_session(writer);
    heirlock_guard_free(take_exactly(writer, BYTES(10, 20), EX));
    heirlock_guard_free(take_exactly(writer, BYTES(30, 40), EX));
    OK(CALL(heirlock_abandon, writer));
    heirlock_client_free(writer);
    return session;
}

// Earlier failures that have left marks are told again to a new session.
static heirlock_notice await_failure(uint64_t session) {
    heirlock_notice notice;
    do notice = await_notice(ours, HEIRLOCK_NOTICE_NODE_FAILED);
    while (notice.session != session);
    return notice;
}

static void a_failure_marks_only_the_dirty_bytes(void) {
    fail_a_writer(HEIRLOCK_BACKUP_NONE);
    OK(CALL(heirlock_guard_release, take_exactly(ours, BYTES(20, 30), EX)));
    heirlock_guard *guard, *rest;
    EXPECT(HEIRLOCK_UNRECOVERED, CALL(heirlock_lock_range, ours, lock, BYTES(15, 50), EX, 0, HEIRLOCK_FOREVER, &guard));
    heirlock_range marked[2] = {{0, 0}, {7, 7}};
    size_t count;
    OK(heirlock_guard_unrecovered_ranges(guard, NULL, 0, &count));
    CHECK(count == 2);
    OK(heirlock_guard_unrecovered_ranges(guard, marked, 1, &count));
    CHECK(count == 2 && is(marked[0], 15, 20) && is(marked[1], 7, 7));
    OK(heirlock_guard_split(guard, 25, &rest));
    OK(heirlock_guard_settle(guard));
    OK(heirlock_guard_unrecovered_ranges(guard, marked, 2, &count));
    CHECK(count == 0);
    OK(CALL(heirlock_guard_release, guard));
    OK(CALL(heirlock_guard_release, rest));

    heirlock_wanted wanted[] = {{other(1), {0, END}, EX}, {lock, {0, END}, EX}};
    heirlock_guard *guards[2];
    EXPECT(HEIRLOCK_UNRECOVERED, CALL(heirlock_lock_all, theirs, wanted, 2, 0, HEIRLOCK_FOREVER, guards));
    CHECK(describe(guards[0]).flags == 0 && describe(guards[1]).flags == HEIRLOCK_HOLD_UNRECOVERED);
    OK(heirlock_guard_unrecovered_ranges(guards[1], marked, 2, &count));
    CHECK(count == 2 && is(marked[0], 10, 15) && is(marked[1], 30, 40));
    free_all(guards, 2);
}

static void a_backup_inherits_the_bytes_that_it_claims(void) {
    uint64_t session = fail_a_writer(OURS);
    heirlock_notice notice = await_failure(session);
    CHECK(is(heirlock_notice_range(&notice), 0, 0));
    heirlock_lock_id locks[] = {lock, lock, lock};
    heirlock_range claimed[] = {{0, 35}, {35, 50}, {50, END}}, got[2];
    heirlock_inherited *heirs[3];
    heirlock_result results[3];
    size_t count;
    OK(CALL(heirlock_claim_ranges, ours, session, locks, claimed, 3, heirs, results));
    CHECK(results[0] == HEIRLOCK_OK && results[1] == HEIRLOCK_OK && results[2] == HEIRLOCK_NOT_HELD && !heirs[2]);
    OK(CALL(heirlock_claim_ranges, ours, session, &lock, &BYTES(30, 40), 1, &heirs[2], &results[2]));
    CHECK(results[2] == HEIRLOCK_OVERLAP && !heirs[2]);
    OK(heirlock_inherited_ranges(heirs[0], got, 2, &count));
    CHECK(count == 2 && is(got[0], 10, 20) && is(got[1], 30, 35));
    OK(heirlock_inherited_too_late(heirs[0], got, 2, &count));
    CHECK(count == 0);
    OK(CALL(heirlock_done, ours, session));

    heirlock_guard *guard;
    operation request = {0};
    OK(heirlock_lock_range_async(theirs, lock, BYTES(36, 60), PR, EXACT, HEIRLOCK_FOREVER, &guard, queue, &request));
    notice = await_notice(ours, HEIRLOCK_NOTICE_INHERITED_RECALLED);
    CHECK(notice.lock.low == lock.low && is(heirlock_notice_range(&notice), 36, 40));
    OK(CALL(heirlock_inherited_release_settled, heirs[1]));
    OK(await(&request));
    heirlock_guard_free(guard);
    OK(CALL(heirlock_inherited_release_settled, heirs[0]));
}

static void a_late_claim_learns_what_was_handed_on(void) {
    uint64_t session = fail_a_writer(OURS);
    await_failure(session);
    OK(CALL(heirlock_give_up, ours, session));
    heirlock_guard *guard;
    EXPECT(HEIRLOCK_UNRECOVERED, CALL(heirlock_lock_range, theirs, lock, BYTES(0, 15), PR, EXACT, HEIRLOCK_FOREVER, &guard));
    OK(CALL(heirlock_guard_release, guard));

    heirlock_inherited *heir;
    heirlock_result result;
    heirlock_range got;
    size_t count;
    EXPECT(HEIRLOCK_TOO_LATE, CALL(heirlock_claim, ours, session, lock, &heir));
    OK(CALL(heirlock_claim_ranges, ours, session, &lock, &BYTES(0, 25), 1, &heir, &result));
    OK(result);
    OK(heirlock_inherited_ranges(heir, &got, 1, &count));
    CHECK(count == 1 && is(got, 15, 20));
    OK(heirlock_inherited_too_late(heir, &got, 1, &count));
    CHECK(count == 1 && is(got, 10, 15));
    heirlock_inherited_free(heir);
}

static void each_entry_gets_its_guard(void) {
    heirlock_wanted wanted[] = {
        {other(2), {30, 40}, PR}, {lock, {0, END}, PR}, {other(2), {10, 20}, EX}, {other(1), {5, END}, EX}};
    heirlock_guard *guards[4];
    OK(CALL(heirlock_lock_all, ours, wanted, 4, 0, HEIRLOCK_NOWAIT, guards));
    CHECK(describe(guards[0]).lock.high == 2 && describe(guards[0]).mode == EX && is(range_of(guards[0]), 10, 40));
    CHECK(describe(guards[1]).lock.high == 0 && describe(guards[1]).mode == PR && !guards[2]);
    CHECK(describe(guards[3]).lock.high == 1 && is(range_of(guards[3]), 5, END));
    free_all(guards, 4);
    OK(CALL(heirlock_lock_all, ours, NULL, 0, 0, HEIRLOCK_FOREVER, NULL));
}

static void several_locks_come_all_or_none(void) {
    heirlock_wanted wanted[] = {{lock, {0, END}, EX}, {other(1), {0, END}, EX}, {other(2), {0, END}, EX}};
    heirlock_guard *guards[3], *obstacle = take(theirs, other(1), PR);
    operation request = {0};
    OK(heirlock_lock_all_async(ours, wanted, 3, 0, HEIRLOCK_FOREVER, guards, queue, &request));
    OK(CALL(heirlock_guard_await_recall, obstacle));
    cancel(&request);
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_lock_all, ours, wanted, 3, 0, 20, guards));
    EXPECT(HEIRLOCK_WOULD_BLOCK, CALL(heirlock_lock_all, ours, wanted, 3, 0, HEIRLOCK_NOWAIT, guards));
    CHECK(!guards[0] && !guards[1] && !guards[2]);
    heirlock_guard_free(take(theirs, lock, EX));
    heirlock_guard_free(take(theirs, other(2), EX));

    OK(heirlock_lock_all_async(ours, wanted, 3, 0, HEIRLOCK_FOREVER, guards, queue, &request));
    heirlock_guard_free(obstacle);
    OK(await(&request));
    CHECK(guards[0] && guards[1] && guards[2]);
    free_all(guards, 3);
}

static void *take_both_repeatedly(void *client) {
    heirlock_wanted wanted[] = {{other(client == ours), {0, 10}, EX}, {other(client != ours), {5, 15}, EX}};
    for (int round = 0; round < 20; round++) {
        heirlock_guard *guards[2];
        OK(heirlock_lock_all(client, wanted, 2, 0, HEIRLOCK_FOREVER, guards));
        OK(heirlock_guard_release(guards[0]));
        heirlock_guard_free(guards[1]);
    }
    return NULL;
}

static void opposite_orders_do_not_deadlock(void) {
    pthread_t rival;
    CHECK(!pthread_create(&rival, NULL, take_both_repeatedly, theirs));
    take_both_repeatedly(ours);
    CHECK(!pthread_join(rival, NULL));
}

static void bad_input_is_refused_and_loses_nothing(void) {
    heirlock_guard *guard = take_exactly(ours, BYTES(10, 20), EX), *none = guard, *guards[] = {guard, guard};
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, CALL(heirlock_lock_range, ours, lock, BYTES(5, 5), EX, 0, HEIRLOCK_FOREVER, &none));
    CHECK(!none && last_error_has("5..5 is empty"));
    EXPECT(HEIRLOCK_UNSUPPORTED, CALL(heirlock_lock_range, ours, lock, BYTES(0, 5), EX, 2, HEIRLOCK_FOREVER, &none));
    // The first entry would wait for ever.
    heirlock_wanted wanted[] = {{lock, {10, 20}, EX}, {other(1), {6, 5}, EX}};
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, CALL(heirlock_lock_all, ours, wanted, 2, 0, HEIRLOCK_FOREVER, guards));
    CHECK(!guards[0] && !guards[1]);
    wanted[1] = (heirlock_wanted){other(1), {0, 5}, 0};
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, CALL(heirlock_lock_all, ours, wanted, 2, 0, HEIRLOCK_FOREVER, guards));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, CALL(heirlock_lock_all, ours, NULL, 2, 0, HEIRLOCK_FOREVER, guards));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, CALL(heirlock_lock_all, ours, wanted, 1, 0, HEIRLOCK_FOREVER, NULL));

    heirlock_inherited *heir;
    heirlock_result result;
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, CALL(heirlock_claim_ranges, ours, 1, &lock, &BYTES(0, 0), 1, &heir, &result));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, CALL(heirlock_claim_ranges, ours, 1, &lock, NULL, 1, &heir, &result));
    CHECK(!heir && is(heirlock_notice_range(NULL), 0, 0));

    heirlock_range range;
    size_t count;
    uint8_t value[HEIRLOCK_VALUE_SIZE] = {0};
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_hook_range(&range));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, heirlock_inherited_ranges(NULL, &range, 1, &count));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, heirlock_guard_unrecovered_ranges(guard, NULL, 1, &count));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, heirlock_guard_unrecovered_ranges(guard, &range, 1, NULL));
    EXPECT(HEIRLOCK_NULL_ARGUMENT, heirlock_guard_split(guard, 15, NULL));
    for (uint64_t at = 0; at <= 30; at += 10) EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_guard_split(guard, at, &none));
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_guard_set_value(guard, value));
    CHECK(last_error_has("whole lock") && !none && is(range_of(guard), 10, 20));
    heirlock_guard_free(guard);
}

static void play(void) {
    ours = join(OURS, HEIRLOCK_BACKUP_NONE);
    theirs = join(THEIRS, HEIRLOCK_BACKUP_NONE);
    RUN(only_overlapping_ranges_conflict);
    RUN(a_hold_grows_unless_it_is_exact);
        RUN(a_list_of_holders_says_where_it_stops);
    RUN(the_parts_of_a_guard_go_their_own_ways);
    RUN(hooks_learn_their_bytes);
    RUN(a_failure_marks_only_the_dirty_bytes);
    RUN(a_backup_inherits_the_bytes_that_it_claims);
    RUN(a_late_claim_learns_what_was_handed_on);
    RUN(each_entry_gets_its_guard);
    RUN(several_locks_come_all_or_none);
    if (!use_queue) RUN(opposite_orders_do_not_deadlock);
    RUN(bad_input_is_refused_and_loses_nothing);
    leave(ours);
    leave(theirs);
}

int main(int argc, char **argv) {
    set_up(argc, argv);
    CHECK(pipe(calls) == 0);
    play();
    use_queue = true;
    play();
    tear_down();
    return 0;
}

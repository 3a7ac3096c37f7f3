// A primary fails with unflushed writes, and its backup goes first. Played with blocking calls,
// then through a queue.
#include "harness.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { PRIMARY = 1, BACKUP, READER };
// The primary leaves the first two dirty, holds the third clean, and has released the fourth.
enum { WANTED, DIRTY, CLEAN, FLUSHED, STRIPES };

typedef struct {
    int data;
    uint64_t fence;
} stripe;

static stripe storage[STRIPES];
static int primary_cache[STRIPES], mirror[STRIPES];
static uint64_t volume;

static heirlock_lock_id lock_of(int index) { return heirlock_lock_id_pair(volume, index); }

static int store(uint64_t index, int data, uint64_t token) {
    if (token < storage[index].fence) return ESTALE;
    storage[index] = (stripe){data, token};
    return 0;
}

static int write_back(void *user, const heirlock_hold *hold) {
    const int *cache = user;
    CHECK(hold->lock.high == volume && hold->mode == HEIRLOCK_MODE_EX);
    return store(hold->lock.low, cache[hold->lock.low], hold->token);
}

static uint64_t write_cached(heirlock_client *primary, int index, int data) {
    heirlock_guard *guard = take(primary, lock_of(index), HEIRLOCK_MODE_EX);
    uint64_t token = heirlock_guard_token(guard);
    CHECK(heirlock_guard_is_valid(guard));
    primary_cache[index] = mirror[index] = data;
    heirlock_guard_free(guard);
    return token;
}

static void a_recall_flushes(heirlock_client *primary, heirlock_client *reader) {
    uint64_t token = write_cached(primary, FLUSHED, 7);
    CHECK(write_cached(primary, FLUSHED, 8) == token && storage[FLUSHED].data == 0);

    uint8_t written[HEIRLOCK_VALUE_SIZE] = "version 8", seen[HEIRLOCK_VALUE_SIZE];
    heirlock_guard *guard = take(primary, lock_of(FLUSHED), HEIRLOCK_MODE_EX);
    OK(heirlock_guard_set_value(guard, written));
    heirlock_guard *reading;
    operation read = {0};
    OK(heirlock_lock_async(reader, lock_of(FLUSHED), HEIRLOCK_MODE_PR, HEIRLOCK_FOREVER, &reading, queue, &read));
    OK(CALL(heirlock_guard_await_recall, guard));
    CHECK(describe(guard).flags == HEIRLOCK_HOLD_RECALLED);
    heirlock_guard_free(guard);

    OK(await(&read));
    CHECK(storage[FLUSHED].data == 8);
    OK(heirlock_guard_value(reading, seen));
    CHECK(memcmp(seen, written, sizeof seen) == 0);
    token = heirlock_guard_token(reading);
    OK(CALL(heirlock_guard_upgrade, reading, HEIRLOCK_MODE_EX, HEIRLOCK_FOREVER));
    CHECK(heirlock_guard_token(reading) > token && describe(reading).mode == HEIRLOCK_MODE_EX);
    OK(heirlock_guard_downgrade(reading, HEIRLOCK_MODE_CR));
    CHECK(describe(reading).mode == HEIRLOCK_MODE_CR);
    OK(CALL(heirlock_guard_release, reading));
}

static void flush_and_settle(heirlock_inherited *heir, int index) {
    CHECK(heirlock_inherited_is_valid(heir));
    CHECK(store(index, mirror[index], heirlock_inherited_token(heir)) == 0);
    OK(CALL(heirlock_inherited_release_settled, heir));
}

static void the_backup_goes_first(heirlock_client *primary, heirlock_client *backup, heirlock_client *reader) {
    uint64_t session = heirlock_client_session(primary), old_token = write_cached(primary, WANTED, 1);
    write_cached(primary, DIRTY, 2);
    heirlock_guard_free(take(primary, lock_of(CLEAN), HEIRLOCK_MODE_EX));

    // Once it goes quiet and its lease runs out; once it says so.
    if (use_queue) OK(CALL(heirlock_abandon, primary));
    heirlock_client_free(primary);
    heirlock_guard *reading;
    operation read = {0};
    OK(heirlock_lock_async(reader, lock_of(WANTED), HEIRLOCK_MODE_PR, HEIRLOCK_FOREVER, &reading, queue, &read));
    heirlock_notice notice = await_notice(backup, HEIRLOCK_NOTICE_NODE_FAILED);
    CHECK(notice.node == PRIMARY && notice.session == session);

    heirlock_inherited *wanted, *others[2];
    EXPECT(HEIRLOCK_NOT_BACKUP, CALL(heirlock_claim, reader, session, lock_of(WANTED), &wanted));
    OK(CALL(heirlock_claim, backup, session, lock_of(WANTED), &wanted));
    heirlock_lock_id locks[] = {lock_of(DIRTY), lock_of(FLUSHED)};
    heirlock_result results[2];
    OK(CALL(heirlock_claim_all, backup, session, locks, 2, others, results));
    CHECK(results[0] == HEIRLOCK_OK && results[1] == HEIRLOCK_NOT_HELD && others[1] == NULL);
    OK(CALL(heirlock_done, backup, session));

    notice = await_notice(backup, HEIRLOCK_NOTICE_INHERITED_RECALLED);
    CHECK(notice.session == session && notice.lock.high == volume && notice.lock.low == WANTED);
    heirlock_hold hold;
    OK(heirlock_inherited_describe(wanted, &hold));
    CHECK(hold.flags == HEIRLOCK_HOLD_RECALLED && hold.mode == HEIRLOCK_MODE_EX && hold.token > old_token);
    drain_queue();
    CHECK(!read.is_complete && storage[WANTED].data == 0);
    flush_and_settle(wanted, WANTED);
    flush_and_settle(others[0], DIRTY);

    OK(await(&read));
    CHECK(storage[WANTED].data == 1 && storage[DIRTY].data == 2);
    CHECK(heirlock_guard_token(reading) > hold.token && store(WANTED, 9, old_token) == ESTALE);
    heirlock_guard_free(reading);
    heirlock_guard_free(take(reader, lock_of(CLEAN), HEIRLOCK_MODE_PR));
}

static void a_backup_that_gives_up_leaves_a_mark(heirlock_client *backup, heirlock_client *reader) {
    heirlock_client *primary = join(PRIMARY, HEIRLOCK_BACKUP_NONE);
    OK(CALL(heirlock_set_backup, primary, BACKUP));
    uint64_t session = heirlock_client_session(primary);
    heirlock_guard *guard = take(primary, lock_of(DIRTY), HEIRLOCK_MODE_EX);
    EXPECT(HEIRLOCK_NOT_FAILED, CALL(heirlock_give_up, backup, session));
    OK(CALL(heirlock_abandon, primary));
    CHECK(!heirlock_guard_is_valid(guard));
    heirlock_client_free(primary);
    heirlock_guard_free(guard);

    while (await_notice(backup, HEIRLOCK_NOTICE_NODE_FAILED).session != session) continue;
    OK(CALL(heirlock_give_up, backup, session));
    EXPECT(HEIRLOCK_UNRECOVERED,
           CALL(heirlock_lock, reader, lock_of(DIRTY), HEIRLOCK_MODE_PR, HEIRLOCK_FOREVER, &guard));
    CHECK(describe(guard).flags == HEIRLOCK_HOLD_UNRECOVERED);
    heirlock_inherited *heir;
    EXPECT(HEIRLOCK_TOO_LATE, CALL(heirlock_claim, backup, session, lock_of(DIRTY), &heir));
    EXPECT(HEIRLOCK_WRONG_MODE, heirlock_guard_settle(guard));
    EXPECT(HEIRLOCK_UNRECOVERED, CALL(heirlock_guard_upgrade, guard, HEIRLOCK_MODE_EX, HEIRLOCK_FOREVER));
    OK(heirlock_guard_settle(guard));
    OK(CALL(heirlock_guard_release, guard));
    heirlock_guard_free(take(backup, lock_of(DIRTY), HEIRLOCK_MODE_PR));
}

static void play(void) {
    volume++;
    memset(storage, 0, sizeof storage);
    heirlock_client *backup = join(BACKUP, HEIRLOCK_BACKUP_NONE);
    heirlock_client *reader = join(READER, HEIRLOCK_BACKUP_WRITE_THROUGH);
    heirlock_options options = options_for(PRIMARY, BACKUP);
    if (!use_queue) options.lease_ms = short_lease_ms();
    options.on_flush = write_back;
    options.flush_user = primary_cache;
    heirlock_client *primary = join_with(&options);
    CHECK(heirlock_client_node(primary) == PRIMARY);

    a_recall_flushes(primary, reader);
    the_backup_goes_first(primary, backup, reader);
    a_backup_that_gives_up_leaves_a_mark(backup, reader);
    leave(reader);
    leave(backup);
    printf("the backup went first, %s, at %s\n", use_queue ? "through a queue" : "blocking", options.servers);
}

int main(int argc, char **argv) {
    set_up(argc, argv);
    play();
    use_queue = true;
    play();
    tear_down();
    return 0;
}

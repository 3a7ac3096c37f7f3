// Bad arguments, cancellation, failing flushes, and a server that stalls or restarts.
#include "harness.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NULL_REFUSED(call) EXPECT(HEIRLOCK_NULL_ARGUMENT, call)
#define BOTH_REFUSE_NULL(name, ...)  \
    NULL_REFUSED(name(__VA_ARGS__)); \
    NULL_REFUSED(name##_async(__VA_ARGS__, queue, NULL))
#define INVALID(call) EXPECT(HEIRLOCK_INVALID_ARGUMENT, call)

enum { NL = HEIRLOCK_MODE_NL, CW = HEIRLOCK_MODE_CW, PR = HEIRLOCK_MODE_PR, EX = HEIRLOCK_MODE_EX };

static heirlock_client *ours, *theirs;

static void nulls_are_refused(void) {
    heirlock_options options = options_for(0, 0);
    heirlock_client *client = ours;
    heirlock_guard *guard = take(ours, lock, EX), *none = guard;
    heirlock_inherited *heir;
    heirlock_result result;
    heirlock_notice notice;
    heirlock_hold hold;
    heirlock_completion completion;
    uint8_t value[HEIRLOCK_VALUE_SIZE] = {0};

    BOTH_REFUSE_NULL(heirlock_connect, NULL, &client);
    CHECK(client == NULL && last_error_has("options"));
    BOTH_REFUSE_NULL(heirlock_connect, &options, NULL);
    options.servers = NULL;
    BOTH_REFUSE_NULL(heirlock_connect, &options, &client);
    BOTH_REFUSE_NULL(heirlock_set_backup, NULL, 1);
    BOTH_REFUSE_NULL(heirlock_close, NULL);
    BOTH_REFUSE_NULL(heirlock_abandon, NULL);
    BOTH_REFUSE_NULL(heirlock_lock, NULL, lock, EX, 0, &none);
    CHECK(none == NULL);
    BOTH_REFUSE_NULL(heirlock_lock, ours, lock, EX, 0, NULL);
    BOTH_REFUSE_NULL(heirlock_guard_await_recall, NULL);
    BOTH_REFUSE_NULL(heirlock_guard_upgrade, NULL, EX, 0);
    BOTH_REFUSE_NULL(heirlock_guard_downgrade_confirmed, NULL, PR);
    BOTH_REFUSE_NULL(heirlock_clean, NULL, lock);
    BOTH_REFUSE_NULL(heirlock_guard_release, NULL);
    BOTH_REFUSE_NULL(heirlock_next_notice, NULL, &notice);
    BOTH_REFUSE_NULL(heirlock_next_notice, ours, NULL);
    BOTH_REFUSE_NULL(heirlock_claim, NULL, 1, lock, &heir);
    BOTH_REFUSE_NULL(heirlock_claim, ours, 1, lock, NULL);
    BOTH_REFUSE_NULL(heirlock_claim_all, NULL, 1, &lock, 1, &heir, &result);
    BOTH_REFUSE_NULL(heirlock_claim_all, ours, 1, NULL, 1, &heir, &result);
    BOTH_REFUSE_NULL(heirlock_claim_all, ours, 1, &lock, 1, NULL, &result);
    BOTH_REFUSE_NULL(heirlock_claim_all, ours, 1, &lock, 1, &heir, NULL);
    OK(heirlock_claim_all(ours, 1, NULL, 0, NULL, NULL));
    BOTH_REFUSE_NULL(heirlock_done, NULL, 1);
    BOTH_REFUSE_NULL(heirlock_give_up, NULL, 1);
    BOTH_REFUSE_NULL(heirlock_inherited_release_settled, NULL);
    NULL_REFUSED(heirlock_inherited_describe(NULL, &hold));
    NULL_REFUSED(heirlock_guard_describe(NULL, &hold));
    NULL_REFUSED(heirlock_guard_describe(guard, NULL));
    NULL_REFUSED(heirlock_guard_value(NULL, value));
    NULL_REFUSED(heirlock_guard_value(guard, NULL));
    NULL_REFUSED(heirlock_guard_set_value(NULL, value));
    NULL_REFUSED(heirlock_guard_set_value(guard, NULL));
    NULL_REFUSED(heirlock_guard_settle(NULL));
    NULL_REFUSED(heirlock_guard_downgrade(NULL, NL));
    NULL_REFUSED(heirlock_flush_finish(NULL, 0));
    NULL_REFUSED(heirlock_hook_keep(NULL));
    NULL_REFUSED(heirlock_set_log_hook(NULL, NULL));
    NULL_REFUSED(heirlock_options_init(NULL, sizeof options));
    NULL_REFUSED(heirlock_lock_id_parse(NULL, &lock));
    NULL_REFUSED(heirlock_lock_id_parse("a", NULL));
    NULL_REFUSED(heirlock_lock_id_named(NULL, 1, &lock));
    NULL_REFUSED(heirlock_lock_id_named("a", 1, NULL));
    NULL_REFUSED(heirlock_queue_new(NULL));
    NULL_REFUSED(heirlock_queue_next(NULL, &completion));
    NULL_REFUSED(heirlock_queue_next(queue, NULL));
    NULL_REFUSED(heirlock_queue_cancel(NULL, NULL));
    CHECK(heirlock_queue_fd(NULL) == -1 && !heirlock_client_node(NULL) && !heirlock_client_session(NULL));
    CHECK(!heirlock_client_cluster(NULL).high && !heirlock_client_cluster(NULL).low);
    CHECK(!heirlock_guard_token(NULL) && !heirlock_inherited_token(NULL));
    CHECK(!heirlock_client_is_valid(NULL) && !heirlock_guard_is_valid(NULL) && !heirlock_inherited_is_valid(NULL));
    heirlock_client_free(NULL);
    heirlock_guard_free(NULL);
    heirlock_inherited_free(NULL);
    heirlock_queue_free(NULL);

    // With no queue, nothing starts.
    NULL_REFUSED(heirlock_abandon_async(ours, NULL, NULL));
    NULL_REFUSED(heirlock_guard_upgrade_async(guard, EX, 0, NULL, NULL));
    NULL_REFUSED(heirlock_guard_downgrade_confirmed_async(guard, PR, NULL, NULL));
    CHECK(heirlock_client_is_valid(ours) && describe(guard).mode == EX);
    heirlock_guard_free(guard);
}

static void bad_values_are_refused(void) {
    heirlock_guard *guard = take(ours, lock, PR), *none;
    const heirlock_mode modes[] = {0, NL - 1, EX + 1, 256 + EX, UINT32_MAX};
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        INVALID(heirlock_lock(ours, lock, modes[i], 0, &none));
        INVALID(heirlock_guard_upgrade(guard, modes[i], 0));
        INVALID(heirlock_guard_downgrade(guard, modes[i]));
        INVALID(heirlock_guard_downgrade_confirmed(guard, modes[i]));
    }
    INVALID(heirlock_lock(ours, lock, PR, -2, &none));
    INVALID(heirlock_set_backup(ours, HEIRLOCK_BACKUP_WRITE_THROUGH + 1));
    INVALID(heirlock_lock_id_named("a", SIZE_MAX, &lock));
    uint8_t value[HEIRLOCK_VALUE_SIZE] = {0};
    EXPECT(HEIRLOCK_NO_VALUE, heirlock_guard_value(guard, value));
    EXPECT(HEIRLOCK_WRONG_MODE, heirlock_guard_set_value(guard, value));
    EXPECT(HEIRLOCK_WRONG_MODE, heirlock_guard_downgrade(guard, EX));
    EXPECT(HEIRLOCK_WRONG_MODE, heirlock_guard_upgrade(guard, CW, INT64_MAX));
    heirlock_guard_free(guard);
    CHECK(strcmp(heirlock_strerror(-1), "unknown result code") == 0 && strchr(heirlock_version(), '.'));
}

static void text_names_locks(void) {
    heirlock_lock_id parsed, named;
    OK(heirlock_lock_id_parse("7:0x9", &parsed));
    CHECK(parsed.high == 7 && parsed.low == 9);
    OK(heirlock_lock_id_parse("abc", &parsed));
    CHECK(parsed.high == 0xba7816bf8f01cfea && parsed.low == 0x414140de5dae2223);
    OK(heirlock_lock_id_parse("\xff", &parsed));
    OK(heirlock_lock_id_named("\xff", 1, &named));
    CHECK(parsed.high == named.high && parsed.low == named.low);
}

static void options_can_grow(void) {
    heirlock_client *client;
    // On the heap, where valgrind sees a read past the end.
    uint32_t *shortest = malloc(sizeof *shortest);
    *shortest = sizeof *shortest;
    INVALID(heirlock_connect((void *)shortest, &client));
    free(shortest);

    // The first release's struct ends here.
    size_t first_size = offsetof(heirlock_options, flush_user) + sizeof(void *);
    heirlock_options terms = options_for(0, 0);
    void *older = malloc(first_size);
    INVALID(heirlock_options_init(older, first_size - 1));
    OK(heirlock_options_init(older, first_size));
    terms.size = first_size;
    leave(join_with(memcpy(older, &terms, first_size)));
    free(older);

    struct {
        heirlock_options known;
        uint64_t later;
    } newer;
    memset(&newer, 0xff, sizeof newer);
    INVALID(heirlock_connect(&newer.known, &client));
    OK(heirlock_options_init(&newer.known, sizeof newer));
    CHECK(newer.known.size == sizeof newer && newer.later == 0);
    newer.known = options_for(0, 0);
    newer.known.size = sizeof newer;
    leave(join_with(&newer.known));
    newer.later = 1;
    EXPECT(HEIRLOCK_UNSUPPORTED, heirlock_connect(&newer.known, &client));
    newer.later = 0, newer.known.flags = 2;
    EXPECT(HEIRLOCK_UNSUPPORTED, heirlock_connect(&newer.known, &client));
}

static void a_space_has_nodes_and_locks_of_its_own(void) {
    heirlock_client *client;
    heirlock_options options = options_for(1, 0);
    options.space = "blue";
    INVALID(heirlock_connect(&options, &client));
    CHECK(last_error_has("no space `blue`"));
    options.space = "";
    INVALID(heirlock_connect(&options, &client));
    CHECK(last_error_has("no name for a space"));

    create_space("blue");
    options.space = "blue";
    client = join_with(&options);
    heirlock_guard *here = take(ours, lock, EX), *there = take(client, lock, EX);
    OK(heirlock_guard_release(here));
    OK(heirlock_guard_release(there));
    leave(client);

    // What lies beyond an older caller's struct is not a name.
    options.node = 0, options.space = "not a name";
    options.size = offsetof(heirlock_options, space);
    leave(join_with(&options));
}

static void a_failed_connect_says_why(void) {
    heirlock_client *client;
    heirlock_options good = options_for(0, 0), options = good;
    options.lease_ms = 1;
    INVALID(CALL(heirlock_connect, &options, &client));
    CHECK(client == NULL && last_error_has("lease"));
    options = good, options.servers = "http://127.0.0.1:1";
    INVALID(CALL(heirlock_connect, &options, &client));
    options = good, options.key_file = "/dev/null";
    INVALID(CALL(heirlock_connect, &options, &client));
    CHECK(last_error_has("key file"));
    options.key_file = NULL;
    EXPECT(HEIRLOCK_DENIED, CALL(heirlock_connect, &options, &client));
}

static void encryption_can_be_required_or_turned_off(void) {
    const uint32_t required = HEIRLOCK_OPTION_REQUIRE_ENCRYPTION, plaintext = HEIRLOCK_OPTION_PLAINTEXT;
    heirlock_client *client;
    heirlock_options options = options_for(0, 0);
    options.flags = required;
    leave(join_with(&options));
    options.flags = plaintext;
    leave(join_with(&options));
    options.flags = required | plaintext;
    INVALID(heirlock_connect(&options, &client));
    options.flags = required, options.key_file = NULL;
    INVALID(heirlock_connect(&options, &client));

    CHECK(setenv("HEIRLOCK_PLAINTEXT", "true", 1) == 0);
    restart_server();
    options = options_for(0, 0), options.flags = required;
    EXPECT(HEIRLOCK_DENIED, heirlock_connect(&options, &client));
    CHECK(last_error_has("does not encrypt"));
    options.flags = plaintext;
    leave(join_with(&options));
}

static void waiting_is_optional(void) {
    heirlock_guard *held = take(theirs, lock, PR), *guard;
    EXPECT(HEIRLOCK_WOULD_BLOCK, CALL(heirlock_lock, ours, lock, EX, HEIRLOCK_NOWAIT, &guard));
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_lock, ours, lock, EX, 20, &guard));
    guard = take(ours, lock, PR);
    EXPECT(HEIRLOCK_WOULD_BLOCK, CALL(heirlock_guard_upgrade, guard, EX, HEIRLOCK_NOWAIT));
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_guard_upgrade, guard, EX, 20));
    heirlock_guard_free(guard);
    heirlock_guard_free(held);
}

static void a_cancelled_lock_is_not_held(void) {
    operation request = {0};
    heirlock_guard *held = take(theirs, lock, EX), *guard;
    OK(heirlock_lock_async(ours, lock, EX, HEIRLOCK_FOREVER, &guard, queue, &request));
    OK(heirlock_guard_await_recall(held));
    cancel(&request);
    CHECK(guard == NULL);

    // This time the grant wins the race.
    OK(heirlock_lock_async(ours, lock, EX, HEIRLOCK_FOREVER, &guard, queue, &request));
    heirlock_guard_free(held);
    await_readable(queue);
    cancel(&request);
    heirlock_guard_free(take(theirs, lock, EX));

    // And this time the queue has the answer already, from the cache.
    heirlock_guard_free(take(ours, lock, EX));
    heirlock_guard *first = take(ours, lock, PR);
    OK(heirlock_lock_async(ours, lock, PR, HEIRLOCK_FOREVER, &guard, queue, &request));
    OK(heirlock_queue_cancel(queue, &request));
    OK(await(&request));
    heirlock_guard_free(guard);

    heirlock_queue *doomed;
    heirlock_guard *waiting;
    OK(heirlock_queue_new(&doomed));
    OK(heirlock_lock_async(ours, lock, PR, HEIRLOCK_FOREVER, &guard, doomed, NULL));
    OK(heirlock_lock_async(ours, lock, EX, HEIRLOCK_FOREVER, &waiting, doomed, NULL));
    heirlock_queue_free(doomed);
    heirlock_guard_free(first);
    CHECK(guard == NULL && waiting == NULL);
    heirlock_guard_free(take(theirs, lock, EX));

    struct pollfd readable = {heirlock_queue_fd(queue), POLLIN, 0};
    CHECK(poll(&readable, 1, 0) == 0);
}

static void an_upgrade_borrows_its_guard(void) {
    operation upgrade = {0};
    heirlock_guard *held = take(theirs, lock, PR), *guard = take(ours, lock, PR);
    uint64_t token = heirlock_guard_token(guard);
    OK(heirlock_guard_upgrade_async(guard, EX, HEIRLOCK_FOREVER, queue, &upgrade));
    EXPECT(HEIRLOCK_BUSY, heirlock_guard_downgrade(guard, NL));
    CHECK(heirlock_guard_token(guard) == token && heirlock_guard_is_valid(guard));
    OK(heirlock_guard_await_recall(held));
    EXPECT(HEIRLOCK_DEADLOCK, heirlock_guard_upgrade(held, EX, HEIRLOCK_FOREVER));
    cancel(&upgrade);
    CHECK(describe(guard).mode == PR);

    OK(heirlock_guard_upgrade_async(guard, EX, HEIRLOCK_FOREVER, queue, &upgrade));
    heirlock_guard_free(guard);
    heirlock_guard_free(held);
    OK(await(&upgrade));
    heirlock_guard_free(take(theirs, lock, EX));
}

static void cancelled_claims_and_waits_lose_nothing(void) {
    heirlock_client *primary = join(0, heirlock_client_node(ours));
    uint64_t session = heirlock_client_session(primary);
    heirlock_guard_free(take(primary, lock, EX));
    operation claim = {0}, verdict = {0}, news = {0};
    heirlock_inherited *heir;
    heirlock_notice notice;
    OK(heirlock_claim_async(ours, session, lock, &heir, queue, &claim));
    OK(heirlock_done_async(ours, session, queue, &verdict));
    cancel(&claim);
    EXPECT(HEIRLOCK_CANCELLED, await(&verdict));

    OK(heirlock_next_notice_async(ours, &notice, queue, &news));
    OK(heirlock_abandon(primary));
    heirlock_client_free(primary);
    await_readable(queue);
    cancel(&news);
    CHECK(await_notice(ours, HEIRLOCK_NOTICE_NODE_FAILED).session == session);

    // An unsettled hold leaves the mark.
    heirlock_guard *guard;
    OK(heirlock_claim(ours, session, lock, &heir));
    OK(heirlock_done(ours, session));
    heirlock_inherited_free(heir);
    EXPECT(HEIRLOCK_UNRECOVERED, heirlock_lock(theirs, lock, EX, HEIRLOCK_FOREVER, &guard));
    OK(heirlock_guard_settle(guard));
    OK(heirlock_guard_release(guard));
}

static int flush_to_disk(void *disk_error, const heirlock_hold *hold) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    CHECK(hold->lock.low == lock.low && sigismember(&blocked, SIGTERM));
    return __atomic_load_n((int *)disk_error, __ATOMIC_SEQ_CST);
}

static void a_failing_flush_keeps_the_lock(void) {
    int disk_error = -ENOSPC;
    heirlock_options options = options_for(0, 0);
    options.on_flush = flush_to_disk;
    options.flush_user = &disk_error;
    heirlock_client *client = join_with(&options);
    EXPECT(HEIRLOCK_FLUSH_FAILED, CALL(heirlock_guard_release, take(client, lock, EX)));
    CHECK(last_error_has(strerror(ENOSPC)));
    EXPECT(HEIRLOCK_FLUSH_FAILED, CALL(heirlock_close, client));
    heirlock_guard *guard;
    EXPECT(HEIRLOCK_WOULD_BLOCK, heirlock_lock(theirs, lock, PR, HEIRLOCK_NOWAIT, &guard));

    __atomic_store_n(&disk_error, 0, __ATOMIC_SEQ_CST);
    heirlock_guard_free(take(theirs, lock, PR));
    OK(CALL(heirlock_close, client));
    heirlock_notice notice;
    EXPECT(HEIRLOCK_CLOSED, CALL(heirlock_next_notice, client, &notice));
    EXPECT(HEIRLOCK_CLOSED, CALL(heirlock_lock, client, lock, PR, HEIRLOCK_FOREVER, &guard));
    heirlock_client_free(client);
}

// Carries deferred flushes from the client's thread to the test's.
static int flushes[2];

static void hand_flush_over(void *pipe_ends, const heirlock_hold *hold, heirlock_flush *flush) {
    CHECK(hold->lock.low == lock.low);
    CHECK(write(((int *)pipe_ends)[1], &flush, sizeof flush) == sizeof flush);
}

static heirlock_flush *await_flush(void) {
    heirlock_flush *flush;
    CHECK(read(flushes[0], &flush, sizeof flush) == sizeof flush);
    return flush;
}

static void a_deferred_flush_ends_on_another_thread(void) {
    heirlock_client *client;
    heirlock_options options = options_for(0, HEIRLOCK_BACKUP_WRITE_THROUGH);
    options.flags = HEIRLOCK_OPTION_NO_CACHE;
    options.on_flush = flush_to_disk;
    options.on_flush_deferred = hand_flush_over;
    options.flush_user = flushes;
    INVALID(heirlock_connect(&options, &client));
    options.on_flush = NULL;
    client = join_with(&options);

    heirlock_guard_free(take(client, lock, EX));
    OK(heirlock_flush_finish(await_flush(), EIO));
    OK(heirlock_flush_finish(await_flush(), 0));
    heirlock_guard_free(take(theirs, lock, EX));

    heirlock_guard_free(take(client, lock, EX));
    heirlock_flush *late = await_flush();
    OK(heirlock_abandon(client));
    heirlock_client_free(client);
    OK(heirlock_flush_finish(late, 0));
}

static void a_small_cache_evicts(void) {
    heirlock_options options = options_for(0, 0);
    options.cache_capacity = 1;
    options.on_flush_deferred = hand_flush_over;
    options.flush_user = flushes;
    heirlock_client *client = join_with(&options);
    heirlock_guard_free(take(client, lock, EX));
    heirlock_guard_free(take(client, heirlock_lock_id_pair(1, lock.low), PR));
    OK(heirlock_flush_finish(await_flush(), 0));
    leave(client);
}

enum { THREADS = 4, ROUNDS = 50 };
static int guarded_count;

static void *count_under_lock(void *client) {
    for (int round = 0; round < ROUNDS; round++) {
        heirlock_guard *guard;
        OK(heirlock_lock(client, lock, EX, HEIRLOCK_FOREVER, &guard));
        int before = guarded_count;
        sched_yield();
        guarded_count = before + 1;
        heirlock_guard_free(guard);
    }
    CHECK(*heirlock_last_error() == '\0');
    return NULL;
}

static void threads_share_clients(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, count_under_lock, i % 2 ? ours : theirs));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(guarded_count == THREADS * ROUNDS);
}

static void an_ignored_recall_loses_the_session(void) {
    heirlock_options options = options_for(0, HEIRLOCK_BACKUP_WRITE_THROUGH);
    options.lease_ms = short_lease_ms();
    options.recall_timeout_ms = 50;
    heirlock_client *client = join_with(&options);
    heirlock_guard *guard = take(client, lock, EX);
    heirlock_guard_free(take(theirs, lock, EX));
    CHECK(!heirlock_guard_is_valid(guard));
    heirlock_notice notice;
    heirlock_result result;
    while ((result = heirlock_next_notice(client, &notice)) == HEIRLOCK_OK) continue;
    EXPECT(HEIRLOCK_LOST, result);
    heirlock_client_free(client);
    EXPECT(HEIRLOCK_LOST, heirlock_guard_release(guard));
}

static void a_stalled_server_means_jeopardy(void) {
    heirlock_options options = options_for(0, 0);
    options.lease_ms = short_lease_ms();
    heirlock_client *client = join_with(&options), *latecomer;
    heirlock_guard *guard = take(client, lock, PR), *second;

    signal_server(SIGSTOP);
    operation connect = {0};
    options.connect_timeout_ms = 100;
    EXPECT(HEIRLOCK_UNREACHABLE, heirlock_connect(&options, &latecomer));
    OK(heirlock_connect_async(&options, &latecomer, queue, &connect));
    cancel(&connect);
    await_notice(client, HEIRLOCK_NOTICE_JEOPARDY);
    CHECK(!heirlock_guard_is_valid(guard) && !heirlock_client_is_valid(client));
    EXPECT(HEIRLOCK_WOULD_BLOCK, heirlock_lock(client, lock, PR, HEIRLOCK_NOWAIT, &second));

    signal_server(SIGCONT);
    await_notice(client, HEIRLOCK_NOTICE_RESUMED);
    CHECK(heirlock_guard_is_valid(guard) && latecomer == NULL);
    heirlock_guard_free(guard);
    leave(client);
}

static void a_restart_can_lose_knowledge(void) {
    heirlock_client *primary = join(0, heirlock_client_node(ours));
    uint64_t session = heirlock_client_session(primary);
    heirlock_guard_free(take(primary, lock, EX));
    OK(heirlock_abandon(primary));
    heirlock_client_free(primary);
    while (await_notice(ours, HEIRLOCK_NOTICE_NODE_FAILED).session != session) continue;

    restart_server();
    heirlock_inherited *heir;
    heirlock_hold hold;
    OK(heirlock_claim(ours, session, lock, &heir));
    OK(heirlock_inherited_describe(heir, &hold));
    CHECK(hold.flags == HEIRLOCK_HOLD_UNVERIFIED);
    OK(heirlock_inherited_release_settled(heir));
    OK(heirlock_give_up(ours, session));
    while (await_notice(theirs, HEIRLOCK_NOTICE_KNOWLEDGE_LOST).session != session) continue;
    heirlock_guard *guard;
    EXPECT(HEIRLOCK_UNRECOVERED, heirlock_lock(theirs, lock, PR, HEIRLOCK_FOREVER, &guard));
    CHECK(describe(guard).flags == HEIRLOCK_HOLD_SUSPECT);
    heirlock_guard_free(guard);
}

int main(int argc, char **argv) {
    set_up(argc, argv);
    CHECK(pipe(flushes) == 0);
    int threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    ours = join(1, 0), theirs = join(2, 0);
    RUN(nulls_are_refused);
    RUN(bad_values_are_refused);
    RUN(text_names_locks);
    RUN(options_can_grow);
    RUN(a_space_has_nodes_and_locks_of_its_own);
    RUN(a_cancelled_lock_is_not_held);
    RUN(an_upgrade_borrows_its_guard);
    RUN(cancelled_claims_and_waits_lose_nothing);
    RUN(a_deferred_flush_ends_on_another_thread);
    RUN(a_small_cache_evicts);
    RUN(threads_share_clients);
    RUN(an_ignored_recall_loses_the_session);
    for (int form = 0; form < 2; form++, use_queue = true) {
        RUN(a_failed_connect_says_why);
        RUN(waiting_is_optional);
        RUN(a_failing_flush_keeps_the_lock);
    }
    RUN(a_stalled_server_means_jeopardy);
    RUN(a_restart_can_lose_knowledge);
    leave(ours);
    leave(theirs);
    await_thread_count(threads);
    // It changes the environment, so no other thread may run.
    RUN(encryption_can_be_required_or_turned_off);
    await_thread_count(threads);
    CHECK(count_entries("/proc/self/fd") == descriptors);
    tear_down();
    return 0;
}

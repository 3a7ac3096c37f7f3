// What storage code needs: invalidation, confirmed downgrades, cleaning, time limits, a log and members.
#include "harness.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CR = HEIRLOCK_MODE_CR, PR = HEIRLOCK_MODE_PR, EX = HEIRLOCK_MODE_EX, NOTHING = HEIRLOCK_KEEP_NOTHING };
// Longer than the harness's patience, so that no test passes by waiting for it.
enum { HOUR_MS = 3600 * 1000 };

static const char *program;
static heirlock_client *theirs;
static int idle_threads;

// The hooks' calls go through a pipe, in their order.
typedef enum { FLUSH = 1, INVALIDATE } hook;
typedef struct {
    hook which;
    heirlock_hold hold;
    heirlock_mode keep;
    heirlock_flush *flush;
} hook_call;
static int calls[2];
static hook flush_tag = FLUSH, invalidate_tag = INVALIDATE;
static int invalidate_error;

static void record_deferred(void *tag, const heirlock_hold *hold, heirlock_flush *flush) {
    hook_call call;
    memset(&call, 0, sizeof call);
    call.which = *(hook *)tag, call.hold = *hold, call.flush = flush;
    OK(heirlock_hook_keep(&call.keep));
    CHECK(write(calls[1], &call, sizeof call) == sizeof call);
}

static int record(void *tag, const heirlock_hold *hold) {
    record_deferred(tag, hold, NULL);
    return 0;
}

static int fail_to_invalidate(void *unused, const heirlock_hold *hold) {
    CHECK(!unused && hold->lock.low == lock.low);
    return __atomic_load_n(&invalidate_error, __ATOMIC_SEQ_CST);
}

static hook_call expect_call(hook which, heirlock_mode held, heirlock_mode keep) {
    hook_call call;
    CHECK(read(calls[0], &call, sizeof call) == sizeof call);
    CHECK(call.which == which && call.hold.lock.low == lock.low && call.hold.flags == 0);
    CHECK(call.hold.mode == held && call.keep == keep);
    return call;
}

static void expect_no_call(void) {
    hook_call end = {0};
    CHECK(write(calls[1], &end, sizeof end) == sizeof end && read(calls[0], &end, sizeof end) == sizeof end);
    CHECK(end.which == 0);
}

static heirlock_options hooked(bool is_deferred) {
    heirlock_options options = options_for(0, 0);
    if (is_deferred) options.on_flush_deferred = record_deferred;
    else options.on_flush = record;
    options.flush_user = &flush_tag;
    options.on_invalidate = record;
    options.invalidate_user = &invalidate_tag;
    return options;
}

static heirlock_client *join_hooked(bool is_deferred) {
    heirlock_options options = hooked(is_deferred);
    return join_with(&options);
}

static heirlock_result try_theirs(heirlock_mode mode) {
    heirlock_guard *guard;
    heirlock_result result = heirlock_lock(theirs, lock, mode, HEIRLOCK_NOWAIT, &guard);
    if (guard) OK(heirlock_guard_release(guard));
    return result;
}

static void hooks_learn_what_remains(void) {
    heirlock_client *client = join_hooked(false);
    heirlock_guard *guard = take(client, lock, EX);
    uint64_t token = heirlock_guard_token(guard);
    heirlock_guard_free(guard);
    OK(heirlock_guard_release(take(theirs, lock, PR)));
    CHECK(expect_call(FLUSH, EX, PR).hold.token == token);
    expect_no_call();
    OK(heirlock_guard_release(take(theirs, lock, EX)));
    CHECK(expect_call(INVALIDATE, PR, NOTHING).hold.token == 0);

    OK(heirlock_guard_release(take(client, lock, EX)));
    expect_call(FLUSH, EX, NOTHING);
    expect_call(INVALIDATE, EX, NOTHING);
    OK(heirlock_guard_release(take(client, lock, CR)));
    leave(client);
    expect_no_call();

    heirlock_mode keep;
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_hook_keep(&keep));
}

static void a_failing_invalidation_keeps_the_lock(void) {
    heirlock_options options = options_for(0, 0);
    options.on_invalidate = fail_to_invalidate;
    invalidate_error = -EBUSY;
    heirlock_client *client = join_with(&options);
    EXPECT(HEIRLOCK_FLUSH_FAILED, heirlock_guard_release(take(client, lock, PR)));
    CHECK(last_error_has(strerror(EBUSY)));
    EXPECT(HEIRLOCK_WOULD_BLOCK, try_theirs(EX));
    __atomic_store_n(&invalidate_error, 0, __ATOMIC_SEQ_CST);
    OK(heirlock_guard_release(take(theirs, lock, EX)));
    leave(client);
}

static void a_confirmed_downgrade_makes_room(void) {
    heirlock_client *client = join_hooked(false);
    heirlock_guard *guard = take(client, lock, EX);
    OK(CALL(heirlock_guard_downgrade_confirmed, guard, PR));
    OK(try_theirs(PR));
    expect_call(FLUSH, EX, PR);
    EXPECT(HEIRLOCK_WRONG_MODE, CALL(heirlock_guard_downgrade_confirmed, guard, EX));
    OK(CALL(heirlock_guard_downgrade_confirmed, guard, CR));
    OK(try_theirs(HEIRLOCK_MODE_PW));
    expect_call(INVALIDATE, PR, CR);
    CHECK(describe(guard).mode == CR);
    heirlock_guard_free(guard);
    leave(client);
    expect_no_call();
}

static void a_guard_is_free_while_its_downgrade_waits(void) {
    heirlock_client *client = join_hooked(true);
    heirlock_guard *guard = take(client, lock, EX);
    operation downgrade = {0};
    OK(heirlock_guard_downgrade_confirmed_async(guard, PR, queue, &downgrade));
    heirlock_flush *flush = expect_call(FLUSH, EX, PR).flush;
    drain_queue();
    CHECK(!downgrade.is_complete && describe(guard).mode == PR);
    heirlock_guard_free(guard);
    OK(heirlock_flush_finish(flush, 0));
    OK(heirlock_guard_release(take(theirs, lock, EX)));
    OK(await(&downgrade));
    hook_call call;
    CHECK(read(calls[0], &call, sizeof call) == sizeof call && call.which == INVALIDATE);
    leave(client);
}

static void a_failure_marks_only_what_was_not_cleaned(void) {
    heirlock_client *client = join_hooked(false);
    heirlock_lock_id dirty = heirlock_lock_id_pair(1, lock.low);
    OK(CALL(heirlock_clean, client, lock));
    heirlock_guard_free(take(client, dirty, EX));
    heirlock_guard *guard = take(client, lock, EX);
    EXPECT(HEIRLOCK_WOULD_BLOCK, CALL(heirlock_clean, client, lock));
    CHECK(last_error_has("free or downgrade"));
    heirlock_guard_free(guard);
    expect_no_call();
    OK(CALL(heirlock_clean, client, lock));
    expect_call(FLUSH, EX, PR);

    OK(heirlock_abandon(client));
    heirlock_client_free(client);
    expect_no_call();
    OK(heirlock_guard_release(take(theirs, lock, EX)));
    EXPECT(HEIRLOCK_UNRECOVERED, heirlock_lock(theirs, dirty, EX, HEIRLOCK_FOREVER, &guard));
    heirlock_guard_free(guard);
}

static void connecting_has_a_limit(void) {
    heirlock_client *client;
    heirlock_options options = options_for(heirlock_client_node(theirs), 0);
    options.connect_limit_ms = 50;
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_connect, &options, &client));
    CHECK(client == NULL && last_error_has("connect_limit_ms"));
    await_thread_count(idle_threads);
    options.node = 0;
    options.connect_limit_ms = options.close_limit_ms = HOUR_MS;
    leave(join_with(&options));
}

static void closing_and_abandoning_have_limits(void) {
    heirlock_options options = options_for(0, 0);
    options.close_limit_ms = 20;
    options.abandon_limit_ms = HOUR_MS;
    heirlock_client *client = join_with(&options);
    heirlock_guard *guard = take(client, lock, PR);
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_close, client));
    CHECK(last_error_has("close again") && heirlock_guard_is_valid(guard));
    heirlock_guard_free(guard);
    heirlock_notice notice;
    EXPECT(HEIRLOCK_CLOSED, heirlock_next_notice(client, &notice));
    OK(CALL(heirlock_close, client));
    OK(CALL(heirlock_abandon, client));
    heirlock_client_free(client);

    options.abandon_limit_ms = 20;
    client = join_with(&options);
    signal_server(SIGSTOP);
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_close, client));
    EXPECT(HEIRLOCK_TIMEOUT, CALL(heirlock_abandon, client));
    CHECK(last_error_has("free the client") && !heirlock_client_is_valid(client));
    heirlock_client_free(client);
    signal_server(SIGCONT);
}

// With SIGUSR1's default action, a thread that took it would end the process.
static void check_that_no_other_thread_takes_signals(void) {
    sigset_t one, before;
    sigemptyset(&one), sigaddset(&one, SIGUSR1);
    CHECK(!pthread_sigmask(SIG_BLOCK, &one, &before) && !sigismember(&before, SIGUSR1));
    CHECK(!kill(getpid(), SIGUSR1) && sigwaitinfo(&one, NULL) == SIGUSR1);
    CHECK(!pthread_sigmask(SIG_SETMASK, &before, NULL));
}

static void a_cancelled_connect_stops(void) {
    heirlock_options options = hooked(false);
    options.connect_timeout_ms = HOUR_MS;
    await_thread_count(idle_threads);
    int descriptors = count_entries("/proc/self/fd");
    signal_server(SIGSTOP);
    for (options.connect_limit_ms = 0; options.connect_limit_ms <= HOUR_MS; options.connect_limit_ms += HOUR_MS) {
        heirlock_client *client, *other;
        heirlock_queue *doomed;
        operation connect = {0};
        OK(heirlock_queue_new(&doomed));
        OK(heirlock_connect_async(&options, &client, queue, &connect));
        OK(heirlock_connect_async(&options, &other, doomed, NULL));
        CHECK(count_entries("/proc/self/task") > idle_threads);
        check_that_no_other_thread_takes_signals();
        cancel(&connect);
        heirlock_queue_free(doomed);
        check_that_no_other_thread_takes_signals();
        await_thread_count(idle_threads);
        CHECK(!client && !other && count_entries("/proc/self/fd") == descriptors);
    }
    signal_server(SIGCONT);
}

static void the_cluster_is_the_one_that_status_shows(void) {
    heirlock_options options = options_for(0, 0);
    heirlock_cluster_id cluster = heirlock_client_cluster(theirs);
    char id[33], command[4096], status[4096] = "";
    snprintf(id, sizeof id, "%016" PRIx64 "%016" PRIx64, cluster.high, cluster.low);
    snprintf(command, sizeof command, "'%s' status --server %s --key-file '%s'", program, options.servers,
             options.key_file);
    FILE *output = popen(command, "r");
    CHECK(fread(status, 1, sizeof status - 1, output) > 0 && pclose(output) == 0);
    CHECK(strstr(status, id));
}

static void *lock_and_release(void *client) {
    heirlock_guard *guard;
    OK(heirlock_lock(client, lock, EX, HEIRLOCK_FOREVER, &guard));
    OK(heirlock_guard_release(guard));
    return NULL;
}

static int64_t milliseconds_of_work(pthread_t thread) {
    clockid_t clock;
    struct timespec used;
    CHECK(!pthread_getcpuclockid(thread, &clock) && !clock_gettime(clock, &used));
    return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

static void a_blocked_caller_spins(void) {
    heirlock_options options = options_for(0, 0);
    options.spin_us = UINT32_MAX;
    heirlock_client *client = join_with(&options);
    lock_and_release(client);
    heirlock_guard *held = take(theirs, lock, EX);
    pthread_t waiter;
    CHECK(!pthread_create(&waiter, NULL, lock_and_release, client));
    OK(heirlock_guard_await_recall(held));
    // A thread that slept would never get there.
    int64_t enough = milliseconds_of_work(waiter) + 200;
    while (milliseconds_of_work(waiter) < enough) sched_yield();
    heirlock_guard_free(held);
    CHECK(!pthread_join(waiter, NULL));
    leave(client);
}

typedef struct {
    int level;
    char line[256];
} logged;

static void log_to_pipe(void *pipe_ends, int level, const char *line) {
    logged entry = {level, ""};
    strncpy(entry.line, line, sizeof entry.line - 1);
    CHECK(write(((int *)pipe_ends)[1], &entry, sizeof entry) == sizeof entry);
}

static void a_failed_flush_is_logged(void) {
    static int lines[2];
    CHECK(pipe(lines) == 0);
    OK(heirlock_set_log_hook(log_to_pipe, lines));
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_set_log_hook(log_to_pipe, NULL));
    heirlock_client *client = join_hooked(true);
    heirlock_guard_free(take(client, lock, EX));
    operation clean = {0};
    OK(heirlock_clean_async(client, lock, queue, &clean));
    OK(heirlock_flush_finish(expect_call(FLUSH, EX, PR).flush, ENOSPC));
    logged entry;
    do CHECK(read(lines[0], &entry, sizeof entry) == sizeof entry);
    while (strstr(entry.line, "a hook has failed") != entry.line);
    CHECK(entry.level == HEIRLOCK_LOG_WARNING && strstr(entry.line, " lock=") && strstr(entry.line, strerror(ENOSPC)));
    OK(heirlock_flush_finish(expect_call(FLUSH, EX, PR).flush, 0));
    OK(await(&clean));
    leave(client);
    expect_call(INVALIDATE, PR, NOTHING);
}

static void members_are_listed_watched_and_seen_at_a_lock(void) {
    heirlock_client *watcher = join(7, 8);
    OK(heirlock_watch_backup(watcher));
    CHECK(await_notice(watcher, HEIRLOCK_NOTICE_BACKUP_ABSENT).node == 8);
    OK(heirlock_watch_members(watcher));
    heirlock_client *other = join(8, 0);
    await_notice(watcher, HEIRLOCK_NOTICE_BACKUP_PRESENT);
    char too_long[257] = {0};
    EXPECT(HEIRLOCK_INVALID_ARGUMENT, heirlock_publish(other, too_long, sizeof too_long));
    OK(heirlock_publish(other, "here", 4));
    CHECK(await_notice(watcher, HEIRLOCK_NOTICE_MEMBER_CHANGED).node == 8);

    heirlock_member members[3];
    size_t count;
    OK(CALL(heirlock_members, watcher, NULL, 0, &count));
    CHECK(count == 3);
    OK(CALL(heirlock_members, watcher, members, 3, &count));
    CHECK(members[1].backup == 8 && strstr(members[1].label, "storage[") == members[1].label);
    CHECK(members[2].published_length == 4 && memcmp(members[2].published, "here", 4) == 0);

    heirlock_lock_id named;
    heirlock_lock_state state;
    OK(heirlock_name_lock(other, "journal", &named));
    heirlock_guard *guard = take(other, named, EX);
    OK(CALL(heirlock_inspect, watcher, named, &state));
    CHECK(state.holder_count == 1 && state.holders[0].node == 8 && state.holders[0].mode == EX);

    OK(CALL(heirlock_name_backup, other, 7, 40));
    OK(heirlock_abandon(other));
    heirlock_notice failure = await_notice(watcher, HEIRLOCK_NOTICE_NODE_FAILED);
    CHECK(heirlock_notice_naming(&failure) == 40);
    CHECK(await_notice(watcher, HEIRLOCK_NOTICE_MEMBER_LEFT).session == failure.session);
    OK(heirlock_done(watcher, failure.session));
    heirlock_guard_free(guard);
    heirlock_client_free(other);
    leave(watcher);
}

int main(int argc, char **argv) {
    set_up(argc, argv);
    program = argv[1];
    CHECK(pipe(calls) == 0);
    theirs = join(2, 0);
    idle_threads = count_entries("/proc/self/task");
    for (int form = 0; form < 2; form++, use_queue = !use_queue) RUN(members_are_listed_watched_and_seen_at_a_lock);
    RUN(hooks_learn_what_remains);
    RUN(a_failing_invalidation_keeps_the_lock);
    RUN(a_guard_is_free_while_its_downgrade_waits);
    RUN(a_cancelled_connect_stops);
    RUN(the_cluster_is_the_one_that_status_shows);
    RUN(a_blocked_caller_spins);
    RUN(a_failed_flush_is_logged);
    for (int form = 0; form < 2; form++, use_queue = true) {
        RUN(a_confirmed_downgrade_makes_room);
        RUN(a_failure_marks_only_what_was_not_cleaned);
        RUN(connecting_has_a_limit);
        RUN(closing_and_abandoning_have_limits);
    }
    leave(theirs);
    tear_down();
    return 0;
}

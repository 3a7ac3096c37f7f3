// A forked child is refused its parent's handles, never hangs on them, and does the parent no harm.
#include "harness.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

#define FORKED(call) EXPECT(HEIRLOCK_FORKED, call)
#define BOTH_FORKED(name, ...) \
    FORKED(name(__VA_ARGS__)); \
    FORKED(name##_async(__VA_ARGS__, own_queue, NULL))

enum { PR = HEIRLOCK_MODE_PR, EX = HEIRLOCK_MODE_EX };

// One handle of each kind, and the locks that the parent holds, caches and flushes.
static heirlock_client *ours, *theirs;
static heirlock_guard *held;
static heirlock_inherited *heir;
static heirlock_flush *flush;
static const heirlock_lock_id HELD = {1, 1}, CACHED = {1, 2}, FLUSHING = {1, 3}, INHERITED = {1, 4};

static pid_t start_child(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        // What the parent's other threads point to looks lost here.
        VALGRIND_CLO_CHANGE("--leak-check=no");
    }
    return child;
}

static void await_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void try_every_call(void) {
    heirlock_queue *own_queue;
    heirlock_guard *guard = held;
    heirlock_inherited *claimed;
    heirlock_result result;
    heirlock_notice notice;
    heirlock_hold hold;
    heirlock_completion completion;
    uint8_t value[HEIRLOCK_VALUE_SIZE] = {0};
    OK(heirlock_queue_new(&own_queue));

    CHECK(!heirlock_client_is_valid(ours) && !heirlock_guard_is_valid(held) && !heirlock_inherited_is_valid(heir));
    BOTH_FORKED(heirlock_lock, ours, CACHED, EX, HEIRLOCK_FOREVER, &guard);
    CHECK(guard == NULL && last_error_has("connect again"));
    BOTH_FORKED(heirlock_clean, ours, CACHED);
    BOTH_FORKED(heirlock_next_notice, ours, &notice);
    BOTH_FORKED(heirlock_set_backup, ours, 2);
    BOTH_FORKED(heirlock_claim, ours, 1, INHERITED, &claimed);
    BOTH_FORKED(heirlock_claim_all, ours, 1, &INHERITED, 1, &claimed, &result);
    BOTH_FORKED(heirlock_done, ours, 1);
    BOTH_FORKED(heirlock_give_up, ours, 1);
    BOTH_FORKED(heirlock_close, ours);
    BOTH_FORKED(heirlock_abandon, ours);
    BOTH_FORKED(heirlock_guard_await_recall, held);
    BOTH_FORKED(heirlock_guard_upgrade, held, EX, HEIRLOCK_FOREVER);
    BOTH_FORKED(heirlock_guard_downgrade_confirmed, held, PR);
    FORKED(heirlock_guard_downgrade(held, PR));
    FORKED(heirlock_guard_describe(held, &hold));
    FORKED(heirlock_guard_value(held, value));
    FORKED(heirlock_guard_set_value(held, value));
    FORKED(heirlock_guard_settle(held));
    FORKED(heirlock_inherited_describe(heir, &hold));
    heirlock_wanted wanted = {HELD, {0, 1}, PR};
    heirlock_guard *part;
    size_t ranges;
    BOTH_FORKED(heirlock_lock_range, ours, HELD, wanted.range, PR, 0, HEIRLOCK_FOREVER, &part);
    BOTH_FORKED(heirlock_lock_all, ours, &wanted, 1, 0, HEIRLOCK_FOREVER, &part);
    BOTH_FORKED(heirlock_claim_ranges, ours, 1, &INHERITED, &wanted.range, 1, &claimed, &result);
    FORKED(heirlock_guard_range(held, &wanted.range));
    FORKED(heirlock_guard_split(held, 1, &part));
    FORKED(heirlock_guard_unrecovered_ranges(held, NULL, 0, &ranges));
    FORKED(heirlock_inherited_ranges(heir, NULL, 0, &ranges));
    FORKED(heirlock_inherited_too_late(heir, NULL, 0, &ranges));
    FORKED(heirlock_queue_cancel(queue, NULL));
    FORKED(heirlock_queue_next(queue, &completion));
    CHECK(last_error_has("make another") && heirlock_queue_fd(queue) == -1);
    EXPECT(HEIRLOCK_EMPTY, heirlock_queue_next(own_queue, &completion));
    heirlock_queue_free(own_queue);
}

static void end_every_handle(int way) {
    FORKED(heirlock_flush_finish(flush, 0));
    if (way % 2) {
        FORKED(heirlock_guard_release(held));
        FORKED(heirlock_inherited_release_settled(heir));
    } else {
        heirlock_guard_free(held);
        heirlock_inherited_free(heir);
    }
    heirlock_queue_free(queue);
    heirlock_client_free(ours);
    heirlock_client_free(theirs);
}

static void check_that_the_parent_keeps_its_locks(heirlock_client *rival) {
    heirlock_guard *guard;
    EXPECT(HEIRLOCK_WOULD_BLOCK, heirlock_lock(rival, HELD, PR, HEIRLOCK_NOWAIT, &guard));
    EXPECT(HEIRLOCK_WOULD_BLOCK, heirlock_lock(rival, FLUSHING, PR, HEIRLOCK_NOWAIT, &guard));
    EXPECT(HEIRLOCK_WOULD_BLOCK, heirlock_lock(rival, INHERITED, PR, HEIRLOCK_NOWAIT, &guard));
}

static void a_child_gets_no_cached_lock_and_takes_no_completion(void) {
    heirlock_guard *guard;
    operation request = {0};
    heirlock_guard_free(take(ours, CACHED, PR));
    OK(heirlock_lock_async(ours, lock, PR, HEIRLOCK_FOREVER, &guard, queue, &request));
    await_readable(queue);
    int go[2];
    CHECK(pipe(go) == 0);
    pid_t child = start_child();
    if (child == 0) {
        CHECK(read(go[0], &(char){0}, 1) == 1);
        FORKED(heirlock_lock(ours, CACHED, PR, 1000, &guard));
        try_every_call();
        end_every_handle(0);
        _exit(0);
    }
    OK(heirlock_guard_release(take(theirs, CACHED, EX)));
    CHECK(write(go[1], "", 1) == 1);
    await_child(child);
    CHECK(poll(&(struct pollfd){heirlock_queue_fd(queue), POLLIN, 0}, 1, 0) == 1);
    OK(await(&request));
    heirlock_guard_free(guard);
}

static void a_child_makes_a_client_of_its_own(void) {
    pid_t child = start_child();
    if (child == 0) {
        heirlock_client *client = join(0, 0);
        heirlock_guard *guard;
        FORKED(heirlock_lock_async(client, lock, EX, HEIRLOCK_FOREVER, &guard, queue, NULL));
        end_every_handle(1);
        OK(heirlock_queue_new(&queue));
        use_queue = true;
        guard = take(client, lock, EX);
        pid_t grandchild = start_child();
        if (grandchild == 0) _exit(heirlock_guard_is_valid(guard) || heirlock_close(client) != HEIRLOCK_FORKED);
        await_child(grandchild);
        CHECK(heirlock_guard_is_valid(guard));
        check_that_the_parent_keeps_its_locks(client);
        heirlock_guard_free(guard);
        leave(client);
        _exit(0);
    }
    await_child(child);
}

static bool is_over;

// Each keeps within the library's mutexes for most of its time.
static void *use_guard(void *unused) {
    while (!__atomic_load_n(&is_over, __ATOMIC_SEQ_CST)) CHECK(describe(held).mode == EX);
    return unused;
}

static void *use_the_queue(void *unused) {
    while (!__atomic_load_n(&is_over, __ATOMIC_SEQ_CST)) {
        heirlock_guard *guard;
        operation request = {0};
        OK(heirlock_lock_async(ours, lock, PR, HEIRLOCK_FOREVER, &guard, queue, &request));
        OK(await(&request));
        heirlock_guard_free(guard);
    }
    return unused;
}

static void a_fork_amid_other_threads_leaves_nothing_to_hang_on(void) {
    pthread_t threads[2];
    CHECK(!pthread_create(&threads[0], NULL, use_guard, NULL) && !pthread_create(&threads[1], NULL, use_the_queue, NULL));
    for (int round = 0; round < (RUNNING_ON_VALGRIND ? 2 : 50); round++) {
        pid_t child = start_child();
        if (child == 0) {
            try_every_call();
            end_every_handle(round);
            leave(join(0, 0));
            _exit(0);
        }
        await_child(child);
    }
    __atomic_store_n(&is_over, true, __ATOMIC_SEQ_CST);
    CHECK(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
}

static void keep_one_flush(void *pipe_ends, const heirlock_hold *hold, heirlock_flush *started) {
    if (hold->lock.low != FLUSHING.low) OK(heirlock_flush_finish(started, 0));
    else CHECK(write(((int *)pipe_ends)[1], &started, sizeof started) == sizeof started);
}

int main(int argc, char **argv) {
    set_up(argc, argv);
    int flushes[2];
    CHECK(pipe(flushes) == 0);
    heirlock_options options = options_for(1, 0);
    options.on_flush_deferred = keep_one_flush;
    options.flush_user = flushes;
    ours = join_with(&options), theirs = join(2, 0);
    held = take(ours, HELD, EX);
    operation release = {0};
    OK(heirlock_guard_release_async(take(ours, FLUSHING, EX), queue, &release));
    CHECK(read(flushes[0], &flush, sizeof flush) == sizeof flush);
    heirlock_client *primary = join(0, 1);
    uint64_t failed = heirlock_client_session(primary);
    heirlock_guard_free(take(primary, INHERITED, EX));
    OK(heirlock_abandon(primary));
    heirlock_client_free(primary);
    OK(heirlock_claim(ours, failed, INHERITED, &heir));
    OK(heirlock_done(ours, failed));

    RUN(a_child_gets_no_cached_lock_and_takes_no_completion);
    RUN(a_child_makes_a_client_of_its_own);
    RUN(a_fork_amid_other_threads_leaves_nothing_to_hang_on);

    check_that_the_parent_keeps_its_locks(theirs);
    CHECK(heirlock_guard_is_valid(held) && heirlock_inherited_is_valid(heir) && !release.is_complete);
    OK(heirlock_flush_finish(flush, 0));
    OK(await(&release));
    OK(heirlock_inherited_release_settled(heir));
    OK(heirlock_guard_release(held));
    leave(ours);
    leave(theirs);
    tear_down();
    return 0;
}

// What the test programs share: checks, a real server, and a small event loop.
#ifndef HARNESS_H
#define HARNESS_H

#include <heirlock.h>
#include <stdio.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define EXPECT(expected, call) expect(expected, call, #call, __FILE__, __LINE__)
#define OK(call) expect(HEIRLOCK_OK, call, #call, __FILE__, __LINE__)
#define RUN(test) (lock.low++, test(), puts("ok " #test), fflush(stdout))

// `RUN` gives each test a lock of its own.
extern heirlock_lock_id lock;

void check(bool holds, const char *text, const char *file, int line);
void expect(heirlock_result expected, heirlock_result got, const char *text, const char *file, int line);
bool last_error_has(const char *words);
int count_entries(const char *path);
// The threads of a cancelled connect end by themselves, and give no other sign of it.
void await_thread_count(int entries);

// The arguments are HEIRLOCK KEY_FILE STATE_DIR [--rdma]. Starts the server and makes the queue.
void set_up(int argc, char **argv);
void tear_down(void);
void signal_server(int signal);
void restart_server(void);
void create_space(const char *name);

// Terms for the server, with a lease that no slow machine runs out.
heirlock_options options_for(uint32_t node, heirlock_backup backup);
// For a session whose lease a test waits for.
uint32_t short_lease_ms(void);

heirlock_client *join_with(const heirlock_options *options);
heirlock_client *join(uint32_t node, heirlock_backup backup);
void leave(heirlock_client *client);
heirlock_guard *take(heirlock_client *client, heirlock_lock_id lock, heirlock_mode mode);
heirlock_hold describe(const heirlock_guard *guard);
// Passes over notices of other kinds.
heirlock_notice await_notice(heirlock_client *client, uint32_t kind);

// The user pointer of every operation on `queue`.
typedef struct {
    bool is_complete;
    heirlock_result result;
} operation;

extern heirlock_queue *queue;
void drain_queue(void);
heirlock_result await(operation *awaited);
void cancel(operation *unwanted);
void await_readable(heirlock_queue *polled);

// Makes a waiting call in the form that `use_queue` chooses.
extern bool use_queue;
extern operation current_call;
heirlock_result await_current_call(heirlock_result started);
#define CALL(name, ...) \
    (use_queue ? await_current_call(name##_async(__VA_ARGS__, queue, &current_call)) : name(__VA_ARGS__))

#endif

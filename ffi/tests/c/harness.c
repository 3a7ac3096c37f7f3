#include "harness.h"

#include <dirent.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

// Only a test that hangs meets it.
enum { PATIENCE_SECONDS = 240 };

heirlock_lock_id lock;
heirlock_queue *queue;
bool use_queue;
operation current_call;

static const char *program, *key_file, *state_dir;
static bool over_rdma;
static pid_t server;
static FILE *server_output;
static char tcp_url[128] = "tcp://127.0.0.1:0", rdma_url[128];

void check(bool holds, const char *text, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, text);
    abort();
}

void expect(heirlock_result expected, heirlock_result got, const char *text, const char *file, int line) {
    if (got == expected) return;
    fprintf(stderr, "%s:%d: %s\n  expected: %s\n  got: %s\n  last error: %s\n", file, line, text,
            heirlock_strerror(expected), heirlock_strerror(got), heirlock_last_error());
    abort();
}

bool last_error_has(const char *words) { return strstr(heirlock_last_error(), words) != NULL; }

int count_entries(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

void await_thread_count(int entries) {
    while (count_entries("/proc/self/task") != entries) sched_yield();
}

static void start_server(void) {
    char rdma_address[64] = "", url[128];
    if (over_rdma) snprintf(rdma_address, sizeof rdma_address, "%s:0", getenv("SOFT_ROCE_ADDRESS"));
    int output[2];
    CHECK(pipe(output) == 0);
    server = fork();
    CHECK(server >= 0);
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output[1], STDOUT_FILENO);
        execl(program, program, "serve", "--listen", tcp_url + strlen("tcp://"), "--key-file", key_file,
              "--state-dir", state_dir, "--shards", "2", "--spin", "0", "--recovery-period", "unlimited",
              "--log-level", "error", over_rdma ? "--rdma-listen" : NULL, rdma_address, NULL);
        _exit(127);
    }
    close(output[1]);
    server_output = fdopen(output[0], "r");
    for (int listeners = over_rdma ? 2 : 1; listeners > 0; listeners--) {
        CHECK(fscanf(server_output, " listening on %127s", url) == 1);
        strcpy(url[0] == 'r' ? rdma_url : tcp_url, url);
    }
}

static void stop_server(void) {
    signal_server(SIGKILL);
    CHECK(waitpid(server, NULL, 0) == server);
    fclose(server_output);
}

void signal_server(int signal) {
    CHECK(kill(server, signal) == 0);
    if (signal == SIGSTOP) CHECK(waitpid(server, NULL, WUNTRACED) == server);
}

void restart_server(void) {
    stop_server();
    start_server();
}

void create_space(const char *name) {
    int status;
    pid_t command = fork();
    CHECK(command >= 0);
    if (command == 0) {
        execl(program, program, "space", "create", name, "--server", tcp_url, "--key-file", key_file, NULL);
        _exit(127);
    }
    CHECK(waitpid(command, &status, 0) == command && status == 0);
}

void set_up(int argc, char **argv) {
    CHECK(argc >= 4);
    program = argv[1], key_file = argv[2], state_dir = argv[3], over_rdma = argc > 4;
    alarm(PATIENCE_SECONDS);
    start_server();
    OK(heirlock_queue_new(&queue));
}

void tear_down(void) {
    heirlock_completion stray;
    EXPECT(HEIRLOCK_EMPTY, heirlock_queue_next(queue, &stray));
    heirlock_queue_free(queue);
    stop_server();
}

heirlock_options options_for(uint32_t node, heirlock_backup backup) {
    heirlock_options options;
    OK(heirlock_options_init(&options, sizeof options));
    options.servers = over_rdma ? rdma_url : tcp_url;
    options.key_file = key_file;
    options.node = node;
    options.backup = backup;
    options.lease_ms = options.connect_timeout_ms = 60000;
    return options;
}

uint32_t short_lease_ms(void) { return over_rdma ? 15000 : 3000; }

heirlock_client *join_with(const heirlock_options *options) {
    heirlock_client *client;
    OK(CALL(heirlock_connect, options, &client));
    return client;
}

heirlock_client *join(uint32_t node, heirlock_backup backup) {
    heirlock_options options = options_for(node, backup);
    return join_with(&options);
}

void leave(heirlock_client *client) {
    OK(CALL(heirlock_close, client));
    heirlock_client_free(client);
}

heirlock_guard *take(heirlock_client *client, heirlock_lock_id lock, heirlock_mode mode) {
    heirlock_guard *guard;
    OK(CALL(heirlock_lock, client, lock, mode, HEIRLOCK_FOREVER, &guard));
    return guard;
}

heirlock_hold describe(const heirlock_guard *guard) {
    heirlock_hold hold;
    OK(heirlock_guard_describe(guard, &hold));
    return hold;
}

heirlock_notice await_notice(heirlock_client *client, uint32_t kind) {
    heirlock_notice notice;
    do OK(CALL(heirlock_next_notice, client, &notice));
    while (notice.kind != kind);
    return notice;
}

void drain_queue(void) {
    heirlock_completion completion;
    heirlock_result result;
    while ((result = heirlock_queue_next(queue, &completion)) == HEIRLOCK_OK) {
        operation *completed = completion.user;
        CHECK(!completed->is_complete);
        *completed = (operation){true, completion.result};
    }
    EXPECT(HEIRLOCK_EMPTY, result);
}

void await_readable(heirlock_queue *polled) {
    struct pollfd readable = {heirlock_queue_fd(polled), POLLIN, 0};
    CHECK(poll(&readable, 1, -1) == 1);
}

heirlock_result await(operation *awaited) {
    while (!awaited->is_complete) {
        await_readable(queue);
        drain_queue();
    }
    awaited->is_complete = false;
    return awaited->result;
}

void cancel(operation *unwanted) {
    OK(heirlock_queue_cancel(queue, unwanted));
    EXPECT(HEIRLOCK_CANCELLED, await(unwanted));
}

heirlock_result await_current_call(heirlock_result started) {
    return started == HEIRLOCK_OK ? await(&current_call) : started;
}

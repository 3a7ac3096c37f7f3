// A user of libdlm that does what its input says. It is built with the system's header and library.
//
//   create NAME FLAGS | open NAME | close | release NAME FORCE | purge NODE PID | fork
//   lock SLOT NAME MODE FLAGS VALUE | unlock SLOT FLAGS VALUE | deadlock SLOT
//
// FLAGS are words such as noqueue+valblk. With `wait` it makes the blocking call, and with no
// lockspace open it uses the default one. It answers each line with a status, and prints each callback.
#include <errno.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include <libdlm.h>

static struct slot {
    struct dlm_lksb block;
    char value[DLM_LVB_LEN + 1];
} slots[10];
static dlm_lshandle_t lockspace;
static int descriptor = -1;

static const char *name_of(int status) {
    if (status == 0) return "ok";
    return status == ECANCEL ? "ECANCEL" : status == EUNLOCK ? "EUNLOCK" : strerrorname_np(status);
}

static uint32_t flags_of(const char *words) {
    static const struct {
        const char *word;
        uint32_t flag;
    } table[] = {
        {"noqueue", LKF_NOQUEUE},   {"cancel", LKF_CANCEL},         {"convert", LKF_CONVERT},
        {"valblk", LKF_VALBLK},     {"invalidate", LKF_IVVALBLK},   {"orphan", LKF_ORPHAN},
        {"force", LKF_FORCEUNLOCK}, {"persistent", LKF_PERSISTENT}, {"altpr", LKF_ALTPR},
        {"excl", DLM_LSFL_NEWEXCL},
    };
    uint32_t flags = 0;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (strstr(words, table[i].word)) flags |= table[i].flag;
    return flags;
}

// Ends the line, with the value if the call has read one.
static void print_outcome(int status, struct slot *slot) {
    const char *value = slot->block.sb_flags & DLM_SBF_VALNOTVALID ? "invalid" : slot->value;
    printf("%s%s%s\n", name_of(status), *value && status == 0 ? " " : "", status == 0 ? value : "");
}

static void on_completion(void *slot) {
    printf("done %d ", (int)((struct slot *)slot - slots));
    print_outcome(((struct slot *)slot)->block.sb_status, slot);
}

static void on_blocking(void *slot) { printf("blocks %d\n", (int)((struct slot *)slot - slots)); }

static int lock(struct slot *slot, const char *name, const char *mode_name, const char *words) {
    const char *modes = "nl cr cw pr pw ex no";
    uint32_t mode = (strstr(modes, mode_name) - modes) / 3, flags = flags_of(words);
    struct dlm_lksb *block = &slot->block;
    unsigned length = strlen(name);
    // As lvmlockd adopts.
    void (*never)(void *) = (void (*)(void *))1;
    if (flags & LKF_ORPHAN)
        return dlm_ls_lockx(lockspace, mode, block, flags, name, length, 0, never, slot, never, NULL, NULL);
    if (strstr(words, "wait"))
        return lockspace ? dlm_ls_lock_wait(lockspace, mode, block, flags, name, length, 0, slot, on_blocking, NULL)
                         : dlm_lock_wait(mode, block, flags, name, length, 0, slot, on_blocking, NULL);
    if (lockspace)
        return dlm_ls_lock(lockspace, mode, block, flags, name, length, 0, on_completion, slot, on_blocking, NULL);
    descriptor = dlm_get_fd();
    return dlm_lock(mode, block, flags, name, length, 0, on_completion, slot, on_blocking, NULL);
}

static int unlock(struct slot *slot, const char *words) {
    uint32_t id = slot->block.sb_lkid, flags = flags_of(words);
    if (strstr(words, "wait"))
        return lockspace ? dlm_ls_unlock_wait(lockspace, id, flags, &slot->block) : dlm_unlock_wait(id, flags, &slot->block);
    return lockspace ? dlm_ls_unlock(lockspace, id, flags, &slot->block, slot) : dlm_unlock(id, flags, &slot->block, slot);
}

static int opened(dlm_lshandle_t handle) {
    if (!handle) return -1;
    descriptor = dlm_ls_get_fd(lockspace = handle);
    return 0;
}

static void obey(char *line) {
    char *word[6];
    for (int i = 0; i < 6; i++) word[i] = line ? strsep(&line, " ") : "";
    struct slot *slot = &slots[atoi(word[1]) % 10], none = {0}, *shown = &none;
    int is_lock = !strcmp(word[0], "lock"), result;
    if (is_lock || !strcmp(word[0], "unlock")) {
        strncpy(slot->value, word[is_lock ? 5 : 3], DLM_LVB_LEN);
        slot->block.sb_lvbptr = slot->value;
        result = is_lock ? lock(slot, word[2], word[3], word[4]) : unlock(slot, word[2]);
        if (is_lock && strstr(word[4], "wait")) shown = slot;
    } else if (!strcmp(word[0], "deadlock")) {
        result = dlm_ls_deadlock_cancel(lockspace, slot->block.sb_lkid, 0);
    } else if (!strcmp(word[0], "create")) {
        result = opened(*word[2] ? dlm_new_lockspace(word[1], 0600, flags_of(word[2])) : dlm_create_lockspace(word[1], 0600));
    } else if (!strcmp(word[0], "open")) {
        result = opened(dlm_open_lockspace(word[1]));
    } else if (!strcmp(word[0], "purge")) {
        result = dlm_ls_purge(lockspace, atoi(word[1]), atoi(word[2]));
    } else if (!strcmp(word[0], "fork")) {
        if (fork()) _exit(0);
        result = 0;
    } else {
        result = *word[1] ? dlm_release_lockspace(word[1], lockspace, atoi(word[2])) : dlm_close_lockspace(lockspace);
        if (result == 0) descriptor = -1;
    }
    print_outcome(result ? errno : 0, shown);
}

// With an argument it never looks at its descriptor, as lvmlockd does not.
int main(int count, char **arguments) {
    (void)arguments;
    setvbuf(stdout, NULL, _IOLBF, 0);
    setvbuf(stdin, NULL, _IONBF, 0);
    for (char line[256];;) {
        struct pollfd ready[] = {{0, POLLIN, 0}, {count > 1 ? -1 : descriptor, POLLIN, 0}};
        poll(ready, 2, -1);
        if (ready[1].revents) {
            dlm_dispatch(descriptor);
        } else if (fgets(line, sizeof line, stdin)) {
            obey(strtok(line, "\n"));
        } else {
            return 0;
        }
    }
}

/* shm: a sender that is stopped in the middle of queueing a message holds up every other sender to that endpoint.
 *
 * Exits with 1 once a healthy sender's message has not arrived for a second.
 */
#include "common.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static pid_t flooder;
static char files[3][256];

static void end(int is_held_up)
{
    kill(flooder, SIGKILL);
    for (int index = 0; index < 3; index++)
        shm_unlink(files[index]); /* NOLINT: it only removes a file */
    _exit(is_held_up != 0);
}

static void note_file(int index, const char *name, pid_t process)
{
    const char *numbers = strchr(strstr(name, "://") + 3, ':');
    if (snprintf(files[index], sizeof files[index], "%d%s", process, numbers) < 0) /* NOLINT */
        exit(2);
}

int main(void)
{
    static char bytes[4096];
    struct side receiver = open_side("shm", FI_TAGGED), healthy = open_side("shm", FI_TAGGED);
    int names[2];
    CHECK(pipe(names));
    CHECK(flooder = fork());
    if (flooder == 0) {
        struct side own = open_side("shm", FI_TAGGED);
        CHECK(write(names[1], own.name, sizeof own.name));
        fi_addr_t peer = insert(&own, receiver.name);
        for (double last = now() + 30; now() < last; fi_cq_read(own.cq, NULL, 0))
            fi_tinject(own.ep, bytes, sizeof bytes, peer, 1);
        _exit(0);
    }
    char its_name[256];
    CHECK(read(names[0], its_name, sizeof its_name));
    note_file(0, receiver.name, getpid());
    note_file(1, healthy.name, getpid());
    note_file(2, its_name, flooder);
    fi_addr_t peer = insert(&healthy, receiver.name);
    struct fi_cq_err_entry entry;
    /* Before 1.22 the calls below spin, so only a signal can tell. */
    CHECK(signal(SIGALRM, end) == SIG_ERR ? -FI_EINVAL : 0);
    for (double last = now() + 25; now() < last;) {
        alarm(1);
        for (int count = 0; count < 20; count++) {
            CHECK(fi_trecv(receiver.ep, bytes, sizeof bytes, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
            while (fi_cq_read(receiver.cq, &entry, 1) != 1) {}
        }
        CHECK(kill(flooder, SIGSTOP));
        CHECK(waitpid(flooder, NULL, WUNTRACED));
        /* The flooder's messages make room for the healthy one. */
        CHECK(fi_trecv(receiver.ep, bytes, 0, NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
        while (fi_tinject(healthy.ep, bytes, 0, peer, 2) != 0) {
            fi_trecv(receiver.ep, bytes, sizeof bytes, NULL, FI_ADDR_UNSPEC, 1, 0, NULL);
            fi_cq_read(receiver.cq, &entry, 1);
        }
        while (fi_cq_read(receiver.cq, &entry, 1) != 1 || entry.tag != 2) {}
        CHECK(kill(flooder, SIGCONT));
    }
    end(0);
}

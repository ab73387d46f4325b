/* shm: a sender that is stopped in the middle of queueing a message holds up every other sender to that endpoint.
 *
 * Exits with 1 once a healthy sender's message has not arrived for a second.
 */
#include "common.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static pid_t sender;
static char files[3][256];

static void end(int is_held_up)
{
    kill(sender, SIGKILL);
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

static void stop(int signal)
{
    (void)signal;
    kill(getpid(), SIGSTOP);
}

static void send_one(struct side *from, fi_addr_t peer, const void *bytes, struct side *receiver)
{
    for (double last = now() + 20; fi_tinject(from->ep, bytes, 8, peer, 1) != 0 && now() < last; usleep(50)) {
        fi_cq_read(from->cq, NULL, 0);
        if (receiver)
            fi_cq_read(receiver->cq, NULL, 0);
    }
}

static int receive_one(struct side *receiver)
{
    static char bytes[8];
    struct fi_cq_err_entry entry;
    CHECK(fi_trecv(receiver->ep, bytes, sizeof bytes, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    return next(receiver, NULL, 20, &entry);
}

int main(void)
{
    static const char bytes[8];
    struct side receiver = open_side("shm", FI_TAGGED), healthy = open_side("shm", FI_TAGGED);
    fi_addr_t peer = insert(&healthy, receiver.name);
    send_one(&healthy, peer, bytes, &receiver);
    CHECK(receive_one(&receiver) ? 0 : -FI_ETIMEDOUT);

    int names[2], orders[2];
    char its_name[256];
    CHECK(pipe(names));
    CHECK(pipe(orders));
    CHECK(sender = fork());
    if (sender == 0) {
        struct side own = open_side("shm", FI_TAGGED);
        CHECK(write(names[1], own.name, sizeof own.name));
        peer = insert(&own, receiver.name);
        send_one(&own, peer, bytes, NULL);
        CHECK(read(orders[0], its_name, 1));
        /* It stops as the provider copies the message, which a signal could also hit. */
        CHECK(signal(SIGSEGV, stop) == SIG_ERR ? -FI_EINVAL : 0);
        send_one(&own, peer, mmap(NULL, 8, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), NULL);
        _exit(0);
    }
    CHECK(read(names[0], its_name, sizeof its_name));
    note_file(0, receiver.name, getpid());
    note_file(1, healthy.name, getpid());
    note_file(2, its_name, sender);
    CHECK(receive_one(&receiver) ? 0 : -FI_ETIMEDOUT);
    CHECK(write(orders[1], "", 1));
    CHECK(waitpid(sender, NULL, WUNTRACED));

    /* Before 1.22 the calls below spin, so only a signal can tell. */
    CHECK(signal(SIGALRM, end) == SIG_ERR ? -FI_EINVAL : 0);
    alarm(1);
    send_one(&healthy, peer, bytes, &receiver);
    end(!receive_one(&receiver));
}

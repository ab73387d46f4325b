/* A file that every process under one with-efa-sim maps: the traffic totals, and which process
 * owns each queue pair number. */
#include "sim.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

static struct {
    _Atomic uint64_t posted[OP_COUNT]; /* first, where with-efa-sim reads it */
    _Atomic uint32_t next_qp;
    _Atomic pid_t qp_owners[MAX_QPS];
} *shared;

void shared_map(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/shared", config.directory);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof *shared))
        die(path, strerror(errno));
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED)
        die(path, strerror(errno));
    close(fd);
}

void shared_count(enum operation operation)
{
    shared->posted[operation]++;
}

/* The provider names an shm file after each address. with-efa-sim removes those that are left. */
void shared_note_address(union ibv_gid gid, uint32_t qp, uint32_t qkey)
{
    char path[PATH_MAX], text[INET6_ADDRSTRLEN];
    snprintf(path, sizeof path, "%s/files", config.directory);
    int fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0)
        return;
    inet_ntop(AF_INET6, gid.raw, text, sizeof text);
    dprintf(fd, "/dev/shm/%s_%04x_%08x_%04x\n", text, qp, qkey, getuid());
    close(fd);
}

/* Numbers go round in turn, so that a late packet seldom finds its number in use again. */
int shared_claim_qp(void)
{
    for (int attempt = 0; attempt < MAX_QPS; attempt++) {
        uint32_t number = shared->next_qp++ % MAX_QPS;
        pid_t owner = shared->qp_owners[number];
        bool vacant = owner == 0 || (kill(owner, 0) && errno == ESRCH);
        if (vacant && atomic_compare_exchange_strong(&shared->qp_owners[number], &owner, getpid()))
            return number;
    }
    return -1;
}

void shared_release_qp(uint32_t number)
{
    shared->qp_owners[number] = 0;
}

/* Zero if nobody has it. */
pid_t shared_qp_owner(uint32_t number)
{
    return number < MAX_QPS ? shared->qp_owners[number] : 0;
}

/* efa: a receive never ends if its sender dies in the middle of the message, and cannot be cancelled.
 *
 * Exits with 1 if nothing is reported. Run it with FI_EFA_USE_DEVICE_RDMA=0 and FI_EFA_ENABLE_SHM_TRANSFER=0.
 */
#include "common.h"
#include <signal.h>

enum { LENGTH = 64 << 20 };

static void *registered(struct side *side, void *bytes)
{
    struct fid_mr *region;
    CHECK(fi_mr_reg(side->domain, bytes, LENGTH, FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));
    return fi_mr_desc(region);
}

int main(void)
{
    static char bytes[LENGTH];
    struct fi_cq_err_entry entry;
    struct fi_context2 context;
    int names[2];
    CHECK(pipe(names));
    pid_t sender = fork();
    CHECK(sender);
    struct side side = open_side("efa", FI_TAGGED);
    void *descriptor = registered(&side, bytes);
    /* The first poll gives the device buffers. A packet that came earlier would have to be sent again. */
    next(&side, NULL, 0, &entry);
    if (sender == 0) {
        char name[sizeof side.name];
        CHECK(read(names[0], name, sizeof name));
        fi_addr_t peer = insert(&side, name);
        memset(bytes, 1, LENGTH); /* NOLINT */
        for (int tries = 0; fi_tsend(side.ep, bytes, LENGTH, descriptor, peer, 1, &context) != 0; tries++)
            CHECK(tries < 1000 ? next(&side, NULL, 0.01, &entry) : -FI_ETIMEDOUT);
        /* It stops once the first packet has left. */
        sleep(30);
        return 0;
    }
    CHECK(fi_trecv(side.ep, bytes, LENGTH, descriptor, FI_ADDR_UNSPEC, 1, 0, &context));
    CHECK(write(names[1], side.name, sizeof side.name));
    for (double end = now() + 20; bytes[0] == 0 && now() < end;)
        next(&side, NULL, 0.01, &entry);
    next(&side, NULL, 0.2, &entry);
    CHECK(kill(sender, SIGKILL));
    CHECK(bytes[0] == 1 ? fi_cancel(&side.ep->fid, &context) : -FI_ETIMEDOUT);
    int has_ended = next(&side, NULL, 2, &entry);
    if (has_ended)
        fprintf(stderr, "the receive has ended: %s\n", fi_strerror(entry.err));
    _exit(!has_ended);
}

/* tcp, from 1.18: an early message from a sender that is not in the address vector blocks the ones after it.
 *
 * Exits with 1 if the second message does not arrive.
 */
#include "common.h"

int main(void)
{
    uint64_t caps = FI_TAGGED | FI_DIRECTED_RECV;
    struct side stranger = open_side("tcp", caps), receiver = open_side("tcp", caps);
    fi_addr_t peer = insert(&stranger, receiver.name);
    struct fi_cq_err_entry entry;
    char buffer[8];
    CHECK(fi_trecv(receiver.ep, buffer, sizeof buffer, NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
    for (uint64_t tag = 1; tag <= 2; tag++)
        for (int tries = 0; fi_tinject(stranger.ep, "message", 8, peer, tag) != 0; tries++) {
            CHECK(tries < 1000 ? 0 : -FI_ETIMEDOUT);
            next(&stranger, &receiver, 0.01, &entry);
        }
    return !next(&receiver, &stranger, 1, &entry);
}

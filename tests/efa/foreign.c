/* A neighbour on plain libfabric, with shm on. It reads a peer's address, writes its own, and then answers each message
 * of tag 1 with the same bytes under tag 2. */
#include "../upstream/common.h"

enum { ADDRESS_LEN = 32, ROOM = 4 << 20, SECONDS = 60 };

int main(void) {
    static char buffer[ROOM];
    char address[ADDRESS_LEN];
    if (read(STDIN_FILENO, address, sizeof address) != sizeof address)
        return 2;
    struct side side = open_side("efa", FI_TAGGED);
    fi_addr_t peer = insert(&side, address);
    struct fid_mr *region = NULL;
    CHECK(fi_mr_reg(side.domain, buffer, ROOM, FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));
    CHECK(write(STDOUT_FILENO, side.name, ADDRESS_LEN));

    struct fi_cq_err_entry entry;
    do {
        CHECK(fi_trecv(side.ep, buffer, ROOM, fi_mr_desc(region), FI_ADDR_UNSPEC, 1, 0, NULL));
        if (!next(&side, NULL, SECONDS, &entry))
            break;
        while (fi_tsend(side.ep, buffer, entry.len, fi_mr_desc(region), peer, 2, NULL) == -FI_EAGAIN)
            fi_cq_read(side.cq, NULL, 0);
    } while (next(&side, NULL, SECONDS, &entry));
    return 0;
}

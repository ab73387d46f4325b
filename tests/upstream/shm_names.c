/* shm keeps the name of each endpoint that was ever opened, in `ep_name_list`.
 *
 * Exits with 1 if the heap grows by 256 bytes or more for each endpoint.
 */
#include "common.h"
#include <malloc.h>

static void open_and_close(void)
{
    struct side side = open_side("shm", FI_MSG);
    struct fid *all[] = {&side.ep->fid, &side.cq->fid, &side.av->fid, &side.domain->fid, &side.fabric->fid};
    for (int index = 0; index < 5; index++)
        CHECK(fi_close(all[index]));
    fi_freeinfo(side.info);
}

int main(void)
{
    enum { COUNT = 100 };
    for (int round = 0; round < COUNT; round++)
        open_and_close();
    long before = (long)mallinfo2().uordblks;
    for (int round = 0; round < COUNT; round++)
        open_and_close();
    long each = ((long)mallinfo2().uordblks - before) / COUNT;
    printf("%ld bytes for each endpoint\n", each);
    return each >= 256;
}

/* Messages that no receive awaits pile up in their receiver without limit.
 *
 *   flood PROVIDER        exits with 1 if 20,000 of them are taken, with no push back
 */
#include "common.h"

int main(int count, char **arguments)
{
    const char *provider = count > 1 ? arguments[1] : "shm";
    struct side sender = open_side(provider, FI_TAGGED), receiver = open_side(provider, FI_TAGGED);
    fi_addr_t peer = insert(&sender, receiver.name);
    int taken = 0;
    for (double end = now() + 20; taken < 20000 && now() < end;) {
        taken += fi_tinject(sender.ep, "12345678", 8, peer, 1) == 0;
        fi_cq_read(sender.cq, NULL, 0);
        fi_cq_read(receiver.cq, NULL, 0);
    }
    printf("%d messages were taken\n", taken);
    fi_close(&sender.ep->fid);
    _exit(taken == 20000);
}

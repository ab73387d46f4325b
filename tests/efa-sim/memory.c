/* Protection domains, and what lives in them: memory regions and address handles. */
#include "efadv.h"
#include <sys/mman.h>

#undef ibv_reg_mr

enum { BUCKETS = 1024 };

struct region {
    struct ibv_mr ibv;
    unsigned access;
    LIST_ENTRY(region) link;
};

static LIST_HEAD(, region) regions_by_key[BUCKETS];
static uint32_t keys_given;

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct pd *pd = allocate(sizeof *pd);
    pd->ibv.context = context;
    return &pd->ibv;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *ibv)
{
    struct pd *pd = OWNER(ibv, struct pd, ibv);
    sim_lock();
    bool busy = pd->children > 0;
    sim_unlock();
    if (busy)
        return EBUSY;
    free(pd);
    return 0;
}

/* The driver cannot pin a page that is unmapped, or read-only if the device is to write it. */
static bool can_pin(const char *byte, bool writable)
{
    uintptr_t page = (uintptr_t)byte & -(uintptr_t)getpagesize();
    int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    bool kernel_can_tell = madvise((void *)page, 0, advice) == 0;
    return !kernel_can_tell || madvise((void *)page, 1, advice) == 0;
}

static bool is_in_use(uint32_t key)
{
    struct region *region;
    LIST_FOREACH(region, &regions_by_key[key % BUCKETS], link) {
        if (region->ibv.lkey == key)
            return true;
    }
    return false;
}

/* Keys go round in turn. 0 if every one is in use. */
static uint32_t free_key(void)
{
    for (long tries = 0; tries < config.keys; tries++) {
        uint32_t key = 0x100 + keys_given++ % config.keys;
        if (!is_in_use(key))
            return key;
    }
    return 0;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                       uint64_t iova, unsigned access)
{
    if (length == 0 || iova != (uintptr_t)address)
        return refuse(EINVAL);
    bool writable = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!can_pin(address, writable) || !can_pin((char *)address + length - 1, writable))
        return refuse(EFAULT);

    sim_lock();
    OWNER(pd->context->device, struct device, ibv)->registrations++;
    uint32_t key = free_key();
    if (!key) {
        sim_unlock();
        return refuse(ENOMEM);
    }
    struct region *region = allocate(sizeof *region);
    region->access = access;
    region->ibv = (struct ibv_mr){.context = pd->context,
                                  .pd = pd,
                                  .addr = address,
                                  .length = length,
                                  .lkey = key,
                                  .rkey = key};
    LIST_INSERT_HEAD(&regions_by_key[key % BUCKETS], region, link);
    OWNER(pd, struct pd, ibv)->children++;
    note_registration();
    sim_unlock();
    return &region->ibv;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd UNUSED, uint64_t offset UNUSED,
                                        size_t length UNUSED, uint64_t iova UNUSED, int fd UNUSED,
                                        int access UNUSED)
{
    return refuse(EOPNOTSUPP);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct region *region = OWNER(mr, struct region, ibv);
    sim_lock();
    LIST_REMOVE(region, link);
    OWNER(mr->pd, struct pd, ibv)->children--;
    sim_unlock();
    free(region);
    return 0;
}

EXPORT int efadv_query_mr(struct ibv_mr *mr UNUSED, void *attr, uint32_t size)
{
    /* Three different interconnect ids, so that a test can tell them apart. */
    struct efadv_mr_attr answer = {
        .ic_id_validity = 7, .recv_ic_id = 1, .rdma_read_ic_id = 2, .rdma_recv_ic_id = 3};
    return answer_query(attr, size, &answer, sizeof answer);
}

bool region_allows(struct pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access)
{
    struct region *region;
    LIST_FOREACH(region, &regions_by_key[key % BUCKETS], link) {
        if (region->ibv.lkey != key)
            continue;
        uint64_t start = (uintptr_t)region->ibv.addr, size = region->ibv.length;
        return region->ibv.pd == &pd->ibv && (region->access & access) == access &&
               address >= start && length <= size && address - start <= size - length;
    }
    return false;
}

uint64_t scatter_length(const struct scatter *buffers)
{
    uint64_t length = 0;
    for (int index = 0; index < buffers->count; index++)
        length += buffers->entries[index].length;
    return length;
}

/* Copies part of a buffer list. False if a key does not allow it. */
bool scatter_copy(struct pd *pd, const struct scatter *buffers, uint64_t offset, char *bytes,
                  size_t length, enum direction direction)
{
    unsigned access = direction == TO_MEMORY ? IBV_ACCESS_LOCAL_WRITE : 0;
    for (int index = 0; index < buffers->count && length > 0; index++) {
        const struct ibv_sge *entry = &buffers->entries[index];
        if (offset >= entry->length) {
            offset -= entry->length;
            continue;
        }
        if (!region_allows(pd, entry->lkey, entry->addr, entry->length, access))
            return false;
        char *memory = (char *)(uintptr_t)entry->addr + offset;
        size_t piece = entry->length - offset < length ? entry->length - offset : length;
        if (direction == TO_MEMORY)
            memcpy(memory, bytes, piece);
        else
            memcpy(bytes, memory, piece);
        bytes += piece;
        length -= piece;
        offset = 0;
    }
    return true;
}

static void count_handle(struct ah *ah, int change)
{
    struct pd *pd = OWNER(ah->ibv.pd, struct pd, ibv);
    sim_lock();
    pd->handles[ah->port] += change;
    pd->children += change;
    sim_unlock();
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    port_t port;
    if (!port_of_gid(&attr->grh.dgid, &port))
        return refuse(EINVAL);
    struct ah *ah = allocate(sizeof *ah);
    *ah = (struct ah){.ibv = {.context = pd->context, .pd = pd}, .port = port};
    count_handle(ah, 1);
    return &ah->ibv;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ibv)
{
    struct ah *ah = OWNER(ibv, struct ah, ibv);
    count_handle(ah, -1);
    free(ah);
    return 0;
}

EXPORT int efadv_query_ah(struct ibv_ah *ah, void *attr, uint32_t size)
{
    struct efadv_ah_attr answer = {.ahn = OWNER(ah, struct ah, ibv)->port};
    return answer_query(attr, size, &answer, sizeof answer);
}

/* Memory registration, and the FI_MR_* modes. */
#include "layer.h"

/* With FI_MR_VIRT_ADDR a key holds its region's address, so that a peer's layer can turn an
 * address into the offset that the provider expects. */
enum { ADDRESS_BITS = 48 };
#define DMABUF_FLAG (1ULL << 40) /* FI_MR_DMABUF: the attributes hold no addresses */

uint64_t mr_base_of_key(uint64_t key)
{
    return key & ((1ULL << ADDRESS_BITS) - 1);
}

static uint64_t choose_key(const struct object *domain, const struct iovec *ranges, size_t count,
                           uint64_t requested)
{
    static _Atomic uint32_t serial = 0x1000;
    if (domain->emulated.mr_mode & FI_MR_VIRT_ADDR)
        return (uint64_t)serial++ << ADDRESS_BITS | (count ? (uintptr_t)ranges[0].iov_base : 0);
    return domain->emulated.mr_mode & FI_MR_PROV_KEY ? serial++ : requested;
}

/* Under these modes a descriptor is the stand-in's address, which the layer can check. */
static bool checks_descriptors(void)
{
    return knobs.demand.mr_local || knobs.demand.mr_endpoint;
}

static void publish(struct object *mr)
{
    struct fid_mr *real = REAL(&mr->face.mr);
    layer_lock();
    mr->mr.enabled = true;
    mr->face.mr.key = real->key;
    mr->face.mr.mem_desc = checks_descriptors() ? mr : real->mem_desc;
    layer_unlock();
}

static int wrap_region(int result, struct fid *domain, struct fid_mr **slot,
                       const struct iovec *ranges, size_t count, uint64_t access)
{
    if (result)
        return result;
    struct object *mr = wrap(KIND_MR, slot, domain);
    for (; mr->mr.count < count && mr->mr.count < MAX_IOV; mr->mr.count++)
        mr->mr.ranges[mr->mr.count] = ranges[mr->mr.count];
    mr->mr.access = access;
    mr->face.mr.key = FI_KEY_NOTAVAIL;
    if (!(mr->emulated.mr_mode & FI_MR_ENDPOINT))
        publish(mr);
    return 0;
}

static struct fi_ops_mr *provider_table(struct fid *domain)
{
    return REAL((struct fid_domain *)domain)->mr;
}

static int register_buffer(struct fid *domain, const void *buffer, size_t length, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr,
                           void *context)
{
    struct iovec range = {(void *)buffer, length};
    key = choose_key(object_of(domain), &range, 1, key);
    int result = GUARD(CALL_fi_mr_reg, domain,
                       provider_table(domain)->reg(REAL(domain), buffer, length, access, offset,
                                                   key, flags, mr, context));
    return wrap_region(result, domain, mr, &range, 1, access);
}

static int register_vector(struct fid *domain, const struct iovec *ranges, size_t count,
                           uint64_t access, uint64_t offset, uint64_t key, uint64_t flags,
                           struct fid_mr **mr, void *context)
{
    key = choose_key(object_of(domain), ranges, count, key);
    int result = GUARD(CALL_fi_mr_regv, domain,
                       provider_table(domain)->regv(REAL(domain), ranges, count, access, offset,
                                                    key, flags, mr, context));
    return wrap_region(result, domain, mr, ranges, count, access);
}

static int register_attributes(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags,
                               struct fid_mr **mr)
{
    size_t count = flags & DMABUF_FLAG ? 0 : attr->iov_count;
    uint64_t requested = attr->requested_key;
    uint64_t key = choose_key(object_of(domain), attr->mr_iov, count, requested);
    /* Changed in place and restored, since only the application knows the structure's size. */
    if (key != requested)
        ((struct fi_mr_attr *)attr)->requested_key = key;
    int result = GUARD(CALL_fi_mr_regattr, domain,
                       provider_table(domain)->regattr(REAL(domain), attr, flags, mr));
    if (key != requested)
        ((struct fi_mr_attr *)attr)->requested_key = requested;
    return wrap_region(result, domain, mr, attr->mr_iov, count, attr->access);
}

struct fi_ops_mr registration_ops = {
    .size = sizeof registration_ops,
    .reg = register_buffer,
    .regv = register_vector,
    .regattr = register_attributes,
};

int mr_bind_endpoint(struct object *mr, const struct object *endpoint)
{
    layer_lock();
    bool is_free = mr->mr.endpoint_id == 0;
    if (is_free)
        mr->mr.endpoint_id = endpoint->ep.root_id;
    else
        violation(VIOLATION_MR_ENDPOINT, CALL_fi_mr_bind, "the region already has an endpoint");
    layer_unlock();
    return is_free ? 0 : -FI_EINVAL;
}

bool mr_allows_close(const struct object *endpoint)
{
    const struct object *object;
    layer_lock();
    LIST_FOREACH(object, &objects, link)
        if (object->kind == KIND_MR && object->mr.endpoint_id == endpoint->id)
            break;
    if (object)
        violation(VIOLATION_MR_ENDPOINT, CALL_fi_close, "the endpoint still has a region");
    layer_unlock();
    return !object;
}

int mr_enable(struct object *mr)
{
    bool emulated = mr->emulated.mr_mode & FI_MR_ENDPOINT;
    if (emulated && mr->mr.endpoint_id == 0) {
        layer_lock();
        violation(VIOLATION_MR_ENDPOINT, CALL_fi_mr_enable, "the region has no endpoint");
        layer_unlock();
        return -FI_EINVAL;
    }
    int result = emulated ? 0 : PROVIDER(&mr->face.fid, ops, control, FI_ENABLE, NULL);
    if (result == 0)
        publish(mr);
    return result;
}

static bool covers(const struct object *mr, struct iovec buffer)
{
    for (size_t index = 0; index < mr->mr.count; index++) {
        struct iovec range = mr->mr.ranges[index];
        uintptr_t offset = (uintptr_t)buffer.iov_base - (uintptr_t)range.iov_base;
        if (offset <= range.iov_len && buffer.iov_len <= range.iov_len - offset)
            return true;
    }
    return false;
}

static const struct object *live_region(const void *descriptor)
{
    const struct object *object;
    LIST_FOREACH(object, &objects, link)
        if (object == descriptor && object->kind == KIND_MR && object->mr.enabled)
            return object;
    return NULL;
}

/* Checks a buffer's descriptor, and replaces it by the provider's. False after a violation. */
bool mr_resolve(enum function function, const struct object *endpoint, struct iovec buffer,
                uint64_t access, bool optional, void **descriptor)
{
    const void *given = *descriptor;
    const struct object *mr = given ? live_region(given) : NULL;
    if (mr)
        *descriptor = REAL(&mr->face.mr)->mem_desc;
    else if (checks_descriptors())
        *descriptor = NULL;
    if (!checks_descriptors() || buffer.iov_len == 0 ||
        (!given && (optional || !knobs.demand.mr_local)))
        return true;

    const char *fault = !given ? "a buffer has no descriptor"
                        : !mr  ? "a descriptor is not that of a live registration"
                        : mr->domain_id != endpoint->domain_id ? "a region is of another domain"
                        : !covers(mr, buffer)                  ? "a buffer is outside its region"
                        : access & ~mr->mr.access ? "a region lacks the access that is needed"
                                                  : NULL;
    if (fault) {
        violation(VIOLATION_MR_LOCAL, function, fault);
        return false;
    }
    if (mr->mr.endpoint_id && mr->mr.endpoint_id != endpoint->ep.root_id) {
        violation(VIOLATION_MR_ENDPOINT, function, "a region is bound to another endpoint");
        return false;
    }
    return true;
}

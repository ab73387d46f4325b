/* What every posted operation goes through: FI_EAGAIN storms, and the demands. */
#include "post.h"
#include <rdma/fi_trigger.h>

#define NOT_A_POST(name)
#define AS_FLAGS(name, flags) [CALL_##name] = flags,
static const uint64_t function_flags[FUNCTION_COUNT] = {FUNCTIONS(NOT_A_POST, AS_FLAGS)};

struct buffers buffers(const struct iovec *iov, void **descriptors, size_t count)
{
    struct buffers list = {.count = count, .has_descriptors = descriptors};
    list.original = count > 1 ? iov : NULL;
    for (size_t index = 0; index < count && index < MAX_IOV && iov; index++) {
        list.iov[index] = iov[index];
        list.descriptors[index] = descriptors ? descriptors[index] : NULL;
    }
    return list;
}

struct buffers buffer(const void *bytes, size_t length, void *descriptor)
{
    return buffers(&(struct iovec){(void *)bytes, length}, &descriptor, 1);
}

/* One byte for a type that the layer does not know, which only weakens its checks. */
static size_t size_of(enum fi_datatype type)
{
    /* In the order of the enumeration, from FI_INT8 to FI_UINT128. */
    static const size_t sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16, 16, 32, 16, 16};
    return (size_t)type < COUNT_OF(sizes) ? sizes[type] : 1;
}

struct buffers element_vector(const struct fi_ioc *ioc, void **descriptors, size_t count,
                              enum fi_datatype type)
{
    struct iovec iov[MAX_IOV] = {0};
    for (size_t index = 0; index < count && index < MAX_IOV && ioc; index++)
        if (ioc[index].addr)
            iov[index] = (struct iovec){ioc[index].addr, ioc[index].count * size_of(type)};
    struct buffers list = buffers(iov, descriptors, count);
    list.original = NULL;
    return list;
}

struct buffers elements(const void *first, size_t count, void *descriptor, enum fi_datatype type)
{
    return element_vector(&(struct fi_ioc){(void *)first, count}, &descriptor, 1, type);
}

/* Takes fi_rma_iov or fi_rma_ioc, which are laid out alike. */
struct targets targets(const void *iov, size_t count)
{
    struct targets list = {.count = count};
    if (count > 0 && count <= MAX_IOV)
        memcpy(list.iov, iov, count * sizeof *list.iov);
    return list;
}

struct targets target(uint64_t address, uint64_t key)
{
    return targets(&(struct fi_rma_iov){.addr = address, .key = key}, 1);
}

static bool storm_refuses(const struct post *post)
{
    bool refuses = false;
    if (knobs.eagain.next > 0) {
        knobs.eagain.next--;
        refuses = true;
    } else if (knobs.eagain.peer != -1 && post->peer == (fi_addr_t)knobs.eagain.peer) {
        refuses = !(post->flags & FI_RECV);
    }
    refuses |= chance(knobs.eagain.percent, -knobs.calls[CALL_ANY_POST]);
    knobs.faults += refuses;
    return refuses;
}

/* efa registers for itself what a message fills of the library's sink, which ends a receive. */
static bool is_sink_of_efa(const struct post *post, const struct buffers *list, size_t index)
{
    const struct fi_info *info = object_of(post->ep)->info_copy;
    return post->flags & FI_RECV && index > 0 && index + 1 == list->count && info &&
           info->ep_attr->protocol == FI_PROTO_EFA;
}

static bool resolve_buffers(struct post *post, struct buffers *list, uint64_t access, bool optional)
{
    for (size_t index = 0; index < list->count; index++)
        if (!mr_resolve(post->function, object_of(post->ep), list->iov[index], access,
                        optional || is_sink_of_efa(post, list, index), &list->descriptors[index]))
            return false;
    return true;
}

static bool resolve_memory(struct post *post)
{
    uint64_t access = post->flags & (FI_SEND | FI_RECV | FI_READ | FI_WRITE);
    bool optional = post->flags & (FI_INJECT | FI_PEEK | FI_DISCARD);
    if (!resolve_buffers(post, &post->local, access, optional) ||
        !resolve_buffers(post, &post->compare, access, optional) ||
        !resolve_buffers(post, &post->result, post->flags & FI_ATOMIC ? FI_READ : 0, false))
        return false;
    int mr_mode = object_of(post->ep)->emulated.mr_mode;
    for (size_t index = 0; index < post->remote.count; index++) {
        struct fi_rma_iov *remote = &post->remote.iov[index];
        if (mr_mode & FI_MR_ENDPOINT && remote->key == FI_KEY_NOTAVAIL) {
            violation(VIOLATION_MR_ENDPOINT, post->function, "a key was read before fi_mr_enable");
            return false;
        }
        if (mr_mode & FI_MR_VIRT_ADDR)
            remote->addr -= mr_base_of_key(remote->key);
    }
    return true;
}

/* The prefix is the provider's to overwrite, and is not part of the message. */
static bool consume_prefix(struct post *post, size_t prefix)
{
    struct iovec *first = &post->local.iov[0];
    if (first->iov_len < prefix) {
        violation(VIOLATION_MSG_PREFIX, post->function, "the first buffer lacks the prefix");
        return false;
    }
    if (!(post->flags & FI_INJECT))
        memset(first->iov_base, SCRIBBLE, prefix);
    *first = (struct iovec){(char *)first->iov_base + prefix, first->iov_len - prefix};
    return true;
}

static int check_sizes(const struct post *post)
{
    size_t length = 0, most = knobs.demand.max_msg_size, data_size = knobs.demand.cq_data_size;
    for (size_t index = 0; index < post->local.count; index++)
        length += post->local.iov[index].iov_len;
    if (most > 0 && length > most && !(post->flags & FI_RECV)) {
        violation(VIOLATION_MAX_MSG_SIZE, post->function, "the transfer is too long");
        return -FI_EMSGSIZE;
    }
    if (data_size > 0 && data_size < sizeof post->data && post->flags & FI_REMOTE_CQ_DATA &&
        post->data >> 8 * data_size) {
        violation(VIOLATION_CQ_DATA_SIZE, post->function, "the immediate data is too wide");
        return -FI_EINVAL;
    }
    return 0;
}

static int check(struct post *post)
{
    const struct object *endpoint = object_of(post->ep);
    uint64_t own_flags = function_flags[post->function];
    if (!post->has_flags)
        post->flags = endpoint->ep.default_flags[own_flags & FI_RECV ? RECEIVE : TRANSMIT];
    post->flags |= own_flags;
    if (post->local.count > MAX_IOV || post->compare.count > MAX_IOV ||
        post->result.count > MAX_IOV || post->remote.count > MAX_IOV)
        return -FI_EINVAL;
    if (storm_refuses(post))
        return -FI_EAGAIN;
    bool is_bare = knobs.demand.bare_sends && !(own_flags & FI_RECV);
    size_t prefix =
        endpoint->emulated.mode & FI_MSG_PREFIX && !is_bare ? knobs.demand.msg_prefix : 0;
    if (!resolve_memory(post) || (prefix > 0 && !consume_prefix(post, prefix)))
        return -FI_EINVAL;
    int error = check_sizes(post);
    if (!error && !(own_flags & FI_INJECT))
        post->pending = pending_add(post->function, endpoint, post->context, post->flags, prefix);
    if (post->pending && post->local.original && endpoint->emulated.mode & FI_ASYNC_IOV)
        pending_borrow_list(post->pending, post->local.original, post->local.count);
    return error;
}

static struct fid_cntr **trigger_counter(const struct post *post)
{
    return &((struct fi_triggered_context *)post->context)->trigger.threshold.cntr;
}

/* Returns the error to refuse the post with; after zero, post_finish must follow. */
int post_prepare(struct post *post)
{
    layer_lock();
    int error = check(post);
    layer_unlock();
    if (!error && post->flags & FI_TRIGGER && post->context) {
        post->trigger = *trigger_counter(post);
        *trigger_counter(post) = (struct fid_cntr *)unwrap((struct fid *)post->trigger);
    }
    return error;
}

ssize_t post_finish(struct post *post, ssize_t result)
{
    /* An accepted operation's context is no longer ours; a refused one may be posted again. */
    if (result && post->trigger)
        *trigger_counter(post) = post->trigger;
    layer_lock();
    if (result == 0)
        object_of(post->ep)->ep.batch_open[post->flags & FI_RECV ? RECEIVE : TRANSMIT] =
            post->flags & FI_MORE;
    if (post->pending && result == 0)
        pending_accept(post->pending);
    else if (post->pending)
        pending_withdraw(post->pending);
    layer_unlock();
    return result;
}

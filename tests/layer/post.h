/* One description for every call that posts an operation, so that one function can check it. */
#pragma once

#include "layer.h"

/* Copies of the application's arrays. A count above MAX_IOV makes the post fail. */
struct buffers {
    size_t count;
    struct iovec iov[MAX_IOV];
    void *descriptors[MAX_IOV];
    bool has_descriptors;
    const struct iovec *original; /* only where the application gave one, of several pieces */
};

struct targets {
    size_t count;
    struct fi_rma_iov iov[MAX_IOV];
};

struct post {
    enum function function;
    struct fid_ep *ep;
    fi_addr_t peer;
    void *context;
    bool has_flags; /* otherwise the endpoint's defaults apply */
    uint64_t flags, data;
    struct buffers local, compare, result;
    struct targets remote;
    struct pending *pending;
    struct fid_cntr *trigger;
};

struct buffers buffers(const struct iovec *iov, void **descriptors, size_t count);
struct buffers buffer(const void *bytes, size_t length, void *descriptor);
struct buffers element_vector(const struct fi_ioc *ioc, void **descriptors, size_t count,
                              enum fi_datatype type);
struct buffers elements(const void *first, size_t count, void *descriptor, enum fi_datatype type);
struct targets targets(const void *iov, size_t count);
struct targets target(uint64_t address, uint64_t key);

int post_prepare(struct post *post);
ssize_t post_finish(struct post *post, ssize_t result);

/* Declares `post`. What follows the context are further initialisers. */
#define DESCRIBE(name, endpoint, to, operation_context, ...)                                       \
    struct post post = {.function = CALL_##name,                                                   \
                        .ep = endpoint,                                                            \
                        .peer = to,                                                                \
                        .context = operation_context,                                              \
                        __VA_ARGS__}
#define WITH_FLAGS(value) .has_flags = true, .flags = value

/* Checks `post` and, only then, evaluates the arguments and calls the provider. */
#define SUBMIT(table, member, ...)                                                                 \
    (is_for_tcp_alone(post.context)                                                                \
         ? PROVIDER(post.ep, table, member, __VA_ARGS__)                                           \
         : GUARD(post.function, post.ep,                                                           \
                 post_prepare(&post)                                                               \
                     ?: post_finish(&post, PROVIDER(post.ep, table, member, __VA_ARGS__))))

/* A provider ends a batch when a call fails, but it never learns of the failures made here. */
#define PASSED(flags) ((flags) & ~FI_MORE)

/* The checked arguments, in the order in which libfabric's functions take them. */
#define DESCRIPTOR(list) post.list.descriptors[0]
#define DESCRIPTORS(list) (post.list.has_descriptors ? post.list.descriptors : NULL)
#define BYTES post.local.iov[0].iov_base, post.local.iov[0].iov_len
#define BUFFER BYTES, DESCRIPTOR(local)
#define VECTOR post.local.iov, DESCRIPTORS(local), post.local.count
#define TARGET post.remote.iov[0].addr, post.remote.iov[0].key

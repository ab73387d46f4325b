/* The table of remote reads and writes. */
#include "post.h"

/* Points a copy of the application's message at the checked descriptors and targets. */
#define CHECKED(copy) (copy.desc = DESCRIPTORS(local), copy.rma_iov = post.remote.iov, &copy)

static ssize_t rma_read(struct fid_ep *ep, void *bytes, size_t length, void *descriptor,
                        fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
    DESCRIBE(fi_read, ep, peer, context, .local = buffer(bytes, length, descriptor),
             .remote = target(address, key));
    return SUBMIT(rma, read, BUFFER, peer, TARGET, context);
}

static ssize_t rma_readv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                         size_t count, fi_addr_t peer, uint64_t address, uint64_t key,
                         void *context)
{
    DESCRIBE(fi_readv, ep, peer, context, .local = buffers(iov, descriptors, count),
             .remote = target(address, key));
    return SUBMIT(rma, readv, VECTOR, peer, TARGET, context);
}

static ssize_t rma_readmsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
    DESCRIBE(fi_readmsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count),
             .remote = targets(message->rma_iov, message->rma_iov_count));
    struct fi_msg_rma copy = *message;
    return SUBMIT(rma, readmsg, CHECKED(copy), PASSED(flags));
}

static ssize_t rma_write(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor,
                         fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
    DESCRIBE(fi_write, ep, peer, context, .local = buffer(bytes, length, descriptor),
             .remote = target(address, key));
    return SUBMIT(rma, write, BUFFER, peer, TARGET, context);
}

static ssize_t rma_writev(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                          size_t count, fi_addr_t peer, uint64_t address, uint64_t key,
                          void *context)
{
    DESCRIBE(fi_writev, ep, peer, context, .local = buffers(iov, descriptors, count),
             .remote = target(address, key));
    return SUBMIT(rma, writev, VECTOR, peer, TARGET, context);
}

static ssize_t rma_writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
    DESCRIBE(fi_writemsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count),
             .remote = targets(message->rma_iov, message->rma_iov_count));
    struct fi_msg_rma copy = *message;
    return SUBMIT(rma, writemsg, CHECKED(copy), PASSED(flags));
}

static ssize_t rma_writedata(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor,
                             uint64_t data, fi_addr_t peer, uint64_t address, uint64_t key,
                             void *context)
{
    DESCRIBE(fi_writedata, ep, peer, context, .data = data,
             .local = buffer(bytes, length, descriptor), .remote = target(address, key));
    return SUBMIT(rma, writedata, BUFFER, data, peer, TARGET, context);
}

static ssize_t rma_inject(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t peer,
                          uint64_t address, uint64_t key)
{
    DESCRIBE(fi_inject_write, ep, peer, NULL, .local = buffer(bytes, length, NULL),
             .remote = target(address, key));
    return SUBMIT(rma, inject, BYTES, peer, TARGET);
}

static ssize_t rma_injectdata(struct fid_ep *ep, const void *bytes, size_t length, uint64_t data,
                              fi_addr_t peer, uint64_t address, uint64_t key)
{
    DESCRIBE(fi_inject_writedata, ep, peer, NULL, .data = data,
             .local = buffer(bytes, length, NULL), .remote = target(address, key));
    return SUBMIT(rma, injectdata, BYTES, data, peer, TARGET);
}

struct fi_ops_rma rma_ops = {
    .size = sizeof rma_ops,
    .read = rma_read,
    .readv = rma_readv,
    .readmsg = rma_readmsg,
    .write = rma_write,
    .writev = rma_writev,
    .writemsg = rma_writemsg,
    .writedata = rma_writedata,
    .inject = rma_inject,
    .injectdata = rma_injectdata,
};

/* The tables of untagged and tagged messages. */
#include "post.h"

/* Points a copy of the application's message at the checked buffers. */
#define CHECKED(copy) (copy.msg_iov = post.local.iov, copy.desc = DESCRIPTORS(local), &copy)

static ssize_t msg_recv(struct fid_ep *ep, void *bytes, size_t length, void *descriptor,
                        fi_addr_t peer, void *context)
{
    DESCRIBE(fi_recv, ep, peer, context, .local = buffer(bytes, length, descriptor));
    return SUBMIT(msg, recv, BUFFER, peer, context);
}

static ssize_t msg_recvv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                         size_t count, fi_addr_t peer, void *context)
{
    DESCRIBE(fi_recvv, ep, peer, context, .local = buffers(iov, descriptors, count));
    return SUBMIT(msg, recvv, VECTOR, peer, context);
}

static ssize_t msg_recvmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
    DESCRIBE(fi_recvmsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count));
    struct fi_msg copy = *message;
    return SUBMIT(msg, recvmsg, CHECKED(copy), PASSED(flags));
}

static ssize_t msg_send(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor,
                        fi_addr_t peer, void *context)
{
    DESCRIBE(fi_send, ep, peer, context, .local = buffer(bytes, length, descriptor));
    return SUBMIT(msg, send, BUFFER, peer, context);
}

static ssize_t msg_sendv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                         size_t count, fi_addr_t peer, void *context)
{
    DESCRIBE(fi_sendv, ep, peer, context, .local = buffers(iov, descriptors, count));
    return SUBMIT(msg, sendv, VECTOR, peer, context);
}

static ssize_t msg_sendmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
    DESCRIBE(fi_sendmsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count));
    struct fi_msg copy = *message;
    return SUBMIT(msg, sendmsg, CHECKED(copy), PASSED(flags));
}

static ssize_t msg_senddata(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor,
                            uint64_t data, fi_addr_t peer, void *context)
{
    DESCRIBE(fi_senddata, ep, peer, context, .data = data,
             .local = buffer(bytes, length, descriptor));
    return SUBMIT(msg, senddata, BUFFER, data, peer, context);
}

static ssize_t msg_inject(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t peer)
{
    DESCRIBE(fi_inject, ep, peer, NULL, .local = buffer(bytes, length, NULL));
    return SUBMIT(msg, inject, BYTES, peer);
}

static ssize_t msg_injectdata(struct fid_ep *ep, const void *bytes, size_t length, uint64_t data,
                              fi_addr_t peer)
{
    DESCRIBE(fi_injectdata, ep, peer, NULL, .data = data, .local = buffer(bytes, length, NULL));
    return SUBMIT(msg, injectdata, BYTES, data, peer);
}

struct fi_ops_msg msg_ops = {
    .size = sizeof msg_ops,
    .recv = msg_recv,
    .recvv = msg_recvv,
    .recvmsg = msg_recvmsg,
    .send = msg_send,
    .sendv = msg_sendv,
    .sendmsg = msg_sendmsg,
    .senddata = msg_senddata,
    .inject = msg_inject,
    .injectdata = msg_injectdata,
};

static ssize_t tagged_recv(struct fid_ep *ep, void *bytes, size_t length, void *descriptor,
                           fi_addr_t peer, uint64_t tag, uint64_t ignore, void *context)
{
    DESCRIBE(fi_trecv, ep, peer, context, .local = buffer(bytes, length, descriptor));
    return SUBMIT(tagged, recv, BUFFER, peer, tag, ignore, context);
}

static ssize_t tagged_recvv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                            size_t count, fi_addr_t peer, uint64_t tag, uint64_t ignore,
                            void *context)
{
    DESCRIBE(fi_trecvv, ep, peer, context, .local = buffers(iov, descriptors, count));
    return SUBMIT(tagged, recvv, VECTOR, peer, tag, ignore, context);
}

static ssize_t tagged_recvmsg(struct fid_ep *ep, const struct fi_msg_tagged *message,
                              uint64_t flags)
{
    DESCRIBE(fi_trecvmsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count));
    struct fi_msg_tagged copy = *message;
    return SUBMIT(tagged, recvmsg, CHECKED(copy), PASSED(flags));
}

static ssize_t tagged_send(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor,
                           fi_addr_t peer, uint64_t tag, void *context)
{
    DESCRIBE(fi_tsend, ep, peer, context, .local = buffer(bytes, length, descriptor));
    return SUBMIT(tagged, send, BUFFER, peer, tag, context);
}

static ssize_t tagged_sendv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                            size_t count, fi_addr_t peer, uint64_t tag, void *context)
{
    DESCRIBE(fi_tsendv, ep, peer, context, .local = buffers(iov, descriptors, count));
    return SUBMIT(tagged, sendv, VECTOR, peer, tag, context);
}

static ssize_t tagged_sendmsg(struct fid_ep *ep, const struct fi_msg_tagged *message,
                              uint64_t flags)
{
    DESCRIBE(fi_tsendmsg, ep, message->addr, message->context, WITH_FLAGS(flags),
             .data = message->data,
             .local = buffers(message->msg_iov, message->desc, message->iov_count));
    struct fi_msg_tagged copy = *message;
    return SUBMIT(tagged, sendmsg, CHECKED(copy), PASSED(flags));
}

static ssize_t tagged_senddata(struct fid_ep *ep, const void *bytes, size_t length,
                               void *descriptor, uint64_t data, fi_addr_t peer, uint64_t tag,
                               void *context)
{
    DESCRIBE(fi_tsenddata, ep, peer, context, .data = data,
             .local = buffer(bytes, length, descriptor));
    return SUBMIT(tagged, senddata, BUFFER, data, peer, tag, context);
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t peer,
                             uint64_t tag)
{
    DESCRIBE(fi_tinject, ep, peer, NULL, .local = buffer(bytes, length, NULL));
    return SUBMIT(tagged, inject, BYTES, peer, tag);
}

static ssize_t tagged_injectdata(struct fid_ep *ep, const void *bytes, size_t length, uint64_t data,
                                 fi_addr_t peer, uint64_t tag)
{
    DESCRIBE(fi_tinjectdata, ep, peer, NULL, .data = data, .local = buffer(bytes, length, NULL));
    return SUBMIT(tagged, injectdata, BYTES, data, peer, tag);
}

struct fi_ops_tagged tagged_ops = {
    .size = sizeof tagged_ops,
    .recv = tagged_recv,
    .recvv = tagged_recvv,
    .recvmsg = tagged_recvmsg,
    .send = tagged_send,
    .sendv = tagged_sendv,
    .sendmsg = tagged_sendmsg,
    .senddata = tagged_senddata,
    .inject = tagged_inject,
    .injectdata = tagged_injectdata,
};

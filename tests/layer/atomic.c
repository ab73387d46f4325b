/* The table of atomic operations. */
#include "post.h"

/* An atomic read ignores its operands. */
#define USED(operands, op) ((op) == FI_ATOMIC_READ ? NULL : (operands))

#define PARTS_OF(copy)                                                                             \
    .data = copy.data, .remote = targets(copy.rma_iov, copy.rma_iov_count),                        \
    .local = element_vector(USED(copy.msg_iov, copy.op), copy.desc, copy.iov_count, copy.datatype)

/* Points a copy of the application's message at the checked descriptors and targets. */
#define CHECKED(copy)                                                                              \
    (copy.desc = DESCRIPTORS(local), copy.rma_iov = (struct fi_rma_ioc *)post.remote.iov, &copy)

static ssize_t atomic_write(struct fid_ep *ep, const void *operands, size_t count, void *descriptor,
                            fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype type,
                            enum fi_op op, void *context)
{
    DESCRIBE(fi_atomic, ep, peer, context,
             .local = elements(USED(operands, op), count, descriptor, type),
             .remote = target(address, key));
    return SUBMIT(atomic, write, operands, count, DESCRIPTOR(local), peer, TARGET, type, op,
                  context);
}

static ssize_t atomic_writev(struct fid_ep *ep, const struct fi_ioc *operands, void **descriptors,
                             size_t count, fi_addr_t peer, uint64_t address, uint64_t key,
                             enum fi_datatype type, enum fi_op op, void *context)
{
    DESCRIBE(fi_atomicv, ep, peer, context,
             .local = element_vector(USED(operands, op), descriptors, count, type),
             .remote = target(address, key));
    return SUBMIT(atomic, writev, operands, DESCRIPTORS(local), count, peer, TARGET, type, op,
                  context);
}

static ssize_t atomic_writemsg(struct fid_ep *ep, const struct fi_msg_atomic *message,
                               uint64_t flags)
{
    struct fi_msg_atomic copy = *message;
    DESCRIBE(fi_atomicmsg, ep, copy.addr, copy.context, WITH_FLAGS(flags), PARTS_OF(copy));
    return SUBMIT(atomic, writemsg, CHECKED(copy), PASSED(flags));
}

static ssize_t atomic_inject(struct fid_ep *ep, const void *operands, size_t count, fi_addr_t peer,
                             uint64_t address, uint64_t key, enum fi_datatype type, enum fi_op op)
{
    DESCRIBE(fi_inject_atomic, ep, peer, NULL, .local = elements(operands, count, NULL, type),
             .remote = target(address, key));
    return SUBMIT(atomic, inject, operands, count, peer, TARGET, type, op);
}

static ssize_t atomic_readwrite(struct fid_ep *ep, const void *operands, size_t count,
                                void *descriptor, void *result, void *result_descriptor,
                                fi_addr_t peer, uint64_t address, uint64_t key,
                                enum fi_datatype type, enum fi_op op, void *context)
{
    DESCRIBE(fi_fetch_atomic, ep, peer, context,
             .local = elements(USED(operands, op), count, descriptor, type),
             .result = elements(result, count, result_descriptor, type),
             .remote = target(address, key));
    return SUBMIT(atomic, readwrite, operands, count, DESCRIPTOR(local), result, DESCRIPTOR(result),
                  peer, TARGET, type, op, context);
}

static ssize_t atomic_readwritev(struct fid_ep *ep, const struct fi_ioc *operands,
                                 void **descriptors, size_t count, struct fi_ioc *results,
                                 void **result_descriptors, size_t result_count, fi_addr_t peer,
                                 uint64_t address, uint64_t key, enum fi_datatype type,
                                 enum fi_op op, void *context)
{
    DESCRIBE(fi_fetch_atomicv, ep, peer, context,
             .local = element_vector(USED(operands, op), descriptors, count, type),
             .result = element_vector(results, result_descriptors, result_count, type),
             .remote = target(address, key));
    return SUBMIT(atomic, readwritev, operands, DESCRIPTORS(local), count, results,
                  DESCRIPTORS(result), result_count, peer, TARGET, type, op, context);
}

static ssize_t atomic_readwritemsg(struct fid_ep *ep, const struct fi_msg_atomic *message,
                                   struct fi_ioc *results, void **result_descriptors,
                                   size_t result_count, uint64_t flags)
{
    struct fi_msg_atomic copy = *message;
    DESCRIBE(fi_fetch_atomicmsg, ep, copy.addr, copy.context, WITH_FLAGS(flags), PARTS_OF(copy),
             .result = element_vector(results, result_descriptors, result_count, copy.datatype));
    return SUBMIT(atomic, readwritemsg, CHECKED(copy), results, DESCRIPTORS(result), result_count,
                  PASSED(flags));
}

static ssize_t atomic_compwrite(struct fid_ep *ep, const void *operands, size_t count,
                                void *descriptor, const void *compare, void *compare_descriptor,
                                void *result, void *result_descriptor, fi_addr_t peer,
                                uint64_t address, uint64_t key, enum fi_datatype type,
                                enum fi_op op, void *context)
{
    DESCRIBE(fi_compare_atomic, ep, peer, context,
             .local = elements(USED(operands, op), count, descriptor, type),
             .compare = elements(compare, count, compare_descriptor, type),
             .result = elements(result, count, result_descriptor, type),
             .remote = target(address, key));
    return SUBMIT(atomic, compwrite, operands, count, DESCRIPTOR(local), compare,
                  DESCRIPTOR(compare), result, DESCRIPTOR(result), peer, TARGET, type, op, context);
}

static ssize_t atomic_compwritev(struct fid_ep *ep, const struct fi_ioc *operands,
                                 void **descriptors, size_t count, const struct fi_ioc *compares,
                                 void **compare_descriptors, size_t compare_count,
                                 struct fi_ioc *results, void **result_descriptors,
                                 size_t result_count, fi_addr_t peer, uint64_t address,
                                 uint64_t key, enum fi_datatype type, enum fi_op op, void *context)
{
    DESCRIBE(fi_compare_atomicv, ep, peer, context,
             .local = element_vector(USED(operands, op), descriptors, count, type),
             .compare = element_vector(compares, compare_descriptors, compare_count, type),
             .result = element_vector(results, result_descriptors, result_count, type),
             .remote = target(address, key));
    return SUBMIT(atomic, compwritev, operands, DESCRIPTORS(local), count, compares,
                  DESCRIPTORS(compare), compare_count, results, DESCRIPTORS(result), result_count,
                  peer, TARGET, type, op, context);
}

static ssize_t atomic_compwritemsg(struct fid_ep *ep, const struct fi_msg_atomic *message,
                                   const struct fi_ioc *compares, void **compare_descriptors,
                                   size_t compare_count, struct fi_ioc *results,
                                   void **result_descriptors, size_t result_count, uint64_t flags)
{
    struct fi_msg_atomic copy = *message;
    DESCRIBE(fi_compare_atomicmsg, ep, copy.addr, copy.context, WITH_FLAGS(flags), PARTS_OF(copy),
             .compare = element_vector(compares, compare_descriptors, compare_count, copy.datatype),
             .result = element_vector(results, result_descriptors, result_count, copy.datatype));
    return SUBMIT(atomic, compwritemsg, CHECKED(copy), compares, DESCRIPTORS(compare),
                  compare_count, results, DESCRIPTORS(result), result_count, PASSED(flags));
}

static int atomic_writevalid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op, size_t *count)
{
    return FORWARD(fi_atomicvalid, ep, atomic, writevalid, type, op, count);
}

static int atomic_readwritevalid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op,
                                 size_t *count)
{
    return FORWARD(fi_fetch_atomicvalid, ep, atomic, readwritevalid, type, op, count);
}

static int atomic_compwritevalid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op,
                                 size_t *count)
{
    return FORWARD(fi_compare_atomicvalid, ep, atomic, compwritevalid, type, op, count);
}

struct fi_ops_atomic atomic_ops = {
    .size = sizeof atomic_ops,
    .write = atomic_write,
    .writev = atomic_writev,
    .writemsg = atomic_writemsg,
    .inject = atomic_inject,
    .readwrite = atomic_readwrite,
    .readwritev = atomic_readwritev,
    .readwritemsg = atomic_readwritemsg,
    .compwrite = atomic_compwrite,
    .compwritev = atomic_compwritev,
    .compwritemsg = atomic_compwritemsg,
    .writevalid = atomic_writevalid,
    .readwritevalid = atomic_readwritevalid,
    .compwritevalid = atomic_compwritevalid,
};

/* The table of collective operations. A result's length depends on the group, so only its first
 * element is checked. */
#include "post.h"

static ssize_t collective_barrier(struct fid_ep *ep, fi_addr_t group, void *context)
{
    DESCRIBE(fi_barrier, ep, group, context, .flags = 0);
    return SUBMIT(collective, barrier, group, context);
}

static ssize_t collective_barrier2(struct fid_ep *ep, fi_addr_t group, uint64_t flags,
                                   void *context)
{
    DESCRIBE(fi_barrier, ep, group, context, WITH_FLAGS(flags));
    return SUBMIT(collective, barrier2, group, flags, context);
}

static ssize_t collective_broadcast(struct fid_ep *ep, void *values, size_t count, void *descriptor,
                                    fi_addr_t group, fi_addr_t root, enum fi_datatype type,
                                    uint64_t flags, void *context)
{
    DESCRIBE(fi_broadcast, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type));
    return SUBMIT(collective, broadcast, values, count, DESCRIPTOR(local), group, root, type, flags,
                  context);
}

static ssize_t collective_alltoall(struct fid_ep *ep, const void *values, size_t count,
                                   void *descriptor, void *result, void *result_descriptor,
                                   fi_addr_t group, enum fi_datatype type, uint64_t flags,
                                   void *context)
{
    DESCRIBE(fi_alltoall, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, alltoall, values, count, DESCRIPTOR(local), result,
                  DESCRIPTOR(result), group, type, flags, context);
}

static ssize_t collective_allreduce(struct fid_ep *ep, const void *values, size_t count,
                                    void *descriptor, void *result, void *result_descriptor,
                                    fi_addr_t group, enum fi_datatype type, enum fi_op op,
                                    uint64_t flags, void *context)
{
    DESCRIBE(fi_allreduce, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, allreduce, values, count, DESCRIPTOR(local), result,
                  DESCRIPTOR(result), group, type, op, flags, context);
}

static ssize_t collective_allgather(struct fid_ep *ep, const void *values, size_t count,
                                    void *descriptor, void *result, void *result_descriptor,
                                    fi_addr_t group, enum fi_datatype type, uint64_t flags,
                                    void *context)
{
    DESCRIBE(fi_allgather, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, allgather, values, count, DESCRIPTOR(local), result,
                  DESCRIPTOR(result), group, type, flags, context);
}

static ssize_t collective_reduce_scatter(struct fid_ep *ep, const void *values, size_t count,
                                         void *descriptor, void *result, void *result_descriptor,
                                         fi_addr_t group, enum fi_datatype type, enum fi_op op,
                                         uint64_t flags, void *context)
{
    DESCRIBE(fi_reduce_scatter, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, reduce_scatter, values, count, DESCRIPTOR(local), result,
                  DESCRIPTOR(result), group, type, op, flags, context);
}

static ssize_t collective_reduce(struct fid_ep *ep, const void *values, size_t count,
                                 void *descriptor, void *result, void *result_descriptor,
                                 fi_addr_t group, fi_addr_t root, enum fi_datatype type,
                                 enum fi_op op, uint64_t flags, void *context)
{
    DESCRIBE(fi_reduce, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, reduce, values, count, DESCRIPTOR(local), result, DESCRIPTOR(result),
                  group, root, type, op, flags, context);
}

static ssize_t collective_scatter(struct fid_ep *ep, const void *values, size_t count,
                                  void *descriptor, void *result, void *result_descriptor,
                                  fi_addr_t group, fi_addr_t root, enum fi_datatype type,
                                  uint64_t flags, void *context)
{
    DESCRIBE(fi_scatter, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, scatter, values, count, DESCRIPTOR(local), result, DESCRIPTOR(result),
                  group, root, type, flags, context);
}

static ssize_t collective_gather(struct fid_ep *ep, const void *values, size_t count,
                                 void *descriptor, void *result, void *result_descriptor,
                                 fi_addr_t group, fi_addr_t root, enum fi_datatype type,
                                 uint64_t flags, void *context)
{
    DESCRIBE(fi_gather, ep, group, context, WITH_FLAGS(flags),
             .local = elements(values, count, descriptor, type),
             .result = elements(result, 1, result_descriptor, type));
    return SUBMIT(collective, gather, values, count, DESCRIPTOR(local), result, DESCRIPTOR(result),
                  group, root, type, flags, context);
}

struct fi_ops_collective collective_ops = {
    .size = sizeof collective_ops,
    .barrier = collective_barrier,
    .barrier2 = collective_barrier2,
    .broadcast = collective_broadcast,
    .alltoall = collective_alltoall,
    .allreduce = collective_allreduce,
    .allgather = collective_allgather,
    .reduce_scatter = collective_reduce_scatter,
    .reduce = collective_reduce,
    .scatter = collective_scatter,
    .gather = collective_gather,
};

/* The domain's table. */
#include "layer.h"

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av,
                   void *context)
{
    int result = FORWARD(fi_av_open, domain, ops, av_open, attr, av, context);
    if (result == 0)
        av_install(&wrap(KIND_AV, av, domain)->face.av);
    return result;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
                   void *context)
{
    int result = FORWARD(fi_cq_open, domain, ops, cq_open, attr, cq, context);
    if (result == 0)
        cq_install(wrap(KIND_CQ, cq, domain), attr->format);
    return result;
}

static int open_counter(struct fid_domain *domain, struct fi_cntr_attr *attr,
                        struct fid_cntr **counter, void *context)
{
    int result = FORWARD(fi_cntr_open, domain, ops, cntr_open, attr, counter, context);
    if (result == 0)
        wrap(KIND_CNTR, counter, domain)->face.cntr.ops = &cntr_ops;
    return result;
}

static int open_poll_set(struct fid_domain *domain, struct fi_poll_attr *attr,
                         struct fid_poll **set)
{
    int result = FORWARD(fi_poll_open, domain, ops, poll_open, attr, set);
    if (result == 0)
        wrap(KIND_POLL, set, domain)->face.poll.ops = &poll_ops;
    return result;
}

static int open_any_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                             bool scalable, uint64_t flags, void *context)
{
    struct emulated emulated;
    struct fi_info *copy = info_for_provider(info, &emulated), *given = copy ? copy : info;
    int result = scalable ? FORWARD(fi_scalable_ep, domain, ops, scalable_ep, given, ep, context)
                 : flags  ? FORWARD(fi_endpoint, domain, ops, endpoint2, given, ep, flags, context)
                          : FORWARD(fi_endpoint, domain, ops, endpoint, given, ep, context);
    info_adopt(result ? NULL : endpoint_wrap(ep, domain, info->tx_attr, info->rx_attr), copy,
               emulated);
    return result;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context)
{
    return open_any_endpoint(domain, info, ep, false, 0, context);
}

static int open_endpoint2(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                          uint64_t flags, void *context)
{
    return open_any_endpoint(domain, info, ep, false, flags, context);
}

static int open_scalable(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context)
{
    return open_any_endpoint(domain, info, ep, true, 0, context);
}

static int open_shared_transmit(struct fid_domain *domain, struct fi_tx_attr *attr,
                                struct fid_stx **stx, void *context)
{
    int result = FORWARD(fi_stx_context, domain, ops, stx_ctx, attr, stx, context);
    if (result == 0)
        endpoint_wrap(stx, domain, attr, NULL);
    return result;
}

static int open_shared_receive(struct fid_domain *domain, struct fi_rx_attr *attr,
                               struct fid_ep **srx, void *context)
{
    if (is_for_tcp_alone(context))
        return PROVIDER(domain, ops, srx_ctx, attr, srx, context);
    int result = FORWARD(fi_srx_context, domain, ops, srx_ctx, attr, srx, context);
    if (result == 0)
        endpoint_wrap(srx, domain, NULL, attr);
    return result;
}

static int query_atomic(struct fid_domain *domain, enum fi_datatype type, enum fi_op op,
                        struct fi_atomic_attr *attr, uint64_t flags)
{
    return FORWARD(fi_query_atomic, domain, ops, query_atomic, type, op, attr, flags);
}

static int query_collective(struct fid_domain *domain, enum fi_collective_op op,
                            struct fi_collective_attr *attr, uint64_t flags)
{
    return FORWARD(fi_query_collective, domain, ops, query_collective, op, attr, flags);
}

static struct fi_ops_domain domain_ops = {
    .size = sizeof domain_ops,
    .av_open = open_av,
    .cq_open = open_cq,
    .cntr_open = open_counter,
    .poll_open = open_poll_set,
    .endpoint = open_endpoint,
    .endpoint2 = open_endpoint2,
    .scalable_ep = open_scalable,
    .stx_ctx = open_shared_transmit,
    .srx_ctx = open_shared_receive,
    .query_atomic = query_atomic,
    .query_collective = query_collective,
};

void domain_install(struct fid_domain *domain)
{
    domain->ops = &domain_ops;
    domain->mr = &registration_ops;
}

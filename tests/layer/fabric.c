/* The fabric's table. */
#include "layer.h"

static int open_domain2(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                        uint64_t flags, void *context)
{
    struct emulated emulated;
    struct fi_info *copy = info_for_provider(info, &emulated), *given = copy ? copy : info;
    int result = flags ? FORWARD(fi_domain, fabric, ops, domain2, given, domain, flags, context)
                       : FORWARD(fi_domain, fabric, ops, domain, given, domain, context);
    struct object *object = result ? NULL : wrap(KIND_DOMAIN, domain, fabric);
    info_adopt(object, copy, emulated);
    if (object) {
        object->threading = info->domain_attr ? info->domain_attr->threading : FI_THREAD_SAFE;
        domain_install(*domain);
    }
    return result;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    return open_domain2(fabric, info, domain, 0, context);
}

static int open_listener(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **listener,
                         void *context)
{
    struct emulated emulated;
    struct fi_info *copy = info_for_provider(info, &emulated);
    int result =
        FORWARD(fi_passive_ep, fabric, ops, passive_ep, copy ? copy : info, listener, context);
    struct object *object = result ? NULL : wrap(KIND_PEP, listener, fabric);
    info_adopt(object, copy, emulated);
    if (object)
        listener_install(&object->face.ep);
    return result;
}

static int open_eq(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq,
                   void *context)
{
    int result = FORWARD(fi_eq_open, fabric, ops, eq_open, attr, eq, context);
    if (result == 0)
        wrap(KIND_EQ, eq, fabric)->face.eq.ops = &eq_ops;
    return result;
}

static int open_wait_set(struct fid_fabric *fabric, struct fi_wait_attr *attr,
                         struct fid_wait **set)
{
    return FORWARD(fi_wait_open, fabric, ops, wait_open, attr, set);
}

static int try_wait_real(struct fid_fabric *fabric, struct fid **fids, int count)
{
    struct fid *reals[count + 1];
    for (int index = 0; index < count; index++) {
        struct object *object = object_of(fids[index]);
        if (is_stand_in(fids[index]) && object->kind == KIND_CQ && cq_has_entries(object))
            return -FI_EAGAIN;
        reals[index] = unwrap(fids[index]);
    }
    return PROVIDER(fabric, ops, trywait, reals, count);
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count)
{
    return GUARD_ALL(CALL_fi_trywait, fids, count, try_wait_real(fabric, fids, count));
}

static struct fi_ops_fabric fabric_ops = {
    .size = sizeof fabric_ops,
    .domain = open_domain,
    .domain2 = open_domain2,
    .passive_ep = open_listener,
    .eq_open = open_eq,
    .wait_open = open_wait_set,
    .trywait = try_wait,
};

void fabric_wrap(struct fid_fabric **fabric)
{
    uint32_t api_version = (*fabric)->api_version;
    wrap(KIND_FABRIC, fabric, NULL)->api_version = api_version;
    (*fabric)->api_version = api_version;
    (*fabric)->ops = &fabric_ops;
}

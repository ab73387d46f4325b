/* The control and connection tables of endpoints, contexts and listeners. */
#include "layer.h"

/* FI_OPT_MAX_MSG_SIZE to FI_OPT_MAX_ATOMIC_SIZE, which older headers lack. */
enum { FIRST_SIZE_OPTION = 12, LAST_SIZE_OPTION = 15 };

/* For the members that take a bare fid. A listener's tables lie where an endpoint's do. */
#define FORWARD_FID(name, fid, table, member, ...)                                                 \
    GUARD(CALL_##name, fid, REAL((struct fid_ep *)fid)->table->member(REAL(fid), __VA_ARGS__))

static ssize_t cancel(struct fid *fid, void *context)
{
    if (is_for_tcp_alone(context))
        return REAL((struct fid_ep *)fid)->ops->cancel(REAL(fid), context);
    ssize_t result = FORWARD_FID(fi_cancel, fid, ops, cancel, context);
    if (result == 0)
        pending_note_cancel(object_of(fid), context);
    return result;
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *length)
{
    int result = FORWARD_FID(fi_getopt, fid, ops, getopt, level, name, value, length);
    if (result || level != FI_OPT_ENDPOINT || name < FIRST_SIZE_OPTION || name > LAST_SIZE_OPTION)
        return result;
    layer_lock();
    size_t *size = value, demand = knobs.demand.max_msg_size;
    if (demand > 0 && demand < *size)
        *size = demand;
    layer_unlock();
    return 0;
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t length)
{
    return FORWARD_FID(fi_setopt, fid, ops, setopt, level, name, value, length);
}

static int open_transmit(struct fid_ep *ep, int index, struct fi_tx_attr *attr, struct fid_ep **tx,
                         void *context)
{
    int result = FORWARD(fi_tx_context, ep, ops, tx_ctx, index, attr, tx, context);
    if (result == 0)
        endpoint_wrap(tx, ep, attr, NULL);
    return result;
}

static int open_receive(struct fid_ep *ep, int index, struct fi_rx_attr *attr, struct fid_ep **rx,
                        void *context)
{
    int result = FORWARD(fi_rx_context, ep, ops, rx_ctx, index, attr, rx, context);
    if (result == 0)
        endpoint_wrap(rx, ep, NULL, attr);
    return result;
}

static ssize_t receives_left(struct fid_ep *ep)
{
    return FORWARD(fi_rx_size_left, ep, ops, rx_size_left);
}

static ssize_t transmits_left(struct fid_ep *ep)
{
    return FORWARD(fi_tx_size_left, ep, ops, tx_size_left);
}

static struct fi_ops_ep ep_ops = {
    .size = sizeof ep_ops,
    .cancel = cancel,
    .getopt = get_option,
    .setopt = set_option,
    .tx_ctx = open_transmit,
    .rx_ctx = open_receive,
    .rx_size_left = receives_left,
    .tx_size_left = transmits_left,
};

static int set_name(struct fid *fid, void *address, size_t length)
{
    return FORWARD_FID(fi_setname, fid, cm, setname, address, length);
}

static int get_name(struct fid *fid, void *address, size_t *length)
{
    return FORWARD_FID(fi_getname, fid, cm, getname, address, length);
}

static int get_peer(struct fid_ep *ep, void *address, size_t *length)
{
    return FORWARD(fi_getpeer, ep, cm, getpeer, address, length);
}

static int cm_connect(struct fid_ep *ep, const void *address, const void *data, size_t length)
{
    return FORWARD(fi_connect, ep, cm, connect, address, data, length);
}

static int cm_listen(struct fid_pep *listener)
{
    return FORWARD(fi_listen, listener, cm, listen);
}

static int cm_accept(struct fid_ep *ep, const void *data, size_t length)
{
    return FORWARD(fi_accept, ep, cm, accept, data, length);
}

static int cm_reject(struct fid_pep *listener, struct fid *request, const void *data, size_t length)
{
    return FORWARD(fi_reject, listener, cm, reject, request, data, length);
}

static int cm_shutdown(struct fid_ep *ep, uint64_t flags)
{
    return FORWARD(fi_shutdown, ep, cm, shutdown, flags);
}

static int cm_join(struct fid_ep *ep, const void *address, uint64_t flags, struct fid_mc **group,
                   void *context)
{
    return FORWARD(fi_join, ep, cm, join, address, flags, group, context);
}

static struct fi_ops_cm cm_ops = {
    .size = sizeof cm_ops,
    .setname = set_name,
    .getname = get_name,
    .getpeer = get_peer,
    .connect = cm_connect,
    .listen = cm_listen,
    .accept = cm_accept,
    .reject = cm_reject,
    .shutdown = cm_shutdown,
    .join = cm_join,
};

void listener_install(struct fid_ep *face)
{
    face->ops = &ep_ops;
    face->cm = &cm_ops;
}

struct object *endpoint_wrap(void *real_slot, const void *parent, const struct fi_tx_attr *tx,
                             const struct fi_rx_attr *rx)
{
    struct object *object = wrap(KIND_EP, real_slot, parent);
    struct fid_ep *face = &object->face.ep;
    listener_install(face);
    face->msg = &msg_ops;
    face->tagged = &tagged_ops;
    face->rma = &rma_ops;
    face->atomic = &atomic_ops;
    face->collective = &collective_ops;

    const struct object *owner = object_of(parent);
    bool is_context = owner->kind == KIND_EP;
    object->ep.root_id = is_context ? owner->id : object->id;
    if (is_context)
        memcpy(object->ep.default_flags, owner->ep.default_flags, sizeof object->ep.default_flags);
    if (tx)
        object->ep.default_flags[TRANSMIT] = tx->op_flags;
    if (rx)
        object->ep.default_flags[RECEIVE] = rx->op_flags;
    if (is_context && object->threading == FI_THREAD_ENDPOINT)
        join_groups(object, owner);
    return object;
}

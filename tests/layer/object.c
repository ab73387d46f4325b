/* Stand-ins, and the operations that every kind of object has. */
#include "layer.h"

struct objects objects;
static struct fi_ops fid_ops;

bool is_stand_in(const struct fid *fid)
{
    return fid && fid->ops == &fid_ops;
}

struct fid *unwrap(struct fid *fid)
{
    return is_stand_in(fid) ? object_of(fid)->real : fid;
}

/* Replaces the pointer in `real_slot` by one to a stand-in, whose tables the caller fills in. */
struct object *wrap(enum kind kind, void *real_slot, const void *parent)
{
    static long last_id;
    struct fid **slot = real_slot;
    struct object *object = allocate(sizeof *object);
    object->real = *slot;
    object->face.fid = (struct fid){(*slot)->fclass, (*slot)->context, &fid_ops};
    object->kind = kind;
    struct fid **wrapped = kind == KIND_FABRIC ? &object->face.wrapped_fabric
                           : kind == KIND_CQ   ? &object->face.wrapped_cq
                           : kind == KIND_AV   ? &object->face.wrapped_av
                           : kind == KIND_EP   ? &object->face.wrapped_ep
                                               : &object->real;
    *wrapped = object->real;
    if (parent) {
        object->domain_id = object_of(parent)->domain_id;
        object->api_version = object_of(parent)->api_version;
        object->threading = object_of(parent)->threading;
        object->emulated = object_of(parent)->emulated;
    }
    layer_lock();
    object->id = ++last_id;
    if (kind == KIND_DOMAIN)
        object->domain_id = object->id;
    if (kind == KIND_EP || kind == KIND_CQ || kind == KIND_CNTR || kind == KIND_POLL)
        object->group = object->id;
    LIST_INSERT_HEAD(&objects, object, link);
    layer_unlock();
    *slot = &object->face.fid;
    return object;
}

void join_groups(const struct object *one, const struct object *other)
{
    layer_lock();
    long kept = other->group, dissolved = one->group;
    struct object *object;
    LIST_FOREACH(object, &objects, link)
        if (kept && dissolved && object->group == dissolved)
            object->group = kept;
    layer_unlock();
}

static int close_real(struct object *object)
{
    if (object->kind == KIND_EP && !mr_allows_close(object))
        return -FI_EBUSY;
    if (object->kind == KIND_EP)
        pending_abandon(object);
    return fi_close(object->real);
}

static int close_object(struct fid *fid)
{
    struct object *object = object_of(fid);
    int result = GUARD(CALL_fi_close, fid, close_real(object));
    if (result)
        return result;
    layer_lock();
    LIST_REMOVE(object, link);
    if (object->kind == KIND_EP)
        knobs.more_closed += object->ep.batch_open[TRANSMIT] || object->ep.batch_open[RECEIVE];
    if (object->kind == KIND_CQ)
        cq_discard(object);
    layer_unlock();
    info_free(object->info_copy);
    free(object);
    return 0;
}

static void note_bind(struct object *object, const struct object *target, uint64_t flags)
{
    /* A shared context serves its endpoints as a queue does; FI_THREAD_FID joins nothing. */
    if (object->threading == FI_THREAD_COMPLETION ||
        (object->threading == FI_THREAD_ENDPOINT && target->kind == KIND_EP))
        join_groups(object, target);
    layer_lock();
    if (target->kind == KIND_EQ)
        object->eq_id = target->id;
    for (enum direction direction = TRANSMIT; direction <= RECEIVE; direction++) {
        if (object->kind == KIND_EP && target->kind == KIND_CQ &&
            flags & (direction == RECEIVE ? FI_RECV : FI_TRANSMIT)) {
            object->ep.cq_id[direction] = target->id;
            object->ep.selective[direction] = flags & FI_SELECTIVE_COMPLETION;
        }
    }
    layer_unlock();
}

static int bind_real(enum function function, struct fid *fid, struct fid *target_fid,
                     uint64_t flags)
{
    struct object *object = object_of(fid), *target = object_of(target_fid);
    if (!is_stand_in(target_fid))
        return PROVIDER(fid, ops, bind, target_fid, flags);
    if (object->domain_id && target->domain_id && object->domain_id != target->domain_id) {
        layer_lock();
        violation(VIOLATION_CROSS_DOMAIN, function, "the objects belong to different domains");
        layer_unlock();
    }
    if (object->kind == KIND_MR && target->kind == KIND_EP &&
        object->emulated.mr_mode & FI_MR_ENDPOINT)
        return mr_bind_endpoint(object, target);
    int result = PROVIDER(fid, ops, bind, target->real, flags);
    if (result == 0)
        note_bind(object, target, flags);
    return result;
}

static int bind_object(struct fid *fid, struct fid *target, uint64_t flags)
{
    enum kind kind = object_of(fid)->kind;
    enum function function = kind == KIND_MR       ? CALL_fi_mr_bind
                             : kind == KIND_PEP    ? CALL_fi_pep_bind
                             : kind == KIND_DOMAIN ? CALL_fi_domain_bind
                             : kind == KIND_AV     ? CALL_fi_av_bind
                                                   : CALL_fi_ep_bind;
    /* Binding to an event queue is a control operation, which needs no turn at the queue. */
    bool to_events = is_stand_in(target) && object_of(target)->kind == KIND_EQ;
    struct fid *both[] = {fid, target};
    return GUARD_ALL(function, both, to_events ? 1 : 2, bind_real(function, fid, target, flags));
}

static int control_real(struct fid *fid, int command, void *argument)
{
    struct object *object = object_of(fid);
    /* Their arguments hide objects that the layer does not unwrap. */
    if (command == FI_ALIAS || command == FI_QUEUE_WORK)
        return -FI_ENOSYS;
    int result = PROVIDER(fid, ops, control, command, argument);
    if (result == 0 && object->kind == KIND_EP && command == FI_SETOPSFLAG) {
        uint64_t flags = *(uint64_t *)argument;
        object->ep.default_flags[flags & FI_RECV ? RECEIVE : TRANSMIT] =
            flags & ~(FI_RECV | FI_TRANSMIT);
    }
    return result;
}

static int control(struct fid *fid, int command, void *argument)
{
    if (command == FI_ENABLE && object_of(fid)->kind == KIND_MR)
        return GUARD(CALL_fi_mr_enable, fid, mr_enable(object_of(fid)));
    return GUARD(command == FI_ENABLE ? CALL_fi_enable : CALL_fi_control, fid,
                 control_real(fid, command, argument));
}

static int open_ops(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
    return FORWARD(fi_open_ops, fid, ops, ops_open, name, flags, ops, context);
}

static int set_ops(struct fid *fid, const char *name, uint64_t flags, void *ops, void *context)
{
    return FORWARD(fi_set_ops, fid, ops, ops_set, name, flags, ops, context);
}

static struct fi_ops fid_ops = {
    .size = sizeof fid_ops,
    .close = close_object,
    .bind = bind_object,
    .control = control,
    .ops_open = open_ops,
    .ops_set = set_ops,
};

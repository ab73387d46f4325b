/* The tables of event queues, counters and poll sets. */
#include "layer.h"

/* An event names the provider's object, but the application knows only the stand-in. */
static void show_stand_in(struct fid **fid)
{
    struct object *object;
    layer_lock();
    LIST_FOREACH(object, &objects, link) {
        if (object->real == *fid) {
            *fid = &object->face.fid;
            break;
        }
    }
    layer_unlock();
}

static ssize_t translate_event(ssize_t length, const uint32_t *event, void *buffer, uint64_t flags)
{
    struct fi_eq_cm_entry *entry = buffer;
    if (length < (ssize_t)sizeof *entry)
        return length;
    show_stand_in(&entry->fid);
    if (*event == FI_CONNREQ && !(flags & FI_PEEK))
        demands_show(entry->info);
    return length;
}

static ssize_t eq_read(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size,
                       uint64_t flags)
{
    ssize_t length = FORWARD(fi_eq_read, eq, ops, read, event, buffer, size, flags);
    return translate_event(length, event, buffer, flags);
}

static ssize_t eq_wait(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size, int timeout,
                       uint64_t flags)
{
    ssize_t length = FORWARD(fi_eq_sread, eq, ops, sread, event, buffer, size, timeout, flags);
    return translate_event(length, event, buffer, flags);
}

static ssize_t eq_read_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags)
{
    ssize_t length = FORWARD(fi_eq_readerr, eq, ops, readerr, entry, flags);
    if (length > 0)
        show_stand_in(&entry->fid);
    return length;
}

static ssize_t eq_write(struct fid_eq *eq, uint32_t event, const void *buffer, size_t size,
                        uint64_t flags)
{
    return FORWARD(fi_eq_write, eq, ops, write, event, buffer, size, flags);
}

static const char *eq_describe(struct fid_eq *eq, int error, const void *data, char *text,
                               size_t size)
{
    return fi_eq_strerror(REAL(eq), error, data, text, size);
}

struct fi_ops_eq eq_ops = {
    .size = sizeof eq_ops,
    .read = eq_read,
    .sread = eq_wait,
    .readerr = eq_read_error,
    .write = eq_write,
    .strerror = eq_describe,
};

static uint64_t counter_read(struct fid_cntr *counter)
{
    return GUARD(CALL_fi_cntr_read, counter, fi_cntr_read(REAL(counter)));
}

static uint64_t counter_read_errors(struct fid_cntr *counter)
{
    return GUARD(CALL_fi_cntr_readerr, counter, fi_cntr_readerr(REAL(counter)));
}

static int counter_add(struct fid_cntr *counter, uint64_t value)
{
    return FORWARD(fi_cntr_add, counter, ops, add, value);
}

static int counter_add_errors(struct fid_cntr *counter, uint64_t value)
{
    return FORWARD(fi_cntr_adderr, counter, ops, adderr, value);
}

static int counter_set(struct fid_cntr *counter, uint64_t value)
{
    return FORWARD(fi_cntr_set, counter, ops, set, value);
}

static int counter_set_errors(struct fid_cntr *counter, uint64_t value)
{
    return FORWARD(fi_cntr_seterr, counter, ops, seterr, value);
}

static int counter_wait(struct fid_cntr *counter, uint64_t threshold, int timeout)
{
    return FORWARD(fi_cntr_wait, counter, ops, wait, threshold, timeout);
}

struct fi_ops_cntr cntr_ops = {
    .size = sizeof cntr_ops,
    .read = counter_read,
    .readerr = counter_read_errors,
    .add = counter_add,
    .adderr = counter_add_errors,
    .set = counter_set,
    .seterr = counter_set_errors,
    .wait = counter_wait,
};

static int poll_set(struct fid_poll *set, void **contexts, int count)
{
    return FORWARD(fi_poll, set, ops, poll, contexts, count);
}

static int poll_add(struct fid_poll *set, struct fid *member, uint64_t flags)
{
    int result = FORWARD(fi_poll_add, set, ops, poll_add, unwrap(member), flags);
    if (result == 0 && is_stand_in(member) && object_of(set)->threading == FI_THREAD_COMPLETION)
        join_groups(object_of(set), object_of(member));
    return result;
}

static int poll_remove(struct fid_poll *set, struct fid *member, uint64_t flags)
{
    return FORWARD(fi_poll_del, set, ops, poll_del, unwrap(member), flags);
}

struct fi_ops_poll poll_ops = {
    .size = sizeof poll_ops,
    .poll = poll_set,
    .poll_add = poll_add,
    .poll_del = poll_remove,
};

/* What happens on the way into the provider: counting, faults, and the serialization check. */
#include "layer.h"
#include <errno.h>
#include <stdio.h>
#include <time.h>

static LIST_HEAD(, call) calls_inside;

static bool is_bound_into(const struct object *eq, long domain_id)
{
    const struct object *object;
    LIST_FOREACH(object, &objects, link)
        if (object->eq_id == eq->id && object->domain_id == domain_id)
            return true;
    return false;
}

/* Whether the threading model of the domain of `one` forbids using `other` at the same time. */
static bool excludes(const struct object *one, const struct object *other)
{
    switch (one->threading) {
    case FI_THREAD_UNSPEC:
    case FI_THREAD_SAFE:
        return false;
    case FI_THREAD_DOMAIN:
        return other->kind == KIND_EQ ? is_bound_into(other, one->domain_id)
                                      : other->domain_id == one->domain_id;
    default:
        return one->group != 0 && one->group == other->group;
    }
}

static void compare(const struct call *entering, const struct call *inside)
{
    bool forbidden = false, same_domain = false;
    for (int ours = 0; ours < entering->count; ours++) {
        for (int theirs = 0; theirs < inside->count; theirs++) {
            if (!is_stand_in(entering->fids[ours]) || !is_stand_in(inside->fids[theirs]))
                continue;
            const struct object *one = object_of(entering->fids[ours]);
            const struct object *other = object_of(inside->fids[theirs]);
            forbidden |= excludes(one, other) || excludes(other, one);
            same_domain |= one->domain_id != 0 && one->domain_id == other->domain_id;
        }
    }
    if (forbidden) {
        char what[80];
        snprintf(what, sizeof what, "another thread is in %s", function_name(inside->function));
        violation(VIOLATION_SERIALIZATION, entering->function, what);
    } else if (entering->count > 0 && inside->count > 0) {
        knobs.overlaps++;
        knobs.overlaps_in_domain += same_domain;
    }
}

/* A hash rather than a generator, so that the number of polls in between changes nothing. */
bool chance(long percent, uint64_t occasion)
{
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t mixed = (knobs.seed + UINT64_C(1)) * golden_ratio + occasion;
    for (int round = 0; round < 3; round++)
        mixed = (mixed ^ mixed >> 32) * golden_ratio;
    return (long)((mixed >> 32) % 100) < percent;
}

static int due_fault(enum function function)
{
    int code = labs(knobs.fail[function]);
    if (code == 0)
        return 0;
    if (knobs.fail_percent[function] > 0) {
        uint64_t occasion = knobs.calls[function] * FUNCTION_COUNT + function;
        bool fails = chance(knobs.fail_percent[function], occasion);
        knobs.faults += fails;
        return fails ? -code : 0;
    }
    if (knobs.fail_at[function] > 1) {
        knobs.fail_at[function]--;
        return 0;
    }
    if (knobs.fail_times[function] > 1)
        knobs.fail_times[function]--;
    else
        knobs.fail[function] = 0;
    knobs.faults++;
    return -code;
}

static void linger(long microseconds)
{
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (nanosleep(&left, &left) && errno == EINTR)
        continue;
}

/* Returns the error that the call must fail with, or zero. Either way, call_leave must follow. */
int call_enter(struct call *call, enum function function, struct fid *const *fids, int count)
{
    *call = (struct call){.function = function, .fids = fids, .count = count};
    layer_lock();
    knobs.calls[function]++;
    knobs.calls[CALL_ANY_POST] += function >= FIRST_POST;
    knobs.calls[CALL_ANY]++;
    const struct call *inside;
    LIST_FOREACH(inside, &calls_inside, link)
        compare(call, inside);
    LIST_INSERT_HEAD(&calls_inside, call, link);
    int fault = 0;
    bool returns_a_count = function == CALL_fi_cntr_read || function == CALL_fi_cntr_readerr;
    if (!returns_a_count)
        fault = due_fault(function)
                    ?: (function >= FIRST_POST ? due_fault(CALL_ANY_POST) : 0)
                    ?: due_fault(CALL_ANY);
    long linger_us = knobs.linger_us;
    layer_unlock();
    if (linger_us > 0)
        linger(linger_us);
    return fault;
}

void call_leave(struct call *call)
{
    layer_lock();
    LIST_REMOVE(call, link);
    layer_unlock();
}

/* The threads that were inside do not exist in a forked child. */
void calls_forget(void)
{
    LIST_INIT(&calls_inside);
}

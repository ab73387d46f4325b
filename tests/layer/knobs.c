/* The names through which a test sets and reads the layer. */
#include "layer.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { VIOLATIONS_PRINTED = 3 };

#define DEFAULTS {.eagain.peer = -1}
struct knobs knobs = DEFAULTS;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool active;

#define AS_NAME(name, ...) #name,
static const char *const function_names[] = {FUNCTIONS(AS_NAME, AS_NAME) "post", "any"};
static const char *const kind_names[KIND_COUNT] = {"fabric", "domain", "av",  "cq", "cntr",
                                                   "eq",     "mr",     "pep", "ep", "poll"};
static const char *const origin_names[ORIGIN_COUNT] = {"executable", "libfabric", "other"};
static const char *const violation_names[VIOLATION_COUNT] = {
    "serialization", "cross_domain", "max_msg_size", "cq_data_size",
    "mr_local",      "mr_endpoint",  "context2",     "msg_prefix",
    "async_iov"};

#define KNOB(field) {#field, &knobs.field}
static const struct {
    const char *name;
    long *value;
} plain_knobs[] = {
    KNOB(threading),
    KNOB(linger_us),
    KNOB(abort_on_violation),
    KNOB(overlaps),
    {"overlaps.in_domain", &knobs.overlaps_in_domain},
    KNOB(seed),
    KNOB(faults),
    {"more.closed", &knobs.more_closed},
    KNOB(eagain.next),
    KNOB(eagain.percent),
    KNOB(eagain.peer),
    KNOB(cq.fail),
    KNOB(cq.fail_at),
    KNOB(cq.fail_flags),
    KNOB(cq.null),
    KNOB(cq.null_error),
    KNOB(cq.repeat),
    KNOB(cq.repeat_error),
    KNOB(cq.replay),
    KNOB(cq.replay_error),
    KNOB(cq.stale),
    KNOB(cq.stale_error),
    KNOB(cq.unknown_sender),
    KNOB(demand.max_msg_size),
    KNOB(demand.cq_data_size),
    KNOB(demand.msg_prefix),
    KNOB(demand.bare_sends),
    KNOB(demand.async_iov),
    KNOB(demand.context2),
    KNOB(demand.rx_cq_data),
    KNOB(demand.mr_local),
    KNOB(demand.mr_endpoint),
    KNOB(demand.mr_prov_key),
    KNOB(demand.mr_virt_addr),
};

void die(const char *what, const char *why)
{
    fprintf(stderr, "test layer: %s: %s\n", what, why);
    abort();
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        die("calloc", "out of memory");
    return memory;
}

void layer_lock(void)
{
    pthread_mutex_lock(&lock);
}

void layer_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

const char *function_name(enum function function)
{
    return function_names[function];
}

void violation(enum violation kind, enum function function, const char *what)
{
    if (knobs.violations[kind]++ < VIOLATIONS_PRINTED || knobs.abort_on_violation)
        fprintf(stderr, "test layer: %s violation in %s: %s\n", violation_names[kind],
                function_names[function], what);
    if (knobs.abort_on_violation)
        abort();
}

/* The position among `names` of what follows `prefix` in `name`, or -1. */
static int find(const char *name, const char *prefix, const char *const *names, size_t count)
{
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return -1;
    for (size_t index = 0; index < count; index++)
        if (!strcmp(name + strlen(prefix), names[index]))
            return index;
    return -1;
}
#define FIND(name, prefix, names) find(name, prefix, names, COUNT_OF(names))

static long *stored_value(const char *name)
{
    for (size_t index = 0; index < COUNT_OF(plain_knobs); index++)
        if (!strcmp(name, plain_knobs[index].name))
            return plain_knobs[index].value;
    int index;
    if ((index = FIND(name, "calls.", function_names)) >= 0)
        return &knobs.calls[index];
    if ((index = FIND(name, "fail.", function_names)) >= 0)
        return &knobs.fail[index];
    if ((index = FIND(name, "fail_at.", function_names)) >= 0)
        return &knobs.fail_at[index];
    if ((index = FIND(name, "fail_times.", function_names)) >= 0)
        return &knobs.fail_times[index];
    if ((index = FIND(name, "fail_percent.", function_names)) >= 0)
        return &knobs.fail_percent[index];
    if ((index = FIND(name, "violations.", violation_names)) >= 0)
        return &knobs.violations[index];
    return NULL;
}

static long computed_value(const char *name)
{
    long sum = 0;
    const struct object *object;
    int index;
    if ((index = FIND(name, "atfork.", origin_names)) >= 0)
        return atfork_count(index);
    if (!strcmp(name, "violations")) {
        for (index = 0; index < VIOLATION_COUNT; index++)
            sum += knobs.violations[index];
    } else if ((index = FIND(name, "open.", kind_names)) >= 0 || !strcmp(name, "open")) {
        LIST_FOREACH(object, &objects, link)
            sum += index < 0 || object->kind == (enum kind)index;
    } else if (!strcmp(name, "more.open")) {
        LIST_FOREACH(object, &objects, link)
            sum += object->kind == KIND_EP &&
                   (object->ep.batch_open[TRANSMIT] || object->ep.batch_open[RECEIVE]);
    } else {
        die(name, "layer_get knows no such name");
    }
    return sum;
}

static void after_fork_in_child(void)
{
    calls_forget();
    layer_unlock();
}

static int set(const char *name, long value)
{
    long *stored = stored_value(name);
    if (!stored && strcmp(name, "reset") != 0 && strcmp(name, "enable") != 0) {
        fprintf(stderr, "test layer: %s: layer_set knows no such name\n", name);
        return -1;
    }
    if (!atomic_exchange(&active, true))
        atfork_uncounted(layer_lock, layer_unlock, after_fork_in_child);
    layer_lock();
    if (stored)
        *stored = value;
    else if (!strcmp(name, "reset"))
        knobs = (struct knobs)DEFAULTS;
    layer_unlock();
    return 0;
}

static void apply_environment(void)
{
    const char *variable = getenv("TEST_LAYER");
    char *settings = strdup(variable ? variable : ""), *rest = settings;
    for (char *setting; (setting = strtok_r(rest, ", ", &rest));) {
        char *name = strsep(&setting, "="), *end = NULL;
        long value = setting ? strtol(setting, &end, 0) : 0;
        if (end == setting || *end || set(name, value))
            die("TEST_LAYER", "expected NAME=NUMBER, separated by commas");
    }
    free(settings);
}

bool layer_is_active(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, apply_environment);
    return active;
}

EXPORT int layer_set(const char *name, long value)
{
    layer_is_active();
    return set(name, value);
}

EXPORT long layer_get(const char *name)
{
    layer_is_active();
    layer_lock();
    const long *stored = stored_value(name);
    long value = stored ? *stored : computed_value(name);
    layer_unlock();
    return value;
}

/* Completion queues. Each entry passes through a queue of the layer's, where faults are added. */
#include "layer.h"
#include <netinet/in.h>

struct completion {
    TAILQ_ENTRY(completion) link;
    struct entry entry;
    char error_data[];
};

static void append(struct completions *list, struct entry entry)
{
    struct completion *completion = allocate(sizeof *completion + entry.error_data_size);
    completion->entry = entry;
    if (entry.error_data_size > 0)
        memcpy(completion->error_data, entry.error_data, entry.error_data_size);
    TAILQ_INSERT_TAIL(list, completion, link);
}

static void remove_first(struct completions *list)
{
    struct completion *first = TAILQ_FIRST(list);
    TAILQ_REMOVE(list, first, link);
    free(first);
}

/* Uses up two knobs, which ask for so many copies of an entry as successes and as errors. */
static void inject(struct object *cq, struct entry entry, long *successes, long *errors)
{
    int error = entry.error ? entry.error : FI_EIO;
    entry.error_data_size = 0;
    for (entry.error = 0; *successes > 0; --*successes, knobs.faults++)
        append(&cq->cq.ready, entry);
    for (entry.error = error; *errors > 0; --*errors, knobs.faults++)
        append(&cq->cq.ready, entry);
}

static void inject_unprompted(struct object *cq)
{
    struct entry null = {.flags = FI_MSG | FI_SEND, .source = FI_ADDR_NOTAVAIL};
    inject(cq, null, &knobs.cq.null, &knobs.cq.null_error);
    if (cq->cq.latest.context)
        inject(cq, cq->cq.latest, &knobs.cq.replay, &knobs.cq.replay_error);
    if (cq->cq.stale.context)
        inject(cq, cq->cq.stale, &knobs.cq.stale, &knobs.cq.stale_error);
}

static void fail_if_due(struct entry *entry)
{
    uint64_t wanted = knobs.cq.fail_flags;
    if (!knobs.cq.fail || entry->error || (entry->flags & wanted) != wanted)
        return;
    if (knobs.cq.fail_at > 1) {
        knobs.cq.fail_at--;
        return;
    }
    entry->error = labs(knobs.cq.fail);
    knobs.cq.fail = 0;
    knobs.faults++;
}

/* Plays FI_SOURCE_ERR. The provider does not say who sent the message, so the test does. */
static void name_unknown_sender(struct entry *entry, struct sockaddr_in *sender)
{
    if (!knobs.cq.unknown_sender || entry->error || !(entry->flags & FI_RECV) ||
        entry->source != FI_ADDR_NOTAVAIL)
        return;
    *sender = (struct sockaddr_in){.sin_family = AF_INET,
                                   .sin_port = htons(knobs.cq.unknown_sender),
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    entry->error = FI_EADDRNOTAVAIL;
    entry->error_data = sender;
    entry->error_data_size = sizeof *sender;
}

/* Takes in an entry from the provider. Under FI_RX_CQ_DATA, a write's immediate data waits until
 * the layer has cancelled a receive for it, and then takes that receive's context. */
static void admit(struct object *cq, struct entry entry)
{
    const uint64_t write_with_data = FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
    struct completions *writes = &cq->cq.writes_without_receive;
    if (is_for_tcp_alone(entry.context)) {
        append(&cq->cq.ready, entry);
        return;
    }
    if (cq->emulated.mode & FI_RX_CQ_DATA && !entry.error &&
        (entry.flags & write_with_data) == write_with_data) {
        append(writes, entry);
        return;
    }
    if (pending_complete(cq, &entry) && !TAILQ_EMPTY(writes)) {
        void *context = entry.context;
        entry = TAILQ_FIRST(writes)->entry;
        entry.context = context;
        remove_first(writes);
    }
    fail_if_due(&entry);
    struct sockaddr_in sender;
    name_unknown_sender(&entry, &sender);
    append(&cq->cq.ready, entry);
    if (entry.context) {
        cq->cq.latest = entry;
        inject(cq, entry, &knobs.cq.repeat, &knobs.cq.repeat_error);
    }
}

/* Moves one error entry, if there is one, from the provider's queue to the layer's. */
static ssize_t fetch_error(struct object *cq)
{
    char data[MAX_ERROR_DATA];
    struct entry entry = {
        .error_data = data, .error_data_size = sizeof data, .source = FI_ADDR_NOTAVAIL};
    memset(data, 0, sizeof data);
    ssize_t result = fi_cq_readerr(REAL(&cq->face.cq), (struct fi_cq_err_entry *)&entry, 0);
    if (result <= 0)
        return result;
    if (!entry.error_data || entry.error_data_size > sizeof data)
        entry.error_data_size = 0;
    if (!entry.error)
        entry.error = FI_EOTHER;
    layer_lock();
    admit(cq, entry);
    layer_unlock();
    return result;
}

bool cq_has_entries(struct object *cq)
{
    layer_lock();
    inject_unprompted(cq);
    if (!TAILQ_EMPTY(&cq->cq.writes_without_receive))
        pending_claim_receive(cq);
    bool has_entries = !TAILQ_EMPTY(&cq->cq.ready);
    layer_unlock();
    return has_entries;
}

/* One of the four ways to read a queue. */
struct reading {
    char *entries;
    size_t count;
    fi_addr_t *sources;
    bool blocks;
    const void *condition;
    int timeout;
};

static ssize_t fetch(struct object *cq, struct reading how)
{
    struct fid_cq *real = REAL(&cq->face.cq);
    ssize_t count =
        how.blocks && how.sources
            ? fi_cq_sreadfrom(real, how.entries, how.count, how.sources, how.condition, how.timeout)
        : how.blocks  ? fi_cq_sread(real, how.entries, how.count, how.condition, how.timeout)
        : how.sources ? fi_cq_readfrom(real, how.entries, how.count, how.sources)
                      : fi_cq_read(real, how.entries, how.count);
    if (count == -FI_EAVAIL)
        return fetch_error(cq);
    layer_lock();
    for (ssize_t index = 0; index < count; index++) {
        struct entry entry = {.source = how.sources ? how.sources[index] : FI_ADDR_NOTAVAIL};
        memcpy(&entry, how.entries + index * cq->cq.entry_size, cq->cq.entry_size);
        admit(cq, entry);
    }
    layer_unlock();
    return count;
}

static ssize_t deliver(struct object *cq, struct reading how)
{
    if (!cq_has_entries(cq)) {
        ssize_t fetched = fetch(cq, how);
        if (fetched <= 0)
            return fetched;
    }
    size_t count = 0;
    const struct completion *first;
    layer_lock();
    while ((first = TAILQ_FIRST(&cq->cq.ready)) && !first->entry.error && count < how.count) {
        memcpy(how.entries + count * cq->cq.entry_size, &first->entry, cq->cq.entry_size);
        if (how.sources)
            how.sources[count] = first->entry.source;
        remove_first(&cq->cq.ready);
        count++;
    }
    ssize_t when_none = !first ? -FI_EAGAIN : first->entry.error ? -FI_EAVAIL : 0;
    layer_unlock();
    return count > 0 ? (ssize_t)count : when_none;
}

static bool take_error(struct object *cq, struct entry *theirs)
{
    layer_lock();
    const struct completion *first = TAILQ_FIRST(&cq->cq.ready);
    bool found = first && first->entry.error;
    if (found) {
        /* The application may bring a buffer for the error's data; if not, it borrows ours. */
        struct entry entry = first->entry;
        bool brought = theirs->error_data_size > 0 && theirs->error_data;
        if (brought && theirs->error_data_size < entry.error_data_size)
            entry.error_data_size = theirs->error_data_size;
        entry.error_data = brought                 ? theirs->error_data
                           : entry.error_data_size ? cq->cq.error_data
                                                   : NULL;
        if (entry.error_data_size > 0)
            memcpy(entry.error_data, first->error_data, entry.error_data_size);
        bool has_source = FI_VERSION_GE(cq->api_version, FI_VERSION(1, 20));
        memcpy(theirs, &entry, has_source ? sizeof entry : offsetof(struct entry, source));
        remove_first(&cq->cq.ready);
    }
    layer_unlock();
    return found;
}

static ssize_t deliver_error(struct object *cq, struct entry *theirs)
{
    if (!cq_has_entries(cq))
        fetch_error(cq);
    return take_error(cq, theirs) ? 1 : -FI_EAGAIN;
}

#define READ(name, cq, ...)                                                                        \
    GUARD(CALL_##name, cq, deliver(object_of(cq), (struct reading){__VA_ARGS__}))

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t count)
{
    return READ(fi_cq_read, cq, .entries = entries, .count = count);
}

static ssize_t cq_read_from(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *sources)
{
    return READ(fi_cq_readfrom, cq, .entries = entries, .count = count, .sources = sources);
}

static ssize_t cq_wait(struct fid_cq *cq, void *entries, size_t count, const void *condition,
                       int timeout)
{
    return READ(fi_cq_sread, cq, entries, count, NULL, true, condition, timeout);
}

static ssize_t cq_wait_from(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *sources,
                            const void *condition, int timeout)
{
    return READ(fi_cq_sreadfrom, cq, entries, count, sources, true, condition, timeout);
}

static ssize_t cq_read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    (void)flags; /* none is defined */
    return GUARD(CALL_fi_cq_readerr, cq, deliver_error(object_of(cq), (struct entry *)entry));
}

/* Belongs to no group: its purpose is to wake a thread that is inside. */
static int cq_signal(struct fid_cq *cq)
{
    return GUARD_ALL(CALL_fi_cq_signal, NULL, 0, PROVIDER(cq, ops, signal));
}

static const char *cq_describe(struct fid_cq *cq, int error, const void *data, char *text,
                               size_t size)
{
    return fi_cq_strerror(REAL(cq), error, data, text, size);
}

static struct fi_ops_cq cq_ops = {
    .size = sizeof cq_ops,
    .read = cq_read,
    .readfrom = cq_read_from,
    .sread = cq_wait,
    .sreadfrom = cq_wait_from,
    .readerr = cq_read_error,
    .signal = cq_signal,
    .strerror = cq_describe,
};

void cq_install(struct object *cq, enum fi_cq_format format)
{
    cq->face.cq.ops = &cq_ops;
    cq->cq.entry_size = format == FI_CQ_FORMAT_TAGGED ? sizeof(struct fi_cq_tagged_entry)
                        : format == FI_CQ_FORMAT_DATA ? sizeof(struct fi_cq_data_entry)
                        : format == FI_CQ_FORMAT_MSG  ? sizeof(struct fi_cq_msg_entry)
                                                      : sizeof(struct fi_cq_entry);
    TAILQ_INIT(&cq->cq.ready);
    TAILQ_INIT(&cq->cq.writes_without_receive);
}

void cq_discard(struct object *cq)
{
    while (!TAILQ_EMPTY(&cq->cq.ready))
        remove_first(&cq->cq.ready);
    while (!TAILQ_EMPTY(&cq->cq.writes_without_receive))
        remove_first(&cq->cq.writes_without_receive);
}

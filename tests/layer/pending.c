/* The operations that are owed a completion, oldest first. Callers hold the lock, except where a
 * function takes it. */
#include "layer.h"

#define OPERATION_FLAGS                                                                            \
    (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE | FI_SEND | FI_RECV | FI_READ |       \
     FI_WRITE)

struct pending {
    TAILQ_ENTRY(pending) link;
    enum function function;
    const struct object *endpoint;
    long cq_id;
    void *context;
    uint64_t flags;
    size_t prefix;
    /* Under FI_ASYNC_IOV: the application's list of pieces, and what it held at the post. */
    const struct iovec *list;
    struct iovec list_copy[MAX_IOV];
    size_t list_size;
    bool scribbled, cancelled;
    bool claimed; /* the layer cancelled this receive, to give its context to a write */
    /* Another thread can complete an operation before its post has returned. */
    bool posting, completed;
};

static TAILQ_HEAD(, pending) pendings = TAILQ_HEAD_INITIALIZER(pendings);

static void scribble(struct pending *pending)
{
    if (!pending->context) {
        violation(VIOLATION_CONTEXT2, pending->function, "the context is null");
        return;
    }
    const struct pending *other;
    TAILQ_FOREACH(other, &pendings, link) {
        uintptr_t ours = (uintptr_t)pending->context, theirs = (uintptr_t)other->context;
        if (other->scribbled &&
            (ours > theirs ? ours - theirs : theirs - ours) < sizeof(struct fi_context2))
            violation(VIOLATION_CONTEXT2, pending->function, "the context is still in use");
    }
    memset(pending->context, SCRIBBLE, sizeof(struct fi_context2));
    pending->scribbled = true;
}

static void check_scribble(const struct pending *pending)
{
    const unsigned char *bytes = pending->context;
    for (size_t index = 0; pending->scribbled && index < sizeof(struct fi_context2); index++) {
        if (bytes[index] != SCRIBBLE) {
            violation(VIOLATION_CONTEXT2, pending->function, "the context changed while in use");
            return;
        }
    }
}

/* Returns NULL if no completion is owed. */
struct pending *pending_add(enum function function, const struct object *endpoint, void *context,
                            uint64_t flags, size_t prefix)
{
    enum direction direction = flags & FI_RECV ? RECEIVE : TRANSMIT;
    if (!endpoint->ep.cq_id[direction] ||
        (endpoint->ep.selective[direction] && !(flags & FI_COMPLETION)))
        return NULL;
    struct pending *pending = allocate(sizeof *pending);
    *pending = (struct pending){.function = function,
                                .endpoint = endpoint,
                                .cq_id = endpoint->ep.cq_id[direction],
                                .context = context,
                                .flags = flags,
                                .prefix = prefix,
                                .posting = true};
    /* With these flags the provider itself reads or writes the context. */
    if (endpoint->emulated.mode & FI_CONTEXT2 && !(flags & (FI_CLAIM | FI_TRIGGER)))
        scribble(pending);
    TAILQ_INSERT_TAIL(&pendings, pending, link);
    return pending;
}

void pending_borrow_list(struct pending *pending, const struct iovec *list, size_t count)
{
    pending->list = list;
    pending->list_size = count * sizeof *list;
    memcpy(pending->list_copy, list, pending->list_size);
}

static void finish(struct pending *pending)
{
    TAILQ_REMOVE(&pendings, pending, link);
    pending->completed = true;
    if (!pending->posting)
        free(pending);
}

void pending_accept(struct pending *pending)
{
    pending->posting = false;
    if (pending->completed)
        free(pending);
}

void pending_withdraw(struct pending *pending)
{
    if (!pending->completed)
        finish(pending);
    pending_accept(pending);
}

/* Matches an entry with its operation. True if that is a receive which the layer has claimed. */
bool pending_complete(const struct object *cq, struct entry *entry)
{
    if (entry->flags & (FI_REMOTE_READ | FI_REMOTE_WRITE))
        return false;
    struct pending *pending;
    TAILQ_FOREACH(pending, &pendings, link)
        if (pending->context == entry->context && pending->cq_id == cq->id)
            break;
    if (!pending)
        return false;
    check_scribble(pending);
    if (pending->list && memcmp(pending->list, pending->list_copy, pending->list_size) != 0)
        violation(VIOLATION_ASYNC_IOV, pending->function, "the list of pieces changed while in use");
    if (pending->flags & FI_RECV && !entry->error)
        entry->length += pending->prefix;
    bool was_claimed = pending->claimed && entry->error == FI_ECANCELED;
    bool takes_more = pending->flags & FI_MULTI_RECV && !(entry->flags & FI_MULTI_RECV) &&
                      entry->flags && !entry->error;
    if (!takes_more)
        finish(pending);
    return was_claimed;
}

/* Takes the lock. */
void pending_note_cancel(const struct object *endpoint, const void *context)
{
    struct pending *pending;
    layer_lock();
    TAILQ_FOREACH(pending, &pendings, link)
        if (pending->endpoint == endpoint && pending->context == context)
            pending->cancelled = true;
    layer_unlock();
}

/* Cancels the queue's oldest plain receive, unless an earlier claim is still undecided. */
void pending_claim_receive(const struct object *cq)
{
    struct pending *pending;
    TAILQ_FOREACH(pending, &pendings, link) {
        if (pending->cq_id != cq->id || pending->posting || !pending->context ||
            (pending->flags & (FI_MSG | FI_RECV | FI_MULTI_RECV)) != (FI_MSG | FI_RECV))
            continue;
        if (pending->claimed)
            return;
        if (!pending->cancelled) {
            pending->claimed = true;
            fi_cancel(pending->endpoint->real, pending->context);
            return;
        }
    }
}

/* Forgets a closing endpoint's operations, but leaves its queues a stale context: the newest that
 * was pending or, failing that, the last that completed. Takes the lock. */
void pending_abandon(const struct object *endpoint)
{
    layer_lock();
    struct object *cq;
    LIST_FOREACH(cq, &objects, link) {
        if (cq->id != endpoint->ep.cq_id[TRANSMIT] && cq->id != endpoint->ep.cq_id[RECEIVE])
            continue;
        cq->cq.stale = cq->cq.latest;
        const struct pending *pending;
        TAILQ_FOREACH(pending, &pendings, link)
            if (pending->endpoint == endpoint && pending->cq_id == cq->id)
                cq->cq.stale = (struct entry){.context = pending->context,
                                              .flags = pending->flags & OPERATION_FLAGS,
                                              .source = FI_ADDR_NOTAVAIL};
    }
    for (struct pending *pending = TAILQ_FIRST(&pendings), *next; pending; pending = next) {
        next = TAILQ_NEXT(pending, link);
        if (pending->endpoint == endpoint) {
            check_scribble(pending);
            finish(pending);
        }
    }
    layer_unlock();
}

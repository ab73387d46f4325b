/* The application holds the layer's stand-ins, whose function tables lead to the provider's own
 * objects. The provider never sees a stand-in, so what it does inside is left alone. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "functions.h"

#define EXPORT __attribute__((visibility("default")))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

enum { MAX_IOV = 16, MAX_ERROR_DATA = 512, SCRIBBLE = 0xc7 };

enum kind {
    KIND_FABRIC,
    KIND_DOMAIN,
    KIND_AV,
    KIND_CQ,
    KIND_CNTR,
    KIND_EQ,
    KIND_MR,
    KIND_PEP,
    KIND_EP, /* also scalable endpoints, and contexts of every sort */
    KIND_POLL,
    KIND_COUNT
};

enum violation {
    VIOLATION_SERIALIZATION,
    VIOLATION_CROSS_DOMAIN,
    VIOLATION_MAX_MSG_SIZE,
    VIOLATION_CQ_DATA_SIZE,
    VIOLATION_MR_LOCAL,
    VIOLATION_MR_ENDPOINT,
    VIOLATION_CONTEXT2,
    VIOLATION_MSG_PREFIX,
    VIOLATION_ASYNC_IOV,
    VIOLATION_COUNT
};

enum direction { TRANSMIT, RECEIVE };

/* Everything that a test can set or get; README.md describes each. The lock guards it. */
struct knobs {
    long threading, linger_us, abort_on_violation, overlaps, overlaps_in_domain;
    long seed, faults, more_closed;
    long violations[VIOLATION_COUNT];
    long calls[FUNCTION_COUNT], fail[FUNCTION_COUNT], fail_at[FUNCTION_COUNT],
        fail_times[FUNCTION_COUNT], fail_percent[FUNCTION_COUNT];
    struct {
        long next, percent, peer;
    } eagain;
    struct {
        long fail, fail_at, fail_flags, null, null_error, repeat, repeat_error, replay,
            replay_error, stale, stale_error, unknown_sender;
    } cq;
    struct {
        long max_msg_size, cq_data_size, msg_prefix, context2, rx_cq_data, mr_local, mr_endpoint,
            mr_prov_key, mr_virt_addr, bare_sends, async_iov;
    } demand;
};

/* Mode bits that the layer demanded and the provider did not, so that the layer must play them. */
struct emulated {
    uint64_t mode;
    int mr_mode;
};

/* The newest form of fi_cq_err_entry; every format of completion is a prefix of it. */
struct entry {
    void *context;
    uint64_t flags;
    size_t length;
    void *buffer;
    uint64_t data, tag;
    size_t overflow;
    int error, provider_error;
    void *error_data;
    size_t error_data_size;
    fi_addr_t source;
};

TAILQ_HEAD(completions, completion);

struct object {
    union {
        struct fid fid;
        /* These have the provider's object where libfabric's own hooks do. */
        struct {
            struct fid_av av;
            struct fid *wrapped_av;
        };
        struct {
            struct fid_ep ep;
            struct fid *wrapped_ep;
        };
        struct {
            struct fid_fabric fabric;
            struct fid *wrapped_fabric;
        };
        struct {
            struct fid_cq cq;
            struct fid *wrapped_cq;
        };
        struct fid_domain domain;
        struct fid_cntr cntr;
        struct fid_eq eq;
        struct fid_mr mr;
        struct fid_poll poll;
    } face;
    struct fid *real;
    LIST_ENTRY(object) link;
    enum kind kind;
    /* Other objects are named by ids, which are never reused and so cannot dangle. */
    long id, domain_id, group, eq_id;
    uint32_t api_version;
    enum fi_threading threading;
    struct emulated emulated;
    struct fi_info *info_copy;
    union {
        struct {
            long root_id; /* of a context's scalable endpoint; otherwise its own */
            long cq_id[2];
            uint64_t default_flags[2];
            bool selective[2], batch_open[2];
        } ep;
        struct {
            size_t entry_size;
            struct completions ready, writes_without_receive;
            struct entry latest, stale;
            char error_data[MAX_ERROR_DATA];
        } cq;
        struct {
            struct iovec ranges[MAX_IOV];
            size_t count;
            uint64_t access;
            long endpoint_id;
            bool enabled;
        } mr;
    };
};

/* A thread's presence in the provider. */
struct call {
    LIST_ENTRY(call) link;
    enum function function;
    struct fid *const *fids;
    int count;
};

/* knobs.c */
extern struct knobs knobs;
bool layer_is_active(void);
void layer_lock(void);
void layer_unlock(void);
const char *function_name(enum function function);
void violation(enum violation kind, enum function function, const char *what);
void *allocate(size_t size);
_Noreturn void die(const char *what, const char *why);

/* interpose.c */
enum origin { FROM_EXECUTABLE, FROM_LIBFABRIC, FROM_OTHER, ORIGIN_COUNT };
long atfork_count(enum origin origin);
void atfork_uncounted(void (*prepare)(void), void (*parent)(void), void (*child)(void));
struct fi_info *info_duplicate(const struct fi_info *info);
void info_free(struct fi_info *info);

/* calls.c */
int call_enter(struct call *call, enum function function, struct fid *const *fids, int count);
void call_leave(struct call *call);
void calls_forget(void);
bool chance(long percent, uint64_t occasion);

/* Evaluates `expression` as a call of `function` on some objects, unless a fault is due. */
#define GUARD_ALL(function, fids, count, expression)                                               \
    ({                                                                                             \
        struct call call_;                                                                         \
        long result_ = call_enter(&call_, function, fids, count);                                  \
        if (result_ == 0)                                                                          \
            result_ = (expression);                                                                \
        call_leave(&call_);                                                                        \
        result_;                                                                                   \
    })
#define GUARD(function, face, expression)                                                          \
    GUARD_ALL(function, &(struct fid *){(struct fid *)(face)}, 1, expression)

/* The library marks so the calls by which it keeps tcp's early messages. No hardware gets them. */
static inline bool is_for_tcp_alone(const void *context)
{
    return ((uintptr_t)context & (1ULL << 63 | 1)) == 1ULL << 63;
}

/* The provider's object behind a stand-in, with the same type. */
#define REAL(face) ((__typeof__(face))object_of(face)->real)

/* Calls a member of one of the provider's tables, which may be too old to have it. */
#define PROVIDER(face, table, member, ...)                                                         \
    (REAL(face)->table && FI_CHECK_OP(REAL(face)->table, __typeof__(*REAL(face)->table), member)   \
         ? REAL(face)->table->member(REAL(face), ##__VA_ARGS__)                                    \
         : -FI_ENOSYS)
#define FORWARD(name, face, table, member, ...)                                                    \
    GUARD(CALL_##name, face, PROVIDER(face, table, member, ##__VA_ARGS__))

/* object.c */
LIST_HEAD(objects, object);
extern struct objects objects;
bool is_stand_in(const struct fid *fid);
struct fid *unwrap(struct fid *fid);
struct object *wrap(enum kind kind, void *real_slot, const void *parent);
void join_groups(const struct object *one, const struct object *other);

static inline struct object *object_of(const void *face)
{
    return (struct object *)face;
}

/* demands.c */
bool demands_accepted_by(const struct fi_info *hints);
void demands_show(struct fi_info *info);
struct fi_info *info_for_provider(const struct fi_info *info, struct emulated *emulated);
void info_adopt(struct object *object, struct fi_info *copy, struct emulated emulated);

/* fabric.c, domain.c, endpoint.c, cq.c, events.c */
void fabric_wrap(struct fid_fabric **fabric);
void domain_install(struct fid_domain *domain);
struct object *endpoint_wrap(void *real_slot, const void *parent, const struct fi_tx_attr *tx,
                             const struct fi_rx_attr *rx);
void listener_install(struct fid_ep *face);
void cq_install(struct object *cq, enum fi_cq_format format);
bool cq_has_entries(struct object *cq);
void cq_discard(struct object *cq);
extern struct fi_ops_eq eq_ops;
extern struct fi_ops_cntr cntr_ops;
extern struct fi_ops_poll poll_ops;

/* av.c, mr.c */
void av_install(struct fid_av *av);
extern struct fi_ops_mr registration_ops;
int mr_bind_endpoint(struct object *mr, const struct object *endpoint);
bool mr_allows_close(const struct object *endpoint);
int mr_enable(struct object *mr);
bool mr_resolve(enum function function, const struct object *endpoint, struct iovec buffer,
                uint64_t access, bool optional, void **descriptor);
uint64_t mr_base_of_key(uint64_t key);

/* pending.c */
struct pending *pending_add(enum function function, const struct object *endpoint, void *context,
                            uint64_t flags, size_t prefix);
void pending_borrow_list(struct pending *pending, const struct iovec *list, size_t count);
void pending_withdraw(struct pending *pending);
void pending_accept(struct pending *pending);
bool pending_complete(const struct object *cq, struct entry *entry);
void pending_note_cancel(const struct object *endpoint, const void *context);
void pending_claim_receive(const struct object *cq);
void pending_abandon(const struct object *endpoint);

/* messages.c, rma.c, atomic.c, collective.c */
extern struct fi_ops_msg msg_ops;
extern struct fi_ops_tagged tagged_ops;
extern struct fi_ops_rma rma_ops;
extern struct fi_ops_atomic atomic_ops;
extern struct fi_ops_collective collective_ops;

/* Completion queues and their notification channels. */
#include "efadv.h"
#include <sched.h>
#include <sys/eventfd.h>

enum { EMPTY_POLLS_PER_YIELD = 256 };

struct cq {
    struct ibv_cq_ex ibv;
    struct efadv_cq direct;
    TAILQ_HEAD(, completion) completions;
    pthread_mutex_t polling; /* held from start_poll to end_poll, as in libefa */
    struct completion current;
    int users;
    bool armed;
};

/* The provider gives each queue a channel of its own. */
struct channel {
    struct ibv_comp_channel ibv;
    struct cq *cq;
};

static unsigned empty_polls;

/* Both `ibv_cq` and `ibv_cq_ex` are views of the start of a queue. */
static struct cq *cq_of(void *ibv)
{
    return ibv;
}

void cq_push(struct ibv_cq *ibv, struct completion completion)
{
    struct cq *cq = cq_of(ibv);
    struct completion *entry = allocate(sizeof *entry);
    *entry = completion;
    entry->qp_number = completion.qp->ibv.qp_base.qp_num;
    TAILQ_INSERT_TAIL(&cq->completions, entry, link);
    if (cq->armed && cq->ibv.channel)
        eventfd_write(cq->ibv.channel->fd, 1);
    cq->armed = false;
}

void cq_attach(struct ibv_cq *cq)
{
    cq_of(cq)->users++;
}

/* The provider looks up each completion's queue pair, so none may outlive it. */
void cq_detach(struct ibv_cq *ibv, const struct qp *qp)
{
    struct cq *cq = cq_of(ibv);
    cq->users--;
    for (struct completion *entry = TAILQ_FIRST(&cq->completions), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (entry->qp == qp) {
            TAILQ_REMOVE(&cq->completions, entry, link);
            free(entry);
        }
    }
}

static int take_completion(struct cq *cq)
{
    struct completion *entry = TAILQ_FIRST(&cq->completions);
    if (!entry)
        return ENOENT;
    TAILQ_REMOVE(&cq->completions, entry, link);
    if (!(entry->opcode & IBV_WC_RECV))
        entry->qp->free_send_slots++;
    else if (!entry->unsolicited)
        entry->qp->free_receive_slots++;
    cq->current = *entry;
    cq->ibv.wr_id = entry->id;
    cq->ibv.status = entry->status == STATUS_OK          ? IBV_WC_SUCCESS
                     : entry->status == STATUS_NOT_READY ? IBV_WC_RNR_RETRY_EXC_ERR
                                                         : IBV_WC_GENERAL_ERR;
    free(entry);
    return 0;
}

static int start_poll(struct ibv_cq_ex *ibv, struct ibv_poll_cq_attr *attr UNUSED)
{
    struct cq *cq = cq_of(ibv);
    pthread_mutex_lock(&cq->polling);
    sim_lock();
    if (TAILQ_EMPTY(&cq->completions))
        wire_progress();
    int result = take_completion(cq);
    empty_polls = result ? empty_polls + 1 : 0;
    bool idle = result && empty_polls % EMPTY_POLLS_PER_YIELD == 0;
    sim_unlock();
    if (result)
        pthread_mutex_unlock(&cq->polling);
    if (idle)
        sched_yield(); /* the peer may be waiting for this core */
    return result;
}

static int next_poll(struct ibv_cq_ex *cq)
{
    sim_lock();
    int result = take_completion(cq_of(cq));
    sim_unlock();
    return result;
}

static void end_poll(struct ibv_cq_ex *cq)
{
    pthread_mutex_unlock(&cq_of(cq)->polling);
}

int cq_poll(struct ibv_cq *ibv, int most, struct ibv_wc *entries)
{
    struct cq *cq = cq_of(ibv);
    int count = 0;
    for (; count < most && start_poll(&cq->ibv, NULL) == 0; end_poll(&cq->ibv))
        entries[count++] = (struct ibv_wc){
            .wr_id = cq->ibv.wr_id, .status = cq->ibv.status, .vendor_err = cq->current.status};
    return count;
}

#define READER(type, name, value)                                                                  \
    static type name(struct ibv_cq_ex *cq)                                                         \
    {                                                                                              \
        const struct completion *current = &cq_of(cq)->current;                                    \
        return value;                                                                              \
    }
READER(enum ibv_wc_opcode, read_opcode, current->opcode)
READER(uint32_t, read_vendor_err, current->status)
READER(uint32_t, read_byte_len, current->length)
READER(__be32, read_imm_data, current->immediate)
READER(uint32_t, read_qp_num, current->qp_number)
READER(uint32_t, read_src_qp, current->from_qp)
READER(unsigned, read_wc_flags, current->has_immediate ? IBV_WC_WITH_IMM : 0)
READER(uint32_t, read_slid, current->knows_sender ? current->from_port : NO_AH)

/* The device reports the sender's GID only when it has no address handle to report. */
static int read_sgid(struct efadv_cq *direct, union ibv_gid *gid)
{
    const struct completion *current = &OWNER(direct, struct cq, direct)->current;
    if (current->knows_sender)
        return -ENOENT;
    *gid = gid_of_port(current->from_port);
    return 0;
}

static bool is_unsolicited(struct efadv_cq *direct)
{
    return OWNER(direct, struct cq, direct)->current.unsolicited;
}

struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct cq *cq = allocate(sizeof *cq);
    cq->ibv = (struct ibv_cq_ex){
        .context = context,
        .channel = attr->channel,
        .cq_context = attr->cq_context,
        .cqe = attr->cqe,
        .start_poll = start_poll,
        .next_poll = next_poll,
        .end_poll = end_poll,
        .read_opcode = read_opcode,
        .read_vendor_err = read_vendor_err,
        .read_byte_len = read_byte_len,
        .read_imm_data = read_imm_data,
        .read_qp_num = read_qp_num,
        .read_src_qp = read_src_qp,
        .read_wc_flags = read_wc_flags,
        .read_slid = read_slid,
    };
    cq->direct = (struct efadv_cq){.wc_read_sgid = read_sgid, .wc_is_unsolicited = is_unsolicited};
    TAILQ_INIT(&cq->completions);
    pthread_mutex_init(&cq->polling, NULL);
    if (attr->channel)
        OWNER(attr->channel, struct channel, ibv)->cq = cq;
    return &cq->ibv;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                                    struct ibv_comp_channel *channel, int vector UNUSED)
{
    struct ibv_cq_init_attr_ex attr = {.cqe = size, .cq_context = cq_context, .channel = channel};
    return ibv_cq_ex_to_cq(cq_create(context, &attr));
}

EXPORT struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context,
                                         struct ibv_cq_init_attr_ex *attr, void *efa_attr UNUSED,
                                         uint32_t size UNUSED)
{
    return cq_create(context, attr);
}

EXPORT struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq)
{
    return &cq_of(cq)->direct;
}

/* There are no hardware rings to hand out; refusing keeps the provider on the verbs calls. */
EXPORT int efadv_query_cq(struct ibv_cq *cq UNUSED, void *attr UNUSED, uint32_t size UNUSED)
{
    return EOPNOTSUPP;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    sim_lock();
    bool busy = cq_of(cq)->users > 0;
    sim_unlock();
    if (busy)
        return EBUSY;
    free(cq);
    return 0;
}

int cq_request_notify(struct ibv_cq *cq, int solicited_only UNUSED)
{
    sim_lock();
    cq_of(cq)->armed = true;
    sim_unlock();
    return 0;
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    if (fd < 0)
        return NULL;
    struct channel *channel = allocate(sizeof *channel);
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = fd};
    return &channel->ibv;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(OWNER(channel, struct channel, ibv));
    return 0;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context)
{
    eventfd_t event;
    if (eventfd_read(channel->fd, &event))
        return -1;
    *cq = ibv_cq_ex_to_cq(&OWNER(channel, struct channel, ibv)->cq->ibv);
    *context = (*cq)->cq_context;
    return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq UNUSED, unsigned count UNUSED) {}

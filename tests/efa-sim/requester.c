/* The sending side: transmits each send a chunk at a time, retries it while the receiver is not
 * ready, and completes it when its last chunk has been acknowledged. */
#include "sim.h"
#include <time.h>

enum { RETRY_US = 500, LIVENESS_US = 100000 };

static struct sends unsent = TAILQ_HEAD_INITIALIZER(unsent);
static struct sends unanswered = TAILQ_HEAD_INITIALIZER(unanswered);
static uint64_t last_sequence;

static uint64_t now_us(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * UINT64_C(1000000) + time.tv_nsec / 1000;
}

static void move(struct send *send, struct sends *from, struct sends *to)
{
    TAILQ_REMOVE(from, send, link);
    TAILQ_INSERT_TAIL(to, send, link);
}

static void complete(struct send *send, struct sends *list, enum status status)
{
    /* libfabric 1.17 recognises a finished read only as IBV_WC_SEND; later ones take either. */
    bool is_write = send->header.operation == OP_WRITE;
    cq_push(send->qp->ibv.qp_base.send_cq,
            (struct completion){.qp = send->qp,
                                .id = send->id,
                                .opcode = is_write ? IBV_WC_RDMA_WRITE : IBV_WC_SEND,
                                .status = status,
                                .length = send->header.total});
    TAILQ_REMOVE(list, send, link);
    free(send);
}

/* A datagram's sender never learns what became of it. */
static void complete_remotely(struct send *send, struct sends *list, enum status status)
{
    complete(send, list, send->qp->ibv.qp_base.qp_type == IBV_QPT_UD ? STATUS_OK : status);
}

/* Applies a reply to a send in `list`. True if the send has more to transmit. */
static bool apply_reply(struct send *send, struct sends *list, struct packet *reply)
{
    struct qp *qp = send->qp;
    enum status status = reply->header.status;
    if (status == STATUS_NOT_READY && qp->ibv.qp_base.qp_type != IBV_QPT_UD &&
        (qp->retry_limit == RETRY_FOREVER || send->retries++ < qp->retry_limit)) {
        send->due_us = now_us() + RETRY_US;
        return true;
    }
    if (status == STATUS_OK && send->header.operation == OP_READ &&
        !scatter_copy(qp->pd, &send->buffers, send->header.offset, reply->payload,
                      reply->header.length, TO_MEMORY))
        status = STATUS_BAD_LOCAL_KEY;
    send->header.offset += reply->header.length;
    send->due_us = 0;
    if (status == STATUS_OK && send->header.offset < send->header.total)
        return true;
    complete_remotely(send, list, status);
    return false;
}

static enum status load_chunk(const struct send *send, struct packet *packet)
{
    uint64_t left = send->header.total - send->header.offset;
    packet->header = send->header;
    packet->header.length = left < RDMA_CHUNK ? left : RDMA_CHUNK;
    if (send->header.operation == OP_SEND && left > MTU)
        return STATUS_BAD_LENGTH;
    if (send->is_inline)
        memcpy(packet->payload, send->inline_data, left);
    else if (send->header.operation != OP_READ &&
             !scatter_copy(send->qp->pd, &send->buffers, send->header.offset, packet->payload,
                           packet->header.length, FROM_MEMORY))
        return STATUS_BAD_LOCAL_KEY;
    return STATUS_OK;
}

/* Transmits as much of an unsent send as can go now. `full` is a process that has no room. */
static void transmit(struct send *send, pid_t *full)
{
    static struct packet packet;
    send->receiver = shared_qp_owner(send->header.to_qp);
    if (send->receiver == *full)
        return;
    for (;;) {
        enum status status = load_chunk(send, &packet);
        if (status != STATUS_OK) {
            complete(send, &unsent, status);
            return;
        }
        if (send->receiver != 0 && send->receiver != send->header.sender)
            break;
        responder_answer(&packet);
        if (!apply_reply(send, &unsent, &packet) || send->due_us)
            return;
    }
    switch (wire_send(send->receiver, &packet)) {
    case DELIVERED:
        send->due_us = now_us() + LIVENESS_US;
        move(send, &unsent, &unanswered);
        break;
    case PEER_FULL:
        *full = send->receiver;
        break;
    case PEER_GONE:
        complete_remotely(send, &unsent, STATUS_NO_SUCH_QP);
        break;
    }
}

void requester_progress(void)
{
    if (!requester_busy())
        return;
    uint64_t now = now_us();
    pid_t full = -1;
    for (struct send *send = TAILQ_FIRST(&unsent), *next; send; send = next) {
        next = TAILQ_NEXT(send, link);
        if (send->due_us <= now)
            transmit(send, &full);
    }
    /* A slow peer is waited for without limit, so that a loaded machine causes no errors. */
    for (struct send *send; (send = TAILQ_FIRST(&unanswered)) && send->due_us <= now;) {
        if (send->receiver && wire_reaches(send->receiver)) {
            send->due_us = now + LIVENESS_US;
        } else if (send->receiver) {
            /* Its last reply may still be waiting in our socket. */
            send->receiver = 0;
            send->due_us = now + LIVENESS_US;
        } else {
            complete_remotely(send, &unanswered, STATUS_UNRESPONSIVE);
            continue;
        }
        move(send, &unanswered, &unanswered);
    }
}

void requester_submit(struct sends *batch)
{
    static unsigned seed = 1;
    pid_t self = getpid();
    for (struct send *send; (send = TAILQ_FIRST(batch));) {
        struct device *device = send->qp->device;
        if (!device_pass_packet(device)) {
            complete(send, batch, STATUS_UNRESPONSIVE);
            continue;
        }
        device->posted[send->header.operation]++;
        shared_count(send->header.operation);
        send->header.sender = self;
        send->header.sequence = ++last_sequence;
        long delay = config.delay_us + (config.reorder_us ? rand_r(&seed) % config.reorder_us : 0);
        send->due_us = delay ? now_us() + delay : 0;
        move(send, batch, &unsent);
    }
    requester_progress();
    if (requester_busy())
        wire_wake();
}

void requester_take_reply(struct packet *reply)
{
    struct send *send;
    TAILQ_FOREACH(send, &unanswered, link) {
        if (send->header.sequence == reply->header.sequence) {
            if (apply_reply(send, &unanswered, reply))
                move(send, &unanswered, &unsent);
            return;
        }
    }
}

bool requester_busy(void)
{
    return !TAILQ_EMPTY(&unsent) || !TAILQ_EMPTY(&unanswered);
}

static void drop_from(struct sends *list, const struct qp *qp)
{
    for (struct send *send = TAILQ_FIRST(list), *next; send; send = next) {
        next = TAILQ_NEXT(send, link);
        if (send->qp == qp) {
            TAILQ_REMOVE(list, send, link);
            free(send);
        }
    }
}

void requester_drop(const struct qp *qp)
{
    drop_from(&unsent, qp);
    drop_from(&unanswered, qp);
}

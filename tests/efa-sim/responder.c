/* The receiving side: carries out a request and turns the packet into its reply. */
#include "sim.h"

enum { DATAGRAM_PREFIX = 40 };

static struct completion arrival(struct qp *qp, const struct header *header)
{
    return (struct completion){
        .qp = qp,
        .length = header->total,
        .has_immediate = header->has_immediate,
        .immediate = header->immediate,
        .from_qp = header->from_qp,
        .from_port = header->from_port,
        .knows_sender = qp->pd->handles[header->from_port] > 0,
    };
}

static const struct receive *take_receive(struct qp *qp)
{
    const struct receive *receive = &qp->receives[qp->first_receive];
    qp->first_receive = (qp->first_receive + 1) % MAX_RECV_WR;
    qp->receive_count--;
    return receive;
}

static enum status accept_message(struct qp *qp, struct packet *packet)
{
    if (qp->receive_count == 0)
        return STATUS_NOT_READY;
    const struct receive *receive = take_receive(qp);
    size_t prefix = qp->ibv.qp_base.qp_type == IBV_QPT_UD ? DATAGRAM_PREFIX : 0;
    struct completion completion = arrival(qp, &packet->header);
    completion.id = receive->id;
    completion.opcode = IBV_WC_RECV;
    completion.length += prefix;
    enum status reply = STATUS_OK;
    if (completion.length > scatter_length(&receive->buffers)) {
        completion.status = STATUS_BAD_LENGTH;
        reply = STATUS_BAD_REMOTE_LENGTH;
    } else if (!scatter_copy(qp->pd, &receive->buffers, prefix, packet->payload,
                             packet->header.length, TO_MEMORY)) {
        completion.status = STATUS_BAD_LOCAL_KEY;
        reply = STATUS_REMOTE_ERROR;
    }
    cq_push(qp->ibv.qp_base.recv_cq, completion);
    return reply;
}

static enum status accept_rdma(struct qp *qp, struct packet *packet)
{
    const struct header *header = &packet->header;
    bool is_read = header->operation == OP_READ;
    bool notifies = header->has_immediate && header->offset + header->length == header->total;
    if (qp->pd->handles[header->from_port] == 0)
        return STATUS_UNKNOWN_PEER;
    if (header->total > 0 &&
        !region_allows(qp->pd, header->remote_key, header->remote_address, header->total,
                       is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
        return STATUS_BAD_REMOTE_KEY;
    if (notifies && !qp->unsolicited && qp->receive_count == 0)
        return STATUS_NOT_READY;

    char *memory = (char *)(uintptr_t)(header->remote_address + header->offset);
    if (header->length > 0 && is_read)
        memcpy(packet->payload, memory, header->length);
    else if (header->length > 0)
        memcpy(memory, packet->payload, header->length);

    if (notifies) {
        struct completion completion = arrival(qp, header);
        completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        completion.unsolicited = qp->unsolicited;
        completion.id = qp->unsolicited ? 0 : take_receive(qp)->id;
        cq_push(qp->ibv.qp_base.recv_cq, completion);
    }
    return STATUS_OK;
}

static enum status accept_request(struct packet *packet)
{
    const struct header *header = &packet->header;
    struct qp *qp = qp_find(header->to_qp);
    if (!qp || qp->device->port != header->to_port || qp->qkey != header->qkey ||
        qp->ibv.qp_base.state < IBV_QPS_RTR)
        return STATUS_NO_SUCH_QP;
    /* A packet that stays within one device was counted when it was posted. */
    struct qp *source = qp_find(header->from_qp);
    if (!(source && source->device == qp->device) && !device_pass_packet(qp->device))
        return STATUS_UNRESPONSIVE;
    return header->operation == OP_SEND ? accept_message(qp, packet) : accept_rdma(qp, packet);
}

void responder_answer(struct packet *packet)
{
    packet->header.status = accept_request(packet);
    packet->header.is_reply = true;
}

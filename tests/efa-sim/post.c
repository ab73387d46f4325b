/* Turns the provider's work requests into sends and receives. As in libefa, a batch belongs to
 * the one thread that is between wr_start and wr_complete. */
#include "sim.h"

static struct qp *qp_of(struct ibv_qp_ex *ibv)
{
    return OWNER(ibv, struct qp, ibv);
}

static struct send *append(struct sends *batch, struct qp *qp, uint64_t id, struct header header)
{
    struct send *send = allocate(sizeof *send);
    *send = (struct send){.id = id, .qp = qp, .header = header};
    send->header.from_port = qp->device->port;
    send->header.from_qp = qp->ibv.qp_base.qp_num;
    TAILQ_INSERT_TAIL(batch, send, link);
    return send;
}

static void set_destination(struct send *send, struct ibv_ah *ah, uint32_t qp, uint32_t qkey)
{
    send->header.to_port = OWNER(ah, struct ah, ibv)->port;
    send->header.to_qp = qp;
    send->header.qkey = qkey;
}

static int set_buffers(struct send *send, size_t count, const struct ibv_sge *entries)
{
    if (count > (send->header.operation == OP_SEND ? MAX_SEND_SGE : 1))
        return EINVAL;
    for (size_t index = 0; index < count; index++)
        send->buffers.entries[index] = entries[index];
    send->buffers.count = count;
    send->header.total = scatter_length(&send->buffers);
    return 0;
}

static int add_inline(struct send *send, const void *bytes, size_t length)
{
    if (length > MAX_INLINE - send->header.total)
        return EINVAL;
    if (length > 0)
        memcpy(send->inline_data + send->header.total, bytes, length);
    send->header.total += length;
    send->is_inline = true;
    return 0;
}

static void discard(struct sends *batch)
{
    for (struct send *send; (send = TAILQ_FIRST(batch)); free(send))
        TAILQ_REMOVE(batch, send, link);
}

/* Submits the whole batch or, after an error, none of it. */
static int submit(struct qp *qp, struct sends *batch, int error)
{
    unsigned count = 0;
    struct send *send;
    TAILQ_FOREACH(send, batch, link)
        count++;
    sim_lock();
    if (qp_find(qp->ibv.qp_base.qp_num) != qp)
        error = EINVAL; /* inherited through a fork */
    if (!error && count > qp->free_send_slots)
        error = ENOMEM;
    if (!error) {
        qp->free_send_slots -= count;
        qp->device->doorbells++;
        requester_submit(batch);
    }
    sim_unlock();
    discard(batch);
    return error;
}

static void begin(struct ibv_qp_ex *qp, struct header header)
{
    append(&qp_of(qp)->batch, qp_of(qp), qp->wr_id, header);
}

static struct send *latest(struct ibv_qp_ex *qp)
{
    return TAILQ_LAST(&qp_of(qp)->batch, sends);
}

static void note_error(struct ibv_qp_ex *qp, int error)
{
    if (error)
        qp_of(qp)->batch_error = error;
}

static void wr_start(struct ibv_qp_ex *qp)
{
    qp_of(qp)->batch_error = 0;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
    return submit(qp_of(qp), &qp_of(qp)->batch, qp_of(qp)->batch_error);
}

static void wr_abort(struct ibv_qp_ex *qp)
{
    discard(&qp_of(qp)->batch);
}

static void wr_send(struct ibv_qp_ex *qp)
{
    begin(qp, (struct header){.operation = OP_SEND});
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
    begin(qp, (struct header){.operation = OP_SEND, .has_immediate = true, .immediate = immediate});
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    begin(qp, (struct header){.operation = OP_READ, .remote_key = key, .remote_address = address});
    note_error(qp, config.rdma >= RDMA_READ ? 0 : EOPNOTSUPP);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    begin(qp, (struct header){.operation = OP_WRITE, .remote_key = key, .remote_address = address});
    note_error(qp, config.rdma >= RDMA_WRITE ? 0 : EOPNOTSUPP);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t key, uint64_t address,
                              __be32 immediate)
{
    wr_rdma_write(qp, key, address);
    latest(qp)->header.has_immediate = true;
    latest(qp)->header.immediate = immediate;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t qkey)
{
    set_destination(latest(qp), ah, number, qkey);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *entries)
{
    note_error(qp, set_buffers(latest(qp), count, entries));
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length)
{
    wr_set_sge_list(qp, 1, &(struct ibv_sge){.addr = address, .length = length, .lkey = key});
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *bytes, size_t length)
{
    note_error(qp, add_inline(latest(qp), bytes, length));
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count,
                                    const struct ibv_data_buf *pieces)
{
    for (size_t index = 0; index < count; index++)
        wr_set_inline_data(qp, pieces[index].addr, pieces[index].length);
}

void post_install(struct ibv_qp_ex *qp)
{
    qp->wr_start = wr_start;
    qp->wr_complete = wr_complete;
    qp->wr_abort = wr_abort;
    qp->wr_send = wr_send;
    qp->wr_send_imm = wr_send_imm;
    qp->wr_rdma_read = wr_rdma_read;
    qp->wr_rdma_write = wr_rdma_write;
    qp->wr_rdma_write_imm = wr_rdma_write_imm;
    qp->wr_set_ud_addr = wr_set_ud_addr;
    qp->wr_set_sge = wr_set_sge;
    qp->wr_set_sge_list = wr_set_sge_list;
    qp->wr_set_inline_data = wr_set_inline_data;
    qp->wr_set_inline_data_list = wr_set_inline_data_list;
}

static int post_one_send(struct qp *qp, const struct ibv_send_wr *request)
{
    struct sends batch = TAILQ_HEAD_INITIALIZER(batch);
    struct header header = {.operation = OP_SEND,
                            .has_immediate = request->opcode == IBV_WR_SEND_WITH_IMM,
                            .immediate = request->imm_data};
    struct send *send = append(&batch, qp, request->wr_id, header);
    set_destination(send, request->wr.ud.ah, request->wr.ud.remote_qpn, request->wr.ud.remote_qkey);
    if (!(request->send_flags & IBV_SEND_INLINE))
        return submit(qp, &batch, set_buffers(send, request->num_sge, request->sg_list));
    int error = 0;
    for (int index = 0; index < request->num_sge && !error; index++) {
        const struct ibv_sge *entry = &request->sg_list[index];
        error = add_inline(send, (void *)(uintptr_t)entry->addr, entry->length);
    }
    return submit(qp, &batch, error);
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    for (; request; request = request->next) {
        int error = post_one_send(OWNER(qp, struct qp, ibv.qp_base), request);
        if (error) {
            *bad = request;
            return error;
        }
    }
    return 0;
}

static int post_one_receive(struct qp *qp, const struct ibv_recv_wr *request)
{
    if (request->num_sge > MAX_RECV_SGE)
        return EINVAL;
    if (qp->free_receive_slots == 0)
        return ENOMEM;
    qp->free_receive_slots--;
    struct receive *receive =
        &qp->receives[(qp->first_receive + qp->receive_count++) % MAX_RECV_WR];
    receive->id = request->wr_id;
    receive->buffers.count = request->num_sge;
    for (int index = 0; index < request->num_sge; index++)
        receive->buffers.entries[index] = request->sg_list[index];
    return 0;
}

int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
    int error = 0;
    sim_lock();
    while (request && !(error = post_one_receive(OWNER(qp, struct qp, ibv.qp_base), request)))
        request = request->next;
    sim_unlock();
    if (error)
        *bad = request;
    return error;
}

/* The life of a queue pair. */
#include "efadv.h"

static struct qp *qps_by_number[MAX_QPS];

struct qp *qp_find(uint32_t number)
{
    return number < MAX_QPS ? qps_by_number[number] : NULL;
}

void qp_forget_all(void)
{
    for (int number = 0; number < MAX_QPS; number++) {
        if (qps_by_number[number])
            requester_drop(qps_by_number[number]);
        qps_by_number[number] = NULL;
    }
}

static struct ibv_qp *create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                             bool unsolicited)
{
    if (attr->cap.max_send_wr > MAX_SEND_WR || attr->cap.max_recv_wr > MAX_RECV_WR)
        return refuse(EINVAL);
    sim_lock();
    int error = wire_open();
    int number = error ? -1 : shared_claim_qp();
    if (number < 0) {
        sim_unlock();
        return refuse(error ? error : ENOMEM);
    }
    struct qp *qp = allocate(sizeof *qp);
    qp->ibv.qp_base = (struct ibv_qp){
        .context = context,
        .qp_context = attr->qp_context,
        .pd = attr->pd,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .qp_num = number,
        .qp_type = attr->qp_type,
    };
    post_install(&qp->ibv);
    qp->device = OWNER(context->device, struct device, ibv);
    qp->pd = OWNER(attr->pd, struct pd, ibv);
    qp->retry_limit = RETRY_FOREVER;
    qp->unsolicited = unsolicited;
    qp->free_send_slots = attr->cap.max_send_wr;
    qp->free_receive_slots = attr->cap.max_recv_wr;
    TAILQ_INIT(&qp->batch);
    qp->pd->children++;
    cq_attach(attr->send_cq);
    cq_attach(attr->recv_cq);
    qps_by_number[number] = qp;
    sim_unlock();
    return &qp->ibv.qp_base;
}

struct ibv_qp *qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    return create(context, attr, false);
}

EXPORT struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context,
                                         struct ibv_qp_init_attr_ex *attr,
                                         struct efadv_qp_init_attr *efa_attr, uint32_t size UNUSED)
{
    return create(context, attr, efa_attr->flags & QP_UNSOLICITED_WRITE_RECV);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = {
        .qp_context = attr->qp_context,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .cap = attr->cap,
        .qp_type = attr->qp_type,
        .pd = pd,
    };
    return qp_create(pd->context, &extended);
}

EXPORT struct ibv_qp *efadv_create_driver_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
                                             uint32_t type)
{
    return attr->qp_type == IBV_QPT_DRIVER && type == 0 ? ibv_create_qp(pd, attr) : refuse(EINVAL);
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return OWNER(qp, struct ibv_qp_ex, qp_base);
}

EXPORT int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
    struct qp *qp = OWNER(ibv, struct qp, ibv.qp_base);
    if (mask & IBV_QP_PORT && attr->port_num != 1)
        return EINVAL;
    sim_lock();
    if (mask & IBV_QP_STATE)
        ibv->state = attr->qp_state;
    if (mask & IBV_QP_QKEY)
        qp->qkey = attr->qkey;
    if (mask & IBV_QP_RNR_RETRY)
        qp->retry_limit = attr->rnr_retry;
    sim_unlock();
    if (mask & IBV_QP_QKEY)
        shared_note_address(gid_of_port(qp->device->port), ibv->qp_num, attr->qkey);
    return 0;
}

/* No promise is made about the order in which a message's bytes land. */
EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp UNUSED, enum ibv_wr_opcode opcode UNUSED,
                                      uint32_t flags UNUSED)
{
    return 0;
}

EXPORT int efadv_query_qp_wqs(struct ibv_qp *qp UNUSED, void *send_attr UNUSED,
                              void *receive_attr UNUSED, uint32_t size UNUSED)
{
    return EOPNOTSUPP;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *ibv)
{
    struct qp *qp = OWNER(ibv, struct qp, ibv.qp_base);
    qp->ibv.wr_abort(&qp->ibv);
    sim_lock();
    bool inherited = qp_find(ibv->qp_num) != qp;
    if (!inherited) {
        qps_by_number[ibv->qp_num] = NULL;
        shared_release_qp(ibv->qp_num);
    }
    requester_drop(qp);
    cq_detach(ibv->send_cq, qp);
    cq_detach(ibv->recv_cq, qp);
    qp->pd->children--;
    sim_unlock();
    free(qp);
    return 0;
}

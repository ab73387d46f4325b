/* The binary interface of libefa. The installed header may be older than the one that libfabric
 * was built with, so the parts that the provider uses are declared here. */
#pragma once

#include "sim.h"

enum {
    CAP_RDMA_READ = 1 << 0,
    CAP_RNR_RETRY = 1 << 1,
    CAP_CQ_WITH_SGID = 1 << 2,
    CAP_RDMA_WRITE = 1 << 3,
    CAP_UNSOLICITED_WRITE_RECV = 1 << 4,
};

enum { QP_UNSOLICITED_WRITE_RECV = 1 << 0 };

struct efadv_device_attr {
    uint64_t comp_mask;
    uint32_t max_sq_wr, max_rq_wr;
    uint16_t max_sq_sge, max_rq_sge, inline_buf_size, inline_buf_size_ex;
    uint32_t device_caps, max_rdma_size;
};

struct efadv_qp_init_attr {
    uint64_t comp_mask;
    uint32_t driver_qp_type;
    uint16_t flags;
};

struct efadv_ah_attr {
    uint64_t comp_mask;
    uint16_t ahn;
};

struct efadv_mr_attr {
    uint64_t comp_mask;
    uint16_t ic_id_validity, recv_ic_id, rdma_read_ic_id, rdma_recv_ic_id;
};

struct efadv_cq {
    uint64_t comp_mask;
    int (*wc_read_sgid)(struct efadv_cq *cq, union ibv_gid *gid);
    bool (*wc_is_unsolicited)(struct efadv_cq *cq);
};

/* Answers a query whose structure may be shorter or longer than ours. */
static inline int answer_query(void *theirs, size_t their_size, const void *ours, size_t our_size)
{
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, their_size < our_size ? their_size : our_size);
    return 0;
}

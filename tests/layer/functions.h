/* Every function that the layer counts and can fail. Those that post an operation are described
 * by libfabric's own flags. */
#pragma once

#define WITH_DATA FI_REMOTE_CQ_DATA

/* clang-format off */
#define FUNCTIONS(CALL, POST) \
    CALL(fi_getinfo) CALL(fi_fabric) CALL(fi_domain) CALL(fi_passive_ep) CALL(fi_eq_open) \
    CALL(fi_wait_open) CALL(fi_trywait) \
    CALL(fi_close) CALL(fi_control) CALL(fi_open_ops) CALL(fi_set_ops) CALL(fi_enable) \
    CALL(fi_ep_bind) CALL(fi_pep_bind) CALL(fi_domain_bind) CALL(fi_av_bind) \
    CALL(fi_av_open) CALL(fi_cq_open) CALL(fi_cntr_open) CALL(fi_poll_open) CALL(fi_endpoint) \
    CALL(fi_scalable_ep) CALL(fi_stx_context) CALL(fi_srx_context) CALL(fi_query_atomic) \
    CALL(fi_query_collective) \
    CALL(fi_mr_reg) CALL(fi_mr_regv) CALL(fi_mr_regattr) CALL(fi_mr_bind) CALL(fi_mr_enable) \
    CALL(fi_av_insert) CALL(fi_av_insertsvc) CALL(fi_av_insertsym) CALL(fi_av_remove) \
    CALL(fi_av_lookup) CALL(fi_av_set) CALL(fi_av_insert_auth_key) CALL(fi_av_lookup_auth_key) \
    CALL(fi_av_set_user_id) \
    CALL(fi_cq_read) CALL(fi_cq_readfrom) CALL(fi_cq_readerr) CALL(fi_cq_sread) \
    CALL(fi_cq_sreadfrom) CALL(fi_cq_signal) \
    CALL(fi_cntr_read) CALL(fi_cntr_readerr) CALL(fi_cntr_add) CALL(fi_cntr_adderr) \
    CALL(fi_cntr_set) CALL(fi_cntr_seterr) CALL(fi_cntr_wait) \
    CALL(fi_eq_read) CALL(fi_eq_readerr) CALL(fi_eq_sread) CALL(fi_eq_write) \
    CALL(fi_poll) CALL(fi_poll_add) CALL(fi_poll_del) \
    CALL(fi_cancel) CALL(fi_getopt) CALL(fi_setopt) CALL(fi_tx_context) CALL(fi_rx_context) \
    CALL(fi_rx_size_left) CALL(fi_tx_size_left) \
    CALL(fi_setname) CALL(fi_getname) CALL(fi_getpeer) CALL(fi_connect) CALL(fi_listen) \
    CALL(fi_accept) CALL(fi_reject) CALL(fi_shutdown) CALL(fi_join) \
    CALL(fi_atomicvalid) CALL(fi_fetch_atomicvalid) CALL(fi_compare_atomicvalid) \
    POST(fi_recv, FI_MSG | FI_RECV) \
    POST(fi_recvv, FI_MSG | FI_RECV) \
    POST(fi_recvmsg, FI_MSG | FI_RECV) \
    POST(fi_send, FI_MSG | FI_SEND) \
    POST(fi_sendv, FI_MSG | FI_SEND) \
    POST(fi_sendmsg, FI_MSG | FI_SEND) \
    POST(fi_senddata, FI_MSG | FI_SEND | WITH_DATA) \
    POST(fi_inject, FI_MSG | FI_SEND | FI_INJECT) \
    POST(fi_injectdata, FI_MSG | FI_SEND | FI_INJECT | WITH_DATA) \
    POST(fi_trecv, FI_TAGGED | FI_RECV) \
    POST(fi_trecvv, FI_TAGGED | FI_RECV) \
    POST(fi_trecvmsg, FI_TAGGED | FI_RECV) \
    POST(fi_tsend, FI_TAGGED | FI_SEND) \
    POST(fi_tsendv, FI_TAGGED | FI_SEND) \
    POST(fi_tsendmsg, FI_TAGGED | FI_SEND) \
    POST(fi_tsenddata, FI_TAGGED | FI_SEND | WITH_DATA) \
    POST(fi_tinject, FI_TAGGED | FI_SEND | FI_INJECT) \
    POST(fi_tinjectdata, FI_TAGGED | FI_SEND | FI_INJECT | WITH_DATA) \
    POST(fi_read, FI_RMA | FI_READ) \
    POST(fi_readv, FI_RMA | FI_READ) \
    POST(fi_readmsg, FI_RMA | FI_READ) \
    POST(fi_write, FI_RMA | FI_WRITE) \
    POST(fi_writev, FI_RMA | FI_WRITE) \
    POST(fi_writemsg, FI_RMA | FI_WRITE) \
    POST(fi_writedata, FI_RMA | FI_WRITE | WITH_DATA) \
    POST(fi_inject_write, FI_RMA | FI_WRITE | FI_INJECT) \
    POST(fi_inject_writedata, FI_RMA | FI_WRITE | FI_INJECT | WITH_DATA) \
    POST(fi_atomic, FI_ATOMIC | FI_WRITE) \
    POST(fi_atomicv, FI_ATOMIC | FI_WRITE) \
    POST(fi_atomicmsg, FI_ATOMIC | FI_WRITE) \
    POST(fi_inject_atomic, FI_ATOMIC | FI_WRITE | FI_INJECT) \
    POST(fi_fetch_atomic, FI_ATOMIC | FI_WRITE) \
    POST(fi_fetch_atomicv, FI_ATOMIC | FI_WRITE) \
    POST(fi_fetch_atomicmsg, FI_ATOMIC | FI_WRITE) \
    POST(fi_compare_atomic, FI_ATOMIC | FI_WRITE) \
    POST(fi_compare_atomicv, FI_ATOMIC | FI_WRITE) \
    POST(fi_compare_atomicmsg, FI_ATOMIC | FI_WRITE) \
    POST(fi_barrier, FI_COLLECTIVE) \
    POST(fi_broadcast, FI_COLLECTIVE) \
    POST(fi_alltoall, FI_COLLECTIVE) \
    POST(fi_allreduce, FI_COLLECTIVE) \
    POST(fi_allgather, FI_COLLECTIVE) \
    POST(fi_reduce_scatter, FI_COLLECTIVE) \
    POST(fi_reduce, FI_COLLECTIVE) \
    POST(fi_scatter, FI_COLLECTIVE) \
    POST(fi_gather, FI_COLLECTIVE)
/* clang-format on */

#define AS_ENUMERATOR(name, ...) CALL_##name,
enum function {
    FUNCTIONS(AS_ENUMERATOR, AS_ENUMERATOR) CALL_ANY_POST,
    CALL_ANY,
    FUNCTION_COUNT,
    FIRST_POST = CALL_fi_recv
};

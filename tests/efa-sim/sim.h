/* What the parts of the simulated EFA device share. One lock guards all of it. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define OWNER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

enum {
    MAX_DEVICES = 32,
    MAX_HOSTS = 64,
    MAX_QPS = 4096,
    MAX_SEND_WR = 512,
    MAX_RECV_WR = 3072,
    MAX_SEND_SGE = 2,
    MAX_RECV_SGE = 3,
    MAX_INLINE = 32,
    MTU = 8928,
    RDMA_CHUNK = 65536,
    NO_AH = 0xffff,
    RETRY_FOREVER = 7,
};

/* The device's completion codes, which the provider reads as the vendor error. */
enum status {
    STATUS_OK = 0,
    STATUS_BAD_LOCAL_KEY = 5,
    STATUS_BAD_LENGTH = 6,
    STATUS_BAD_REMOTE_KEY = 7,
    STATUS_NO_SUCH_QP = 9,
    STATUS_NOT_READY = 10,
    STATUS_BAD_REMOTE_LENGTH = 11,
    STATUS_REMOTE_ERROR = 12,
    STATUS_UNRESPONSIVE = 13,
    STATUS_UNKNOWN_PEER = 14,
};

enum operation { OP_SEND, OP_READ, OP_WRITE, OP_COUNT };
enum fork_support { FORK_UNNEEDED, FORK_DISABLED, FORK_ENABLED };
enum rdma_support { RDMA_NONE, RDMA_READ, RDMA_WRITE, RDMA_UNSOLICITED };

struct config {
    const char *directory;
    int devices, host, part;
    enum fork_support fork;
    enum rdma_support rdma;
    long delay_us, reorder_us, keys, fail_device, fail_after;
};

/* A port is one device of one host; its number is also its address handle number. */
typedef uint16_t port_t;

struct device {
    struct ibv_device ibv;
    port_t port;
    long packets_left; /* until it fails; negative for never */
    long posted[OP_COUNT];
    long doorbells, registrations;
};

struct pd {
    struct ibv_pd ibv;
    int children;
    int handles[MAX_HOSTS * MAX_DEVICES]; /* live address handles, by port */
};

struct ah {
    struct ibv_ah ibv;
    port_t port;
};

struct scatter {
    int count;
    struct ibv_sge entries[MAX_RECV_SGE];
};

/* A request or, with `is_reply`, its acknowledgement. */
struct header {
    uint64_t sequence, remote_address, offset, total;
    pid_t sender;
    port_t from_port, to_port;
    uint32_t from_qp, to_qp, qkey, remote_key, immediate, length;
    enum operation operation;
    enum status status;
    bool has_immediate, is_reply;
};

struct packet {
    struct header header;
    char payload[RDMA_CHUNK];
};

struct send {
    TAILQ_ENTRY(send) link;
    uint64_t id, due_us;
    struct qp *qp;
    struct header header;
    struct scatter buffers;
    pid_t receiver;
    int retries;
    bool is_inline;
    char inline_data[MAX_INLINE];
};
TAILQ_HEAD(sends, send);

struct receive {
    uint64_t id;
    struct scatter buffers;
};

struct qp {
    struct ibv_qp_ex ibv;
    struct device *device;
    struct pd *pd;
    uint32_t qkey;
    int retry_limit;
    bool unsolicited; /* a write's immediate data takes no posted receive */
    /* A slot stays taken until its completion has been polled. */
    unsigned free_send_slots, free_receive_slots;
    struct sends batch; /* between wr_start and wr_complete */
    int batch_error;
    struct receive receives[MAX_RECV_WR];
    unsigned first_receive, receive_count;
};

struct completion {
    TAILQ_ENTRY(completion) link;
    struct qp *qp;
    uint64_t id;
    enum ibv_wc_opcode opcode;
    enum status status;
    uint32_t length, immediate, qp_number, from_qp;
    port_t from_port;
    bool has_immediate, knows_sender, unsolicited;
};

/* config.c */
extern struct config config;
void config_read(void);
_Noreturn void die(const char *what, const char *why);
void *allocate(size_t size);
void *refuse(int error);

/* device.c */
void sim_lock(void);
void sim_unlock(void);
union ibv_gid gid_of_port(port_t port);
bool port_of_gid(const union ibv_gid *gid, port_t *port);
bool device_pass_packet(struct device *device);
void note_registration(void);

/* memory.c */
enum direction { FROM_MEMORY, TO_MEMORY };
bool region_allows(struct pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access);
uint64_t scatter_length(const struct scatter *buffers);
bool scatter_copy(struct pd *pd, const struct scatter *buffers, uint64_t offset, char *bytes,
                  size_t length, enum direction direction);

/* cq.c */
struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
int cq_poll(struct ibv_cq *cq, int most, struct ibv_wc *entries);
int cq_request_notify(struct ibv_cq *cq, int solicited_only);
void cq_push(struct ibv_cq *cq, struct completion completion);
void cq_attach(struct ibv_cq *cq);
void cq_detach(struct ibv_cq *cq, const struct qp *qp);

/* qp.c */
struct ibv_qp *qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
struct qp *qp_find(uint32_t number);
void qp_forget_all(void);

/* post.c */
void post_install(struct ibv_qp_ex *qp);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);

/* requester.c */
void requester_submit(struct sends *batch);
void requester_progress(void);
void requester_take_reply(struct packet *reply);
bool requester_busy(void);
void requester_drop(const struct qp *qp);

/* responder.c */
void responder_answer(struct packet *packet);

/* wire.c */
enum delivery { DELIVERED, PEER_FULL, PEER_GONE };
int wire_open(void);
enum delivery wire_send(pid_t receiver, const struct packet *packet);
bool wire_reaches(pid_t receiver);
void wire_progress(void);
void wire_wake(void);
void wire_forget(void);

/* shared.c */
void shared_map(void);
void shared_count(enum operation operation);
void shared_note_address(union ibv_gid gid, uint32_t qp, uint32_t qkey);
int shared_claim_qp(void);
void shared_release_qp(uint32_t number);
pid_t shared_qp_owner(uint32_t number);

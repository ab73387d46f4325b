/* Start-up, discovery, fork support, and the functions that tests call. */
#include "efadv.h"

#undef ibv_query_port

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct device devices[MAX_DEVICES];
static bool registered_memory;

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

/* The parent keeps its queue pairs and their traffic; the child may make its own. */
static void after_fork_in_child(void)
{
    qp_forget_all();
    wire_forget();
    sim_unlock();
}

static void start(void)
{
    config_read();
    shared_map();
    for (int index = 0; index < config.devices; index++) {
        struct device *device = &devices[index];
        device->port = config.host * MAX_DEVICES + index;
        device->packets_left = index == config.fail_device ? config.fail_after : -1;
        device->ibv.node_type = IBV_NODE_UNSPECIFIED;
        device->ibv.transport_type = IBV_TRANSPORT_UNSPECIFIED;
        snprintf(device->ibv.name, sizeof device->ibv.name, "efa_%d", index);
        snprintf(device->ibv.ibdev_path, sizeof device->ibv.ibdev_path,
                 "%s/sys/class/infiniband/efa_%d", config.directory, index);
    }
    /* Registered before the provider's handler, which deregisters memory, so it runs after it. */
    pthread_atfork(before_fork, sim_unlock, after_fork_in_child);
}

void sim_lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    pthread_mutex_lock(&lock);
}

void sim_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

union ibv_gid gid_of_port(port_t port)
{
    return (union ibv_gid){
        .raw = {0xfe, 0x80, [14] = port / MAX_DEVICES + 1, [15] = port % MAX_DEVICES + 1}};
}

bool port_of_gid(const union ibv_gid *gid, port_t *port)
{
    *port = (gid->raw[14] - 1) * MAX_DEVICES + gid->raw[15] - 1;
    union ibv_gid expected = gid_of_port(*port);
    return *port < MAX_HOSTS * MAX_DEVICES && !memcmp(gid, &expected, sizeof expected);
}

/* Counts a packet towards the device's failure. False once it has failed. */
bool device_pass_packet(struct device *device)
{
    if (device->packets_left == 0)
        return false;
    if (device->packets_left > 0)
        device->packets_left--;
    return true;
}

EXPORT int efa_sim_fail(int device, long after_packets)
{
    sim_lock();
    bool exists = device >= 0 && device < config.devices;
    if (exists)
        devices[device].packets_left = after_packets;
    sim_unlock();
    return exists ? 0 : -1;
}

EXPORT long efa_sim_counter(int device, const char *name)
{
    static const char *const names[OP_COUNT] = {"sends", "reads", "writes"};
    long sum = 0;
    bool known = false;
    sim_lock();
    for (int index = 0; index < config.devices; index++) {
        bool rings = !strcmp(name, "doorbells");
        if ((rings || !strcmp(name, "registrations")) && (device == -1 || device == index)) {
            sum += rings ? devices[index].doorbells : devices[index].registrations;
            known = true;
        }
        for (int operation = 0; operation < OP_COUNT; operation++) {
            bool named = !strcmp(name, "packets") || !strcmp(name, names[operation]);
            if (named && (device == -1 || device == index)) {
                sum += devices[index].posted[operation];
                known = true;
            }
        }
    }
    sim_unlock();
    return known ? sum : -1;
}

void note_registration(void)
{
    registered_memory = true;
}

EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    static const enum ibv_fork_status statuses[] = {
        [FORK_UNNEEDED] = IBV_FORK_UNNEEDED,
        [FORK_DISABLED] = IBV_FORK_DISABLED,
        [FORK_ENABLED] = IBV_FORK_ENABLED,
    };
    sim_lock();
    enum ibv_fork_status status = statuses[config.fork];
    sim_unlock();
    return status;
}

EXPORT int ibv_fork_init(void)
{
    sim_lock();
    if (config.fork == FORK_DISABLED && !registered_memory)
        config.fork = FORK_ENABLED;
    int result = config.fork == FORK_DISABLED ? EINVAL : 0;
    sim_unlock();
    return result;
}

EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = allocate((MAX_DEVICES + 1) * sizeof *list); // NOLINT(bugprone-sizeof-expression): it holds pointers
    sim_lock();
    for (int index = 0; index < config.devices; index++)
        list[index] = &devices[index].ibv;
    if (count)
        *count = config.devices;
    sim_unlock();
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct verbs_context *verbs = allocate(sizeof *verbs);
    verbs->sz = sizeof *verbs;
    verbs->create_cq_ex = cq_create;
    verbs->create_qp_ex = qp_create;
    verbs->context = (struct ibv_context){
        .device = device,
        .ops = {.post_send = post_send,
                .post_recv = post_receive,
                .poll_cq = cq_poll,
                .req_notify_cq = cq_request_notify},
        .cmd_fd = -1,
        .async_fd = -1,
        .num_comp_vectors = 2, /* with fewer, the provider refuses wait objects */
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &verbs->context;
}

EXPORT int ibv_close_device(struct ibv_context *context)
{
    free(OWNER(context, struct verbs_context, context));
    return 0;
}

EXPORT int ibv_query_device(struct ibv_context *context UNUSED, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = "0.0.0.0",
        .vendor_id = 0x1d0f,
        .vendor_part_id = config.part,
        .max_mr_size = 1ull << 36,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_SEND_WR,
        .max_sge = MAX_SEND_SGE,
        .max_sge_rd = 1,
        .max_cq = 2 * MAX_QPS,
        .max_cqe = 1 << 20,
        .max_mr = 1 << 18,
        .max_pd = 256,
        .max_ah = NO_AH,
        .phys_port_cnt = 1,
    };
    return 0;
}

EXPORT int efadv_query_device(struct ibv_context *context UNUSED, void *attr, uint32_t size)
{
    struct efadv_device_attr answer = {
        .max_sq_wr = MAX_SEND_WR,
        .max_rq_wr = MAX_RECV_WR,
        .max_sq_sge = MAX_SEND_SGE,
        .max_rq_sge = MAX_RECV_SGE,
        .inline_buf_size = MAX_INLINE,
        .device_caps = CAP_RNR_RETRY | CAP_CQ_WITH_SGID |
                       (config.rdma >= RDMA_READ ? CAP_RDMA_READ : 0) |
                       (config.rdma >= RDMA_WRITE ? CAP_RDMA_WRITE : 0) |
                       (config.rdma >= RDMA_UNSOLICITED ? CAP_UNSOLICITED_WRITE_RECV : 0),
        .max_rdma_size = config.rdma >= RDMA_READ ? 1 << 30 : 0,
    };
    return answer_query(attr, size, &answer, sizeof answer);
}

EXPORT int ibv_query_port(struct ibv_context *context UNUSED, uint8_t port UNUSED,
                          struct _compat_ibv_port_attr *attr)
{
    struct ibv_port_attr answer = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1,
        .max_msg_sz = MTU,
        .active_width = 2,  /* four lanes */
        .active_speed = 32, /* of 25 Gbit/s */
    };
    /* This entry point takes the structure's first, shorter form. */
    memcpy(attr, &answer, offsetof(struct ibv_port_attr, link_layer));
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port UNUSED, int index UNUSED,
                         union ibv_gid *gid)
{
    *gid = gid_of_port(OWNER(context->device, struct device, ibv)->port);
    return 0;
}

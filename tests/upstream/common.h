/* What the reproducers share: one reliable endpoint on loopback, and polling it. */
#pragma once
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Status 2 says that the program could not get as far as the fault. */
#define CHECK(call)                                                    \
    do {                                                               \
        long code_ = (call);                                           \
        if (code_ < 0) {                                               \
            fprintf(stderr, "%s: %s\n", #call, fi_strerror(-code_));   \
            exit(2);                                                   \
        }                                                              \
    } while (0)

struct side {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    char name[256];
};

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline struct side open_side(const char *provider, uint64_t caps) {
    struct side side = {0};
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(provider);
    int is_ip = strcmp(provider, "shm") != 0 && strcmp(provider, "efa") != 0;
    if (strcmp(provider, "efa") == 0)
        hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(fi_getinfo(FI_VERSION(1, 17), is_ip ? "127.0.0.1" : NULL, NULL, is_ip ? FI_SOURCE : 0, hints, &side.info));
    fi_freeinfo(hints);
    CHECK(fi_fabric(side.info->fabric_attr, &side.fabric, NULL));
    CHECK(fi_domain(side.fabric, side.info, &side.domain, NULL));
    CHECK(fi_av_open(side.domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side.av, NULL));
    CHECK(fi_cq_open(side.domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side.cq, NULL));
    CHECK(fi_endpoint(side.domain, side.info, &side.ep, NULL));
    CHECK(fi_ep_bind(side.ep, &side.av->fid, 0));
    CHECK(fi_ep_bind(side.ep, &side.cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(side.ep));
    size_t len = sizeof side.name;
    CHECK(fi_getname(&side.ep->fid, side.name, &len));
    return side;
}

static inline fi_addr_t insert(struct side *side, const char *name) {
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    CHECK(fi_av_insert(side->av, name, 1, &peer, 0, NULL));
    return peer;
}

/* Polls for the next completion, and keeps `other` moving if there is one. False if a poll finds none after
 * `seconds`, so a process that was not scheduled in time misses nothing. */
static inline int next(struct side *side, struct side *other, double seconds, struct fi_cq_err_entry *entry) {
    for (double end = now() + seconds;; usleep(50)) {
        int is_last = now() >= end;
        *entry = (struct fi_cq_err_entry){0};
        ssize_t count = fi_cq_read(side->cq, entry, 1);
        if (count == 1 || (count == -FI_EAVAIL && fi_cq_readerr(side->cq, entry, 0) == 1))
            return 1;
        if (other)
            fi_cq_read(other->cq, NULL, 0);
        if (is_last)
            return 0;
    }
}

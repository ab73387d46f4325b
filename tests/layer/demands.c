/* Shows the layer's demands in the application's fi_info, and hides them from the provider. */
#include "layer.h"
#include <stdio.h>

enum { OFFER_NAME_SIZE = 256 };

/* What was added to the latest fi_info of one provider, fabric and endpoint type. */
struct offer {
    LIST_ENTRY(offer) link;
    char name[OFFER_NAME_SIZE];
    struct emulated emulated;
};

static LIST_HEAD(, offer) offers;

static struct offer *offer_for(const struct fi_info *info)
{
    const struct fi_fabric_attr *fabric = info->fabric_attr;
    char name[OFFER_NAME_SIZE];
    snprintf(name, sizeof name, "%d/%s/%s", info->ep_attr ? (int)info->ep_attr->type : 0,
             fabric && fabric->prov_name ? fabric->prov_name : "",
             fabric && fabric->name ? fabric->name : "");
    struct offer *offer;
    LIST_FOREACH(offer, &offers, link)
        if (!strcmp(offer->name, name))
            return offer;
    offer = allocate(sizeof *offer);
    strcpy(offer->name, name);
    LIST_INSERT_HEAD(&offers, offer, link);
    return offer;
}

static struct emulated demanded(const struct fi_info *info)
{
    bool is_datagram = info->ep_attr && info->ep_attr->type == FI_EP_DGRAM;
    return (struct emulated){
        .mode = (knobs.demand.context2 ? FI_CONTEXT2 : 0) |
                (knobs.demand.rx_cq_data ? FI_RX_CQ_DATA : 0) |
                (knobs.demand.async_iov ? FI_ASYNC_IOV : 0) |
                (knobs.demand.msg_prefix && is_datagram ? FI_MSG_PREFIX : 0),
        .mr_mode = (knobs.demand.mr_local ? FI_MR_LOCAL : 0) |
                   (knobs.demand.mr_endpoint ? FI_MR_ENDPOINT : 0) |
                   (knobs.demand.mr_prov_key ? FI_MR_PROV_KEY : 0) |
                   (knobs.demand.mr_virt_addr ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY : 0),
    };
}

/* Like a real provider, the layer offers nothing to hints that lack a mode that it needs. Like opx,
 * it does not ask about FI_ASYNC_IOV. */
bool demands_accepted_by(const struct fi_info *hints)
{
    if (!hints)
        return true;
    layer_lock();
    struct emulated needed = demanded(hints);
    layer_unlock();
    return !(needed.mode & ~(hints->mode | FI_ASYNC_IOV)) &&
           !(hints->domain_attr && needed.mr_mode & ~hints->domain_attr->mr_mode);
}

static void lower(size_t *limit, long demand)
{
    if (demand > 0 && (size_t)demand < *limit)
        *limit = demand;
}

void demands_show(struct fi_info *info)
{
    if (!info->ep_attr || !info->domain_attr || !info->tx_attr || !info->rx_attr)
        return;
    layer_lock();
    struct emulated added = demanded(info);
    added.mode &= ~info->mode;
    added.mr_mode &= ~info->domain_attr->mr_mode;
    offer_for(info)->emulated = added;
    info->mode |= added.mode;
    uint64_t of_receives = FI_RX_CQ_DATA | (knobs.demand.bare_sends ? FI_MSG_PREFIX : 0);
    info->tx_attr->mode |= added.mode & ~of_receives;
    info->rx_attr->mode |= added.mode;
    info->domain_attr->mr_mode |= added.mr_mode;
    if (added.mode & FI_MSG_PREFIX)
        info->ep_attr->msg_prefix_size = knobs.demand.msg_prefix;
    if (knobs.cq.unknown_sender && info->caps & FI_SOURCE)
        info->caps |= FI_SOURCE_ERR;
    if (knobs.threading)
        info->domain_attr->threading = knobs.threading;
    lower(&info->ep_attr->max_msg_size, knobs.demand.max_msg_size);
    lower(&info->tx_attr->inject_size, knobs.demand.max_msg_size);
    lower(&info->domain_attr->cq_data_size, knobs.demand.cq_data_size);
    layer_unlock();
}

/* A copy of `info` without stand-ins and, if `emulated` is given, without the modes that the layer
 * added, which are stored there. NULL if `info` will do as it is. */
struct fi_info *info_for_provider(const struct fi_info *info, struct emulated *emulated)
{
    struct emulated added = {0};
    if (emulated) {
        layer_lock();
        *emulated = added = offer_for(info)->emulated;
        layer_unlock();
    }
    /* A handle may dangle once it has been used, so it is looked up rather than read. */
    struct fid *handle = info->handle;
    struct fid_domain *domain = info->domain_attr ? info->domain_attr->domain : NULL;
    struct fid_fabric *fabric = info->fabric_attr ? info->fabric_attr->fabric : NULL;
    bool differs = added.mode || added.mr_mode;
    void *references[] = {&handle, &domain, &fabric};
    const struct object *object;
    layer_lock();
    uint64_t played_caps = knobs.cq.unknown_sender ? info->caps & FI_SOURCE_ERR : 0;
    /* Whichever model the application is shown, the provider must be able to bear it. */
    bool forces_threading = knobs.threading != 0;
    LIST_FOREACH(object, &objects, link) {
        for (size_t index = 0; index < COUNT_OF(references); index++) {
            struct fid **reference = references[index];
            if (*reference == &object->face.fid) {
                *reference = object->real;
                differs = true;
            }
        }
    }
    layer_unlock();
    if (!differs && !forces_threading && !played_caps)
        return NULL;

    struct fi_info *copy = info_duplicate(info);
    copy->handle = handle;
    copy->caps &= ~played_caps;
    copy->mode &= ~added.mode;
    if (copy->tx_attr)
        copy->tx_attr->mode &= ~added.mode;
    if (copy->rx_attr)
        copy->rx_attr->mode &= ~added.mode;
    if (copy->ep_attr && added.mode & FI_MSG_PREFIX)
        copy->ep_attr->msg_prefix_size = 0;
    if (copy->fabric_attr)
        copy->fabric_attr->fabric = fabric;
    if (copy->domain_attr) {
        copy->domain_attr->domain = domain;
        copy->domain_attr->mr_mode &= ~added.mr_mode;
        if (forces_threading)
            copy->domain_attr->threading = FI_THREAD_SAFE;
    }
    return copy;
}

/* Keeps the copy for as long as the object opened from it, if there is one: some providers hold
 * on to its parts. */
void info_adopt(struct object *object, struct fi_info *copy, struct emulated emulated)
{
    if (!object) {
        info_free(copy);
        return;
    }
    object->info_copy = copy;
    object->emulated.mode = emulated.mode;
    if (object->kind == KIND_DOMAIN)
        object->emulated.mr_mode = emulated.mr_mode;
}

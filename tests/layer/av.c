/* The address vector's table. */
#include "layer.h"

#define AS_IN_HEADER(member) __typeof__(((struct fi_ops_av *)0)->member) member

/* The table as libfabric 1.20 extended it, whichever headers the layer is built with. */
struct av_table {
    size_t size;
    AS_IN_HEADER(insert);
    AS_IN_HEADER(insertsvc);
    AS_IN_HEADER(insertsym);
    AS_IN_HEADER(remove);
    AS_IN_HEADER(lookup);
    AS_IN_HEADER(straddr);
    AS_IN_HEADER(av_set);
    int (*insert_auth_key)(void *av, const void *key, size_t size, fi_addr_t *peer, uint64_t flags);
    int (*lookup_auth_key)(void *av, fi_addr_t peer, void *key, size_t *size);
    int (*set_user_id)(void *av, fi_addr_t peer, fi_addr_t id, uint64_t flags);
};

struct extended_av {
    struct fid fid;
    struct av_table *ops;
};

static int insert(struct fid_av *av, const void *addresses, size_t count, fi_addr_t *peers,
                  uint64_t flags, void *context)
{
    return FORWARD(fi_av_insert, av, ops, insert, addresses, count, peers, flags, context);
}

static int insert_service(struct fid_av *av, const char *node, const char *service, fi_addr_t *peer,
                          uint64_t flags, void *context)
{
    return FORWARD(fi_av_insertsvc, av, ops, insertsvc, node, service, peer, flags, context);
}

static int insert_symmetric(struct fid_av *av, const char *node, size_t nodes, const char *service,
                            size_t services, fi_addr_t *peers, uint64_t flags, void *context)
{
    return FORWARD(fi_av_insertsym, av, ops, insertsym, node, nodes, service, services, peers,
                   flags, context);
}

static int remove_peers(struct fid_av *av, fi_addr_t *peers, size_t count, uint64_t flags)
{
    return FORWARD(fi_av_remove, av, ops, remove, peers, count, flags);
}

static int lookup(struct fid_av *av, fi_addr_t peer, void *address, size_t *length)
{
    return FORWARD(fi_av_lookup, av, ops, lookup, peer, address, length);
}

static const char *to_text(struct fid_av *av, const void *address, char *text, size_t *length)
{
    return fi_av_straddr(REAL(av), address, text, length);
}

static int open_set(struct fid_av *av, struct fi_av_set_attr *attr, struct fid_av_set **set,
                    void *context)
{
    return FORWARD(fi_av_set, av, ops, av_set, attr, set, context);
}

static int insert_auth_key(void *face, const void *key, size_t size, fi_addr_t *peer,
                           uint64_t flags)
{
    struct extended_av *av = face;
    return FORWARD(fi_av_insert_auth_key, av, ops, insert_auth_key, key, size, peer, flags);
}

static int lookup_auth_key(void *face, fi_addr_t peer, void *key, size_t *size)
{
    struct extended_av *av = face;
    return FORWARD(fi_av_lookup_auth_key, av, ops, lookup_auth_key, peer, key, size);
}

static int set_user_id(void *face, fi_addr_t peer, fi_addr_t id, uint64_t flags)
{
    struct extended_av *av = face;
    return FORWARD(fi_av_set_user_id, av, ops, set_user_id, peer, id, flags);
}

static struct av_table av_ops = {
    .size = sizeof av_ops,
    .insert = insert,
    .insertsvc = insert_service,
    .insertsym = insert_symmetric,
    .remove = remove_peers,
    .lookup = lookup,
    .straddr = to_text,
    .av_set = open_set,
    .insert_auth_key = insert_auth_key,
    .lookup_auth_key = lookup_auth_key,
    .set_user_id = set_user_id,
};

void av_install(struct fid_av *av)
{
    ((struct extended_av *)av)->ops = &av_ops;
}

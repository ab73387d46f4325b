/* The symbols that the layer takes over from libfabric and from the C library. */
#include "layer.h"
#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/auxv.h>

typedef void handler(void);
typedef int register_atfork(handler *prepare, handler *parent, handler *child, void *library);

static atomic_long atfork_counts[ORIGIN_COUNT];

/* The symbol version that the application was linked to, which fixes the layout of its fi_info. */
static const char *_Atomic application_abi = "FABRIC_1.3";

static enum origin origin_of(const void *address)
{
    Dl_info object, executable;
    if (!address || !dladdr(address, &object))
        return FROM_OTHER;
    if (dladdr((void *)getauxval(AT_PHDR), &executable) && object.dli_fbase == executable.dli_fbase)
        return FROM_EXECUTABLE;
    const char *file = basename(object.dli_fname);
    return strstr(file, "libfabric.so") || strstr(file, "-fi.so") ? FROM_LIBFABRIC : FROM_OTHER;
}

/* Providers call fi_getinfo and fi_fabric too, to open the providers beneath them. When that is a
 * tail call, it seems to come from the layer. */
static bool wraps_calls_from(const void *caller)
{
    if (!layer_is_active() || origin_of(caller) == FROM_LIBFABRIC)
        return false;
    Dl_info theirs, ours;
    return !dladdr(caller, &theirs) || !dladdr(&knobs, &ours) || theirs.dli_fbase != ours.dli_fbase;
}

static void *libfabric_symbol(const char *name, const char *version)
{
    void *library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library ? dlvsym(library, name, version) : NULL;
    if (!symbol)
        die(name, "not found in libfabric.so.1");
    dlclose(library);
    return symbol;
}

struct fi_info *info_duplicate(const struct fi_info *info)
{
    __typeof__(fi_dupinfo) *real = libfabric_symbol("fi_dupinfo", application_abi);
    struct fi_info *copy = real(info);
    if (!copy)
        die("fi_dupinfo", "out of memory");
    return copy;
}

void info_free(struct fi_info *info)
{
    if (info)
        ((__typeof__(fi_freeinfo) *)libfabric_symbol("fi_freeinfo", application_abi))(info);
}

static int get_info(const char *abi, const void *caller, uint32_t version, const char *node,
                    const char *service, uint64_t flags, const struct fi_info *hints,
                    struct fi_info **found)
{
    __typeof__(fi_getinfo) *real = libfabric_symbol("fi_getinfo", abi);
    if (!wraps_calls_from(caller))
        return real(version, node, service, flags, hints, found);
    application_abi = abi;
    *found = NULL;
    struct fi_info *copy = hints ? info_for_provider(hints, NULL) : NULL;
    int result = GUARD_ALL(CALL_fi_getinfo, NULL, 0,
                           demands_accepted_by(hints)
                               ? real(version, node, service, flags, copy ? copy : hints, found)
                               : -FI_ENODATA);
    info_free(copy);
    for (struct fi_info *info = result ? NULL : *found; info; info = info->next)
        demands_show(info);
    return result;
}

/* Each version leads to the same version in libfabric. */
#define GETINFO(name, abi)                                                                         \
    __asm__(".symver " #name ", fi_getinfo@" abi);                                                 \
    EXPORT int name(uint32_t version, const char *node, const char *service, uint64_t flags,       \
                    const struct fi_info *hints, struct fi_info **found)                           \
    {                                                                                              \
        return get_info(abi, __builtin_return_address(0), version, node, service, flags, hints,    \
                        found);                                                                    \
    }
GETINFO(layer_getinfo_1_3, "FABRIC_1.3")
GETINFO(layer_getinfo_1_7, "FABRIC_1.7")
GETINFO(layer_getinfo_1_8, "FABRIC_1.8")
GETINFO(layer_getinfo_1_9, "FABRIC_1.9")

__asm__(".symver layer_fabric, fi_fabric@FABRIC_1.1");
EXPORT int layer_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    __typeof__(fi_fabric) *real = libfabric_symbol("fi_fabric", "FABRIC_1.1");
    if (!wraps_calls_from(__builtin_return_address(0)))
        return real(attr, fabric, context);
    int result = GUARD_ALL(CALL_fi_fabric, NULL, 0, real(attr, fabric, context));
    if (result == 0)
        fabric_wrap(fabric);
    return result;
}

static register_atfork *real_register_atfork(void)
{
    return dlsym(RTLD_NEXT, "__register_atfork");
}

/* glibc links pthread_atfork into each caller, as a stub that calls this. */
EXPORT int __register_atfork(handler *prepare, handler *parent, handler *child, void *library)
{
    /* Only an executable that is not position-independent has no handle. */
    atfork_counts[library ? origin_of(library) : FROM_EXECUTABLE]++;
    return real_register_atfork()(prepare, parent, child, library);
}

EXPORT int pthread_atfork(handler *prepare, handler *parent, handler *child)
{
    atfork_counts[origin_of(__builtin_return_address(0))]++;
    return real_register_atfork()(prepare, parent, child, NULL);
}

void atfork_uncounted(handler *prepare, handler *parent, handler *child)
{
    real_register_atfork()(prepare, parent, child, NULL);
}

long atfork_count(enum origin origin)
{
    return atfork_counts[origin];
}

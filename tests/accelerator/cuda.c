/*
 * A double of a GPU, in place of the functions by which libfabric calls the CUDA driver. Preloaded,
 * it serves a provider that is a library of its own.
 *
 * The addresses of device memory end a process that touches them. Its bytes lie elsewhere, where
 * only these functions find them.
 */
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

static const size_t CAPACITY = (size_t)64 << 20;

static char *addresses, *bytes;
static atomic_size_t used;

__attribute__((constructor)) static void map_device(void)
{
    addresses = mmap(NULL, CAPACITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bytes = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static bool is_on_device(const void *address)
{
    return (uintptr_t)address - (uintptr_t)addresses < CAPACITY;
}

static char *place_of(const void *address)
{
    return is_on_device(address) ? bytes + ((const char *)address - addresses) : (char *)address;
}

/* For the test. NULL if the device is full; nothing is ever freed. */
void *device_allocate(size_t len)
{
    size_t start = atomic_fetch_add(&used, (len + 4095) & ~(size_t)4095);
    return start + len <= CAPACITY ? addresses + start : NULL;
}

int cuda_copy_to_dev(uint64_t device, void *to, const void *from, size_t len)
{
    memmove(place_of(to), place_of(from), len);
    return 0;
}

int cuda_copy_from_dev(uint64_t device, void *to, const void *from, size_t len)
{
    return cuda_copy_to_dev(device, to, from, len);
}

bool cuda_is_addr_valid(const void *address) { return is_on_device(address); }
int cuda_hmem_init(void) { return 0; }
int cuda_hmem_cleanup(void) { return 0; }
int cuda_host_register(void *address, size_t len) { return 0; }
int cuda_host_unregister(void *address) { return 0; }

/* The environment's knobs, and ways to fail. */
#include "sim.h"
#include <limits.h>

struct config config;

void die(const char *what, const char *why)
{
    fprintf(stderr, "efa-sim: %s: %s\n", what, why);
    _exit(125);
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        die("calloc", strerror(errno));
    return memory;
}

void *refuse(int error)
{
    errno = error;
    return NULL;
}

static long number(const char *name, long fallback, long least, long most)
{
    const char *text = getenv(name);
    if (!text)
        return fallback;
    char *end;
    long value = strtol(text, &end, 0);
    if (end == text || *end || value < least || value > most) {
        char why[80];
        snprintf(why, sizeof why, "expected a number from %ld to %ld", least, most);
        die(name, why);
    }
    return value;
}

/* The position of the variable's value among `choices`, which are separated by '|'. */
static int choice(const char *name, int fallback, const char *choices)
{
    const char *text = getenv(name);
    if (!text)
        return fallback;
    const char *word = choices;
    for (int position = 0; *word; position++) {
        size_t length = strcspn(word, "|");
        if (strlen(text) == length && !strncmp(text, word, length))
            return position;
        word += length + (word[length] == '|');
    }
    char why[80];
    snprintf(why, sizeof why, "expected %s", choices);
    die(name, why);
}

void config_read(void)
{
    const char *directory = getenv("EFA_SIM_DIR");
    if (!directory)
        die("EFA_SIM_DIR", "not set; run the program under scripts/with-efa-sim");
    config = (struct config){
        .directory = strdup(directory),
        .devices = number("EFA_SIM_DEVICES", 2, 0, MAX_DEVICES),
        .host = number("EFA_SIM_HOST", 0, 0, MAX_HOSTS - 1),
        .part = number("EFA_SIM_PART", 0xefa1, 0xefa0, 0xefaf),
        .fork = choice("EFA_SIM_FORK", FORK_UNNEEDED, "unneeded|disabled|enabled"),
        .rdma = choice("EFA_SIM_RDMA", RDMA_UNSOLICITED, "none|read|write|unsolicited"),
        .delay_us = number("EFA_SIM_DELAY_US", 0, 0, INT_MAX),
        .reorder_us = number("EFA_SIM_REORDER_US", 0, 0, INT_MAX),
        .keys = number("EFA_SIM_KEYS", INT_MAX, 16, INT_MAX),
        .fail_device = number("EFA_SIM_FAIL_DEVICE", -1, 0, MAX_DEVICES - 1),
        .fail_after = number("EFA_SIM_FAIL_AFTER", 0, 0, LONG_MAX),
    };
    /* The real libibverbs reads these too, whatever their value. */
    if (config.fork == FORK_DISABLED && (getenv("RDMAV_FORK_SAFE") || getenv("IBV_FORK_SAFE")))
        config.fork = FORK_ENABLED;
}

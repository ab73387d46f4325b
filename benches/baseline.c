/* The benchmark's work in plain C. The arguments are those of the Rust program, `work`. */
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/*
 * Built twice. -DBEST=1 is the fastest C that we can write: it injects what is small, and has the
 * provider drop every lock that it can. -DBEST=0 is C as it is ordinarily written.
 */
#define INLINE static inline __attribute__((always_inline))

enum { STREAM = 64, WINDOW = 4, TAG = 7, NAME = 256, PAGES = 1024, PAGE = 4096 };

struct side {
  struct fid_ep *ep;
  struct fid_cq *cq;
  struct fid_av *av;
  fi_addr_t peer;
};

struct pair {
  struct side a, b;
};

static struct fi_info *info;
static long count;
static size_t size;
static pthread_mutex_t domain_lock = PTHREAD_MUTEX_INITIALIZER;
static bool needs_lock;

static void fail(const char *call, long code) {
  fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-code));
  exit(1);
}

#define CHECK(call)                                                                                \
  do {                                                                                             \
    long code = (call);                                                                            \
    if (code)                                                                                      \
      fail(#call, code);                                                                           \
  } while (0)

/* Reading no entries moves data without taking a completion. */
#define POST(call, own, other)                                                                     \
  for (long code; (code = (call)); fi_cq_read((own)->cq, NULL, 0), fi_cq_read((other)->cq, NULL, 0)) \
    if (code != -FI_EAGAIN)                                                                        \
  fail(#call, code)

/* Takes `wanted` completions from `own`; `other` is polled only while there are none. */
INLINE void reap(const struct side *own, const struct side *other, long wanted) {
  struct fi_cq_tagged_entry entries[STREAM];
  while (wanted > 0) {
    long got = fi_cq_read(own->cq, entries, wanted);
    if (got > 0)
      wanted -= got;
    else if (got != -FI_EAGAIN)
      fail("fi_cq_read", got);
    else if (other != own)
      fi_cq_read(other->cq, NULL, 0);
  }
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static void find(const char *provider, uint64_t caps, enum fi_threading threading) {
  struct fi_info *hints = fi_allocinfo();
  bool is_ip = strcmp(provider, "shm");
  hints->caps = caps;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->threading = threading;

  hints->fabric_attr->prov_name = strdup(provider);
  CHECK(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), is_ip ? "127.0.0.1" : NULL, NULL,
                   is_ip ? FI_SOURCE : 0, hints, &info));
    fi_freeinfo(hints);
#if BEST
  /* Asking for this in the hints is not enough. */
  if (threading != FI_THREAD_SAFE)
    info->domain_attr->control_progress = FI_PROGRESS_CONTROL_UNIFIED;
#endif

}

static struct fid_domain *open_domain(void) {
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
  CHECK(fi_domain(fabric, info, &domain, NULL));
  return domain;
}

static struct side open_side(struct fid_domain *domain, char *name) {
  struct side side = {0};
  struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_TAGGED};
  struct fi_av_attr av = {.type = FI_AV_TABLE};
  size_t len = NAME;
  CHECK(fi_cq_open(domain, &cq, &side.cq, NULL));
  CHECK(fi_av_open(domain, &av, &side.av, NULL));
  CHECK(fi_endpoint(domain, info, &side.ep, NULL));
  CHECK(fi_ep_bind(side.ep, &side.av->fid, 0));
  CHECK(fi_ep_bind(side.ep, &side.cq->fid, FI_TRANSMIT | FI_RECV));
  CHECK(fi_enable(side.ep));
  CHECK(fi_getname(&side.ep->fid, name, &len));
  return side;
}

static struct pair open_pair(struct fid_domain *domain) {
  char a[NAME] = {0}, b[NAME] = {0};
  struct pair pair = {open_side(domain, a), open_side(domain, b)};
  CHECK(fi_av_insert(pair.a.av, b, 1, &pair.a.peer, 0, NULL) - 1);
  CHECK(fi_av_insert(pair.b.av, a, 1, &pair.b.peer, 0, NULL) - 1);
  return pair;
}

static void close_pair(const struct pair *pair) {
  CHECK(fi_close(&pair->a.ep->fid));
  CHECK(fi_close(&pair->b.ep->fid));
}

/* Touched pages, which peers may read and write with key 1. */
static void *expose(struct fid_domain *domain, size_t len) {
  struct fid_mr *region;
  void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory == MAP_FAILED ? -FI_ENOMEM : 0);
  memset(memory, 1, len);
  CHECK(fi_mr_reg(domain, memory, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
  return memory;
}

INLINE void message(const struct side *a, const struct side *b, uint64_t *out, uint64_t *in) {
  POST(fi_trecv(b->ep, in, 8, NULL, FI_ADDR_UNSPEC, TAG, 0, in), b, a);
  if (BEST) {
    POST(fi_tinject(a->ep, out, 8, a->peer, TAG), a, b);
  } else {
    POST(fi_tsend(a->ep, out, 8, NULL, a->peer, TAG, out), a, b);
    reap(a, b, 1);
  }
  reap(b, a, 1);
}

static void *messages(void *argument) {
  const struct pair pair = *(struct pair *)argument;
  uint64_t in = 0;
  for (uint64_t out = 1; out <= (uint64_t)count; out++)
    message(&pair.a, &pair.b, &out, &in);
  CHECK(in == (uint64_t)count ? 0 : -FI_EIO);
  return NULL;
}

/* The least locking that threads in one FI_THREAD_DOMAIN domain can do with: once for each message. */
static void *locked_messages(void *argument) {
  const struct pair pair = *(struct pair *)argument;
  uint64_t in = 0;
  for (uint64_t out = 1; out <= (uint64_t)count; out++) {
    pthread_mutex_lock(&domain_lock);
    message(&pair.a, &pair.b, &out, &in);
    pthread_mutex_unlock(&domain_lock);
  }
  return NULL;
}

INLINE void streams(const struct pair *pair, bool writes) {
  const struct side *a = &pair->a, *b = &pair->b;
  static uint64_t out[STREAM], in[STREAM];
  for (long done = 0; done < count; done += STREAM) {
    for (int i = 0; i < STREAM && !writes; i++)
      POST(fi_trecv(b->ep, &in[i], 8, NULL, FI_ADDR_UNSPEC, TAG, 0, &in[i]), b, a);
    for (int i = 0; i < STREAM; i++) {
      if (writes && BEST) {
        POST(fi_inject_write(a->ep, &out[i], 8, a->peer, 8 * i, 1), a, b);
      } else if (writes) {
        POST(fi_write(a->ep, &out[i], 8, NULL, a->peer, 8 * i, 1, &out[i]), a, b);
      } else if (BEST) {
        POST(fi_tinject(a->ep, &out[i], 8, a->peer, TAG), a, b);
      } else {
        POST(fi_tsend(a->ep, &out[i], 8, NULL, a->peer, TAG, &out[i]), a, b);
      }
    }
    reap(a, b, BEST ? 0 : STREAM);
    if (writes)
      fi_cq_read(b->cq, NULL, 0);
    else
      reap(b, a, STREAM);
  }
}

/* No two pages follow each other on both sides. */
static void pages(const struct pair *pair) {
  const struct side *a = &pair->a, *b = &pair->b;
  static char out[PAGES][PAGE];
  for (long done = 0; done < count; done += PAGES) {
    for (uint64_t i = 0; i < PAGES; i++)
      POST(fi_inject_write(a->ep, out[i], PAGE, a->peer, (PAGES - 1 - i) * PAGE, 1), a, b);
    fi_cq_read(b->cq, NULL, 0);
  }
}

static double threads(bool has_own_domain) {
  struct fid_domain *domain = open_domain();
  struct pair pairs[] = {open_pair(domain), open_pair(has_own_domain ? open_domain() : domain)};
  pthread_t running[2];
  double start = now();
  for (int i = 0; i < 2; i++)
    CHECK(-pthread_create(&running[i], NULL, needs_lock ? locked_messages : messages, &pairs[i]));
  for (int i = 0; i < 2; i++)
    pthread_join(running[i], NULL);
  double elapsed = now() - start;
  close_pair(&pairs[0]);
  close_pair(&pairs[1]);
  return elapsed;
}

INLINE void send_word(const struct side *own, uint64_t *word) {
  if (BEST) {
    POST(fi_tinject(own->ep, word, 8, own->peer, TAG), own, own);
  } else {
    POST(fi_tsend(own->ep, word, 8, NULL, own->peer, TAG, word), own, own);
  }
}

static void round_trips(const struct side *own, bool leads, long trips) {
  uint64_t out = 0, in;
  for (long trip = 0; trip < trips; trip++) {
    POST(fi_trecv(own->ep, &in, 8, NULL, FI_ADDR_UNSPEC, TAG, 0, &in), own, own);
    if (!leads)
      reap(own, own, 1);
    send_word(own, &out);
    reap(own, own, leads + !BEST);
  }
}

static void transfers(const struct side *own, bool leads, const char *work, char *memory, long total) {
  bool sends = !strcmp(work, "send"), writes = !strcmp(work, "write");
  for (long done = 0; done < total && (leads || sends); done += WINDOW) {
    for (size_t at = 0; at < WINDOW * size; at += size) {
      if (!leads) {
        POST(fi_trecv(own->ep, memory + at, size, NULL, FI_ADDR_UNSPEC, 0, 0, memory + at), own, own);
      } else if (sends) {
        POST(fi_tsend(own->ep, memory + at, size, NULL, own->peer, 0, memory + at), own, own);
      } else if (writes) {
        POST(fi_write(own->ep, memory + at, size, NULL, own->peer, at, 1, memory + at), own, own);
      } else {
        POST(fi_read(own->ep, memory + at, size, NULL, own->peer, at, 1, memory + at), own, own);
      }
    }
    reap(own, own, WINDOW);
  }
  round_trips(own, leads, 1);
}

/* Standard input is a socket to the other process. */
static void swap(void *bytes, size_t len) {
  CHECK(write(0, bytes, len) == (ssize_t)len && read(0, bytes, len) == (ssize_t)len ? 0 : -FI_EIO);
}

static double with_other_process(const char *work, bool leads) {
  char name[NAME] = {0};
  struct fid_domain *domain = open_domain();
  struct side own = open_side(domain, name);
  char *memory = expose(domain, WINDOW * size);
  swap(name, NAME);
  CHECK(fi_av_insert(own.av, name, 1, &own.peer, 0, NULL) - 1);
  swap(name, 1);
  double start = 0;
  /* The first tenth warms up. */
  for (long total = count / 10, pass = 0; pass < 2; total = count, pass++) {
    start = now();
    if (!strcmp(work, "latency"))
      round_trips(&own, leads, total);
    else
      transfers(&own, leads, work, memory, total);
  }
  double elapsed = now() - start;
  swap(name, 1);
  CHECK(fi_close(&own.ep->fid));
  return elapsed;
}

int main(int argc, char **argv) {
  if (argc < 6) {
    fprintf(stderr, "usage: baseline WORK PROVIDER MODE COUNT SIZE [leader]\n");
    return 2;
  }
  const char *work = argv[1], *mode = argv[3];
  count = atol(argv[4]);
  size = atol(argv[5]);
  needs_lock = strstr(mode, "shared");
  bool is_pages = !strcmp(work, "pages"), has_target = is_pages || !strcmp(work, "writes");
  bool is_local = has_target || !strcmp(work, "message") || !strcmp(work, "sends");
  bool is_threads = !strcmp(work, "threads");
  find(argv[2], FI_TAGGED | (is_threads || (is_local && !has_target) ? 0 : FI_RMA),
       strstr(mode, "safe")         ? FI_THREAD_SAFE
       : strstr(mode, "completion") ? FI_THREAD_COMPLETION
                                    : FI_THREAD_DOMAIN);
  double elapsed;
  if (is_local) {
    struct fid_domain *domain = open_domain();
    struct pair pair = open_pair(domain);
    if (has_target)
      expose(domain, is_pages ? PAGES * PAGE : 8 * STREAM);
    double start = now();
    if (work[0] == 'm')
      messages(&pair);
    else if (is_pages)
      pages(&pair);
    else if (work[0] == 'w')
      streams(&pair, true);
    else
      streams(&pair, false);
    elapsed = now() - start;
    close_pair(&pair);
  } else {
    elapsed = is_threads ? threads(strstr(mode, "local")) : with_other_process(work, argc > 6);
  }
  printf("%f\n", elapsed / count);
  return 0;
}

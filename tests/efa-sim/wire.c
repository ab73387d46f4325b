/* Carries packets between processes, over Unix datagram sockets. A thread stands in for
 * the hardware, so that a process is served whether or not it polls. */
#include "sim.h"
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { PACKETS_PER_ROUND = 64, BUSY_TICK_MS = 1, EXIT_FLUSH_TICKS = 200 };

/* A reply for which its receiver had no room. Blocking instead could deadlock two processes. */
struct held_reply {
    TAILQ_ENTRY(held_reply) link;
    struct packet packet;
};

static TAILQ_HEAD(, held_reply) held_replies = TAILQ_HEAD_INITIALIZER(held_replies);
static int socket_fd = -1, outlet_fd = -1, wake_fd = -1;
static bool thread_is_idle;

static struct sockaddr_un address_of(pid_t process)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/wire/%d",
                          config.directory, process);
    if (length >= (int)sizeof address.sun_path)
        die(config.directory, "too long for a socket's path; choose a shorter TMPDIR");
    return address;
}

static size_t size_of(const struct packet *packet)
{
    const struct header *header = &packet->header;
    bool has_payload = (header->operation == OP_READ) == header->is_reply;
    return offsetof(struct packet, payload) + (has_payload ? header->length : 0);
}

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* What a stopped process leaves unread counts against the socket that sent it, and would silence
 * that towards everyone. So a full one is replaced; what it has sent still arrives. */
static bool renew_outlet(void)
{
    int used = 0, room = 0;
    ioctl(outlet_fd, TIOCOUTQ, &used);
    getsockopt(outlet_fd, SOL_SOCKET, SO_SNDBUF, &room, &(socklen_t){sizeof room});
    if (used < room)
        return false;
    close(outlet_fd);
    outlet_fd = new_socket();
    if (outlet_fd < 0)
        die("socket", strerror(errno));
    return true;
}

static enum delivery try_send(pid_t receiver, const void *bytes, size_t length)
{
    struct sockaddr_un address = address_of(receiver);
    if (sendto(outlet_fd, bytes, length, 0, (struct sockaddr *)&address, sizeof address) >= 0)
        return DELIVERED;
    return errno == EAGAIN || errno == ENOBUFS ? PEER_FULL : PEER_GONE;
}

static enum delivery send_bytes(pid_t receiver, const void *bytes, size_t length)
{
    enum delivery delivery = try_send(receiver, bytes, length);
    return delivery == PEER_FULL && renew_outlet() ? try_send(receiver, bytes, length) : delivery;
}

enum delivery wire_send(pid_t receiver, const struct packet *packet)
{
    return send_bytes(receiver, packet, size_of(packet));
}

bool wire_reaches(pid_t receiver)
{
    return send_bytes(receiver, "", 1) != PEER_GONE;
}

static void answer(struct packet *packet)
{
    responder_answer(packet);
    if (wire_send(packet->header.sender, packet) == PEER_FULL) {
        struct held_reply *held = allocate(sizeof *held);
        memcpy(&held->packet, packet, size_of(packet));
        TAILQ_INSERT_TAIL(&held_replies, held, link);
    }
}

static void send_held_replies(void)
{
    pid_t full = -1;
    for (struct held_reply *held = TAILQ_FIRST(&held_replies), *next; held; held = next) {
        next = TAILQ_NEXT(held, link);
        pid_t receiver = held->packet.header.sender;
        if (receiver == full || wire_send(receiver, &held->packet) == PEER_FULL) {
            full = receiver;
        } else {
            TAILQ_REMOVE(&held_replies, held, link);
            free(held);
        }
    }
}

static bool has_work(void)
{
    return requester_busy() || !TAILQ_EMPTY(&held_replies);
}

void wire_progress(void)
{
    static struct packet packet;
    if (socket_fd < 0)
        return;
    send_held_replies();
    for (int count = 0; count < PACKETS_PER_ROUND; count++) {
        ssize_t length = recv(socket_fd, &packet, sizeof packet, 0);
        if (length < 0)
            break;
        if (length < (ssize_t)sizeof packet.header)
            continue; /* from wire_reaches */
        if (packet.header.is_reply)
            requester_take_reply(&packet);
        else
            answer(&packet);
    }
    requester_progress();
    if (has_work())
        wire_wake();
}

/* Makes the thread tick, because there is work that no arriving packet will trigger. */
void wire_wake(void)
{
    if (thread_is_idle)
        eventfd_write(wake_fd, 1);
    thread_is_idle = false;
}

_Noreturn static void *serve(void *argument UNUSED)
{
    pthread_setname_np(pthread_self(), "efa-sim");
    for (;;) {
        sim_lock();
        thread_is_idle = false;
        wire_progress();
        thread_is_idle = !has_work();
        int timeout = thread_is_idle ? -1 : BUSY_TICK_MS;
        struct pollfd fds[] = {{.fd = wake_fd, .events = POLLIN},
                               {.fd = socket_fd, .events = POLLIN}};
        sim_unlock();
        eventfd_t wakes;
        if (poll(fds, 2, timeout) > 0 && fds[0].revents)
            eventfd_read(fds[0].fd, &wakes);
    }
}

/* The thread blocks every signal, which leaves them all to the application. */
static int start_thread(void)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? error : pthread_detach(thread);
}

int wire_open(void)
{
    if (socket_fd >= 0)
        return 0;
    struct sockaddr_un address = address_of(getpid());
    unlink(address.sun_path); /* left by an earlier process with this id */
    socket_fd = new_socket();
    outlet_fd = new_socket();
    wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    bool bound = socket_fd >= 0 && outlet_fd >= 0 && wake_fd >= 0 &&
                 bind(socket_fd, (struct sockaddr *)&address, sizeof address) == 0;
    int error = bound ? start_thread() : errno;
    if (error)
        wire_forget();
    return error;
}

void wire_forget(void)
{
    if (socket_fd >= 0)
        close(socket_fd);
    if (outlet_fd >= 0)
        close(outlet_fd);
    if (wake_fd >= 0)
        close(wake_fd);
    socket_fd = outlet_fd = wake_fd = -1;
    thread_is_idle = false;
    for (struct held_reply *held; (held = TAILQ_FIRST(&held_replies)); free(held))
        TAILQ_REMOVE(&held_replies, held, link);
}

/* Hardware acknowledges a message before its receiver can see it and exit. */
__attribute__((destructor)) static void flush_replies(void)
{
    for (int tick = 0; tick < EXIT_FLUSH_TICKS; tick++) {
        if (!__atomic_load_n(&TAILQ_FIRST(&held_replies), __ATOMIC_RELAXED))
            return;
        poll(NULL, 0, BUSY_TICK_MS);
    }
}

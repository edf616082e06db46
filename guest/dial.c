#include "dial.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "loop.h"

static void connect_once(struct channel *channel);

/* A server that binds "localhost" may get either family, so IPv6 is the second try. */
static void refused(struct channel *channel, int error) {
    child_close(&channel->child);
    if (channel->over_ipv6) {
        channel_fail(channel, STAGE_CONNECT, error == EMFILE ? error : ECONNREFUSED);
        return;
    }
    channel->over_ipv6 = true;
    connect_once(channel);
}

static void connect_once(struct channel *channel) {
    uint16_t port = htons(channel->port);
    struct sockaddr_in v4 = {AF_INET, port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {AF_INET6, port, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    struct sockaddr *address = channel->over_ipv6 ? (void *)&v6 : (void *)&v4;
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    channel->child.output[0] = fd;
    if (fd < 0 || (channel->child.input = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0 ||
        (connect(fd, address, channel->over_ipv6 ? sizeof v6 : sizeof v4) && errno != EINPROGRESS))
        refused(channel, errno);
}

static void check_connected(void *subject) {
    struct channel *channel = subject;
    int fd = channel->child.output[0], error = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) {
        refused(channel, error);
        return;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    channel_emit(channel, STARTED, NULL, 0);
}

void dial_start(struct channel *channel, uint16_t port) {
    channel->port = port;
    connect_once(channel);
}

void dial_advance(struct channel *channel) {
    int fd = channel->child.output[0];
    if (channel->phase == STARTING) loop_watch(fd, POLLOUT, check_connected, channel);
    if (channel->phase == RUNNING && fd < 0)
        channel_emit(channel, EXITED, &channel->exit, sizeof channel->exit);
}

/* A restored machine's outward connections lead nowhere, as their other ends were the old QEMU's.
 * A program that only waits to read would never find out, so they are broken for it. */
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

#define OPEN_STATES                                                                                \
    (1 << TCP_ESTABLISHED | 1 << TCP_FIN_WAIT1 | 1 << TCP_FIN_WAIT2 | 1 << TCP_CLOSE_WAIT)

static bool request(int fd, uint16_t type, uint16_t flags, struct inet_diag_req_v2 body) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } message = {{sizeof message, type, NLM_F_REQUEST | flags, 0, 0}, body};
    return write_all(fd, &message, sizeof message);
}

/* Says whether the peer is reached through eth0, unlike loopback and the sandbox's own bridges. */
static bool leads_out(const struct inet_diag_msg *found) {
    const uint32_t *words = found->id.idiag_dst;
    bool is_v4 = found->idiag_family == AF_INET;
    if (!is_v4 && (words[0] || words[1] || words[2] != htonl(0xFFFF))) return false;
    struct sockaddr_in own, peer = {AF_INET, found->id.idiag_dport, {words[is_v4 ? 0 : 3]}, {0}};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool routed = !connect(fd, (void *)&peer, sizeof peer) &&
                  !getsockname(fd, (void *)&own, &(socklen_t){sizeof own});
    close_fd(&fd);
    return routed && own.sin_addr.s_addr == htonl(OWN_ADDRESS) &&
           peer.sin_addr.s_addr != htonl(OWN_ADDRESS);
}

static void break_family(uint8_t family, int lister, int breaker) {
    static _Alignas(struct nlmsghdr) char answer[32 << 10];
    struct inet_diag_req_v2 wanted = {
        .sdiag_family = family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = OPEN_STATES};
    if (!request(lister, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, wanted)) return;
    for (ssize_t length; (length = read(lister, answer, sizeof answer)) > 0;) {
        for (size_t at = 0; at < (size_t)length;) {
            struct nlmsghdr *header = (void *)(answer + at);
            if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
            const struct inet_diag_msg *found = NLMSG_DATA(header);
            wanted.id = found->id;
            if (leads_out(found)) request(breaker, SOCK_DESTROY, 0, wanted);
            at += NLMSG_ALIGN(header->nlmsg_len);
        }
    }
}

void break_outward_connections(void) {
    int lister = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    int breaker = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    break_family(AF_INET, lister, breaker);
    break_family(AF_INET6, lister, breaker);
    close_fd(&lister);
    close_fd(&breaker);
}

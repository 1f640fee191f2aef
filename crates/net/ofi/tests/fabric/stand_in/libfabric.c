// A libfabric that presents the real one's tcp loopback as five cards of STAND_IN_PROVIDER, and
// aborts where such a card would fail. "GPU memory" is host memory, so the data really moves.
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "host.h"

// From libfabric 1.20, whose headers may not be the installed ones.
#define MR_DMABUF (1ULL << 40)
enum { CUDA_API_PERMITTED = 10, MAX_MSG_SIZE = 12, EFA_IN_ORDER = -(0xefa << 16) + 6 };
struct dmabuf { int fd; uint64_t offset; size_t len; char *base_addr; };

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen(REAL_LIBFABRIC, RTLD_NOW), #name))

// Points an object's table at a copy, keeping the provider's own as `real`.
#define WRAP(table, real) \
    ({ static __typeof__(real) copy; real = copy = *(table); (table) = &copy; })

static struct fi_info *loopback;
static struct fi_ops real_mr_fid, real_ep_fid;
static struct fi_ops_fabric real_fabric;
static struct fi_ops_domain real_domain;
static struct fi_ops_mr real_mr;
static struct fi_ops_ep real_ep;
static struct fi_ops_msg real_msg;
static struct fi_ops_rma real_rma;

static bool is_cxi(void) { return strcmp(getenv("STAND_IN_PROVIDER"), "cxi") == 0; }

static bool is_zero(const char *variable) {
    return getenv(variable) && strcmp(getenv(variable), "0") == 0;
}

// A region's context is the endpoint that it is bound to, and an endpoint's counts its regions.
static int bind_region(struct fid *region, struct fid *endpoint, uint64_t flags) {
    assert(has("endpoint-bound"));
    region->context = endpoint;
    endpoint->context = (char *)endpoint->context + 1;
    return 0;
}

static int enable_region(struct fid *region, int command, void *argument) {
    assert(command == FI_ENABLE && region->context);
    ((struct fid_mr *)region)->key = ~((struct fid_mr *)region)->key;
    return 0;
}

static int close_region(struct fid *region) {
    struct fid *endpoint = region->context;
    if (has("caches") && !is_zero("FI_MR_CACHE_MAX_COUNT") && !is_zero("FI_CXI_PROV_KEY_CACHE"))
        record("a closed region stays open to peers");
    if (endpoint) endpoint->context = (char *)endpoint->context - 1;
    return real_mr_fid.close(region);
}

static int regattr(struct fid *domain, const struct fi_mr_attr *asked, uint64_t flags,
                   struct fid_mr **region) {
    const struct dmabuf *dmabuf = flags & MR_DMABUF ? (const void *)asked->mr_iov : NULL;
    struct iovec range = *asked->mr_iov;
    // Where efa emulates a write by a read, older releases need this for the card to store it.
    assert(!(asked->access & FI_REMOTE_WRITE) || asked->access & FI_RECV);
    if (dmabuf) {
        assert(!has("old-release") && fcntl(dmabuf->fd, F_GETFD) >= 0);
        range = (struct iovec){dmabuf->base_addr + dmabuf->offset, dmabuf->len};
        // It takes the description for a plain range, and reports success.
        if (is_cxi() && fi_version() < FI_VERSION(2, 5)) range.iov_len = 0;
    }
    if (asked->iface == FI_HMEM_CUDA) {
        if (has(dmabuf ? "nic-lacks-dmabuf" : "no-peer-memory")) return -FI_EFAULT;
        record("register %p+%zu on %d by %s", range.iov_base, range.iov_len, asked->device.cuda,
               dmabuf ? "dmabuf" : "address");
    }
    struct fi_mr_attr plain = {
        .mr_iov = &range, .iov_count = 1, .access = asked->access, .requested_key = asked->requested_key};
    int code = real_mr.regattr(domain, &plain, 0, region);
    assert(code == 0);
    struct fi_ops *ops = WRAP((*region)->fid.ops, real_mr_fid);
    ops->bind = bind_region, ops->control = enable_region, ops->close = close_region;
    // The key is useless until the region is enabled.
    if (has("endpoint-bound")) (*region)->key = ~(*region)->key;
    return 0;
}

static int setopt(fid_t endpoint, int level, int option, const void *value, size_t len) {
    assert(len == sizeof(bool));
    if (option == EFA_IN_ORDER) return has("in-order") ? 0 : -FI_EOPNOTSUPP;
    if (option != CUDA_API_PERMITTED || has("old-release")) return -FI_ENOPROTOOPT;
    assert(!*(const bool *)value);
    return has("calls-cuda") ? -FI_EOPNOTSUPP : 0;
}

static int getopt_(fid_t endpoint, int level, int option, void *value, size_t *len) {
    if (option != MAX_MSG_SIZE || !has("short-sends")) return -FI_ENOPROTOOPT;
    *(size_t *)value = 8928;
    return 0;
}

#define NEEDS_DESCRIPTOR(call, message, real)                                   \
    static ssize_t checked_##call(struct fid_ep *ep, const struct message *msg, \
                                  uint64_t flags) {                             \
        assert(msg->desc[0] && msg->context);                                   \
        if (is_cxi() && is_zero("FI_MR_CACHE_MAX_COUNT")) record("pin");        \
        assert(!(flags & FI_REMOTE_CQ_DATA) || !has("rx-cq-data"));             \
        return real.call(ep, msg, flags);                                       \
    }
NEEDS_DESCRIPTOR(sendmsg, fi_msg, real_msg)
NEEDS_DESCRIPTOR(recvmsg, fi_msg, real_msg)
NEEDS_DESCRIPTOR(writemsg, fi_msg_rma, real_rma)
NEEDS_DESCRIPTOR(readmsg, fi_msg_rma, real_rma)

static int close_endpoint(struct fid *endpoint) {
    assert(!endpoint->context);
    return real_ep_fid.close(endpoint);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    // tcp opens endpoints of its own through this table, for its connections.
    if (info->ep_attr->type != FI_EP_RDM) return real_domain.endpoint(domain, info, ep, context);
    if (info->tx_attr->tclass) record("class %#x", info->tx_attr->tclass);
    int code = real_domain.endpoint(domain, loopback, ep, NULL);
    assert(code == 0);
    WRAP((*ep)->fid.ops, real_ep_fid)->close = close_endpoint;
    struct fi_ops_ep *ops = WRAP((*ep)->ops, real_ep);
    ops->setopt = setopt, ops->getopt = getopt_;
    struct fi_ops_msg *msg = WRAP((*ep)->msg, real_msg);
    msg->sendmsg = checked_sendmsg, msg->recvmsg = checked_recvmsg;
    struct fi_ops_rma *rma = WRAP((*ep)->rma, real_rma);
    rma->writemsg = checked_writemsg, rma->readmsg = checked_readmsg;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    loopback->domain_attr->mr_mode &= info->domain_attr->mr_mode;
    int code = real_fabric.domain(fabric, loopback, domain, context);
    assert(code == 0);
    WRAP((*domain)->ops, real_domain)->endpoint = open_endpoint;
    WRAP((*domain)->mr, real_mr)->regattr = regattr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int code = REAL(fi_fabric)(loopback->fabric_attr, fabric, context);
    assert(code == 0);
    WRAP((*fabric)->ops, real_fabric)->domain = open_domain;
    return 0;
}

static struct fi_info *find_loopback(void) {
    struct fi_info *info, hints = {.caps = FI_MSG | FI_RMA, .addr_format = FI_SOCKADDR_IN};
    int code = REAL(fi_getinfo)(FI_VERSION(1, 17), NULL, NULL, 0, &hints, &info);
    assert(code == 0);
    while (info->ep_attr->protocol != FI_PROTO_XNET || strcmp(info->domain_attr->name, "lo"))
        info = info->next;
    info->domain_attr->mr_mode = FI_MR_PROV_KEY | (has("endpoint-bound") ? 0 : FI_MR_VIRT_ADDR);
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    assert(version == FI_VERSION(1, (has("old-release") ? 17 : 20)));
    if (!loopback) loopback = find_loopback();
    if (hints && hints->caps & FI_HMEM && has("host-only")) return -FI_ENODATA;
    if (hints && !(hints->mode & FI_RX_CQ_DATA) && has("rx-cq-data")) return -FI_ENODATA;
    *list = NULL;
    for (char card[] = "card4"; card[4] >= '0'; card[4]--) {
        struct fi_info *info = fi_dupinfo(loopback);
        info->fabric_attr->prov_name = strdup(getenv("STAND_IN_PROVIDER"));
        info->domain_attr->name = strdup(card);
        info->domain_attr->mr_mode |= has("endpoint-bound") ? FI_MR_ENDPOINT : FI_MR_LOCAL;
        // cxi lets its user choose the keys, if the user insists.
        if (is_cxi() && hints && !(hints->domain_attr->mr_mode & FI_MR_PROV_KEY))
            info->domain_attr->mr_mode &= ~FI_MR_PROV_KEY;
        info->mode = hints ? hints->mode & FI_RX_CQ_DATA : 0;
        info->next = *list, *list = info;
    }
    return 0;
}

uint32_t fi_version(void) {
    if (has("new-release")) return FI_VERSION(2, 5);
    return has("old-release") ? FI_VERSION(1, 17) : FI_VERSION(2, 4);
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }

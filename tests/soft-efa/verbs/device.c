// rdma-core's calls for devices, domains, memory and address handles, served by the software cards.
#define _GNU_SOURCE
#include <endian.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "card.h"

// The header hides these two functions behind macros.
#undef ibv_query_port
#undef ibv_reg_mr

enum { MAX_CARDS = 32, MTU = 8928, AMAZON = 0x1d0f };

static int cards_socket;
static struct model model;
static struct ibv_device devices[MAX_CARDS];

_Noreturn void misuse(const char *why) {
    fprintf(stderr, "soft-efa: %s\n", why);
    abort();
}

void tell_cards(const void *command, size_t size) {
    while (send(cards_socket, command, size, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) misuse("the cards have gone");
}

static void exchange(const void *command, size_t size, void *answer, size_t room) {
    // An answer does not say whose it is.
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_at_a_time);
    tell_cards(command, size);
    for (ssize_t got; (got = recv(cards_socket, answer, room, 0)) != (ssize_t)room;)
        if (got >= 0 || errno != EINTR) misuse("the cards do not answer");
    pthread_mutex_unlock(&one_at_a_time);
}

uint64_t ask_cards(const uint64_t *words, size_t size) {
    uint64_t answer;
    exchange(words, size, &answer, sizeof answer);
    return answer;
}

// Each process is a host of its own, so that libfabric never takes a short cut through shared memory.
static void plug_in(void) {
    const char *folder = getenv("SOFT_EFA");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    cards_socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(cards_socket, (struct sockaddr *)&address, sizeof address) != 0)
        misuse("no cards are at SOFT_EFA");
    exchange(&(uint64_t){DESCRIBE}, sizeof(uint64_t), &model, sizeof model);
    if (model.cards > MAX_CARDS) misuse("there are too many cards");
    for (unsigned index = 0; index < model.cards; index++) {
        struct ibv_device *device = &devices[index];
        snprintf(device->name, sizeof device->name, "efa%u", index);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/efa%u", folder, index);
    }
}

uint64_t card_of(const struct ibv_context *context) {
    return model.first_card + (context->device - devices);
}

union ibv_gid gid_of(uint64_t card) {
    return (union ibv_gid){.global = {htobe64(model.subnet), htobe64(card)}};
}

// A caller built against an older header has a shorter struct.
static int answer_with(const void *whole, size_t size, void *out, size_t room) {
    memset(out, 0, room);
    memcpy(out, whole, size < room ? size : room);
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, plug_in);
    struct ibv_device **list = calloc(model.cards + 1, sizeof *list);
    for (unsigned index = 0; index < model.cards; index++) list[index] = &devices[index];
    if (count) *count = model.cards;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    context->ops.post_send = post_sends;
    context->ops.post_recv = post_receives;
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    free(context);
    return 0;
}

// The cards pin no pages.
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .vendor_id = AMAZON,
        .vendor_part_id = model.part,
        .phys_port_cnt = 1,
        .max_qp = 256,
        .max_sge_rd = 1,
        .max_cq = 512,
        .max_cqe = 32768,
        .max_mr = 262144,
        .max_mr_size = 96ull << 30,
    };
    return 0;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *out, uint32_t room) {
    struct efadv_device_attr attr = {
        .max_sq_wr = model.send_depth,
        .max_rq_wr = model.receive_depth,
        .max_sq_sge = MAX_SPANS,
        .max_rq_sge = 3,
        .inline_buf_size = MAX_INLINE,
        .max_rdma_size = 1 << 30,
        .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID |
                       EFADV_DEVICE_ATTR_CAPS_RDMA_READ,
    };
    if (model.writes) attr.device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
    if (model.unsolicited) attr.device_caps |= EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
    return answer_with(&attr, sizeof attr, out, room);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    enum { FOUR_LANES = 2, OF_25_GBIT = 32 };
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;
    attr->state = IBV_PORT_ACTIVE;
    attr->max_msg_sz = MTU;
    attr->active_width = FOUR_LANES;
    attr->active_speed = OF_25_GBIT;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid = gid_of(card_of(context));
    return 0;
}

int ibv_query_qp_data_in_order(struct ibv_qp *queue, enum ibv_wr_opcode opcode, uint32_t flags) {
    return model.ordered ? IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES : 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    static _Atomic uint32_t domains;
    struct ibv_pd *domain = malloc(sizeof *domain);
    *domain = (struct ibv_pd){.context = context, .handle = ++domains};
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
    free(domain);
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access) {
    if (access & IBV_ACCESS_REMOTE_WRITE && !model.writes) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    uint32_t key = ASK(REGISTER, domain->handle, (uintptr_t)address, length, access);
    struct ibv_mr *region = malloc(sizeof *region);
    *region = (struct ibv_mr){domain->context, domain, address, length, .lkey = key, .rkey = key};
    return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t length, uint64_t iova,
                                unsigned access) {
    if (iova != (uintptr_t)address) misuse("memory is known only by its address");
    return ibv_reg_mr(domain, address, length, access);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    ASK(DEREGISTER, region->lkey);
    free(region);
    return 0;
}

int efadv_query_mr(struct ibv_mr *region, struct efadv_mr_attr *out, uint32_t room) {
    return EOPNOTSUPP;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *attr) {
    uint64_t peer = be64toh(attr->grh.dgid.global.interface_id);
    if (peer >= UINT16_MAX) {
        errno = EINVAL;
        return NULL;
    }
    ASK(ADD_PEER, card_of(domain->context), peer);
    struct ibv_ah *handle = malloc(sizeof *handle);
    *handle = (struct ibv_ah){.context = domain->context, .pd = domain, .handle = peer};
    return handle;
}

int efadv_query_ah(struct ibv_ah *handle, struct efadv_ah_attr *out, uint32_t room) {
    struct efadv_ah_attr attr = {.ahn = handle->handle};
    return answer_with(&attr, sizeof attr, out, room);
}

int ibv_destroy_ah(struct ibv_ah *handle) {
    ASK(REMOVE_PEER, card_of(handle->context), handle->handle);
    free(handle);
    return 0;
}

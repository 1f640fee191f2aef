// rdma-core's calls for queue pairs and completion queues, served by the software cards.
//
// Work goes to the cards as commands. Receives and completions stay in rings in this process, so
// that posting a receive and polling cost no system call. libfabric does the locking.
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

#include "card.h"

enum { MAX_QUEUES = 256, NO_QUEUE = MAX_QUEUES, RETRY_FOR_EVER = 7, STATUS_NOT_READY = 10 };

struct queue_pair {
    struct ibv_qp_ex verbs;
    uint64_t key, retries;
    // Work holds a place in the send queue until its completion has been read.
    size_t depth, open;
    // The work between `ibv_wr_start` and `ibv_wr_complete`. What does not fit goes to a spare place.
    struct work *drafts;
    size_t drafted;
    struct ring receives;
    struct receive entries[];
};

struct completion_queue {
    struct ibv_cq_ex verbs;
    struct efadv_cq efa;
    struct queue_pair *users[MAX_QUEUES + 1];
    struct completion current;
    struct ring ring;
    struct completion entries[];
};

static struct queue_pair *pair(void *verbs) { return verbs; }
static struct completion_queue *queue(void *verbs) { return verbs; }

static void advance(struct ring *ring) { ring->own_place = (ring->own_place + 1) % ring->capacity; }

// Completion queues

static int next_poll(struct ibv_cq_ex *verbs) {
    struct completion_queue *own = queue(verbs);
    for (struct completion *entry; (entry = &own->entries[own->ring.own_place])->is_full;) {
        own->current = *entry;
        entry->is_full = false;
        advance(&own->ring);
        struct queue_pair *user = own->users[own->current.queue];
        if (!user) continue;
        if (!(own->current.opcode & IBV_WC_RECV)) user->open--;
        verbs->wr_id = own->current.id;
        verbs->status = own->current.status == 0                  ? IBV_WC_SUCCESS
                        : own->current.status == STATUS_NOT_READY ? IBV_WC_RNR_RETRY_EXC_ERR
                                                                  : IBV_WC_GENERAL_ERR;
        return 0;
    }
    return ENOENT;
}

static int start_poll(struct ibv_cq_ex *verbs, struct ibv_poll_cq_attr *attr) {
    return next_poll(verbs);
}

static void end_poll(struct ibv_cq_ex *verbs) {}

#define READER(type, name, value)                               \
    static type name(struct ibv_cq_ex *verbs) {                 \
        const struct completion *entry = &queue(verbs)->current; \
        return value;                                           \
    }
READER(enum ibv_wc_opcode, read_opcode, entry->opcode)
READER(uint32_t, read_vendor_err, entry->status)
READER(uint32_t, read_byte_len, entry->length)
READER(__be32, read_imm_data, entry->immediate)
READER(unsigned, read_wc_flags, entry->flags & HAS_IMMEDIATE ? IBV_WC_WITH_IMM : 0)
READER(uint32_t, read_qp_num, entry->queue)
READER(uint32_t, read_src_qp, entry->from_queue)
READER(uint32_t, read_slid, entry->flags & KNOWS_SENDER ? entry->from_card : UINT16_MAX)

static const struct completion *current(struct efadv_cq *efa) {
    return &queue((char *)efa - offsetof(struct completion_queue, efa))->current;
}

// The card gives the address only of a sender that has no address handle here.
static int read_sgid(struct efadv_cq *efa, union ibv_gid *gid) {
    if (current(efa)->flags & KNOWS_SENDER) return -ENOENT;
    *gid = gid_of(current(efa)->from_card);
    return 0;
}

static bool is_unsolicited(struct efadv_cq *efa) { return current(efa)->flags & IS_UNSOLICITED; }

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                  struct efadv_cq_init_attr *efa, uint32_t size) {
    struct completion_queue *own = calloc(1, sizeof *own + attr->cqe * sizeof *own->entries);
    own->ring.capacity = attr->cqe;
    own->efa = (struct efadv_cq){.wc_read_sgid = read_sgid, .wc_is_unsolicited = is_unsolicited};
    own->verbs = (struct ibv_cq_ex){
        .context = context,
        .cqe = attr->cqe,
        .start_poll = start_poll,
        .next_poll = next_poll,
        .end_poll = end_poll,
        .read_opcode = read_opcode,
        .read_vendor_err = read_vendor_err,
        .read_byte_len = read_byte_len,
        .read_imm_data = read_imm_data,
        .read_wc_flags = read_wc_flags,
        .read_qp_num = read_qp_num,
        .read_src_qp = read_src_qp,
        .read_slid = read_slid,
    };
    return &own->verbs;
}

struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *verbs) { return &queue(verbs)->efa; }

int ibv_destroy_cq(struct ibv_cq *verbs) {
    for (int number = 0; number < MAX_QUEUES; number++)
        if (queue(verbs)->users[number]) return EBUSY;
    free(verbs);
    return 0;
}

// libfabric 2 would drive a real card's queues itself. Refused, it keeps to rdma-core's calls.
int efadv_query_cq(struct ibv_cq *verbs, struct efadv_cq_attr *attr, uint32_t size) {
    return EOPNOTSUPP;
}

int efadv_query_qp_wqs(struct ibv_qp *verbs, struct efadv_wq_attr *sends,
                       struct efadv_wq_attr *receives, uint32_t size) {
    return EOPNOTSUPP;
}

// Sends, writes and reads

static struct work *draft(struct ibv_qp_ex *verbs) {
    struct queue_pair *own = pair(verbs);
    return &own->drafts[own->drafted <= own->depth ? own->drafted - 1 : own->depth];
}

static void begin(struct ibv_qp_ex *verbs, enum ibv_wr_opcode opcode, uint32_t key,
                  uint64_t address, __be32 immediate) {
    pair(verbs)->drafted++;
    *draft(verbs) = (struct work){
        .command = POST,
        .card = card_of(verbs->qp_base.context),
        .queue = verbs->qp_base.qp_num,
        .id = verbs->wr_id,
        .opcode = opcode,
        .remote_address = address,
        .remote_key = key,
        .immediate = immediate,
    };
}

static void wr_start(struct ibv_qp_ex *verbs) { pair(verbs)->drafted = 0; }

static void wr_send(struct ibv_qp_ex *verbs) { begin(verbs, IBV_WR_SEND, 0, 0, 0); }

static void wr_send_imm(struct ibv_qp_ex *verbs, __be32 immediate) {
    begin(verbs, IBV_WR_SEND_WITH_IMM, 0, 0, immediate);
}

static void wr_rdma_read(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address) {
    begin(verbs, IBV_WR_RDMA_READ, key, address, 0);
}

static void wr_rdma_write(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address) {
    begin(verbs, IBV_WR_RDMA_WRITE, key, address, 0);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address,
                              __be32 immediate) {
    begin(verbs, IBV_WR_RDMA_WRITE_WITH_IMM, key, address, immediate);
}

static void wr_set_sge_list(struct ibv_qp_ex *verbs, size_t count, const struct ibv_sge *list) {
    if (count > MAX_SPANS) misuse("work has too many spans");
    for (size_t at = 0; at < count; at++)
        draft(verbs)->spans[at] = (struct span){list[at].addr, list[at].length, list[at].lkey};
}

static void wr_set_sge(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address, uint32_t length) {
    wr_set_sge_list(verbs, 1, &(struct ibv_sge){address, length, key});
}

static void wr_set_inline_data_list(struct ibv_qp_ex *verbs, size_t count,
                                    const struct ibv_data_buf *list) {
    struct work *work = draft(verbs);
    for (size_t at = 0; at < count; at++) {
        if (work->inline_length + list[at].length > MAX_INLINE) misuse("too much data is inline");
        memcpy(work->inline_bytes + work->inline_length, list[at].addr, list[at].length);
        work->inline_length += list[at].length;
    }
}

static void wr_set_ud_addr(struct ibv_qp_ex *verbs, struct ibv_ah *peer, uint32_t number,
                           uint32_t key) {
    struct work *work = draft(verbs);
    work->to_card = peer->handle;
    work->to_queue = number;
    work->queue_key = key;
}

// Posts all of the drafts, or none.
static int wr_complete(struct ibv_qp_ex *verbs) {
    struct queue_pair *own = pair(verbs);
    if (own->open + own->drafted > own->depth) {
        tell_cards(&(uint64_t){REPORT_FULL}, sizeof(uint64_t));
        return ENOMEM;
    }
    own->open += own->drafted;
    for (size_t at = 0; at < own->drafted; at++) tell_cards(&own->drafts[at], sizeof *own->drafts);
    return 0;
}

// libfabric 1.17 posts its sends by this older call.
int post_sends(struct ibv_qp *queue, struct ibv_send_wr *list, struct ibv_send_wr **refused) {
    struct ibv_qp_ex *verbs = ibv_qp_to_qp_ex(queue);
    for (; list; list = list->next) {
        wr_start(verbs);
        verbs->wr_id = list->wr_id;
        begin(verbs, list->opcode, 0, 0, list->imm_data);
        if (list->send_flags & IBV_SEND_INLINE)
            for (struct ibv_sge *span = list->sg_list; span < list->sg_list + list->num_sge; span++)
                wr_set_inline_data_list(verbs, 1,
                                        &(struct ibv_data_buf){(void *)span->addr, span->length});
        else
            wr_set_sge_list(verbs, list->num_sge, list->sg_list);
        wr_set_ud_addr(verbs, list->wr.ud.ah, list->wr.ud.remote_qpn, list->wr.ud.remote_qkey);
        if (wr_complete(verbs) != 0) {
            *refused = list;
            return ENOMEM;
        }
    }
    return 0;
}

// Receives

int post_receives(struct ibv_qp *verbs, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
    struct ring *ring = &pair(verbs)->receives;
    for (; list; list = list->next) {
        if (list->num_sge != 1) misuse("only receives of one span are modelled");
        struct receive *entry = &pair(verbs)->entries[ring->own_place];
        if (entry->is_full) {
            *refused = list;
            return ENOMEM;
        }
        entry->id = list->wr_id;
        entry->span = (struct span){list->sg_list->addr, list->sg_list->length, list->sg_list->lkey};
        entry->is_full = true;
        advance(ring);
    }
    return 0;
}

// Queue pairs

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  struct efadv_qp_init_attr *efa, uint32_t size) {
    struct queue_pair *own = calloc(1, sizeof *own + attr->cap.max_recv_wr * sizeof *own->entries);
    struct completion_queue *sends = queue(attr->send_cq), *receives = queue(attr->recv_cq);
    own->receives.capacity = attr->cap.max_recv_wr;
    uint64_t number = ASK(CREATE_QUEUE, card_of(context), attr->pd->handle,
                          (uintptr_t)&own->receives, (uintptr_t)&sends->ring,
                          (uintptr_t)&receives->ring,
                          efa->flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV);
    if (number >= MAX_QUEUES) misuse("a card has no more queue pairs");
    own->retries = RETRY_FOR_EVER;
    own->depth = attr->cap.max_send_wr;
    own->drafts = calloc(own->depth + 1, sizeof *own->drafts);
    own->verbs = (struct ibv_qp_ex){
        .qp_base = {context, attr->qp_context, attr->pd, attr->send_cq, attr->recv_cq,
                    .qp_num = number, .qp_type = attr->qp_type},
        .wr_start = wr_start,
        .wr_send = wr_send,
        .wr_send_imm = wr_send_imm,
        .wr_rdma_read = wr_rdma_read,
        .wr_rdma_write = wr_rdma_write,
        .wr_rdma_write_imm = wr_rdma_write_imm,
        .wr_set_sge = wr_set_sge,
        .wr_set_sge_list = wr_set_sge_list,
        .wr_set_inline_data_list = wr_set_inline_data_list,
        .wr_set_ud_addr = wr_set_ud_addr,
        .wr_complete = wr_complete,
    };
    sends->users[number] = receives->users[number] = own;
    return &own->verbs.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *verbs) { return &pair(verbs)->verbs; }

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask) {
    struct queue_pair *own = pair(verbs);
    if (mask & IBV_QP_QKEY) own->key = attr->qkey;
    if (mask & IBV_QP_RNR_RETRY) own->retries = attr->rnr_retry;
    ASK(SET_QUEUE, card_of(verbs->context), verbs->qp_num, own->key, own->retries);
    return 0;
}

// The unread completions of a queue pair go with it, since its number will be used again.
static void leave(struct completion_queue *own, uint64_t number) {
    own->users[number] = NULL;
    for (uint64_t at = 0; at < own->ring.capacity; at++) {
        struct completion *entry = &own->entries[at];
        if (entry->is_full && entry->queue == number) entry->queue = NO_QUEUE;
    }
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    ASK(DESTROY_QUEUE, card_of(verbs->context), verbs->qp_num);
    leave(queue(verbs->send_cq), verbs->qp_num);
    leave(queue(verbs->recv_cq), verbs->qp_num);
    free(pair(verbs)->drafts);
    free(verbs);
    return 0;
}

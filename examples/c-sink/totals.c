/*
 * A sink that prints how much a process sent and received. From the repository's root:
 *
 *   cc -shared -fPIC -I sinks/core/include examples/c-sink/totals.c -o libtotals.so
 *   FABTRACE_SINKS=./libtotals.so fabtrace demo
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <fabtrace_sink.h>

struct totals {
    uint64_t sends, sent, recvs, received, missed;
};

static const char *open_totals(void **state) {
    *state = calloc(1, sizeof(struct totals));
    return *state ? NULL : "out of memory";
}

static bool wants(void *state, uint32_t kind) {
    (void)state;
    return kind == FABTRACE_SEND_COMPLETE || kind == FABTRACE_RECV_COMPLETE ||
           kind == FABTRACE_DROPPED;
}

static const char *count(void *state, const struct fabtrace_record *r) {
    struct totals *t = state;
    if (r->kind == FABTRACE_SEND_COMPLETE && r->send_complete.outcome == FABTRACE_OUTCOME_OK) {
        t->sends += 1;
        t->sent += r->send_complete.bytes;
    }
    if (r->kind == FABTRACE_RECV_COMPLETE && r->recv_complete.outcome == FABTRACE_OUTCOME_OK) {
        t->recvs += 1;
        t->received += r->recv_complete.bytes;
    }
    if (r->kind == FABTRACE_DROPPED)
        t->missed += r->dropped.count;
    return NULL;
}

static void report(void *state) {
    struct totals *t = state;
    fprintf(stderr, "C sink: sent %" PRIu64 " messages, %" PRIu64 " bytes; received %" PRIu64
            " messages, %" PRIu64 " bytes; missed %" PRIu64 " events\n",
            t->sends, t->sent, t->recvs, t->received, t->missed);
    free(t);
}

const struct fabtrace_sink fabtrace_sink = {
    .version = FABTRACE_SINK_VERSION,
    .open = open_totals,
    .wants = wants,
    .record = count,
    .close = report,
};

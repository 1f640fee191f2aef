/*
 * A profiler for NVTX_INJECTION64_PATH. It writes each call as a line of OUT/PID.nvtx.
 * The numbers and layouts are those of NVTX 3's injection interface.
 */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { CALLBACKS = 1, CORE2 = 5, REGISTERED = 3, UNSIGNED_64 = 1, ARGB = 1 };
enum { MARK = 1, RANGE_START = 2, RANGE_END = 3, REGISTER = 10, CREATE = 12, DESTROY = 14 };

struct attributes {
    uint16_t version, size;
    uint32_t category;
    int32_t colour_type;
    uint32_t colour;
    int32_t payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char *message;
};

struct callbacks {
    size_t size;
    int (*table)(int module, void ****slots, unsigned *count);
};

static FILE *out;
static atomic_uint_fast64_t ids;

static uint64_t create(const char *name) {
    uint64_t domain = ++ids;
    fprintf(out, "create\t%" PRIu64 "\t%s\n", domain, name);
    return domain;
}

static void destroy(uint64_t domain) { fprintf(out, "destroy\t%" PRIu64 "\n", domain); }

static const char *enrol(uint64_t domain, const char *text) {
    (void)domain;
    return strdup(text);
}

static uint64_t describe(const char *call, uint64_t domain, const struct attributes *a) {
    char payload[24] = "";
    if (a->payload_type == UNSIGNED_64)
        snprintf(payload, sizeof payload, "%" PRIu64, a->payload);
    int valid = a->size == sizeof *a && a->colour_type == ARGB && a->message_type == REGISTERED;
    uint64_t id = ++ids;
    fprintf(out, "%s\t%" PRIu64 "\t%" PRIu64 "\t%s\t%06" PRIx32 "\t%s\n", valid ? call : "invalid",
            domain, id, valid ? a->message : "", a->colour, payload);
    return id;
}

static void mark(uint64_t domain, const struct attributes *a) { describe("mark", domain, a); }

static uint64_t start(uint64_t domain, const struct attributes *a) {
    return describe("start", domain, a);
}

static void end(uint64_t domain, uint64_t id) {
    fprintf(out, "end\t%" PRIu64 "\t%" PRIu64 "\n", domain, id);
}

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id)) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.nvtx", OUT, getpid());
    const struct callbacks *callbacks = export_table(CALLBACKS);
    void ***slots;
    unsigned count;
    if (!(out = fopen(path, "ae")) || !callbacks->table(CORE2, &slots, &count))
        return 0;
    setlinebuf(out);
    *slots[CREATE] = create;
    *slots[DESTROY] = destroy;
    *slots[REGISTER] = enrol;
    *slots[MARK] = mark;
    *slots[RANGE_START] = start;
    *slots[RANGE_END] = end;
    return 1;
}

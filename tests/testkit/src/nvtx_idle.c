/* A profiler for NVTX_INJECTION64_PATH that keeps the sink on, and itself keeps nothing. */
#include <stddef.h>
#include <stdint.h>

enum { CALLBACKS = 1, CORE2 = 5, RANGE_START = 2, REGISTER = 10, CREATE = 12 };

struct callbacks {
    size_t size;
    int (*table)(int module, void ****slots, unsigned *count);
};

static uint64_t handle(void) { return 1; }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id)) {
    const struct callbacks *callbacks = export_table(CALLBACKS);
    void ***slots;
    unsigned count;
    if (!callbacks->table(CORE2, &slots, &count))
        return 0;
    *slots[CREATE] = *slots[REGISTER] = *slots[RANGE_START] = handle;
    return 1;
}

// A CUDA driver with two GPUs whose handles are not their ordinals. All memory is on the second.
#include <fcntl.h>

#include "host.h"

enum { SUCCESS, INVALID_VALUE, INVALID_DEVICE = 101 };
enum { DEVICE_ORDINAL = 9, GPU_DIRECT_RDMA_SUPPORTED = 116, DMA_BUF_SUPPORTED = 124 };
enum { FIRST_HANDLE = 700, GPUS = 2 };

int cuInit(unsigned flags) { return SUCCESS; }

int cuDeviceGetCount(int *count) {
    *count = GPUS;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = FIRST_HANDLE + ordinal;
    return ordinal >= 0 && ordinal < GPUS ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = (attribute == GPU_DIRECT_RDMA_SUPPORTED && !has("gpu-lacks-rdma")) ||
             (attribute == DMA_BUF_SUPPORTED && !has("gpu-lacks-dmabuf"));
    return device >= FIRST_HANDLE ? SUCCESS : INVALID_DEVICE;
}

#ifndef INCOMPLETE
int cuPointerGetAttribute(int *value, int attribute, unsigned long long pointer) {
    *value = 1;
    return attribute == DEVICE_ORDINAL ? SUCCESS : INVALID_VALUE;
}
#endif

int cuMemGetHandleForAddressRange(int *fd, unsigned long long start, size_t len, int kind,
                                  unsigned long long flags) {
    if (start % 4096 || len % 4096) return INVALID_VALUE;
    *fd = open("/dev/null", O_RDONLY);
    record("export %#llx", start);
    return SUCCESS;
}

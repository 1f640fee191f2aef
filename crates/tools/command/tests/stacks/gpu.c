// Stands in for CUDA's driver and for NVML. Rank N has GPU N, and that of rank 2 is broken.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, TIMEOUT = 10, XID_EVENT = 8, THERMAL = 0x40, BROKEN = 2 };
typedef struct {
    long device;
    unsigned long long type, data;
} Event;

int cuCtxGetDevice(int *device) { return *device = atoi(getenv("RANK")), SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 0xa0 + device, 16), SUCCESS; }

int nvmlInit_v2(void) {
    const char *crashed = getenv("NVML_CRASHES");
    if (crashed) fclose(fopen(crashed, "w")), *(volatile int *)0 = 0;
    return SUCCESS;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) { return *gpu = uuid[5] - '0', SUCCESS; }
int nvmlDeviceGetIndex(long gpu, unsigned *index) { return *index = gpu, SUCCESS; }
int nvmlDeviceGetClockInfo(long gpu, int clock, unsigned *mhz) { return *mhz = 345, SUCCESS; }
int nvmlDeviceGetMaxClockInfo(long gpu, int clock, unsigned *mhz) { return *mhz = 1980, SUCCESS; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long gpu, unsigned long long *reasons) {
    return *reasons = gpu == BROKEN ? THERMAL : 0, SUCCESS;
}
int nvmlDeviceGetTotalEccErrors(long gpu, int kind, int counter, unsigned long long *count) {
    return *count = gpu == BROKEN ? 3 : 0, SUCCESS;
}

// A set holds the Xid that is still to be told.
int nvmlEventSetCreate(int **set) { return *set = calloc(1, sizeof **set), SUCCESS; }
int nvmlEventSetFree(int *set) { return free(set), SUCCESS; }
int nvmlDeviceRegisterEvents(long gpu, unsigned long long types, int *set) {
    return *set = gpu == BROKEN && types == XID_EVENT ? 48 : 0, SUCCESS;
}
int nvmlEventSetWait_v2(int *set, Event *event, unsigned ms) {
    *event = (Event){BROKEN, XID_EVENT, *set};
    return *set ? *set = 0, SUCCESS : TIMEOUT;
}

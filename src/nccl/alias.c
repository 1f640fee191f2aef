/* Room for the tables that NCCL 2.28 and 2.29 look for. alias.rs fills it. */
void *ncclNetPlugin_v11[32], *ncclProfiler_v5[32], *ncclProfiler_v6[32];

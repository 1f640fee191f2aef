// Compares settings or transports under real NCCL all-reduce, side by side in one process.
//
// Separate runs of nccl_pair.c differ by a fifth, which hides a cost of a few percent. Here each
// variant gets two private copies of libnccl and one of its plugin, and the variants take turns of
// 40 ms in a shuffled order, on the same CPUs and buffers. It checks one result for each variant
// and size, and exits 0 only if those are exact.
//
//   nvcc -O2 nccl_compare.c -o nccl_compare
//   ./nccl_compare [-r ROUNDS] [-s SIZE,...] [-p CPU,CPU,CPU,CPU] LIBNCCL 'NAME VAR=VALUE ...' ...
//
// -p pins the two launching threads and then each variant's two proxy threads. Give a plugin by its
// absolute path. Each row has a variant's median time, and the median and quartiles of its time
// divided by the first variant's in the same round. Name one variant twice to see the error of that.
// libfabric is shared, so its FI_ variables come from the environment.
#define _GNU_SOURCE
#include <cuda_runtime.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

#define OK(call) do { int rc = (call); if (rc) { printf("failed (%d): %s\n", rc, #call); fflush(stdout); _exit(1); } } while (0)
#define NCCL(end, fn) ((__typeof__(fn) *)dlsym((end)->lib, #fn))
enum { MAX_BYTES = 64 << 20, MAX_LIST = 16, MAX_ROUNDS = 1000, MAX_BATCHES = 64, TURN_US = 40000, REST_US = 10000 };

typedef struct { int id, *in, *out, *host; cudaStream_t stream; } Rank;
typedef struct { Rank *rank; void *lib; ncclUniqueId job; ncclComm_t solo, comm; } End;
typedef struct { const char *name; End ends[2]; double us[MAX_ROUNDS]; } Variant;

static Rank ranks[2] = {{.id = 0}, {.id = 1}};
static Variant variants[MAX_LIST];
static long sizes[MAX_LIST] = {8, 4 << 10, 64 << 10, 1 << 20, 8 << 20, MAX_BYTES}, cpus[MAX_LIST];
static int variant_count, size_count = 6, cpu_count, rounds = 21, turn_is_over;
static pthread_barrier_t both;

static double now_us(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(const double *values, int count, double share) {
  double sorted[MAX_ROUNDS];
  memcpy(sorted, values, count * sizeof *values);
  qsort(sorted, count, sizeof *sorted, ascending);
  return sorted[(int)(share * (count - 1) + 0.5)];
}

static int value(int rank, size_t i) { return (int)((i * 2654435761u + rank * 40503u) % 100003); }

static int parse_list(char *text, long *list) {
  int count = 0;
  while (text && count < MAX_LIST) list[count++] = atol(strsep(&text, ","));
  return count;
}

// A name under which the loader takes the file for a library that it has not seen.
static char *private_copy(const char *path) {
  int from = open(path, O_RDONLY), to = memfd_create("copy", 0);
  if (from < 0) perror(path);
  OK(from < 0 || to < 0);
  while (sendfile(to, from, NULL, 1 << 30) > 0) {}
  close(from);
  char *name;
  OK(asprintf(&name, "/proc/self/fd/%d", to) < 0);
  return name;
}

static void pin(pid_t thread, long cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  OK(sched_setaffinity(thread, sizeof set, &set));
}

// Pins the two newest proxy threads. The kernel lists threads oldest first.
static void pin_proxies(void) {
  DIR *tasks = opendir("/proc/self/task");
  pid_t newest[2] = {0};
  int found = 0;
  for (struct dirent *task; (task = readdir(tasks));) {
    char path[300], name[32] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
    FILE *file = fopen(path, "r");
    if (file && fgets(name, sizeof name, file) && strstr(name, "NCCL Progress")) newest[found++ % 2] = atoi(task->d_name);
    if (file) fclose(file);
  }
  closedir(tasks);
  OK(found < 2);
  for (int i = 0; i < 2; i++) pin(newest[i], cpus[2 + i]);
}

static void *join_job(void *arg) {
  End *end = arg;
  OK(NCCL(end, ncclCommInitRank)(&end->comm, 2, end->job, end->rank->id));
  pthread_barrier_wait(&both);
  OK(NCCL(end, ncclAllReduce)(end->rank->in, end->rank->out, 2, ncclInt32, ncclSum, end->comm, end->rank->stream));
  OK(cudaStreamSynchronize(end->rank->stream));
  return NULL;
}

// NCCL and the plugins read their variables by the end of the first all-reduce.
static void prepare(Variant *variant, char *words, const char *nccl) {
  char *names[4 * MAX_LIST], *before[4 * MAX_LIST];
  int count = 0;
  variant->name = strsep(&words, " ");
  for (char *word; (word = strsep(&words, " "));) {
    char *name = strsep(&word, "=");
    if (!*name) continue;
    if (!word || count == 4 * MAX_LIST || !strncmp(name, "FI_", 3)) {
      fprintf(stderr, "variant %s cannot take %s: it takes up to %d VAR=VALUE words, and none of libfabric's\n", variant->name, name, 4 * MAX_LIST);
      _exit(2);
    }
    before[count] = getenv(name) ? strdup(getenv(name)) : NULL;
    int is_plugin = !strcmp(name, "NCCL_NET_PLUGIN") && word[0] == '/';
    setenv(names[count++] = name, is_plugin ? private_copy(word) : word, 1);
  }
  End *ends = variant->ends;
  for (int rank = 0; rank < 2; rank++) {
    End *end = &ends[rank];
    end->rank = &ranks[rank];
    OK(!(end->lib = dlopen(private_copy(nccl), RTLD_NOW | RTLD_LOCAL)));
    // A one-rank communicator fixes the host id for this copy.
    setenv("NCCL_HOSTID", rank ? "host1" : "host0", 1);
    OK(NCCL(end, ncclGetUniqueId)(&end->job));
    OK(NCCL(end, ncclCommInitRank)(&end->solo, 1, end->job, 0));
  }
  OK(NCCL(ends, ncclGetUniqueId)(&ends[0].job));
  ends[1].job = ends[0].job;
  pthread_t other;
  OK(pthread_create(&other, NULL, join_job, &ends[1]));
  join_job(&ends[0]);
  pthread_join(other, NULL);
  if (cpu_count) pin_proxies();
  while (count--) OK(before[count] ? setenv(names[count], before[count], 1) : unsetenv(names[count]));
}

// The median time of one all-reduce over a turn. The first batch only wakes the variant's threads.
static double take_turn(Rank *r, End *end, long size) {
  __typeof__(ncclAllReduce) *all_reduce = NCCL(end, ncclAllReduce);
  int batch = size <= (64 << 10) ? 50 : size <= (1 << 20) ? 15 : size <= (8 << 20) ? 3 : 1, done = -1;
  double each[MAX_BATCHES], began = now_us();
  for (;;) {
    pthread_barrier_wait(&both);
    if (r->id == 0) turn_is_over = done == MAX_BATCHES || (done >= 3 && now_us() - began >= TURN_US);
    pthread_barrier_wait(&both);
    if (turn_is_over) return quantile(each, done, 0.5);
    double start = now_us();
    for (int i = 0; i < batch; i++) OK(all_reduce(r->in, r->out, size / 4, ncclInt32, ncclSum, end->comm, r->stream));
    OK(cudaStreamSynchronize(r->stream));
    if (done >= 0) each[done] = (now_us() - start) / batch;
    done++;
  }
}

static void check_turn(Rank *r, End *end, long size) {
  OK(cudaMemsetAsync(r->out, 0xff, size, r->stream));
  OK(cudaStreamSynchronize(r->stream));
  take_turn(r, end, size);
  OK(cudaMemcpy(r->host, r->out, size, cudaMemcpyDeviceToHost));
  for (long i = 0; i < size / 4; i++) OK(r->host[i] != value(0, i) + value(1, i));
  pthread_barrier_wait(&both);
}

static void report(long size) {
  for (Variant *v = variants; v < variants + variant_count; v++) {
    double ratios[MAX_ROUNDS];
    for (int round = 0; round < rounds; round++) ratios[round] = v->us[round] / variants[0].us[round];
    printf("%9ld B  %-12s %9.1f us  %.3f (%.3f to %.3f)\n", size, v->name, quantile(v->us, rounds, 0.5),
           quantile(ratios, rounds, 0.5), quantile(ratios, rounds, 0.25), quantile(ratios, rounds, 0.75));
  }
  fflush(stdout);
}

static void *run(void *arg) {
  Rank *r = arg;
  if (cpu_count) pin(0, cpus[r->id]);
  unsigned seed = 1;  // The same in both ranks, so that they agree on the order.
  for (int s = 0; s < size_count; s++) {
    for (int v = 0; v < variant_count; v++) check_turn(r, &variants[v].ends[r->id], sizes[s]);
    for (int round = 0; round < rounds; round++) {
      int order[MAX_LIST] = {0};
      for (int v = 0; v < variant_count; v++) {
        int place = rand_r(&seed) % (v + 1);
        order[v] = order[place];
        order[place] = v;
      }
      for (int v = 0; v < variant_count; v++) {
        // The last variant's threads finish their work.
        usleep(REST_US);
        double us = take_turn(r, &variants[order[v]].ends[r->id], sizes[s]);
        if (r->id == 0) variants[order[v]].us[round] = us;
      }
    }
    if (r->id == 0) report(sizes[s]);
    pthread_barrier_wait(&both);
  }
  for (Variant *v = variants; v < variants + variant_count; v++) OK(NCCL(&v->ends[r->id], ncclCommDestroy)(v->ends[r->id].comm));
  return NULL;
}

int main(int argc, char **argv) {
  int is_valid = 1;
  for (int option; (option = getopt(argc, argv, "r:s:p:")) != -1;) {
    if (option == 'r') rounds = atoi(optarg);
    else if (option == 's') size_count = parse_list(optarg, sizes);
    else if (option == 'p') is_valid &= (cpu_count = parse_list(optarg, cpus)) == 4;
    else is_valid = 0;
  }
  variant_count = argc - optind - 1;
  for (int s = 0; s < size_count; s++) is_valid &= sizes[s] >= 4 && sizes[s] <= MAX_BYTES;
  if (!is_valid || variant_count < 1 || variant_count > MAX_LIST || rounds < 1 || rounds > MAX_ROUNDS) {
    fprintf(stderr, "usage: %s [-r ROUNDS] [-s SIZE,...] [-p CPU,CPU,CPU,CPU] LIBNCCL 'NAME VAR=VALUE ...' ...\n"
            "with up to %d rounds, %d variants, and sizes from 4 to %d bytes\n", argv[0], MAX_ROUNDS, MAX_LIST, MAX_BYTES);
    return 2;
  }
  alarm(60 + variant_count * (30 + size_count * rounds / 4));
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("FI_TCP_IFACE", "lo", 1);
  setenv("FI_NET_IFACE", "lo", 1);
  setenv("NCCL_SET_THREAD_NAME", "1", 1);
  // A late allocation or module load would wait for the other rank's running kernel, for ever.
  setenv("NCCL_RUNTIME_CONNECT", "0", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);

  pthread_barrier_init(&both, NULL, 2);
  for (Rank *r = ranks; r < ranks + 2; r++) {
    OK(cudaMalloc((void **)&r->in, MAX_BYTES));
    OK(cudaMalloc((void **)&r->out, MAX_BYTES));
    OK(cudaStreamCreateWithFlags(&r->stream, cudaStreamNonBlocking));
    OK(!(r->host = malloc(MAX_BYTES)));
    for (size_t i = 0; i < MAX_BYTES / 4; i++) r->host[i] = value(r->id, i);
    OK(cudaMemcpy(r->in, r->host, MAX_BYTES, cudaMemcpyHostToDevice));
  }
  for (int v = 0; v < variant_count; v++) prepare(&variants[v], argv[optind + 1 + v], argv[optind]);

  pthread_t threads[2];
  for (int i = 0; i < 2; i++) OK(pthread_create(&threads[i], NULL, run, &ranks[i]));
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  for (Variant *v = variants; v < variants + variant_count; v++)
    for (End *end = v->ends; end < v->ends + 2; end++) OK(NCCL(end, ncclCommDestroy)(end->solo));
  puts("exact");
  return 0;
}

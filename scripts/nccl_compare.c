// Compares settings or transports under real NCCL, side by side in one process.
//
// Separate runs of nccl_pair.c differ by a fifth, which hides a cost of a few percent. Here each
// rank of each variant gets private copies of libnccl and the plugin, as if it were a process. The
// variants take turns of 40 ms in a shuffled order, on the same CPUs and buffers. It checks one
// result for each variant and size, and exits 0 only if those are exact.
//
//   nvcc -O2 nccl_compare.c -o nccl_compare
//   ./nccl_compare [-r ROUNDS] [-s SIZE,...] [-c COLLECTIVE,...] [-p CPU,CPU,CPU,CPU] [-k FOLDER] LIBNCCL 'NAME VAR=VALUE ...' ...
//
// The collectives are all_reduce, which is the default, all_gather, reduce_scatter, all_to_all and
// send_recv. A size is that of the larger buffer. The variant 'NAME FLOOR=N' moves the same bytes
// over plain sockets, with N threads for each rank.
//
// -p pins the two launching threads and then each variant's two proxy threads. Give a plugin by its
// absolute path. Each row has a variant's median time, and the median and quartiles of its time
// divided by the first variant's in the same round. Name one variant twice to see the error of that.
// Last come the CPU seconds of all but the launching threads, for each GB that the ranks sent.
// libfabric is shared, so its FI_ variables come from the environment.
//
// -k keeps in FOLDER what a profile needs: the plugins' copies, and the file `turns`. Each of its lines
// has a turn's start and end by CLOCK_MONOTONIC, in µs, then its collective, size, variant and count.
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
#include <sys/param.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

#define OK(call) do { int rc = (call); if (rc) { printf("failed (%d): %s\n", rc, #call); fflush(stdout); _exit(1); } } while (0)
#define NCCL(end, fn) ((__typeof__(fn) *)dlsym((end)->lib, #fn))
enum { MAX_BYTES = 64 << 20, MAX_LIST = 16, MAX_ROUNDS = 1000, MAX_BATCHES = 64, TURN_US = 40000, REST_US = 10000 };

static double read_us(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static double now_us(void) { return read_us(CLOCK_MONOTONIC); }

#include "socket_floor.h"

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, SEND_RECV, COLLECTIVES } Collective;
static const char *const NAMES[COLLECTIVES] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"};

typedef struct { Collective collective; long size; } Test;
typedef struct { int id, *in, *out, *host; cudaStream_t stream; clockid_t clock; } Rank;
typedef struct { Rank *rank; void *lib; ncclUniqueId job; ncclComm_t solo, comm; Floor floor; } End;
typedef struct { double us, cpu_us; long count; } Cost;
typedef struct { const char *name; End ends[2]; double us[MAX_ROUNDS], cpu_us[MAX_ROUNDS]; } Variant;

static Rank ranks[2] = {{.id = 0}, {.id = 1}};
static Variant variants[MAX_LIST];
static long sizes[MAX_LIST] = {8, 64, 4 << 10, 64 << 10, 1 << 20, 8 << 20, MAX_BYTES}, cpus[MAX_LIST];
static Collective collectives[MAX_LIST] = {ALL_REDUCE};
static int variant_count, size_count = 7, collective_count = 1, cpu_count, rounds = 21, turn_is_over;
static pthread_barrier_t both;
static const char *kept;
static FILE *turns;

// The CPU time of every thread but the two that launch.
static double cpu_us(void) { return read_us(CLOCK_PROCESS_CPUTIME_ID) - read_us(ranks[0].clock) - read_us(ranks[1].clock); }

// Each rank sends `step_bytes` in each of a collective's steps.
static int steps(Test test) { return test.collective == ALL_REDUCE ? 2 : 1; }
static long step_bytes(Test test) { return test.collective == SEND_RECV ? test.size : test.size / 2; }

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

// Returns 0 if a name is unknown.
static int parse_collectives(char *text) {
  int count = 0;
  for (char *name; count < MAX_LIST && (name = strsep(&text, ",")); count++) {
    for (collectives[count] = 0; strcmp(name, NAMES[collectives[count]]);)
      if (++collectives[count] == COLLECTIVES) return 0;
  }
  return count;
}

static void launch(End *end, Test test) {
  Rank *r = end->rank;
  size_t count = test.size / 4, half = count / 2;
  switch (test.collective) {
    case ALL_REDUCE: OK(NCCL(end, ncclAllReduce)(r->in, r->out, count, ncclInt32, ncclSum, end->comm, r->stream)); return;
    case ALL_GATHER: OK(NCCL(end, ncclAllGather)(r->in, r->out, half, ncclInt32, end->comm, r->stream)); return;
    case REDUCE_SCATTER: OK(NCCL(end, ncclReduceScatter)(r->in, r->out, half, ncclInt32, ncclSum, end->comm, r->stream)); return;
    default: break;
  }
  size_t part = test.collective == ALL_TO_ALL ? half : count;
  OK(NCCL(end, ncclGroupStart)());
  for (int peer = 0; peer < 2; peer++) {
    if (test.collective == SEND_RECV && peer == r->id) continue;
    size_t at = peer * (count - part);
    OK(NCCL(end, ncclSend)(r->in + at, part, ncclInt32, peer, end->comm, r->stream));
    OK(NCCL(end, ncclRecv)(r->out + at, part, ncclInt32, peer, end->comm, r->stream));
  }
  OK(NCCL(end, ncclGroupEnd)());
}

static int expected(Test test, int rank, long i) {
  long half = test.size / 8;
  switch (test.collective) {
    case ALL_REDUCE: return value(0, i) + value(1, i);
    case ALL_GATHER: return value(i / half, i % half);
    case REDUCE_SCATTER: return i < half ? value(0, rank * half + i) + value(1, rank * half + i) : -1;
    case ALL_TO_ALL: return value(i / half, rank * half + i % half);
    default: return value(!rank, i);
  }
}

// A name under which the loader takes the file for a library that it has not seen.
// It is in `folder`, or in memory if there is none.
static char *private_copy(const char *path, const char *folder) {
  char *name;
  int from = open(path, O_RDONLY), to;
  if (from < 0) perror(path);
  if (folder) {
    OK(asprintf(&name, "%s/plugin-XXXXXX", folder) < 0);
    to = mkstemp(name);
  } else {
    to = memfd_create(basename(path), 0);
    OK(asprintf(&name, "/proc/self/fd/%d", to) < 0);
  }
  OK(from < 0 || to < 0);
  while (sendfile(to, from, NULL, 1 << 30) > 0) {}
  close(from);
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
  for (int c = 0; c < collective_count; c++) {
    for (int s = 0; s < size_count; s++) {
      launch(end, (Test){collectives[c], sizes[s]});
      OK(cudaStreamSynchronize(end->rank->stream));
      pthread_barrier_wait(&both);
    }
  }
  return NULL;
}

// NCCL and the plugins read their variables by the end of the first collectives.
static void prepare(Variant *variant, char *words, const char *nccl) {
  char *names[4 * MAX_LIST], *values[4 * MAX_LIST], *before[4 * MAX_LIST];
  int count = 0;
  variant->name = strsep(&words, " ");
  End *ends = variant->ends;
  if (words && sscanf(words, "FLOOR=%d", &count) == 1) return floor_connect((Floor *[]){&ends[0].floor, &ends[1].floor}, count);
  for (char *word; (word = strsep(&words, " "));) {
    char *name = strsep(&word, "=");
    if (!*name) continue;
    if (!word || count == 4 * MAX_LIST || !strncmp(name, "FI_", 3)) {
      fprintf(stderr, "variant %s cannot take %s: it takes up to %d VAR=VALUE words, and none of libfabric's\n", variant->name, name, 4 * MAX_LIST);
      _exit(2);
    }
    before[count] = getenv(name) ? strdup(getenv(name)) : NULL;
    names[count] = name, values[count++] = word;
  }
  for (int rank = 0; rank < 2; rank++) {
    End *end = &ends[rank];
    end->rank = &ranks[rank];
    for (int i = 0; i < count; i++) {
      int is_plugin = (!strcmp(names[i], "NCCL_NET_PLUGIN") || !strcmp(names[i], "NCCL_PROFILER_PLUGIN")) && values[i][0] == '/';
      setenv(names[i], is_plugin ? private_copy(values[i], kept) : values[i], 1);
    }
    OK(!(end->lib = dlopen(private_copy(nccl, NULL), RTLD_NOW | RTLD_LOCAL)));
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

static Cost take_floor_turn(End *end, Test test) {
  long count = MAX(3, MIN(2000, (128 << 20) / test.size));
  pthread_barrier_wait(&both);
  double cpu = cpu_us(), us = floor_time(&end->floor, step_bytes(test), steps(test) * count);
  pthread_barrier_wait(&both);
  return (Cost){us / count, (cpu_us() - cpu) / count, count};
}

// The median time of one collective over a turn. The first batch only wakes the variant's threads.
static Cost take_turn(Rank *r, End *end, Test test) {
  if (!end->lib) return take_floor_turn(end, test);
  int batch = test.size <= (64 << 10) ? 50 : test.size <= (1 << 20) ? 15 : test.size <= (8 << 20) ? 3 : 1, done = -1;
  double each[MAX_BATCHES], began = now_us(), cpu = cpu_us();
  for (;;) {
    pthread_barrier_wait(&both);
    if (r->id == 0) turn_is_over = done == MAX_BATCHES || (done >= 3 && now_us() - began >= TURN_US);
    pthread_barrier_wait(&both);
    if (turn_is_over) break;
    double start = now_us();
    for (int i = 0; i < batch; i++) launch(end, test);
    OK(cudaStreamSynchronize(r->stream));
    if (done >= 0) each[done] = (now_us() - start) / batch;
    done++;
  }
  long count = batch * (done + 1);
  return (Cost){quantile(each, done, 0.5), (cpu_us() - cpu) / count, count};
}

static void check(Rank *r, End *end, Test test) {
  if (!end->lib) return;
  OK(cudaMemsetAsync(r->out, 0xff, test.size, r->stream));
  OK(cudaStreamSynchronize(r->stream));
  take_turn(r, end, test);
  OK(cudaMemcpy(r->host, r->out, test.size, cudaMemcpyDeviceToHost));
  for (long i = 0; i < test.size / 4; i++) OK(r->host[i] != expected(test, r->id, i));
  pthread_barrier_wait(&both);
}

static void report(Test test) {
  for (Variant *v = variants; v < variants + variant_count; v++) {
    double ratios[MAX_ROUNDS], cpu_per_gb = quantile(v->cpu_us, rounds, 0.5) * 1e3 / (2 * steps(test) * step_bytes(test));
    for (int round = 0; round < rounds; round++) ratios[round] = v->us[round] / variants[0].us[round];
    printf("%-14s %9ld B  %-12s %9.1f us  %.3f (%.3f to %.3f) %9.2f s/GB\n", NAMES[test.collective], test.size, v->name,
           quantile(v->us, rounds, 0.5), quantile(ratios, rounds, 0.5), quantile(ratios, rounds, 0.25), quantile(ratios, rounds, 0.75), cpu_per_gb);
  }
  fflush(stdout);
}

static void compare(Rank *r, Test test, unsigned *seed) {
  for (int v = 0; v < variant_count; v++) check(r, &variants[v].ends[r->id], test);
  for (int round = 0; round < rounds; round++) {
    int order[MAX_LIST] = {0};
    for (int v = 0; v < variant_count; v++) {
      int place = rand_r(seed) % (v + 1);
      order[v] = order[place];
      order[place] = v;
    }
    for (int v = 0; v < variant_count; v++) {
      // The last variant's threads finish their work.
      usleep(REST_US);
      Variant *variant = &variants[order[v]];
      double began = now_us();
      Cost cost = take_turn(r, &variant->ends[r->id], test);
      if (r->id != 0) continue;
      variant->us[round] = cost.us, variant->cpu_us[round] = cost.cpu_us;
      if (turns) fprintf(turns, "%.0f %.0f %s %ld %s %ld\n", began, now_us(), NAMES[test.collective], test.size, variant->name, cost.count);
    }
  }
  if (r->id == 0) report(test);
  pthread_barrier_wait(&both);
}

static void *run(void *arg) {
  Rank *r = arg;
  OK(pthread_setname_np(pthread_self(), "launcher"));
  if (cpu_count) pin(0, cpus[r->id]);
  OK(pthread_getcpuclockid(pthread_self(), &r->clock));
  pthread_barrier_wait(&both);
  unsigned seed = 1;  // The same in both ranks, so that they agree on the order.
  for (int c = 0; c < collective_count; c++)
    for (int s = 0; s < size_count; s++) compare(r, (Test){collectives[c], sizes[s]}, &seed);
  for (Variant *v = variants; v < variants + variant_count; v++)
    if (v->ends->lib) OK(NCCL(&v->ends[r->id], ncclCommDestroy)(v->ends[r->id].comm));
  return NULL;
}

int main(int argc, char **argv) {
  int is_valid = 1;
  for (int option; (option = getopt(argc, argv, "r:s:c:p:k:")) != -1;) {
    if (option == 'r') rounds = atoi(optarg);
    else if (option == 's') size_count = parse_list(optarg, sizes);
    else if (option == 'c') is_valid &= (collective_count = parse_collectives(optarg)) > 0;
    else if (option == 'p') is_valid &= (cpu_count = parse_list(optarg, cpus)) == 4;
    else if (option == 'k') kept = optarg;
    else is_valid = 0;
  }
  variant_count = argc - optind - 1;
  for (int s = 0; s < size_count; s++) is_valid &= sizes[s] >= 8 && sizes[s] % 8 == 0 && sizes[s] <= MAX_BYTES;
  if (!is_valid || variant_count < 1 || variant_count > MAX_LIST || rounds < 1 || rounds > MAX_ROUNDS) {
    fprintf(stderr, "usage: %s [-r ROUNDS] [-s SIZE,...] [-c COLLECTIVE,...] [-p CPU,CPU,CPU,CPU] [-k FOLDER] LIBNCCL 'NAME VAR=VALUE ...' ...\n"
            "with up to %d rounds, %d variants, and sizes that are multiples of 8 up to %d bytes\n", argv[0], MAX_ROUNDS, MAX_LIST, MAX_BYTES);
    return 2;
  }
  if (kept) {
    char *path;
    OK(asprintf(&path, "%s/turns", kept) < 0);
    if (!(turns = fopen(path, "w"))) return perror(path), 2;
  }
  alarm(60 + variant_count * (30 + collective_count * size_count * rounds / 4));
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
    for (End *end = v->ends; end < v->ends + 2 && end->lib; end++) OK(NCCL(end, ncclCommDestroy)(end->solo));
  puts("exact");
  return 0;
}

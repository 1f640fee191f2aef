// The floor of nccl_compare.c: a collective's bytes over plain sockets on loopback, with no GPU,
// no protocol and no waiting of one thread for another. It needs that file's OK and now_us.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>

// NCCL's defaults between two hosts: two channels, each with a buffer of 4 MiB for each direction.
enum { FLOOR_BUFFER = 8 << 20, FLOOR_MIN_SHARE = 32 << 10, FLOOR_MAX_LANES = 8 };
// On loopback this keeps what is under way in the cache.
enum { FLOOR_SEND_BUFFER = 512 << 10 };

// One thread's socket, and its part of the buffers.
typedef struct { int socket; char *out, *in; long room, bytes, steps; cpu_set_t cpu; pthread_t thread; } Lane;
typedef struct { Lane lanes[FLOOR_MAX_LANES]; int count; } Floor;

// The allowed CPU that is `share` of the way through them. Left to the scheduler, new threads would
// spend much of a turn on their parent's.
static cpu_set_t floor_cpu(double share) {
  cpu_set_t allowed, one;
  OK(sched_getaffinity(0, sizeof allowed, &allowed));
  CPU_ZERO(&one);
  for (int cpu = 0, left = share * CPU_COUNT(&allowed); left >= 0; cpu++)
    if (CPU_ISSET(cpu, &allowed) && left-- == 0) CPU_SET(cpu, &one);
  return one;
}

static void floor_connect(Floor *floors[2], int lanes) {
  OK(lanes < 1 || lanes > FLOOR_MAX_LANES);
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  OK(bind(listener, (struct sockaddr *)&address, length) || listen(listener, 1));
  OK(getsockname(listener, (struct sockaddr *)&address, &length));
  for (int i = 0; i < lanes; i++) {
    Lane *ends[2] = {&floors[0]->lanes[i], &floors[1]->lanes[i]};
    OK(connect(ends[0]->socket = socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&address, length));
    ends[1]->socket = accept(listener, NULL, NULL);
    for (int rank = 0; rank < 2; rank++) {
      Lane *lane = ends[rank];
      OK(setsockopt(lane->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
      OK(setsockopt(lane->socket, SOL_SOCKET, SO_SNDBUF, &(int){FLOOR_SEND_BUFFER}, sizeof(int)));
      lane->cpu = floor_cpu((2. * i + rank) / (2 * lanes));
      lane->room = FLOOR_BUFFER / lanes;
      OK(cudaMallocHost((void **)&lane->out, lane->room) || cudaMallocHost((void **)&lane->in, lane->room));
      floors[rank]->count = lanes;
    }
  }
  close(listener);
}

// Moves what it can of a step that ends at `end`, and returns the new position.
static long floor_move(Lane *lane, int is_send, long at, long end) {
  long offset = at % lane->room, most = MIN(MIN(end - at, lane->room - offset), 1 << 20);
  if (!most) return at;
  long moved = is_send ? send(lane->socket, lane->out + offset, most, MSG_DONTWAIT)
                       : recv(lane->socket, lane->in + offset, most, MSG_DONTWAIT);
  OK(moved == 0 || (moved < 0 && errno != EAGAIN));
  return at + MAX(moved, 0);
}

static void *floor_lane(void *arg) {
  Lane *lane = arg;
  OK(pthread_setname_np(pthread_self(), "floor"));
  for (long step = 1, sent = 0, received = 0; step <= lane->steps; step++) {
    for (long end = step * lane->bytes; sent < end || received < end;) {
      sent = floor_move(lane, 1, sent, end);
      received = floor_move(lane, 0, received, end);
    }
  }
  return NULL;
}

// The time of `steps` exchanges, one after the other, of `bytes` in each direction.
static double floor_time(Floor *floor, long bytes, long steps) {
  int lanes = MAX(1, MIN(floor->count, bytes / FLOOR_MIN_SHARE));
  pthread_attr_t attributes;
  OK(pthread_attr_init(&attributes));
  double start = now_us();
  for (Lane *lane = floor->lanes; lane < floor->lanes + lanes; lane++) {
    lane->bytes = bytes / lanes, lane->steps = steps;
    OK(pthread_attr_setaffinity_np(&attributes, sizeof lane->cpu, &lane->cpu));
    OK(pthread_create(&lane->thread, &attributes, floor_lane, lane));
  }
  for (int i = 0; i < lanes; i++) pthread_join(floor->lanes[i].thread, NULL);
  pthread_attr_destroy(&attributes);
  return now_us() - start;
}

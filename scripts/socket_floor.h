// The floor of nccl_compare.c: a collective's bytes over plain sockets on loopback, with no GPU,
// no protocol and no waiting of one thread for another. It needs that file's OK and now_us.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>

// NCCL's defaults between two hosts: two channels, each with a buffer of 4 MiB for each direction.
enum { FLOOR_BUFFER = 8 << 20, FLOOR_MIN_SHARE = 32 << 10, FLOOR_MAX_LANES = 8 };

// One thread's socket, and its part of the buffers.
typedef struct { int socket; char *out, *in; long room, bytes, steps; pthread_t thread; } Lane;
typedef struct { Lane lanes[FLOOR_MAX_LANES]; int count; } Floor;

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
  // A pinned caller's threads would share its CPU.
  cpu_set_t anywhere;
  pthread_attr_t attributes;
  OK(sched_getaffinity(getpid(), sizeof anywhere, &anywhere) || pthread_attr_init(&attributes));
  OK(pthread_attr_setaffinity_np(&attributes, sizeof anywhere, &anywhere));
  double start = now_us();
  for (Lane *lane = floor->lanes; lane < floor->lanes + lanes; lane++) {
    lane->bytes = bytes / lanes, lane->steps = steps;
    OK(pthread_create(&lane->thread, &attributes, floor_lane, lane));
  }
  for (int i = 0; i < lanes; i++) pthread_join(floor->lanes[i].thread, NULL);
  pthread_attr_destroy(&attributes);
  return now_us() - start;
}

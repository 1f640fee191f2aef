/*
 * The interface of a fabtrace sink library. See docs/tasks/write-a-sink.md.
 *
 * Generated from the event table by `BLESS=1 cargo test -p fabtrace-sink`. Do not edit.
 *
 * Later releases add events, fields and named values without changing the version. A library
 * keeps working with them if it passes over kinds and values that it does not know. Under an
 * earlier release, the fields that did not exist yet are zero.
 */
#ifndef FABTRACE_SINK_H
#define FABTRACE_SINK_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FABTRACE_SINK_VERSION 1

struct fabtrace_record;

/*
 * A library defines one of these, called `fabtrace_sink`. Only `version` and `record` are required.
 *
 * The calls for one state never overlap and never hold up traffic. Those that return text return
 * NULL on success, or else say why they failed: the text is copied into a warning before the next
 * call, and the sink is switched off.
 */
struct fabtrace_sink {
    /* FABTRACE_SINK_VERSION. */
    uint32_t version;
    /* Called each time the sink is switched on. May set `*state`, which starts as NULL. */
    const char *(*open)(void **state);
    /* Asked once for each kind, after `open`. Without it every kind is delivered. */
    bool (*wants)(void *state, uint32_t kind);
    /* Takes a record, which is valid until it returns. */
    const char *(*record)(void *state, const struct fabtrace_record *record);
    /* Makes what was recorded visible. Called several times a second, and before `close`. */
    const char *(*flush)(void *state);
    /* The last call after a successful `open`: the sink failed or is off, or the process exits. */
    void (*close)(void *state);
};

extern __attribute__((visibility("default"))) const struct fabtrace_sink fabtrace_sink;

enum fabtrace_kind {
    FABTRACE_PROCESS = 0,
    FABTRACE_RAIL = 1,
    FABTRACE_CONN_OPEN = 2,
    FABTRACE_CONN_CLOSE = 3,
    FABTRACE_REGISTER = 4,
    FABTRACE_DEREGISTER = 5,
    FABTRACE_SEND_START = 6,
    FABTRACE_SEND_COMPLETE = 7,
    FABTRACE_RECV_START = 8,
    FABTRACE_RECV_COMPLETE = 9,
    FABTRACE_EAGER_SEND_START = 10,
    FABTRACE_EAGER_SEND_COMPLETE = 11,
    FABTRACE_EAGER_RECV = 12,
    FABTRACE_CTRL_WRITE_START = 13,
    FABTRACE_CTRL_WRITE_COMPLETE = 14,
    FABTRACE_CTRL_RECV = 15,
    FABTRACE_WRITE_SEGMENT_START = 16,
    FABTRACE_WRITE_SEGMENT_COMPLETE = 17,
    FABTRACE_RECV_SEGMENT_COMPLETE = 18,
    FABTRACE_FLUSH_START = 19,
    FABTRACE_FLUSH_COMPLETE = 20,
    FABTRACE_WAIT_START = 21,
    FABTRACE_WAIT_COMPLETE = 22,
    FABTRACE_POLL_GAP = 23,
    FABTRACE_STALL = 24,
    FABTRACE_ERROR = 25,
    FABTRACE_DROPPED = 26,
    FABTRACE_COMM_OPEN = 27,
    FABTRACE_COMM_CLOSE = 28,
    FABTRACE_OP_START = 29,
    FABTRACE_OP_COMPLETE = 30,
    FABTRACE_CALL_START = 31,
    FABTRACE_PROXY_OP_START = 32,
    FABTRACE_PROXY_STEP_START = 33,
    FABTRACE_PROXY_STEP_STATE = 34,
    FABTRACE_NET_PLUGIN_START = 35,
    FABTRACE_SPAN_COMPLETE = 36,
    FABTRACE_KERNEL_CHANNEL = 37,
    FABTRACE_OP_BEGIN = 38,
    FABTRACE_PROXY_OP_STEPS = 39,
    FABTRACE_CALL_STALL = 40,
    FABTRACE_RAIL_LOST = 41,
    FABTRACE_RAIL_FENCED = 42,
    FABTRACE_RAIL_RESENT = 43,
    FABTRACE_RAIL_RESTORED = 44,
    FABTRACE_RAIL_REWEIGHTED = 45,
};

/* Which way data moves, seen from this process. */
enum fabtrace_direction {
    FABTRACE_DIRECTION_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_DIRECTION_SEND = 1, /* Outwards. */
    FABTRACE_DIRECTION_RECV = 2, /* Inwards. */
};

/* How a message travelled. */
enum fabtrace_path {
    FABTRACE_PATH_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_PATH_EAGER = 1, /* Copied through a packet, without waiting for the receiver. */
    FABTRACE_PATH_WRITE = 2, /* Written straight into the receiver's buffer. */
};

/* How something ended. */
enum fabtrace_outcome {
    FABTRACE_OUTCOME_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_OUTCOME_OK = 1, /* It did what was asked. */
    FABTRACE_OUTCOME_FAILED = 2, /* An error ended it. */
    FABTRACE_OUTCOME_ABORTED = 3, /* Its owner closed it first. */
    FABTRACE_OUTCOME_UNFINISHED = 4, /* Its end was never seen. */
};

/* What a request, a connect or an accept waits for. */
enum fabtrace_wait_for {
    FABTRACE_WAIT_FOR_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_WAIT_FOR_CONTROL = 1, /* The peer's control message: it has not posted the receive. */
    FABTRACE_WAIT_FOR_BACK_PRESSURE = 2, /* Room in the fabric's queue, or credits. */
    FABTRACE_WAIT_FOR_DATA = 3, /* The peer's data: it has not sent, or nothing has arrived. */
    FABTRACE_WAIT_FOR_WIRE = 4, /* The fabric, to finish what is under way. */
    FABTRACE_WAIT_FOR_CONNECT = 5, /* The peer, to make a connection: to dial a listener, or to answer a connect. */
};

/* Why a connection failed. */
enum fabtrace_fault {
    FABTRACE_FAULT_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_FAULT_PEER_DIED = 1, /* The peer's process ended. */
    FABTRACE_FAULT_PEER_UNREACHABLE = 2, /* The peer's host stopped answering. */
    FABTRACE_FAULT_PEER_CLOSED = 3, /* The peer closed or failed its end while ours had work open. */
    FABTRACE_FAULT_RAIL_DEAD = 4, /* The peer runs, but one rail delivers nothing to it. */
    FABTRACE_FAULT_OVERSIZE = 5, /* A send was larger than its receive. */
    FABTRACE_FAULT_PROTOCOL = 6, /* The peer sent something that the protocol does not allow. */
    FABTRACE_FAULT_FABRIC = 7, /* The provider reported an error. */
    FABTRACE_FAULT_ABORTED = 8, /* This process gave the connection up with work open. */
    FABTRACE_FAULT_CANNOT_CONNECT = 9, /* A dial was refused, or cannot reach the peer's address. The peer may well be running. */
    FABTRACE_FAULT_MTU = 10, /* A rail has delivered small messages and no large one, as when a hop's MTU is too small. */
    FABTRACE_FAULT_EXHAUSTED = 11, /* This process has run out of file descriptors. */
};

/* Where a buffer lives. */
enum fabtrace_memory {
    FABTRACE_MEMORY_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_MEMORY_HOST = 1, /* In host memory. */
    FABTRACE_MEMORY_CUDA = 2, /* In GPU memory. */
};

/* A NCCL function, spelled as NCCL does. */
enum fabtrace_func {
    FABTRACE_FUNC_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_FUNC_ALL_REDUCE = 1, /* `ncclAllReduce`. */
    FABTRACE_FUNC_ALL_GATHER = 2, /* `ncclAllGather`. */
    FABTRACE_FUNC_REDUCE_SCATTER = 3, /* `ncclReduceScatter`. */
    FABTRACE_FUNC_BROADCAST = 4, /* `ncclBroadcast`. */
    FABTRACE_FUNC_REDUCE = 5, /* `ncclReduce`. */
    FABTRACE_FUNC_ALLTO_ALL = 6, /* `ncclAlltoAll`. */
    FABTRACE_FUNC_SCATTER = 7, /* `ncclScatter`. */
    FABTRACE_FUNC_GATHER = 8, /* `ncclGather`. */
    FABTRACE_FUNC_SEND = 9, /* `ncclSend`. */
    FABTRACE_FUNC_RECV = 10, /* `ncclRecv`. */
};

/* Which of NCCL's activities a span covers. */
enum fabtrace_span_kind {
    FABTRACE_SPAN_KIND_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_SPAN_KIND_GROUP = 1, /* A group of operations that are launched together. */
    FABTRACE_SPAN_KIND_GROUP_API = 2, /* From `ncclGroupStart` to `ncclGroupEnd`. */
    FABTRACE_SPAN_KIND_COLL_API = 3, /* A call of a collective function. */
    FABTRACE_SPAN_KIND_P2P_API = 4, /* A call of `ncclSend` or `ncclRecv`. */
    FABTRACE_SPAN_KIND_KERNEL_LAUNCH = 5, /* The launch of a kernel. */
    FABTRACE_SPAN_KIND_PROXY_OP = 6, /* The proxy's work for one operation, channel and direction. */
    FABTRACE_SPAN_KIND_PROXY_STEP = 7, /* One transfer of a proxy operation. */
    FABTRACE_SPAN_KIND_NET_PLUGIN = 8, /* A network transport's work for one step. */
};

/* What a proxy step waits for. */
enum fabtrace_step_state {
    FABTRACE_STEP_STATE_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_STEP_STATE_SEND_GPU_WAIT = 1, /* The GPU, to produce the data. */
    FABTRACE_STEP_STATE_SEND_PEER_WAIT = 2, /* The transport, to accept the send. */
    FABTRACE_STEP_STATE_SEND_WAIT = 3, /* The transport, to finish the send. */
    FABTRACE_STEP_STATE_RECV_WAIT = 4, /* The transport, to finish the receive. */
    FABTRACE_STEP_STATE_RECV_FLUSH_WAIT = 5, /* The flush. */
    FABTRACE_STEP_STATE_RECV_GPU_WAIT = 6, /* The GPU, to consume the data. */
};

/* What shows that a kernel has begun. */
enum fabtrace_sign {
    FABTRACE_SIGN_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_SIGN_KERNEL = 1, /* The GPU's own report of a kernel channel. */
    FABTRACE_SIGN_FIRST_SEND = 2, /* Data to send that needs nothing from any other rank. */
    FABTRACE_SIGN_ASSUMED = 3, /* Nothing will. The time is that of the enqueue, and the kernel may begin much later. */
};

/* Whose network event NCCL passed on. */
enum fabtrace_transport {
    FABTRACE_TRANSPORT_UNKNOWN = 0, /* Not known, or added by a later release. */
    FABTRACE_TRANSPORT_FABTRACE = 1, /* Ours. */
    FABTRACE_TRANSPORT_IB = 2, /* NCCL's InfiniBand transport. */
    FABTRACE_TRANSPORT_SOCKET = 3, /* NCCL's socket transport. */
};

/* Identity: the process that the other events come from. */
struct fabtrace_process {
    uint64_t process; /* A random id, unique across hosts and runs. */
    uint64_t pid; /* The process id. */
    int64_t rank; /* The rank that the launcher gave it; -1 if none. */
    char host[72]; /* The host name. */
    char job[48]; /* The launcher's job id; empty if none. */
    char version[16]; /* The release of fabtrace. */
    uint64_t ranks; /* How many ranks the launcher started; 0 if it does not say. */
};

/* Identity: one rail of a device. */
struct fabtrace_rail {
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t speed_mbps; /* Its link speed in Mbit/s. */
    char name[32]; /* The NIC or interface. */
    char provider[32]; /* The libfabric provider. */
};

/* Identity: one end of a connection is ready. */
struct fabtrace_conn_open {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t direction; /* enum fabtrace_direction. Whether this end sends or receives. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rails; /* How many rails it uses. */
    uint64_t peer_process; /* The peer's `process` id. */
    uint64_t peer_pid; /* The peer's process id. */
    int64_t peer_rank; /* The rank that the launcher gave the peer; -1 if none. */
    uint64_t peer_dev; /* The peer's device. */
    char peer_host[72]; /* The peer's host name. */
};

/* One end of a connection is closed. */
struct fabtrace_conn_close {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t direction; /* enum fabtrace_direction. Whether this end sent or received. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* Memory was registered. */
struct fabtrace_register {
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t bytes; /* Its size. */
    uint64_t memory; /* enum fabtrace_memory. Where it lives. */
    uint64_t cached; /* 0 or 1. Whether an open registration already covered it. */
};

/* Memory was deregistered. */
struct fabtrace_deregister {
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t bytes; /* Its size. */
    uint64_t memory; /* enum fabtrace_memory. Where it lives. */
};

/* A send was accepted. */
struct fabtrace_send_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t bytes; /* The size of the message. */
};

/* A send ended. */
struct fabtrace_send_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t bytes; /* Payload sent; 0 unless the outcome is `ok`. */
    uint64_t path; /* enum fabtrace_path. How it travelled. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* A receive buffer was posted. A grouped receive gives one event per buffer. */
struct fabtrace_recv_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t bytes; /* The size of the buffer. */
};

/* The receive into one buffer ended. */
struct fabtrace_recv_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t bytes; /* Payload received; 0 unless the outcome is `ok`. */
    uint64_t path; /* enum fabtrace_path. How it travelled. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* A message was put in a packet. */
struct fabtrace_eager_send_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the message. */
};

/* The packet of an eager message has left. */
struct fabtrace_eager_send_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* An eager message arrived, perhaps before its `recv_start`. */
struct fabtrace_eager_recv {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the message. */
};

/* The receiver began to send a buffer's control message, unless it expects an eager message. */
struct fabtrace_ctrl_write_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the buffer. */
};

/* The control message has left, or its receive ended first. */
struct fabtrace_ctrl_write_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* A control message reached the sender, perhaps before `send_start` or after `send_complete`. */
struct fabtrace_ctrl_recv {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the buffer. */
};

/* A segment is being handed to the fabric. A message has at most one at a time on each rail. */
struct fabtrace_write_segment_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the segment. */
};

/* The fabric is done with a segment's source. On tcp the peer may not have it yet. If its rail is lost, it may fail and start again. */
struct fabtrace_write_segment_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the segment. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* A segment landed in the receive buffer. After the loss of a rail, the same bytes may land twice. */
struct fabtrace_recv_segment_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t bytes; /* The size of the segment. */
};

/* The reads that make received data visible to the GPU began, one on every rail. */
struct fabtrace_flush_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t flush; /* How many flushes came before it on this connection. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rails; /* How many rails it covers. */
};

/* A flush ended. */
struct fabtrace_flush_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t flush; /* As in `flush_start`. */
    uint64_t outcome; /* enum fabtrace_outcome. How it ended. */
};

/* A send began to wait. It has one wait at a time, however often it retries. */
struct fabtrace_wait_start {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t reason; /* enum fabtrace_wait_for. `control` or `back_pressure`. */
};

/* A send stopped waiting, or a connect or accept that had stalled has succeeded. */
struct fabtrace_wait_complete {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t msg; /* The message: its tag times 2^40, plus how many with that tag came before it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t reason; /* enum fabtrace_wait_for. As in `wait_start`; or `connect`, with the `conn` and `msg` of its `stall`. */
};

/* The host had requests open, and has just polled after more than a millisecond away. */
struct fabtrace_poll_gap {
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t duration_ns; /* How long it was away. */
};

/* A connect, an accept or a connection's oldest request has waited too long. Each is reported once. */
struct fabtrace_stall {
    uint64_t conn; /* The connection, which has no `conn_open` yet in a connect; 0 in an accept that no peer has reached. */
    uint64_t msg; /* The message; in an accept, a number for its listener; 0 in a connect. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t direction; /* enum fabtrace_direction. Whether it is a send or a connect, or a receive or an accept. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail of its first unfinished segment, or else that of its control traffic. */
    uint64_t reason; /* enum fabtrace_wait_for. What it waits for. */
    uint64_t age_ns; /* How long it has been open. */
    uint64_t peer_process; /* The peer's `process` id; 0 if the peer is not known. */
    uint64_t peer_pid; /* The peer's process id; 0 if not known. */
    int64_t peer_rank; /* The rank that the launcher gave the peer; -1 if none or not known. */
    char peer_host[72]; /* The peer's host name; empty if not known. */
};

/* A connection failed, for good. A connect that fails has had no `conn_open`. */
struct fabtrace_error {
    uint64_t conn; /* The connection, by an id that both ends share. */
    uint64_t direction; /* enum fabtrace_direction. Whether this end sends or receives. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail at fault, or else that of its control traffic. */
    uint64_t fault; /* enum fabtrace_fault. Why. */
    char message[240]; /* The line that was logged. */
    uint64_t peer_process; /* The peer's `process` id; 0 if the peer is not known. */
    uint64_t peer_pid; /* The peer's process id; 0 if not known. */
    int64_t peer_rank; /* The rank that the launcher gave the peer; -1 if none or not known. */
    char peer_host[72]; /* The peer's host name; empty if not known. */
};

/* This sink missed events, because its queue was full. */
struct fabtrace_dropped {
    uint64_t count; /* How many, since the last such event. */
};

/* Identity: this process joined a communicator. */
struct fabtrace_comm_open {
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    int64_t rank; /* This process's rank in the communicator. */
    uint64_t ranks; /* How many ranks it has. */
    uint64_t nodes; /* How many hosts it spans. */
    char name[64]; /* The name that the application gave it. */
    char gpu[48]; /* The UUID of this rank's GPU; empty if not known. */
};

/* This process left a communicator. */
struct fabtrace_comm_close {
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    int64_t rank; /* This process's rank in the communicator. */
};

/* NCCL began to enqueue a collective or P2p operation. */
struct fabtrace_op_start {
    uint64_t op; /* An id for it, unique on its host and never 0. */
    uint64_t parent; /* The enclosing span or operation; 0 if there is none or it is not known. */
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    int64_t rank; /* This process's rank in the communicator. */
    uint64_t func; /* enum fabtrace_func. The function. */
    uint64_t seq; /* How many of this function came before it on the communicator; for P2p, with this peer. */
    uint64_t count; /* The element count. */
    uint64_t bytes; /* The count times the size of the datatype: one rank's share for AllGather and ReduceScatter. */
    int64_t peer; /* The peer of a P2p operation, or the root of a collective. */
    uint64_t channels; /* How many channels it uses. */
    uint64_t graph; /* 0 or 1. Whether it belongs to a CUDA graph, whose replays may repeat `seq`. */
    char datatype[24]; /* The datatype, as NCCL spells it. */
    char algorithm[16]; /* The algorithm; empty for P2p. */
    char protocol[8]; /* The protocol; empty for P2p. */
    uint64_t launch; /* Counts the communicator's kernels from 1. They run in this order, each with one or more operations. */
    uint64_t numbered; /* 0 or 1. Whether `seq` is sure to be the same on every rank. In a graph that takes kernel events. */
};

/* An operation's last child has ended. That is known only later, so the times are fields. */
struct fabtrace_op_complete {
    uint64_t op; /* As in `op_start`. */
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    int64_t rank; /* This process's rank in the communicator. */
    uint64_t ranks; /* How many ranks the communicator has. */
    uint64_t func; /* enum fabtrace_func. The function. */
    uint64_t seq; /* As in `op_start`. */
    uint64_t bytes; /* As in `op_start`. */
    uint64_t start_ns; /* The time of `op_start`. */
    uint64_t active_ns; /* When its first child left the proxy's queue or began on the GPU; `start_ns` if it had none. */
    uint64_t end_ns; /* When its last child ended; when it was enqueued if it had none. */
    uint64_t children; /* How many proxy operations and kernel channels it had. With none, its real end is not known. */
    uint64_t gpu_wait_ns; /* How long its first send waited for nothing but the GPU. */
    uint64_t outcome; /* enum fabtrace_outcome. `ok` or `unfinished`. */
};

/* A group, an API call or a kernel launch began. */
struct fabtrace_call_start {
    uint64_t span; /* An id for this span, unique on its host. */
    uint64_t parent; /* The enclosing span or operation; 0 if there is none or it is not known. */
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    uint64_t kind; /* enum fabtrace_span_kind. Which of them. */
    uint64_t func; /* enum fabtrace_func. The function of an API call. */
    uint64_t count; /* The element count of an API call. */
    uint64_t graph; /* 0 or 1. Whether it is being captured into a CUDA graph. */
};

/* The proxy began its work for one channel and direction of an operation. */
struct fabtrace_proxy_op_start {
    uint64_t span; /* An id for this span, unique on its host. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t origin_pid; /* The process that enqueued the operation: another one under PXN. */
    uint64_t direction; /* enum fabtrace_direction. Whether it sends or receives. */
    uint64_t channel; /* The channel. */
    int64_t peer; /* The peer's rank. */
    uint64_t steps; /* How many steps NCCL planned. */
    uint64_t chunk_bytes; /* The size of a chunk. */
};

/* The proxy began one transfer. */
struct fabtrace_proxy_step_start {
    uint64_t span; /* An id for this span, unique on its host. */
    uint64_t parent; /* The enclosing span or operation; 0 if there is none or it is not known. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t direction; /* enum fabtrace_direction. Whether it sends or receives. */
    uint64_t step; /* Its number within the proxy operation. */
};

/* A proxy step began to wait for something else. */
struct fabtrace_proxy_step_state {
    uint64_t span; /* As in `proxy_step_start`. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t state; /* enum fabtrace_step_state. What it waits for now. */
    uint64_t bytes; /* The size of the transfer in `send_wait` and `recv_flush_wait`; otherwise 0. */
};

/* A network transport began its work for one step. */
struct fabtrace_net_plugin_start {
    uint64_t span; /* An id for this span, unique on its host. */
    uint64_t parent; /* The enclosing span or operation; 0 if there is none or it is not known. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t transport; /* enum fabtrace_transport. Whose event it is. */
    uint64_t direction; /* enum fabtrace_direction. Whether it sends or receives. */
    uint64_t conn; /* Our connection, the queue pair number or the socket. */
    uint64_t msg; /* Our message, or the work request id. */
    uint64_t bytes; /* The size of the message or buffer. */
};

/* A call, proxy operation, proxy step or network transport span ended. */
struct fabtrace_span_complete {
    uint64_t span; /* As in the event that started it. */
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t kind; /* enum fabtrace_span_kind. What it covered. */
    uint64_t outcome; /* enum fabtrace_outcome. `ok` or `unfinished`. */
};

/* One channel of a kernel ran. NCCL reports that late, so the times are fields. */
struct fabtrace_kernel_channel {
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t channel; /* The channel. */
    uint64_t start_ns; /* When it began, in host time. */
    uint64_t end_ns; /* When it ended, in host time. */
    uint64_t gpu_start_ns; /* When it began, on the GPU's clock. */
    uint64_t gpu_end_ns; /* When it ended, on the GPU's clock. */
    uint64_t outcome; /* enum fabtrace_outcome. `ok` or `unfinished`. */
};

/* An operation's kernel began. Until then it was waiting for earlier work on its GPU. */
struct fabtrace_op_begin {
    uint64_t op; /* As in `op_start`. */
    uint64_t begin_ns; /* When it began, in host time. */
    uint64_t sign; /* enum fabtrace_sign. How that is known. */
};

/* The steps of a proxy operation, summed: at its end, and up to five times a second before that. */
struct fabtrace_proxy_op_steps {
    uint64_t op; /* The collective or P2p operation, as in `op_start`; 0 if not known. */
    uint64_t direction; /* enum fabtrace_direction. Whether it sends or receives. */
    uint64_t channel; /* The channel. */
    int64_t peer; /* The peer's rank. */
    uint64_t steps; /* How many steps NCCL planned. */
    uint64_t ready; /* How many have had their data ready to send, or their buffer posted. */
    uint64_t done; /* How many the transport has finished. */
    uint64_t bytes; /* Payload that the transport has accepted to send, or has received. */
    uint64_t ready_ns; /* When the latest step became ready; 0 if none has. */
    uint64_t done_ns; /* When the latest step was finished; 0 if none was. */
    uint64_t peer_wait_ns; /* How long the transport held no step and would not accept the next. */
    uint64_t wire_ns; /* How long the transport held at least one step. */
    uint64_t outcome; /* enum fabtrace_outcome. `ok` at its end, and `unfinished` before that. */
};

/* A call has not been enqueued after 0.3 s, as when NCCL waits to connect to a peer; or that is over. */
struct fabtrace_call_stall {
    uint64_t comm; /* The communicator, by an id that all its ranks share. */
    int64_t rank; /* This process's rank in the communicator. */
    uint64_t func; /* enum fabtrace_func. The function: the first one, in a group. */
    uint64_t count; /* The element count. */
    uint64_t age_ns; /* How long ago it was called. */
    uint64_t over; /* 0 or 1. Whether it has now been enqueued, or has returned. */
};

/* Identity: a link has stopped using a rail that failed. Both ends say so. */
struct fabtrace_rail_lost {
    uint64_t link; /* The link between two processes' devices, by an id that both ends share. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t fault; /* enum fabtrace_fault. How the rail failed: `rail_dead`, `mtu` or `fabric`. */
    uint64_t rails; /* How many rails the link has. */
    uint64_t rails_left; /* How many of them it still uses. */
    uint64_t peer_process; /* The peer's `process` id. */
    uint64_t peer_pid; /* The peer's process id. */
    int64_t peer_rank; /* The rank that the launcher gave the peer; -1 if none. */
    uint64_t peer_dev; /* The peer's device. */
    char peer_host[72]; /* The peer's host name. */
};

/* Nothing that a link sent on a lost rail can arrive any more, so it may be sent again. */
struct fabtrace_rail_fenced {
    uint64_t link; /* The link between two processes' devices, by an id that both ends share. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t duration_ns; /* How long the two ends took to make sure of that. */
};

/* A segment, or a link's packets, did not arrive and are sent again. */
struct fabtrace_rail_resent {
    uint64_t link; /* The link between two processes' devices, by an id that both ends share. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail that they were first sent on. */
    uint64_t bytes; /* Their size. */
};

/* What a `rail_lost` began is over. */
struct fabtrace_rail_restored {
    uint64_t link; /* The link between two processes' devices, by an id that both ends share. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t duration_ns; /* How long the link did without the rail. */
    uint64_t outcome; /* enum fabtrace_outcome. `ok` if the rail is in use again; `unfinished` if the link's last connection ended first. */
};

/* Identity: a sender has changed the share of each message that it gives a rail. */
struct fabtrace_rail_reweighted {
    uint64_t link; /* The link between two processes' devices, by an id that both ends share. */
    uint64_t dev; /* The device, as NCCL numbers it. */
    uint64_t rail; /* The rail within the device. */
    uint64_t rails; /* How many rails share the messages. Each has one of these events at a change. */
    uint64_t share_permille; /* The rail's share in thousandths; 0 once the shares are equal again. */
    uint64_t gain_percent; /* The link's measured speed, where 100 is its speed with equal shares. */
    uint64_t peer_process; /* The peer's `process` id. */
    uint64_t peer_pid; /* The peer's process id. */
    int64_t peer_rank; /* The rank that the launcher gave the peer; -1 if none. */
    uint64_t peer_dev; /* The peer's device. */
    char peer_host[72]; /* The peer's host name. */
};

/* An event, with when and where it happened. Text fields are UTF-8 and end with a NUL. */
struct fabtrace_record {
    /* Nanoseconds since 1970, on a clock that was set when the plugin loaded and never steps. */
    uint64_t time_ns;
    /* The part of the process that emitted it. Records of one source arrive in order. */
    uint32_t source;
    /* An `enum fabtrace_kind`, which says which member of the union holds the event. */
    uint32_t kind;
    union {
        struct fabtrace_process process;
        struct fabtrace_rail rail;
        struct fabtrace_conn_open conn_open;
        struct fabtrace_conn_close conn_close;
        struct fabtrace_register register_;
        struct fabtrace_deregister deregister;
        struct fabtrace_send_start send_start;
        struct fabtrace_send_complete send_complete;
        struct fabtrace_recv_start recv_start;
        struct fabtrace_recv_complete recv_complete;
        struct fabtrace_eager_send_start eager_send_start;
        struct fabtrace_eager_send_complete eager_send_complete;
        struct fabtrace_eager_recv eager_recv;
        struct fabtrace_ctrl_write_start ctrl_write_start;
        struct fabtrace_ctrl_write_complete ctrl_write_complete;
        struct fabtrace_ctrl_recv ctrl_recv;
        struct fabtrace_write_segment_start write_segment_start;
        struct fabtrace_write_segment_complete write_segment_complete;
        struct fabtrace_recv_segment_complete recv_segment_complete;
        struct fabtrace_flush_start flush_start;
        struct fabtrace_flush_complete flush_complete;
        struct fabtrace_wait_start wait_start;
        struct fabtrace_wait_complete wait_complete;
        struct fabtrace_poll_gap poll_gap;
        struct fabtrace_stall stall;
        struct fabtrace_error error;
        struct fabtrace_dropped dropped;
        struct fabtrace_comm_open comm_open;
        struct fabtrace_comm_close comm_close;
        struct fabtrace_op_start op_start;
        struct fabtrace_op_complete op_complete;
        struct fabtrace_call_start call_start;
        struct fabtrace_proxy_op_start proxy_op_start;
        struct fabtrace_proxy_step_start proxy_step_start;
        struct fabtrace_proxy_step_state proxy_step_state;
        struct fabtrace_net_plugin_start net_plugin_start;
        struct fabtrace_span_complete span_complete;
        struct fabtrace_kernel_channel kernel_channel;
        struct fabtrace_op_begin op_begin;
        struct fabtrace_proxy_op_steps proxy_op_steps;
        struct fabtrace_call_stall call_stall;
        struct fabtrace_rail_lost rail_lost;
        struct fabtrace_rail_fenced rail_fenced;
        struct fabtrace_rail_resent rail_resent;
        struct fabtrace_rail_restored rail_restored;
        struct fabtrace_rail_reweighted rail_reweighted;
        uint64_t words[64];
    };
};

#ifdef __cplusplus
}
#endif

#endif

//! Every event, declared once.
//!
//! A message is named by `conn` and `msg`, which are the same at both of its ends. Each event that
//! starts something is followed by the one that ends it, from the same source and on errors too,
//! unless the process ends first. A sink started mid-job is first given the identity events that
//! still hold, and may see ends without their starts.
//!
//! Stored records stay readable because numbers are never reused and fields are only appended.

use crate::Text;
pub use crate::values::*;

macro_rules! about {
    (conn) => {
        "The connection, by an id that both ends share."
    };
    (msg) => {
        "The message: its tag times 2^40, plus how many with that tag came before it."
    };
    (op) => {
        "The collective or P2p operation, as in `op_start`; 0 if not known."
    };
    (dev) => {
        "The device, as NCCL numbers it."
    };
    (rail) => {
        "The rail within the device."
    };
    (link) => {
        "The link between two processes' devices, by an id that both ends share."
    };
    (outcome) => {
        "How it ended."
    };
    (comm) => {
        "The communicator, by an id that all its ranks share."
    };
    (rank) => {
        "This process's rank in the communicator."
    };
    (span) => {
        "An id for this span, unique on its host."
    };
    (parent) => {
        "The enclosing span or operation; 0 if there is none or it is not known."
    };
}

crate::declare::events! {
    /// Identity: the process that the other events come from.
    0 process Process {
        process: u64 = "A random id, unique across hosts and runs.",
        pid: u32 = "The process id.",
        rank: i32 = "The rank that the launcher gave it; -1 if none.",
        host: Text<72> = "The host name.",
        job: Text<48> = "The launcher's job id; empty if none.",
        version: Text<16> = "The release of fabtrace.",
        ranks: u32 = "How many ranks the launcher started; 0 if it does not say.",
    }
    /// Identity: one rail of a device.
    1 rail Rail {
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        speed_mbps: u32 = "Its link speed in Mbit/s.",
        name: Text<32> = "The NIC or interface.",
        provider: Text<32> = "The libfabric provider.",
    }
    /// Identity: one end of a connection is ready.
    2 conn_open ConnOpen {
        conn: u64 = about!(conn),
        direction: Direction = "Whether this end sends or receives.",
        dev: u32 = about!(dev),
        rails: u8 = "How many rails it uses.",
        peer_process: u64 = "The peer's `process` id.",
        peer_pid: u32 = "The peer's process id.",
        peer_rank: i32 = "The rank that the launcher gave the peer; -1 if none.",
        peer_dev: u32 = "The peer's device.",
        peer_host: Text<72> = "The peer's host name.",
    }
    /// One end of a connection is closed.
    3 conn_close ConnClose {
        conn: u64 = about!(conn),
        direction: Direction = "Whether this end sent or received.",
        outcome: Outcome = about!(outcome),
    }
    /// Memory was registered.
    4 register Register {
        dev: u32 = about!(dev),
        bytes: u64 = "Its size.",
        memory: Memory = "Where it lives.",
        cached: bool = "Whether an open registration already covered it.",
    }
    /// Memory was deregistered.
    5 deregister Deregister {
        dev: u32 = about!(dev),
        bytes: u64 = "Its size.",
        memory: Memory = "Where it lives.",
    }

    /// A send was accepted.
    6 send_start SendStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        bytes: u64 = "The size of the message.",
    }
    /// A send ended.
    7 send_complete SendComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        bytes: u64 = "Payload sent; 0 unless the outcome is `ok`.",
        path: Path = "How it travelled.",
        outcome: Outcome = about!(outcome),
    }
    /// A receive buffer was posted. A grouped receive gives one event per buffer.
    8 recv_start RecvStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        bytes: u64 = "The size of the buffer.",
    }
    /// The receive into one buffer ended.
    9 recv_complete RecvComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        bytes: u64 = "Payload received; 0 unless the outcome is `ok`.",
        path: Path = "How it travelled.",
        outcome: Outcome = about!(outcome),
    }
    /// A message was put in a packet.
    10 eager_send_start EagerSendStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the message.",
    }
    /// The packet of an eager message has left.
    11 eager_send_complete EagerSendComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        outcome: Outcome = about!(outcome),
    }
    /// An eager message arrived, perhaps before its `recv_start`.
    12 eager_recv EagerRecv {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the message.",
    }
    /// The receiver began to send a buffer's control message, unless it expects an eager message.
    13 ctrl_write_start CtrlWriteStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the buffer.",
    }
    /// The control message has left, or its receive ended first.
    14 ctrl_write_complete CtrlWriteComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        outcome: Outcome = about!(outcome),
    }
    /// A control message reached the sender, perhaps before `send_start` or after `send_complete`.
    15 ctrl_recv CtrlRecv {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the buffer.",
    }
    /// A segment is being handed to the fabric. A message has at most one at a time on each rail.
    16 write_segment_start WriteSegmentStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the segment.",
    }
    /// The fabric is done with a segment's source. On tcp the peer may not have it yet. If its rail is lost, it may fail and start again.
    17 write_segment_complete WriteSegmentComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the segment.",
        outcome: Outcome = about!(outcome),
    }
    /// A segment landed in the receive buffer. After the loss of a rail, the same bytes may land twice.
    18 recv_segment_complete RecvSegmentComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        bytes: u64 = "The size of the segment.",
    }
    /// The reads that make received data visible to the GPU began, one on every rail.
    19 flush_start FlushStart {
        conn: u64 = about!(conn),
        flush: u64 = "How many flushes came before it on this connection.",
        dev: u32 = about!(dev),
        rails: u8 = "How many rails it covers.",
    }
    /// A flush ended.
    20 flush_complete FlushComplete {
        conn: u64 = about!(conn),
        flush: u64 = "As in `flush_start`.",
        outcome: Outcome = about!(outcome),
    }
    /// A send began to wait. It has one wait at a time, however often it retries.
    21 wait_start WaitStart {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        reason: WaitFor = "`control` or `back_pressure`.",
    }
    /// A send stopped waiting, or a connect or accept that had stalled has succeeded.
    22 wait_complete WaitComplete {
        conn: u64 = about!(conn),
        msg: u64 = about!(msg),
        op: u64 = about!(op),
        reason: WaitFor = "As in `wait_start`; or `connect`, with the `conn` and `msg` of its `stall`.",
    }
    /// The host had requests open, and has just polled after more than a millisecond away.
    23 poll_gap PollGap {
        dev: u32 = about!(dev),
        duration_ns: u64 = "How long it was away.",
    }
    /// A connect, an accept or a connection's oldest request has waited too long. Each is reported once.
    24 stall Stall {
        conn: u64 = "The connection, which has no `conn_open` yet in a connect; 0 in an accept that no peer has reached.",
        msg: u64 = "The message; in an accept, a number for its listener; 0 in a connect.",
        op: u64 = about!(op),
        direction: Direction = "Whether it is a send or a connect, or a receive or an accept.",
        dev: u32 = about!(dev),
        rail: u8 = "The rail of its first unfinished segment, or else that of its control traffic.",
        reason: WaitFor = "What it waits for.",
        age_ns: u64 = "How long it has been open.",
        peer_process: u64 = "The peer's `process` id; 0 if the peer is not known.",
        peer_pid: u32 = "The peer's process id; 0 if not known.",
        peer_rank: i32 = "The rank that the launcher gave the peer; -1 if none or not known.",
        peer_host: Text<72> = "The peer's host name; empty if not known.",
    }
    /// A connection failed, for good. A connect that fails has had no `conn_open`.
    25 error Error {
        conn: u64 = about!(conn),
        direction: Direction = "Whether this end sends or receives.",
        dev: u32 = about!(dev),
        rail: u8 = "The rail at fault, or else that of its control traffic.",
        fault: Fault = "Why.",
        message: Text<240> = "The line that was logged.",
        peer_process: u64 = "The peer's `process` id; 0 if the peer is not known.",
        peer_pid: u32 = "The peer's process id; 0 if not known.",
        peer_rank: i32 = "The rank that the launcher gave the peer; -1 if none or not known.",
        peer_host: Text<72> = "The peer's host name; empty if not known.",
    }
    /// This sink missed events, because its queue was full.
    26 dropped Dropped {
        count: u64 = "How many, since the last such event.",
    }

    /// Identity: this process joined a communicator.
    27 comm_open CommOpen {
        comm: u64 = about!(comm),
        rank: i32 = about!(rank),
        ranks: u32 = "How many ranks it has.",
        nodes: u32 = "How many hosts it spans.",
        name: Text<64> = "The name that the application gave it.",
        gpu: Text<48> = "The UUID of this rank's GPU; empty if not known.",
    }
    /// This process left a communicator.
    28 comm_close CommClose {
        comm: u64 = about!(comm),
        rank: i32 = about!(rank),
    }
    /// NCCL began to enqueue a collective or P2p operation.
    29 op_start OpStart {
        op: u64 = "An id for it, unique on its host and never 0.",
        parent: u64 = about!(parent),
        comm: u64 = about!(comm),
        rank: i32 = about!(rank),
        func: Func = "The function.",
        seq: u64 = "How many of this function came before it on the communicator; for P2p, with this peer.",
        count: u64 = "The element count.",
        bytes: u64 = "The count times the size of the datatype: one rank's share for AllGather and ReduceScatter.",
        peer: i32 = "The peer of a P2p operation, or the root of a collective.",
        channels: u8 = "How many channels it uses.",
        graph: bool = "Whether it belongs to a CUDA graph, whose replays may repeat `seq`.",
        datatype: Text<24> = "The datatype, as NCCL spells it.",
        algorithm: Text<16> = "The algorithm; empty for P2p.",
        protocol: Text<8> = "The protocol; empty for P2p.",
        launch: u64 = "Counts the communicator's kernels from 1. They run in this order, each with one or more operations.",
        numbered: bool = "Whether `seq` is sure to be the same on every rank. In a graph that takes kernel events.",
    }
    /// An operation's last child has ended. That is known only later, so the times are fields.
    30 op_complete OpComplete {
        op: u64 = "As in `op_start`.",
        comm: u64 = about!(comm),
        rank: i32 = about!(rank),
        ranks: u32 = "How many ranks the communicator has.",
        func: Func = "The function.",
        seq: u64 = "As in `op_start`.",
        bytes: u64 = "As in `op_start`.",
        start_ns: u64 = "The time of `op_start`.",
        active_ns: u64 = "When its first child left the proxy's queue or began on the GPU; `start_ns` if it had none.",
        end_ns: u64 = "When its last child ended; when it was enqueued if it had none.",
        children: u32 = "How many proxy operations and kernel channels it had. With none, its real end is not known.",
        gpu_wait_ns: u64 = "How long its first send waited for nothing but the GPU.",
        outcome: Outcome = "`ok` or `unfinished`.",
    }
    /// A group, an API call or a kernel launch began.
    31 call_start CallStart {
        span: u64 = about!(span),
        parent: u64 = about!(parent),
        comm: u64 = about!(comm),
        kind: SpanKind = "Which of them.",
        func: Func = "The function of an API call.",
        count: u64 = "The element count of an API call.",
        graph: bool = "Whether it is being captured into a CUDA graph.",
    }
    /// The proxy began its work for one channel and direction of an operation.
    32 proxy_op_start ProxyOpStart {
        span: u64 = about!(span),
        op: u64 = about!(op),
        origin_pid: u32 = "The process that enqueued the operation: another one under PXN.",
        direction: Direction = "Whether it sends or receives.",
        channel: u8 = "The channel.",
        peer: i32 = "The peer's rank.",
        steps: u32 = "How many steps NCCL planned.",
        chunk_bytes: u32 = "The size of a chunk.",
    }
    /// The proxy began one transfer.
    33 proxy_step_start ProxyStepStart {
        span: u64 = about!(span),
        parent: u64 = about!(parent),
        op: u64 = about!(op),
        direction: Direction = "Whether it sends or receives.",
        step: u32 = "Its number within the proxy operation.",
    }
    /// A proxy step began to wait for something else.
    34 proxy_step_state ProxyStepState {
        span: u64 = "As in `proxy_step_start`.",
        op: u64 = about!(op),
        state: StepState = "What it waits for now.",
        bytes: u64 = "The size of the transfer in `send_wait` and `recv_flush_wait`; otherwise 0.",
    }
    /// A network transport began its work for one step.
    35 net_plugin_start NetPluginStart {
        span: u64 = about!(span),
        parent: u64 = about!(parent),
        op: u64 = about!(op),
        transport: Transport = "Whose event it is.",
        direction: Direction = "Whether it sends or receives.",
        conn: u64 = "Our connection, the queue pair number or the socket.",
        msg: u64 = "Our message, or the work request id.",
        bytes: u64 = "The size of the message or buffer.",
    }
    /// A call, proxy operation, proxy step or network transport span ended.
    36 span_complete SpanComplete {
        span: u64 = "As in the event that started it.",
        op: u64 = about!(op),
        kind: SpanKind = "What it covered.",
        outcome: Outcome = "`ok` or `unfinished`.",
    }
    /// One channel of a kernel ran. NCCL reports that late, so the times are fields.
    37 kernel_channel KernelChannel {
        op: u64 = about!(op),
        channel: u8 = "The channel.",
        start_ns: u64 = "When it began, in host time.",
        end_ns: u64 = "When it ended, in host time.",
        gpu_start_ns: u64 = "When it began, on the GPU's clock.",
        gpu_end_ns: u64 = "When it ended, on the GPU's clock.",
        outcome: Outcome = "`ok` or `unfinished`.",
    }
    /// An operation's kernel began. Until then it was waiting for earlier work on its GPU.
    38 op_begin OpBegin {
        op: u64 = "As in `op_start`.",
        begin_ns: u64 = "When it began, in host time.",
        sign: Sign = "How that is known.",
    }
    /// The steps of a proxy operation, summed: at its end, and up to five times a second before that.
    39 proxy_op_steps ProxyOpSteps {
        op: u64 = about!(op),
        direction: Direction = "Whether it sends or receives.",
        channel: u8 = "The channel.",
        peer: i32 = "The peer's rank.",
        steps: u32 = "How many steps NCCL planned.",
        ready: u32 = "How many have had their data ready to send, or their buffer posted.",
        done: u32 = "How many the transport has finished.",
        bytes: u64 = "Payload that the transport has accepted to send, or has received.",
        ready_ns: u64 = "When the latest step became ready; 0 if none has.",
        done_ns: u64 = "When the latest step was finished; 0 if none was.",
        peer_wait_ns: u64 = "How long the transport held no step and would not accept the next.",
        wire_ns: u64 = "How long the transport held at least one step.",
        outcome: Outcome = "`ok` at its end, and `unfinished` before that.",
    }
    /// A call has not been enqueued after 0.3 s, as when NCCL waits to connect to a peer; or that is over.
    40 call_stall CallStall {
        comm: u64 = about!(comm),
        rank: i32 = about!(rank),
        func: Func = "The function: the first one, in a group.",
        count: u64 = "The element count.",
        age_ns: u64 = "How long ago it was called.",
        over: bool = "Whether it has now been enqueued, or has returned.",
    }

    /// Identity: a link has stopped using a rail that failed. Both ends say so.
    41 rail_lost RailLost {
        link: u64 = about!(link),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        fault: Fault = "How the rail failed: `rail_dead`, `mtu` or `fabric`.",
        rails: u8 = "How many rails the link has.",
        rails_left: u8 = "How many of them it still uses.",
        peer_process: u64 = "The peer's `process` id.",
        peer_pid: u32 = "The peer's process id.",
        peer_rank: i32 = "The rank that the launcher gave the peer; -1 if none.",
        peer_dev: u32 = "The peer's device.",
        peer_host: Text<72> = "The peer's host name.",
    }
    /// Nothing that a link sent on a lost rail can arrive any more, so it may be sent again.
    42 rail_fenced RailFenced {
        link: u64 = about!(link),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        duration_ns: u64 = "How long the two ends took to make sure of that.",
    }
    /// A segment, or a link's packets, did not arrive and are sent again.
    43 rail_resent RailResent {
        link: u64 = about!(link),
        dev: u32 = about!(dev),
        rail: u8 = "The rail that they were first sent on.",
        bytes: u64 = "Their size.",
    }
    /// What a `rail_lost` began is over.
    44 rail_restored RailRestored {
        link: u64 = about!(link),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        duration_ns: u64 = "How long the link did without the rail.",
        outcome: Outcome = "`ok` if the rail is in use again; `unfinished` if the link's last connection ended first.",
    }
    /// Identity: a sender has changed the share of each message that it gives a rail.
    45 rail_reweighted RailReweighted {
        link: u64 = about!(link),
        dev: u32 = about!(dev),
        rail: u8 = about!(rail),
        rails: u8 = "How many rails share the messages. Each has one of these events at a change.",
        share_permille: u32 = "The rail's share in thousandths; 0 once the shares are equal again.",
        gain_percent: u32 = "The link's measured speed, where 100 is its speed with equal shares.",
        peer_process: u64 = "The peer's `process` id.",
        peer_pid: u32 = "The peer's process id.",
        peer_rank: i32 = "The rank that the launcher gave the peer; -1 if none.",
        peer_dev: u32 = "The peer's device.",
        peer_host: Text<72> = "The peer's host name.",
    }
}

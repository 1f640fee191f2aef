//! The named values that fields may take. New ones go at the end of their list.

crate::declare::choices! {
    /// Which way data moves, seen from this process.
    Direction {
        /// Outwards.
        Send = "send",
        /// Inwards.
        Recv = "recv",
    }

    /// How a message travelled.
    Path {
        /// Copied through a packet, without waiting for the receiver.
        Eager = "eager",
        /// Written straight into the receiver's buffer.
        Write = "write",
    }

    /// How something ended.
    Outcome {
        /// It did what was asked.
        Ok = "ok",
        /// An error ended it.
        Failed = "failed",
        /// Its owner closed it first.
        Aborted = "aborted",
        /// Its end was never seen.
        Unfinished = "unfinished",
    }

    /// What a request, a connect or an accept waits for.
    WaitFor {
        /// The peer's control message: it has not posted the receive.
        Control = "control",
        /// Room in the fabric's queue, or credits.
        BackPressure = "back_pressure",
        /// The peer's data: it has not sent, or nothing has arrived.
        Data = "data",
        /// The fabric, to finish what is under way.
        Wire = "wire",
        /// The peer, to make a connection: to dial a listener, or to answer a connect.
        Connect = "connect",
    }

    /// Why a connection failed.
    Fault {
        /// The peer's process ended.
        PeerDied = "peer_died",
        /// The peer's host stopped answering.
        PeerUnreachable = "peer_unreachable",
        /// The peer closed or failed its end while ours had work open.
        PeerClosed = "peer_closed",
        /// The peer runs, but one rail delivers nothing to it.
        RailDead = "rail_dead",
        /// A send was larger than its receive.
        Oversize = "oversize",
        /// The peer sent something that the protocol does not allow.
        Protocol = "protocol",
        /// The provider reported an error.
        Fabric = "fabric",
        /// This process gave the connection up with work open.
        Aborted = "aborted",
        /// A dial was refused, or cannot reach the peer's address. The peer may well be running.
        CannotConnect = "cannot_connect",
        /// A rail has delivered small messages and no large one, as when a hop's MTU is too small.
        Mtu = "mtu",
        /// This process has run out of file descriptors.
        Exhausted = "exhausted",
    }

    /// Where a buffer lives.
    Memory {
        /// In host memory.
        Host = "host",
        /// In GPU memory.
        Cuda = "cuda",
    }

    /// A NCCL function, spelled as NCCL does.
    Func {
        /// `ncclAllReduce`.
        AllReduce = "AllReduce",
        /// `ncclAllGather`.
        AllGather = "AllGather",
        /// `ncclReduceScatter`.
        ReduceScatter = "ReduceScatter",
        /// `ncclBroadcast`.
        Broadcast = "Broadcast",
        /// `ncclReduce`.
        Reduce = "Reduce",
        /// `ncclAlltoAll`.
        AlltoAll = "AlltoAll",
        /// `ncclScatter`.
        Scatter = "Scatter",
        /// `ncclGather`.
        Gather = "Gather",
        /// `ncclSend`.
        Send = "Send",
        /// `ncclRecv`.
        Recv = "Recv",
    }

    /// Which of NCCL's activities a span covers.
    SpanKind {
        /// A group of operations that are launched together.
        Group = "group",
        /// From `ncclGroupStart` to `ncclGroupEnd`.
        GroupApi = "group_api",
        /// A call of a collective function.
        CollApi = "coll_api",
        /// A call of `ncclSend` or `ncclRecv`.
        P2pApi = "p2p_api",
        /// The launch of a kernel.
        KernelLaunch = "kernel_launch",
        /// The proxy's work for one operation, channel and direction.
        ProxyOp = "proxy_op",
        /// One transfer of a proxy operation.
        ProxyStep = "proxy_step",
        /// A network transport's work for one step.
        NetPlugin = "net_plugin",
    }

    /// What a proxy step waits for.
    StepState {
        /// The GPU, to produce the data.
        SendGpuWait = "send_gpu_wait",
        /// The transport, to accept the send.
        SendPeerWait = "send_peer_wait",
        /// The transport, to finish the send.
        SendWait = "send_wait",
        /// The transport, to finish the receive.
        RecvWait = "recv_wait",
        /// The flush.
        RecvFlushWait = "recv_flush_wait",
        /// The GPU, to consume the data.
        RecvGpuWait = "recv_gpu_wait",
    }

    /// What shows that a kernel has begun.
    Sign {
        /// The GPU's own report of a kernel channel.
        Kernel = "kernel",
        /// Data to send that needs nothing from any other rank.
        FirstSend = "first_send",
        /// Nothing will. The time is that of the enqueue, and the kernel may begin much later.
        Assumed = "assumed",
    }

    /// Whose network event NCCL passed on.
    Transport {
        /// Ours.
        Fabtrace = "fabtrace",
        /// NCCL's InfiniBand transport.
        Ib = "ib",
        /// NCCL's socket transport.
        Socket = "socket",
    }
}

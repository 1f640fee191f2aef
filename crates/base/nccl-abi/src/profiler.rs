//! The profiler interface, versions 4 (NCCL 2.27) to 8 (NCCL 2.32.6).
//!
//! Contexts and event handles are `void *` in C, but NCCL only stores and returns them, and under
//! PXN returns those of another process. They are integers here, so that nothing can follow one.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::mem::offset_of;

use crate::{Logger, NcclResult};

/// A context or an event, as the profiler named it. 0 is none.
pub type Handle = usize;

/// The types of event, which are also the bits of the activation mask.
pub mod kind {
    /// The operations of one kernel.
    pub const GROUP: u64 = 1 << 0;
    /// A collective.
    pub const COLL: u64 = 1 << 1;
    /// A send or a receive.
    pub const P2P: u64 = 1 << 2;
    /// The proxy's work for one channel and direction.
    pub const PROXY_OP: u64 = 1 << 3;
    /// One transfer.
    pub const PROXY_STEP: u64 = 1 << 4;
    /// The proxy thread's own activity.
    pub const PROXY_CTRL: u64 = 1 << 5;
    /// One channel of a kernel.
    pub const KERNEL_CH: u64 = 1 << 6;
    /// An event that the network plugin defines.
    pub const NET_PLUGIN: u64 = 1 << 7;
    /// `ncclGroupStart` to `ncclGroupEnd`, from v5.
    pub const GROUP_API: u64 = 1 << 8;
    /// A call of a collective, from v5.
    pub const COLL_API: u64 = 1 << 9;
    /// A call of `ncclSend` or `ncclRecv`, from v5.
    pub const P2P_API: u64 = 1 << 10;
    /// A kernel launch, from v5.
    pub const KERNEL_LAUNCH: u64 = 1 << 11;
    /// A collective on the copy engines, from v6.
    pub const CE_COLL: u64 = 1 << 12;
}

/// The states that `record_event_state` reports.
pub mod state {
    use std::ffi::c_int;

    /// A send step waits for the GPU's data.
    pub const SEND_GPU_WAIT: c_int = 8;
    /// The network has accepted a send step.
    pub const SEND_WAIT: c_int = 9;
    /// The network has accepted a receive step.
    pub const RECV_WAIT: c_int = 10;
    /// A receive step's data has arrived.
    pub const RECV_FLUSH_WAIT: c_int = 11;
    /// A receive step waits for the GPU to take its data.
    pub const RECV_GPU_WAIT: c_int = 12;
    /// A proxy operation has left the queue.
    pub const PROXY_OP_IN_PROGRESS: c_int = 19;
    /// A send step is about to be offered to the network.
    pub const SEND_PEER_WAIT: c_int = 20;
    /// The network plugin has news of its event.
    pub const NET_PLUGIN_UPDATE: c_int = 21;
    /// A kernel channel has ended.
    pub const KERNEL_CH_STOP: c_int = 22;
}

/// Declares structs of plain fields, and asserts each offset and size.
macro_rules! layouts {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident, $size:literal {
            $($(#[doc = $field_doc:literal])+ $offset:literal $field:ident: $ty:ty,)+
        }
    )+) => {$(
        $(#[doc = $doc])+
        #[derive(Debug, Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name {
            $($(#[doc = $field_doc])+ pub $field: $ty,)+
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(offset_of!($name, $field) == $offset);)+
        };
    )+};
}

layouts! {
    /// The body of [`kind::COLL`].
    Coll, 80 {
        /// How many of this function came before it on the communicator.
        0 seq_number: u64,
        /// The function's name.
        8 func: *const c_char,
        /// The input, in GPU memory.
        16 send_buff: usize,
        /// The output, in GPU memory.
        24 recv_buff: usize,
        /// The element count.
        32 count: usize,
        /// The root's rank.
        40 root: c_int,
        /// The datatype's name.
        48 datatype: *const c_char,
        /// How many channels it uses.
        56 n_channels: u8,
        /// How many warps each has.
        57 n_warps: u8,
        /// The algorithm's name.
        64 algo: *const c_char,
        /// The protocol's name.
        72 proto: *const c_char,
    }
    /// The body of [`kind::P2P`].
    P2p, 40 {
        /// The function's name.
        0 func: *const c_char,
        /// The buffer, in GPU memory.
        8 buff: usize,
        /// The datatype's name.
        16 datatype: *const c_char,
        /// The element count.
        24 count: usize,
        /// The peer's rank.
        32 peer: c_int,
        /// How many channels it uses. A later NCCL leaves it unset for a v4 profiler.
        36 n_channels: u8,
    }
    /// The body of [`kind::PROXY_OP`].
    ProxyOp, 24 {
        /// The process that enqueued the operation.
        0 pid: c_int,
        /// The channel.
        4 channel_id: u8,
        /// The peer's rank.
        8 peer: c_int,
        /// How many steps are planned.
        12 n_steps: c_int,
        /// The most bytes in a step.
        16 chunk_size: c_int,
        /// Not 0 for a send over the network.
        20 is_send: c_int,
    }
    /// The body of [`kind::KERNEL_CH`].
    KernelCh, 16 {
        /// The channel.
        0 channel_id: u8,
        /// When it began, in nanoseconds on the GPU's clock.
        8 p_timer: u64,
    }
    /// The body of [`kind::NET_PLUGIN`].
    NetPlugin, 16 {
        /// The plugin's type in bits 16 to 31, and the version of `data` below them.
        0 id: i64,
        /// What the plugin passed.
        8 data: *mut c_void,
    }
    /// The body of [`kind::GROUP_API`].
    GroupApi, 8 {
        /// 1 while a CUDA graph is being captured.
        0 graph_captured: u8,
        /// How deeply the group is nested.
        4 group_depth: c_int,
    }
    /// The body of [`kind::COLL_API`].
    CollApi, 48 {
        /// The function's name.
        0 func: *const c_char,
        /// The element count.
        8 count: usize,
        /// The datatype's name.
        16 datatype: *const c_char,
        /// The root's rank.
        24 root: c_int,
        /// The CUDA stream.
        32 stream: usize,
        /// 1 while a CUDA graph is being captured.
        40 graph_captured: u8,
    }
    /// The body of [`kind::P2P_API`].
    P2pApi, 40 {
        /// The function's name.
        0 func: *const c_char,
        /// The element count.
        8 count: usize,
        /// The datatype's name.
        16 datatype: *const c_char,
        /// The CUDA stream.
        24 stream: usize,
        /// 1 while a CUDA graph is being captured.
        32 graph_captured: u8,
    }
    /// The data of [`NET_IB_V1`].
    NetIbV1, 40 {
        /// [`NET_EVENT_TRANSFER`].
        0 kind: u8,
        /// The work request.
        8 qp: IbWorkRequest,
    }
    /// One work request on a queue pair.
    IbWorkRequest, 32 {
        /// The device.
        0 device: c_int,
        /// The work request's id.
        8 wr_id: u64,
        /// The verbs opcode of a send; 0 for a receive.
        16 opcode: c_int,
        /// The queue pair's number.
        20 qp_num: c_int,
        /// The size of a send; 0 for a receive.
        24 length: usize,
    }
    /// The data of [`NET_SOCKET_V1`].
    NetSocketV1, 24 {
        /// [`NET_EVENT_TRANSFER`].
        0 kind: u8,
        /// The transfer.
        8 sock: SocketTransfer,
    }
    /// One transfer on a socket.
    SocketTransfer, 16 {
        /// The socket.
        0 fd: c_int,
        /// 0 to send, 1 to receive.
        4 op: c_int,
        /// Its size.
        8 length: usize,
    }
}

/// The plugin id of NCCL's InfiniBand transport, with [`NetIbV1`].
pub const NET_IB_V1: i64 = 1 << 16 | 1;
/// The plugin id of NCCL's socket transport, with [`NetSocketV1`].
pub const NET_SOCKET_V1: i64 = 2 << 16 | 1;
/// The only type of event that either of them has.
pub const NET_EVENT_TRANSFER: u8 = 1;

/// An operation from v5, where its parent is its API call.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Grouped<T> {
    /// As in v4.
    pub task: T,
    /// What was its parent in v4.
    pub parent_group: Handle,
}

/// What an event's type selects, in v4.
#[derive(Clone, Copy)]
#[repr(C)]
pub union BodyV4 {
    /// For [`kind::COLL`].
    pub coll: Coll,
    /// For [`kind::P2P`].
    pub p2p: P2p,
    /// For [`kind::PROXY_OP`].
    pub proxy_op: ProxyOp,
    /// For [`kind::PROXY_STEP`]: its number.
    pub proxy_step: c_int,
    /// For [`kind::KERNEL_CH`].
    pub kernel_ch: KernelCh,
    /// For [`kind::NET_PLUGIN`].
    pub net_plugin: NetPlugin,
}

/// What an event's type selects, from v5. Later versions add types, and fields at the end of a body.
#[derive(Clone, Copy)]
#[repr(C)]
pub union BodyV5 {
    /// For the types that v4 has.
    pub v4: BodyV4,
    /// For [`kind::COLL`].
    pub coll: Grouped<Coll>,
    /// For [`kind::P2P`].
    pub p2p: Grouped<P2p>,
    /// For [`kind::GROUP_API`].
    pub group_api: GroupApi,
    /// For [`kind::COLL_API`].
    pub coll_api: CollApi,
    /// For [`kind::P2P_API`].
    pub p2p_api: P2pApi,
}

impl fmt::Debug for BodyV4 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyV4").finish_non_exhaustive()
    }
}

impl fmt::Debug for BodyV5 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyV5").finish_non_exhaustive()
    }
}

/// An event that is starting.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Descriptor<Kind, Body> {
    /// One of [`kind`].
    pub kind: Kind,
    /// The event that it is part of.
    pub parent: Handle,
    /// The rank that it belongs to; unset for kernel channels.
    pub rank: c_int,
    /// The rest.
    pub body: Body,
}

/// The descriptor of v4. Its type is one byte, and the seven after it hold anything.
pub type DescriptorV4 = Descriptor<u8, BodyV4>;
/// The descriptor of v5 and v6, and as much of v7's as they have.
pub type DescriptorV5 = Descriptor<u64, BodyV5>;
/// The descriptor of v8, as far as v5 has it.
pub type DescriptorV8 = Descriptor<u64, Stamped<BodyV5>>;

/// What v8 puts before a body or a state's arguments.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Stamped<T> {
    /// A time and its uncertainty. Both are 0 unless the profiler has asked for a clock.
    pub time: [u64; 2],
    /// As in v7.
    pub inner: T,
}

/// What comes with a state: a union of 64 bits. It holds the bytes of a step in
/// [`state::SEND_WAIT`] and [`state::RECV_FLUSH_WAIT`], and the GPU's clock in
/// [`state::KERNEL_CH_STOP`]. With other states it may be unset, or absent.
pub type StateArgs = u64;

/// `init` in v4.
pub type InitV4 = unsafe extern "C" fn(
    context: *mut Handle,
    mask: *mut c_int,
    comm_name: *const c_char,
    comm_id: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
) -> NcclResult;

/// `init` in v5 to v7.
pub type InitV5 = unsafe extern "C" fn(
    context: *mut Handle,
    comm_id: u64,
    mask: *mut c_int,
    comm_name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
) -> NcclResult;

/// `init` in v8. The profiler may ask for a clock through `config`, which is null or zeroed.
pub type InitV8 = unsafe extern "C" fn(
    context: *mut Handle,
    comm_id: u64,
    mask: *mut c_int,
    comm_name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
    config: *mut [u32; 2],
) -> NcclResult;

/// `stop_event` up to v7.
pub type StopV4 = unsafe extern "C" fn(Handle) -> NcclResult;
/// `stop_event` in v8. The descriptor is null, or holds only a time.
pub type StopV8 = unsafe extern "C" fn(Handle, *mut DescriptorV8) -> NcclResult;

/// The table that a profiler exports.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Profiler<Init, Descriptor, Stop = StopV4, Args = StateArgs> {
    /// Its name.
    pub name: *const c_char,
    /// Makes a communicator's context. The mask is one for the process, and may be changed later.
    pub init: Init,
    /// Starts an event. With a handle of 0, its states and its stop are not reported.
    pub start_event: unsafe extern "C" fn(Handle, *mut Handle, *mut Descriptor) -> NcclResult,
    /// Stops an event.
    pub stop_event: Stop,
    /// Reports one of [`state`].
    pub record_event_state: unsafe extern "C" fn(Handle, c_int, *mut Args) -> NcclResult,
    /// Ends a context.
    pub finalize: unsafe extern "C" fn(Handle) -> NcclResult,
}

// SAFETY: a table holds functions and a constant string, and is never written.
unsafe impl<Init: Sync, Descriptor, Stop: Sync, Args> Sync
    for Profiler<Init, Descriptor, Stop, Args>
{
}

/// `ncclProfiler_v4`.
pub type ProfilerV4 = Profiler<InitV4, DescriptorV4>;
/// `ncclProfiler_v5`.
pub type ProfilerV5 = Profiler<InitV5, DescriptorV5>;
/// `ncclProfiler_v6`, which adds only types of event.
pub type ProfilerV6 = ProfilerV5;
/// `ncclProfiler_v7`, which adds only types of event and fields.
pub type ProfilerV7 = ProfilerV5;
/// `ncclProfiler_v8`.
pub type ProfilerV8 = Profiler<InitV8, DescriptorV8, StopV8, Stamped<StateArgs>>;

const _: () = {
    assert!(size_of::<DescriptorV4>() == 104 && size_of::<DescriptorV5>() == 112);
    assert!(offset_of!(DescriptorV4, parent) == 8 && offset_of!(DescriptorV5, parent) == 8);
    assert!(offset_of!(DescriptorV4, rank) == 16 && offset_of!(DescriptorV5, rank) == 16);
    assert!(offset_of!(DescriptorV4, body) == 24 && offset_of!(DescriptorV5, body) == 24);
    assert!(offset_of!(DescriptorV8, body.inner) == 40 && size_of::<ProfilerV8>() == 48);
    assert!(offset_of!(Stamped<StateArgs>, inner) == 16);
    assert!(offset_of!(Grouped<Coll>, parent_group) == 80);
    assert!(offset_of!(Grouped<P2p>, parent_group) == 40);
    assert!(size_of::<ProfilerV4>() == 48 && size_of::<ProfilerV5>() == 48);
    assert!(offset_of!(ProfilerV5, start_event) == 16 && offset_of!(ProfilerV5, stop_event) == 24);
    assert!(offset_of!(ProfilerV5, record_event_state) == 32);
};

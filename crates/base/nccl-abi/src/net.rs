//! `ncclNet_v6_t` to `ncclNet_v12_t`.
//!
//! Every version has the same first sixteen entries, some with changed signatures, and adds its
//! own at the end. So there is one generic [`Net`], and an alias for each version.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

use crate::properties::{
    PropertiesV6, PropertiesV7, PropertiesV8, PropertiesV9, PropertiesV11, PropertiesV12, VDevice,
};
use crate::{Logger, NcclResult, ProfilerCallback};

/// Bytes in the handle that `listen` fills and `connect` reads.
pub const HANDLE_SIZE: usize = 128;
/// Requests that a connection must hold at once; a sender, this many times `max_recvs`.
pub const MAX_REQUESTS: usize = 32;
/// The largest transfer that NCCL asks for.
pub const MAX_TRANSFER: usize = 1 << 30;
/// In `*request` on entry to `irecv`, from v9: the receive need not be seen to complete.
pub const OPTIONAL_RECV_COMPLETION: usize = 0x1;
/// Host memory.
pub const PTR_HOST: c_int = 0x1;
/// GPU memory.
pub const PTR_CUDA: c_int = 0x2;
/// Memory exported as a dmabuf.
pub const PTR_DMABUF: c_int = 0x4;
/// No traffic class was chosen.
pub const TRAFFIC_CLASS_UNDEFINED: c_int = -1;

/// `ncclNetCommConfig`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct CommConfig {
    /// A value whose meaning is the plugin's, or [`TRAFFIC_CLASS_UNDEFINED`].
    pub traffic_class: c_int,
}

/// A pointer that its receiver only hands back: a context, connection, registration or request.
pub type Opaque = *mut c_void;

/// Declares the type of each entry. All return [`NcclResult`].
macro_rules! entries {
    ($($(#[$doc:meta])+ $name:ident $(<$param:ident>)? ($($arg:ident: $ty:ty),*);)+) => {$(
        $(#[$doc])+
        pub type $name $(<$param>)? = unsafe extern "C" fn($($arg: $ty),*) -> NcclResult;
    )+};
}

entries! {
    /// `init`, once per process.
    InitV6(logger: Option<Logger>);
    /// `init`, once per process, with the profiler's callback.
    InitV10(logger: Option<Logger>, profiler: Option<ProfilerCallback>);
    /// `init`, once per communicator.
    InitV11(
        context: *mut Opaque, comm_id: u64, config: *mut CommConfig, logger: Option<Logger>,
        profiler: Option<ProfilerCallback>
    );
    /// `devices`.
    Devices(count: *mut c_int);
    /// `getProperties`.
    GetProperties<P>(device: c_int, properties: *mut P);
    /// `listen`.
    ListenV6(device: c_int, handle: *mut c_void, listener: *mut Opaque);
    /// `listen` for a communicator.
    ListenV11(context: Opaque, device: c_int, handle: *mut c_void, listener: *mut Opaque);
    /// `connect`.
    ConnectV6(device: c_int, handle: *mut c_void, comm: *mut Opaque);
    /// `connect`, with a place for an offload handle.
    ConnectV7(device: c_int, handle: *mut c_void, comm: *mut Opaque, offload: *mut Opaque);
    /// `connect`, with a traffic class.
    ConnectV10(
        device: c_int, config: *mut CommConfig, handle: *mut c_void, comm: *mut Opaque,
        offload: *mut Opaque
    );
    /// `connect` for a communicator.
    ConnectV11(
        context: Opaque, device: c_int, handle: *mut c_void, comm: *mut Opaque, offload: *mut Opaque
    );
    /// `accept`.
    AcceptV6(listener: Opaque, comm: *mut Opaque);
    /// `accept`, with a place for an offload handle.
    AcceptV7(listener: Opaque, comm: *mut Opaque, offload: *mut Opaque);
    /// `regMr`. `Size` is `c_int` up to v7, then `usize`.
    RegMr<Size>(comm: Opaque, data: *mut c_void, size: Size, kind: c_int, region: *mut Opaque);
    /// `regMrDmaBuf`.
    RegMrDmaBuf(
        comm: Opaque, data: *mut c_void, size: usize, kind: c_int, offset: u64, fd: c_int,
        region: *mut Opaque
    );
    /// `deregMr`.
    DeregMr(comm: Opaque, region: Opaque);
    /// `isend`. `Size` is `c_int` up to v8, and `usize` in v9.
    IsendV6<Size>(
        comm: Opaque, data: *mut c_void, size: Size, tag: c_int, region: Opaque,
        request: *mut Opaque
    );
    /// `isend`, with the profiler's step.
    IsendV10(
        comm: Opaque, data: *mut c_void, size: usize, tag: c_int, region: Opaque, step: Opaque,
        request: *mut Opaque
    );
    /// `irecv`. `Size` is `c_int` up to v8, and `usize` in v9.
    IrecvV6<Size>(
        comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut Size, tags: *mut c_int,
        regions: *mut Opaque, request: *mut Opaque
    );
    /// `irecv`, with the profiler's steps.
    IrecvV10(
        comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut usize, tags: *mut c_int,
        regions: *mut Opaque, steps: *mut Opaque, request: *mut Opaque
    );
    /// `iflush`.
    Iflush(
        comm: Opaque, count: c_int, data: *mut *mut c_void, sizes: *mut c_int,
        regions: *mut Opaque, request: *mut Opaque
    );
    /// `test`.
    Test(request: Opaque, done: *mut c_int, sizes: *mut c_int);
    /// `closeSend`, `closeRecv`, `closeListen` and `finalize`.
    Close(object: Opaque);
    /// `getDeviceMr`.
    GetDeviceMr(comm: Opaque, region: Opaque, device_region: *mut Opaque);
    /// `irecvConsumed`.
    IrecvConsumed(comm: Opaque, count: c_int, request: Opaque);
    /// `makeVDevice`.
    MakeVDevice<Parts>(device: *mut c_int, parts: *mut Parts);
    /// `setNetAttr`. The attributes are hints, left undeclared here.
    SetNetAttr(context: Opaque, attributes: *mut c_void);
}

/// A net plugin's table, of any version.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Net<Init, Properties, Listen, Connect, Accept, RegSize, Isend, Irecv, Tail> {
    /// The name that `NCCL_NET` selects.
    pub name: *const c_char,
    /// Starts the plugin.
    pub init: Option<Init>,
    /// Counts the devices.
    pub devices: Option<Devices>,
    /// Describes a device.
    pub get_properties: Option<GetProperties<Properties>>,
    /// Makes a listener and the handle that reaches it.
    pub listen: Option<Listen>,
    /// Connects to a handle. A null connection means "call again".
    pub connect: Option<Connect>,
    /// Accepts a connection. A null connection means "call again".
    pub accept: Option<Accept>,
    /// Registers memory by address.
    pub reg_mr: Option<RegMr<RegSize>>,
    /// Registers a dmabuf.
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    /// Ends a registration.
    pub dereg_mr: Option<DeregMr>,
    /// Starts a send. A null request means "call again".
    pub isend: Option<Isend>,
    /// Starts a grouped receive. A null request means "call again".
    pub irecv: Option<Irecv>,
    /// Makes received data visible to the GPU. A null request means "already done".
    pub iflush: Option<Iflush>,
    /// Makes progress, and says whether a request is done.
    pub test: Option<Test>,
    /// Closes a sending connection.
    pub close_send: Option<Close>,
    /// Closes a receiving connection.
    pub close_recv: Option<Close>,
    /// Closes a listener.
    pub close_listen: Option<Close>,
    /// The entries added since v6.
    pub tail: Tail,
}

// SAFETY: a table holds function pointers and a pointer to a constant string. Following any of
// them is already unsafe.
unsafe impl<A, B, C, D, E, F, G, H, Tail: Sync> Sync for Net<A, B, C, D, E, F, G, H, Tail> {}

/// The last entries of v7 and v8.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct TailV7 {
    /// For offload to the GPU only.
    pub get_device_mr: Option<GetDeviceMr>,
    /// For offload to the GPU only.
    pub irecv_consumed: Option<IrecvConsumed>,
}

/// The last entries of v9 and v10.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct TailV9 {
    /// Those of v7.
    pub offload: TailV7,
    /// Fuses devices into a new one. Null turns fusion off.
    pub make_v_device: Option<MakeVDevice<VDevice<4>>>,
}

/// The last entries of v11 (`N` is 4) and v12 (`N` is 8).
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct TailV11<const N: usize> {
    /// Those of v7.
    pub offload: TailV7,
    /// Fuses devices into a new one. Null turns fusion off.
    pub make_v_device: Option<MakeVDevice<VDevice<N>>>,
    /// Ends what one `init` started.
    pub finalize: Option<Close>,
    /// Passes hints about coming traffic. May be null.
    pub set_net_attr: Option<SetNetAttr>,
}

/// `ncclNet_v6_t`.
pub type NetV6 = Net<
    InitV6,
    PropertiesV6,
    ListenV6,
    ConnectV6,
    AcceptV6,
    c_int,
    IsendV6<c_int>,
    IrecvV6<c_int>,
    (),
>;
/// `ncclNet_v7_t`.
pub type NetV7 = Net<
    InitV6,
    PropertiesV7,
    ListenV6,
    ConnectV7,
    AcceptV7,
    c_int,
    IsendV6<c_int>,
    IrecvV6<c_int>,
    TailV7,
>;
/// `ncclNet_v8_t`.
pub type NetV8 = Net<
    InitV6,
    PropertiesV8,
    ListenV6,
    ConnectV7,
    AcceptV7,
    usize,
    IsendV6<c_int>,
    IrecvV6<c_int>,
    TailV7,
>;
/// `ncclNet_v9_t`.
pub type NetV9 = Net<
    InitV6,
    PropertiesV9,
    ListenV6,
    ConnectV7,
    AcceptV7,
    usize,
    IsendV6<usize>,
    IrecvV6<usize>,
    TailV9,
>;
/// `ncclNet_v10_t`.
pub type NetV10 =
    Net<InitV10, PropertiesV9, ListenV6, ConnectV10, AcceptV7, usize, IsendV10, IrecvV10, TailV9>;
/// `ncclNet_v11_t`.
pub type NetV11 = Net<
    InitV11,
    PropertiesV11,
    ListenV11,
    ConnectV11,
    AcceptV7,
    usize,
    IsendV10,
    IrecvV10,
    TailV11<4>,
>;
/// `ncclNet_v12_t`.
pub type NetV12 = Net<
    InitV11,
    PropertiesV12,
    ListenV11,
    ConnectV11,
    AcceptV7,
    usize,
    IsendV10,
    IrecvV10,
    TailV11<8>,
>;

const _: () = {
    assert!(size_of::<NetV6>() == 136);
    assert!(size_of::<NetV7>() == 152);
    assert!(size_of::<NetV8>() == 152);
    assert!(size_of::<NetV9>() == 160);
    assert!(size_of::<NetV10>() == 160);
    assert!(size_of::<NetV11>() == 176);
    assert!(size_of::<NetV12>() == 176);
    assert!(offset_of!(NetV12, isend) == 80);
    assert!(offset_of!(NetV12, test) == 104);
    assert!(offset_of!(NetV12, tail.make_v_device) == 152);
    assert!(offset_of!(NetV12, tail.finalize) == 160);
};

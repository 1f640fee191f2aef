//! NCCL's side of the profiler interface: a collective, its proxy operations, their steps, and the
//! callback through which a net plugin reports under a step.
//!
//! An event is started only if the profiler's mask asks for it or for something under it, and is
//! stopped when it is dropped. Those that were not started do nothing.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use nccl_abi::net::Opaque;
use nccl_abi::profiler::{
    self as abi, BodyV4, BodyV5, DescriptorV5, Handle, ProfilerV6, kind, state,
};
use nccl_abi::{NcclResult, NetEvent, ProfilerCallback};

use crate::error::check;
use crate::{Error, Plugin, Result, log, plugin};

/// NCCL's proxy passes a step even when nothing is profiled. It begins with the profiler's handle.
pub(crate) const NO_STEP: Opaque = ptr::from_ref::<Handle>(&0).cast_mut().cast();
pub(crate) const CALLBACK: ProfilerCallback = net_event::<false>;
/// NCCL 2.27's, which crashes on a step that was not started.
pub(crate) const CALLBACK_V10: ProfilerCallback = net_event::<true>;

const STEP_AND_BELOW: u64 = kind::PROXY_STEP | kind::NET_PLUGIN;
const PROXY_OP_AND_BELOW: u64 = kind::PROXY_OP | STEP_AND_BELOW;
const COLL_AND_BELOW: u64 = kind::COLL | kind::KERNEL_CH | PROXY_OP_AND_BELOW;

/// One for the process, as in NCCL. The profiler keeps its address.
static MASK: AtomicI32 = AtomicI32::new(0);
/// Where the net plugin's callback leads.
static CURRENT: RwLock<Weak<Context>> = RwLock::new(Weak::new());

/// A rank's view of its communicator.
#[derive(Debug, Clone, Copy)]
pub struct Communicator<'a> {
    /// The id that all its ranks share.
    pub id: u64,
    /// Its name.
    pub name: &'a CStr,
    /// How many ranks it has, each counted as a node of its own.
    pub ranks: c_int,
    /// This one.
    pub rank: c_int,
}

/// What a collective does. It always runs on one channel of a ring.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    /// The function, such as `AllReduce`.
    pub func: &'static CStr,
    /// How many of this function came before it.
    pub seq: u64,
    /// The element count.
    pub count: usize,
    /// The datatype, such as `ncclFloat32`.
    pub datatype: &'static CStr,
}

/// Whether a proxy operation sends or receives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// It sends.
    Send,
    /// It receives.
    Recv,
}

/// A v6 profiler, initialised for one communicator and finalized after its last event. A process
/// has one at a time.
#[derive(Debug)]
pub struct Profiler(Arc<Context>);

#[derive(Debug)]
struct Context {
    table: ProfilerV6,
    handle: Handle,
    rank: c_int,
    /// Keeps the library loaded.
    _plugin: Option<Plugin>,
}

// SAFETY: the table's only data pointer is its constant name.
unsafe impl Send for Context {}

impl Profiler {
    /// Starts a profiler that is linked into this program.
    pub fn linked(table: &ProfilerV6, comm: Communicator<'_>) -> Result<Self> {
        Self::init(*table, None, comm)
    }

    /// Starts the profiler that a net plugin's library also exports.
    pub fn beside(net: &Plugin, comm: Communicator<'_>) -> Result<Self> {
        let symbol = "ncclProfiler_v6";
        // SAFETY: the ABI gives the symbol this type.
        let table =
            (net.0.library.as_ref()).and_then(|library| unsafe { plugin::read(library, symbol) });
        let path = Path::new(&net.name()).into();
        let table = table.ok_or(Error::NoTable {
            path,
            symbol: symbol.into(),
        })?;
        Self::init(table, Some(net.clone()), comm)
    }

    fn init(table: ProfilerV6, plugin: Option<Plugin>, comm: Communicator<'_>) -> Result<Self> {
        let Communicator {
            id,
            name,
            ranks,
            rank,
        } = comm;
        let (mut handle, logger) = (0, Some(log::logger()));
        // SAFETY: the mask and the logger live for ever, and the rest is only read in the call.
        check("the profiler's init", unsafe {
            (table.init)(
                &mut handle,
                id,
                MASK.as_ptr(),
                name.as_ptr(),
                ranks,
                ranks,
                rank,
                logger,
            )
        })?;
        let context = Arc::new(Context {
            table,
            handle,
            rank,
            _plugin: plugin,
        });
        *CURRENT.write().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&context);
        Ok(Self(context))
    }

    /// Enqueues a collective. As in NCCL, its own event stops at once and its work comes after.
    pub fn collective(&self, call: Call) -> Collective {
        let mask = u64::from(MASK.load(Ordering::Relaxed).cast_unsigned());
        let task = abi::Coll {
            seq_number: call.seq,
            func: call.func.as_ptr(),
            count: call.count,
            datatype: call.datatype.as_ptr(),
            n_channels: 1,
            algo: c"RING".as_ptr(),
            proto: c"SIMPLE".as_ptr(),
            ..abi::Coll::default()
        };
        let body = BodyV5 {
            coll: abi::Grouped {
                task,
                parent_group: 0,
            },
        };
        let event = Event::start(&self.0, mask & COLL_AND_BELOW, kind::COLL, 0, body);
        Collective {
            context: Arc::clone(&self.0),
            handle: event.handle,
            mask,
        }
    }
}

/// A collective that was enqueued.
#[derive(Debug)]
pub struct Collective {
    context: Arc<Context>,
    handle: Handle,
    /// The mask when it was enqueued, which all its children go by.
    mask: u64,
}

impl Collective {
    /// Starts the proxy's work in one direction. Start all of them before dropping the first.
    pub fn proxy_op(
        &self,
        direction: Direction,
        peer: c_int,
        steps: usize,
        chunk: usize,
    ) -> ProxyOp {
        let saturate = |number: usize| c_int::try_from(number).unwrap_or(c_int::MAX);
        let proxy_op = abi::ProxyOp {
            pid: std::process::id().cast_signed(),
            channel_id: 0,
            peer,
            n_steps: saturate(steps),
            chunk_size: saturate(chunk),
            is_send: (direction == Direction::Send).into(),
        };
        let (wanted, body) = (
            self.mask & PROXY_OP_AND_BELOW,
            BodyV5 {
                v4: BodyV4 { proxy_op },
            },
        );
        let event = Event::start(&self.context, wanted, kind::PROXY_OP, self.handle, body);
        event.state(state::PROXY_OP_IN_PROGRESS, 0);
        ProxyOp {
            event,
            direction,
            mask: self.mask,
            steps: 0,
        }
    }
}

/// The proxy's work for one direction of a collective.
#[derive(Debug)]
pub struct ProxyOp {
    event: Event,
    direction: Direction,
    mask: u64,
    steps: c_int,
}

impl ProxyOp {
    /// Starts its next transfer, which is about to be offered to the network.
    pub fn step(&mut self) -> Step {
        let (wanted, body) = (
            self.mask & STEP_AND_BELOW,
            BodyV5 {
                v4: BodyV4 {
                    proxy_step: self.steps,
                },
            },
        );
        let event = Event::start(
            &self.event.context,
            wanted,
            kind::PROXY_STEP,
            self.event.handle,
            body,
        );
        self.steps += 1;
        if self.direction == Direction::Send {
            event.state(state::SEND_PEER_WAIT, 0);
        }
        Step {
            event,
            direction: self.direction,
            reports_net: self.mask & kind::NET_PLUGIN != 0,
        }
    }
}

/// One transfer. Name it in [`Part::step`](crate::Part::step).
#[derive(Debug)]
pub struct Step {
    event: Event,
    direction: Direction,
    reports_net: bool,
}

impl Step {
    /// The network has accepted a send of, or a receive for, this many bytes.
    pub fn accepted(&self, bytes: usize) {
        match self.direction {
            Direction::Send => self.event.state(state::SEND_WAIT, bytes),
            Direction::Recv => self.event.state(state::RECV_WAIT, 0),
        }
    }

    /// Its request is done, with this many bytes.
    pub fn finish(self, bytes: usize) {
        if self.direction == Direction::Recv {
            self.event.state(state::RECV_FLUSH_WAIT, bytes);
        }
    }

    /// The `pHandle`, for as long as the step is borrowed.
    pub(crate) fn as_raw(&self) -> Opaque {
        match self.reports_net {
            true => ptr::from_ref(&self.event.handle).cast_mut().cast(),
            false => NO_STEP,
        }
    }
}

#[derive(Debug)]
struct Event {
    context: Arc<Context>,
    /// 0 if it was not started.
    handle: Handle,
}

impl Event {
    fn start(context: &Arc<Context>, wanted: u64, kind: u64, parent: Handle, body: BodyV5) -> Self {
        let handle = if wanted == 0 {
            0
        } else {
            context.start(kind, parent, body)
        };
        Self {
            context: Arc::clone(context),
            handle,
        }
    }

    fn state(&self, state: c_int, bytes: usize) {
        self.context.state(self.handle, state, bytes as u64);
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.stop(self.handle);
    }
}

// NCCL ignores what the event calls return.
impl Context {
    fn start(&self, kind: u64, parent: Handle, body: BodyV5) -> Handle {
        let (mut handle, mut descriptor) = (
            0,
            DescriptorV5 {
                kind,
                parent,
                rank: self.rank,
                body,
            },
        );
        // SAFETY: the body is the one that `kind` selects.
        unsafe { (self.table.start_event)(self.handle, &mut handle, &mut descriptor) };
        handle
    }

    fn state(&self, event: Handle, state: c_int, mut argument: u64) {
        if event != 0 {
            // SAFETY: the profiler gave this handle.
            unsafe { (self.table.record_event_state)(event, state, &mut argument) };
        }
    }

    fn stop(&self, event: Handle) {
        if event != 0 {
            // SAFETY: the profiler gave this handle.
            unsafe { (self.table.stop_event)(event) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.handle != 0 {
            // SAFETY: this is the context's last use.
            unsafe { (self.table.finalize)(self.handle) };
        }
    }
}

unsafe extern "C" fn net_event<const IS_V10: bool>(
    event: *mut *mut c_void,
    action: NetEvent,
    step: Opaque,
    id: i64,
    data: *mut c_void,
) -> NcclResult {
    // NCCL would follow these pointers.
    if event.is_null() || (action == NetEvent::START && step.is_null()) {
        return NcclResult::INVALID_ARGUMENT;
    }
    // SAFETY: a start passes back a step of the current call.
    let parent = (action == NetEvent::START).then(|| unsafe { step.cast::<Handle>().read() });
    if parent == Some(0) {
        assert!(
            !IS_V10,
            "NCCL 2.27 would follow a null pointer in this step"
        );
        return NcclResult::SUCCESS;
    }
    let Some(context) = CURRENT
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .upgrade()
    else {
        return NcclResult::SUCCESS;
    };
    // SAFETY: the plugin passes a place for its event's handle, which it has initialised.
    let event = unsafe { &mut *event };
    if let Some(parent) = parent {
        let body = BodyV5 {
            v4: BodyV4 {
                net_plugin: abi::NetPlugin { id, data },
            },
        };
        *event = ptr::without_provenance_mut(context.start(kind::NET_PLUGIN, parent, body));
    }
    if matches!(action, NetEvent::UPDATE | NetEvent::UPDATE_AND_STOP) {
        context.state(event.addr(), state::NET_PLUGIN_UPDATE, data.addr() as u64);
    }
    if matches!(action, NetEvent::STOP | NetEvent::UPDATE_AND_STOP) {
        context.stop(event.addr());
    }
    NcclResult::SUCCESS
}

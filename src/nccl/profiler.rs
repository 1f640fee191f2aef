//! The profiler's C tables. NCCL ignores what the event calls return.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use fabtrace_guest::lock;
use fabtrace_profiler::{Profiler, Start, decode};
use nccl_abi::profiler::{
    DescriptorV4, DescriptorV5, Handle, ProfilerV4, ProfilerV5, ProfilerV6, StateArgs,
};
use nccl_abi::{Logger, NcclResult};

use super::{gpu, guard, release};
use crate::plugin::{Session, Tick};

const NAME: *const c_char = c"fabtrace".as_ptr();

/// The profiler, as NCCL 2.27 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v4: ProfilerV4 = ProfilerV4 {
    name: NAME,
    init: init_v4,
    start_event: start_v4,
    stop_event,
    record_event_state,
    finalize,
};

/// The profiler, as NCCL 2.28 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v5: ProfilerV5 = ProfilerV5 {
    name: NAME,
    init: init_v5,
    start_event: start_v5,
    stop_event,
    record_event_state,
    finalize,
};

/// The profiler, as NCCL 2.29 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v6: ProfilerV6 = ncclProfiler_v5;

static PROFILER: OnceLock<Arc<Profiler>> = OnceLock::new();
/// Each context keeps the sinks going, since the net half may not be in use.
static SESSIONS: Mutex<BTreeMap<Handle, Session>> = Mutex::new(BTreeMap::new());

impl Tick for Profiler {
    fn tick(&self) {
        Profiler::tick(self);
    }

    fn exit(&self) {
        Profiler::exit(self);
    }
}

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
) -> NcclResult {
    // SAFETY: only the order of the arguments differs.
    unsafe { init_v5(context, id, mask, name, nodes, ranks, rank, logger) }
}

unsafe extern "C" fn init_v5(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
) -> NcclResult {
    if context.is_null() || mask.is_null() {
        return NcclResult::INVALID_ARGUMENT;
    }
    guard(|| {
        let session = Session::open(logger);
        let profiler = PROFILER.get_or_init(|| new_profiler(&session));
        // SAFETY: the name is null or a C string.
        let mut comm = unsafe { decode::communicator(id, name, nodes, ranks, rank) };
        comm.nccl = release::of_library_at(mask.cast());
        comm.gpu = gpu::current().unwrap_or_default().as_str().into();
        // SAFETY: NCCL's mask is a global that it reads atomically, and `finalize` lets go of it.
        let handle = profiler.open(comm, unsafe { AtomicI32::from_ptr(mask) });
        lock(&SESSIONS).insert(handle, session);
        // SAFETY: NCCL passes a place for the context.
        unsafe { context.write(handle) };
        Ok(())
    })
}

fn new_profiler(session: &Session) -> Arc<Profiler> {
    let context = session.context();
    let (pid, kernel_events) = (context.process.pid, context.settings.kernel_events);
    let profiler = Arc::new(Profiler::new(&context.hub, pid, kernel_events));
    Session::on_tick(Arc::downgrade(&profiler) as Weak<dyn Tick>);
    profiler
}

unsafe extern "C" fn start_v4(
    context: Handle,
    handle: *mut Handle,
    descriptor: *mut DescriptorV4,
) -> NcclResult {
    // SAFETY: NCCL passes a place for the handle, and a descriptor of this version.
    unsafe { start(context, handle, || decode::v4(descriptor.as_ref()?)) }
}

unsafe extern "C" fn start_v5(
    context: Handle,
    handle: *mut Handle,
    descriptor: *mut DescriptorV5,
) -> NcclResult {
    // SAFETY: NCCL passes a place for the handle, and a descriptor of this version.
    unsafe { start(context, handle, || decode::v5(descriptor.as_ref()?)) }
}

/// # Safety
/// `handle` must be null or writable.
unsafe fn start<'a>(
    context: Handle,
    handle: *mut Handle,
    decode: impl FnOnce() -> Option<Start<'a>>,
) -> NcclResult {
    if handle.is_null() {
        return NcclResult::INVALID_ARGUMENT;
    }
    let mut started = 0;
    let result = with_profiler(|profiler| {
        started = decode().map_or(0, |start| profiler.start(context, start));
    });
    // SAFETY: by the contract above. It may hold an earlier event's handle, so it is always set.
    unsafe { handle.write(started) };
    result
}

extern "C" fn stop_event(handle: Handle) -> NcclResult {
    with_profiler(|profiler| profiler.stop(handle))
}

unsafe extern "C" fn record_event_state(
    handle: Handle,
    state: c_int,
    args: *mut StateArgs,
) -> NcclResult {
    with_profiler(|profiler| {
        // SAFETY: NCCL passes null, or the arguments of this state.
        if let Some(news) = unsafe { decode::state(state, args) } {
            profiler.state(handle, news);
        }
    })
}

extern "C" fn finalize(context: Handle) -> NcclResult {
    with_profiler(|profiler| {
        profiler.close(context);
        let session = lock(&SESSIONS).remove(&context);
        // The last one flushes the sinks, which must not hold up another communicator's `init`.
        drop(session);
    })
}

#[inline(always)]
fn with_profiler(act: impl FnOnce(&Profiler)) -> NcclResult {
    guard(|| {
        if let Some(profiler) = PROFILER.get() {
            act(profiler);
        }
        Ok(())
    })
}

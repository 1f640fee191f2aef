//! The profiler's C tables. NCCL ignores what the event calls return.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use fabtrace_guest::lock;
use fabtrace_profiler::{Profiler, Release, Start, decode};
use nccl_abi::profiler::{
    DescriptorV4, DescriptorV5, DescriptorV8, Handle, ProfilerV4, ProfilerV5, ProfilerV6,
    ProfilerV7, ProfilerV8, Stamped, StateArgs,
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
    init: init_v5::<0>,
    start_event: start_v5,
    stop_event,
    record_event_state,
    finalize,
};

/// The profiler, as NCCL 2.29 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v6: ProfilerV6 = ncclProfiler_v5;

/// The profiler, as NCCL 2.31 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v7: ProfilerV7 = ProfilerV7 {
    init: init_v5::<{ Release::OF_V7.0 }>,
    ..ncclProfiler_v5
};

/// The profiler, as NCCL 2.32.6 knows it.
#[unsafe(no_mangle)]
pub static ncclProfiler_v8: ProfilerV8 = ProfilerV8 {
    name: NAME,
    init: init_v8,
    start_event: start_v8,
    stop_event: stop_v8,
    record_event_state: record_state_v8,
    finalize,
};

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
    unsafe { init_v5::<{ Release::OF_V4.0 }>(context, id, mask, name, nodes, ranks, rank, logger) }
}

/// Asks NCCL for no times. It would get the GPU's by launching kernels of its own into the job.
unsafe extern "C" fn init_v8(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Option<Logger>,
    _config: *mut [u32; 2],
) -> NcclResult {
    // SAFETY: the other arguments are the same.
    unsafe { init_v5::<{ Release::OF_V8.0 }>(context, id, mask, name, nodes, ranks, rank, logger) }
}

/// `LEAST` is the release that the table's version proves, for a NCCL that does not say.
unsafe extern "C" fn init_v5<const LEAST: u32>(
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
        comm.nccl = match release::of_library_at(mask.cast()) {
            Release(0) => Release(LEAST),
            stated => stated,
        };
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

unsafe extern "C" fn start_v8(
    context: Handle,
    handle: *mut Handle,
    descriptor: *mut DescriptorV8,
) -> NcclResult {
    // SAFETY: NCCL passes a place for the handle, and a descriptor of this version.
    unsafe { start(context, handle, || decode::v8(descriptor.as_ref()?)) }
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

extern "C" fn stop_v8(handle: Handle, _time: *mut DescriptorV8) -> NcclResult {
    stop_event(handle)
}

unsafe extern "C" fn record_state_v8(
    handle: Handle,
    state: c_int,
    args: *mut Stamped<StateArgs>,
) -> NcclResult {
    // SAFETY: NCCL passes null, or a time and then the arguments of v7. Nothing is read here.
    unsafe {
        let args = NonNull::new(args).map_or(ptr::null_mut(), |it| &raw mut (*it.as_ptr()).inner);
        record_event_state(handle, state, args)
    }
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

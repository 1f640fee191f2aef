//! A mock of NCCL that says exactly what a test tells it to, through one version's table.

use std::ffi::{CStr, c_int, c_void};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{env, mem, process, ptr};

use fabtrace_profiler::join;
use fabtrace_sink::Event;
use nccl_abi::NcclResult;
use nccl_abi::profiler::{self as abi, BodyV4, BodyV5, Descriptor, Handle, kind, state};

use crate::log::Log;

pub(crate) const COMM: u64 = 0xfeed_0000_0000_0001;
pub(crate) const RANK: c_int = 1;
pub(crate) const RANKS: c_int = 4;
pub(crate) const SEND: bool = true;
pub(crate) const RECV: bool = false;

static MASK: AtomicI32 = AtomicI32::new(0);

enum Table {
    V4(abi::ProfilerV4),
    V5(abi::ProfilerV5),
    V8(abi::ProfilerV8),
}

pub(crate) struct Host {
    pub(crate) version: u32,
    table: Table,
    _library: libloading::Library,
}

/// Calls the function that every version's table has under this name, with the arguments of v8 last.
macro_rules! call {
    ($host:expr, $function:ident($($argument:expr),*), ($($in_v8:expr),*)) => {{
        // SAFETY: any handle is allowed, and each pointer is null or to a local.
        let result = unsafe {
            match &$host.table {
                Table::V4(table) => (table.$function)($($argument),*),
                Table::V5(table) => (table.$function)($($argument),*),
                Table::V8(table) => (table.$function)($($in_v8),*),
            }
        };
        assert_eq!(result, NcclResult::SUCCESS);
    }};
}

/// With a time that no field should be taken from.
fn stamped<T>(inner: T) -> abi::Stamped<T> {
    let time = [u64::MAX / 3; 2];
    abi::Stamped { time, inner }
}

impl Host {
    pub(crate) fn load(version: u32) -> Self {
        let symbol = format!("ncclProfiler_v{version}");
        // SAFETY: the library is ours, and the ABI gives each symbol its type.
        unsafe {
            let library = libloading::Library::new(support::library()).unwrap();
            let table = match version {
                4 => Table::V4(**library.get::<*const _>(symbol.as_str()).unwrap()),
                8 => Table::V8(**library.get::<*const _>(symbol.as_str()).unwrap()),
                _ => Table::V5(**library.get::<*const _>(symbol.as_str()).unwrap()),
            };
            Self {
                version,
                table,
                _library: library,
            }
        }
    }

    pub(crate) fn mask(&self) -> u64 {
        MASK.load(Relaxed).cast_unsigned().into()
    }

    /// A communicator whose ranks are each alone on a host.
    pub(crate) fn comm(&self) -> Comm<'_> {
        self.comm_on(COMM, RANKS)
    }

    pub(crate) fn comm_on(&self, id: u64, nodes: c_int) -> Comm<'_> {
        let (mut context, mask, name) = (0, MASK.as_ptr(), c"tensor \"parallel\"".as_ptr());
        // SAFETY: the mask lives for ever, and the rest is used only in the call.
        let result = unsafe {
            match &self.table {
                Table::V4(v4) => (v4.init)(&mut context, mask, name, id, nodes, RANKS, RANK, None),
                Table::V5(v5) => (v5.init)(&mut context, id, mask, name, nodes, RANKS, RANK, None),
                Table::V8(v8) => {
                    let config = &mut [0; 2];
                    (v8.init)(
                        &mut context,
                        id,
                        mask,
                        name,
                        nodes,
                        RANKS,
                        RANK,
                        None,
                        config,
                    )
                }
            }
        };
        assert_eq!(result, NcclResult::SUCCESS);
        assert_ne!(context, 0);
        self.with_context(context, process::id())
    }

    /// The communicator of any process, as a proxy sees it.
    pub(crate) fn with_context(&self, context: Handle, pid: u32) -> Comm<'_> {
        Comm {
            host: self,
            context,
            pid: pid.cast_signed(),
        }
    }

    pub(crate) fn state(&self, event: Handle, state: c_int, mut argument: u64) {
        let mut late = stamped(argument);
        call!(
            self,
            record_event_state(event, state, &mut argument),
            (event, state, &mut late)
        );
    }

    pub(crate) fn state_without_argument(&self, event: Handle, state: c_int) {
        call!(
            self,
            record_event_state(event, state, ptr::null_mut()),
            (event, state, ptr::null_mut())
        );
    }

    pub(crate) fn stop(&self, event: Handle) {
        call!(self, stop_event(event), (event, ptr::null_mut()));
    }

    /// Waits until the log says that `op` is complete.
    pub(crate) fn wait_for_end(&self, op: Handle) {
        let is_end = |event: &Event| matches!(event, Event::OpComplete(end) if end.op == op as u64);
        self.wait_for("the operation's end", is_end);
    }

    /// Waits until the log has an event that `matches`.
    pub(crate) fn wait_for(&self, what: &str, matches: impl Fn(&Event) -> bool) {
        let dir = PathBuf::from(env::var_os("FABTRACE_DIR").unwrap());
        support::wait_until(what, || {
            let log = Log::read(&dir, process::id(), self.version);
            log.events.iter().any(&matches)
        });
    }

    /// Waits for as long as the profiler doubts that an operation will have a child.
    pub(crate) fn outwait_doubt(&self) {
        let other = self.comm_on(!COMM, 2);
        let to_self = other.p2p(c"Send", RANK, 1);
        self.wait_for_end(to_self);
        other.finalize();
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Comm<'a> {
    host: &'a Host,
    pub(crate) context: Handle,
    pid: c_int,
}

/// An all-reduce of 1,000 floats around a ring of two channels.
pub(crate) fn all_reduce(seq_number: u64) -> abi::Coll {
    abi::Coll {
        seq_number,
        func: c"AllReduce".as_ptr(),
        count: 1000,
        datatype: c"ncclFloat32".as_ptr(),
        n_channels: 2,
        algo: c"RING".as_ptr(),
        proto: c"SIMPLE".as_ptr(),
        ..abi::Coll::default()
    }
}

impl Comm<'_> {
    pub(crate) fn finalize(self) {
        call!(self.host, finalize(self.context), (self.context));
    }

    /// Starts any event. As in NCCL, what its type does not use holds rubbish.
    pub(crate) fn start(self, kind: u64, parent: Handle, body: BodyV5) -> Handle {
        fn describe<K, B>(kind: K, parent: Handle, body: B) -> Box<Descriptor<K, B>> {
            let mut place = Box::<Descriptor<K, B>>::new_uninit();
            let descriptor = place.as_mut_ptr();
            // SAFETY: every field is written, and the padding between them is left filled.
            unsafe {
                descriptor.write_bytes(0xa5, 1);
                (&raw mut (*descriptor).kind).write(kind);
                (&raw mut (*descriptor).parent).write(parent);
                (&raw mut (*descriptor).rank).write(0);
                (&raw mut (*descriptor).body).write(body);
                place.assume_init()
            }
        }
        let mut event = 0xdead;
        // SAFETY: the body is the one that `kind` selects.
        let result = unsafe {
            match (&self.host.table, u8::try_from(kind)) {
                (Table::V4(_), Err(_)) => return 0,
                (Table::V4(v4), Ok(kind)) => {
                    let mut descriptor = describe(kind, parent, body.v4);
                    (v4.start_event)(self.context, &mut event, &mut *descriptor)
                }
                (Table::V5(v5), _) => {
                    let mut descriptor = describe(kind, parent, body);
                    (v5.start_event)(self.context, &mut event, &mut *descriptor)
                }
                (Table::V8(v8), _) => {
                    let mut descriptor = describe(kind, parent, stamped(body));
                    (v8.start_event)(self.context, &mut event, &mut *descriptor)
                }
            }
        };
        assert_eq!(result, NcclResult::SUCCESS);
        assert_ne!(event, 0xdead, "NCCL reuses the place, so it must be set");
        event
    }

    /// Starts an event that has no body.
    pub(crate) fn start_plain(self, kind: u64, parent: Handle) -> Handle {
        // SAFETY: zeros are valid for every body.
        self.start(kind, parent, unsafe { mem::zeroed() })
    }

    pub(crate) fn start_coll(self, api: Handle, parent_group: Handle, task: abi::Coll) -> Handle {
        let parent = match self.host.version {
            4 => parent_group,
            _ => api,
        };
        let coll = abi::Grouped { task, parent_group };
        self.start(kind::COLL, parent, BodyV5 { coll })
    }

    /// Enqueues a collective as a launch of its own.
    pub(crate) fn coll(self, task: abi::Coll) -> Handle {
        let op = self.start_coll(0, 0, task);
        self.host.stop(op);
        op
    }

    /// Enqueues a send or receive of 100 halves as a launch of its own.
    pub(crate) fn p2p(self, func: &CStr, peer: c_int, n_channels: u8) -> Handle {
        let task = abi::P2p {
            func: func.as_ptr(),
            buff: 0,
            datatype: c"ncclFloat16".as_ptr(),
            count: 100,
            peer,
            n_channels,
        };
        let parent_group = 0;
        let p2p = abi::Grouped { task, parent_group };
        let op = self.start(kind::P2P, 0, BodyV5 { p2p });
        self.host.stop(op);
        op
    }

    /// Appends a proxy operation to the proxy's queue.
    pub(crate) fn queue(self, op: Handle, is_send: bool) -> Handle {
        let proxy_op = abi::ProxyOp {
            pid: self.pid,
            channel_id: 1,
            peer: 2,
            n_steps: 3,
            chunk_size: 4096,
            is_send: is_send.into(),
        };
        self.start_v4(kind::PROXY_OP, op, BodyV4 { proxy_op })
    }

    /// Appends a proxy operation, and begins work on it.
    pub(crate) fn proxy_op(self, op: Handle, is_send: bool) -> Handle {
        let proxy_op = self.queue(op, is_send);
        self.host.state(proxy_op, state::PROXY_OP_IN_PROGRESS, 0);
        proxy_op
    }

    pub(crate) fn step(self, proxy_op: Handle, proxy_step: c_int) -> Handle {
        self.start_v4(kind::PROXY_STEP, proxy_op, BodyV4 { proxy_step })
    }

    pub(crate) fn net<T>(self, step: Handle, id: i64, data: *mut T) -> Handle {
        let data = data.cast::<c_void>();
        let net_plugin = abi::NetPlugin { id, data };
        self.start_v4(kind::NET_PLUGIN, step, BodyV4 { net_plugin })
    }

    /// Reports a whole request as our transport does, and returns the operation that it learned.
    pub(crate) fn request(self, step: Handle, is_send: bool) -> Handle {
        let mut request = join::Request {
            conn: 7,
            msg: 8,
            bytes: 4000,
            op: 0,
            is_send: is_send.into(),
        };
        let event = self.net(step, join::PLUGIN_ID, &mut request);
        self.host.stop(event);
        request.op as Handle
    }

    pub(crate) fn kernel(self, op: Handle, channel_id: u8, p_timer: u64) -> Handle {
        let kernel_ch = abi::KernelCh {
            channel_id,
            p_timer,
        };
        self.start_v4(kind::KERNEL_CH, op, BodyV4 { kernel_ch })
    }

    pub(crate) fn end_kernel(self, kernel: Handle, gpu_ns: u64) {
        self.host.state(kernel, state::KERNEL_CH_STOP, gpu_ns);
        self.host.stop(kernel);
    }

    fn start_v4(self, kind: u64, parent: Handle, v4: BodyV4) -> Handle {
        self.start(kind, parent, BodyV5 { v4 })
    }
}

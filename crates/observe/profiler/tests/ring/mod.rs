//! The callbacks that NCCL makes for a small all-reduce between two hosts.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;

use fabtrace_dispatch::{Hub, Output, Tap};
use fabtrace_profiler::{Communicator, Profiler, decode, join};
use fabtrace_sink::{Event, Interest, Kind};
use nccl_abi::profiler::{self as abi, BodyV4, DescriptorV5, Handle, kind, state};

/// What the default sinks want of the profiler.
pub(crate) const DEFAULT: Interest = Interest::of(&[
    Kind::OpStart,
    Kind::OpBegin,
    Kind::OpComplete,
    Kind::ProxyOpSteps,
    Kind::CallStall,
    Kind::SendStart,
]);

/// A sink that costs nothing.
struct Discard(Interest);

impl Output for Discard {
    fn interest(&self) -> Interest {
        self.0
    }

    fn tap(&self, _: u32) -> Box<dyn Tap> {
        Box::new(Self(self.0))
    }
}

impl Tap for Discard {
    fn event(&mut self, _: u64, event: &Event) {
        black_box(event);
    }
}

pub(crate) struct Ring {
    profiler: Profiler,
    context: Handle,
    /// How many callbacks it has made.
    pub(crate) calls: u64,
}

impl Ring {
    pub(crate) fn new(wanted: Interest) -> Self {
        static MASK: AtomicI32 = AtomicI32::new(0);
        let hub = Hub::new();
        hub.attach("discard", Arc::new(Discard(wanted)));
        let profiler = Profiler::new(&hub, 1, Some(false));
        let comm = Communicator {
            nodes: 2,
            ranks: 2,
            ..Communicator::default()
        };
        Self {
            context: profiler.open(comm, &MASK),
            profiler,
            calls: 0,
        }
    }

    pub(crate) fn all_reduce(&mut self) {
        let coll = abi::Coll {
            func: c"AllReduce".as_ptr(),
            datatype: c"ncclFloat32".as_ptr(),
            algo: c"RING".as_ptr(),
            proto: c"LL".as_ptr(),
            ..abi::Coll::default()
        };
        let task = BodyV4 { coll };
        let blank = BodyV4 {
            coll: abi::Coll::default(),
        };
        let group_api = self.start(kind::GROUP_API, 0, blank);
        let api = self.start(kind::COLL_API, group_api, blank);
        let group = self.start(kind::GROUP, 0, blank);
        let op = self.start(kind::COLL, api, task);
        for event in [api, op, group, group_api] {
            self.stop(event);
        }
        let children = [1, 0].map(|is_send| {
            let proxy_op = abi::ProxyOp {
                pid: 1,
                is_send,
                ..abi::ProxyOp::default()
            };
            self.start(kind::PROXY_OP, op, BodyV4 { proxy_op })
        });
        let states = [
            [
                state::SEND_GPU_WAIT,
                state::SEND_PEER_WAIT,
                state::SEND_WAIT,
            ],
            [
                state::RECV_WAIT,
                state::RECV_FLUSH_WAIT,
                state::RECV_GPU_WAIT,
            ],
        ];
        for (child, states) in children.into_iter().zip(states) {
            self.state(child, state::PROXY_OP_IN_PROGRESS);
            for proxy_step in 0..2 {
                let step = self.start(kind::PROXY_STEP, child, BodyV4 { proxy_step });
                let mut request = join::Request::default();
                let net_plugin = abi::NetPlugin {
                    id: join::PLUGIN_ID,
                    data: (&raw mut request).cast(),
                };
                let transfer = self.start(kind::NET_PLUGIN, step, BodyV4 { net_plugin });
                assert_eq!(request.op, op as u64);
                states.into_iter().for_each(|news| self.state(step, news));
                self.stop(transfer);
                self.stop(step);
            }
            self.stop(child);
        }
    }

    #[inline(always)]
    fn start(&mut self, kind: u64, parent: Handle, v4: BodyV4) -> Handle {
        // SAFETY: zeros are valid for every field.
        let mut descriptor: DescriptorV5 = unsafe { std::mem::zeroed() };
        (descriptor.kind, descriptor.parent) = (kind, parent);
        descriptor.body.v4 = v4;
        self.start_event(black_box(&descriptor))
    }

    #[inline(never)]
    fn start_event(&mut self, descriptor: &DescriptorV5) -> Handle {
        self.calls += 1;
        // SAFETY: the body is the one that its type selects, or zeros.
        let start = unsafe { decode::v5(descriptor) };
        start.map_or(0, |start| self.profiler.start(self.context, start))
    }

    fn state(&mut self, event: Handle, state: i32) {
        self.calls += 1;
        // SAFETY: the argument is set.
        if let Some(news) = unsafe { decode::state(black_box(state), &8) } {
            self.profiler.state(event, news);
        }
    }

    fn stop(&mut self, event: Handle) {
        if event != 0 {
            self.calls += 1;
            self.profiler.stop(event);
        }
    }
}

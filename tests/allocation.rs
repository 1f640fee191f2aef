//! Once warm, a message allocates nothing on the thread that NCCL calls from, with any sink on.
//!
//! The plugin is linked in, so that it shares this program's counting allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fabtrace_driver::{Plugin, Table};
use support::{Program, done, irecv, isend, limit};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn messages_allocate_nothing() {
    let program = Program::new(|rank| {
        if rank.argument::<String>() == "null" {
            nccl_net_fabtrace::use_network(Box::new(fabtrace_sim::Null::default()));
        }
        let plugin = Plugin::linked(Table::V12(nccl_net_fabtrace::ncclNetPlugin_v12)).unwrap();
        let (mut sender, mut receiver) = plugin.init(1).unwrap().pair(0, limit()).unwrap();
        let sizes = [0, 8, 8, 20 << 10, 300 << 10];
        let (from, into) = (
            sender.buffer(1 << 20).unwrap(),
            receiver.buffer(1 << 20).unwrap(),
        );
        assert!(ALLOCATIONS.get() > 0, "the allocator counts");

        let mut allocations_of_a_round = || {
            let before = ALLOCATIONS.get();
            for _ in 0..10 {
                let sends = sizes.map(|size| isend(&mut sender, from.part(0..size)));
                let receives = sizes.map(|_| irecv(&mut receiver, &[into.all()]));
                assert_eq!(receives.map(|request| done(request).size(0)), sizes);
                drop(sends.map(done));
            }
            ALLOCATIONS.get() - before
        };
        // A queue may first reach its full length in any round, but not in every one.
        let rounds = [(); 8].map(|()| allocations_of_a_round());
        assert!(rounds[4..].contains(&0), "allocations by round: {rounds:?}");
    });
    for (fabric, sinks) in [
        ("null", "none"),
        ("tcp", "recorder,nvtx,lttng,perfetto,prometheus,log"),
    ] {
        (program.job(1).argument(fabric).env("FABTRACE_SINKS", sinks))
            .env("FABTRACE_FORCE_NUM_RAILS", "2")
            .env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0")
            .run();
    }
}

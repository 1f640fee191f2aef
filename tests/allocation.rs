//! Once warm, a message allocates nothing on the thread that NCCL calls from, with any sink on.
//!
//! The plugin is linked in, so that it shares this program's counting allocator.

use allocation_counter::measure;
use fabtrace_driver::{Plugin, Table};
use support::{Program, done, irecv, isend, limit};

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
        let registering = measure(|| drop(sender.buffer(8)));
        assert!(registering.count_total > 0, "the allocator counts");

        let mut round = || {
            for _ in 0..10 {
                let sends = sizes.map(|size| isend(&mut sender, from.part(0..size)));
                let receives = sizes.map(|_| irecv(&mut receiver, &[into.all()]));
                assert_eq!(receives.map(|request| done(request).size(0)), sizes);
                drop(sends.map(done));
            }
        };
        // A queue may first reach its full length in any round, but not in every one.
        let rounds = [(); 8].map(|()| measure(&mut round).count_total);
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

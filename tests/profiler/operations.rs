//! What an operation carries, and when it ends.

use std::thread::{self, sleep};
use std::time::Duration;

use fabtrace_sink::Event;
use fabtrace_sink::event::{CommOpen, Func, OpComplete, OpStart, Outcome, SpanKind};
use nccl_abi::profiler::{self as abi, BodyV5, kind, state};

use crate::host::{COMM, Host, RANK, RECV, SEND, all_reduce};
use crate::log::{Log, all};
use crate::{BARE, DETAILED, replay};

const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_NS: u64 = PAUSE.as_nanos() as u64;

/// The ends of the operations of [`COMM`], in the order of their starts.
pub(crate) fn ends(log: &Log) -> Vec<OpComplete> {
    let mut ends = all!(log, OpComplete);
    ends.retain(|end| end.comm == COMM);
    ends.sort_by_key(|end| end.op);
    ends
}

pub(crate) fn outcomes(log: &Log) -> Vec<(Outcome, u32)> {
    Vec::from_iter(ends(log).iter().map(|end| (end.outcome, end.children)))
}

/// Whether the first operation ended before the second began.
pub(crate) fn ended_before(log: &Log, first: u64, second: u64) -> bool {
    log.place(|event| matches!(event, Event::OpComplete(end) if end.op == first))
        < log.place(|event| matches!(event, Event::OpStart(start) if start.op == second))
}

#[test]
fn a_collective_lasts_until_its_last_child_ends_on_another_thread() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(all_reduce(41));
        thread::scope(|scope| {
            scope.spawn(|| {
                let children = [SEND, RECV].map(|direction| comm.proxy_op(op, direction));
                host.stop(children[0]);
                sleep(PAUSE);
                host.stop(children[1]);
            });
        });
        comm.coll(all_reduce(42));
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        let opened = CommOpen {
            gpu: "".into(),
            comm: COMM,
            rank: RANK,
            ranks: 4,
            nodes: 4,
            name: "tensor \"parallel\"".into(),
        };
        assert_eq!(all!(log, CommOpen), [opened]);
        let (starts, end) = (all!(log, OpStart), ends(log)[0]);
        let expected = OpStart {
            op: end.op,
            parent: 0,
            comm: COMM,
            rank: RANK,
            func: Func::AllReduce,
            seq: 41,
            count: 1000,
            bytes: 4000,
            peer: 0,
            channels: 2,
            graph: false,
            datatype: "ncclFloat32".into(),
            algorithm: "RING".into(),
            protocol: "SIMPLE".into(),
            launch: 1,
            numbered: true,
        };
        assert_eq!(starts[0], expected);
        assert_eq!((end.seq, end.bytes, end.ranks), (41, 4000, 4));
        assert_eq!((end.outcome, end.children), (Outcome::Ok, 2));
        assert!(end.end_ns - end.active_ns >= PAUSE_NS / 2);
        assert!(ended_before(log, end.op, starts[1].op));
        assert!(matches!(log.events.last(), Some(Event::CommClose(_))));
    });
}

#[test]
fn a_hung_operation_and_all_behind_it_stay_open_until_the_abort() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 2);
        let hung = comm.coll(all_reduce(0));
        let children = [SEND, RECV].map(|direction| comm.proxy_op(hung, direction));
        comm.step(children[1], 0);
        host.stop(children[0]);
        comm.queue(comm.coll(all_reduce(1)), RECV);
        comm.coll(all_reduce(2));
        host.outwait_doubt();
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        assert_eq!(outcomes(log), [2, 1, 0].map(|n| (Outcome::Unfinished, n)));
        let sentinel = all!(log, OpStart)[3].op;
        assert!(!ends(log).iter().any(|e| ended_before(log, e.op, sentinel)));
    });
}

#[test]
fn an_operation_that_needs_the_network_waits_for_a_stuck_proxy_until_exit() {
    let scenario = |host: &Host| {
        host.comm().coll(all_reduce(0));
        host.outwait_doubt();
    };
    replay(&[&[BARE]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Unfinished, 0)]);
    });
}

#[test]
fn operations_inside_one_host_end_with_no_children() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        host.wait_for_end(comm.coll(all_reduce(0)));
        comm.coll(all_reduce(1));
        comm.coll(all_reduce(2));
        comm.finalize();
    };
    replay(&[&[BARE]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Ok, 0); 3]);
        let ends = ends(log);
        assert!(ended_before(log, ends[1].op, ends[2].op));
    });
}

#[test]
fn collnet_children_that_never_stop_are_not_taken_for_a_hang() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(abi::Coll {
            algo: c"COLLNET_CHAIN".as_ptr(),
            ..all_reduce(0)
        });
        assert_eq!(comm.queue(op, RECV), 0);
        host.wait_for_end(op);
    };
    replay(&[&[DETAILED]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Ok, 0)]);
    });
}

#[test]
fn p2p_waits_for_each_channel_and_is_numbered_by_peer_and_direction() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        for (func, peer) in [(c"Send", 2), (c"Recv", 2), (c"Send", 3), (c"Send", 2)] {
            let op = comm.p2p(func, peer, 2);
            // The proxy may take a channel's part in a later batch, after the first has ended.
            for _ in 0..2 {
                host.stop(comm.proxy_op(op, func == c"Send"));
            }
        }
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        let starts = all!(log, OpStart);
        let named = Vec::from_iter(starts.iter().map(|s| (s.func, s.peer, s.seq, s.bytes)));
        let (send, recv) = (Func::Send, Func::Recv);
        let expected = [(send, 2, 0), (recv, 2, 0), (send, 3, 0), (send, 2, 1)];
        assert_eq!(named, expected.map(|(f, peer, seq)| (f, peer, seq, 200)));
        assert_eq!(outcomes(log), [(Outcome::Ok, 2); 4]);
        assert!(ended_before(log, starts[0].op, starts[1].op));
    });
}

#[test]
fn only_the_wait_for_its_own_gpu_is_put_down_to_the_gpu() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let begin = |task| {
            let op = comm.coll(task);
            [SEND, RECV].map(|direction| comm.proxy_op(op, direction))
        };
        let ready = |send| host.state(comm.step(send, 0), state::SEND_PEER_WAIT, 0);

        let [send, recv] = begin(all_reduce(0));
        sleep(PAUSE);
        ready(send);
        host.stop(send);

        // The kernel of the next one cannot start while the first still waits for the network.
        let behind = begin(all_reduce(1));
        sleep(PAUSE);
        ready(behind[0]);
        for child in [recv, behind[0], behind[1]] {
            host.stop(child);
        }

        // Inside a tree, the first send follows the first receive.
        let [send, recv] = begin(abi::Coll {
            algo: c"TREE".as_ptr(),
            ..all_reduce(2)
        });
        sleep(PAUSE);
        let step = comm.step(recv, 0);
        for state in [
            state::RECV_WAIT,
            state::RECV_FLUSH_WAIT,
            state::RECV_GPU_WAIT,
        ] {
            host.state(step, state, 0);
        }
        ready(send);
        host.stop(send);
        host.stop(recv);
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        let [late, behind, fed] = ends(log).try_into().unwrap();
        assert!(late.gpu_wait_ns >= PAUSE_NS / 2);
        assert_eq!(behind.gpu_wait_ns, 0);
        assert!(fed.gpu_wait_ns + PAUSE_NS / 2 <= fed.end_ns - fed.active_ns);
    });
}

#[test]
fn calls_enclose_their_operations_and_each_replay_of_a_graph_says_so() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let group_api = comm.start_plain(kind::GROUP_API, 0);
        let coll_api = abi::CollApi {
            func: c"AllReduce".as_ptr(),
            count: 1000,
            graph_captured: 1,
            ..abi::CollApi::default()
        };
        let api = comm.start(kind::COLL_API, group_api, BodyV5 { coll_api });
        host.stop(api);
        host.stop(comm.start_plain(kind::KERNEL_LAUNCH, group_api));
        host.stop(group_api);
        for _ in 0..2 {
            let group = comm.start_plain(kind::GROUP, 0);
            let op = comm.start_coll(api, group, all_reduce(5));
            host.stop(op);
            host.stop(group);
            host.stop(comm.proxy_op(op, SEND));
        }
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        let (ops, calls) = (all!(log, OpStart), all!(log, CallStart));
        assert!(ops.iter().all(|op| op.graph == (log.version > 4)));
        assert_eq!(outcomes(log), [(Outcome::Ok, 1); 2]);
        let parents = [ops[0].parent, ops[1].parent];
        match calls[..] {
            [] => assert!(parents == [0, 0] && all!(log, ProxyOpStart).is_empty()),
            [first, second] if log.version == 4 => assert_eq!(parents, [first.span, second.span]),
            [group_api, api, launch, group, _] => {
                use SpanKind::{CollApi, Group, GroupApi, KernelLaunch};
                let kinds = [group_api, api, launch, group].map(|call| call.kind);
                assert_eq!(kinds, [GroupApi, CollApi, KernelLaunch, Group]);
                assert_eq!((api.func, api.count), (Func::AllReduce, 1000));
                assert_eq!([api.parent, launch.parent], [group_api.span; 2]);
                assert_eq!(parents, [api.span; 2]);
            }
            _ => panic!("{calls:?}"),
        }
    });
}

#[test]
fn nccl_is_asked_only_for_what_the_sinks_need() {
    const OPS: u64 = kind::COLL | kind::P2P | kind::PROXY_OP | kind::PROXY_STEP;
    let cases = [
        (("FABTRACE_SINKS", "none"), "auto", 0),
        (("FABTRACE_LOG_FILTER", "send,recv"), "auto", 0),
        (
            ("FABTRACE_SINKS", "none"),
            "on",
            OPS & !kind::PROXY_STEP | kind::KERNEL_CH,
        ),
        (("FABTRACE_LOG_FILTER", "op_"), "off", OPS),
        (BARE, "off", OPS | kind::NET_PLUGIN),
        (BARE, "auto", OPS | kind::NET_PLUGIN),
        (BARE, "on", OPS | kind::NET_PLUGIN | kind::KERNEL_CH),
    ];
    let masks = cases.map(|(_, _, mask)| mask.to_string());
    let settings = Vec::from_iter(
        cases
            .iter()
            .zip(&masks)
            .map(|(&(sinks, kernels, _), mask)| {
                [sinks, (crate::KERNELS.0, kernels), ("TEST_MASK", mask)]
            }),
    );
    let scenario = |host: &Host| {
        host.comm();
        let setting = |name| std::env::var(name).unwrap();
        let mut mask: u64 = setting("TEST_MASK").parse().unwrap();
        // A NCCL that loads v7 has kernel events that are safe.
        if host.version >= 7 && mask != 0 && setting(crate::KERNELS.0) == "auto" {
            mask |= kind::KERNEL_CH;
        }
        assert_eq!(host.mask().to_string(), mask.to_string());
    };
    let settings = Vec::from_iter(settings.iter().map(|settings| &settings[..]));
    replay(&settings, scenario, |_| ());
}

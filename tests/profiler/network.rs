//! Steps, the join, other transports' events, and PXN.

use std::{process, ptr, thread};

use fabtrace_profiler::join;
use fabtrace_sink::event::{Direction, Outcome, SpanKind, StepState, Transport};
use nccl_abi::profiler::{self as abi, Handle, state};
use support::Rank;

use crate::host::{Host, RECV, SEND, all_reduce};
use crate::log::all;
use crate::operations::outcomes;
use crate::{BARE, DETAILED, replay, replay_among};

#[test]
fn each_request_learns_its_own_operation() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let ops = [comm.coll(all_reduce(0)), comm.p2p(c"Send", 2, 1)];
        let children = ops.map(|op| comm.proxy_op(op, SEND));
        for number in 0..3 {
            for (op, child) in ops.into_iter().zip(children) {
                let step = comm.step(child, number);
                assert_eq!(comm.request(step, SEND), op);
                host.stop(step);
            }
        }
        assert_eq!(comm.request(0, SEND), 0);
        children.into_iter().for_each(|child| host.stop(child));
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Ok, 1); 2]);
        for (net, step) in all!(log, NetPluginStart)
            .iter()
            .zip(all!(log, ProxyStepStart))
        {
            assert_eq!((net.parent, net.op), (step.span, step.op));
            assert_eq!((net.conn, net.msg, net.bytes), (7, 8, 4000));
            assert_eq!(net.transport, Transport::Fabtrace);
        }
    });
}

#[test]
fn retries_make_one_step_with_each_state_once_and_only_fresh_sizes() {
    const STALE: u64 = 999;
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(all_reduce(0));
        let [send, recv] = [SEND, RECV].map(|direction| comm.proxy_op(op, direction));

        let step = comm.step(recv, 0);
        (0..1000).for_each(|_| assert_eq!(comm.step(recv, 0), step));
        host.state(step, state::RECV_WAIT, STALE);
        host.state(step, state::RECV_FLUSH_WAIT, 100);
        host.state(step, state::RECV_WAIT, STALE);
        host.state_without_argument(step, state::RECV_GPU_WAIT);
        host.stop(step);

        let step = comm.step(send, 0);
        host.state(step, state::SEND_GPU_WAIT, STALE);
        (0..1000).for_each(|_| host.state(step, state::SEND_PEER_WAIT, STALE));
        host.state(step, state::SEND_WAIT, 200);
        for event in [step, send, recv] {
            host.stop(event);
        }
        comm.finalize();
    };
    replay(&[&[DETAILED]], scenario, |log| {
        let steps = all!(log, ProxyStepStart).into_iter();
        assert!((steps.map(|step| step.direction)).eq([Direction::Recv, Direction::Send]));
        let states = all!(log, ProxyStepState).into_iter();
        let expected = [
            (StepState::RecvWait, 0),
            (StepState::RecvFlushWait, 100),
            (StepState::RecvGpuWait, 0),
            (StepState::SendGpuWait, 0),
            (StepState::SendPeerWait, 0),
            (StepState::SendWait, 200),
        ];
        assert_eq!(Vec::from_iter(states.map(|s| (s.state, s.bytes))), expected);
        let ends = all!(log, SpanComplete);
        assert!(ends.iter().all(|end| end.outcome == Outcome::Ok));
    });
}

#[test]
fn nccls_own_transports_are_decoded_and_unknown_ones_are_not_read() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let child = comm.proxy_op(comm.coll(all_reduce(0)), RECV);
        let step = comm.step(child, 0);
        let kind = abi::NET_EVENT_TRANSFER;
        let qp = abi::IbWorkRequest {
            wr_id: 5,
            qp_num: 6,
            length: 7,
            ..abi::IbWorkRequest::default()
        };
        host.stop(comm.net(step, abi::NET_IB_V1, &mut abi::NetIbV1 { kind, qp }));
        let sock = abi::SocketTransfer {
            fd: 8,
            op: 1,
            length: 9,
        };
        // The socket transport reports from helper threads, which may outlast the step.
        let mut socket = abi::NetSocketV1 { kind, sock };
        let start = || comm.net(step, abi::NET_SOCKET_V1, &mut socket);
        let late = thread::scope(|scope| scope.spawn(start).join().unwrap());

        let unreadable = ptr::dangling_mut::<u64>();
        for id in [abi::NET_IB_V1 + 1, join::PLUGIN_ID + 1, 3 << 16 | 1, -1] {
            assert_eq!(comm.net(step, id, unreadable), 0);
        }
        for id in [abi::NET_IB_V1, abi::NET_SOCKET_V1, join::PLUGIN_ID] {
            assert_eq!(comm.net(step, id, ptr::null_mut::<u64>()), 0);
        }
        let mut other = abi::NetIbV1 { kind: 2, qp };
        assert_eq!(comm.net(step, abi::NET_IB_V1, &mut other), 0);
        for event in [step, child, late] {
            host.stop(event);
        }
        comm.finalize();
    };
    replay(&[&[DETAILED]], scenario, |log| {
        let (nets, op) = (all!(log, NetPluginStart), all!(log, OpStart)[0].op);
        let decoded = nets.iter().map(|n| (n.transport, n.conn, n.msg, n.bytes));
        assert!(decoded.eq([(Transport::Ib, 6, 5, 7), (Transport::Socket, 8, 0, 9)]));
        assert!((nets.iter()).all(|net| (net.op, net.direction) == (op, Direction::Recv)));
        let last = *all!(log, SpanComplete).last().unwrap();
        assert_eq!(
            (last.kind, last.outcome),
            (SpanKind::NetPlugin, Outcome::Ok)
        );
    });
}

#[test]
fn a_send_for_another_process_carries_that_processs_operation() {
    // Both processes have done the same so far, so only the process id tells their handles apart.
    let scenario = |host: &Host, rank: &Rank| {
        let comm = host.comm();
        let op = comm.coll(all_reduce(0));
        let own = comm.proxy_op(op, RECV);
        let pair = format!("pair{}", rank.index() / 2);
        if rank.index().is_multiple_of(2) {
            let words = [comm.context, op, process::id() as Handle];
            rank.put(&pair, words.map(Handle::to_le_bytes).concat());
        } else {
            let bytes = rank.get(&pair);
            let word = |n: usize| Handle::from_le_bytes(bytes.as_chunks().0[n]);
            let pid = word(2) as u32;
            // The second is how it looks if the other process has a profiler that uses pointers.
            let pointer = 0x7fff_1234_5678;
            for (context, parent, known) in [(word(0), word(1), word(1)), (pointer, pointer, 0)] {
                let guest = host.with_context(context, pid);
                let child = guest.proxy_op(parent, SEND);
                let step = guest.step(child, 0);
                host.state(step, state::SEND_PEER_WAIT, 0);
                assert_eq!(guest.request(step, SEND), known);
                host.stop(step);
                host.stop(child);
            }
        }
        host.stop(own);
        comm.finalize();
    };
    replay_among(2, &[&[DETAILED], &[BARE]], scenario, |logs| {
        let [origin, proxy] = logs else { panic!() };
        assert_eq!(outcomes(origin), [(Outcome::Ok, 1)]);
        assert_eq!(outcomes(proxy), [(Outcome::Ok, 1)]);
        let [theirs, ours] = [origin, proxy].map(|log| all!(log, OpStart)[0].op);
        assert_ne!(theirs, ours);
        let children = all!(proxy, ProxyOpStart);
        let expected = [(proxy.pid, ours), (origin.pid, theirs), (origin.pid, 0)];
        assert!(children.is_empty() || children.iter().map(|c| (c.origin_pid, c.op)).eq(expected));
    });
}

//! What a diagnosis is given: when a kernel began, a proxy operation's steps as sums, and a call
//! that is never enqueued.

use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, Func, Outcome, Sign};
use nccl_abi::profiler::{self as abi, BodyV5, kind, state};

use crate::host::{COMM, Host, RANK, RECV, SEND, all_reduce};
use crate::log::{Log, all};
use crate::operations::outcomes;
use crate::{BARE, DETAILED, KERNELS, replay};

/// Each operation that began, by its place among those that started, and how that was known.
fn signs(log: &Log) -> Vec<(usize, Sign)> {
    let starts = all!(log, OpStart);
    let place = |op| starts.iter().position(|start| start.op == op).unwrap();
    Vec::from_iter(all!(log, OpBegin).iter().map(|e| (place(e.op), e.sign)))
}

#[test]
fn a_kernel_begins_all_the_operations_of_its_launch_and_no_later_one() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        let launch = [0, 1].map(|seq| comm.start_coll(0, 0, all_reduce(seq)));
        launch.into_iter().for_each(|op| host.stop(op));
        comm.coll(all_reduce(2));
        (0..2).for_each(|channel| _ = comm.kernel(launch[1], channel, 5));
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        assert_eq!(signs(log), [(0, Sign::Kernel), (1, Sign::Kernel)]);
        assert!(all!(log, OpStart).iter().map(|op| op.launch).eq([1, 1, 2]));
    });
}

#[test]
fn without_channels_the_first_send_of_a_ring_shows_it_and_the_rest_is_assumed() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let [sending, queued] = [0, 1].map(|seq| comm.coll(all_reduce(seq)));
        comm.proxy_op(queued, RECV);
        let step = comm.step(comm.proxy_op(sending, SEND), 0);
        host.state(step, state::SEND_PEER_WAIT, 0);
        comm.p2p(c"Recv", 2, 1);
        comm.finalize();
    };
    replay(&[&[BARE], &[DETAILED]], scenario, |log| {
        assert_eq!(signs(log), [(0, Sign::FirstSend), (2, Sign::Assumed)]);
    });
}

#[test]
fn a_kernel_whose_channels_are_skewed_is_not_taken_for_one_that_never_began() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        comm.p2p(c"Send", RANK, 1);
        comm.coll(all_reduce(0));
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        let is_skewed = log.version < 7;
        assert_eq!(
            signs(log),
            is_skewed.then_some((1, Sign::Assumed)).as_slice()
        );
    });
}

#[test]
fn a_host_that_gives_no_channels_still_has_its_operations_end() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        host.stop(comm.proxy_op(comm.coll(all_reduce(0)), SEND));
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Ok, 1)]);
    });
}

#[test]
fn steps_are_summed_once_however_often_nccl_retries_and_a_stuck_one_is_reported() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(all_reduce(0));
        let [sends, recvs] = [SEND, RECV].map(|is_send| comm.proxy_op(op, is_send));
        for number in 0..3 {
            let step = comm.step(sends, number);
            (0..4).for_each(|_| host.state(step, state::SEND_PEER_WAIT, 0));
            host.state(step, state::SEND_WAIT, 1000);
            host.stop(step);
        }
        host.stop(sends);
        let steps = [0, 0, 1].map(|number| comm.step(recvs, number));
        (steps[1..].iter()).for_each(|&step| host.state(step, state::RECV_WAIT, 0));
        host.state(steps[1], state::RECV_FLUSH_WAIT, 700);
        host.wait_for("the report", |event| {
            matches!(event, Event::ProxyOpSteps(e) if e.direction == Direction::Recv && e.done == 1)
        });
        comm.finalize();
    };
    replay(&[&[BARE], &[DETAILED]], scenario, |log| {
        let last = |direction| {
            let mut sums = all!(log, ProxyOpSteps).into_iter();
            let e = sums.rfind(|e| e.direction == direction).unwrap();
            assert!(e.ready_ns > 0 && e.done_ns >= e.ready_ns && e.wire_ns > 0);
            (
                e.channel, e.peer, e.steps, e.ready, e.done, e.bytes, e.outcome,
            )
        };
        assert_eq!(last(Direction::Send), (1, 2, 3, 3, 3, 3000, Outcome::Ok));
        assert_eq!(
            last(Direction::Recv),
            (1, 2, 3, 2, 1, 700, Outcome::Unfinished)
        );
    });
}

#[test]
fn a_call_that_nccl_does_not_enqueue_is_reported_and_so_is_its_end() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        // This version has no events for calls.
        if host.version == 4 {
            return;
        }
        let group = comm.start_plain(kind::GROUP_API, 0);
        // SAFETY: zeros are valid for it.
        let mut coll_api: abi::CollApi = unsafe { std::mem::zeroed() };
        (coll_api.func, coll_api.count) = (c"Broadcast".as_ptr(), 9);
        host.stop(comm.start(kind::COLL_API, group, BodyV5 { coll_api }));
        host.wait_for("the stall", |event| matches!(event, Event::CallStall(_)));
        host.stop(group);
    };
    let calls = (BARE.0, "comm,op_,call_stall");
    replay(&[&[calls], &[DETAILED]], scenario, |log| {
        let stalls = all!(log, CallStall).into_iter();
        let stalls = Vec::from_iter(stalls.map(|e| (e.comm, e.func, e.count, e.over)));
        let expected = [false, true].map(|over| (COMM, Func::Broadcast, 9, over));
        assert_eq!(stalls, expected[..if log.version == 4 { 0 } else { 2 }]);
    });
}

//! NCCL's profiler callback in v10, where a wrong call of it crashes the host.

use fabtrace_driver::profiler::{Call, Communicator, Direction, Profiler};
use fabtrace_driver::{NcclResult, Net, Table, log};
use nccl_abi::NetEvent;
use nccl_abi::net::Opaque;
use support::{Program, done, irecv, isend, limit};

use crate::events::{logged, logging, number};

/// Passes a message whose steps the profiler was not told of, and then one whose steps it was.
fn pass_two(net: &Net) {
    let comm = Communicator {
        id: 1,
        name: c"",
        ranks: 2,
        rank: 0,
    };
    let profiler = Profiler::beside(net.plugin(), comm).unwrap();
    let collective = profiler.collective(Call {
        func: c"AllReduce",
        seq: 0,
        count: 1,
        datatype: c"ncclInt8",
    });
    let mut ops = [Direction::Send, Direction::Recv].map(|it| collective.proxy_op(it, 1, 1, 1));
    let [sending, receiving] = ops.each_mut().map(|op| op.step());
    let (mut sender, mut receiver) = net.pair(0, limit()).unwrap();
    let (from, into) = (sender.buffer(1).unwrap(), receiver.buffer(1).unwrap());
    let started = (from.all().step(&sending), into.all().step(&receiving));
    for (from, into) in [(from.all(), into.all()), started] {
        drop([irecv(&mut receiver, &[into]), isend(&mut sender, from)].map(done));
    }
}

/// Which of the two messages learnt their operation, at both ends.
fn joined(program: &Program) -> Vec<bool> {
    let job = logging(
        program.job(1).version(0, 10),
        "op_start,send_start,recv_start",
    )
    .run();
    let op = number(&logged(&job, "op_start")[0], "op");
    let [sends, receives] = ["send_start", "recv_start"]
        .map(|event| Vec::from_iter(logged(&job, event).iter().map(|it| number(it, "op") == op)));
    assert_eq!(sends, receives);
    sends
}

/// The driver's callback crashes on such a step, as NCCL 2.27's does.
#[test]
fn a_step_that_nccl_has_not_started_is_not_reported_and_the_next_one_is() {
    let program = Program::new(|rank| pass_two(&rank.net()));
    assert_eq!(joined(&program), [false, true]);
}

#[test]
fn no_step_is_reported_to_another_copy_of_nccl() {
    extern "C" fn foreign(_: *mut Opaque, _: NetEvent, _: Opaque, _: i64, _: Opaque) -> NcclResult {
        panic!("the step is not this copy's")
    }
    let program = Program::new(|rank| {
        let net = rank.net();
        let Table::V10(table) = net.plugin().table() else {
            panic!("the job asks for v10")
        };
        // SAFETY: both functions live for ever.
        let result = unsafe { table.init.unwrap()(Some(log::logger()), Some(foreign)) };
        assert_eq!(result, NcclResult::SUCCESS);
        pass_two(&net);
    });
    assert_eq!(joined(&program), [false, false]);
}

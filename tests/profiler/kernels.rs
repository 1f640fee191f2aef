//! Kernel channels, and their clocks.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fabtrace_sink::event::Outcome;
use nccl_abi::profiler::{self as abi, state};

use crate::host::{COMM, Host, RANK, SEND, all_reduce};
use crate::log::all;
use crate::operations::{ended_before, ends, outcomes};
use crate::{BARE, DETAILED, KERNELS, replay};

/// Nothing like the host's clock.
const GPU_EPOCH: u64 = 5_000_000_000;

#[test]
fn all_24_channels_have_both_clocks_in_host_time() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(abi::Coll {
            n_channels: 24,
            ..all_reduce(0)
        });
        let began = Instant::now();
        let gpu_now = || GPU_EPOCH + began.elapsed().as_nanos() as u64;
        let start_ns = gpu_now();
        let mut proxy_op = Some(comm.proxy_op(op, SEND));
        sleep(Duration::from_millis(1));
        // The proxy sees each channel late, and some end before others are seen to start.
        for channel in 0..24 {
            let kernel = comm.kernel(op, channel, start_ns + u64::from(channel));
            proxy_op
                .take()
                .into_iter()
                .for_each(|child| host.stop(child));
            comm.end_kernel(kernel, gpu_now());
        }
        comm.coll(all_reduce(1));
        comm.finalize();
    };
    replay(&[&[DETAILED, KERNELS], &[BARE, KERNELS]], scenario, |log| {
        let (runs, ends) = (all!(log, KernelChannel), ends(log));
        assert!(runs.iter().map(|run| run.channel).eq(0..24));
        for run in &runs {
            assert_eq!((run.op, run.outcome), (ends[0].op, Outcome::Ok));
            assert_eq!(
                run.gpu_start_ns - runs[0].gpu_start_ns,
                u64::from(run.channel)
            );
            assert!(run.gpu_start_ns >= GPU_EPOCH && run.end_ns - run.start_ns > 900_000);
            let slack_ns = 100_000;
            assert!(run.start_ns + slack_ns >= ends[0].start_ns, "{run:?}");
            assert!(run.end_ns <= ends[0].end_ns && run.end_ns <= ends[1].start_ns);
        }
        assert_eq!(outcomes(log)[0], (Outcome::Ok, 25));
        assert!(ended_before(log, ends[0].op, ends[1].op));
    });
}

#[test]
fn a_channel_with_no_believable_end_is_unfinished() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        let op = comm.coll(abi::Coll {
            n_channels: 5,
            ..all_reduce(0)
        });
        let kernels = [0, 1, 2, 3, 4].map(|channel| comm.kernel(op, channel, GPU_EPOCH));
        comm.end_kernel(kernels[0], 0);
        comm.end_kernel(kernels[1], GPU_EPOCH - 1);
        host.state_without_argument(kernels[2], state::KERNEL_CH_STOP);
        host.stop(kernels[2]);
        host.stop(kernels[3]);
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        let runs = all!(log, KernelChannel);
        assert!(runs.iter().map(|run| run.channel).eq(0..5));
        for run in runs {
            assert_eq!(run.outcome, Outcome::Unfinished);
            assert!(run.gpu_start_ns == GPU_EPOCH && run.gpu_end_ns >= GPU_EPOCH);
        }
        assert_eq!(outcomes(log), [(Outcome::Unfinished, 5)]);
    });
}

#[test]
fn a_kernel_that_has_not_started_keeps_its_operation_open() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        comm.coll(all_reduce(0));
        host.outwait_doubt();
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Unfinished, 0)]);
    });
}

#[test]
fn a_kernel_that_reports_no_channels_has_run_once_a_later_one_has() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        let [silent, later] = [0, 1].map(|seq| comm.coll(all_reduce(seq)));
        for channel in 0..2 {
            comm.end_kernel(comm.kernel(later, channel, GPU_EPOCH), GPU_EPOCH + 1);
        }
        host.wait_for_end(silent);
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        assert_eq!(outcomes(log), [(Outcome::Ok, 0), (Outcome::Ok, 2)]);
    });
}

/// From v7 on another thread reports them, which a short kernel's proxy can outrun.
#[test]
fn a_first_channel_may_come_after_the_data_has_moved_or_never() {
    let scenario = |host: &Host| {
        for comes in [true, false] {
            let comm = host.comm_on(COMM, 1);
            let op = comm.coll(all_reduce(0));
            host.stop(comm.proxy_op(op, SEND));
            for channel in (0..2).filter(|_| comes) {
                comm.end_kernel(comm.kernel(op, channel, GPU_EPOCH), GPU_EPOCH + 1);
            }
            host.wait_for_end(op);
            comm.finalize();
        }
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        let children = if log.version >= 7 { 3 } else { 1 };
        assert_eq!(outcomes(log), [(Outcome::Ok, children), (Outcome::Ok, 1)]);
    });
}

#[test]
fn channels_that_a_send_to_self_has_skewed_are_left_out_before_v7() {
    let scenario = |host: &Host| {
        let comm = host.comm_on(COMM, 1);
        let before = comm.coll(all_reduce(0));
        comm.p2p(c"Send", RANK, 1);
        let after = comm.coll(all_reduce(1));
        comm.p2p(c"Send", RANK, 2);
        let blind = comm.coll(all_reduce(2));
        for (op, channel) in [before, after, blind].map(|op| [(op, 0), (op, 1)]).concat() {
            comm.end_kernel(comm.kernel(op, channel, GPU_EPOCH), GPU_EPOCH + 1);
        }
        host.wait_for_end(blind);
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        if log.version >= 7 {
            return assert_eq!(outcomes(log), [2, 0, 2, 0, 2].map(|n| (Outcome::Ok, n)));
        }
        // NCCL 2.27 may put a send to self on any channel.
        let left = u32::from(log.version > 4);
        assert_eq!(outcomes(log), [2, 0, left, 0, 0].map(|n| (Outcome::Ok, n)));
        let (runs, ops) = (all!(log, KernelChannel), all!(log, OpStart));
        let expected = [(ops[0].op, 0), (ops[0].op, 1), (ops[2].op, 1)];
        let expected = expected.into_iter().take(2 + left as usize);
        assert!(runs.iter().map(|run| (run.op, run.channel)).eq(expected));
    });
}

#[test]
fn a_channel_caught_ending_before_its_operation_began_is_left_out_from_then_on() {
    let scenario = |host: &Host| {
        let comm = host.comm();
        let began = Instant::now();
        let gpu_now = || GPU_EPOCH + began.elapsed().as_nanos() as u64;
        for seq in 0..3 {
            let op = comm.coll(all_reduce(seq));
            let child = comm.proxy_op(op, SEND);
            let stale = if seq == 1 { 1 } else { gpu_now() };
            for (channel, gpu_ns) in [(0, gpu_now()), (1, stale)] {
                comm.end_kernel(comm.kernel(op, channel, gpu_ns), gpu_ns);
            }
            host.stop(child);
        }
        comm.finalize();
    };
    replay(&[&[BARE, KERNELS]], scenario, |log| {
        assert_eq!(outcomes(log), [3, 2, 2].map(|n| (Outcome::Ok, n)));
        let runs = all!(log, KernelChannel);
        assert!(runs.iter().map(|run| run.channel).eq([0, 1, 0, 0]));
    });
}

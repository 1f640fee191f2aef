//! Handles that mean nothing, and events that never end.

use fabtrace_sink::event::Outcome;
use nccl_abi::profiler::{self as abi, Handle, kind, state};

use crate::host::{Host, RECV, SEND, all_reduce};
use crate::log::all;
use crate::operations::outcomes;
use crate::{BARE, DETAILED, replay};

#[test]
fn stale_and_made_up_handles_change_nothing() {
    let scenario = |host: &Host| {
        let old = host.comm();
        let old_op = old.coll(all_reduce(0));
        let old_child = old.proxy_op(old_op, SEND);
        let old_step = old.step(old_child, 0);
        old.finalize();

        let comm = host.comm();
        let child = comm.proxy_op(comm.coll(all_reduce(1)), RECV);
        let mut random = fastrand::Rng::with_seed(4);
        let made_up = (0..200).map(|_| random.usize(..));
        let stale = [old.context, old_op, old_child, old_step, 0, 1, Handle::MAX];
        for handle in made_up.chain(stale) {
            for state in -1..32 {
                host.state(handle, state, 0);
            }
            host.stop(handle);
            host.stop(comm.step(handle, 0));
            let stranger = host.with_context(handle, std::process::id());
            assert_eq!(stranger.coll(all_reduce(2)), 0);
            stranger.finalize();
        }
        for unknown in [0, kind::PROXY_CTRL, kind::COLL | kind::P2P, kind::CE_COLL] {
            assert_eq!(comm.start_plain(unknown, 0), 0);
        }
        // Only the low byte of this type is a collective's.
        assert_eq!(comm.start_plain(1 << 32 | kind::COLL, 0), 0);
        let nameless = comm.coll(abi::Coll::default());
        host.state_without_argument(child, state::KERNEL_CH_STOP);
        host.stop(comm.proxy_op(nameless, SEND));
        comm.finalize();
    };
    replay(&[&[DETAILED], &[BARE]], scenario, |log| {
        let never = (Outcome::Unfinished, 1);
        assert_eq!(outcomes(log), [never, never, (Outcome::Ok, 1)]);
        assert_eq!(all!(log, CommClose).len(), 2);
    });
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|l| l.strip_prefix("VmRSS:"));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn events_that_never_end_take_bounded_memory_and_the_join_goes_on() {
    // This gives each step a record, but nothing is written unless it has a state.
    const QUIET: (&str, &str) = ("FABTRACE_LOG_FILTER", "proxy_step_state");
    const MORE_THAN_FIT: i32 = 35_000;
    let scenario = |host: &Host| {
        let comm = host.comm();
        let op = comm.coll(all_reduce(0));
        let child = comm.proxy_op(op, RECV);
        let leak = |round: i32| {
            for step in round * MORE_THAN_FIT..(round + 1) * MORE_THAN_FIT {
                comm.coll(all_reduce(1));
                comm.step(child, step);
            }
            resident_kib()
        };
        let (full, later) = (leak(0), leak(1));
        assert!(later < full + 1024, "it grew from {full} to {later} KiB");
        let step = comm.step(child, 0);
        assert_eq!(comm.request(step, RECV), op);
        host.state(step, state::RECV_WAIT, 0);
    };
    replay(&[&[QUIET]], scenario, |log| {
        assert_eq!(all!(log, ProxyStepState).len(), 1);
    });
}

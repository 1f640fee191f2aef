//! The plugin never hangs, crashes or harms its host: real processes, real faults, every sink on.

#![cfg(all(
    feature = "log",
    feature = "lttng",
    feature = "nvtx",
    feature = "perfetto",
    feature = "prometheus",
    feature = "recorder"
))]

mod aborts;
mod common;
mod efa;
mod exits;
mod failover;
mod forks;
mod guest;
mod killed;
mod network;
mod records;
mod set_up;
mod settings;
mod sinks;
mod slow;
mod verbs;

#[test]
fn real_nccl_outlives_kills_aborts_new_communicators_and_forks() {
    support::run_on_gpu("tests/nccl/faults.py");
}

#[test]
fn training_under_real_nccl_is_exact_while_rails_are_cut_and_restored() {
    support::run_on_gpu("tests/nccl/rails.py");
}

//! Runs `tests/nccl/collectives.py` where there is a GPU.

#[test]
fn real_nccl_joins_every_request_and_times_every_channel() {
    support::run_on_gpu("tests/nccl/collectives.py");
}

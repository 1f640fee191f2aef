//! Runs `real_nccl.py` where there is a GPU.

use std::io::{self, Write};

use support::{Child, Sandbox};

#[test]
fn real_nccl_joins_every_request_and_times_every_channel() {
    let sandbox = Sandbox::new();
    let probe = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    let found = sandbox.command("python3").args(["-c", probe]).output();
    if !found.is_ok_and(|found| found.status.success()) {
        let why = "it needs a GPU, and PyTorch for python3";
        return writeln!(io::stderr(), "SKIPPED real NCCL's profiler events: {why}").unwrap();
    }
    let script = support::repository().join("tests/profiler/real_nccl.py");
    let mut python = sandbox.command("python3");
    Child::run(python.arg(script).arg(support::library())).success();
}

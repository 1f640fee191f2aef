//! Tests that need real NCCL.

use std::io::{self, Write};

use crate::{Child, Sandbox, library, repository};

/// Runs a Python script of the checkout on the built library. With no GPU it skips loudly, in CI too.
#[track_caller]
pub fn run_on_gpu(script: &str) {
    let sandbox = Sandbox::new();
    let probe = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    let found = sandbox.command("python3").args(["-c", probe]).output();
    if !found.is_ok_and(|found| found.status.success()) {
        let why = "it needs a GPU, and PyTorch for python3";
        let _ = writeln!(io::stderr(), "SKIPPED {script}: {why}");
        return;
    }
    let mut python = sandbox.command("python3");
    Child::run(python.arg(repository().join(script)).arg(library())).success();
}
